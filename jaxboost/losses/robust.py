"""Losses that are half the squared error near zero and grow more slowly past a scale, which follows the residuals."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.losses.domain import require_field, require_positive
from jaxboost.losses.regression import ResidualLoss
from jaxboost.losses.statistics import NEGLIGIBLE, spread, weighted_quantile

_DEVIATIONS_PER_MEDIAN = 1.4826  # for Normal noise, the standard deviation over the median absolute residual
_DECAY = 0.99  # in a round, at the fastest


class RobustLoss(ResidualLoss):
    """A loss with a scale for each column, which adapts unless it is given.

    Attributes:
        adaptive: Whether each round resets the scale. By default it does if no scale was given.
        min_scale: The least that it is reset to, so that ties and exact fits cannot make it zero. By default, a
            ten-thousandth of the targets' spread.
    """

    adaptive: bool | None = dataclasses.field(default=None, kw_only=True)
    min_scale: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    _scale_field = "scale"
    _deviations = 1.0  # the scale, in standard deviations of Normal noise

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, self._scale_field)
        require_positive(self, "min_scale")
        given = getattr(self, self._scale_field)
        vars(self)["adaptive"] = given is None if self.adaptive is None else bool(self.adaptive)
        vars(self)[self._scale_field] = 1.0 if given is None else given

    def _implied_by(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {"adaptive": changes[self._scale_field] is None} if self._scale_field in changes else {}

    def prepare(self, y: Any) -> Self:
        prepared = super().prepare(y)
        if not self.adaptive:
            return prepared
        typical = spread(np.asarray(y)).squeeze()
        least = NEGLIGIBLE * typical if self.min_scale is None else self.min_scale
        first = self._deviations * _DEVIATIONS_PER_MEDIAN * typical
        return prepared.replace(adaptive=True, min_scale=least, **{self._scale_field: first})

    def adapt(self, raw: Array, y: Array, weight: Array) -> Self:
        if not self.adaptive:
            return self
        old, sizes = getattr(self, self._scale_field), jnp.abs(raw - y.reshape(raw.shape))
        new = self._next_scale(sizes, weight)
        new = new if jnp.shape(new) == jnp.shape(old) else new.mean()  # traced targets get no `prepare`
        new = jnp.maximum(new, NEGLIGIBLE * old if self.min_scale is None else self.min_scale)
        return self.replace(adaptive=True, **{self._scale_field: jnp.maximum(new, jnp.finfo(new.dtype).tiny ** 0.4)})

    def _next_scale(self, sizes: Array, weight: Array) -> Array:
        """The scale falls gradually. Otherwise rows that are fitted early, as ties are, make outliers of the rest."""
        wanted = self._deviations * _DEVIATIONS_PER_MEDIAN * weighted_quantile(sizes, weight, 0.5)
        return jnp.maximum(wanted, _DECAY * getattr(self, self._scale_field))


class Huber(RobustLoss):
    """Friedman's M-regression: squared within `delta` and linear beyond.

    Attributes:
        quantile: Each round resets `delta` to this quantile of the absolute residuals.
        delta: Give it to fix it, in the target's units.
    """

    quantile: float = 0.9
    delta: Any = None

    _scale_field = "delta"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_field(self, "quantile", lambda level: (level > 0) & (level <= 1), "above 0 and at most 1")

    def __call__(self, raw: Array, y: Array) -> Array:
        size = jnp.abs(self._residual(raw, y))
        within = jnp.where(size <= self.delta, size, self.delta)
        return jnp.sum(within * (size - within / 2))

    def _next_scale(self, sizes: Array, weight: Array) -> Array:
        return weighted_quantile(sizes, weight, self.quantile)


class LogCosh(RobustLoss):
    """A smooth Huber loss: `scale**2 * log(cosh(residual / scale))`.

    Attributes:
        scale: Give it to fix it, in the target's units. By default, 1.205 robust standard deviations of the residuals.
    """

    scale: Any = None

    _deviations = 1.205  # this and the constants below keep 95% of least squares' efficiency under Normal noise

    def __call__(self, raw: Array, y: Array) -> Array:
        z = self._residual(raw, y) / self.scale
        near = jnp.abs(z) < 1
        small = jnp.log1p(2 * jnp.sinh(jnp.where(near, z, 0) / 2) ** 2)
        large = jnp.abs(z) + jnp.log1p(jnp.exp(-2 * jnp.abs(z))) - math.log(2)
        return jnp.sum(self.scale**2 * jnp.where(near, small, large))

    def curvature(self, raw: Array, y: Array) -> Array:
        """The weight of iteratively reweighted least squares, whose parabola lies above the loss."""
        size = jnp.maximum(jnp.abs(self._residual(raw, y)) / self.scale, 1e-4)
        return jnp.tanh(size) / size


class Cauchy(RobustLoss):
    """The Lorentzian loss, `scale**2 / 2 * log(1 + (residual / scale)**2)`. A row's pull fades with its distance.

    Attributes:
        scale: Give it to fix it, in the target's units. By default, 2.385 robust standard deviations of the residuals.
    """

    scale: Any = None

    _deviations = 2.385

    def __call__(self, raw: Array, y: Array) -> Array:
        return jnp.sum(self.scale**2 / 2 * jnp.log1p((self._residual(raw, y) / self.scale) ** 2))

    def curvature(self, raw: Array, y: Array) -> Array:
        """The weight of iteratively reweighted least squares, whose parabola lies above the loss."""
        return 1 / (1 + (self._residual(raw, y) / self.scale) ** 2)


class Tukey(RobustLoss):
    """Tukey's biweight, which ignores rows that are further off than `scale`.

    Attributes:
        scale: Give it to fix it, in the target's units. By default, 4.685 robust standard deviations of the residuals.
    """

    scale: Any = None

    _deviations = 4.685

    def __call__(self, raw: Array, y: Array) -> Array:
        square = self._square(raw, y)
        return jnp.sum(self.scale**2 / 6 * square * (3 + square * (square - 3)))  # 1 - (1 - square)**3, exact near 0

    def curvature(self, raw: Array, y: Array) -> Array:
        """The weight of iteratively reweighted least squares, whose parabola lies above the loss."""
        return (1 - self._square(raw, y)) ** 2

    def _square(self, raw: Array, y: Array) -> Array:
        return jnp.clip(self._residual(raw, y) / self.scale, -1, 1) ** 2
