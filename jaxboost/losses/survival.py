"""A parametric model of times to an event, some of which are censored."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from jaxboost.loss import Loss, learned
from jaxboost.losses.domain import require_field, require_targets
from jaxboost.losses.events import checked_events, checked_pair, pair

_NARROW = 0.01  # in scales; float32 cannot subtract the probabilities at the ends of a narrower interval
_LEAST_SCALE = 1e-3


def _log(values: Array) -> Array:
    return jnp.log(jnp.where(values > 0, values, 1))


class _Noise(NamedTuple):
    log_density: Callable[[Array], Array]
    log_below: Callable[[Array], Array]
    log_above: Callable[[Array], Array]
    median: float


def _capped_exp(z: Array) -> Array:
    """exp, continued as a straight line where it would soon overflow."""
    return jnp.exp(jnp.minimum(z, 30)) * (1 + jnp.maximum(z - 30, 0))


def _extreme_log_below(z: Array) -> Array:
    return jnp.where(z < -15, z, jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(z, -16, 5)))))


_NOISES = {
    "normal": _Noise(lambda z: -(z**2 + math.log(2 * math.pi)) / 2, log_ndtr, lambda z: log_ndtr(-z), 0.0),
    "logistic": _Noise(lambda z: z - 2 * jax.nn.softplus(z), jax.nn.log_sigmoid, lambda z: -jax.nn.softplus(z), 0.0),
    "extreme": _Noise(
        lambda z: z - _capped_exp(z), _extreme_log_below, lambda z: -_capped_exp(z), math.log(math.log(2))
    ),
}


class AFT(Loss):
    """The accelerated failure time model, `log(time) = raw + scale * noise`. Predicts the median time.

    `y = (lower, upper)` brackets each time: equal ends if it was seen, an upper end of infinity if it is censored on
    the right, and a lower end of 0 if on the left. `y = {"time": ..., "event": ...}` will do for right censoring.

    Attributes:
        distribution: The noise: "normal" (log-normal times), "logistic" (log-logistic) or "extreme" (Weibull).
        log_scale: Learned along with the trees.
    """

    distribution: str = "normal"
    log_scale: float = learned(default=0.0)

    n_outputs = 1

    def __post_init__(self) -> None:
        if self.distribution not in _NOISES:
            raise ValueError(f"AFT's distribution must be one of {tuple(_NOISES)}, not {self.distribution!r}.")
        require_field(self, "log_scale", lambda value: value.ndim == 0, "a number")

    @property
    def scale(self) -> Array:
        return jnp.exp(self.log_scale) + _LEAST_SCALE

    def __call__(self, raw: Array, y: Any) -> Array:
        noise, scale, (lower, upper) = _NOISES[self.distribution], self.scale, _bounds(y)
        has_lower, has_upper = lower > 0, upper < jnp.inf
        both = has_lower & has_upper
        lower, upper = jnp.where(has_lower, lower, 1.0), jnp.where(has_upper, upper, 1.0)
        a = jnp.where(has_lower, jnp.log(lower) - raw, 0) / scale
        b = jnp.where(has_upper, jnp.log(upper) - raw, 0) / scale
        width = jnp.log1p(jnp.where(both, upper - lower, 0) / lower)

        # Subtract in the nearer tail, where probabilities are not rounded to 1.
        from_above = ~has_upper | (has_lower & (a > 0))
        larger = jnp.where(from_above, noise.log_above(a), noise.log_below(b))
        smaller = jnp.where(from_above, noise.log_above(b), noise.log_below(a))
        wide = both & (width > _NARROW * scale)
        ratio = jnp.where(wide, jnp.minimum(smaller - larger, -_NARROW / 100), -1)
        log_mass = larger + jnp.where(wide, jnp.log(-jnp.expm1(ratio)), 0)

        log_span = jnp.where(width > 0, _log(width), -jnp.log(lower))
        log_point = noise.log_density((a + b) / 2) - jnp.log(scale) + log_span
        return -jnp.where(both & ~wide, log_point, jnp.where(has_lower | has_upper, log_mass, 0))

    def predict(self, raw: Array) -> Array:
        return jnp.exp(raw + self.scale * _NOISES[self.distribution].median)

    def survival(self, raw: Any, times: Any) -> np.ndarray:
        """The probability of outlasting each of `times`, (rows, times), from `Model.predict_raw`'s scores."""
        with jax.enable_x64():
            z = (jnp.log(jnp.asarray(times, float)).reshape(1, -1) - jnp.asarray(raw).reshape(-1, 1)) / self.scale
            return np.exp(_NOISES[self.distribution].log_above(z))

    def check(self, y: Any) -> None:
        if _has_events(y):
            time, event = checked_events(self, y)
            return require_targets(self, time, (time > 0) | (event == 0), "events at positive times")
        events = 'For times and events, pass {"time": ..., "event": ...}.'
        lower, upper = checked_pair(self, y, ("lower", "upper"), events)
        allowed = (lower >= 0) & (lower <= upper) & (lower < np.inf) & (upper > 0)
        wanted = "0 <= lower <= upper, with lower finite and upper positive"
        require_targets(self, np.stack([lower, upper], 1), allowed, wanted, events)


def _has_events(y: Any) -> bool:
    return isinstance(y, dict) and "event" in y


def _bounds(y: Any) -> tuple[Array, Array]:
    if _has_events(y):
        return y["time"], jnp.where(y["event"] > 0, y["time"], jnp.inf)
    return pair(y, ("lower", "upper"))
