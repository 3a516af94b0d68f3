"""Each feature's part in each row's score."""

import functools
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxboost import limits
from jaxboost.data import encoding
from jaxboost.data.binner import Binner, Encoded
from jaxboost.data.features import Feature
from jaxboost.data.opening import open_table
from jaxboost.inspection.names import names_of_outputs
from jaxboost.inspection.tree_shap import TreeShap
from jaxboost.objective.outputs import output_position
from jaxboost.prediction.predictor import Predictor
from jaxboost.trees.domain import into_domain

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_VALUES = 2**31
_SHORTEST_SECANT = 1e-5  # where the features' parts cancel, the secant becomes the tangent and not 0 / 0


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """SHAP values: for each row, `base_values + values.sum(1)` is its raw score.

    A feature that no tree splits on has a value of zero. Only the others' are kept, and `values` and `data`, which have
    every cell, are made when they are first read.

    Attributes:
        used_values: (rows, used features), or (rows, used features, outputs).
        used_features: Their positions among all the features.
        base_values: The model's weighted mean score over the rows that its trees were grown on, (rows,) or
            (rows, outputs).
        feature_names: One for each feature.
        output_names: `Model.output_names`.
    """

    used_values: np.ndarray
    used_features: np.ndarray
    base_values: np.ndarray
    feature_names: list[str]
    output_names: list[str] | None
    _binner: Binner
    _rows: "Encoded | csr_array"

    @functools.cached_property
    def values(self) -> np.ndarray:
        """(rows, features), or (rows, features, outputs)."""
        if self._shape == self.used_values.shape:
            return self.used_values
        limits.require("Rows x features x outputs", math.prod(self._shape), MAX_VALUES, "Read used_values instead.")
        values = np.zeros(self._shape)
        values[:, self.used_features] = self.used_values
        return values

    @functools.cached_property
    def data(self) -> np.ndarray:
        """The rows as numbers, (rows, features), as `Model.encode` gives them."""
        encoded = self._rows if isinstance(self._rows, Encoded) else encoding.encode(self._binner, self._rows)
        return np.asarray(encoded.values)

    @property
    def features(self) -> tuple[Feature, ...]:
        return self._binner.features

    @property
    def _shape(self) -> tuple[int, ...]:
        return len(self.used_values), len(self.features), *self.used_values.shape[2:]

    def output(self, output: int | str) -> "Explanation":
        """The explanation of one output, given by name or position."""
        values = self.used_values
        position = output_position(output, self.output_names, values.shape[2] if values.ndim > 2 else 1)
        if values.ndim == 2:
            return self
        names = self.output_names and [self.output_names[position]]
        return replace(
            self, used_values=values[..., position], base_values=self.base_values[:, position], output_names=names
        )

    def to_shap(self) -> Any:
        """The same as a `shap.Explanation`, which that package's plots take. Categories and times show as such."""
        import shap

        shown = np.empty(self.data.shape, object)
        for index, feature in enumerate(self.features):
            shown[:, index] = encoding.decode(feature, self.data[:, index])
        names = {
            "feature_names": self.feature_names,
            "output_names": self.output_names if self.values.ndim > 2 else None,
        }
        return shap.Explanation(self.values, self.base_values, self.data, shown, **names)

    def __repr__(self) -> str:
        axes = zip(self._shape, ("rows", "features", "outputs"), strict=False)
        return f"Explanation({', '.join(f'{size:,} {axis}' for size, axis in axes)})"


def explain(model: Predictor, tree_shap: TreeShap, X: Any, offset: Any) -> Explanation:
    """See `Model.explain`."""
    bins = model.bin_compactly(X)
    size = len(bins) * tree_shap.n_features * model.n_outputs
    limits.require("Rows x features x outputs", size, MAX_VALUES, "Explain fewer rows at a time.")
    values, forest = tree_shap.values(bins), model.forest
    mean_sum = np.asarray(forest.start) + tree_shap.expected
    if forest.domain is not None:
        values *= _secants(np.asarray(forest.domain), mean_sum[:, None], values.sum(1).T).T[:, None]
    base = np.asarray(model.with_offset(np.tile(forest.link(mean_sum), (len(bins), 1)), offset))
    values = values[..., 0] if model.n_outputs == 1 else values
    table = None if isinstance(X, Encoded) else open_table(X)
    rows = table.stored().copy() if table and table.stored and table.keys is None else model.encode(X)
    if model.added is not None:
        rows = _beside(rows, model.added.values(bins))
    names = model.widened.feature_names, names_of_outputs(model)
    return Explanation(values, tree_shap.used_features, base, *names, model.widened.binner, rows)


def _beside(rows: "Encoded | csr_array", added: np.ndarray) -> "Encoded | csr_array":
    if isinstance(rows, Encoded):
        return Encoded(np.concatenate([np.asarray(rows.values), added], axis=1))
    from scipy.sparse import hstack

    return hstack([rows, added], "csr")


def _secants(domain: np.ndarray, origin: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """The mean slope of the link into `domain` over each of `moves` (outputs, rows) from `origin`."""
    edge = np.where(np.isfinite(domain[0]), domain[0], np.where(np.isfinite(domain[1]), domain[1], 0))
    domain = domain.astype(np.float64) - edge  # the same slopes, without the rounding that a far edge would add
    middle, half = origin + moves / 2, np.maximum(np.abs(moves), _SHORTEST_SECANT) / 2
    slopes = (into_domain(domain, middle + half) - into_domain(domain, middle - half)) / (2 * half)
    return np.where(np.isfinite(domain).any(0)[:, None], slopes, 1)
