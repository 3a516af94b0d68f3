"""Mapping a function of one row's few outputs over many rows, in a form that XLA compiles well.

`jax.vmap` leaves the short axis of the outputs last, and turns `raw.sum()` and `raw[label]` into reductions,
gathers and scatters along it. On a CPU those run about ten times slower than the same arithmetic written as
elementwise operations on long rows, so they are rewritten here. The results are those of `jax.vmap`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from jaxboost.compiler.hints import computed_once

_SHORT = 32  # the longest axis that is unrolled
_REDUCTIONS = {"reduce_sum": jnp.add, "reduce_max": jnp.maximum, "reduce_min": jnp.minimum, "reduce_prod": jnp.multiply}
_BROADCASTING = {
    "add",
    "add_any",
    "sub",
    "mul",
    "div",
    "max",
    "min",
    "pow",
    "select_n",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "and",
    "or",
}


def _bind(equation: Any, *inputs: Any, **changes: Any) -> list[Any]:
    results = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(equation.params | changes))
    return list(results) if equation.primitive.multiple_results else [results]


def _interpret(
    closed: Any, arguments: Sequence[Any], apply: Callable[..., list[Any]], constant: Callable[[Any], Any]
) -> list[Any]:
    """Evaluate a trace with `apply(equation, *inputs)` for each operation, looking inside jitted functions."""
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, closed.consts), *arguments], strict=True))

    def read(atom: Any) -> Any:
        return constant(atom.val) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        nested = equation.primitive.name == "jit"
        results = _interpret(equation.params["jaxpr"], inputs, apply, constant) if nested else apply(equation, *inputs)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _select(equation: Any, *inputs: Any) -> list[Any]:
    if equation.primitive.name not in ("gather", "dynamic_slice"):
        return _bind(equation, *inputs)
    table, *indices = inputs
    if not (1 < table.size <= _SHORT and jnp.issubdtype(table.dtype, jnp.floating)):
        return _bind(equation, *inputs)
    fills = equation.params.get("mode") == jax.lax.GatherScatterMode.FILL_OR_DROP
    places = np.arange(table.size, dtype=np.int32)
    [place] = _bind(equation, places.reshape(table.shape), *indices, **({"fill_value": -1} if fills else {}))
    across = (-1, *[1] * place.ndim)
    picked = jnp.where(place[None] == places.reshape(across), table.reshape(across), 0).sum(0)
    fill = equation.params.get("fill_value")
    return [jnp.where(place < 0, jnp.nan if fill is None else fill, picked) if fills else picked]


def without_indexing(function: Callable[..., Array], *arguments: Any) -> Array:
    """Call `function`, with each lookup in a short array done by comparisons, whose gradient needs no scatter."""
    closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments)
    return _interpret(closed, jax.tree.leaves(arguments), _select, lambda value: value)[0]


class _Value(NamedTuple):
    array: Any
    by_row: bool = False  # if so, rows are the last axis


def _on_rows(equation: Any, *inputs: _Value) -> list[_Value]:
    name, arrays = equation.primitive.name, [value.array for value in inputs]
    n_rows = next((value.array.shape[-1] for value in inputs if value.by_row), None)
    if n_rows is None:
        return [_Value(result) for result in _bind(equation, *arrays)]
    shape = (*equation.outvars[0].aval.shape, n_rows) if equation.outvars else ()
    if name in _REDUCTIONS and 0 < np.prod([arrays[0].shape[axis] for axis in equation.params["axes"]]) <= _SHORT:
        [result] = arrays
        for axis in sorted(equation.params["axes"], reverse=True):
            pieces = [jax.lax.index_in_dim(result, i, axis, keepdims=False) for i in range(result.shape[axis])]
            result = functools.reduce(_REDUCTIONS[name], pieces)
        return [_Value(computed_once(result), True)]
    if name == "broadcast_in_dim":
        axes = (*equation.params["broadcast_dimensions"], len(shape) - 1)
        return [_Value(jax.lax.broadcast_in_dim(arrays[0], shape, axes), True)]
    if name in _BROADCASTING:
        arrays = [value.array if value.by_row else jnp.asarray(value.array)[..., None] for value in inputs]
        return [_Value(_bind(equation, *(jnp.broadcast_to(array, shape) for array in arrays))[0], True)]
    axes_in = tuple(-1 if value.by_row else None for value in inputs)
    return [_Value(result, True) for result in jax.vmap(functools.partial(_bind, equation), axes_in, -1)(*arrays)]


def over_rows(function: Callable[[Array, Any], Array], raw: Array, y: Any) -> Array:
    """`function` of each row's scores and target, with rows last, from `raw` (K, rows) and `y` (rows, ...)."""
    if not 1 < len(raw) <= _SHORT:
        return jax.vmap(function, (1, 0), -1)(raw, y)
    arguments = raw, jax.tree.map(lambda values: jnp.moveaxis(values, 0, -1), y)
    one_row = jax.tree.map(lambda values: jax.ShapeDtypeStruct(values.shape[:-1], values.dtype), arguments)
    closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(*one_row)
    [result] = _interpret(closed, [_Value(values, True) for values in jax.tree.leaves(arguments)], _on_rows, _Value)
    return (
        result.array
        if result.by_row
        else jnp.broadcast_to(jnp.asarray(result.array)[..., None], (*np.shape(result.array), raw.shape[1]))
    )
