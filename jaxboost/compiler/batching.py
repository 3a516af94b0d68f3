"""Mapping a function of one row's few outputs over many rows, in a form that XLA compiles well.

`jax.vmap` leaves the short axis of the outputs last, and turns `raw.sum()` and `raw[label]` into reductions,
gathers and scatters along it. On a CPU those run about ten times slower than the same arithmetic written as
elementwise operations on long rows, so they are rewritten here. The results are those of `jax.vmap`.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxboost.compiler.jaxprs import CUSTOM_RULES, PLAIN_CALLS, bind, equations, has_users_rule, interpret

T = TypeVar("T")

_SHORT = 32  # the longest axis that is unrolled
_REDUCTIONS = {"reduce_sum": jnp.add, "reduce_max": jnp.maximum, "reduce_min": jnp.minimum, "reduce_prod": jnp.multiply}
_BROADCASTING = {"add", "add_any", "sub", "mul", "div", "max", "min", "pow", "select_n", "and", "or"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def _minds_batching(closed: ClosedJaxpr) -> bool:
    """Equinox's loops and checks keep some values the same in all rows, which only a `vmap` of the whole respects."""
    return any(equation.primitive.name.startswith("unvmap") for equation in equations(closed))


def _select(equation: JaxprEqn, *inputs: Any) -> list[Any]:
    if equation.primitive.name not in ("gather", "dynamic_slice"):
        return bind(equation, *inputs)
    table, *indices = inputs
    if not (1 < table.size <= _SHORT and jnp.issubdtype(table.dtype, jnp.floating)):
        return bind(equation, *inputs)
    fills = equation.params.get("mode") == jax.lax.GatherScatterMode.FILL_OR_DROP
    places = np.arange(table.size, dtype=np.int32)
    [place] = bind(equation, places.reshape(table.shape), *indices, **({"fill_value": -1} if fills else {}))
    across = (-1, *[1] * place.ndim)
    picked = jnp.where(place[None] == places.reshape(across), table.reshape(across), 0).sum(0)
    fill = equation.params.get("fill_value")
    return [jnp.where(place < 0, jnp.nan if fill is None else fill, picked) if fills else picked]


def without_indexing(function: Callable[..., Array], *arguments: Any) -> Array:
    """Call `function`, with each lookup in a short array done by comparisons, whose gradient needs no scatter."""
    closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments)
    inlined = () if _minds_batching(closed) else PLAIN_CALLS
    return interpret(closed, jax.tree.leaves(arguments), _select, lambda value: value, inlined)[0]


class _Value(NamedTuple):
    array: Any
    by_row: bool = False  # if so, rows are the last axis


def computed_once(values: Array) -> Array:
    """`values`, which XLA will store rather than recompute for each use.

    Its CPU compiler (0.10 to 0.12) fuses through `optimization_barrier`, but never repeats a division, and cannot
    see that this one is by 1.
    """
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    return values / jnp.where(values == values, 1, 2).astype(values.dtype)


def sum_over_outputs(term: Callable[[int | slice], Array], n_outputs: int) -> Array:
    """The sum of each output's `term`, in a form that stores none of them if they are few."""
    if n_outputs > _SHORT:
        return term(slice(None)).sum(0)
    return functools.reduce(operator.add, map(term, range(n_outputs)))


def _hides_a_reduction(equation: JaxprEqn) -> bool:
    """JAX 0.12 gives logsumexp and softmax rules of their own, which say no more than differentiating them would."""
    if equation.primitive.name not in CUSTOM_RULES or has_users_rule(equation):
        return False
    return any(inner.primitive.name in _REDUCTIONS for inner in equations(equation.params["call_jaxpr"]))


def _on_rows(equation: JaxprEqn, *inputs: _Value) -> list[_Value]:
    name, arrays = equation.primitive.name, [value.array for value in inputs]
    n_rows = next((value.array.shape[-1] for value in inputs if value.by_row), None)
    if n_rows is None:
        return [_Value(result) for result in bind(equation, *arrays)]
    if _hides_a_reduction(equation):
        return interpret(equation.params["call_jaxpr"], inputs, _on_rows, _Value)
    shape = (*equation.outvars[0].aval.shape, n_rows) if equation.outvars else ()  # type: ignore[attr-defined]
    if name in _REDUCTIONS and 0 < np.prod([arrays[0].shape[axis] for axis in equation.params["axes"]]) <= _SHORT:
        [result] = arrays
        for axis in sorted(equation.params["axes"], reverse=True):
            pieces = [jax.lax.index_in_dim(result, i, axis, keepdims=False) for i in range(result.shape[axis])]
            result = functools.reduce(_REDUCTIONS[name], pieces)
        return [_Value(computed_once(result), True)]
    if name == "broadcast_in_dim":
        axes = (*equation.params["broadcast_dimensions"], len(shape) - 1)
        return [_Value(jax.lax.broadcast_in_dim(arrays[0], shape, axes), True)]
    if name in _BROADCASTING | _COMPARISONS:
        arrays = [value.array if value.by_row else jnp.asarray(value.array)[..., None] for value in inputs]
        return [_Value(bind(equation, *(jnp.broadcast_to(array, shape) for array in arrays))[0], True)]
    axes_in = tuple(-1 if value.by_row else None for value in inputs)
    return [_Value(result, True) for result in jax.vmap(functools.partial(bind, equation), axes_in, -1)(*arrays)]


def over_rows(function: Callable[[Array, Any], T], raw: Array, y: Any) -> T:
    """`function` of each row's scores and target, with rows last, from `raw` (K, rows) and `y` (rows, ...)."""
    if not 1 < len(raw) <= _SHORT:
        return jax.vmap(function, (1, 0), -1)(raw, y)
    arguments = raw, jax.tree.map(lambda values: jnp.moveaxis(values, 0, -1), y)
    one_row = jax.tree.map(lambda values: jax.ShapeDtypeStruct(values.shape[:-1], values.dtype), arguments)
    closed, returned = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*one_row)
    if _minds_batching(closed):
        return jax.vmap(function, (1, 0), -1)(raw, y)
    results = interpret(closed, [_Value(values, True) for values in jax.tree.leaves(arguments)], _on_rows, _Value)

    def for_every_row(result: _Value) -> Array:
        if result.by_row:
            return result.array
        return jnp.broadcast_to(jnp.asarray(result.array)[..., None], (*np.shape(result.array), raw.shape[1]))

    return jax.tree.unflatten(jax.tree.structure(returned), map(for_every_row, results))
