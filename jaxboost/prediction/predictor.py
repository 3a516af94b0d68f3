"""What a fitted model holds, and how it predicts. `Model` adds inspection, export and saving, which build on this."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.compiler.fork import is_forked, refuse_if_forked
from jaxboost.compiler.programs import is_transformed
from jaxboost.compiler.scopes import standard_promotion, unshared
from jaxboost.data import encoding
from jaxboost.data.added import AddedColumns
from jaxboost.data.binner import Binner, Encoded
from jaxboost.data.dataset import is_traced
from jaxboost.data.targets import read_offset
from jaxboost.kernels.interface import Structure
from jaxboost.kernels.sparse import Bins, SparseBins
from jaxboost.loss import Loss, loss_name, overrides
from jaxboost.prediction import links, smoothing
from jaxboost.prediction.detached_loss import DetachedLoss
from jaxboost.trees.forest import AnyArray, Forest, on_host_if_concrete
from jaxboost.trees.nodes import Nodes

LINKS: dict[str, links.Link] = {"sigmoid": jax.nn.sigmoid, "softmax": jax.nn.softmax}


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """A forest with its binning and its loss. `Model` describes the fields."""

    forest: Forest
    loss: Loss
    history: dict[str, Any]
    binner: Binner
    link: str | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    bounds: AnyArray | None = None
    classes: np.ndarray | None = None
    constraints: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    added: AddedColumns | None = None

    @property
    def trees(self) -> Structure:
        """The splits, indexed (rounds, trees in a round)."""
        return self.forest.trees

    @property
    def values(self) -> Any:
        """The leaf values, (rounds, outputs, leaves), already shrunk by the learning rate."""
        return self.forest.values

    @property
    def start(self) -> Any:
        """The score before the first round, (outputs,)."""
        return self.forest.linked_start

    @property
    def n_rounds(self) -> int:
        return self.forest.n_rounds

    @property
    def n_outputs(self) -> int:
        return self.forest.n_outputs

    @property
    def n_features(self) -> int:
        return len(self.binner.features)

    @property
    def feature_names(self) -> list[str]:
        """The columns' names, or x0, x1, ... if X had none."""
        return self.binner.feature_names

    @property
    def loss_name(self) -> str:
        """What the loss is called, also in a model that was loaded without its code."""
        return self.loss.name if isinstance(self.loss, DetachedLoss) else loss_name(self.loss)

    @property
    def inverse_link(self) -> links.Link | None:
        """What `predict` applies to one row's scores, or None if it returns them as they are."""
        if self.link:
            return LINKS[self.link]
        if overrides(self.loss, "predict"):
            return unshared(self.loss).predict
        return None if self.bounds is None else self._within_bounds

    def predict_raw(self, X: Any, *, offset: Any = None, smooth: Any = None) -> Any:
        """The scores, (rows,) or (rows, outputs).

        Args:
            X: Any table that `fit` takes, or the result of `encode`.
            offset: Added to the scores. A model fitted with an offset leaves it out unless it is given.
            smooth: Blur each numeric feature by this share of its training distribution, such as 0.05, so that the
                scores have useful gradients with respect to X. They tend to the exact ones as it goes to zero.
        """
        if self._stays_on_device(X):
            return self._on_device("predict_raw", X, offset=offset, smooth=smooth)
        sums = self.forest.sums(self.bin_compactly(X)) if smooth is None else self._smooth_sums(X, smooth)
        return self.with_offset(self.forest.link(sums).T, offset)

    def predict(self, X: Any, *, offset: Any = None, smooth: Any = None) -> Any:
        """The scores of `predict_raw`, passed through the loss's inverse link, `loss.predict`."""
        if self._stays_on_device(X):
            return self._on_device("predict", X, offset=offset, smooth=smooth)
        return self.apply_link(self.predict_raw(X, offset=offset, smooth=smooth))

    def apply_link(self, raw: Any) -> Any:
        """Apply the loss's inverse link to each row of scores."""
        if not (self.link or overrides(self.loss, "predict")):
            return raw if self.bounds is None else self._within_bounds(raw)
        if isinstance(raw, jax.core.Tracer) or self._link_is_traced:
            with standard_promotion():
                return jax.vmap(self._own_link)(raw)
        return self._link_on_host(np.asarray(raw, np.float64))

    def staged_predict_raw(self, X: Any, *, offset: Any = None) -> Iterator[np.ndarray]:
        """The scores after each round in turn."""
        bins = self._bin_on_host(X)
        sums = self.forest.rounds(slice(0)).sums(bins)
        offset = None if offset is None else read_offset(offset, len(bins), None)
        for index in range(self.n_rounds):
            one_round = self.forest.rounds(slice(index, index + 1)).replace(start=np.zeros(self.n_outputs))
            sums = sums + one_round.sums(bins)
            yield np.array(self.with_offset(self.forest.link(sums).T, offset))

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Any]:
        """The predictions after each round in turn."""
        return map(self.apply_link, self.staged_predict_raw(X, offset=offset))

    def apply(self, X: Any) -> Any:
        """Each row's leaf in each tree: (rows, rounds), or (rows, rounds, outputs) with a tree for each output."""
        if self._stays_on_device(X):
            return self._on_device("apply", X)
        leaves = self.forest.leaves(self.bin_compactly(X)).transpose(2, 0, 1).astype(np.int32)
        return leaves[..., 0] if leaves.shape[2] == 1 else leaves

    def encode(self, X: Any) -> Encoded:
        """A table with categories or times as one float matrix, for transformed functions and exported models."""
        return X if isinstance(X, Encoded) else encoding.encode(self.binner, X)

    def bin(self, X: Any) -> Any:
        """Each row's bin in each binned column, any added ones last, as uint8. Traced input gives a JAX array."""
        bins = self.bin_compactly(X)
        return bins.dense() if isinstance(bins, SparseBins) else bins

    def bin_compactly(self, X: Any) -> Any:
        """The same as `bin`, but a table that is mostly zeros gives `SparseBins`, which the forest takes too."""
        if is_traced(X):
            with standard_promotion():
                return self.with_added(encoding.bin_matrix(self.binner, encoding.float_matrix(self.binner, X, jnp)))
        return self._bin_on_host(X)

    def with_added(self, bins: Any) -> Any:
        """Bins that begin with those of the binner's columns, as the forest takes them."""
        if self.added is None:
            return bins
        n_own = len(self.binner.source)
        own = bins.columns(np.arange(n_own)) if isinstance(bins, SparseBins) else bins[:, :n_own]
        return self.added.appended_to(own)

    @property
    def widened(self) -> Self:
        """The same trees as a model whose features are the user's and then the added columns."""
        return self if self.added is None else self._widened

    def first_rounds(self, n_rounds: int) -> Self:
        """The model as it was after `n_rounds` rounds. The loss keeps its final fitted values."""
        if not 0 <= n_rounds <= self.n_rounds:
            raise ValueError(f"n_rounds must be from 0 to {self.n_rounds}, not {n_rounds}.")
        history = jax.tree.map(lambda curve: on_host_if_concrete(curve)[:n_rounds], self.history)
        return self.replace(forest=self.forest.rounds(slice(n_rounds)), history=history)

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed, which may include `trees`, `values` and `start`."""
        forest: Forest = changes.pop("forest", self.forest)
        if arrays := {name: changes.pop(name) for name in ("trees", "values") if name in changes}:
            forest = forest.replace(**arrays)
        if "start" in changes:
            forest = forest.with_linked_start(changes.pop("start"))
        return dataclasses.replace(self, forest=forest, **changes)

    def with_offset(self, raw: AnyArray, offset: Any) -> AnyArray:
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
            with standard_promotion():
                raw = offset + raw
        return raw[:, 0] if self.n_outputs == 1 else raw

    def refuse_added(self, what: str, advice: str = "Fit without it.") -> None:
        """Raise a ValueError if the model has added columns."""
        if self.added is not None:
            raise ValueError(
                f'{what} cannot work out the columns that effort="high" added to this model, such as '
                f"{self.added.names[0]!r}. {advice}"
            )

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def nodes(self) -> Nodes:
        """The trees as one flat table of nodes."""
        refuse_traced("Explanation and export", self.forest.is_traced)
        return Nodes(self.forest, len(self.binner.source)) if self.added is None else self.widened.nodes

    @functools.cached_property
    def _widened(self) -> Self:
        assert self.added is not None
        return self.replace(binner=self.added.after(self.binner), added=None)

    @property
    def _own_link(self) -> links.Link:
        return LINKS[self.link] if self.link else unshared(self.loss).predict

    @functools.cached_property
    def _link_is_traced(self) -> bool:
        return is_traced(self.loss)

    @functools.cached_property
    def _link_on_host(self) -> links.Link:
        return links.on_host(self._own_link, self.n_outputs)

    def _within_bounds(self, raw: Any) -> Any:
        assert self.bounds is not None
        bounds = unshared(on_host_if_concrete(self.bounds))
        low, high = bounds[:, 0] if self.n_outputs == 1 else bounds
        xp = jnp if is_traced((raw, low)) else np
        with standard_promotion():
            return xp.clip(raw, low, high)

    def _stays_on_device(self, X: Any) -> bool:
        """Whether `X` is on an accelerator, and JAX's present precision holds all of it and of the scores."""
        values = X.values if isinstance(X, Encoded) else X
        if not is_on_accelerator(values) or not jnp.issubdtype(values.dtype, jnp.floating):
            return False
        is_matrix = isinstance(X, Encoded) or all(map(encoding.encodes_as_itself, self.binner.features))
        is_held = all(jax.dtypes.canonicalize_dtype(each.dtype) == each.dtype for each in (values, self.values))
        return is_matrix and is_held and not is_transformed()

    def _on_device(self, method: str, X: Any, **options: Any) -> Any:
        """Run a method as one program, which copies nothing to the host."""
        offset, width = options.get("offset"), options.get("smooth")
        if offset is not None and not isinstance(offset, jax.Array):
            options["offset"] = read_offset(offset, len(X.values if isinstance(X, Encoded) else X), None)
        if width is not None:
            smoothing.check_width(width)
        return _compiled(self._device_copy, X, options, method=method, depth=self.forest.depth)

    @functools.cached_property
    def _device_copy(self) -> Self:
        self.forest.validate(len(self.widened.binner.source))
        return jax.device_put(unshared(self.replace(history={})))

    def _bin_on_host(self, X: Any) -> Bins:
        if isinstance(X, Encoded):
            return self.with_added(encoding.bin_matrix(self.binner, encoding.float_matrix(self.binner, X, np)))
        return self.with_added(self.binner.compactly(X))

    @standard_promotion()
    def _smooth_sums(self, X: Any, width: Any) -> AnyArray:
        smoothing.check_width(width)
        self.refuse_added("Smooth prediction")
        refuse_if_forked("Smooth prediction")
        X = X if is_traced(X) else self.encode(X)
        if self.forest.is_traced or is_traced((X, width)):
            matrix = encoding.float_matrix(self.binner, X, jnp)
            return smoothing.smooth_sums(self.binner, unshared(self.forest), matrix, width)
        return smoothing.host_smooth_sums(self.binner, self.forest, encoding.float_matrix(self.binner, X, np), width)


def is_on_accelerator(values: object) -> bool:
    """Whether `values` is a concrete array on one GPU or TPU."""
    if not isinstance(values, jax.Array) or isinstance(values, jax.core.Tracer) or is_forked():
        return False
    return [device.platform != "cpu" for device in values.devices()] == [True]


@functools.partial(jax.jit, static_argnames=("method", "depth"))
def _compiled(model: Predictor, X: Any, options: Mapping[str, Any], *, method: str, depth: int | None) -> Any:
    return getattr(model.replace(forest=model.forest.known_to_have(depth)), method)(X, **options)


def refuse_traced(what: str, traced: bool) -> None:
    """Raise a TypeError if something that needs concrete arrays was given `traced` ones."""
    if traced:
        raise TypeError(f"{what} cannot run under jit, vmap or grad. Return the model, and use it outside.")
