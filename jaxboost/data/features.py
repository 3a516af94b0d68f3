"""How one feature's values become bins. Bin 0 is for missing values, and a value equal to an edge is below it."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxboost.data.columns import (
    EXACT_IN_FLOAT,
    NOT_A_TIME,
    Column,
    Labels,
    Level,
    Numbers,
    Times,
    as_labels,
    as_legacy_labels,
    missing_rows,
)
from jaxboost.data.levels import LegacyLevelFinder, LevelFinder
from jaxboost.data.text import Texts
from jaxboost.kernels import host

LEVELS_PER_COLUMN = 255
MAX_LEVELS = 64 * LEVELS_PER_COLUMN
_FEW_LEVELS = 10  # so few are categories, whatever they look like


@dataclass(frozen=True, eq=False)
class NumberFeature:
    edges: np.ndarray  # float64; or int64 or uint64, for integers that float64 would merge
    time_of_day: bool = False  # the numbers are seconds since midnight
    legacy: bool = False  # from a version 1 file, which does not say whether they are

    def values(self, column: Column) -> Numbers:
        if isinstance(column, Numbers) and (self.time_of_day or self.legacy or not column.time_of_day):
            return column
        if isinstance(column, Labels):
            return Numbers(np.array([self._parse(level) for level in column.levels], np.float64)[column.codes])
        if missing_rows(column).all():
            return Numbers(np.full(len(column.values), np.nan))
        raise ValueError(self._change_to("times" if isinstance(column, Times) else "times of day"))

    def _parse(self, level: Level) -> float:
        if level is None or not str(level).strip():
            return math.nan
        try:
            return float(level)
        except ValueError:
            raise ValueError(self._change_to(f"the text {level!r}")) from None

    def _change_to(self, now: str) -> str:
        then = "times of day" if self.time_of_day else "numbers"
        return f"It held {then} when the model was fitted, but now holds {now}. Convert it to {then} again."


@dataclass(frozen=True, eq=False)
class TimeFeature:
    edges: np.ndarray  # int64 ticks
    dtype: str  # such as "datetime64[us]"
    zoned: bool

    def values(self, column: Column) -> Numbers:
        missing = missing_rows(column)
        if missing.all():  # a reader gives such a column any type
            return Numbers(np.zeros(len(missing), np.int64), missing)
        if not isinstance(column, Times) or column.values.dtype.kind != np.dtype(self.dtype).kind:
            raise ValueError(f"It held {self.dtype} when the model was fitted. Convert it to that type again.")
        if column.zoned != self.zoned:
            then, now = ("had a", "none") if self.zoned else ("had no", "one")
            raise ValueError(f"It {then} time zone when the model was fitted, but now has {now}.")
        if not self.dtype.endswith("[ns]"):
            return Numbers(column.values.astype(self.dtype).view(np.int64), missing)
        tick = np.ones((), f"timedelta64[{np.datetime_data(column.values.dtype)[0]}]").astype("m8[ns]").astype(np.int64)
        reach = -(NOT_A_TIME + 1) // tick  # nanoseconds span only 1677 to 2262
        return Numbers(np.clip(column.values.view(np.int64), -reach, reach) * tick, missing)


@dataclass(frozen=True, eq=False)
class CategoryFeature:
    """Level i has bin i % 255 + 1 in binned column i // 255, and bin 0 in the feature's other columns.

    So a feature with many levels keeps them all apart, with no use of the target. Missing is a level like any other.
    """

    levels: tuple[Level, ...]  # most frequent first
    identifiers: bool = False  # most training rows had levels too rare to keep, so unseen ones are no surprise
    legacy: bool = False  # from a version 1 file, and matches values to levels as it did then

    @functools.cached_property
    def finder(self) -> LevelFinder | LegacyLevelFinder:
        return LegacyLevelFinder(self.levels) if self.legacy else LevelFinder(self.levels)

    def codes(self, column: Column) -> np.ndarray:
        """Each row's position in `levels`, or `UNSEEN`."""
        labels = as_legacy_labels(column) if self.legacy else as_labels(column)
        used = np.flatnonzero(np.bincount(labels.codes, minlength=len(labels.levels)))
        values = [labels.levels[code] for code in used.tolist()]
        if not self.identifiers:
            self.finder.check_types(values)
        positions = np.empty(len(labels.levels), np.int32)
        positions[used] = [self.finder.find(value) for value in values]
        return positions[labels.codes]


Feature = NumberFeature | TimeFeature | CategoryFeature


def bin_counts(feature: Feature) -> list[int]:
    """The number of bins in each of a feature's binned columns."""
    if not isinstance(feature, CategoryFeature):
        return [len(feature.edges) + 2]
    size = max(len(feature.levels), 1)
    return [min(size - first, LEVELS_PER_COLUMN) + 1 for first in range(0, size, LEVELS_PER_COLUMN)]


@functools.cache
def _bins_by_code(width: int) -> np.ndarray:
    """Each code's bins in that many columns, as one item. The last is for `UNSEEN`."""
    bins = np.arange(1, LEVELS_PER_COLUMN + 1, dtype=np.uint8)[:, None]
    rows = np.vstack([np.kron(np.eye(width, dtype=np.uint8), bins), np.zeros(width, np.uint8)])
    return rows.view(np.dtype((np.void, width)))[:, 0]


def bin_codes(codes: np.ndarray, out: np.ndarray) -> None:
    """Write a category's `codes` into its binned columns, (rows, columns)."""
    by_code = _bins_by_code(out.shape[1])
    out.view(by_code.dtype)[:, 0] = by_code.take(codes)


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


def for_fitting(column: Column, categorical: bool) -> Column:
    """A column as a feature is learned from it. `categorical` is whether `categorical_features` names it."""
    if isinstance(column, Times) and column.original is None:
        return column
    if categorical:
        return dataclasses.replace(as_labels(column), declared=True)
    if isinstance(column, Numbers) and column.original is not None and column.values.dtype.kind == "f":
        n_distinct = sum(value is not None for value in column.original.distinct)
        if 2 * len(np.unique(column.values[~np.isnan(column.values)])) <= n_distinct:
            raise ValueError(
                "Its integers need more than 64 bits, and floats cannot tell them apart. "
                "Subtract a constant from it, or name it in categorical_features."
            )
    return column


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
        return TimeFeature(choose_edges(times.astype(dtype).view(np.int64), max_bin), dtype, column.zoned)
    values = column.values[sample]
    if values.dtype.kind != "f":
        values = values if column.missing is None else values[~column.missing[sample]]
        if not len(values) or max(-int(values.min()), int(values.max())) <= EXACT_IN_FLOAT:
            values = values.astype(np.float64)
    return NumberFeature(choose_edges(values, max_bin), column.time_of_day)


def choose_edges(values: np.ndarray, max_bin: int) -> np.ndarray:
    """Edges midway between neighbouring values, that make bins of about equal counts."""
    values = host.sorted_copy(values)
    if values.dtype.kind == "f":
        values = values[: np.searchsorted(values, np.nan)]
    # Each edge follows one of these rows. Even steps will do unless some value fills much of a bin.
    ends = np.arange(1, max_bin) * len(values) // max_bin - 1
    ends = np.searchsorted(values, values[ends], "right") - 1 if len(values) >= 4 * max_bin else ends[:0]
    if not len(ends) or np.diff(ends, prepend=-1, append=len(values) - 1).min() < 0.9 * len(values) / max_bin:
        ends = np.flatnonzero(values[1:] != values[:-1])
    if len(ends) >= max_bin:
        ends = ends[_even_ends(np.diff(ends, prepend=-1, append=len(values) - 1), max_bin)]
    return edges_between(values[ends], values[ends + 1])


def edges_of_counts(distinct: np.ndarray, counts: np.ndarray, max_bin: int) -> np.ndarray:
    """The same from more than `max_bin` rising values and their counts. A value in most rows is not listed."""
    if counts.max() < 0.75 * counts.sum():  # past that, even steps never do
        return choose_edges(np.repeat(distinct, counts), max_bin)
    ends = _even_ends(counts, max_bin)
    return edges_between(distinct[ends], distinct[ends + 1])


def _even_ends(counts: np.ndarray, max_bin: int) -> np.ndarray:
    """The last value in each bin but the last, as places among the `counts` of more values than there are bins."""
    while counts.max() > (fair := counts.sum() / max_bin) * 1.01:  # a frequent value can fill only one bin
        counts = np.minimum(counts, fair)
    chosen = np.searchsorted(np.cumsum(counts), fair * (np.arange(1, max_bin) - 1e-6))
    return np.unique(np.minimum(chosen, len(counts) - 2))


def edges_between(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """An edge midway between each two values, which is never the greater."""
    if below.dtype.kind != "f":
        return below // 2 + above // 2 + (below & above & 1)
    below, above, greatest = below.astype(np.float64), above.astype(np.float64), np.finfo(np.float64).max
    middle = np.clip(below, -greatest, greatest) / 2 + np.clip(above, -greatest, greatest) / 2
    return np.where((below <= middle) & (middle < above), middle, below)


def bin_middles(edges: np.ndarray) -> np.ndarray:
    """A number in each bin between float `edges`, and one in each of the two outer bins."""
    if not len(edges):
        return np.zeros(1)
    usable = edges[np.abs(edges) < 1e307]  # an edge beside an infinite value says nothing of the scale
    edges = edges.clip(usable[0], usable[-1]) if len(usable) else np.zeros_like(edges)
    gaps = np.diff(usable) if len(usable) > 1 else np.maximum(1, 4 * np.spacing(np.abs(edges)))
    return np.concatenate([edges[:1] - gaps[:1] / 2, edges[:-1] / 2 + edges[1:] / 2, edges[-1:] + gaps[-1:] / 2])


def _fit_categories(column: Labels, rows: np.ndarray | slice) -> CategoryFeature:
    counts: dict[Level, int] = {}
    frequencies = np.bincount(column.codes[rows], minlength=len(column.levels)).tolist()
    for level, count in zip(column.levels, frequencies, strict=True):
        if count:
            counts[level] = counts.get(level, 0) + count
    return fit_categories(counts, column.declared)


def fit_categories(counts: Mapping[Level, int], declared: bool) -> CategoryFeature:
    """Choose categories from the number of rows that have each level."""
    present = {level: count for level, count in counts.items() if level is not None}
    n_present = sum(present.values())
    is_text = not declared and len(present) > _FEW_LEVELS
    mostly_one_off = is_text and 2 * sum(count == 1 for count in present.values()) > n_present
    if is_text:
        _refuse_amounts_and_dates(Texts([str(level) for level in present]), mostly_one_off)
    if mostly_one_off or len(counts) > LEVELS_PER_COLUMN:
        counts = {level: count for level, count in counts.items() if count > 1}  # a lone row teaches nothing
    levels = sorted(counts, key=lambda level: (-counts[level], repr(level)))[:MAX_LEVELS]
    n_kept = sum(counts[level] for level in levels if level is not None)
    return CategoryFeature(tuple(levels), identifiers=2 * n_kept < n_present)


def _refuse_amounts_and_dates(texts: Texts, mostly_one_off: bool) -> None:
    """Plain numbers are always refused. The rest, such as "36 months", only if they would make poor categories."""
    poor_categories = mostly_one_off or texts.count > LEVELS_PER_COLUMN
    digits = texts.are_digits()  # codes, unless they are of no use as such
    if (mostly_one_off if digits else poor_categories) and texts.are_dates():
        kind, cure = "dates or times", "Parse it, as with pandas.to_datetime or polars' str.to_datetime and a format"
    elif (mostly_one_off and texts.are_counts()) if digits else texts.are_numbers():
        kind, cure = "numbers", "Convert it to numbers, with stray words as missing and points for decimals"
    elif not digits and poor_categories and texts.are_amounts():
        kind, cure = "amounts", "Convert it to numbers in one unit, with stray words as missing"
    else:
        return
    raise ValueError(
        f"It is text, but its values look like {kind}, such as {texts.example()!r:.80} among {texts.count:,} distinct "
        f"values. {cure}. To keep it as categories, name it in categorical_features or make it categorical."
    )
