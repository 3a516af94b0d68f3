"""What trees are fitted to: each output's own gradient, or for a shared tree, a few mixtures of all of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.kernels import Kernels
from jaxboost.kernels.hashing import hash_uniform

SKETCH_SIZE = 6  # with the curvature and the count, one 256-bit vector


class Targets(NamedTuple):
    gradient: Array  # (T, S, rows) float32
    curvature: Array  # (T, rows) float32
    gain_unit: Array  # (T,) converts gains on these back to the loss's units


def split_targets(kernels: Kernels, gradient: Array, curvature: Array, n_trees: int, seed: Array) -> Targets:
    """What `n_trees` trees should fit, from gradients and curvatures (K, rows)."""
    gradient, curvature = jax.lax.stop_gradient((gradient, curvature))
    if n_trees == len(gradient) and gradient.dtype == jnp.float32:
        return Targets(gradient[:, None], curvature, jnp.ones(n_trees, jnp.float32))

    # Float64 values may be out of float32's range. And in a shared tree, no output's units may drown the others.
    slope, bend = _nonzero(kernels.row_sums(jnp.abs(gradient))), _nonzero(kernels.row_sums(curvature))
    gradient, curvature = (gradient / slope).astype(jnp.float32), (curvature / bend).astype(jnp.float32)
    gain_unit = (slope / bend * slope)[:, 0]
    if n_trees == len(gradient):
        return Targets(gradient[:, None], curvature, gain_unit)

    # Orthonormal mixtures keep the total gain: exactly for up to SKETCH_SIZE outputs, and on average for more.
    size = min(len(gradient), SKETCH_SIZE)
    noise = hash_uniform(seed, jnp.arange(len(gradient) * size)).reshape(-1, size) - 0.5
    mixtures = jnp.matmul(jnp.linalg.qr(noise)[0].T, gradient, precision="highest")
    shared = jnp.matmul(jnp.full((1, len(gradient)), 1 / len(gradient), jnp.float32), curvature, precision="highest")
    return Targets(mixtures[None], shared, gain_unit.mean(keepdims=True))


def _nonzero(sizes: Array) -> Array:
    return jnp.where(sizes > 0, sizes, 1)[:, None]
