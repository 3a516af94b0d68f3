"""The mapping from a table's features to binned columns, learned once and kept with the model."""

import contextlib
import functools
import hashlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxboost import limits
from jaxboost.data.columns import EXACT_IN_FLOAT, Column, as_floats, missing_rows
from jaxboost.data.features import (
    LEVELS_PER_COLUMN,
    CategoryFeature,
    Feature,
    NumberFeature,
    bin_codes,
    bin_counts,
    bin_integers,
    fit_feature,
    for_fitting,
)
from jaxboost.data.levels import fold
from jaxboost.data.messages import columns_called, warn
from jaxboost.data.opening import Columns, open_table
from jaxboost.data.stored import fit_numbers
from jaxboost.kernels import host
from jaxboost.kernels.sparse import Bins, SparseBins, by_rows, nonzero_cells
from jaxboost.kernels.threads import thread_map

if TYPE_CHECKING:
    from scipy.sparse import csr_array

SAMPLE_ROWS = 200_000
_ROWS_WORTH_THREADS = 10_000  # in a shorter column, most of the time is Python's
_READ_AS_MISSING = frozenset(["NA", "N/A", "n/a", "None", "NULL", "null"])  # by pandas.read_csv, by default


class Encoded(NamedTuple):
    """A table as one float matrix, from `Model.encode`: categories are codes and times are ticks."""

    values: Any


def sample_rows(n_rows: int, rows: np.ndarray | None) -> np.ndarray | None:
    """The sorted rows that edges are learned from, among `rows` of a table of `n_rows`. None stands for all."""
    n_chosen = n_rows if rows is None else len(rows)
    if n_chosen <= SAMPLE_ROWS:
        return rows
    sample = np.sort(np.random.default_rng(0).integers(n_chosen, size=SAMPLE_ROWS))
    return sample if rows is None else rows[sample]


def value_bins(max_bin: int) -> int:
    """The most bins for a feature's values, which must leave one for missing values."""
    return min(max_bin, limits.MAX_BIN - 1)


@contextlib.contextmanager
def naming(table: Columns, index: int) -> Iterator[None]:
    """Say which column an error is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Column {table.name(index)} of X cannot be used. {error}") from None


class LevelReport:
    """Notices category columns that have lost their meaning since the fit, over all the batches of a table."""

    def __init__(self) -> None:
        self._n_unseen: dict[str, int] = {}  # rows in each column
        self._recognised: set[str] = set()
        self._lost_levels: dict[str, str] = {}

    def add(self, name: str, feature: CategoryFeature, column: Column, codes: np.ndarray) -> None:
        """Take note of a column and of the `codes` that `feature` gave it."""
        if feature.identifiers or feature.levels in ((), (None,)):
            return
        missing, is_known = missing_rows(column), codes >= 0
        if (is_known & ~missing).any():
            self._recognised.add(name)
        self._n_unseen[name] = self._n_unseen.get(name, 0) + int(np.count_nonzero(~missing))
        if (missing & ~is_known).any() and (lost := _READ_AS_MISSING.intersection(feature.levels)):
            self._lost_levels[name] = min(lost)

    def warn(self) -> None:
        """One row with a new level is ordinary, and gets no warning."""
        if names := [name for name, count in self._n_unseen.items() if count > 1 and name not in self._recognised]:
            warn(
                f"No value in {columns_called(names)} is a level that the model was fitted on, so all are taken as "
                "unseen. Check that they are spelt and coded as they were then."
            )
        for name, level in self._lost_levels.items():
            warn(
                f"Column {name} of X has missing values, where in the fit it had the level {level!r} instead. If a "
                "reader took that level for missing, read the file again, as with pandas' keep_default_na=False."
            )


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Binner:
    features: tuple[Feature, ...]
    names: tuple[str, ...] | None
    max_bin: int
    numbering: tuple[str, ...] | None = None  # as in `Columns`

    @classmethod
    def fit(cls, table: Columns, rows: np.ndarray | None, max_bin: int, categorical: Sequence[int | str]) -> "Binner":
        """Learn edges and categories from `rows` (None for all). `categorical` lists columns to take as categories."""
        chosen = slice(None) if rows is None else rows
        sample = sample_rows(table.n_rows, rows)
        coded = {position(key, table.keys, table.n_columns, "categorical_features") for key in categorical}

        reading = threading.Lock()  # a frame's library may not allow two threads at once

        def fit_one(index: int) -> Feature:
            with naming(table, index):
                with reading:
                    column = table.read(index)
                column = for_fitting(column, index in coded)
                return fit_feature(column, chosen, chosen if sample is None else sample, value_bins(max_bin))

        features: list[Feature]
        if (stored := _stored_sample(table, sample, value_bins(max_bin))) is not None:
            features = list(fit_numbers(_as_floats(stored), value_bins(max_bin)))
            for index in coded | _columns_past_floats(stored):
                features[index] = fit_one(index)
        elif table.n_rows >= _ROWS_WORTH_THREADS:
            features = thread_map(fit_one, range(table.n_columns))
        else:
            features = list(map(fit_one, range(table.n_columns)))
        return cls.of_table(table, features, max_bin)

    @classmethod
    def of_table(cls, table: Columns, features: Sequence[Feature], max_bin: int) -> "Binner":
        """The binner of the features just learned from `table`, with one warning for all that it leaves out."""
        if names := [table.name(i) for i, f in enumerate(features) if isinstance(f, CategoryFeature) and f.identifiers]:
            warn(
                f"Most values in {columns_called(names)} are too rare to learn from, as names and identifiers are, and "
                "are left out of the model. Drop such a column, or convert it if it stands for amounts or dates."
            )
        return cls(tuple(features), table.names, max_bin, table.numbering)

    @property
    def keys(self) -> tuple[str, ...] | None:
        """What tells the features apart, other than their order."""
        return self.names or self.numbering

    @property
    def feature_names(self) -> list[str]:
        """The columns' names, or x0, x1, ... if the table had none."""
        return list(self.names or (f"x{index}" for index in range(len(self.features))))

    @functools.cached_property
    def n_bins(self) -> np.ndarray:
        """The number of bins in each binned column."""
        return np.fromiter(itertools.chain.from_iterable(map(bin_counts, self.features)), np.int32)

    @functools.cached_property
    def source(self) -> np.ndarray:
        """The feature that each binned column comes from."""
        return np.repeat(np.arange(len(self.features)), [len(bin_counts(feature)) for feature in self.features])

    @functools.cached_property
    def categorical(self) -> np.ndarray:
        """Whether each binned column holds categories."""
        return np.array([isinstance(feature, CategoryFeature) for feature in self.features])[self.source]

    @functools.cached_property
    def first_level(self) -> np.ndarray:
        """For each binned column of categories, the code of the level in its bin 1."""
        return (np.arange(len(self.source)) - np.searchsorted(self.source, self.source)) * LEVELS_PER_COLUMN

    @functools.cached_property
    def edges(self) -> np.ndarray:
        """Each feature's edges in float64, padded with infinity."""
        return self.edges_of(range(len(self.features)))

    def edges_of(self, indices: Sequence[int]) -> np.ndarray:
        """Some rows of `edges`, without making the others."""
        return host.edge_table([getattr(self.features[index], "edges", np.empty(0)) for index in indices])

    @functools.cached_property
    def zero_bins(self) -> np.ndarray:
        """Each binned column's bin for the number zero, or bin 0 if it does not hold floats."""
        edges, starts = self._float_edges
        n_negative = np.diff(np.searchsorted(np.flatnonzero(edges < 0), starts))
        return np.where(self._holds_floats[self.source], 1 + n_negative, 0).astype(np.uint8)

    @functools.cached_property
    def _holds_floats(self) -> np.ndarray:
        """Whether each feature is binned by float edges."""
        return np.array([isinstance(f, NumberFeature) and f.edges.dtype.kind == "f" for f in self.features])

    @functools.cached_property
    def all_floats(self) -> bool:
        """Whether every feature is binned by float edges."""
        return bool(self._holds_floats.all())

    @functools.cached_property
    def _float_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Such features' edges end to end, and where each binned column's start. `edges` takes 2 KiB a feature."""
        edges = [feature.edges for feature in itertools.compress(self.features, self._holds_floats)]  # type: ignore[union-attr]
        counts = np.where(self._holds_floats[self.source], self.n_bins - 2, 0)
        return np.concatenate([np.empty(0), *edges]), np.append(0, counts.cumsum(dtype=np.int64))

    @functools.cached_property
    def _digest(self) -> bytes:
        described = [
            feature.time_of_day + 2 * feature.legacy if holds_floats else _fields(feature)  # type: ignore[union-attr]
            for feature, holds_floats in zip(self.features, self._holds_floats.tolist(), strict=True)
        ]
        digest = hashlib.sha256(repr((self.names, self.numbering, described)).encode())
        for array in self._float_edges:
            digest.update(array.data)
        return digest.digest()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Binner) and self._digest == other._digest)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Binner({len(self.features)} features)"

    def position(self, key: int | str, argument: str) -> int:
        """The position of the feature that `argument` gives by name or position."""
        return position(key, self.keys, len(self.features), argument)

    def match(self, table: Columns) -> Sequence[int]:
        """Where each feature is in `table`: by name or integer label if both have the same ones, else by position."""
        if self.keys and table.keys:
            found = {key: index for index, key in enumerate(table.keys)}
            absent = [key for key in self.keys if key not in found]
            if not absent:
                return [found[key] for key in self.keys]
            if (self.names and table.names) or len(absent) < len(self.keys):
                raise ValueError(_lacking(absent, table.keys))
        self.check_width(table.n_columns)
        return range(table.n_columns)

    def check_width(self, width: int) -> None:
        if width != len(self.features):
            raise ValueError(f"X has {width} features, but the model is expecting {len(self.features)} features.")

    def transform(self, X: Any, out: np.ndarray | None = None, report: LevelReport | None = None) -> np.ndarray:
        """Bin concrete rows into (rows, binned columns) uint8, comparing in each column's own precision.

        With a `report`, which may cover several batches, warning of unseen levels is left to the caller.
        """
        table = X if isinstance(X, Columns) else open_table(X)
        places = self.match(table)
        limits.require("Cells in X", table.n_rows * len(self.source), limits.MAX_CELLS, "Pass fewer rows at a time.")
        out = np.empty((table.n_rows, len(self.source)), np.uint8) if out is None else out
        if table.matrix is not None and self.all_floats:
            host.bin_values(table.matrix[:, places] if table.keys else table.matrix, self.edges, out)
            return out
        if table.is_sparse:
            first = 0
            for block in self._bin_stored(table, report).dense_blocks():
                out[first : first + len(block)] = block
                first += len(block)
        else:
            self._bin_each(table, range(len(self.features)), places, out, report)
        return out

    def compactly(self, X: Any, report: LevelReport | None = None) -> Bins:
        """The same as `transform`, but as `SparseBins` if `X` is mostly zeros."""
        table = X if isinstance(X, Columns) else open_table(X)
        return self.transform(table, None, report) if table.stored is None else self._bin_stored(table, report)

    def _bin_stored(self, table: Columns, report: LevelReport | None) -> SparseBins:
        assert table.stored is not None
        places, matrix, n_columns = self.match(table), _as_floats(table.stored()), len(self.source)
        if table.keys and list(places) != list(range(table.n_columns)):
            matrix = matrix[:, places].sorted_indices()
        columns = matrix.indices
        if n_columns > len(self.features):
            columns = np.searchsorted(self.source, np.arange(len(self.features)))[columns]
        bins = host.bin_entries(matrix.data, columns, *self._float_edges, self.zero_bins)
        stored = by_rows(bins, columns, matrix.indptr, n_columns)
        if not bins.all():
            stored = stored.copy()  # the indices are the caller's
            stored.eliminate_zeros()
        if self.all_floats:
            return SparseBins(stored, self.zero_bins)
        others = np.flatnonzero(~self._holds_floats).tolist()
        their_columns = np.flatnonzero(~self._holds_floats[self.source])
        their_bins = np.empty((table.n_rows, len(their_columns)), np.uint8)
        self._bin_each(table, others, [places[index] for index in others], their_bins, report)
        return SparseBins(stored, self.zero_bins).with_columns(their_columns, their_bins)

    def _bin_each(
        self, table: Columns, indices: Sequence[int], places: Sequence[int], out: np.ndarray, report: LevelReport | None
    ) -> None:
        """Bin some features, which are at `places` in the table, side by side into `out`."""
        levels, first = report or LevelReport(), 0
        for index, place in zip(indices, places, strict=True):
            feature, width = self.features[index], len(bin_counts(self.features[index]))
            with naming(table, place):
                column = table.read(place)
                if isinstance(feature, CategoryFeature):
                    codes = feature.codes(column)
                    levels.add(table.name(place), feature, column, codes)
                    bin_codes(codes, out[:, first : first + width])
                elif feature.edges.dtype.kind == "f":
                    values = as_floats(feature.values(column))[:, None]
                    host.bin_values(values, self.edges[index : index + 1], out[:, first : first + 1])
                else:
                    out[:, first] = bin_integers(feature.values(column), feature.edges)
            first += width
        if report is None:
            levels.warn()


def _fields(feature: Feature) -> list[object]:
    values = (getattr(feature, field.name) for field in fields(feature))
    return [value.tobytes() if isinstance(value, np.ndarray) else value for value in values]


def _stored_sample(table: Columns, sample: np.ndarray | None, max_bin: int) -> "csr_array | None":
    """The sample's cells but for zeros, if learning all edges at once is quicker than a column at a time."""
    if table.stored is not None:
        return table.stored() if sample is None else table.stored()[sample]
    if table.matrix is not None and table.keys is None and table.n_rows <= max_bin < table.n_columns:
        return nonzero_cells(table.matrix if sample is None else table.matrix[sample])
    return None


def _as_floats(matrix: "csr_array") -> "csr_array":
    return matrix if matrix.dtype in (np.float32, np.float64) else matrix.astype(np.float64)


def _columns_past_floats(matrix: "csr_array") -> set[int]:
    """Those that may have integers which float64 merges."""
    if matrix.dtype.itemsize < 8:
        return set()
    is_past = (matrix.data >= EXACT_IN_FLOAT) | (matrix.data <= -EXACT_IN_FLOAT)
    return set(np.unique(matrix.indices[is_past & np.isfinite(matrix.data)]).tolist())


def _lacking(absent: Sequence[str], keys: Sequence[str]) -> str:
    message = f"X lacks columns that the model was fitted on: {absent[:10]}."
    wanted = set(map(fold, absent))
    if alike := [key for key in keys if fold(key) in wanted]:
        return f"{message} It has {alike[:10]}, which differ in case or spaces: rename them."
    return f"{message} Its columns are {list(keys[:10])!r:.300}{' and more' if len(keys) > 10 else ''}."


def position(key: int | str, names: Sequence[str] | None, n_features: int, argument: str) -> int:
    """The position of a feature given by name or position."""
    if isinstance(key, str):
        if not names or key not in names:
            known = f"The features are {list(names)[:20]}." if names else "X has no column names: give positions."
            raise ValueError(f"{argument} names the feature {key!r}, which is not in X. {known}")
        return names.index(key)
    if isinstance(key, bool | np.bool_) or not isinstance(key, int | np.integer) or not 0 <= key < n_features:
        raise ValueError(f"{argument} has {key!r}, which is not a name or a position among {n_features} features.")
    return int(key)
