"""Tracing a user's loss for a set of rows, and explaining what is wrong when that fails."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxboost import limits
from jaxboost.compiler.batching import without_indexing
from jaxboost.compiler.derivatives import value_and_gradient
from jaxboost.compiler.hoisting import hoisted, without_repeats
from jaxboost.compiler.programs import inlined
from jaxboost.compiler.pytrees import Form, plain
from jaxboost.compiler.tracing import Traced, trace
from jaxboost.data.dataset import Dataset, Rows, is_traced
from jaxboost.kernels import Kernels
from jaxboost.loss import (
    BatchLoss,
    GroupLoss,
    Loss,
    LossLike,
    as_loss,
    is_random,
    is_ready_made,
    key_argument,
    learned_mask,
    loss_name,
    loss_parameters,
    overrides,
)
from jaxboost.objective.hooks import Hooks
from jaxboost.objective.kinds import BATCH, GROUP, ROW, Seeded, Slopes, targets_of
from jaxboost.objective.learned import as_vector, with_vector
from jaxboost.objective.outputs import output_count
from jaxboost.objective.seam import Objective, Parameters
from jaxboost.objective.targets import with_targets_seen
from jaxboost.objective.trained import Training, trace_training


@contextlib.contextmanager
def _explained(loss: Loss, n_outputs: int) -> Iterator[None]:
    name = f"The loss {loss_name(loss)}"
    try:
        with inlined():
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


def _called(loss: Loss, method: str, raw: Array, y: Any, *rest: Any) -> Any:
    """A group or a batch takes the key of its first row."""
    key = key_argument(loss, lambda: jax.random.key(y.seeds.ravel()[0]), method)
    return getattr(loss, method)(_seen_by_loss(raw), y.y if isinstance(y, Seeded) else y, *rest, **key)


def _one_number(loss: Loss, raw: Array, *rest: Any) -> Array:
    value = _called(loss, "__call__", raw, *rest)
    if not isinstance(value, Array) or value.size != 1:
        found = f"shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise ValueError(
            f"The loss {loss_name(loss)} must return one number that depends on the score, but returned {found} for a "
            f"score of shape {_seen_by_loss(raw).shape}. Sum over its outputs or targets, and check n_outputs. "
            "Do not return derivatives: jaxboost takes them itself."
        )
    return value.reshape(()).astype(raw.dtype)


def _curvature(loss: Loss, raw: Array, *rest: Any) -> Array:
    given = jnp.asarray(_called(loss, "curvature", raw, *rest), raw.dtype)
    if raw.ndim == 1 and given.shape == raw.shape * 2:
        return given
    return jnp.broadcast_to(given, _seen_by_loss(raw).shape).reshape(raw.shape)


def _known_as(loss: Loss, *role: Hashable) -> Hashable:
    """What lets a ready-made loss keep its traces from one fit to the next: see `trace`."""
    return (Form.of(loss), *role) if is_ready_made(loss) else None


class _Binding:
    """The functions of one row, group or batch that an `Objective` is made of. Each takes the parameters first."""

    def __init__(self, loss: Loss, rows: Rows, n_outputs: int) -> None:
        self.loss, self.rows, self.n_outputs = loss, rows, n_outputs
        self.parameters, self.form = loss_parameters(loss, rows.weight.dtype), Form.of(loss)
        self.kind = GROUP if isinstance(loss, GroupLoss) else BATCH if isinstance(loss, BatchLoss) else ROW
        if self.kind is GROUP and not rows.members:
            raise ValueError(f"{loss_name(loss)} is a GroupLoss, so it needs group=, a group label for each row.")

    def value(self, parameters: Parameters, raw: Array, *rest: Any) -> Array:
        one_number = functools.partial(_one_number, self.form.holding(parameters))
        if self.kind is ROW and self.n_outputs > 1:
            return without_indexing(one_number, raw, *rest)
        return one_number(raw, *rest)

    def metric(self, *arguments: Any) -> tuple[Array, None]:
        return self.value(*arguments), None

    def slopes(self, parameters: Parameters, raw: Array, *rest: Any) -> tuple[Array, Slopes]:
        value, gradient = value_and_gradient(lambda raw: self.value(parameters, raw, *rest), raw)
        with_curvature = self.kind is not ROW and overrides(self.loss, "curvature")
        return value, Slopes(gradient, self.curvature(parameters, raw, *rest) if with_curvature else None)

    def curvature(self, parameters: Parameters, *arguments: Any) -> Array:
        return _curvature(self.form.holding(parameters), *arguments)

    def hessian_product(self, parameters: Parameters, raw: Array, *rest: Any) -> Array:
        *rest_of_unit, direction = rest
        gradient = jax.grad(lambda raw: self.value(parameters, raw, *rest_of_unit))
        return jax.vjp(gradient, raw)[1](direction)[0]  # reverse over reverse, which a custom_vjp allows too

    def learned_slopes(self, parameters: Parameters, *arguments: Any) -> tuple[Array, Array]:
        learned = learned_mask(self.loss)

        def value(vector: Array) -> Array:
            return self.value(with_vector(parameters, learned, vector), *arguments)

        return value_and_gradient(value, as_vector(parameters, learned))

    def traced(self, function: Callable[..., Any], *, with_direction: bool = False) -> Traced:
        dtype = self.rows.weight.dtype

        def unit(*leading: int, third: Any = None) -> tuple[Any, ...]:
            raw = ShapeDtypeStruct((*leading, self.n_outputs), dtype)
            rest = () if third is None else (ShapeDtypeStruct(leading, third),)
            y = Seeded(self.rows.y, jnp.zeros(0, np.uint32)) if is_random(self.loss) else self.rows.y
            return raw, _like(y, *leading), *rest, *[raw] * with_direction

        def over_sizes(parameters: Parameters, sizes: list[tuple[Any, ...]]) -> Any:
            results = [jax.vmap(functools.partial(function, parameters))(*groups) for groups in sizes]
            return jax.tree.map(lambda *each: list(each), *results)

        known_as = _known_as(self.loss, function.__name__)
        if self.kind is GROUP:
            sizes = [unit(*each.shape, third=bool) for each in self.rows.members]
            return trace(over_sizes, self.parameters, sizes, known_as=known_as)
        example = unit(len(self.rows.weight), third=dtype) if self.kind is BATCH else unit()
        return trace(function, self.parameters, *example, known_as=known_as)


def prepared_loss(loss: LossLike, data: Dataset, n_outputs: int | None) -> tuple[Loss, int]:
    """The loss, having seen the targets unless they are traced, and its number of outputs."""
    loss, rows = as_loss(loss), data.on_host().rows
    if not is_traced((rows.y, rows.weight)):
        loss = with_targets_seen(loss, data, rows)
    own = output_count(loss)
    if own and n_outputs and own != n_outputs:
        raise ValueError(f"n_outputs is {n_outputs}, but the loss {loss_name(loss)} has {own} outputs.")
    n_outputs = int(own or n_outputs or 1)
    limits.require("Outputs", n_outputs, limits.MAX_OUTPUTS)
    if rows.offset is not None and len(rows.offset) not in (1, n_outputs):
        raise ValueError(f"offset has {len(rows.offset)} columns, but the loss has {n_outputs} outputs.")
    return loss, n_outputs


def bind(loss: Loss, rows: Rows, n_outputs: int, kernels: Kernels, *, hessian: bool = False) -> Objective:
    """The loss as an objective for rows shaped like these, not yet holding them, and if asked with its `hessian`."""
    binding, gives_curvature = _Binding(loss, rows, n_outputs), overrides(loss, "curvature")
    with _explained(loss, n_outputs):
        slopes = binding.traced(binding.slopes)
        curvature = binding.traced(binding.curvature) if gives_curvature and binding.kind is ROW else None
        if gives_curvature and binding.kind is not ROW:
            slopes = curvature = without_repeats(slopes)
        needs_product = hessian and not gives_curvature
        product = _second_derivative(binding) if needs_product else None
        learned = binding.traced(binding.learned_slopes) if any(learned_mask(loss)) else None
    _require_weights_count(binding, slopes)
    return Objective(slopes, curvature, product, learned, binding.parameters, kernels, binding.kind, is_random(loss))


def for_fixed_targets(objective: Objective, rows: Rows) -> Objective:
    """The objective for these rows alone. What a batch loss works out from `y`, such as its order, is done now."""
    if objective.kind is not BATCH:
        return objective
    first = len(objective.parameters) + 1  # of the arguments, after the scores
    fixed = dict(enumerate(jax.tree.leaves(rows.y), first))
    traces = objective.slopes, objective.hessian_product, objective.learned_slopes
    slopes, product, learned = (traced and hoisted(traced, fixed) for traced in traces)
    curvature = objective.own_curvature and slopes
    return objective.replace(slopes=slopes, own_curvature=curvature, hessian_product=product, learned_slopes=learned)


def _second_derivative(binding: _Binding) -> Traced | None:
    """None for a loss that has only a first derivative, which the solver then takes differences of."""
    try:
        return binding.traced(binding.hessian_product, with_direction=True)
    except Exception:  # each library refuses in its own way, and the first derivative has been traced
        return None


def bind_metric(metric: Loss, rows: Rows, n_outputs: int, kernels: Kernels) -> Objective:
    """An objective that has only values."""
    binding = _Binding(metric, rows, n_outputs)
    with _explained(metric, n_outputs):
        values = binding.traced(binding.metric)
    _require_weights_count(binding, values)
    return Objective(values, None, None, None, binding.parameters, kernels, binding.kind, is_random(metric))


def _require_weights_count(binding: _Binding, traced: Traced) -> None:
    if binding.kind is BATCH and not traced.reads_last_argument():
        raise ValueError(
            f"The BatchLoss {loss_name(binding.loss)} ignores its weight argument. Held-out, unsampled and padding "
            "rows have weight zero and must not count: use weighted sums, such as jnp.average(values, weights=weight)."
        )


def bind_hooks(loss: Loss, data: Dataset, n_outputs: int) -> Hooks:
    """Trace `adapt`, `start` and the fields' optimizers, if the loss has them."""
    rows = data.rows
    dtype, n_rows = rows.weight.dtype, len(rows.weight)
    parameters, form = loss_parameters(loss, dtype), Form.of(loss)

    def adapt(seen: slice, parameters: Any, raw: Array, y: Any, round: Array, seed: Array, weight: Array) -> Any:
        current = form.holding(parameters)
        asked = inspect.signature(current.adapt).parameters
        extras = {"round": round} if "round" in asked else {}
        if "key" in asked:
            extras["key"] = jax.random.key(seed)
        raw, y, weight = jax.tree.map(lambda values: values[seen], (_seen_by_loss(raw.T), y, weight))
        adapted = current.adapt(raw, y, weight, **extras)
        leaves = list(map(plain, jax.tree.leaves(adapted)))
        structure: Any = jax.tree.structure(adapted)
        if structure != form.structure or list(map(jnp.shape, leaves)) != [old.shape for old in parameters]:
            raise ValueError(
                f"{loss_name(loss)}.adapt must return self.replace(...), changing only numeric fields and not "
                f"their shapes, but returned {adapted!r}."
            )
        return tuple(jnp.asarray(new, old.dtype) for new, old in zip(leaves, parameters, strict=True))

    def start(seen: slice, parameters: Any, y: Any, weight: Array) -> Array:
        score = form.holding(parameters).start(*jax.tree.map(lambda values: values[seen], (y, weight)))
        return jnp.broadcast_to(jnp.asarray(score, dtype), (n_outputs,))

    def traced(hook: Callable[..., Any], *examples: Any) -> Traced | None:
        if not overrides(loss, hook.__name__):
            return None

        def seeing(n_seen: int | None) -> Traced:
            known_as = _known_as(loss, hook.__name__, n_outputs, n_seen)
            return trace(functools.partial(hook, slice(n_seen)), parameters, *examples, known_as=known_as)

        # Padding and evaluation rows are marked only by their weight, so a hook that ignores it must not see them.
        whole = seeing(None)
        return whole if whole.reads_last_argument() else seeing(data.n_rows)

    raw = ShapeDtypeStruct((n_outputs, n_rows), dtype)
    counters = ShapeDtypeStruct((), jnp.int32), ShapeDtypeStruct((), jnp.uint32)
    with _explained(loss, n_outputs):
        adapting = traced(adapt, raw, rows.y, *counters, rows.weight)
        trained = learned_mask(loss, by_optimizer=True)
        training = _training(_Binding(loss, rows, n_outputs), raw) if any(trained) else None
        return Hooks(adapting, traced(start, rows.y, rows.weight), training, learned_mask(loss), trained)


def _training(binding: _Binding, scores: ShapeDtypeStruct) -> Training:
    targets = targets_of(binding.rows, jnp.uint32(0) if is_random(binding.loss) else None)
    values = binding.traced(binding.metric)
    return trace_training(binding.form, binding.parameters, values, binding.kind, scores, targets)
