"""The largest inputs that jaxboost accepts. Anything past them is refused before memory is allocated."""

MAX_ROWS = 2**30  # fixed-point sums and row counts are int32
MAX_COLUMNS = 2**20
MAX_CELLS = 2**36  # of a dense table
MAX_ENTRIES = 2**31  # of a sparse one
MAX_BIN = 256  # one byte a cell, the bin for missing values included
MAX_LEAVES = 2**16  # leaf numbers are uint16
MAX_LEVELWISE_DEPTH = 16
MAX_OUTPUTS = 1024
MAX_HISTOGRAM_CELLS = 2**23  # leaves x columns; each takes up to 8 KiB while a tree grows
MAX_MODEL_BYTES = 2**32  # unpacked


def require(what: str, size: int, limit: int, advice: str = "") -> None:
    """Raise a ValueError if `size` is past `limit`."""
    if size > limit:
        raise ValueError(f"{what}: {size:,} is past the limit of {limit:,}. {advice}".strip())


def leaves_in_a_tree(max_leaves: int | None, max_depth: int | None, n_rows: int, n_columns: int) -> int:
    """The most leaves that a tree can have. Raises a ValueError if their histograms would be past the limit."""
    depth = min(max_depth or MAX_LEVELWISE_DEPTH, MAX_LEVELWISE_DEPTH)
    leaves = min(int(max_leaves or MAX_LEAVES), 2 ** int(depth), n_rows)
    require("Leaves times binned columns", leaves * n_columns, MAX_HISTOGRAM_CELLS, "Lower max_depth or max_leaves.")
    return leaves
