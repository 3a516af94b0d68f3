"""Columns that a model adds to the user's: formulas in a row's bins. `training/adding.py` learns them.

Each formula is integer arithmetic, or one float32 operation, so NumPy, JAX and ONNX all find the same value and bin.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxboost.data import encoding
from jaxboost.data.binner import Binner
from jaxboost.data.features import NumberFeature
from jaxboost.kernels.interface import N_BINS
from jaxboost.kernels.sparse import Bins, SparseBins, dense_columns
from jaxboost.kernels.threads import in_slices

Matrix = Any  # NumPy's or JAX's, with a row for each row of the table
DISTANCE_STEP = 2**12  # of a squared distance, from one entry of `Similarities.profile` to the next


def _product(left: Matrix, right: np.ndarray) -> Matrix:
    """Of int32 matrices. NumPy multiplies floats far faster, and float64 is exact here."""
    if isinstance(left, np.ndarray):
        return (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int32)
    return left @ right


@dataclass(frozen=True, eq=False)
class Formula:
    """Some added columns, from inputs that are each looked up by the bin in one binned column."""

    columns: np.ndarray  # (inputs,) int32
    table: np.ndarray  # (inputs, N_BINS)
    shares: np.ndarray  # (added columns, inputs) how much each owes to each input, for importances

    def inputs(self, bins: Matrix) -> Matrix:
        """From the bins of `columns`."""
        firsts = N_BINS * np.arange(len(self.table), dtype=np.int32)[None]
        return encoding.functions_for(bins).take(self.table.ravel(), bins.astype(np.int32) + firsts, mode="clip")

    def values(self, bins: Matrix) -> Matrix:
        """The added columns, in float32."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Crosses(Formula):
    """The differences, then the products, then the ratios, of every pair of inputs."""

    def values(self, bins: Matrix) -> Matrix:
        xp, inputs = encoding.functions_for(bins), self.inputs(bins)
        first, second = (inputs[:, each] for each in np.triu_indices(len(self.table), 1))
        return xp.concatenate([first - second, first * second, first / xp.where(second == 0, np.nan, second)], axis=1)


@dataclass(frozen=True, eq=False)
class Projections(Formula):
    """Weighted sums of the `terms`, which here are the inputs."""

    weights: np.ndarray  # (1 + terms, added columns) int32; the first row is a constant
    unit: np.ndarray  # (added columns,) float32

    def terms(self, bins: Matrix) -> Matrix:
        return self.inputs(bins)

    def values(self, bins: Matrix) -> Matrix:
        sums = _product(self.terms(bins), self.weights[1:]) + self.weights[:1]
        return sums.astype(np.float32) * self.unit[None]


@dataclass(frozen=True, eq=False)
class Similarities(Projections):
    """Weighted sums of a row's closeness to each of some centres."""

    centres: np.ndarray  # (terms, inputs) int32
    profile: np.ndarray  # int32: closeness by squared distance

    def terms(self, bins: Matrix) -> Matrix:
        xp, inputs = encoding.functions_for(bins), self.inputs(bins)
        lengths = (inputs * inputs).sum(1, np.int32)[:, None] + (self.centres**2).sum(1, np.int32)[None]
        squared = lengths - 2 * _product(inputs, self.centres.T)
        steps = (squared.astype(np.float32) * np.float32(1 / DISTANCE_STEP)).astype(np.int32)
        return xp.take(self.profile, xp.minimum(steps, len(self.profile) - 1), mode="clip")


@dataclass(frozen=True, eq=False)
class Statistics(Formula):
    """Numbers for each level of a category, or each pair of levels of two. The inputs add up to its key."""

    keys: np.ndarray  # int32, rising
    entries: np.ndarray  # (keys, added columns) float32; any other key gets zeros

    def values(self, bins: Matrix) -> Matrix:
        xp, key = encoding.functions_for(bins), self.inputs(bins).sum(1, np.int32)
        place = xp.minimum(encoding.count_below(self.keys, key), len(self.keys) - 1)
        is_known = xp.take(self.keys, place, mode="clip") == key
        return xp.where(is_known[:, None], xp.take(self.entries, place, axis=0, mode="clip"), np.float32(0))


def values_in_blocks(formula: Formula, bins: np.ndarray) -> np.ndarray:
    """`formula.values` on the host, a few rows at a time."""
    if not len(bins):
        return formula.values(bins)
    return np.concatenate(in_slices(lambda rows: formula.values(bins[rows]), len(bins), N_BINS))


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class AddedColumns:
    """Formulas, and a name and edges for each of their columns. Trees number them on from the binner's columns."""

    formulas: tuple[Formula, ...]
    names: tuple[str, ...]
    features: tuple[NumberFeature, ...]

    @classmethod
    def joined(cls, several: Iterable["AddedColumns"]) -> "AddedColumns":
        parts = [(each.formulas, each.names, each.features) for each in several]
        return cls(*(sum(field, ()) for field in zip(*parts, strict=True)))

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def inputs(self) -> np.ndarray:
        """The binned columns that the formulas read."""
        return np.unique(np.concatenate([formula.columns for formula in self.formulas]))

    def values(self, bins: Bins | jax.Array) -> Matrix:
        """From the bins of the user's columns."""
        is_traced = isinstance(bins, jax.Array)
        return self.values_from_inputs(bins[:, self.inputs] if is_traced else dense_columns(bins, self.inputs))  # type: ignore[arg-type,index]

    def values_from_inputs(self, bins: Matrix) -> Matrix:
        """From the bins of the `inputs` alone."""
        xp, columns = encoding.functions_for(bins), []
        for formula in self.formulas:
            own = bins[:, np.searchsorted(self.inputs, formula.columns)]
            columns.append(values_in_blocks(formula, own) if xp is np else formula.values(own))
        return xp.concatenate(columns, axis=1)

    def binned(self, values: Matrix) -> Matrix:
        return encoding.bin_matrix(self._binner, values)

    def appended_to(self, bins: Bins | jax.Array) -> Bins | jax.Array:
        """The bins of the user's columns, and then those of these."""
        added = self.binned(self.values(bins))
        if isinstance(bins, SparseBins):
            return bins.beside(added)
        return encoding.functions_for(bins).concatenate([bins, added], axis=1)

    def after(self, binner: Binner) -> Binner:
        """A binner of the user's features and then these, with no name used twice."""
        names = dict.fromkeys(binner.feature_names)
        for name in self.names:
            tries = (f"{name} #{number}" if number > 1 else name for number in itertools.count(1))
            names[next(each for each in tries if each not in names)] = None
        return Binner(binner.features + self.features, tuple(names), binner.max_bin)

    def shares(self, binner: Binner) -> np.ndarray:
        """How much each added column owes to each of the user's features."""
        shares, first = np.zeros((len(self), len(binner.features))), 0
        for formula in self.formulas:
            np.add.at(shares[first : first + len(formula.shares)].T, binner.source[formula.columns], formula.shares.T)
            first += len(formula.shares)
        return shares

    @functools.cached_property
    def _binner(self) -> Binner:
        return Binner(self.features, None, N_BINS)

    @functools.cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha256(repr((self.names, hash(self._binner))).encode())
        for formula in self.formulas:
            for array in vars(formula).values():
                digest.update(repr(array.shape).encode() + array.tobytes())
        return digest.digest()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, AddedColumns) and self._digest == other._digest)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"AddedColumns({len(self)} columns)"
