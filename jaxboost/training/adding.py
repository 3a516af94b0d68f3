"""Learning added columns, for any loss: where other tools would use the target, these use the start's gradients.

A formula that has seen a row's gradient would leak its target. So the rows are split into folds, and each fold's
values come from a formula that was fitted to the others. Rows that are not trained on get the one fitted to all.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxboost.data.added import (
    DISTANCE_STEP,
    AddedColumns,
    Crosses,
    Formula,
    Projections,
    Similarities,
    Statistics,
    values_in_blocks,
)
from jaxboost.data.binner import Binner, sample_rows, value_bins
from jaxboost.data.encoding import rounded_down
from jaxboost.data.features import CategoryFeature, NumberFeature, bin_middles, choose_edges
from jaxboost.kernels.interface import N_BINS
from jaxboost.kernels.sparse import Bins, dense_columns

N_FOLDS = 5
MOST_COLUMNS = 64  # that the kinds of any one member come to
_PAIRED = 6  # the most important features, of which every pair gets columns
_MOST_INPUTS, _MOST_LEVELS = 64, 32  # features in a weighted sum, and indicators for each category among them
_MOST_SCORES, _MOST_EFFECTS, _AXES = 16, 2, 8  # added columns of one formula
_CENTRES, _MOST_ROWS, _MOST_KEYS = 512, 30_000, 2**16
_PRIOR_ROWS = 5  # a level's effect is shrunk as by this many rows with none
_LENGTH = 1024  # of a typical row's inputs, as integers
_CLOSEST = 1023


@dataclass(frozen=True, eq=False)
class Lesson:
    """What columns are learned from. Arrays have an entry for each row of the table."""

    binner: Binner
    bins: Bins
    importance: np.ndarray  # (features,) zero for one that may not be used
    residuals: np.ndarray  # (rows, K)
    weight: np.ndarray  # zero for a row that may not be learned from
    fold: np.ndarray

    @functools.cached_property
    def names(self) -> list[str]:
        return self.binner.feature_names

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """A sample of the rows that may be learned from."""
        rows = np.flatnonzero(self.weight)
        return np.random.default_rng(0).permutation(rows)[:_MOST_ROWS]

    def sample_of(self, columns: np.ndarray) -> np.ndarray:
        """The bins of those rows in some binned columns."""
        return dense_columns(self.bins[self.rows], columns)

    def best(self, count: int, *, categories: bool | None = None) -> list[int]:
        """The most important features: of any kind, only `categories`, or none of those."""
        ranked = np.argsort(-self.importance, kind="stable")[: np.count_nonzero(self.importance)].tolist()
        features = self.binner.features
        return [i for i in ranked if categories in (None, isinstance(features[i], CategoryFeature))][:count]

    def columns_of(self, feature: int) -> np.ndarray:
        return np.flatnonzero(self.binner.source == feature).astype(np.int32)

    def targets(self, most: int) -> np.ndarray:
        """The residuals, standardised; or if they have too many outputs, their principal components."""
        rows, weight = self.rows, self.weight[self.rows]
        centred = self.residuals - np.average(self.residuals[rows], 0, weight)
        centred /= np.where(centred[rows].any(0), abs(centred[rows]).max(0), 1)  # so that no square overflows
        spread = np.sqrt(np.average(centred[rows] ** 2, 0, weight))
        targets = centred / np.where(spread > 0, spread, 1)
        return targets if targets.shape[1] <= most else targets @ _principal_axes(targets[rows], most)


class Learned(NamedTuple):
    names: list[str]
    formula: Formula
    without_fold: Sequence[Formula] = ()  # if it has seen the residuals


Kind = Callable[[Lesson], Iterator[Learned]]


def learn_columns(lesson: Lesson, kinds: Sequence[Kind]) -> tuple[AddedColumns, np.ndarray] | None:
    """The columns of these kinds, and their bins in every row of the table. None if the features allow none."""
    learned = [each for kind in kinds for each in kind(lesson)]
    if not learned:
        return None
    values = np.concatenate([_honest_values(lesson, each) for each in learned], axis=1)
    sample = values[sample_rows(len(values), np.flatnonzero(lesson.weight))]
    edges = (choose_edges(column, value_bins(lesson.binner.max_bin)) for column in sample.T)
    added = AddedColumns(
        tuple(each.formula for each in learned),
        tuple(name for each in learned for name in each.names),
        tuple(NumberFeature(rounded_down(each, np.float32).astype(np.float64)) for each in edges),
    )
    return added, added.binned(values)


def _honest_values(lesson: Lesson, learned: Learned) -> np.ndarray:
    formulas, bins = [learned.formula, *learned.without_fold], dense_columns(lesson.bins, learned.formula.columns)
    own = np.where(lesson.weight > 0, 1 + lesson.fold, 0) * bool(learned.without_fold)
    values = np.empty((len(bins), len(learned.names)), np.float32)
    for index, formula in enumerate(formulas):
        values[own == index] = values_in_blocks(formula, bins[own == index])
    return values


def _numbers(lesson: Lesson, feature: int) -> np.ndarray:
    """The number that stands for each of a feature's bins."""
    middles = bin_middles(lesson.binner.features[feature].edges.astype(np.float64))  # type: ignore[union-attr]
    return np.concatenate([[np.nan], middles, np.full(N_BINS - 1 - len(middles), middles[-1])])


def crosses(lesson: Lesson) -> Iterator[Learned]:
    """Differences, products and ratios, which a tree can only approach in many steps."""
    features = lesson.best(_PAIRED, categories=False)
    if len(features) < 2:
        return
    table = np.stack([_numbers(lesson, feature) for feature in features])
    table = np.where(abs(table) < 1e-18, 0, table.clip(-1e18, 1e18))  # no result is infinite or subnormal
    pairs = list(itertools.combinations(range(len(features)), 2))
    names = [f"{lesson.names[features[a]]} {sign} {lesson.names[features[b]]}" for sign in "-*/" for a, b in pairs]
    shares = np.tile(np.eye(len(features), dtype=np.float32)[pairs].mean(1), (3, 1))
    yield Learned(names, Crosses(np.concatenate([*map(lesson.columns_of, features)]), table.astype(np.float32), shares))


class _Inputs(NamedTuple):
    """Standardised numbers, and centred indicators of the commonest levels."""

    features: np.ndarray
    columns: np.ndarray
    table: np.ndarray

    @classmethod
    def of(cls, lesson: Lesson, features: list[int]) -> "_Inputs":
        firsts = [lesson.columns_of(feature)[0] for feature in features]
        owners, tables = [], []
        for feature, bins in zip(features, lesson.sample_of(np.array(firsts)).T, strict=True):
            if isinstance(levels := lesson.binner.features[feature], CategoryFeature):
                table = np.eye(N_BINS)[1 : 1 + min(len(levels.levels), _MOST_LEVELS)]
                table = table - table[:, bins].mean(1, keepdims=True)
            else:
                table = _standardised(_numbers(lesson, feature), bins)[None]
            owners += [feature] * len(table)
            tables.append(table)
        columns = np.searchsorted(lesson.binner.source, owners).astype(np.int32)
        return cls(np.array(owners), columns, np.concatenate(tables))

    def in_integers(self, lesson: Lesson) -> tuple[Formula, np.ndarray]:
        """A formula whose inputs are about `_LENGTH` long, and whose squares cannot overflow; and a sample of them."""
        bins = lesson.sample_of(self.columns)
        typical = np.sqrt((Formula(self.columns, self.table, self.table[:0]).inputs(bins) ** 2).sum(1).mean())
        longest = np.linalg.norm(abs(self.table).max(1))
        table = np.round(self.table / max(typical / _LENGTH, longest / 2**14, 1e-300)).astype(np.int32)
        formula = Formula(self.columns, table, table[:0])
        return formula, formula.inputs(bins)


def _standardised(numbers: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """A missing value counts as the mean."""
    present = numbers[bins[bins > 0]]
    if not len(present) or not np.ptp(present):
        return np.zeros(N_BINS)
    size = abs(present).max()
    return np.nan_to_num((numbers / size - (present / size).mean()) / (present / size).std()).clip(-1e3, 1e3)


def _principal_axes(values: np.ndarray, count: int) -> np.ndarray:
    axes = np.linalg.eigh(values.T @ values)[1][:, ::-1][:, :count]
    return axes * np.sign(axes[abs(axes).argmax(0), np.arange(axes.shape[1])])


def _in_integers(coefficients: np.ndarray, largest_terms: np.ndarray) -> dict[str, np.ndarray]:
    """The `weights` and `unit` of a weighted sum that cannot overflow."""
    greatest = abs(coefficients[0]) + largest_terms @ abs(coefficients[1:])
    unit = np.maximum(greatest / 2**30, 1e-30).astype(np.float32)
    return {"weights": np.trunc(coefficients / unit).astype(np.int32), "unit": unit}


def _ridge(lesson: Lesson, terms: np.ndarray, penalty: np.ndarray, strengths: Sequence[float]) -> list[np.ndarray]:
    """The coefficients of a constant and the `terms`: fitted to all the lesson's rows, and then without each fold."""
    rows, targets, sums = lesson.rows, lesson.targets(_MOST_SCORES), []
    for fold in range(N_FOLDS):
        own = lesson.fold[rows] == fold
        root = np.sqrt(lesson.weight[rows[own]], dtype=np.float64)[:, None]
        design = np.concatenate([root, root * terms[own]], axis=1)
        sums.append((design.T @ design, design.T @ (root * targets[rows[own]])))
    squares, products = map(sum, zip(*sums, strict=True))
    penalty = np.pad(penalty, (1, 0))
    penalty[0, 0] = 1e-4

    def solved(strength: float, without: tuple[np.ndarray, np.ndarray] | tuple[int, int]) -> np.ndarray:
        return np.linalg.solve(squares - without[0] + strength * penalty, products - without[1])

    def error_in_first_fold(strength: float) -> float:
        coefficients = solved(strength, sums[0])
        return (coefficients * (sums[0][0] @ coefficients - 2 * sums[0][1])).sum()

    strength = min(strengths, key=error_in_first_fold)
    return [solved(strength, without) for without in [(0, 0), *sums]]


def _named(title: str, lesson: Lesson, features: np.ndarray, shares: np.ndarray) -> list[str]:
    """Such as "linear score 2 (age, income, ...)", by the features that each column owes most to."""
    names = []
    for index, owed in enumerate(shares):
        totals = np.bincount(features, owed)
        listed = [lesson.names[i] for i in np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)][:3]]
        number = f" {index + 1}" * (len(shares) > 1)
        names.append(f"{title}{number} ({', '.join(listed[:2] + ['...'] * len(listed[2:]))})")
    return names


def _shares(variances: np.ndarray) -> np.ndarray:
    return (variances / np.maximum(variances.sum(1, keepdims=True), 1e-300)).astype(np.float32)


def _projections(lookup: Formula, sample: np.ndarray, coefficients: np.ndarray) -> Projections:
    shares = _shares(coefficients[1:].T ** 2 * sample.var(0))
    return Projections(lookup.columns, lookup.table, shares, **_in_integers(coefficients, abs(lookup.table).max(1)))


def linear_scores(lesson: Lesson) -> Iterator[Learned]:
    """Ridge regressions of the residuals, for effects that are spread thinly over many features."""
    if len(features := lesson.best(_MOST_INPUTS)) < 2:
        return
    inputs = _Inputs.of(lesson, features)
    lookup, sample = inputs.in_integers(lesson)
    penalty = np.eye(sample.shape[1]) * _LENGTH**2 / len(features)
    formulas = [_projections(lookup, sample, each) for each in _ridge(lesson, sample, penalty, (100, 3, 0.1))]
    yield Learned(_named("linear score", lesson, inputs.features, formulas[0].shares), formulas[0], formulas[1:])


def principal_axes(lesson: Lesson) -> Iterator[Learned]:
    """The directions in which the numeric features vary together."""
    if len(features := lesson.best(_MOST_INPUTS, categories=False)) < 2:
        return
    inputs = _Inputs.of(lesson, features)
    lookup, sample = inputs.in_integers(lesson)
    formula = _projections(lookup, sample, np.pad(_principal_axes(sample / _LENGTH, _AXES), ((1, 0), (0, 0))) / _LENGTH)
    yield Learned(_named("principal axis", lesson, inputs.features, formula.shares), formula)


def similarity_scores(lesson: Lesson) -> Iterator[Learned]:
    """Kernel ridge regressions of the residuals, for smooth effects of several features at once."""
    if len(features := lesson.best(_MOST_INPUTS)) < 2:
        return
    inputs = _Inputs.of(lesson, features)
    tamed = inputs.table / np.hypot(1, inputs.table / 3)  # so that no outlier is far from everything
    inputs = inputs._replace(table=tamed * lesson.importance[inputs.features, None] ** 0.25)
    lookup, sample = inputs.in_integers(lesson)
    bins = lesson.sample_of(lookup.columns)
    distances = np.sqrt(np.arange(16 * _LENGTH**2 // DISTANCE_STEP) * DISTANCE_STEP) / _LENGTH
    profile = np.round(_CLOSEST * np.exp(-distances / 2)).astype(np.int32)
    blank = Similarities(lookup.columns, lookup.table, sample[:0], sample[:0], sample[:0], sample[:_CENTRES], profile)
    terms = blank.terms(bins)
    among_centres = terms[:_CENTRES] + np.eye(len(blank.centres)) * _CLOSEST / 20  # which outweighs their rounding
    fitted = _ridge(lesson, terms, among_centres * _CLOSEST, (3, 0.3, 0.03, 0.003))
    shares = _shares(np.tile(sample.var(0), (fitted[0].shape[1], 1)))
    formulas = [
        replace(blank, shares=shares, **_in_integers(each, np.full(len(each) - 1, _CLOSEST))) for each in fitted
    ]
    yield Learned(_named("similarity score", lesson, inputs.features, shares), formulas[0], formulas[1:])


def category_statistics(lesson: Lesson) -> Iterator[Learned]:
    """The mean residual of each level and each pair of levels, and how common a level is."""
    features, targets = lesson.best(_PAIRED, categories=True), lesson.targets(_MOST_EFFECTS)
    for chosen in [*itertools.combinations(features, 1), *itertools.combinations(features, 2)]:
        name = " & ".join(lesson.names[feature] for feature in chosen)
        names = [f"effect{f' {k + 1}' * (targets.shape[1] > 1)} of {name}" for k in range(targets.shape[1])]
        names += [f"frequency of {name}"] * (len(chosen) == 1)
        formulas = _statistics(lesson, chosen, targets, len(names))
        yield Learned(names, formulas[0], formulas[1:])


def _statistics(lesson: Lesson, features: Sequence[int], targets: np.ndarray, n_added: int) -> list[Statistics]:
    tables, shares, stride = [], [], 1
    for columns in map(lesson.columns_of, features):
        numbers = lesson.binner.first_level[columns, None] + np.arange(N_BINS)
        tables.append(np.where(np.arange(N_BINS) > 0, numbers * stride, 0))
        shares += [1 / len(columns) / len(features)] * len(columns)
        stride *= numbers.max() + 1
    columns, rows = np.concatenate([*map(lesson.columns_of, features)]), np.flatnonzero(lesson.weight)
    lookup = Formula(columns, np.concatenate(tables).astype(np.int32), np.tile(np.float32(shares), (n_added, 1)))
    keys, place = np.unique(lookup.inputs(dense_columns(lesson.bins, columns)[rows]).sum(1), return_inverse=True)
    kept = np.sort(np.argsort(-np.bincount(place), kind="stable")[:_MOST_KEYS])

    def fitted_to(weight: np.ndarray) -> Statistics:
        totals = np.bincount(place, weight)
        effects = [np.bincount(place, weight * target) / (totals + _PRIOR_ROWS) for target in targets[rows].T]
        entries = np.stack([*effects, totals / (totals.sum() or 1)][:n_added], axis=1)
        return Statistics(**vars(lookup), keys=keys[kept].astype(np.int32), entries=entries[kept].astype(np.float32))

    return [fitted_to(lesson.weight[rows] * (lesson.fold[rows] != fold)) for fold in range(-1, N_FOLDS)]
