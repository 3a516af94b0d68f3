"""Faults that show in a loss's trace. Finding them runs and compiles nothing, so every fit can afford it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.lax import GatherScatterMode

from jaxboost.compiler.jaxprs import interpret
from jaxboost.compiler.pytrees import Form, is_key
from jaxboost.data.dataset import Rows
from jaxboost.loss import BatchLoss, GroupLoss, Loss, key_argument, loss_name, loss_parameters

_FLAT = {"stop_gradient", "sign", "round", "floor", "ceil"}
# What JAX does to an index on its way to being used.
_INDEX_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}
_RESHAPING = {"convert_element_type", "reshape", "squeeze", "broadcast_in_dim"}


class Finding(NamedTuple):
    """One thing to know about a loss: a short name for its kind, and what it means in words."""

    kind: str
    message: str


class _Known(NamedTuple):
    """What is known of a value without running the loss."""

    outputs: frozenset[int] = frozenset()  # those that a gradient can reach from here
    is_score: bool = False
    value: Any = None  # where it follows from constants and the greatest targets
    from_targets: bool = False


def screen_loss(loss: Loss, rows: Rows, n_outputs: int) -> None:
    """The cheap part of `check_loss`, for a loss that `bind` has accepted: raise a sure fault, warn of others."""
    for kind, message in read_trace(loss, rows, n_outputs):
        if kind == "index":
            raise ValueError(f"The loss {loss_name(loss)} {message}")
        warnings.warn(f"The loss {loss_name(loss)} {message}", stacklevel=3)


def read_trace(loss: Loss, rows: Rows, n_outputs: int) -> list[Finding]:
    """Look for an index past the outputs, outputs that no gradient reaches, and an ignored mask."""
    dtype, grouped = rows.weight.dtype, isinstance(loss, GroupLoss)
    leading = rows.members[0].shape[1:] if grouped else rows.weight.shape if isinstance(loss, BatchLoss) else ()
    raw = ShapeDtypeStruct((*leading, n_outputs) if n_outputs > 1 else leading, dtype)
    y = jax.tree.map(lambda values: ShapeDtypeStruct((*leading, *values.shape[1:]), values.dtype), rows.y)
    rest = [ShapeDtypeStruct(leading, bool if grouped else dtype)] if leading else []

    def value(raw: Array, y: Any, rest: list[Array], parameters: tuple[Array, ...]) -> Array:
        return Form.of(loss).holding(parameters)(raw, y, *rest, **key_argument(loss, lambda: jax.random.key(0)))

    closed = jax.make_jaxpr(value)(raw, y, rest, loss_parameters(loss, dtype))

    targets = [_greatest(values) if not leading else _Known() for values in jax.tree.leaves(rows.y)]
    inputs = [_Known(frozenset(range(n_outputs)), n_outputs > 1), *targets]
    findings: list[Finding] = []
    (result,) = _follow(closed, inputs + [_Known()] * (len(closed.jaxpr.invars) - len(inputs)), findings, n_outputs)
    if not result.outputs:
        findings.append(NO_GRADIENT)
    elif unused := sorted(set(range(n_outputs)) - result.outputs):
        findings.append(unused_outputs(unused, n_outputs))
    if grouped:
        mask = closed.jaxpr.invars[len(inputs)]
        if not any(atom is mask for equation in closed.jaxpr.eqns for atom in equation.invars):
            findings.append(PADDING_COUNTS)
    return list(dict.fromkeys(findings))


NO_GRADIENT = Finding(
    "no gradient",
    "has no gradient, so no tree can learn from it. Comparisons, argmax, sign and rounding are flat: use a smooth "
    "stand-in, such as a sigmoid for a step.",
)
PADDING_COUNTS = Finding(
    "padding counts",
    "depends on a group's padding, where mask is False. Leave the padding out of every sum, mean and softmax, as in "
    "jnp.where(mask, values, 0).",
)


def unused_outputs(unused: Sequence[int], n_outputs: int) -> Finding:
    names = ", ".join(f"raw[{k}]" for k in unused[:5]) + ", ..." * (len(unused) > 5)
    return Finding("unused output", f"has no gradient for {names} of its {n_outputs} outputs. Check n_outputs.")


def _greatest(values: Any) -> _Known:
    readable = (
        not isinstance(values, jax.core.Tracer) and values.ndim == 1 and getattr(values, "is_fully_addressable", True)
    )
    greatest = np.asarray(values).max() if readable else np.nan
    return _Known(value=np.asarray(greatest), from_targets=True) if abs(float(greatest)) < 2**31 else _Known()


def _follow(closed: ClosedJaxpr, inputs: list[_Known], findings: list[Finding], n_outputs: int) -> list[_Known]:
    """What is known of a trace's results, given what is known of its inputs."""

    def constant(value: Any) -> _Known:
        readable = not is_key(value) and not isinstance(value, jax.core.Tracer) and np.size(value) <= n_outputs
        return _Known(value=np.asarray(value)) if readable else _Known()

    def apply(equation: JaxprEqn, *arguments: _Known) -> list[_Known]:
        findings.extend(_indices_past_the_end(equation, arguments, n_outputs))
        return [_result(equation, arguments, atom.aval) for atom in equation.outvars]

    return interpret(closed, inputs, apply, constant)


def _result(equation: JaxprEqn, arguments: Sequence[_Known], shape: Any) -> _Known:
    name, values = equation.primitive.name, [argument.value for argument in arguments]
    if values and all(value is not None for value in values):
        from_targets = any(argument.from_targets for argument in arguments)
        if name in _INDEX_ARITHMETIC:
            return _Known(value=np.asarray(_INDEX_ARITHMETIC[name](*values)), from_targets=from_targets)
        if name in _RESHAPING and values[0].size == shape.size:
            return _Known(value=values[0].reshape(shape.shape).astype(shape.dtype), from_targets=from_targets)
    if name in _FLAT or not (hasattr(shape, "dtype") and jnp.issubdtype(shape.dtype, jnp.inexact)):
        return _Known()
    if name == "slice" and arguments[0].is_score:
        return _Known(frozenset(range(equation.params["start_indices"][-1], equation.params["limit_indices"][-1])))
    return _Known(frozenset().union(*(argument.outputs for argument in arguments)))


def _indices_past_the_end(equation: JaxprEqn, arguments: Sequence[_Known], n_outputs: int) -> Iterator[Finding]:
    """JAX clamps such an index without a word, so the loss would read the wrong output."""
    name, settings = equation.primitive.name, equation.params
    if name == "dynamic_slice":
        indices = list(enumerate(arguments[1:]))
    elif name == "gather" and settings["mode"] == GatherScatterMode.PROMISE_IN_BOUNDS:
        axes = settings["dimension_numbers"].start_index_map
        indices = [(axes[0], arguments[1])] if len(axes) == 1 else []
    else:
        return
    for axis, index in indices:
        size = equation.invars[0].aval.shape[axis]  # type: ignore[attr-defined]
        if not arguments[0].outputs or index.value is None or ((index.value >= 0) & (index.value < size)).all():
            continue
        place = int(index.value.max() if index.value.max() >= size else index.value.min() - size)
        what = "the score" if arguments[0].is_score else "an array made from the score"
        fault = f"reads entry {place} of {what}, which has only {size}. JAX would silently read another entry."
        if not index.from_targets:
            yield Finding("index", f"{fault} Check the index, and n_outputs, which is {n_outputs}.")
        elif size == n_outputs:
            yield Finding("label", f"{fault} The index comes from y: labels must be from 0 to {n_outputs - 1}.")
