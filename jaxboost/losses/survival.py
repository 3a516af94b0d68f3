"""Losses on times to an event, some of which are censored."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from jaxboost.loss import BatchLoss, Loss, learned
from jaxboost.losses.domain import require_field, require_targets

_LOG_ZERO = -1e30  # finite, so that no gradient is NaN
_NARROW = 0.01  # in scales; float32 cannot subtract the probabilities at the ends of a narrower interval
_LEAST_SCALE = 1e-3


def _pair(y: Any, names: tuple[str, str]) -> tuple[Array, Array]:
    """The two parts of a dict, a tuple or an array's last axis."""
    if isinstance(y, dict):
        return y[names[0]], y[names[1]]
    return (y[0], y[1]) if isinstance(y, tuple) else (y[..., 0], y[..., 1])


def _checked_pair(loss: Loss, y: Any, names: tuple[str, str], other_forms: str = "") -> tuple[np.ndarray, np.ndarray]:
    if isinstance(y, dict | tuple):
        fits = (set(names) <= y.keys() if isinstance(y, dict) else len(y) == 2) and all(
            np.ndim(part) == 1 for part in _pair(y, names)
        )
    else:
        fits = np.shape(y)[1:] == (2,)
    if not fits:
        raise ValueError(
            f"{type(loss).__name__} needs y to be ({names[0]}, {names[1]}): a tuple of two arrays, a dict with those "
            f"keys, or an array of two columns. {other_forms}".strip()
        )
    first, second = _pair(y, names)
    return np.asarray(first, float), np.asarray(second, float)


def _checked_events(loss: Loss, y: Any) -> tuple[np.ndarray, np.ndarray]:
    time, event = _checked_pair(loss, y, ("time", "event"))
    require_targets(loss, event, (event == 0) | (event == 1), "events that are 1 (seen) or 0 (censored)")
    allowed = (time >= 0) & (time < np.inf)
    require_targets(loss, time, allowed, "finite times of at least 0", "Mark a censored row with an event of 0.")
    return time, event


class Cox(BatchLoss):
    """Cox's negative log partial likelihood for `y = (time, event)`, with Breslow's handling of ties.

    Weights count as repeated rows. The score is a log hazard ratio, and `predict` is the ratio: higher means sooner.

    Attributes:
        event_times: The training events' times, set by `fit` so that no round has to sort. Rows of other data whose
            times lie between the same two of them count as tied.
    """

    event_times: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    n_outputs = 1

    def __call__(self, raw: Array, y: Any, weight: Array) -> Array:  # type: ignore[override]
        raw, events, period, log_risk = self._risk_sets(raw, y, weight)
        return jnp.sum(events * jnp.where(weight > 0, log_risk[period] - raw, 0))

    def predict(self, raw: Array) -> Array:
        return jnp.exp(raw)

    def start(self, y: Any, weight: Array) -> float:
        return 0.0

    def curvature(self, raw: Array, y: Any, weight: Array) -> Array:  # type: ignore[override]
        """Each row's expected number of events, which bounds the Hessian from above."""
        raw, events, period, log_risk = self._risk_sets(raw, y, weight)
        seen = jax.ops.segment_sum(events, period, len(log_risk))
        log_hazard = jax.lax.cumlogsumexp(jnp.where(seen > 0, _log(seen) - log_risk, _LOG_ZERO))
        return weight / weight.sum() * jnp.exp(jnp.where(weight > 0, raw + log_hazard[period], 0))

    def check(self, y: Any) -> None:
        _checked_events(self, y)

    def prepare(self, y: Any) -> Self:
        time, event = _checked_events(self, y)
        if not event.any():
            raise ValueError("Cox needs an event, but every training row is censored.")
        times = np.unique(time[event > 0])
        padding = (1 << len(times).bit_length()) - 1 - len(times)  # so that similar data shares compiled code
        return self.replace(event_times=np.pad(times, (0, padding), constant_values=np.inf))

    def _risk_sets(self, raw: Array, y: Any, weight: Array) -> tuple[Array, Array, Array, Array]:
        """Each row's score, weighted event and period, and each period's log of the total hazard at risk."""
        time, event = _pair(y, ("time", "event"))
        counted, share = weight > 0, weight / weight.sum()
        grid = jnp.sort(time) if self.event_times is None else self.event_times
        period = jnp.searchsorted(grid, time, side="right")
        raw = jnp.where(counted, raw, _LOG_ZERO)
        # Each period has its own shift: on separable data, the scores span more than exp can.
        top = jnp.maximum(jax.ops.segment_max(jax.lax.stop_gradient(raw), period, len(grid) + 1), _LOG_ZERO)
        sums = jax.ops.segment_sum(share * jnp.exp(raw - top[period]), period, len(top))
        log_risk = jax.lax.cumlogsumexp(top + _log(sums), reverse=True)
        return raw, share * jnp.where(counted, event, 0), period, log_risk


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
            time, event = _checked_events(self, y)
            return require_targets(self, time, (time > 0) | (event == 0), "events at positive times")
        events = 'For times and events, pass {"time": ..., "event": ...}.'
        lower, upper = _checked_pair(self, y, ("lower", "upper"), events)
        allowed = (lower >= 0) & (lower <= upper) & (lower < np.inf) & (upper > 0)
        wanted = "0 <= lower <= upper, with lower finite and upper positive"
        require_targets(self, np.stack([lower, upper], 1), allowed, wanted, events)


def _has_events(y: Any) -> bool:
    return isinstance(y, dict) and "event" in y


def _bounds(y: Any) -> tuple[Array, Array]:
    if _has_events(y):
        return y["time"], jnp.where(y["event"] > 0, y["time"], jnp.inf)
    return _pair(y, ("lower", "upper"))
