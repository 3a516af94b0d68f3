"""Cox's proportional hazards."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.loss import BatchLoss
from jaxboost.losses.events import checked_events, pair
from jaxboost.losses.ordering import LOG_ZERO, among_columns, ascending, in_columns, log_running_totals, tied_spans


class Cox(BatchLoss):
    """Cox's negative log partial likelihood for `y = (time, event)`, with Breslow's handling of ties.

    Weights count as repeated rows. The score is a log hazard ratio, and `predict` is the ratio: higher means sooner.
    """

    n_outputs = 1

    def __call__(self, raw: Array, y: Any, weight: Array) -> Array:  # type: ignore[override]
        return _partial_likelihood(*_arguments(raw, y, weight))

    def predict(self, raw: Array) -> Array:
        return jnp.exp(raw)

    def start(self, y: Any, weight: Array) -> float:
        return 0.0

    def curvature(self, raw: Array, y: Any, weight: Array) -> Array:  # type: ignore[override]
        """Each row's expected number of events, which bounds the Hessian from above."""
        raw, share, event, timeline = _arguments(raw, y, weight)
        return share * _terms(raw, share, event, timeline).expected

    def check(self, y: Any) -> None:
        checked_events(self, y)

    def prepare(self, y: Any) -> Self:
        if not checked_events(self, y)[1].any():
            raise ValueError("Cox needs an event, but every training row is censored.")
        return self


class _Timeline(NamedTuple):
    """The rows in the order of their times, `in_columns`. It depends on `y` alone, so a fit works it out once."""

    row: Array
    is_row: Array  # and not padding
    event: Array
    first_tied: Array  # the place in the flattened columns of the first row with the same time
    first_of_row: Array  # the same for the rows in their own order
    last_of_row: Array


class _Terms(NamedTuple):
    value: Array
    cost: Array  # for each row, of an event of its own
    expected: Array  # for each row, the number of events


@jax.jit
def _arguments(raw: Array, y: Any, weight: Array) -> tuple[Array, Array, Array, _Timeline]:
    time, event = pair(y, ("time", "event"))
    order, keys = ascending(jax.lax.stop_gradient(time))
    row, event = in_columns(order), event.astype(raw.dtype)
    first, end = tied_spans(keys)
    first, last = among_columns(first, row), among_columns(end - 1, row)
    place = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)
    is_row = in_columns(jnp.ones(len(order), bool))
    timeline = _Timeline(row, is_row, _at(event, row), in_columns(first), _at(first, place), _at(last, place))
    return raw, (weight / weight.sum()).astype(raw.dtype), event, timeline


@jax.jit
def _terms(raw: Array, share: Array, event: Array, timeline: _Timeline) -> _Terms:
    """Sums are kept as logarithms, since on separable data the scores span more than exp can."""
    own_raw, own_share = _at(raw, timeline.row), jnp.where(timeline.is_row, _at(share, timeline.row), 0)
    events = jnp.where(own_share > 0, own_share * timeline.event, 0)
    log_hazards = jnp.where(own_share > 0, own_raw + _log(own_share), LOG_ZERO)
    log_still_at_risk = log_running_totals(log_hazards, reverse=True)
    log_at_risk = _at(log_still_at_risk, timeline.first_tied)
    log_baseline = log_running_totals(jnp.where(events > 0, _log(events) - log_at_risk, LOG_ZERO), reverse=False)
    return _Terms(
        value=(events * jnp.where(events > 0, log_at_risk - own_raw, 0)).sum(),
        cost=jnp.where(share > 0, _at(log_still_at_risk, timeline.first_of_row) - raw, 0),
        expected=jnp.exp(jnp.where(share > 0, raw + _at(log_baseline, timeline.last_of_row), LOG_ZERO)),
    )


@jax.custom_jvp
def _partial_likelihood(raw: Array, share: Array, event: Array, timeline: _Timeline) -> Array:
    return _terms(raw, share, event, timeline).value


@_partial_likelihood.defjvp
def _with_derivative(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """Automatic derivatives would scatter sums over tied rows, which a GPU adds in a different order in each run."""
    (_, share, event, _), (value, cost, expected) = primals, _terms(*primals)
    event = jnp.where(share > 0, event, 0)
    slopes = share * (expected - event), event * cost + expected, share * cost
    return value, jnp.sum(sum(slope * tangent for slope, tangent in zip(slopes, tangents[:3], strict=True)))


def _at(values: Array, places: Array) -> Array:
    return values.ravel().at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _log(values: Array) -> Array:
    return jnp.log(jnp.where(values > 0, values, 1))
