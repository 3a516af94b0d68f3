"""Training the fields that have an optimizer of their own, such as a network, at fixed scores."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef

from jaxboost.compiler.derivatives import value_and_gradient
from jaxboost.compiler.pytrees import Form, is_real, plain
from jaxboost.compiler.tracing import Traced, trace
from jaxboost.loss import Loss, leaf_fields, learned_mask
from jaxboost.objective.kinds import ROW, Kind, Targets
from jaxboost.objective.optimizers import Optimizer, optimizer_step
from jaxboost.objective.seam import Parameters

OptimizerState = tuple[Array, ...]


class Training(NamedTuple):
    """The optimizers of all such fields."""

    first_state: Traced  # (parameters) -> state
    round: Traced  # (parameters, state, scores, targets) -> the trained parameters, state


class _Field(NamedTuple):
    """The optimizer sees the field as the user wrote it, with None in place of all but its float arrays."""

    optimizer: Optimizer
    steps: int
    places: list[int]  # of those arrays among the loss's parameters
    structure: PyTreeDef

    def taken_from(self, parameters: Parameters) -> Any:
        return jax.tree.unflatten(self.structure, [parameters[place] for place in self.places])

    def put_in(self, parameters: Parameters, value: Any) -> Parameters:
        new = dict(zip(self.places, jax.tree.leaves(value), strict=True))
        return tuple(new.get(place, old) for place, old in enumerate(parameters))


def _fields(loss: Loss) -> list[_Field]:
    """Those of a loss that holds its parameters as arrays."""
    fields, leaves = [], jax.tree.leaves(loss)
    for (owner, field), members in itertools.groupby(enumerate(leaf_fields(loss)), lambda member: member[1]):
        places = [place for place, _ in members if is_real(leaves[place])]
        if field.metadata.get("optimizer") is not None and places:
            arrays = jax.tree.map(
                lambda leaf: leaf if isinstance(leaf, Array) and is_real(leaf) else None,
                getattr(owner, field.name),
                is_leaf=lambda node: isinstance(node, Loss),
            )
            fields.append(
                _Field(field.metadata["optimizer"], field.metadata["steps"], places, jax.tree.structure(arrays))
            )
    return fields


def _without_weightless(scores: Array, targets: Targets) -> tuple[Array, Targets]:
    """A row that counts in place of each that does not, whose NaN would otherwise reach the gradient."""
    counts = targets.weight > 0
    stand_in = counts.argmax()

    def filled(values: Array, axis: int) -> Array:
        shape = [-1 if each == axis else 1 for each in range(values.ndim)]
        return jnp.where(counts.reshape(shape), values, jax.lax.dynamic_index_in_dim(values, stand_in, axis))

    y = jax.tree.map(lambda values: filled(values, 0), targets.y)
    offset = None if targets.offset is None else filled(targets.offset, 1)
    return filled(scores, 1), targets._replace(y=y, offset=offset)


def trace_training(
    form: Form, parameters: Parameters, values: Traced, kind: Kind, scores: jax.ShapeDtypeStruct, targets: Targets
) -> Training:
    """Trace the optimizers, given the trace of the loss's `values` on one row, group or batch."""
    loss = form.holding(parameters)
    fields, mask = _fields(loss), learned_mask(loss, by_optimizer=True)

    def first_states(parameters: Parameters) -> list[Any]:
        return [field.optimizer.init(field.taken_from(parameters)) for field in fields]

    def flat(states: list[Any]) -> OptimizerState:
        return tuple(map(plain, jax.tree.leaves(states)))

    def round(parameters: Parameters, state: OptimizerState, scores: Array, targets: Targets) -> Any:
        if kind is ROW:
            scores, targets = _without_weightless(scores, targets)

        def mean_loss(parameters: Parameters) -> Array:
            return kind.slopes(values, parameters, scores, targets)[0].sum() / kind.shares(targets).sum()

        states = Form.of(first_states(parameters)).holding(state)
        for index, field in enumerate(fields):
            parameters, states[index] = _steps(field, mean_loss, parameters, states[index])
        return tuple(itertools.compress(parameters, mask)), flat(states)

    def first_state(parameters: Parameters) -> OptimizerState:
        return flat(first_states(parameters))

    state = jax.eval_shape(first_state, parameters)
    return Training(trace(first_state, parameters), trace(round, parameters, state, scores, targets))


def _steps(field: _Field, loss: Callable[[Parameters], Array], parameters: Parameters, state: Any) -> Any:
    def slope(value: Any) -> tuple[Array, Any]:
        return value_and_gradient(lambda value: loss(field.put_in(parameters, value)), value)

    def step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], None]:
        return optimizer_step(field.optimizer, slope, *carry)[:2], None

    (value, state), _ = jax.lax.scan(step, (field.taken_from(parameters), state), length=field.steps)
    return field.put_in(parameters, value), state
