"""The forms that a `Likelihood`'s targets take, and refusing those that its distribution cannot have made."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.loss import Loss
from jaxboost.losses.domain import require_targets
from jaxboost.losses.events import checked_events
from jaxboost.losses.families import Distribution, is_numpyros

_FORMS = ("y",), ("lower", "upper"), ("time", "event")
_ENDS = ("lower_bound", -np.inf), ("upper_bound", np.inf)

Values = Any  # NumPy arrays in the checks, and traced ones in the loss


class Observations(NamedTuple):
    """One row's targets, or all rows'."""

    lower: Values  # the target itself, unless it is censored
    upper: Values | None  # None if no row can be censored
    two_sided: bool  # whether an interval may have a finite upper end
    known: dict[str, Values]  # arguments of the distribution that come with each row

    @classmethod
    def of(cls, y: Any) -> "Observations":
        if isinstance(y, tuple) and len(y) == 2:
            return cls(*y, True, {})
        if not isinstance(y, dict | tuple):
            return cls(y, None, False, {})
        form = next((names for names in _FORMS if isinstance(y, dict) and set(names) <= y.keys()), None)
        if form is None or isinstance(y, tuple):
            raise ValueError(
                'Likelihood needs y to be one array, a tuple (lower, upper), or a dict with "y", with "lower" and '
                '"upper", or with "time" and "event".'
            )
        first, known = y[form[0]], {name: values for name, values in y.items() if name not in form}
        if "event" in form:
            xp = np if isinstance(first, np.ndarray) else jnp
            return cls(first, xp.where(y["event"] > 0, first, np.inf), False, known)
        return cls(first, y.get("upper") if "upper" in form else None, "upper" in form, known)


def check_form(loss: Loss, y: Any) -> None:
    """The checks that need no distribution."""
    lower, upper, two_sided, known = Observations.of(y)
    if upper is None:
        require_targets(loss, lower, np.isfinite(lower), "finite targets")
    elif np.ndim(lower) != 1 or np.ndim(upper) != 1:
        raise ValueError(f"A censored target must be one number for each row, but y has shape {np.shape(lower)}.")
    elif two_sided:
        allowed = (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
        events = 'For times and events, pass {"time": ..., "event": ...}.'
        require_targets(loss, np.stack([lower, upper], 1), allowed, "intervals with lower <= upper", events)
    else:
        checked_events(loss, y)
    for name, values in known.items():
        require_targets(loss, values, ~np.isnan(values), f"a {name} for every row")


def check_shape(name: str, distribution: Distribution, seen: Observations) -> None:
    """Require one row's `distribution` to be over what a row of `y` holds, and to have what censoring needs."""
    if not hasattr(distribution, "log_prob"):
        raise TypeError(f"{name} must return an object with a log_prob method, not {distribution!r:.80}.")
    found = np.shape(seen.lower)[1:]
    if hasattr(distribution, "event_shape"):
        wanted = (*getattr(distribution, "batch_shape", ()), *distribution.event_shape)
        if found != wanted:
            advice = "" if wanted else " For one on each column use Masked. For intervals pass a tuple, (lower, upper)."
            raise ValueError(f"{name} is a distribution over shape {wanted}, but a row of y has shape {found}.{advice}")
    if seen.upper is not None:
        try:
            jax.eval_shape(lambda value: distribution.cdf(value), np.float32(0))
        except (AttributeError, NotImplementedError) as error:
            raise ValueError(f"Censored targets need a cdf, which {name} does not have.") from error


def check_support(
    loss: Loss,
    name: str,
    build: Callable[[Array, Mapping[str, Array]], Distribution],
    probes: np.ndarray,
    seen: Observations,
) -> bool:
    """Refuse targets that are impossible whatever the parameters. If those move the support, return False instead.

    Args:
        loss: Whom the error names.
        name: The distribution's name.
        build: From one row's free numbers and known arguments, its distribution.
        probes: Some free numbers to try, one set in each row.
        seen: The targets, in NumPy.
    """

    def at_each_probe(read: Callable[[Distribution, Array], Any], values: np.ndarray, rows: Any = slice(None)) -> Any:
        known = {key: each[rows] for key, each in seen.known.items()}

        def over_rows(free: Values) -> Any:
            return jax.vmap(lambda value, known: read(build(free, known), value))(values[rows].astype(float), known)

        return jax.vmap(over_rows)(probes)

    def ends(distribution: Distribution, _: Array) -> list[Array] | None:
        return jax.tree.leaves(distribution.support) if is_numpyros(distribution) else None

    def log_prob(distribution: Distribution, value: Array) -> Array:
        return jnp.sum(distribution.log_prob(as_taken_by(distribution, value, value.dtype)))

    lower, upper = np.asarray(seen.lower), np.asarray(seen.lower if seen.upper is None else seen.upper)
    bounds = at_each_probe(ends, lower, slice(1))
    if any(isinstance(bound, jax.core.Tracer) for bound in bounds or ()):
        return True
    if any((np.asarray(bound) != np.asarray(bound)[0]).any() for bound in bounds or ()):
        return False

    is_exact = (lower == upper).reshape(len(lower), -1).all(1)
    # A density is often 0 or infinite at the very edge of its support. Elsewhere an infinite value may be an overflow.
    on_edge = np.isin(lower, (0, 1)).reshape(len(lower), -1).any(1) & is_exact
    described, allowed = "", np.ones(len(lower), bool)
    if bounds is not None:
        support = build(jnp.asarray(probes[0]), {key: each[0] for key, each in seen.known.items()}).support
        described = "" if seen.known else f", {support}"
        inside = at_each_probe(lambda distribution, value: jnp.all(distribution.support(value)), lower)
        allowed = np.asarray(inside)[0] | ~is_exact
        if seen.upper is not None and not seen.known:
            allowed &= is_exact | _overlaps(support, lower, upper)
        on_edge &= not support.is_discrete
    tried = np.flatnonzero(on_edge & allowed if bounds is not None else is_exact)
    if len(tried) and not isinstance(values := at_each_probe(log_prob, lower, tried), jax.core.Tracer):
        allowed[tried] = np.where(on_edge[tried], np.isfinite(values).all(0), ~np.isnan(values).all(0))
    shown = lower if is_exact.all() else np.stack([lower, upper], 1)
    advice = "A value that was rounded to the edge can be given as an interval, y=(lower, upper)."
    wanted = f"targets with a finite density under {name}{described}"
    require_targets(loss, shown, allowed, wanted, advice * bool((on_edge & ~allowed).any() and lower.ndim == 1))
    return True


def _overlaps(support: Any, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    least, greatest = (np.asarray(getattr(support, end, far)) for end, far in _ENDS)
    if support.is_discrete:
        return np.floor(np.minimum(upper, greatest)) >= np.maximum(np.floor(lower) + 1, least)  # type: ignore[no-any-return]
    return (upper > least) & (lower < greatest)  # type: ignore[no-any-return]


def as_taken_by(distribution: Distribution, value: Array, dtype: Any) -> Array:
    """NumPyro's classes are indexed by integers, and its other targets are best in the scores' type."""
    if not is_numpyros(distribution):
        return value
    is_class = distribution.support.is_discrete and hasattr(distribution.support, "upper_bound")
    return jnp.asarray(value).astype(int if is_class else dtype)
