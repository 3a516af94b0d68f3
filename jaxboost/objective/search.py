"""Many line searches at once, each by the sign of its slope, so that kinks and plateaus need no special case."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

MOST_PASSES = 100


class Bracket(NamedTuple):
    """Where each search stands. Slopes are relative to the slope at 0, which is -1."""

    step: Array  # the next step to try; in the end, the answer
    low: Array  # still descending here
    high: Array  # no longer descending, or not finite, here; infinite until such a step is found
    low_slope: Array
    high_slope: Array
    done: Array


def line_search(
    slope: Callable[[Array], Array],
    slope_at_zero: Array,
    first: ArrayLike,
    tolerance: ArrayLike,
    slack: ArrayLike = 0,
    capped: ArrayLike = False,
    passes: ArrayLike = MOST_PASSES,
) -> Bracket:
    """Find the first step at which each entry of `slope(step)` stops being negative.

    Args:
        slope: The derivative along each search's direction. One call is one pass over the rows.
        slope_at_zero: Where this is not negative, the answer is 0.
        first: The step to try first. It may be wrong by many orders of magnitude.
        tolerance: A search ends when its slope, or its bracket, has shrunk to this share.
        slack: The searches along the last axis all end once what they could still gain is this share of their gain.
        capped: Searches that may not go beyond `first`. If they are still descending there, `high` stays infinite.
        passes: After this many, every search ends at its best estimate.
    """
    descends = slope_at_zero < 0
    zero, tolerance = jnp.zeros_like(slope_at_zero), jnp.asarray(tolerance, slope_at_zero.dtype)

    def advance(state: tuple[Array, Bracket]) -> tuple[Array, Bracket]:
        count, old = state
        found = slope(old.step) / -slope_at_zero
        under = (found < -tolerance / 8) | (capped & (count == 0) & (found < 1e-3))
        low, low_slope = jnp.where(under, old.step, old.low), jnp.where(under, found, old.low_slope)
        high, high_slope = jnp.where(under, old.high, old.step), jnp.where(under, old.high_slope, found)
        open_ended, width, rise = jnp.isinf(high), high - low, high_slope - low_slope

        # A slope near zero on the far side may be the tail of a bounded loss, so only the near side can end a search.
        done = old.done | (under & (found >= -tolerance)) | jnp.where(open_ended, capped, width <= tolerance * high)
        done |= count + 1 >= passes
        if zero.ndim:
            steepest = jnp.where(
                high_slope > 0, jnp.maximum(high_slope, -low_slope), jnp.where(high_slope <= 0, 1, jnp.inf)
            )
            at_stake = jnp.where(done, 0, jnp.where(open_ended, 4 * low * -low_slope, width * steepest))
            gained = jnp.where(old.done, old.step, low)
            done |= (jnp.where(descends, (at_stake - slack * gained) * -slope_at_zero, 0)).sum(-1, keepdims=True) < 0

        crossing = jnp.where(high_slope > 0, low - width * low_slope / rise, low)
        beyond = jnp.where(
            capped, low, low / jnp.maximum(1 + low_slope, 0.5)
        )  # stopping at `low` would always be short
        answer = jnp.where(open_ended, beyond, jnp.where(under & (high_slope < 1e-3), low, crossing))
        halved = jnp.abs(found) < jnp.abs(jnp.where(under, old.low_slope, old.high_slope)) / 2
        trust_secant = (high_slope > 0) & (high_slope < 1e3) & (halved | (width < (old.high - old.low) / 2))
        middle = jnp.where(high > 4 * low, jnp.sqrt(low) * jnp.sqrt(high), low + width / 2)
        inside = jnp.where(trust_secant, crossing - width * tolerance / 2 / rise, jnp.where(low == 0, high / 4, middle))
        far = low * jnp.exp2(jnp.minimum(1 + count * count / 2, 16)).astype(low.dtype)
        new = Bracket(
            jnp.where(done, answer, jnp.where(open_ended, far, inside)), low, high, low_slope, high_slope, done
        )
        return count + 1, jax.tree.map(lambda kept, changed: jnp.where(old.done, kept, changed), old, new)

    start = Bracket(jnp.where(descends, first + zero, 0), zero, zero + jnp.inf, zero - 1, zero + jnp.inf, ~descends)
    return jax.lax.while_loop(lambda state: ~state[1].done.all(), advance, (jnp.int32(0), start))[1]


def finest_tolerance(dtype: jnp.dtype) -> float:
    """About the least that rounding lets a search reach."""
    return 1e-6 if dtype == jnp.float32 else 1e-11
