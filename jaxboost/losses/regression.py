"""Losses on a residual that have no scale of their own."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.loss import Loss, static
from jaxboost.losses.domain import require_columns, require_count, require_field, require_share, target_array
from jaxboost.losses.statistics import weighted_mean


class ResidualLoss(Loss):
    """A sum over the columns of `y`, with one output for each."""

    n_outputs: int | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        require_count(self, "n_outputs", 1, optional=True)

    def _residual(self, raw: Array, y: Array) -> Array:
        require_columns(self, raw, y)
        return raw - y

    def check(self, y: Any) -> None:
        target_array(self, y, columns=True)

    def prepare(self, y: Any) -> Self:
        return self.replace(n_outputs=target_array(self, y, columns=True)[0].size)


class Squared(ResidualLoss):
    """Half the squared error. Predicts the mean."""

    def __call__(self, raw: Array, y: Array) -> Array:
        return jnp.sum(self._residual(raw, y) ** 2) / 2

    def start(self, y: Array, weight: Array) -> Array:
        return weighted_mean(y, weight)

    def curvature(self, raw: Array, y: Array) -> Array:
        return jnp.ones_like(raw)


class Absolute(ResidualLoss):
    """The absolute error. Predicts the median."""

    def __call__(self, raw: Array, y: Array) -> Array:
        return jnp.sum(jnp.abs(self._residual(raw, y)))


class Quantile(ResidualLoss):
    """The pinball loss. Predicts a quantile.

    Attributes:
        level: The share of targets that should fall below the prediction.
    """

    level: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share(self, "level")

    def __call__(self, raw: Array, y: Array) -> Array:
        return _pinball(-self._residual(raw, y), self.level)


class Expectile(ResidualLoss):
    """Asymmetric squared error (Newey and Powell, 1987). Predicts an expectile, which at level 0.5 is the mean.

    Attributes:
        level: The weight of targets above the prediction. Those below have `1 - level`.
    """

    level: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share(self, "level")

    def __call__(self, raw: Array, y: Array) -> Array:
        return jnp.sum(jnp.where(y > raw, self.level, 1 - self.level) * self._residual(raw, y) ** 2)


class Quantiles(Loss):
    """Several quantiles at once, one output each. Predictions never cross.

    `predict` sorts each row's scores, which cannot raise its pinball loss. `predict_raw` leaves them as they are.

    Attributes:
        levels: Two or more levels, in increasing order.
    """

    levels: tuple[float, ...] = static(default=(0.1, 0.5, 0.9))

    def __post_init__(self) -> None:
        def increasing(levels: np.ndarray) -> bool:
            return levels.ndim == 1 and len(levels) > 1 and bool((np.diff([0, *levels, 1]) > 0).all())

        require_field(self, "levels", increasing, "two or more increasing numbers between 0 and 1")
        object.__setattr__(self, "levels", tuple(map(float, self.levels)))

    @property
    def n_outputs(self) -> int:
        return len(self.levels)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(map(str, self.levels))

    def __call__(self, raw: Array, y: Array) -> Array:
        return _pinball(y - raw, jnp.array(self.levels, raw.dtype))

    def predict(self, raw: Array) -> Array:
        return jnp.sort(raw)

    def check(self, y: Any) -> None:
        target_array(self, y)


def _pinball(excess: Array, level: Any) -> Array:
    return jnp.sum(jnp.maximum(level * excess, (level - 1) * excess))
