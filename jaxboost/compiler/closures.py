"""Tracing a function that closes over NumPy arrays, first in one precision and then in another.

JAX (0.10 to 0.12) converts such an array once, and reuses the result for as long as anything holds it, even in the
other precision. The second trace then has a float32 array where its operations expect float64, or the reverse.
"""

import gc
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, check_jaxpr

from jaxboost.compiler.jaxprs import called_by, replaced


def _holds_numpy(closed: ClosedJaxpr) -> bool:
    if any(not isinstance(value, Array) for value in getattr(closed, "consts", ())):
        return True
    return any(_holds_numpy(called) for equation in closed.eqns for called in called_by(equation))


def _with_copies(closed: Any, copy: Callable[[Any], Array]) -> Any:
    """A trace, or a parameter of an equation, that does not hold what JAX converted."""
    if type(closed) is tuple:
        return tuple(_with_copies(each, copy) for each in closed)
    if not hasattr(closed, "eqns") or not _holds_numpy(closed):
        return closed

    def with_copies(equation: JaxprEqn) -> JaxprEqn:
        return equation.replace(params={name: _with_copies(value, copy) for name, value in equation.params.items()})

    closed = replaced(closed, lambda equation: any(map(_holds_numpy, called_by(equation))), with_copies)
    return ClosedJaxpr(closed.jaxpr, list(map(copy, closed.consts))) if getattr(closed, "consts", None) else closed


def _with_own_literals(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same for arrays with no axes, which are written into the trace."""

    def own(atom: Any) -> Any:
        is_array = (
            isinstance(atom, Literal)
            and isinstance(atom.val, np.ndarray)
            and not getattr(atom.aval, "weak_type", False)
        )
        return Literal(np.array(atom.val), atom.aval) if is_array else atom

    steps = [equation.replace(invars=list(map(own, equation.invars))) for equation in closed.jaxpr.eqns]
    return ClosedJaxpr(closed.jaxpr.replace(eqns=steps), closed.consts)


def _copier() -> Callable[[Any], Array]:
    """Each array gets one copy, so that operations on the same array can still be seen to be equal."""
    copies: dict[int, Array] = {}

    def copy(value: Any) -> Array:
        if id(value) not in copies:
            with jax.core.eval_context():
                copies[id(value)] = value if isinstance(value, Array) else jax.device_put(np.array(value))
        return copies[id(value)]

    return copy


def traced_afresh(function: Callable[..., Any], *arguments: Any) -> tuple[ClosedJaxpr, Any]:
    """A trace of `function` and the shapes that it returns. It has copies of any NumPy arrays, which may change."""

    def traced() -> tuple[ClosedJaxpr, Any]:
        closed, returned = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*arguments)
        if _holds_numpy(closed):
            check_jaxpr(closed.jaxpr)
        return _with_copies(_with_own_literals(closed), _copier()), returned

    try:
        return traced()
    except TypeError as error:
        if not re.search(r"t32.*t64|t64.*t32", str(error)):
            raise
    jax.clear_caches()  # among which a `jit` of the user's holds the array
    gc.collect()
    return traced()
