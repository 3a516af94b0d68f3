"""How one feature's values become bins. Bin 0 is for missing values, and a value equal to an edge is below it."""

import functools
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxboost.data.columns import NOT_A_TIME, Column, Labels, Numbers, Times, as_floats, as_labels

LEVELS_PER_COLUMN = 255
MAX_LEVELS = 64 * LEVELS_PER_COLUMN
_EXACT_IN_FLOAT = 2**53
_DATE_LIKE = re.compile(r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([T ]|$)")
_NUMBER_LIKE = re.compile(r"\s*[-+]?[$€£]?\s*(\d[\d.,' ]*|[.,]\d+)([eE][-+]?\d+)?\s*[%$€£]?\s*")


@dataclass(frozen=True, eq=False)
class NumberFeature:
    edges: np.ndarray  # float64; or int64 or uint64, for integers that float64 would merge

    def values(self, column: Column) -> Numbers:
        if isinstance(column, Labels):
            return Numbers(np.array([_as_number(level) for level in column.levels], np.float64)[column.codes])
        if isinstance(column, Times):
            raise ValueError("It held numbers when the model was fitted, but now holds times.")
        return column


@dataclass(frozen=True, eq=False)
class TimeFeature:
    edges: np.ndarray  # int64 ticks
    dtype: str  # such as "datetime64[us]"
    zoned: bool

    def values(self, column: Column) -> Numbers:
        if isinstance(column, Numbers) and np.isnan(as_floats(column)).all():
            return column
        if not isinstance(column, Times) or column.values.dtype.kind != np.dtype(self.dtype).kind:
            raise ValueError(f"It held {self.dtype} when the model was fitted. Convert it to that type again.")
        if column.zoned != self.zoned:
            then, now = ("had a", "none") if self.zoned else ("had no", "one")
            raise ValueError(f"It {then} time zone when the model was fitted, but now has {now}.")
        missing = np.isnat(column.values)
        tick = np.ones((), f"timedelta64[{np.datetime_data(column.values.dtype)[0]}]").astype("m8[ns]").astype(np.int64)
        if not self.dtype.endswith("[ns]"):
            return Numbers(column.values.astype(self.dtype).view(np.int64), missing)
        reach = -(NOT_A_TIME + 1) // tick  # nanoseconds span only 1677 to 2262
        return Numbers(np.clip(column.values.view(np.int64), -reach, reach) * tick, missing)


@dataclass(frozen=True, eq=False)
class CategoryFeature:
    """Level i has bin i % 255 + 1 in binned column i // 255, and bin 0 in the feature's other columns.

    So a feature with many levels keeps them all apart, with no use of the target. Missing is a level like any other.
    """

    levels: tuple[Any, ...]  # most frequent first

    @functools.cached_property
    def _positions(self) -> dict[Any, int]:
        positions = {level: position for position, level in enumerate(self.levels)}
        # A reader that guesses types gives "7" for 7, or the reverse; neither loses anything.
        respelt = {_respelt(level): position for level, position in positions.items() if level is not None}
        return {**respelt, **positions}

    def codes(self, column: Column) -> np.ndarray:
        """Each row's position in `levels`, or -1 for a level that is not there."""
        if isinstance(column, Times):
            raise ValueError("It held categories when the model was fitted, but now holds times.")
        labels = column if isinstance(column, Labels) else as_labels(column)
        known = np.array([self._positions.get(level, -1) for level in labels.levels], np.int32)
        kinds = {isinstance(level, str) for level, code in zip(labels.levels, known, strict=True) if code < 0 and level}
        if kinds and self._is_text is not None and kinds != {self._is_text}:
            self._check_change_of_type(labels, known)
        return known[labels.codes]

    @functools.cached_property
    def _is_text(self) -> bool | None:
        kinds = {isinstance(level, str) for level in self.levels if level is not None}
        return kinds.pop() if len(kinds) == 1 else None

    def _check_change_of_type(self, labels: Labels, known: np.ndarray) -> None:
        """An unknown level of the other type is simply new only if all levels could be spelt in both ways."""
        levels = self.levels if self._is_text else labels.levels
        if not all(_respelt(level) != level for level in levels if isinstance(level, str)):
            then, now = ("text", "numbers") if self._is_text else ("numbers", "text")
            example = next(level for level, code in zip(labels.levels, known, strict=True) if code < 0 and level)
            raise ValueError(f"Its categories were {then} when the model was fitted, but now are {now} ({example!r}).")


Feature = NumberFeature | TimeFeature | CategoryFeature


def _respelt(level: Any) -> Any:
    """A number as text, or text as the number that prints as it; anything else unchanged."""
    if not isinstance(level, str):
        return str(int(level) if isinstance(level, float) and level.is_integer() else level)
    if re.fullmatch(r"0|-?[1-9]\d{0,18}", level):
        return int(level)
    return float(level) if re.fullmatch(r"-?\d+\.\d+", level) and str(float(level)) == level else level


def _as_number(level: Any) -> float:
    try:
        return math.nan if level is None else float(level)
    except ValueError:
        raise ValueError(f"It held numbers when the model was fitted, but now holds the text {level!r}.") from None


def bin_counts(feature: Feature) -> list[int]:
    """The number of bins in each of a feature's binned columns."""
    if not isinstance(feature, CategoryFeature):
        return [len(feature.edges) + 2]
    size = max(len(feature.levels), 1)
    return [min(size - first, LEVELS_PER_COLUMN) + 1 for first in range(0, size, LEVELS_PER_COLUMN)]


def bin_integers(column: Numbers, edges: np.ndarray) -> np.ndarray:
    """Bin by integer edges, comparing exactly."""
    values, missing, limits = column.values, column.missing, np.iinfo(edges.dtype)
    if values.dtype.kind == "f":
        missing, top = np.isnan(values), np.nextafter(float(limits.max), 0)
        values = np.clip(np.ceil(np.nan_to_num(values.astype(np.float64))), limits.min, top)
    else:
        values = np.clip(
            values, max(limits.min, np.iinfo(values.dtype).min), min(limits.max, np.iinfo(values.dtype).max)
        )
    bins = 1 + np.searchsorted(edges, values.astype(edges.dtype))
    return bins if missing is None else np.where(missing, 0, bins)


def fit_feature(column: Column, rows: np.ndarray | slice, sample: np.ndarray | slice, max_bin: int) -> Feature:
    """Choose categories from `rows`, or edges from a `sample` of them."""
    if isinstance(column, Labels):
        return _fit_categories(column, rows)
    if isinstance(column, Times):
        times = column.values[sample]
        times = times[~np.isnat(times)]
        dtype = "datetime64[us]" if times.dtype.kind == "M" else "timedelta64[us]"
        if np.any(times.astype(dtype) != times):
            dtype = dtype.replace("us", "ns")
        return TimeFeature(_edges(times.astype(dtype).view(np.int64), max_bin), dtype, column.zoned)
    values = column.values[sample]
    if values.dtype.kind != "f":
        values = values if column.missing is None else values[~column.missing[sample]]
        if not len(values) or max(-int(values.min()), int(values.max())) <= _EXACT_IN_FLOAT:
            values = values.astype(np.float64)
    return NumberFeature(_edges(values, max_bin))


def _edges(values: np.ndarray, max_bin: int) -> np.ndarray:
    """Edges midway between neighbouring values, that make bins of about equal counts."""
    values = np.sort(values)
    if values.dtype.kind == "f":
        values = values[: np.searchsorted(values, np.nan)]
    # Each edge follows one of these rows. Even steps will do unless some value fills much of a bin.
    ends = np.arange(1, max_bin) * len(values) // max_bin - 1
    ends = np.searchsorted(values, values[ends], "right") - 1 if len(values) >= 4 * max_bin else ends[:0]
    if not len(ends) or np.diff(ends, prepend=-1, append=len(values) - 1).min() < 0.9 * len(values) / max_bin:
        ends = np.flatnonzero(values[1:] != values[:-1])
    if len(ends) >= max_bin:
        counts = np.diff(ends, prepend=-1, append=len(values) - 1)
        while counts.max() > (fair := counts.sum() / max_bin) * 1.01:  # a frequent value can fill only one bin
            counts = np.minimum(counts, fair)
        chosen = np.searchsorted(np.cumsum(counts), fair * (np.arange(1, max_bin) - 1e-6))
        ends = ends[np.unique(np.minimum(chosen, len(ends) - 1))]
    below, above = values[ends], values[ends + 1]
    if values.dtype.kind != "f":
        return below // 2 + above // 2 + (below & above & 1)
    below, above, greatest = below.astype(np.float64), above.astype(np.float64), np.finfo(np.float64).max
    middle = np.clip(below, -greatest, greatest) / 2 + np.clip(above, -greatest, greatest) / 2
    return np.where((below <= middle) & (middle < above), middle, below)


def _fit_categories(column: Labels, rows: np.ndarray | slice) -> CategoryFeature:
    counts: dict[Any, int] = {}
    frequencies = np.bincount(column.codes[rows], minlength=len(column.levels)).tolist()
    for level, count in zip(column.levels, frequencies, strict=True):
        if count:
            counts[level] = counts.get(level, 0) + count
    return fit_categories(counts, column.declared)


def fit_categories(counts: dict[Any, int], declared: bool) -> CategoryFeature:
    """Choose categories from the number of rows that have each level."""
    if not declared:
        _refuse_numbers_as_text([level for level in counts if level is not None])
    if len(counts) > LEVELS_PER_COLUMN:
        counts = {level: count for level, count in counts.items() if count > 1}  # a lone row teaches nothing
    return CategoryFeature(tuple(sorted(counts, key=lambda level: (-counts[level], repr(level)))[:MAX_LEVELS]))


def _refuse_numbers_as_text(levels: list[Any]) -> None:
    texts = list(map(str, levels))
    if len(texts) > LEVELS_PER_COLUMN and sum(bool(_DATE_LIKE.match(text)) for text in texts) > 0.9 * len(texts):
        raise ValueError(
            f"It is text, but its {len(texts):,} distinct values look like dates, such as {texts[0]!r}. "
            "Parse it into datetimes, or make it categorical."
        )
    words = [text for text in texts if not _NUMBER_LIKE.fullmatch(text)]
    if len(texts) <= 10 or len(words) > max(2, len(texts) / 10) or all(map(str.isdigit, texts)):
        return
    odd = words or [text for text in texts if not re.fullmatch(r"[-+]?\d*\.?\d*", text)] or texts
    raise ValueError(
        f"It is text, but its values look like numbers, such as {odd[0]!r} among {len(texts):,} distinct values. "
        "Convert it to numbers, with stray words as missing and points for decimals, or make it categorical."
    )
