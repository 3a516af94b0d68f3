"""Losses on counts and amounts. The score is the log of the mean, so an exposure goes in as `offset=log(exposure)`."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betaln

from jaxboost.loss import Loss, learned
from jaxboost.losses.domain import require_field, require_targets, target_array
from jaxboost.losses.statistics import weighted_mean

_LEAST_DISPERSION = 1e-6  # counts that vary no more than Poisson's would send it to zero


class LogLinkLoss(Loss):
    """A loss on targets that are not negative, which predicts their mean."""

    n_outputs = 1

    def predict(self, raw: Array) -> Array:
        return jnp.exp(raw)

    def check(self, y: Any) -> None:
        y = target_array(self, y)
        require_targets(self, y, y >= 0, "targets of at least 0")

    def prepare(self, y: Any) -> Self:
        if not target_array(self, y).any():
            raise ValueError(f"{type(self).__name__} needs a positive target, but y is 0 in every training row.")
        return self


class Deviance(LogLinkLoss):
    """A `LogLinkLoss` whose best constant is the log of the mean."""

    def start(self, y: Array, weight: Array) -> Array:
        return _log_or_zero(weighted_mean(y, weight))


def _log_or_zero(y: Array) -> Array:
    return jnp.log(jnp.where(y > 0, y, 1.0))


class Poisson(Deviance):
    """Half the Poisson deviance, for counts or rates. Predicts the mean."""

    def __call__(self, raw: Array, y: Array) -> Array:
        return jnp.exp(raw) - y - y * (raw - _log_or_zero(y))


class Gamma(Deviance):
    """Half the gamma deviance, for positive amounts whose noise grows with their size. Predicts the mean."""

    def __call__(self, raw: Array, y: Array) -> Array:
        log_ratio = _log_or_zero(y) - raw
        return jnp.exp(log_ratio) - 1 - log_ratio

    def check(self, y: Any) -> None:
        y = target_array(self, y)
        require_targets(self, y, y > 0, "positive targets", "For amounts that can be 0, use Tweedie.")


class Tweedie(Deviance):
    """Half the Tweedie deviance, for amounts that are often exactly 0. Predicts the mean.

    Attributes:
        power: The variance grows as the mean to this power. It lies between 1 (`Poisson`) and 2 (`Gamma`).
    """

    power: float = 1.5

    def __post_init__(self) -> None:
        require_field(self, "power", lambda p: (p > 1) & (p < 2), "between 1 (use Poisson) and 2 (use Gamma)")

    def __call__(self, raw: Array, y: Array) -> Array:
        a, b, log_y = 1 - self.power, 2 - self.power, _log_or_zero(y)
        log_ratio = jnp.where(y > 0, raw - log_y, 0)
        positive = jnp.exp(b * log_y) * (jnp.expm1(b * log_ratio) / b - jnp.expm1(a * log_ratio) / a)
        return jnp.where(y > 0, positive, jnp.exp(b * raw) / b)


class NegativeBinomial(LogLinkLoss):
    """The negative log-likelihood of counts whose variance is `mean + dispersion * mean**2`. Predicts the mean.

    Attributes:
        log_dispersion: Learned along with the trees.
    """

    log_dispersion: float = learned(default=0.0)

    def __post_init__(self) -> None:
        require_field(self, "log_dispersion", lambda value: value.ndim == 0, "a number")

    @property
    def dispersion(self) -> Array:
        return jnp.exp(self.log_dispersion) + _LEAST_DISPERSION

    def __call__(self, raw: Array, y: Array) -> Array:
        size, log_odds = 1 / self.dispersion, raw + jnp.log(self.dispersion)
        log_ways = jnp.where(y > 0, -betaln(jnp.where(y > 0, y, 1.0), size) - _log_or_zero(y), 0)
        return size * jax.nn.softplus(log_odds) + y * jax.nn.softplus(-log_odds) - log_ways

    def check(self, y: Any) -> None:
        y = target_array(self, y)
        require_targets(self, y, (y >= 0) & (y % 1 == 0), "whole counts of at least 0", "For amounts, use Tweedie.")
