"""Reading arrays, frames and sparse matrices one column at a time, with no loss of meaning."""

import datetime
import numbers
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

_FEW_ROWS = 4096
NOT_A_TIME = np.iinfo(np.int64).min


@dataclass(frozen=True)
class Numbers:
    values: np.ndarray  # float32, float64, int64 or uint64
    missing: np.ndarray | None = None  # for integers; floats use NaN


@dataclass(frozen=True)
class Times:
    values: np.ndarray  # datetime64, in UTC if zoned, or timedelta64
    zoned: bool = False


@dataclass(frozen=True)
class Labels:
    codes: np.ndarray  # positions in `levels`
    levels: list[Any]  # str, int, float or bool, with None for missing
    declared: bool  # the user made it categorical, rather than it just holding text


Column = Numbers | Times | Labels


@dataclass(frozen=True)
class Columns:
    """A table of any kind."""

    n_rows: int
    n_columns: int
    read: Callable[[int], Column]
    names: tuple[str, ...] | None = None
    matrix: np.ndarray | None = None  # the whole table as floats, where that is to hand

    def name(self, index: int) -> str:
        """How a message refers to a column."""
        return repr(self.names[index]) if self.names else str(index)


def open_table(X: Any) -> Columns:
    """Wrap a 2-D array, a pandas, polars or Arrow frame, or a SciPy sparse matrix."""
    if not isinstance(X, np.ndarray):
        if (frame := as_narwhals(X, "frame")) is not None:
            return _open_frame(frame)
        sparse = sys.modules.get("scipy.sparse")
        if sparse is not None and sparse.issparse(X) and X.ndim == 2:
            return _open_sparse(sparse.csc_array(X))
    array = _as_array(X)
    if array.ndim != 2:
        raise ValueError(
            f"X must be a data frame or a 2-D array of rows by features, but this {type(X).__name__} has shape "
            f"{array.shape}.{_how_to_make_a_table(X, array.ndim)}"
        )
    matrix = array if array.dtype in (np.float32, np.float64) else None
    return Columns(len(array), array.shape[1], lambda index: read_array(array[:, index]), matrix=matrix)


def _open_sparse(matrix: Any) -> Columns:
    def read(index: int) -> Column:
        stored, values = slice(*matrix.indptr[index : index + 2]), np.zeros(matrix.shape[0], matrix.dtype)
        np.add.at(values, matrix.indices[stored], matrix.data[stored])
        return read_array(values)

    return Columns(matrix.shape[0], matrix.shape[1], read)


def _how_to_make_a_table(X: Any, ndim: int) -> str:
    if isinstance(X, dict):
        return " Make a frame of it, as in pandas.DataFrame(X) for columns or pandas.DataFrame([X]) for one row."
    if hasattr(X, "to_frame"):
        return " Use X.to_frame() for one feature, or take one row as a frame, as in frame[i : i + 1]."
    return " Reshape your data with X.reshape(-1, 1) for one feature or X.reshape(1, -1) for one row." * (ndim == 1)


def _as_array(X: Any) -> np.ndarray:
    if np.ma.isMaskedArray(X):
        return X.filled(np.nan) if X.dtype.kind == "f" else np.where(np.ma.getmaskarray(X), np.array(None), X.data)
    array = np.asarray(X)
    # NumPy turns a list's numbers into text when text stands beside them.
    return np.array(X, dtype=object) if isinstance(X, list | tuple) and array.dtype.kind == "U" else array


def as_narwhals(data: Any, kind: str) -> Any:
    """`data` as a narwhals "frame" or "series", or None if it is not one."""
    if not any(name in sys.modules for name in ("pandas", "polars", "pyarrow")):
        return None  # spares array users the import
    import narwhals as nw

    if (arrow := sys.modules.get("pyarrow")) is not None:
        if isinstance(data, arrow.Array):
            data = arrow.chunked_array([data])
        elif isinstance(data, arrow.RecordBatch):
            data = arrow.table(data)
    wrapped = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError("A lazy frame cannot be read in place. Collect it first.")
    return wrapped if isinstance(wrapped, nw.DataFrame if kind == "frame" else nw.Series) else None


def _open_frame(frame: Any) -> Columns:
    keys = frame.columns
    names = tuple(map(str, keys))
    if len(set(names)) < len(names):
        raise ValueError(f"X has several columns called {max(names, key=names.count)!r}. Give each its own name.")
    matrix = None
    if frame.implementation.is_pandas() and len(frame) <= _FEW_ROWS:  # pandas is slow to hand over a column
        native = frame.to_native()
        if all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in native.dtypes):
            matrix = native.to_numpy(np.float64)
    return Columns(len(frame), len(names), lambda index: read_series(frame.get_column(keys[index])), names, matrix)


def read_series(series: Any) -> Column:
    """Read a narwhals series."""
    import narwhals as nw

    dtype = series.dtype
    if dtype.is_integer():
        if not series.null_count():
            return read_array(series.to_numpy())
        return Numbers(_widen(series.fill_null(0).to_numpy()), series.is_null().to_numpy())
    if dtype.is_float() or (dtype == nw.Boolean and not series.null_count()):
        return read_array(series.to_numpy())
    if dtype == nw.Datetime and dtype.time_zone is not None:
        return Times(series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy(), zoned=True)
    if dtype in (nw.Datetime, nw.Duration):
        return read_array(series.to_numpy())
    if dtype == nw.Categorical and series.implementation.is_pandas():
        native = series.to_native().cat
        levels = [None, *map(_plain, native.categories.tolist())]
        return Labels(native.codes.to_numpy().astype(np.intp) + 1, levels, declared=True)
    values = series.to_list()
    for row in np.flatnonzero(series.is_null().to_numpy()):
        values[row] = None
    return _read_objects(values, declared=dtype in (nw.Categorical, nw.Enum))


def _widen(integers: np.ndarray) -> np.ndarray:
    return integers.astype(np.uint64 if integers.dtype == np.uint64 else np.int64, copy=False)


def read_array(values: np.ndarray) -> Column:
    """Read a 1-D array."""
    kind = values.dtype.kind
    if kind in "iub":
        return Numbers(_widen(values))
    if kind in "mM":
        return Times(values)
    if kind in "OUST":
        return _read_objects(values.tolist(), declared=False)
    if kind == "c":
        raise ValueError("Complex data not supported. Give the real and imaginary parts a column each.")
    return Numbers(values.astype(np.float32 if values.itemsize <= 4 else np.float64, copy=False))


def _plain(level: Any) -> Any:
    """A level as something that JSON holds exactly."""
    if isinstance(level, np.number | np.bool_):
        return level.item()
    return level if level is None or type(level) in (int, float, bool) else str(level)


def is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _read_objects(values: Sequence[Any], declared: bool) -> Column:
    try:
        distinct = dict.fromkeys(values)
    except TypeError as error:
        raise TypeError(f"Each argument must be a string, a number or a time ({error}).") from None
    positions = {value: position for position, value in enumerate(distinct)}
    codes = np.fromiter(map(positions.__getitem__, values), np.intp, len(values))
    levels: list[Any] = [None if is_missing(value) else value for value in distinct]

    def all_are(kinds: Any) -> bool:
        return not declared and all(level is None or isinstance(level, kinds) for level in levels)

    if all_are(numbers.Integral) and all(abs(level or 0) < 2**63 for level in levels):
        missing = np.array([level is None for level in levels], bool)
        return Numbers(np.array([level or 0 for level in levels], np.int64)[codes], missing[codes])
    if all_are(numbers.Real | Decimal | np.bool_):
        return Numbers(np.array([np.nan if level is None else float(level) for level in levels])[codes])
    if all_are(datetime.timedelta):
        return Times(np.array(levels, "timedelta64[us]")[codes])
    if all_are(datetime.time):
        seconds = [t and 3600 * t.hour + 60 * t.minute + t.second + t.microsecond / 1e6 for t in levels]
        return Numbers(np.array(seconds, float)[codes])
    if all_are(datetime.date):
        zoned = [getattr(level, "tzinfo", None) is not None for level in levels]
        naive = [
            t.astimezone(datetime.UTC).replace(tzinfo=None) if z else t for t, z in zip(levels, zoned, strict=True)
        ]
        return Times(np.array(naive, "datetime64[us]")[codes], any(zoned))
    return Labels(codes, list(map(_plain, levels)), declared)


def as_floats(column: Numbers) -> np.ndarray:
    """The values as floats, with NaN for missing."""
    if column.values.dtype.kind == "f":
        return column.values
    values = column.values.astype(np.float64)
    return values if column.missing is None else np.where(column.missing, np.nan, values)


def as_labels(column: Numbers) -> Labels:
    """Numbers, taken as the names of categories."""
    distinct, codes = np.unique(column.values, return_inverse=True)
    levels = [None if level != level else level for level in distinct.tolist()]
    if column.missing is not None:
        codes = np.where(column.missing, len(levels), codes)
    return Labels(codes, [*levels, None], declared=True)
