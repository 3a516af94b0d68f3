"""Giving the result of a loop the derivative of a formula, since a loop of unknown length has none in reverse."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxboost.compiler.programs import on_host

T = TypeVar("T")
SAVED = "saved"  # names what a backward pass keeps rather than recomputes


def saved(tree: T) -> T:
    """Mark small arrays that are dear to find again, for a backward pass to keep."""
    return tree if on_host() else jax.tree.map(lambda array: checkpoint_name(array, SAVED), tree)


def with_derivative_of(formula: Callable[[Any], T], problem: Any, result: T) -> T:
    """`result`, with the derivative that `formula(problem)` has.

    The formula is evaluated only under differentiation, and must close over no arrays.
    """
    return result if on_host() else _attached(formula, problem, result)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attached(formula: Callable[[Any], T], problem: Any, result: T) -> T:
    return result


@_attached.defjvp
def _attached_jvp(formula: Callable[[Any], Any], primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> Any:
    problem, result = primals
    return result, jax.jvp(formula, (problem,), (tangents[0],))[1]
