"""Gradients in fixed point, whose sums are exact in any order: threads, devices and repeated fits all agree."""

from typing import NamedTuple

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


def _scale(total: Array) -> Array:
    """The power of two that brings `total` into [2^29, 2^30), so that no sum of rows overflows an int32."""
    return jnp.ldexp(jnp.float32(1), jnp.clip(30 - jnp.frexp(total)[1], -126, 126))


def quantize(kernels: Kernels, gradient: Array, curvature: Array, active: Array, seed: Array) -> Statistics:
    """Round each value up with the probability of its fraction, which keeps sums unbiased."""
    bits = hash_bits(seed, jnp.arange(len(active)))
    gradient_size, curvature_size = kernels.row_sums(jnp.abs(gradient)).max(), kernels.row_sums(curvature)
    gradient_scale, curvature_scale = _scale(gradient_size), _scale(curvature_size)

    def fixed(scaled: Array, random16: Array) -> Array:
        rounded = jnp.floor(scaled + random16.astype(jnp.float32) / 65536)
        return jnp.where(jnp.isfinite(gradient_size + curvature_size), rounded, 0).astype(jnp.int32)

    scaled = gradient * gradient_scale
    planes = [fixed(scaled, bits[None] & 65535), fixed(curvature * curvature_scale, bits >> 16)[None], active[None]]
    rows = jnp.concatenate(planes, dtype=jnp.int32)
    total = rows.sum(1, dtype=jnp.int32)
    noise = kernels.row_sums(scaled**2).sum() / total[CURVATURE].astype(jnp.float32)
    return Statistics(rows, total, noise, curvature_scale / gradient_scale / gradient_scale)
