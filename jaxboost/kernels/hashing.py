"""Random bits by counter: the same for a row however the rows are padded, sharded or threaded."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


def hash_bits(seed: ArrayLike, index: ArrayLike) -> Array:
    """32 well-mixed bits for each index, equal to `Hash` in csrc/hash.h."""
    x = jnp.asarray(seed).astype(jnp.uint32) + jnp.asarray(index).astype(jnp.uint32) * np.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def hash_uniform(seed: ArrayLike, index: ArrayLike) -> Array:
    """A float32 in [0, 1) for each index."""
    return (hash_bits(seed, index) >> 8).astype(jnp.int32).astype(jnp.float32) * np.float32(2**-24)
