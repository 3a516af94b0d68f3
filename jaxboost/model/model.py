"""A fitted model."""

import functools
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxboost.data.added import AddedColumns
from jaxboost.data.dataset import is_traced
from jaxboost.inspection.dependence import PartialDependence, partial_dependence
from jaxboost.inspection.explanation import Explanation, explain
from jaxboost.inspection.frame import trees_to_dataframe
from jaxboost.inspection.importance import importances
from jaxboost.inspection.names import names_of_outputs
from jaxboost.inspection.summary import summary_html
from jaxboost.inspection.tree_shap import TreeShap
from jaxboost.io.model_file import read_model, write_model
from jaxboost.prediction.predictor import Predictor, refuse_traced
from jaxboost.trees.forest import Forest

_CHILDREN = "forest", "loss", "history", "binner", "bounds", "added"


@dataclass(frozen=True)
class _Static:
    """The fields of a Model that pass through JAX's transformations unchanged, compared by their contents."""

    link: str | None
    classes: np.ndarray | None = field(compare=False)
    constraints: Mapping[str, Any] = field(compare=False)
    contents: Hashable


@jax.tree_util.register_pytree_with_keys_class
class Model(Predictor):
    """Boosted trees with their binning and their loss. A pytree, so it predicts inside transformed functions.

    Concrete input gives NumPy output in float64. Traced input gives a JAX array.

    Attributes:
        forest: All the trees' arrays, of which `trees`, `values` and `start` are the main ones.
        loss: The loss, with its adapted and learned values.
        history: The mean loss, and each metric, after each round: "train", and "valid", "valid_2"... for `eval_set`.
        link: "sigmoid" or "softmax", where a `Classifier` supplied the inverse link that its loss lacks.
        settings: What `fit` used, with "auto" resolved. It is a note, which JAX transformations drop.
        bounds: The least and greatest prediction, (2, outputs), or None. If the loss has no inverse link, `predict`
            keeps to them, and `predict_raw` does not. Models saved by jaxboost 0.1 may have them; `fit` sets none.
        classes: A `Classifier`'s labels, as an array in the order of their codes, or None.
        constraints: The `monotone_constraints` and `interaction_constraints` that the trees keep, by name, with
            features given by position. `Config(**model.constraints)` takes them. It is empty if there are none.
        added: The columns that `effort="high"` added to yours, whose `names` say what they are; or None.
    """

    @property
    def output_names(self) -> list[str] | None:
        """What the loss calls its outputs; or else a classifier's labels as text, if each has an output; or None."""
        return names_of_outputs(self)

    def explain(self, X: Any, *, offset: Any = None) -> Explanation:
        """Exact SHAP values of the raw scores. An `offset` goes into the base values.

        Any added columns come after the features, each with values of its own.

        Examples:
            >>> from jaxboost import fit
            >>> X = np.random.default_rng(0).normal(size=(200, 2))
            >>> model = fit(X, X[:, 0], n_estimators=5)
            >>> explanation = model.explain(X)
            >>> np.allclose(explanation.base_values + explanation.values.sum(1), model.predict_raw(X))
            True
        """
        refuse_traced("explain", self.forest.is_traced or is_traced((X, offset)))
        return explain(self, self._tree_shap, X, offset)

    def importances(self, kind: str = "influence", *, output: int | str | None = None) -> np.ndarray:
        """One number for each of `feature_names`. An added column counts toward the features that it is made of.

        Args:
            kind: "influence" is Friedman's relative influence: the root of the total gain of a feature's splits,
                averaged over outputs, with the greatest scaled to 100. "gain" is its share of the total gain.
                "splits" counts its splits.
            output: Count only the trees that move this output, given by name or position.
        """
        return importances(self, kind, output)

    def partial_dependence(
        self, features: Any, X: Any = None, *, grid: Any = None, resolution: int | None = None, link: bool = False
    ) -> PartialDependence:
        """The mean score as one feature, or a pair, is varied.

        Args:
            features: A name or position, or a pair of them.
            X: The rows to average over, at one prediction of them for each grid point. Without it, splits on other
                features are averaged by their training rows, which needs no data and is far quicker.
            grid: The feature's values; for a pair, a pair of such lists, either of which may be None.
            resolution: The most points in a feature's default grid: 100, or 25 in a pair.
            link: Average `predict` in place of `predict_raw`. It needs `X`.
        """
        refuse_traced("partial_dependence", self.forest.is_traced or is_traced(X))
        return partial_dependence(self, features, X, grid, resolution, link)

    def trees_to_dataframe(self, backend: str = "pandas") -> Any:
        """One row for each node, in a "pandas", "polars" or "pyarrow" frame."""
        return trees_to_dataframe(self.widened, backend)

    def to_treelite(self, *, dtype: DTypeLike = "float64", link: bool = True) -> Any:
        """The model as a `treelite.Model`, which takes rows as `encode` gives them.

        Args:
            dtype: The type of the thresholds, the leaves and the input: "float64" or "float32".
            link: Whether to include the inverse link. One that Treelite cannot express is refused.
        """
        from jaxboost.io.treelite_export import to_treelite  # here, since treelite is optional

        self.refuse_added("Treelite", "Use to_onnx, or fit without it.")
        return to_treelite(self, dtype, link)

    def to_onnx(self, *, dtype: DTypeLike = "float64", link: bool = True, offset: bool = False) -> Any:
        """The model as an `onnx.ModelProto`, from "X", rows as `encode` gives them, to "prediction" and "raw".

        Args:
            dtype: The type of the input and outputs: "float64" or "float32".
            link: Whether to include "prediction". An inverse link that cannot be translated is refused.
            offset: Whether to take a second input, "offset", shaped like the scores.
        """
        from jaxboost.io.onnx_export import to_onnx  # here, since onnx is optional

        return to_onnx(self, dtype, link, offset)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, which `jaxboost.load` reads. A failed save leaves any old file whole."""
        write_model(self, path)

    def __repr__(self) -> str:
        if np.ndim(self.values) < 3:  # JAX shows pytrees with placeholders for leaves
            return f"Model({self.n_features} features)"
        sizes = (self.n_rounds, "round"), (self.n_features, "feature"), (self.n_outputs, "output")
        counted = ", ".join(f"{size} {noun}{'s' * (size != 1)}" for size, noun in sizes)
        return f"Model({counted}, loss={self.loss_name})"

    def _repr_html_(self) -> str | None:
        return None if self.forest.is_traced or np.ndim(self.values) != 3 else summary_html(self)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, Any]], _Static]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _CHILDREN], self._static

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Iterable[Any]) -> "Model":
        fields = dict(zip(_CHILDREN, children, strict=True))
        return cls(**fields, link=static.link, classes=static.classes, constraints=static.constraints)

    @functools.cached_property
    def _static(self) -> _Static:
        labels = None if self.classes is None else tuple(map(repr, self.classes))
        return _Static(self.link, self.classes, self.constraints, (labels, _hashable(self.constraints)))

    @functools.cached_property
    def _tree_shap(self) -> TreeShap:
        return TreeShap(self.nodes, self.widened.binner.source)


def _hashable(plain: Any) -> Hashable:
    if isinstance(plain, Mapping):
        return frozenset((key, _hashable(value)) for key, value in plain.items())
    return tuple(map(_hashable, plain)) if isinstance(plain, Iterable) and not isinstance(plain, str) else plain


def load(path: str | os.PathLike[str], loss: Any = None) -> Model:
    """Read a model that `Model.save` wrote. No code in the file is run.

    Args:
        path: The file.
        loss: The loss that the model was fitted with, if that was your own. Its fields get their saved values.
            Without it `predict_raw` works, and `predict` refuses if the loss had an inverse link.
    """
    return Model(**read_model(path, loss))


def joined(models: Sequence[Model]) -> Model:
    """The models' rounds end to end. The start, link and classes are the first's, and all else is the last's."""
    first, last = models[0], models[-1]
    history = {
        name: np.concatenate([model.history.get(name, np.full(model.n_rounds, np.nan)) for model in models])
        for name in last.history
    }
    forests: list[Forest] = []
    added: list[AddedColumns] = []
    for model in models:
        if model.added is None:
            forests.append(model.forest)
        else:
            forests.append(model.forest.with_columns_moved(len(model.binner.source), sum(map(len, added))))
            added.append(model.added)
    changes = {"link": first.link, "classes": first.classes, "added": AddedColumns.joined(added) if added else None}
    return last.replace(forest=Forest.join(forests), history=history, **changes)
