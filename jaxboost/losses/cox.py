"""Cox's proportional hazards."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.loss import BatchLoss
from jaxboost.losses.events import checked_events, pair

_LOG_ZERO = -1e30  # finite, so that no gradient is NaN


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
        checked_events(self, y)

    def prepare(self, y: Any) -> Self:
        time, event = checked_events(self, y)
        if not event.any():
            raise ValueError("Cox needs an event, but every training row is censored.")
        times = np.unique(time[event > 0])
        padding = (1 << len(times).bit_length()) - 1 - len(times)  # so that similar data shares compiled code
        return self.replace(event_times=np.pad(times, (0, padding), constant_values=np.inf))

    def _risk_sets(self, raw: Array, y: Any, weight: Array) -> tuple[Array, Array, Array, Array]:
        """Each row's score, weighted event and period, and each period's log of the total hazard at risk."""
        time, event = pair(y, ("time", "event"))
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
