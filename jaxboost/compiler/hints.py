"""Telling XLA what to store and what to compute again. Neither function changes a value."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")


def computed_once(values: Array) -> Array:
    """`values`, which XLA will store rather than recompute for each use.

    Its CPU compiler (0.10 to 0.12) fuses through `optimization_barrier`, but never repeats a division, and cannot
    see that this one is by 1.
    """
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    return values / jnp.where(values == values, 1, 2).astype(values.dtype)


def varying_with(changing: Array, fixed: T) -> T:
    """`fixed`, made to look as if it changed in each turn of a loop.

    Else XLA keeps arrays such as `1 - y` for the whole loop, which takes a third of a large fit's memory and is no
    faster than computing them again.
    """
    return jax.lax.optimization_barrier((fixed, changing))[0]
