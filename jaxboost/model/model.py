"""A fitted model."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data import encoding
from jaxboost.data.binner import Binner, Encoded
from jaxboost.data.dataset import is_traced
from jaxboost.data.targets import read_offset
from jaxboost.kernels import host, routing
from jaxboost.kernels.interface import Structure
from jaxboost.loss import Loss, loss_name, overrides
from jaxboost.model import links, smoothing
from jaxboost.trees.nodes import Nodes

if TYPE_CHECKING:
    from jaxboost.inspection.dependence import PartialDependence
    from jaxboost.inspection.explanation import Explanation
    from jaxboost.inspection.tree_shap import TreeShap

LINKS: dict[str, Callable[[Any], Any]] = {"sigmoid": jax.nn.sigmoid, "softmax": jax.nn.softmax}


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["trees", "values", "start", "loss", "history", "binner", "bounds"],
    meta_fields=["link"],
    drop_fields=["settings"],
)
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Boosted trees with their binning and their loss. A pytree, so it predicts inside transformed functions.

    Concrete input gives NumPy output in float64. Traced input gives a JAX array.

    Attributes:
        trees: The splits, indexed (rounds, trees in a round).
        values: The leaf values, (rounds, outputs, leaves), already shrunk by the learning rate.
        start: The constant that the trees are added to, (outputs,).
        loss: The loss, with its adapted and learned values.
        history: The mean loss, and each metric, after each round: "train", and "valid", "valid_2"... for `eval_set`.
        link: "sigmoid" or "softmax", where a `Classifier` supplied the inverse link that its loss lacks.
        settings: What `fit` used, with "auto" resolved. It is a note, which JAX transformations drop.
        bounds: The least and greatest prediction, (2, outputs), if the loss has no inverse link and is undefined just
            past the training rows' scores. `predict` keeps to them, and `predict_raw` does not.
    """

    trees: Structure
    values: Any
    start: Any
    loss: Loss
    history: dict[str, Any]
    binner: Binner
    link: str | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    bounds: Any = None

    @property
    def n_rounds(self) -> int:
        return self.values.shape[-3]

    @property
    def n_outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def n_features(self) -> int:
        return len(self.binner.features)

    @property
    def feature_names(self) -> list[str]:
        """The columns' names, or x0, x1, ... if X had none."""
        return list(self.binner.names or (f"x{index}" for index in range(self.n_features)))

    @property
    def loss_name(self) -> str:
        """What the loss is called, also in a model that was loaded without its code."""
        from jaxboost.io.saved_loss import DetachedLoss

        return self.loss.name if isinstance(self.loss, DetachedLoss) else loss_name(self.loss)

    @property
    def inverse_link(self) -> Callable[[Any], Any] | None:
        """What `predict` applies to one row's scores, or None if it returns them as they are."""
        if self.link:
            return LINKS[self.link]
        if overrides(self.loss, "predict"):
            return _unshared(self.loss).predict
        return None if self.bounds is None else self._within_bounds

    def predict_raw(self, X: Any, *, offset: Any = None, smooth: Any = None) -> Any:
        """The scores, (rows,) or (rows, outputs).

        Args:
            X: Any table that `fit` takes, or the result of `encode`.
            offset: Added to the scores. A model fitted with an offset leaves it out unless it is given.
            smooth: Blur each numeric feature by this share of its training distribution, such as 0.05, so that the
                scores have useful gradients with respect to X. They tend to the exact ones as it goes to zero.
        """
        if smooth is not None:
            raw = self._smooth_scores(X, smooth)
        elif self._is_traced or is_traced(X):
            raw = routing.sum_trees(self.bin(X), *self.trees[:3], _unshared(self.values)).T + self.start[None]
        else:
            raw = self._forest.scores(self._bin_on_host(X)).T
            raw += np.asarray(self.start)
        return self._with_offset(raw, offset)

    def predict(self, X: Any, *, offset: Any = None, smooth: Any = None) -> Any:
        """The scores of `predict_raw`, passed through the loss's inverse link, `loss.predict`."""
        return self.apply_link(self.predict_raw(X, offset=offset, smooth=smooth))

    def apply_link(self, raw: Any) -> Any:
        """Apply the loss's inverse link to each row of scores."""
        if not (self.link or overrides(self.loss, "predict")):
            return raw if self.bounds is None else self._within_bounds(raw)
        if isinstance(raw, jax.core.Tracer) or self._link_is_traced:
            return jax.vmap(cast(links.Link, self.inverse_link))(raw)
        return self._link_on_host(np.asarray(raw, np.float64))

    def staged_predict_raw(self, X: Any, *, offset: Any = None) -> Iterator[np.ndarray]:
        """The scores after each round in turn."""
        raw, bins = self.first_rounds(0).predict_raw(X, offset=offset), self._bin_on_host(X)
        for index in range(self.n_rounds):
            trees, values = jax.tree.map(lambda a, i=index: np.asarray(a)[i : i + 1], (self.trees, self.values))
            raw = raw + host.Forest(trees, values).scores(bins).T.reshape(raw.shape)
            yield raw

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Any]:
        """The predictions after each round in turn."""
        return map(self.apply_link, self.staged_predict_raw(X, offset=offset))

    def apply(self, X: Any) -> Any:
        """Each row's leaf in each tree: (rows, rounds), or (rows, rounds, outputs) with a tree for each output."""
        if self._is_traced or is_traced(X):
            leaves = routing.find_leaves(self.bin(X), *self.trees[:3]).transpose(2, 0, 1)
        else:
            leaves = self._forest.leaves(self._bin_on_host(X)).transpose(2, 0, 1).astype(np.int32)
        return leaves[..., 0] if leaves.shape[2] == 1 else leaves

    def encode(self, X: Any) -> Encoded:
        """A table with categories or times as one float matrix, for transformed functions and exported models."""
        return X if isinstance(X, Encoded) else encoding.encode(self.binner, X)

    def bin(self, X: Any) -> Any:
        """Each row's bin in each binned column, as uint8. Traced input gives a JAX array."""
        if is_traced(X):
            return encoding.bin_matrix(self.binner, encoding.float_matrix(self.binner, X, jnp))
        return self._bin_on_host(X)

    def explain(self, X: Any, *, offset: Any = None) -> "Explanation":
        """Exact SHAP values of the raw scores. An `offset` goes into the base values.

        Examples:
            >>> from jaxboost import fit
            >>> X = np.random.default_rng(0).normal(size=(200, 2))
            >>> model = fit(X, X[:, 0], n_estimators=5)
            >>> explanation = model.explain(X)
            >>> np.allclose(explanation.base_values + explanation.values.sum(1), model.predict_raw(X))
            True
        """
        from jaxboost.inspection.explanation import explain

        _refuse_traced("explain", self._is_traced or is_traced((X, offset)))
        return explain(self, self._tree_shap, X, offset)

    def importances(self, kind: str = "influence", *, output: int | None = None) -> np.ndarray:
        """One number for each of `feature_names`.

        Args:
            kind: "influence" is Friedman's relative influence: the root of the total gain of a feature's splits,
                averaged over outputs, with the greatest scaled to 100. "gain" is its share of the total gain.
                "splits" counts its splits.
            output: Count only this output's trees.
        """
        from jaxboost.inspection.importance import importances

        return importances(self, kind, output)

    def partial_dependence(
        self, features: Any, X: Any = None, *, grid: Any = None, resolution: int | None = None, link: bool = False
    ) -> "PartialDependence":
        """The mean score as one feature, or a pair, is varied.

        Args:
            features: A name or position, or a pair of them.
            X: The rows to average over, at one prediction of them for each grid point. Without it, splits on other
                features are averaged by their training rows, which needs no data and is far quicker.
            grid: The feature's values; for a pair, a pair of such lists, either of which may be None.
            resolution: The most points in a feature's default grid: 100, or 25 in a pair.
            link: Average `predict` in place of `predict_raw`. It needs `X`.
        """
        from jaxboost.inspection.dependence import partial_dependence

        _refuse_traced("partial_dependence", self._is_traced or is_traced(X))
        return partial_dependence(self, features, X, grid, resolution, link)

    def trees_to_dataframe(self, backend: str = "pandas") -> Any:
        """One row for each node, in a "pandas", "polars" or "pyarrow" frame."""
        from jaxboost.inspection.frame import trees_to_dataframe

        return trees_to_dataframe(self, backend)

    def to_treelite(self, *, dtype: Any = "float64", link: bool = True) -> Any:
        """The model as a `treelite.Model`, which takes rows as `encode` gives them.

        Args:
            dtype: The type of the thresholds, the leaves and the input: "float64" or "float32".
            link: Whether to include the inverse link. One that Treelite cannot express is refused.
        """
        from jaxboost.io.treelite_export import to_treelite

        return to_treelite(self, dtype, link)

    def to_onnx(self, *, dtype: Any = "float64", link: bool = True, offset: bool = False) -> Any:
        """The model as an `onnx.ModelProto`, from "X", rows as `encode` gives them, to "prediction" and "raw".

        Args:
            dtype: The type of the input and outputs: "float64" or "float32".
            link: Whether to include "prediction". An inverse link that cannot be translated is refused.
            offset: Whether to take a second input, "offset", shaped like the scores.
        """
        from jaxboost.io.onnx_export import to_onnx

        return to_onnx(self, dtype, link, offset)

    def first_rounds(self, n_rounds: int) -> "Model":
        """The model as it was after `n_rounds` rounds. The loss keeps its final fitted values."""
        if not 0 <= n_rounds <= self.n_rounds:
            raise ValueError(f"n_rounds must be from 0 to {self.n_rounds}, not {n_rounds}.")
        trees, values, history = jax.tree.map(lambda a: a[:n_rounds], (self.trees, self.values, self.history))
        return self.replace(trees=trees, values=values, history=history)

    def replace(self, **changes: Any) -> "Model":
        """A copy with some attributes changed."""
        return dataclasses.replace(self, **changes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, which `jaxboost.load` reads. A failed save leaves any old file whole."""
        from jaxboost.io.model_file import save

        save(self, path)

    def __repr__(self) -> str:
        if np.ndim(self.values) < 3:  # JAX shows pytrees with placeholders for leaves
            return f"Model({self.n_features} features)"
        sizes = (self.n_rounds, "round"), (self.n_features, "feature"), (self.n_outputs, "output")
        counted = ", ".join(f"{size} {noun}{'s' * (size != 1)}" for size, noun in sizes)
        return f"Model({counted}, loss={self.loss_name})"

    def _repr_html_(self) -> str | None:
        from jaxboost.inspection.summary import summary_html

        return None if self._is_traced or np.ndim(self.values) != 3 else summary_html(self)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def nodes(self) -> Nodes:
        """The trees as one flat table of nodes."""
        _refuse_traced("Explanation and export", self._is_traced)
        return Nodes(self.trees, self.values, len(self.binner.source))

    @functools.cached_property
    def _is_traced(self) -> bool:
        return is_traced((self.trees, self.values, self.start))

    @functools.cached_property
    def _link_is_traced(self) -> bool:
        return is_traced(self.loss)

    @functools.cached_property
    def _forest(self) -> host.Forest:
        return host.Forest(self.trees, _unshared(self.values))

    @functools.cached_property
    def _tree_shap(self) -> "TreeShap":
        from jaxboost.inspection.tree_shap import TreeShap

        return TreeShap(self.nodes, self.binner.source)

    @functools.cached_property
    def _link_on_host(self) -> links.Link:
        return links.on_host(cast(links.Link, self.inverse_link), self.n_outputs)

    def _within_bounds(self, raw: Any) -> Any:
        low, high = _unshared(self.bounds[:, 0] if self.n_outputs == 1 else self.bounds)
        xp = jnp if is_traced((raw, low)) else np
        return xp.clip(raw, *(xp.broadcast_to(bound, xp.shape(raw)) for bound in (low, high)))

    def _bin_on_host(self, X: Any) -> np.ndarray:
        if isinstance(X, Encoded):
            return encoding.bin_matrix(self.binner, encoding.float_matrix(self.binner, X, np))
        return self.binner.transform(X)

    def _smooth_scores(self, X: Any, width: Any) -> Any:
        smoothing.check_width(width)
        X, forest = X if is_traced(X) else self.encode(X), (self.binner, self.trees, _unshared(self.values))
        if self._is_traced or is_traced((X, width)):
            return (
                smoothing.smooth_scores(*forest, encoding.float_matrix(self.binner, X, jnp), width) + self.start[None]
            )
        matrix = encoding.float_matrix(self.binner, X, np)
        return smoothing.host_smooth_scores(*forest, matrix, width) + np.asarray(self.start)

    def _with_offset(self, raw: Any, offset: Any) -> Any:
        """Scores (rows, outputs) plus any offset, in the shape that users get."""
        if offset is not None:
            if is_traced((raw, offset)):
                offset = jnp.asarray(offset)
                if offset.ndim not in (1, 2) or offset.shape[0] != raw.shape[0]:
                    raise ValueError(f"offset has shape {offset.shape}, but X has {raw.shape[0]} rows.")
                offset = offset[:, None] if offset.ndim == 1 else offset
            else:
                offset = read_offset(offset, len(raw), None)
            if offset.shape[1] not in (1, self.n_outputs):
                raise ValueError(f"offset has {offset.shape[1]} columns, but the model has {self.n_outputs} outputs.")
            raw = offset + raw
        return raw[:, 0] if self.n_outputs == 1 else raw


def _refuse_traced(what: str, traced: bool) -> None:
    if traced:
        raise TypeError(f"{what} cannot run under jit, vmap or grad. Return the model, and use it outside.")


def _unshared(tree: Any) -> Any:
    """New views of NumPy arrays. JAX 0.10 to 0.12 keep the precision that an array object was first traced in."""
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)
