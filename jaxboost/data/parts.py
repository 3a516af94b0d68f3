"""Reading a set of rows, which may come in several batches and from several processes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboost import limits
from jaxboost.data.columns import as_numpy
from jaxboost.data.opening import Columns, open_table
from jaxboost.data.targets import read_group, read_numbers, read_offset, read_target, read_weight
from jaxboost.parallel.processes import Processes


class EvalSet(NamedTuple):
    """Rows whose loss is reported each round and which are never trained on. A plain tuple will do."""

    X: Any
    y: Any
    sample_weight: Any = None
    offset: Any = None
    group: Any = None


class Values(NamedTuple):
    """What comes with the rows, beside their features."""

    y: Any = None
    sample_weight: Any = None
    offset: Any = None
    group: Any = None


class Source(NamedTuple):
    """One process's rows of a part."""

    tables: Callable[[], Iterable[Columns]]  # none of them empty; can be called again
    n_rows: int
    values: Values
    mostly_zeros: bool  # every table has its `stored` cells to offer
    n_sparse_cells: int  # rows times columns, of the tables that were given without their zeros


class Part(NamedTuple):
    """The training rows or one evaluation set: this process's features, and every process's checked values."""

    tables: Callable[[], Iterable[Columns]]
    counts: tuple[int, ...]  # rows in each process
    values: Values


def eval_sets(eval_set: Any) -> list[EvalSet]:
    """The argument `eval_set` as a list."""
    if eval_set is None:
        return []
    sets = eval_set if isinstance(eval_set, list) else [eval_set]
    if not all(isinstance(each, tuple) and 2 <= len(each) <= len(EvalSet._fields) for each in sets):
        raise TypeError("eval_set must be a tuple (X, y), a jaxboost.EvalSet, or a list of those.")
    return [EvalSet(*each) for each in sets]


def open_features(X: Any, prefix: str) -> Columns:
    """`X` as a table of a size that can be used. It may have no rows, if another batch or process has some."""
    table = open_table(X)
    if table.n_rows and not table.n_columns:
        shape = table.n_rows, table.n_columns
        raise ValueError(f"{prefix}X is empty: it has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    limits.require("Features in X", table.n_columns, limits.MAX_COLUMNS)
    limits.require("Rows", table.n_rows, limits.MAX_ROWS)
    if not table.is_sparse:
        limits.require("Cells in X", table.n_rows * table.n_columns, limits.MAX_CELLS)
    return table


def in_memory(given: EvalSet, prefix: str) -> Source:
    """Rows that are all at hand."""
    table = open_features(given.X, prefix)
    tables, n_sparse_cells = [table] if table.n_rows else [], table.is_sparse * table.n_rows * table.n_columns
    return Source(lambda: tables, table.n_rows, Values(*given[1:]), table.stored is not None, n_sparse_cells)


def as_arrays(values: Values, n_rows: int, prefix: str) -> Values:
    """Copies of some of a part's values in NumPy, to be joined to the rest and only then checked."""
    y, weight, offset, group = values
    if group is not None and np.shape(group) != (n_rows,):
        read_group(group, n_rows, prefix + "group")  # says what is wrong
    arrays = Values(
        None if y is None else read_target(y, n_rows, np.broadcast_to(0, n_rows), prefix + "y"),
        None if weight is None else read_numbers(weight, prefix + "sample_weight", n_rows),
        None if offset is None else read_numbers(offset, prefix + "offset", n_rows),
        None if group is None else as_numpy(group),
    )
    return jax.tree.map(np.array, arrays)  # a view would keep its whole batch in memory


def joined(pieces: Sequence[Values], among: str) -> Values:
    """Several results of `as_arrays`, end to end."""
    for piece in pieces[1:]:
        if difference := _difference(pieces[0], piece, Values._fields):
            raise ValueError(f"All {among} must have {difference}.")
    return jax.tree.map(lambda *each: np.concatenate(each), *pieces) if pieces else Values()


def from_all(values: Values, n_rows: int, processes: Processes, prefix: str) -> tuple[tuple[int, ...], Values]:
    """The number of rows in each process, and all their values."""
    if processes.size == 1:
        return (n_rows,), values
    with processes.together():
        values = as_arrays(values, n_rows, prefix) if n_rows else Values()
    shared = processes.share((n_rows, values))
    return tuple(count for count, _ in shared), joined([piece for count, piece in shared if count], "processes")


def read_parts(sources: Sequence[Source], processes: Processes) -> list[Part]:
    """Gather and check the values of the training rows and each evaluation set. Every process finds the same faults."""
    prefixes = ["", *(f"eval_set[{index}]." for index in range(len(sources) - 1))]
    parts = [_read_part(source, processes, prefix) for source, prefix in zip(sources, prefixes, strict=True)]
    for index, other in enumerate(parts[1:]):
        if difference := _difference(parts[0].values, other.values, ("y", "offset", "group")):
            raise ValueError(
                f"eval_set[{index}] and the training rows must have {difference}. "
                "Pass it as jaxboost.EvalSet(X, y, sample_weight, offset, group)."
            )
    return parts


def _read_part(source: Source, processes: Processes, prefix: str) -> Part:
    counts, given = from_all(source.values, source.n_rows, processes, prefix)
    if not (n := sum(counts)):
        raise ValueError(f"{prefix}X is empty: it has 0 rows while a minimum of 1 is required.")
    weight = read_weight(given.sample_weight, n, prefix + "sample_weight")
    y = read_target(given.y, n, weight, prefix + "y")
    offset = read_offset(given.offset, n, weight, prefix + "offset")
    return Part(source.tables, counts, Values(y, weight, offset, read_group(given.group, n, prefix + "group")))


def _difference(one: Values, other: Values, fields: Sequence[str]) -> str | None:
    for field in fields:
        ours, theirs = (jax.tree.map(lambda a: ("rows", *a.shape[1:]), getattr(each, field)) for each in (one, other))
        if ours != theirs:
            return f"the same kind of {field}, not {ours} and {theirs}"
    return None
