"""Reading a column of an array or a frame, with no loss of meaning."""

import dataclasses
import datetime
import math
import numbers
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

FEW_ROWS = 4096
_MOST_LEVELS_READ = 1000  # of a categorical with fewer rows; past this it is quicker to find those that are used
EXACT_IN_FLOAT = 2**53
NOT_A_TIME = np.iinfo(np.int64).min

Level = str | int | float | None  # what JSON holds exactly, booleans included. None is the level of missing values


@dataclass(frozen=True)
class Labels:
    codes: np.ndarray  # positions in `levels`
    levels: list[Level]
    declared: bool  # the user made it categorical, rather than it just holding text
    legacy_levels: list[Level] | None = None  # for models from version 1 files, if they spell the levels otherwise


@dataclass(frozen=True)
class Objects:
    """What a column held before it became numbers or times, kept where that is what names its categories."""

    codes: np.ndarray  # positions in `distinct`
    distinct: list[object]  # None for missing


@dataclass(frozen=True)
class Numbers:
    values: np.ndarray  # float32, float64, int64 or uint64
    missing: np.ndarray | None = None  # for integers; floats use NaN
    time_of_day: bool = False  # the values are seconds since midnight
    original: Objects | None = None  # booleans, times of day, or integers of more than 64 bits


@dataclass(frozen=True)
class Times:
    values: np.ndarray  # datetime64, in UTC if zoned, or timedelta64
    zoned: bool = False
    original: Objects | None = None  # periods, or NumPy's scalars


Column = Numbers | Times | Labels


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


def as_numpy(data: Any) -> np.ndarray:
    """An array, a list or a series as an array."""
    if (series := as_narwhals(data, "series")) is None:
        return np.asarray(data)
    return np.array(series.to_list(), object) if is_too_wide(series) else np.asarray(series.to_numpy())


def is_too_wide(series: Any) -> bool:
    """Whether a narwhals series holds integers that NumPy has no type for."""
    import narwhals as nw

    return series.dtype in (nw.Int128, nw.UInt128)


def pandas_numbers(series: Any) -> Any:
    """The NumPy array of numbers or the `SparseArray` behind a narwhals series of pandas', or else None.

    Asking narwhals for their type and missing values takes longer than reading them.
    """
    if not series.implementation.is_pandas():
        return None
    native = series.to_native()
    is_plain = isinstance(native.dtype, np.dtype | sys.modules["pandas"].SparseDtype) and native.dtype.kind in "biuf"
    return native.values if is_plain else None


def read_series(series: Any) -> Column:
    """Read a narwhals series."""
    import narwhals as nw

    if (values := pandas_numbers(series)) is not None:
        return read_array(np.asarray(values))
    dtype = series.dtype
    if dtype.is_integer() and not is_too_wide(series):
        if not series.null_count():
            return read_array(series.to_numpy())
        return Numbers(_widen(series.fill_null(0).to_numpy()), series.is_null().to_numpy())
    if dtype.is_float() or (dtype == nw.Boolean and not series.null_count()):
        return read_array(series.to_numpy())
    if dtype == nw.Datetime and dtype.time_zone is not None:
        return Times(series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy(), zoned=True)
    if dtype in (nw.Datetime, nw.Duration):
        return read_array(series.to_numpy())
    if series.implementation.is_pandas() and series.to_native().dtype.name == "category":
        return _read_pandas_categorical(series.to_native().array)
    is_text = dtype in (nw.String, nw.Categorical, nw.Enum) and getattr(series.to_native(), "dtype", None) != object  # noqa: E721
    if is_text and len(series) > FEW_ROWS and series.null_count() < len(series):
        return _read_text(series, declared=dtype != nw.String)
    values = series.to_list()
    for row in np.flatnonzero(series.is_null().to_numpy()):
        values[row] = None
    return _read_objects(values, declared=dtype in (nw.Categorical, nw.Enum))


def _read_text(series: Any, *, declared: bool) -> Labels:
    """The frame's own library numbers the values, several times faster than Python would."""
    import narwhals as nw

    if series.implementation.is_pandas():
        codes, distinct = series.to_native().factorize()
        return Labels(codes + 1, [None, *map(_plain, distinct.tolist())], declared)
    present, codes = series.drop_nulls(), np.zeros(len(series), np.intp)
    distinct = present.unique(maintain_order=True).to_list()
    numbered = present.replace_strict(distinct, list(range(1, len(distinct) + 1)), return_dtype=nw.Int64)
    codes[~series.is_null().to_numpy()] = numbered.to_numpy()
    return Labels(codes, [None, *map(_plain, distinct)], declared)


def _read_pandas_categorical(values: Any) -> Labels:
    if len(values.categories) > max(len(values), _MOST_LEVELS_READ):
        values = values.remove_unused_categories()
    codes, levels = values.codes.astype(np.intp) + 1, [None, *map(_plain, values.categories.tolist())]
    legacy_levels = None
    if values.ordered and hasattr(values.categories, "closed") and not codes.all():
        # Beside a missing value, pandas hands over the bin (0, 1] as (0.0, 1.0], and that is what version 1 saved.
        with_missing = values.from_codes(np.arange(-1, len(values.categories)), dtype=values.dtype).tolist()
        legacy_levels = [None, *map(_plain, with_missing[1:])]
    return Labels(codes, levels, declared=True, legacy_levels=legacy_levels)


def _widen(integers: np.ndarray) -> np.ndarray:
    return integers.astype(np.uint64 if integers.dtype == np.uint64 else np.int64, copy=False)


def read_array(values: np.ndarray) -> Column:
    """Read a 1-D array."""
    kind = values.dtype.kind
    if kind == "b":
        codes = _widen(values)
        return Numbers(codes, original=Objects(codes, [False, True]))
    if kind in "iu":
        return Numbers(_widen(values))
    if kind in "mM":
        uneven = np.datetime_data(values.dtype)[0] in "YM"  # years and months have no fixed number of ticks
        return Times(values.astype(f"{kind}8[s]") if uneven else values)
    if kind in "OUST":
        return _read_objects(values.tolist(), declared=False)
    if kind == "c":
        raise ValueError("Complex data not supported. Give the real and imaginary parts a column each.")
    return Numbers(values.astype(np.float32 if values.itemsize <= 4 else np.float64, copy=False))


def _plain(value: Any) -> Level:
    if type(value) is str:
        return value
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    return value if value is None or type(value) in (int, float, bool) else str(value)


def is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _read_objects(values: Sequence[Any], declared: bool) -> Column:
    try:
        distinct = dict.fromkeys(values)
    except TypeError as error:
        raise TypeError(f"Each argument must be a string, a number or a time ({error}).") from None
    positions = {value: position for position, value in enumerate(distinct)}
    codes = np.fromiter(map(positions.__getitem__, values), np.intp, len(values))
    objects = Objects(codes, [None if is_missing(value) else value for value in distinct])
    types = {type(value) for value in objects.distinct if value is not None}
    period = getattr(sys.modules.get("pandas"), "Period", ())

    def all_are(*kinds: Any) -> bool:
        return not declared and all(issubclass(each, kinds) for each in types)

    if all_are(numbers.Real, Decimal, np.bool_) and np.timedelta64 not in types:  # which NumPy counts as an integer
        return _read_numbers(objects, integers=all_are(numbers.Integral, np.bool_))
    if all_are(datetime.time):
        seconds = [np.nan if time is None else _seconds_since_midnight(time) for time in objects.distinct]
        return Numbers(np.array(seconds)[codes], time_of_day=True, original=objects)
    if all_are(datetime.timedelta, np.timedelta64):
        return _read_times(objects, "timedelta64")
    if all_are(datetime.date, np.datetime64, period):
        return _read_times(objects, "datetime64")
    return Labels(codes, list(map(_plain, objects.distinct)), declared)


def _read_numbers(objects: Objects, integers: bool) -> Numbers:
    """Whole numbers stay exact if 64 bits hold them."""
    distinct: list[Any] = objects.distinct
    floats = np.array([np.nan if value is None else _as_float(value) for value in distinct])
    if not integers and not _are_long_whole_decimals(distinct, floats):
        return Numbers(floats[objects.codes])
    whole = [int(value or 0) for value in distinct]
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= min(whole, default=0) and max(whole, default=0) <= np.iinfo(dtype).max:
            booleans = any(isinstance(value, bool | np.bool_) for value in distinct)
            values, missing = np.array(whole, dtype)[objects.codes], np.isnan(floats)[objects.codes]
            return Numbers(values, missing, original=objects if booleans else None)
    exact = Objects(objects.codes, [None if value is None else int(value) for value in distinct])
    return Numbers(floats[objects.codes], original=exact)


def _as_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _are_long_whole_decimals(distinct: list[Any], floats: np.ndarray) -> bool:
    """Databases give their widest integers as decimals."""
    if np.isinf(floats).any() or not (np.abs(floats) >= EXACT_IN_FLOAT).any():
        return False
    return all(value is None or (isinstance(value, Decimal) and value == int(value)) for value in distinct)


def _seconds_since_midnight(time: Any) -> float:
    return 3600 * time.hour + 60 * time.minute + time.second + time.microsecond / 1e6


def _read_times(objects: Objects, kind: str) -> Times:
    """A period is the time at which it starts."""
    times: list[Any] = []
    zoned, unit = False, "us"
    for time in objects.distinct:
        if hasattr(time, "start_time"):
            time = time.start_time.to_datetime64()
        if isinstance(time, np.datetime64 | np.timedelta64):
            unit = "ns" if time != time.astype(f"{kind}[us]") else unit
        elif isinstance(time, datetime.datetime) and time.tzinfo is not None:
            zoned, time = True, time.astimezone(datetime.UTC).replace(tzinfo=None)
        times.append(time)
    standard = all(isinstance(time, datetime.date | datetime.timedelta | None) for time in objects.distinct)
    return Times(np.array(times, f"{kind}[{unit}]")[objects.codes], zoned, None if standard else objects)


def missing_rows(column: Column) -> np.ndarray:
    """Whether each row's value is missing."""
    if isinstance(column, Labels):
        return np.array([level is None for level in column.levels], bool)[column.codes]
    return np.isnat(column.values) if isinstance(column, Times) else np.isnan(as_floats(column))


def as_floats(column: Numbers) -> np.ndarray:
    """The values as floats, with NaN for missing."""
    if column.values.dtype.kind == "f":
        return column.values
    values = column.values.astype(np.float64)
    return values if column.missing is None else np.where(column.missing, np.nan, values)


def as_legacy_labels(column: Column) -> Labels:
    """The categories that a model from a version 1 file sees in a column."""
    if isinstance(column, Labels):
        return Labels(column.codes, column.legacy_levels or column.levels, column.declared)
    return as_labels(dataclasses.replace(column, original=None) if isinstance(column, Numbers) else column)


def as_labels(column: Column) -> Labels:
    """A column's values, taken as the names of categories."""
    if isinstance(column, Labels):
        return column
    if column.original is not None:
        return Labels(column.original.codes, list(map(_plain, column.original.distinct)), declared=True)
    if isinstance(column, Times):
        if not missing_rows(column).all():
            raise ValueError("It held categories when the model was fitted, but now holds times.")
        return Labels(np.zeros(len(column.values), np.intp), [None], declared=True)
    distinct, codes = np.unique(column.values, return_inverse=True)
    levels = [None if level != level else level for level in distinct.tolist()]
    if column.missing is not None:
        codes = np.where(column.missing, len(levels), codes)
    return Labels(codes, [*levels, None], declared=True)
