"""Gradients in fixed point, whose sums are exact in any order: threads, devices and repeated fits all agree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.kernels import Kernels
from jaxboost.kernels.hashing import hash_bits

CURVATURE, COUNT = -2, -1  # the planes that follow the gradients


class Statistics(NamedTuple):
    rows: Array  # (S + 2, rows) int32
    total: Array  # (S + 2,)
    noise: Array  # the gain of a split on noise, for each degree of freedom
    gain_unit: Array  # converts a gain back to the gradients' units


def _bits(value: Array) -> Array:
    """The least exponent for which 2^exponent is above `value`."""
    return jnp.frexp(value)[1]


def _scale(size: Array, largest: Array, n_rows: Array) -> Array:
    """A power of two that gives the mean row about 9 bits, or more in small data.

    No sum of rows then passes 2^30, and no single row 2^22, so that thousands add up in a field of a packed integer.
    """
    total_bits = jnp.clip(_bits(n_rows.astype(jnp.float32)) + 9, 25, 30)
    exponent = jnp.minimum(total_bits - _bits(size), 22 - _bits(largest))
    biased = jnp.clip(exponent, -126, 126) + 127
    return jax.lax.bitcast_convert_type(biased << 23, jnp.float32)  # exact, which `exp2` need not be


def quantize(kernels: Kernels, gradient: Array, curvature: Array, active: Array, seed: Array) -> Statistics:
    """Round each value up with the probability of its fraction, which keeps sums unbiased."""
    bits, n_rows = hash_bits(seed, jnp.arange(len(active))), active.sum(dtype=jnp.int32)
    gradient_size, curvature_size = kernels.row_sums(jnp.abs(gradient)).max(), kernels.row_sums(curvature)
    gradient_scale = _scale(gradient_size, jnp.abs(gradient).max(), n_rows)
    curvature_scale = _scale(curvature_size, curvature.max(), n_rows)

    def fixed(scaled: Array, random16: Array) -> Array:
        rounded = jnp.floor(scaled + random16.astype(jnp.float32) / 65536)
        return jnp.where(jnp.isfinite(gradient_size + curvature_size), rounded, 0).astype(jnp.int32)

    scaled = gradient * gradient_scale
    gradient_planes = fixed(scaled, bits[None] & 65535)
    curvature_plane = fixed(curvature * curvature_scale, bits >> 16)
    rows = jnp.concatenate([gradient_planes, curvature_plane[None], active[None].astype(jnp.int32)])
    total = rows.sum(1, dtype=jnp.int32)
    noise = kernels.row_sums(scaled**2).sum() / total[CURVATURE].astype(jnp.float32)
    return Statistics(rows, total, noise, curvature_scale / gradient_scale / gradient_scale)
