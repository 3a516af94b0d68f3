"""Losses on class labels."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.objective.loss import Loss


class Logistic(Loss):
    """The two-class log loss, for labels 0 and 1 or probabilities. Predicts the probability of 1."""

    def __call__(self, raw: Array, y: Array) -> Array:
        return jax.nn.softplus(raw) - y * raw

    def predict(self, raw: Array) -> Array:
        return jax.nn.sigmoid(raw)


class Softmax(Loss):
    """The K-class log loss, for labels 0 to K - 1. Predicts each class's probability."""

    n_outputs: int | None = None

    def __call__(self, raw: Array, y: Array) -> Array:
        return jax.nn.logsumexp(raw) - jnp.where(jnp.arange(len(raw)) == y, raw, 0).sum()

    def predict(self, raw: Array) -> Array:
        return jax.nn.softmax(raw)

    def curvature(self, raw: Array, y: Array) -> Array:
        p = jax.nn.softmax(raw)
        return p * (1 - p)

    def prepare(self, y: np.ndarray) -> Self:
        return self.replace(n_outputs=self.n_outputs or max(int(y.max()) + 1, 2))
