"""The arrays that a round reads, and how they are put together on the devices."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import DTypeLike

from jaxboost.data.binner import Binner, LevelReport
from jaxboost.data.parts import Part, Values
from jaxboost.data.survey import within
from jaxboost.kernels import host
from jaxboost.kernels.interface import Table
from jaxboost.kernels.memory import release_scratch
from jaxboost.parallel.placement import deal_rows, place
from jaxboost.parallel.processes import Processes

TRAIN, HELD_OUT, FIRST_EVAL = 0, 1, 2  # the parts that a row can be in
_CELLS_AT_ONCE = 2**22
_MOST_CELLS_PADDED = 2**22  # past this, extra columns cost more than the compiling that they save


class Rows(NamedTuple):
    """The training rows, then each evaluation set's, then padding of weight zero.

    Rows that are not trained on go down each tree as it grows, so scoring them costs no prediction. The order is the
    same on any number of devices and processes, and so is every random choice that is made by a row's number.
    """

    table: Table
    y: Any
    weight: Array  # (rows,)
    part: Array  # (rows,) uint16
    n_train: Array
    offset: Array | None  # (K or 1, rows)
    group: Array | None  # (rows,) int32
    members: tuple[Array, ...]  # for groups of about one size, (groups, size) row numbers padded with -1

    @property
    def training_weight(self) -> Array:
        return jnp.where(self.part == TRAIN, self.weight, 0)


def padded_width(n_rows: int, n_columns: int) -> int:
    """A small table's column count, rounded up to one of a few so that similar tables share compiled code."""
    step = max(8, 2 ** n_columns.bit_length() // 16)
    width = -(-n_columns // step) * step
    return width if n_rows * width <= _MOST_CELLS_PADDED else n_columns


def binned_table(
    parts: Sequence[Part], binner: Binner, kept: np.ndarray | None, size: int, mesh: Mesh | None, by_column: bool
) -> Table:
    """Bin the parts' features, of the training rows only those `kept`, and pad them to `size` rows and `padded_width`.

    Without `by_column`, the table has no column-major copy.
    """
    processes = Processes.of(mesh)
    counts = np.array([part.counts for part in parts])
    room, first = int(counts[:, processes.rank].sum()), int(counts[0, : processes.rank].sum())
    if kept is not None:
        counts[0] = np.diff(np.searchsorted(kept, np.cumsum([0, *counts[0]])))
    n_columns = len(binner.source)
    width = padded_width(size, n_columns)
    with processes.together():
        own = host.aligned_empty((max(room, size if processes.size == 1 else 0), width), np.uint8)
        own[:, n_columns:] = 0
        end = _bin_part(parts[0], binner, own, kept, first)
        for part in parts[1:]:
            end += _bin_part(part, binner, own[end:])
    seen = np.concatenate(processes.share(_extremes(own[: counts[0, processes.rank]])))
    varies, extra = seen.min(0) < seen.max(0), (0, width - n_columns)
    n_bins = place(np.where(varies, np.pad(binner.n_bins, extra), 1).astype(np.int32), mesh, None)
    categorical = place(np.pad(binner.categorical, extra), mesh, None) if binner.categorical.any() else None

    own[end:size] = 0
    bins = place(own[:size], mesh) if mesh is None or processes.size == 1 else deal_rows(own, counts, size, mesh)
    weakref.finalize(bins, release_scratch)  # what growth keeps between rounds is sized for this table
    columns = None
    if by_column:
        on_host = processes.size == 1 and all(device.platform == "cpu" for device in bins.devices())
        columns = place(host.transposed(own[:size]), mesh, 1) if on_host else bins.T
    return Table(bins, columns, n_bins, categorical)


def _bin_part(part: Part, binner: Binner, out: np.ndarray, kept: np.ndarray | None = None, first: int = 0) -> int:
    """Bin this process's rows, the `first` of all onward, into the start of `out`. Returns how many were kept."""
    end, report = 0, LevelReport()
    for table in part.tables():
        bins = out[end : end + table.n_rows]
        binner.transform(table, bins[:, : len(binner.source)], report)
        end += table.n_rows if kept is None else _move_up(bins, within(kept, first, table.n_rows))
        first += table.n_rows
    report.warn()
    return end


def _blocks(n_rows: int, n_columns: int) -> list[slice]:
    step = max(_CELLS_AT_ONCE // n_columns, 1)
    return [slice(first, min(first + step, n_rows)) for first in range(0, n_rows, step)]


def _move_up(bins: np.ndarray, rows: np.ndarray) -> int:
    """Move the sorted `rows` to the top, with no copy of them all."""
    for block in _blocks(len(rows), bins.shape[1]):
        bins[block] = bins.take(rows[block], axis=0)
    return len(rows)


def _extremes(bins: np.ndarray) -> np.ndarray:
    """Two rows of bins that occur, and that differ in every column that varies. Most columns show it in a few rows."""
    if not len(bins):
        return bins
    some = bins[:: 1 + len(bins) // 1024]
    low, high = some.min(0), some.max(0)
    for rows in _blocks(*bins.shape):
        same = np.flatnonzero(low == high)
        block = bins[rows, same]
        low[same], high[same] = np.minimum(low[same], block.min(0)), np.maximum(high[same], block.max(0))
    return np.stack([low, high])


def assemble(table: Table, parts: Sequence[Values], sizes: Sequence[int], dtype: np.dtype, mesh: Mesh | None) -> Rows:
    """Put the parts' values beside their binned features."""
    size = len(table.bins)

    def stack_target(*pieces: np.ndarray) -> Array:
        by_kind = {"f": dtype, "b": np.dtype(bool)}
        stored = by_kind.get(np.result_type(*pieces).kind, np.dtype(f"i{dtype.itemsize}"))
        return place(_stack(pieces, size, stored), mesh)

    y = jax.tree.map(stack_target, *(part.y for part in parts))
    weight = _stack(
        [relative_weight(part.sample_weight, n) for part, n in zip(parts, sizes, strict=True)], size, dtype, 0
    )
    labels = [TRAIN, *range(FIRST_EVAL, FIRST_EVAL + len(parts) - 1)]
    part_of = _stack(list(map(np.broadcast_to, labels, sizes)), size, np.uint16, TRAIN)
    rows = Rows(
        table,
        y,
        place(weight, mesh),
        place(part_of, mesh),
        place(np.array(sizes[0], np.int32), mesh, None),
        None,
        None,
        (),
    )
    if parts[0].offset is not None:
        rows = rows._replace(offset=place(_stack([part.offset for part in parts], size, dtype).T, mesh, 1))
    if parts[0].group is not None:
        firsts = np.cumsum([0, *(part.group.max() + 1 for part in parts[:-1])])
        group = _stack([part.group + first for part, first in zip(parts, firsts, strict=True)], size, np.int32)
        members = _members(group[: sum(sizes)], 1 if mesh is None else mesh.size)
        rows = rows._replace(group=place(group, mesh), members=tuple(place(each, mesh) for each in members))
    return rows


def relative_weight(weight: np.ndarray | None, n_rows: int) -> np.ndarray:
    """Weights with a mean of 1."""
    if weight is None:
        return np.broadcast_to(1, n_rows)
    weight = weight / weight.max()
    weight /= weight.mean()
    return weight


def _stack(pieces: Sequence[np.ndarray], size: int, dtype: DTypeLike, fill: int | None = None) -> np.ndarray:
    """The pieces end to end, padded to `size` with `fill` or else with the first row."""
    out = host.aligned_empty((size, *pieces[0].shape[1:]), dtype)
    end = sum(map(len, pieces))
    np.concatenate(pieces, out=out[:end], casting="unsafe")
    out[end:] = out[0] if fill is None else fill
    return out


def _members(group: np.ndarray, n_devices: int) -> list[np.ndarray]:
    """Each group's rows, padded only to the next power of two, with one array for each such size.

    Some groups are listed twice, so that the devices have as many each. Both listings give their rows the same values.
    """
    order, counts = np.argsort(group, kind="stable"), np.bincount(group)
    firsts = np.cumsum(counts) - counts
    widths = np.where(counts > 0, 2 ** np.ceil(np.log2(np.maximum(counts, 8))).astype(int), 0)
    members = []
    for width in np.unique(widths[widths > 0]):
        chosen, places = np.flatnonzero(widths == width), np.arange(width)
        chosen = np.resize(chosen, len(chosen) + -len(chosen) % n_devices)
        rows = order[np.minimum(firsts[chosen, None] + places, len(order) - 1)]
        members.append(np.where(places < counts[chosen, None], rows, -1).astype(np.int32))
    return members
