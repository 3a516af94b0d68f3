"""Summaries of targets and residuals, which put a loss in the data's units."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

NEGLIGIBLE = 1e-4  # of the targets' spread: the least that a fitted scale may be


def weighted_mean(values: Array, weight: Array) -> Array:
    """The mean over rows. Rows of weight zero may hold anything."""
    weight = weight.reshape(-1, *[1] * (values.ndim - 1))
    values = jnp.where(weight > 0, values, 0).astype(weight.dtype)
    rough = (weight * values).sum(0, keepdims=True) / weight.sum()
    return rough[0] + (weight * (values - rough)).sum(0) / weight.sum()  # the second pass recovers rounding


def weighted_quantile(values: Array, weight: Array, level: ArrayLike) -> Array:
    """For each column, the least value that has a share `level` of the weight at or below it.

    It bisects on the values' leading bits, since XLA sorts slowly on a CPU. That is exact in float32, and as
    close in float64.
    """
    if values.ndim > 1:
        return jax.vmap(weighted_quantile, (1, None, None))(values, weight, level)
    values = values.astype(weight.dtype)
    width = 8 * values.dtype.itemsize
    n_passes, unsigned = 32 if width == 32 else 44, np.dtype(f"uint{width}").type
    bits, sign = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(values), unsigned), unsigned(1 << (width - 1))
    keys = jnp.where(bits >= sign, ~bits, bits | sign) >> unsigned(width - n_passes)  # in the values' order
    wanted = level * weight.sum()

    def narrow(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, bit = state
        return jnp.where(jnp.where(keys < found + bit, weight, 0).sum() < wanted, found + bit, found), bit // 2

    found, _ = jax.lax.fori_loop(0, n_passes, narrow, (unsigned(0), unsigned(1 << (n_passes - 1))))
    return jnp.where((keys <= found) & (weight > 0), values, -jnp.inf).max()


def spread(y: np.ndarray) -> Any:
    """For each column, the median distance from the median, among values that differ from it. Never zero."""
    if y.ndim > 1:
        return np.array([spread(column) for column in y.T])
    y = y.astype(np.float64)
    distances = np.abs(y - np.median(y))
    return np.median(distances[distances > 0]) if distances.any() else np.abs(y[0]) or np.float64(1)
