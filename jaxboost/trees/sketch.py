"""What trees are fitted to: each output's own gradient, or for a shared tree, a few mixtures of all of them."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.kernels import Kernels
from jaxboost.kernels.hashing import hash_uniform

SKETCH_SIZE = 6  # with the curvature and the count, one 256-bit vector


def split_targets(
    kernels: Kernels, gradient: Array, curvature: Array, n_trees: int, seed: Array
) -> tuple[Array, Array]:
    """Gradients (T, S, rows) and curvatures (T, rows) in float32, from both as (K, rows)."""
    gradient, curvature = jax.lax.stop_gradient((gradient, curvature))
    if n_trees == len(gradient):
        if gradient.dtype != jnp.float32:  # which may be too narrow for them as they are
            gradient, curvature = (each / _nonzero(jnp.abs(each).max(1)) for each in (gradient, curvature))
        return gradient[:, None].astype(jnp.float32), curvature.astype(jnp.float32)

    # Each output is scaled to unit spread, so that none drowns the others because of its units.
    gradient /= _nonzero(jnp.abs(gradient).max(1))
    gradient *= jax.lax.rsqrt(_nonzero(kernels.row_sums(gradient**2)))
    shared = (curvature / _nonzero(kernels.row_sums(curvature))).sum(0)
    # Orthonormal mixtures keep the total gain: exactly for up to SKETCH_SIZE outputs, and on average for more.
    size = min(len(gradient), SKETCH_SIZE)
    noise = hash_uniform(seed, jnp.arange(len(gradient) * size)).reshape(-1, size) - 0.5
    mixtures = jnp.matmul(jnp.linalg.qr(noise)[0].T, gradient.astype(jnp.float32), precision="highest")
    return mixtures[None], shared[None].astype(jnp.float32)


def _nonzero(sizes: Array) -> Array:
    return jnp.where(sizes > 0, sizes, 1)[:, None]
