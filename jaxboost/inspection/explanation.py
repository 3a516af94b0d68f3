"""Each feature's part in each row's score."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxboost import limits
from jaxboost.data import encoding
from jaxboost.data.features import Feature
from jaxboost.inspection.tree_shap import TreeShap
from jaxboost.model.model import Model

MAX_VALUES = 2**31


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """SHAP values: for each row, `base_values + values.sum(1)` is its raw score.

    Attributes:
        values: (rows, features), or (rows, features, outputs).
        base_values: The model's mean score over the rows that its trees were grown on, (rows,) or (rows, outputs).
        data: The rows as numbers, (rows, features), as `Model.encode` gives them.
        feature_names: One for each feature.
    """

    values: np.ndarray
    base_values: np.ndarray
    data: np.ndarray
    feature_names: list[str]
    features: tuple[Feature, ...]

    def to_shap(self) -> Any:
        """The same as a `shap.Explanation`, which that package's plots take. Categories and times show as such."""
        import shap

        shown = np.empty(self.data.shape, object)
        for index, feature in enumerate(self.features):
            shown[:, index] = encoding.decode(feature, self.data[:, index])
        return shap.Explanation(self.values, self.base_values, self.data, shown, feature_names=self.feature_names)

    def __repr__(self) -> str:
        axes = zip(self.values.shape, ("rows", "features", "outputs"), strict=False)
        return f"Explanation({', '.join(f'{size:,} {axis}' for size, axis in axes)})"


def explain(model: Model, tree_shap: TreeShap, X: Any, offset: Any) -> Explanation:
    """See `Model.explain`."""
    bins = model.bin(X)
    size = len(bins) * model.n_features * model.n_outputs
    limits.require("Rows x features x outputs", size, MAX_VALUES, "Explain fewer rows at a time.")
    encoded, outputs = model.encode(X), 0 if model.n_outputs == 1 else slice(None)
    base = model.first_rounds(0).predict_raw(encoded, offset=offset) + tree_shap.expected[outputs]
    values = tree_shap.values(bins)[..., outputs]
    return Explanation(values, base, np.asarray(encoded.values), model.feature_names, model.binner.features)
