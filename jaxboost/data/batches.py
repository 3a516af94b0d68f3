"""Reading rows from an iterable, with one batch in memory at a time."""

import contextlib
import pickle
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import jax
import numpy as np

from jaxboost import limits
from jaxboost.data.binner import naming
from jaxboost.data.columns import Column, as_narwhals
from jaxboost.data.opening import Columns, open_table
from jaxboost.data.parts import EvalSet, Source, Values, as_arrays, joined, open_features

Batch = tuple[Columns, Values]


def in_batches(batches: Any, given: Values, cleanup: contextlib.ExitStack) -> Source:
    """Read the batches once for their values, and arrange for their features to be read again.

    Args:
        batches: An iterable, or a function that returns one.
        given: For each value that the batches do not hold beside X, the name of a column or an array for all rows.
        cleanup: Closes the temporary file, which is needed if the batches can be read only once.
    """
    if hasattr(batches, "shape") or not (callable(batches) or isinstance(batches, Iterable)):
        raise TypeError(
            f"batches must be an iterable of batches or a function that returns one, not a {type(batches).__name__}. "
            "For one table, use jaxboost.Dataset(X, y)."
        )
    start: Callable[[], Iterable[Any]] = batches if callable(batches) else lambda: batches
    spare = cleanup.enter_context(tempfile.TemporaryFile()) if isinstance(batches, Iterator) else None  # noqa: SIM115
    named = {field: value for field, value in given._asdict().items() if _is_name(value)}
    pieces, marks, sparse_cells, n_rows = [], [], [], 0
    for table, values in _read(start(), named):
        n_rows += table.n_rows
        limits.require("Rows", n_rows, limits.MAX_ROWS)
        pieces.append(values)
        marks.append(_mark(table, values))
        sparse_cells.append(table.is_sparse * table.n_rows * table.n_columns)
        if spare is not None:
            _write(table, spare)

    def read_again() -> Iterator[Columns]:
        expected = iter(marks)
        for table, values in _read(start(), named):
            if _mark(table, values) != next(expected, None):
                raise _changed()
            yield table
        if next(expected, None) is not None:
            raise _changed()

    values = joined(pieces, "batches")
    whole = Values(*(None if field in named else value for field, value in given._asdict().items()))
    values = _merged(values, as_arrays(whole, n_rows, "")) if n_rows else values
    tables = read_again if spare is None else lambda: _read_back(spare, len(marks))
    return Source(tables, n_rows, values, all(sparse_cells), sum(sparse_cells))


def _is_name(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and bool(value) and isinstance(value[0], str))


def _changed() -> ValueError:
    return ValueError(
        "The batches were not the same when they were read again. Give them in the same order each time, "
        "or pass iter(batches), which is read only once."
    )


def _merged(one: Values, other: Values) -> Values:
    for field, ours, theirs in zip(Values._fields, one, other, strict=True):
        if ours is not None and theirs is not None:
            raise ValueError(f"{field} is given both in the batches and as an argument. Give it once.")
    return Values(*(theirs if ours is None else ours for ours, theirs in zip(one, other, strict=True)))


def _read(batches: Iterable[Any], named: dict[str, Any]) -> Iterator[Batch]:
    """The batches that have rows."""
    for index, batch in enumerate(batches):
        prefix = f"batches[{index}]."
        if isinstance(batch, tuple) and not 2 <= len(batch) <= len(EvalSet._fields):
            raise TypeError(f"A batch must be X or (X, y, sample_weight, offset, group), not {len(batch)} items.")
        X, values = (batch[0], Values(*batch[1:])) if isinstance(batch, tuple) else (batch, Values())
        if named:
            X, taken = _take_columns(X, named, prefix)
            values = _merged(values, taken)
        table = open_features(X, prefix)
        if table.n_rows:
            yield table, as_arrays(values, table.n_rows, prefix)


def _take_columns(X: Any, named: dict[str, Any], prefix: str) -> tuple[Any, Values]:
    """The frame without the named columns, and those."""
    frame = as_narwhals(X, "frame")
    names = [name for value in named.values() for name in ([value] if isinstance(value, str) else value)]
    if absent := [name for name in names if frame is None or name not in frame.columns]:
        raise ValueError(f"{prefix}X is not a frame with a column called {absent[0]!r}.")
    taken = Values(**{field: frame[value].to_native() for field, value in named.items()})
    return frame.drop(list(set(names))).to_native(), taken


def _column(table: Columns, index: int) -> Column:
    with naming(table, index):
        return table.read(index)


def _mark(table: Columns, values: Values) -> tuple[int, int]:
    """Enough to notice a batch that is not the one that was read before."""
    first = [*vars(_column(table, 0)).values(), *jax.tree.leaves(values)]
    arrays = [each for each in first if isinstance(each, np.ndarray) and each.dtype != object]
    return table.n_rows, sum(zlib.crc32(array.tobytes()) for array in arrays)


def _write(table: Columns, file: IO[bytes]) -> None:
    """Pickling is safe here: the file has no name, and only this process reads it."""
    if table.matrix is not None and table.keys is None:
        content: Any = table.matrix
    elif table.stored is not None and table.keys is None:
        content = table.stored()
    else:
        content = [_column(table, index) for index in range(table.n_columns)]
    pickle.dump((table.n_rows, table.names, table.numbering, content), file, pickle.HIGHEST_PROTOCOL)


def _read_back(file: IO[bytes], count: int) -> Iterator[Columns]:
    file.seek(0)
    for _ in range(count):
        n_rows, names, numbering, content = pickle.load(file)
        if isinstance(content, list):
            yield Columns(n_rows, len(content), content.__getitem__, names, numbering=numbering)
        else:
            yield open_table(content)
