"""Keeping the caller's JAX settings, and JAX's memory of them, out of jaxboost's own arithmetic."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

T = TypeVar("T")


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """A scope, or a decorator, in which types and ranks mix as by default, though the caller has made that an error."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def unshared(tree: T) -> T:
    """New views of NumPy arrays. JAX 0.10 to 0.12 keep the precision that an array object was first traced in."""
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)
