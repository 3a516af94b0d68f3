"""Tracing a user's loss for a set of rows, and explaining what is wrong when that fails."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxboost.compiler.batching import without_indexing
from jaxboost.compiler.tracing import Traced, trace
from jaxboost.data.dataset import Dataset, Rows
from jaxboost.kernels import Kernels
from jaxboost.loss import BatchLoss, GroupLoss, Loss, learned_mask, loss_name, loss_parameters, overrides
from jaxboost.objective.derivatives import BatchObjective, GroupObjective, Objective, RowObjective


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hooks:
    """A loss's optional methods over all rows, traced."""

    adapt: Traced | None  # (parameters, scores, y, round, key, weight) -> parameters
    start: Traced | None  # (parameters, y, weight) -> (K,)
    learned: tuple[bool, ...] = field(metadata={"static": True})


@contextlib.contextmanager
def _explained(loss: Loss, n_outputs: int) -> Iterator[None]:
    name = f"The loss {loss_name(loss)}"
    try:
        yield
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(f"{name} uses NumPy, which JAX cannot differentiate. Write it with jax.numpy (jnp).") from error
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            f"{name} needs a Python value where it has a traced array, as `if`, max(), float() and the math module do. "
            "Use jnp.where, jnp.maximum and jax.numpy's functions; declare a field that picks a branch with "
            "jaxboost.static()."
        ) from error
    except TypeError as error:
        if "string indexing" not in str(error):
            raise
        raise TypeError(f"{name} reads y by name, but y is one array. Pass y as a dict of columns.") from error
    except IndexError as error:
        raise ValueError(
            f"{name} indexes past an array's axes ({error}). It sees one row, and with n_outputs={n_outputs} the "
            f"score has shape {(n_outputs,) if n_outputs > 1 else ()}. For several outputs, pass n_outputs."
        ) from error


def _like(tree: Any, *leading: int) -> Any:
    return jax.tree.map(lambda values: ShapeDtypeStruct((*leading, *values.shape[1:]), values.dtype), tree)


def _seen_by_loss(raw: Array) -> Array:
    return raw[..., 0] if raw.shape[-1] == 1 else raw


def _one_number(loss: Loss, raw: Array, *rest: Any) -> Array:
    value = loss(_seen_by_loss(raw), *rest)
    if not isinstance(value, Array) or value.size != 1:
        found = f"shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise ValueError(
            f"The loss {loss_name(loss)} must return one number that depends on the score, but returned {found} for a "
            f"score of shape {_seen_by_loss(raw).shape}. Sum over its outputs or targets, and check n_outputs. "
            "Do not return derivatives: jaxboost takes them itself."
        )
    return value.reshape(()).astype(raw.dtype)


def _curvature(loss: Loss, raw: Array, *rest: Any) -> Array:
    given = jnp.asarray(loss.curvature(_seen_by_loss(raw), *rest), raw.dtype)
    if raw.ndim == 1 and given.shape == raw.shape * 2:
        return given
    return jnp.broadcast_to(given, _seen_by_loss(raw).shape).reshape(raw.shape)


def bind(loss: Loss, rows: Rows, n_outputs: int, kernels: Kernels, *, derivatives: bool = True) -> Objective:
    """The loss as an objective for rows shaped like these, not yet holding them. A metric needs no `derivatives`."""
    dtype, n_rows = rows.weight.dtype, len(rows.weight)
    parameters, structure = loss_parameters(loss, dtype), jax.tree.structure(loss)

    def unit(*leading: int, extra: Any = None) -> tuple[Any, ...]:
        rest = () if extra is None else (ShapeDtypeStruct(leading, extra),)
        return ShapeDtypeStruct((*leading, n_outputs), dtype), _like(rows.y, *leading), *rest

    def of_parameters(method: Callable[..., Array]) -> Callable[..., Array]:
        return lambda parameters, *arguments: method(jax.tree.unflatten(structure, parameters), *arguments)

    def traced(method: Callable[..., Array]) -> Traced:
        function = of_parameters(method)
        if kind is not GroupObjective:
            return trace(function, parameters, *example)
        sizes = [unit(*members.shape, extra=bool) for members in rows.members]
        return trace(lambda p, groups: [jax.vmap(function, (None, 0, 0, 0))(p, *g) for g in groups], parameters, sizes)

    kind: type[Objective]
    if isinstance(loss, GroupLoss):
        if not rows.members:
            raise ValueError(f"{loss_name(loss)} is a GroupLoss, so it needs group=, a group label for each row.")
        kind, example = GroupObjective, unit(rows.members[0].shape[1], extra=bool)
    elif isinstance(loss, BatchLoss):
        kind, example = BatchObjective, unit(n_rows, extra=dtype)
    else:
        kind, example = RowObjective, unit()

    with _explained(loss, n_outputs):
        function, straight = traced(_one_number), True
        if kind is RowObjective and n_outputs > 1:
            function = trace(functools.partial(without_indexing, function), parameters, *example)
        own_curvature = traced(_curvature) if derivatives and overrides(loss, "curvature") else None
        if derivatives:
            one = trace(of_parameters(_one_number), parameters, *example) if kind is GroupObjective else function

            def second(parameters: Any, raw: Array, rest: Any, direction: Array) -> Array:
                return jax.vjp(jax.grad(lambda raw: one(parameters, raw, *rest)), raw)[1](direction)[0]

            hessian = trace(second, parameters, example[0], example[1:], example[0])
            function, straight = function.depending_on(hessian), not hessian.reads_last_argument()
    if kind is BatchObjective and not function.reads_last_argument():
        raise ValueError(
            f"The BatchLoss {loss_name(loss)} ignores its weight argument. Held-out, unsampled and padding rows "
            "have weight zero and must not count: use weighted sums, such as jnp.average(values, weights=weight)."
        )
    return kind(function, own_curvature, parameters, kernels, straight)


def bind_hooks(loss: Loss, data: Dataset, n_outputs: int) -> Hooks:
    """Trace `adapt` and `start`, if the loss has them."""
    rows = data.rows
    dtype, n_rows = rows.weight.dtype, len(rows.weight)
    parameters, structure = loss_parameters(loss, dtype), jax.tree.structure(loss)

    def adapt(seen: slice, parameters: Any, raw: Array, y: Any, round: Array, seed: Array, weight: Array) -> Any:
        current = jax.tree.unflatten(structure, parameters)
        asked = inspect.signature(current.adapt).parameters
        extras = {"round": round} if "round" in asked else {}
        if "key" in asked:
            extras["key"] = jax.random.key(seed)
        raw, y, weight = jax.tree.map(lambda values: values[seen], (_seen_by_loss(raw.T), y, weight))
        adapted = current.adapt(raw, y, weight, **extras)
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(adapted)]
        kept_form: Any = jax.tree.structure(adapted)
        if kept_form != structure or shapes != [old.shape for old in parameters]:
            raise ValueError(
                f"{loss_name(loss)}.adapt must return self.replace(...), changing only numeric fields and not "
                f"their shapes, but returned {adapted!r}."
            )
        return tuple(jnp.asarray(new, old.dtype) for new, old in zip(jax.tree.leaves(adapted), parameters, strict=True))

    def start(seen: slice, parameters: Any, y: Any, weight: Array) -> Array:
        score = jax.tree.unflatten(structure, parameters).start(*jax.tree.map(lambda values: values[seen], (y, weight)))
        return jnp.broadcast_to(jnp.asarray(score, dtype), (n_outputs,))

    def traced(hook: Callable[..., Any], *examples: Any) -> Traced | None:
        if not overrides(loss, hook.__name__):
            return None
        # Padding and evaluation rows are marked only by their weight, so a hook that ignores it must not see them.
        whole = trace(lambda *arguments: hook(slice(None), *arguments), parameters, *examples)
        if whole.reads_last_argument():
            return whole
        return trace(lambda *arguments: hook(slice(data.n_rows), *arguments), parameters, *examples)

    raw = ShapeDtypeStruct((n_outputs, n_rows), dtype)
    counters = ShapeDtypeStruct((), jnp.int32), ShapeDtypeStruct((), jnp.uint32)
    with _explained(loss, n_outputs):
        adapting = traced(adapt, raw, rows.y, *counters, rows.weight)
        return Hooks(adapting, traced(start, rows.y, rows.weight), learned_mask(loss))
