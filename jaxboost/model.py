"""A fitted model."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.binner import Binner, Encoded
from jaxboost.data.dataset import is_traced
from jaxboost.data.targets import read_offset
from jaxboost.kernels import host, routing
from jaxboost.kernels.interface import Structure
from jaxboost.objective.loss import Loss, loss_name, overrides
from jaxboost.tracing import Traced, compiled, trace

LINKS: dict[str, Callable[[Any], Any]] = {"sigmoid": jax.nn.sigmoid, "softmax": jax.nn.softmax}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Boosted trees with their binning and their loss. A pytree, so it predicts inside transformed functions.

    Concrete input gives NumPy output in float64. Traced input gives a JAX array.

    Attributes:
        trees: The splits, indexed (rounds, trees in a round).
        values: The leaf values, (rounds, outputs, leaves), already shrunk by the learning rate.
        start: The constant that the trees are added to, (outputs,).
        loss: The loss, with its adapted and learned values.
        history: The mean loss, and each metric, after each round: "train", and "valid" for an `eval_set`.
        link: "sigmoid" or "softmax", where a `Classifier` supplied the inverse link that its loss lacks.
    """

    trees: Structure
    values: Any
    start: Any
    loss: Loss
    history: dict[str, Any]
    binner: Binner
    link: str | None = dataclasses.field(default=None, metadata={"static": True})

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

    def predict_raw(self, X: Any, *, offset: Any = None) -> Any:
        """The scores, (rows,) or (rows, outputs). A model fitted with an offset leaves it out unless it is given."""
        if self._is_traced(X, offset):
            raw = routing.sum_trees(self._bins(X), *self.trees[:3], self.values).T + self.start[None]
            offset = None if offset is None else jnp.asarray(offset).reshape(len(raw), -1)
        else:
            raw = self._forest.scores(self.binner.transform(X)).T
            raw += np.asarray(self.start)
            offset = read_offset(offset, len(raw), None)
        if offset is not None:
            if offset.shape[1] not in (1, self.n_outputs):
                raise ValueError(f"offset has {offset.shape[1]} columns, but the model has {self.n_outputs} outputs.")
            raw = raw + offset
        return raw[:, 0] if self.n_outputs == 1 else raw

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """The scores passed through the loss's inverse link, `loss.predict`."""
        return self.apply_link(self.predict_raw(X, offset=offset))

    def apply_link(self, raw: Any) -> Any:
        """Apply the loss's inverse link to each row of scores."""
        if self.link is None and not overrides(self.loss, "predict"):
            return raw
        if is_traced((raw, self.loss)):
            return jax.vmap(self._inverse_link)(raw)
        with jax.enable_x64(), jax.core.eval_context():
            padded = np.zeros((max(512, 1 << (len(raw) - 1).bit_length()), *raw.shape[1:]))
            padded[: len(raw)] = raw
            linked = compiled(_map_rows, self._traced_link, padded)(self._traced_link, padded)
        return jax.tree.map(lambda values: np.array(np.asarray(values)[: len(raw)]), linked)

    def staged_predict_raw(self, X: Any, *, offset: Any = None) -> Iterator[np.ndarray]:
        """The scores after each round in turn."""
        raw, bins = self.first_rounds(0).predict_raw(X, offset=offset), self.binner.transform(X)
        for index in range(self.n_rounds):
            trees, values = jax.tree.map(lambda a, i=index: np.asarray(a)[i : i + 1], (self.trees, self.values))
            raw = raw + host.Forest(trees, values).scores(bins).T.reshape(raw.shape)
            yield raw

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Any]:
        """The predictions after each round in turn."""
        return map(self.apply_link, self.staged_predict_raw(X, offset=offset))

    def apply(self, X: Any) -> Any:
        """Each row's leaf in each tree: (rows, rounds), or (rows, rounds, outputs) with a tree for each output."""
        if self._is_traced(X):
            leaves = routing.find_leaves(self._bins(X), *self.trees[:3]).transpose(2, 0, 1)
        else:
            leaves = self._forest.leaves(self.binner.transform(X)).transpose(2, 0, 1).astype(np.int32)
        return leaves[..., 0] if leaves.shape[2] == 1 else leaves

    def encode(self, X: Any) -> Encoded:
        """A table with categories or times as one float matrix, which can be passed into transformed functions."""
        return self.binner.encode(X)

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
        sizes = (
            f"{self.n_rounds} rounds, {self.n_features} features, {self.n_outputs} output{'s' * (self.n_outputs > 1)}"
        )
        return f"Model({sizes}, loss={loss_name(self.loss)})"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _is_traced(self, *inputs: Any) -> bool:
        return is_traced((self.trees, self.values, self.start, *inputs))

    def _bins(self, X: Any) -> Any:
        return self.binner.transform_traced(X) if is_traced(X) else self.binner.transform(X)

    @functools.cached_property
    def _forest(self) -> host.Forest:
        return host.Forest(self.trees, self.values)

    @property
    def _inverse_link(self) -> Callable[[Any], Any]:
        return LINKS[self.link] if self.link else self.loss.predict

    @functools.cached_property
    def _traced_link(self) -> Traced:
        return trace(self._inverse_link, np.zeros(self.n_outputs if self.n_outputs > 1 else ()))


def _map_rows(function: Traced, raw: jax.Array) -> Any:
    return jax.vmap(function)(raw)
