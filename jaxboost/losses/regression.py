"""Losses on a residual."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.objective.loss import Loss


class Squared(Loss):
    """Half the squared error. Predicts the mean."""

    def __call__(self, raw: Array, y: Array) -> Array:
        return jnp.sum((raw - y) ** 2) / 2


class Absolute(Loss):
    """The absolute error. Predicts the median."""

    def __call__(self, raw: Array, y: Array) -> Array:
        return jnp.sum(jnp.abs(raw - y))


class Huber(Loss):
    """Friedman's M-regression: squared within `delta`, which each round resets to a quantile of the residuals."""

    quantile: float = 0.9
    delta: float = 1.0

    def __call__(self, raw: Array, y: Array) -> Array:
        size = jnp.abs(raw - y)
        return jnp.sum(jnp.where(size <= self.delta, size**2 / 2, self.delta * (size - self.delta / 2)))

    def adapt(self, raw: Array, y: Array, weight: Array) -> Self:
        return self.replace(delta=weighted_quantile(jnp.abs(raw - y), weight, self.quantile))


def weighted_quantile(sizes: Array, weight: Array, level: float) -> Array:
    """The least positive size that has a share `level` of the weight at or below it, by bisection on its bits."""
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(sizes).astype(jnp.float32), jnp.int32)
    wanted = level * weight.sum()

    def narrow(i: Array, found: Array) -> Array:
        trial = found | (1 << (30 - i)).astype(jnp.int32)
        return jnp.where(jnp.where(bits < trial, weight, 0).sum() < wanted, trial, found)

    return jax.lax.bitcast_convert_type(jax.lax.fori_loop(0, 31, narrow, jnp.int32(0)), jnp.float32).astype(sizes.dtype)
