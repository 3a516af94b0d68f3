"""Differentiating a minimiser by the condition that it meets, rather than through the search that found it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicit(correction: Callable[[Array, Any], Array], solution: Array, problem: Any) -> Array:
    """`solution`, with the derivative that `correction(solution, problem)` has by `problem`.

    The correction is the Newton step that would restore the solution if the problem changed, with its curvature held
    fixed. It is evaluated only under differentiation, and must close over no arrays.
    """
    return solution


@implicit.defjvp
def _implicit_jvp(correction: Callable[[Array, Any], Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    solution, problem = primals
    return solution, jax.jvp(functools.partial(correction, solution), (problem,), (tangents[1],))[1]


def narrowest_window(dtype: Any) -> float:
    """The least share of a value over which differences of the loss still resolve its slope."""
    return 2e-3 if dtype == jax.numpy.float32 else 1e-7
