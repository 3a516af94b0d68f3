"""Noticing that an array or a frame is mostly zeros, as one-hot columns are, and taking a frame's other cells."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxboost.data.columns import Numbers, as_floats, is_missing, is_too_wide, pandas_numbers, read_series

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_LEAST_CELLS, _LEAST_COLUMNS = 2**20, 32  # in a smaller table, skipping the zeros saves little
_MOST_NONZERO = 0.1  # of the cells
_CELLS_LOOKED_AT, _COLUMNS_LOOKED_AT = 1000, 20


def _is_large(n_rows: int, n_columns: int) -> bool:
    return n_rows * n_columns >= _LEAST_CELLS and n_columns >= _LEAST_COLUMNS


def is_mostly_zeros(array: np.ndarray) -> bool:
    """Of a 2-D array of numbers."""
    if not _is_large(*array.shape):
        return False
    rows, columns = np.random.default_rng(0).integers(array.shape, size=(_CELLS_LOOKED_AT, 2)).T
    return bool((array[rows, columns] != 0).mean() < _MOST_NONZERO)


def is_frame_mostly_zeros(frame: Any) -> bool:
    """Of a narwhals frame, all of whose columns must hold numbers."""
    if not _is_large(*frame.shape):
        return False
    keys, random, shares = frame.columns, np.random.default_rng(0), 0.0
    rows = np.sort(random.integers(len(frame), size=_CELLS_LOOKED_AT))
    for index in random.choice(len(keys), _COLUMNS_LOOKED_AT, replace=False):
        series = frame.get_column(keys[index])
        if not _holds_numbers(series):
            return False
        values = pandas_numbers(series)  # pandas cannot take rows from an array in the other byte order, and NumPy can
        some = np.flatnonzero(values[rows]) if isinstance(values, np.ndarray) else _cells(series[rows])[0]
        shares += len(some) / len(rows)
        if shares >= _MOST_NONZERO * _COLUMNS_LOOKED_AT:
            return False
    return all(map(_holds_numbers, frame.iter_columns()))


def _holds_numbers(series: Any) -> bool:
    import narwhals as nw

    if pandas_numbers(series) is not None:
        return True
    dtype = series.dtype
    return (dtype.is_integer() and not is_too_wide(series)) or dtype.is_float() or dtype == nw.Boolean


def _cells(series: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are not zero, and their values."""
    values = pandas_numbers(series)
    if hasattr(values, "sp_index") and not is_missing(values.fill_value) and values.fill_value == 0:
        return values.sp_index.to_int_index().indices, values.sp_values
    if not isinstance(values, np.ndarray):
        column = read_series(series)
        assert isinstance(column, Numbers)
        values = column.values if column.missing is None else as_floats(column)
    rows = np.flatnonzero(values != 0)
    return rows, values[rows]


def frame_cells(frame: Any) -> "csr_array":
    """The cells of a narwhals frame of numbers that are not zero, in float64."""
    from scipy.sparse import csc_array

    rows, values = zip(*map(_cells, frame.iter_columns()), strict=True)
    starts = np.cumsum([0, *map(len, rows)])
    return csc_array((np.concatenate(values, dtype=np.float64), np.concatenate(rows), starts), frame.shape).tocsr()
