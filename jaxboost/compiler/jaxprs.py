"""The one walker of JAX's traces. Rewriting, screening and exporting a function each give it their own `apply`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

T = TypeVar("T")
J = TypeVar("J", bound=Jaxpr | ClosedJaxpr)

PLAIN_CALLS = ("jit", "closed_call")
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
ALL_CALLS = (*PLAIN_CALLS, *CUSTOM_RULES)  # for a walk that needs no derivatives
_JAX_FOLDER = str(Path(jax.__file__).parent / "_src")


def interpret(
    closed: ClosedJaxpr,
    inputs: Sequence[T],
    apply: Callable[..., Sequence[T]],
    constant: Callable[[Any], T],
    inlined: Collection[str] = PLAIN_CALLS,
) -> list[T]:
    """Evaluate a trace on any kind of value.

    Args:
        closed: The trace.
        inputs: A value for each of its arguments.
        apply: From an equation and a value for each of its inputs, a value for each of its results.
        constant: From an array that the trace holds, a value.
        inlined: The calls to walk into. Others go to `apply` whole.
    """
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, closed.consts), *inputs], strict=True))

    def read(atom: Any) -> T:
        return constant(atom.val) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        arguments = list(map(read, equation.invars))
        if equation.primitive.name in inlined:
            called = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results: Sequence[T] = interpret(called, arguments, apply, constant, inlined)
        else:
            results = apply(equation, *arguments)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def bind(equation: JaxprEqn, *inputs: Any, **changes: Any) -> list[Any]:
    """Apply an equation's operation to arrays, with any `changes` to its parameters."""
    results = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(equation.params | changes))
    return list(results) if equation.primitive.multiple_results else [results]


def called_by(equation: JaxprEqn) -> Iterator[Any]:
    """The traces that a call, a loop or a branch holds."""
    for parameter in equation.params.values():
        for each in parameter if isinstance(parameter, tuple) else (parameter,):
            if hasattr(each, "eqns"):
                yield each


def equations(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Every equation, those inside calls, loops and branches included."""
    for equation in jaxpr.eqns:
        yield equation
        for called in called_by(equation):
            yield from equations(called)


def literal_numbers(jaxpr: Jaxpr) -> set[float]:
    """The finite real numbers that are written in a trace."""
    values = (atom.val for equation in equations(jaxpr) for atom in equation.invars if isinstance(atom, Literal))
    arrays = (np.asarray(value) for value in values if np.ndim(value) == 0)
    return {float(each) for each in arrays if each.dtype.kind in "iuf" and np.isfinite(each)}


def replaced(jaxpr: J, is_old: Callable[[JaxprEqn], bool], new: Callable[[JaxprEqn], JaxprEqn]) -> J:
    """A trace with some of its equations replaced, those inside calls, loops and branches included."""
    if not any(map(is_old, equations(jaxpr))):
        return jaxpr
    if (inner := getattr(jaxpr, "jaxpr", jaxpr)) is not jaxpr:  # it is closed, in a JAX that has two classes
        return jaxpr.replace(jaxpr=replaced(inner, is_old, new))

    def within(parameter: Any) -> Any:
        if type(parameter) is tuple:
            return tuple(map(within, parameter))
        return replaced(parameter, is_old, new) if hasattr(parameter, "eqns") else parameter

    def changed(equation: JaxprEqn) -> JaxprEqn:
        if is_old(equation):
            return new(equation)
        return equation.replace(params={name: within(parameter) for name, parameter in equation.params.items()})

    return jaxpr.replace(eqns=list(map(changed, jaxpr.eqns)))


def has_users_rule(equation: JaxprEqn) -> bool:
    """Whether this is a call with a derivative rule that is not JAX's own."""
    if equation.primitive.name not in CUSTOM_RULES:
        return False
    parts = equation.params["call_jaxpr"].jaxpr, equation.params.get("jvp_jaxpr_fun")
    return not all(part is not None and _JAX_FOLDER in part.debug_info.func_src_info for part in parts)
