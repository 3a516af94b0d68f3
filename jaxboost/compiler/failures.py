"""Making a solver's failure a NaN in one row, where it would have raised an error for all.

Diffrax, Optimistix and Lineax raise through Equinox's `error_if` when a solve does not converge. Boosting tries scores
that it will not keep, and takes a NaN for the edge of the loss's domain.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxboost.compiler.jaxprs import ALL_CALLS, bind, interpret, replaced

_CHECK = "branched_error_if_impl"  # the jitted function that raises


def _is_check(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == _CHECK


def _quietly(equation: JaxprEqn, *inputs: Any) -> list[Any]:
    if equation.primitive.name == "unvmap_any":  # which would make one row's failure that of all
        return [jnp.any(inputs[0])]
    if equation.primitive.name != "cond":
        return bind(equation, *inputs)
    failed, *operands = inputs
    passed = _evaluated(equation.params["branches"][0], *operands)
    return [jnp.where(failed, jnp.nan, each) if jnp.issubdtype(each.dtype, jnp.inexact) else each for each in passed]


def _evaluated(closed: ClosedJaxpr, *inputs: Any) -> list[Any]:
    return interpret(closed, inputs, _quietly, jnp.asarray, ALL_CALLS)


def _giving_nan(check: JaxprEqn) -> JaxprEqn:
    raising = check.params["jaxpr"]
    quiet = jax.make_jaxpr(lambda *inputs: _evaluated(raising, *inputs))(*raising.in_avals)
    return check.replace(params=check.params | {"jaxpr": quiet})


def _is_linear_solve(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "linear_solve"


def _unguarded(equation: JaxprEqn, *inputs: Any) -> list[Any]:
    """Lineax marks the inside of its solve as not to be batched, to catch a solver that closes over an array."""
    return list(inputs) if equation.primitive.name == "nontraceable" else bind(equation, *inputs)


def _spelled_out(solve: JaxprEqn) -> JaxprEqn:
    """Lineax's solve is one operation, with its check hidden inside. This is a call of what it does."""
    shapes = [atom.aval for atom in solve.invars]
    inside = jax.make_jaxpr(lambda *inputs: solve.primitive.impl(*inputs, **solve.params))(*shapes)
    call = jax.jit(lambda *inputs: interpret(inside, inputs, _unguarded, jnp.asarray, inlined=()))
    [equation] = jax.make_jaxpr(call)(*shapes).eqns
    return equation.replace(invars=solve.invars, outvars=solve.outvars)


def without_raising(jaxpr: Jaxpr) -> Jaxpr:
    """The same trace, in which a failed check gives NaN."""
    return replaced(replaced(jaxpr, _is_linear_solve, _spelled_out), _is_check, _giving_nan)
