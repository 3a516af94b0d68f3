"""Differentiating code that may have only one mode."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

T = TypeVar("T")


def value_and_gradient(function: Callable[[T], Array], point: T) -> tuple[Array, T]:
    """By reverse mode, or by forward mode for code that has only that, as a `while_loop` does."""
    try:
        return jax.value_and_grad(function)(point)
    except (ValueError, NotImplementedError) as in_reverse:
        try:
            gradient, value = jax.jacfwd(lambda point: (function(point),) * 2, has_aux=True)(point)
        except Exception:
            raise in_reverse from None
    return value, gradient
