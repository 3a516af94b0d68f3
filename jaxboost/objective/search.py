"""Many line searches at once. Leaves, the start and learned fields all use it.

A search walks out from a short first step, doubling it for as long as the loss keeps falling. It stops at the first
step where the slope has turned, the value has risen, or either is not finite. So it finds the nearest minimum, and
never jumps a barrier or a period. Kinks and plateaus need no special case.

A *rough* search then interpolates between its last two steps, which are the first one times powers of two. Its answer
is a formula in the loss's values and slopes there, and can be differentiated exactly. A *close* search goes on to
narrow that bracket, by secants and halving.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxboost.compiler.programs import Small, held_fixed, while_loop, xp

MOST_PASSES = 100
RETREAT = 4  # a first step that was too long is divided by this


class Trial(NamedTuple):
    """The loss at one step. Its change and slope are in units of the steepness at step 0."""

    step: Small
    change: Small
    slope: Small


class Bracket(NamedTuple):
    """Where each search stands."""

    near: Trial  # the furthest step at which the loss still falls
    far: Trial  # the nearest at which it does not; infinite until one is found
    estimate: Small  # of the minimum
    next_step: Small
    done: Small

    @property
    def is_open(self) -> Small:
        return xp.isinf(self.far.step)

    @property
    def turns(self) -> Small:
        """Whether the slope changes sign between the two ends, so that they can be interpolated."""
        return (self.far.slope >= 0) & xp.isfinite(self.far.slope + self.far.change)


def interpolated(near: Trial, far: Trial) -> Small:
    """Newton's step from the middle, on the loss averaged between two trials across which the slope turns.

    It is exact for a parabola. Unlike a secant, it also follows any kinks between the two as they move. Two other
    estimates cap it where the loss is far from a parabola: at a kink close to `near`, as with a tie, and at a wall.
    """
    width, change, rise = far.step - near.step, far.change - near.change, far.slope - near.slope
    newton = width / 2 - change / rise
    tangents_meet = (far.slope * width - change) / rise
    by_values_alone = ratio(-near.slope * width * width / 2, change - near.slope * width)
    longest = 2 * xp.minimum(tangents_meet, xp.where(by_values_alone > 0, by_values_alone, width))
    return near.step + xp.maximum(xp.minimum(xp.minimum(newton, longest), width), 0)


# From steps, the change in the loss and its slope there. The change is None where searches share their rows, so that
# it cannot be credited to any one. One call is one pass over the rows.
Measure = Callable[[Small], tuple[Small | None, Small]]


def _chosen(choice: Small, first: Trial, second: Trial) -> Trial:
    return Trial(*(xp.where(choice, a, b) for a, b in zip(first, second, strict=True)))


def _walk(
    measure: Measure,
    slope_at_zero: Small,
    first: Small,
    short_by: float,
    decide: Callable[[Bracket, Trial, Bracket], Bracket],
) -> Bracket:
    """Try steps until all are done. From the old bracket, the trial and the new one, `decide` says what is next."""
    steepness, zero = -slope_at_zero, xp.zeros_like(slope_at_zero)

    def advance(state: tuple[Small, Bracket]) -> tuple[Small, Bracket]:
        count, old = state
        step = xp.where(old.done, old.near.step, old.next_step)
        change, slope = measure(step)
        slope = slope / steepness + short_by
        if change is None:
            change = old.near.change + (old.near.slope + slope) / 2 * (step - old.near.step)
        else:
            change = change / steepness + short_by * step
        trial, falls = Trial(step, change, slope), (slope < 0) & (change <= old.near.change)
        near, far = _chosen(falls & ~old.done, trial, old.near), _chosen(falls | old.done, old.far, trial)
        return count + 1, decide(old, trial, old._replace(near=near, far=far))

    def goes_on(state: tuple[Small, Bracket]) -> Small:
        return (state[0] < MOST_PASSES) & ~state[1].done.all()

    unknown = zero + np.inf
    near, far = Trial(zero, zero, zero + (short_by - 1)), Trial(unknown, unknown, unknown)
    return while_loop(goes_on, advance, (np.int32(0), Bracket(near, far, zero, zero + first, ~(steepness > 0))))[1]


def rough_search(
    measure: Measure, slope_at_zero: Small, first: Small, short_by: float, suffices: Callable[[Bracket], Small]
) -> Bracket:
    """Bracket each minimum within a factor of a few.

    Args:
        measure: The loss along each search's direction.
        slope_at_zero: Where this is not negative, the answer is 0.
        first: The step to try first.
        short_by: Seek the point where the slope has flattened to this share of the first one.
        suffices: Which searches may end before they have their bracket.
    """

    def decide(old: Bracket, trial: Trial, new: Bracket) -> Bracket:
        estimate, retreat = xp.where(new.turns, interpolated(new.near, new.far), new.near.step), new.far.step / RETREAT
        next_step = xp.where(new.is_open, 2 * new.near.step, retreat)
        new = Bracket(new.near, new.far, estimate, next_step, old.done | (estimate >= retreat))
        return new._replace(done=new.done | suffices(new))

    return _walk(measure, slope_at_zero, first, short_by, decide)


def close_search(measure: Measure, slope_at_zero: Small, first: Small, tolerance: Small) -> Small:
    """Find each minimum, until its slope or its bracket has shrunk to `tolerance`."""

    def decide(old: Bracket, trial: Trial, new: Bracket) -> Bracket:
        near, far = new.near, new.far
        width = far.step - near.step
        secant = xp.where(new.turns, near.step - near.slope * width / (far.slope - near.slope), near.step)
        old_slope = xp.where(trial.step == near.step, old.near.slope, old.far.slope)
        secants_work = (abs(trial.slope) < abs(old_slope) / 2) | (width < (old.far.step - old.near.step) / 2)
        trusts_secant = secants_work & (secant > near.step + width / 1000) & (secant < far.step)
        halfway = xp.where(near.step > 0, near.step + width / 2, far.step / RETREAT)
        next_step = xp.where(new.is_open, 2 * near.step, xp.where(trusts_secant, secant, halfway))

        # A level slope is no minimum if it is on a plateau far beyond one.
        is_level = (abs(far.slope) <= tolerance) & (far.change <= -far.step / 4)
        is_narrow = ~new.is_open & (width <= tolerance * xp.maximum(far.step, first / 1000))
        done = old.done | is_level | is_narrow | (near.slope >= -tolerance)
        return Bracket(near, far, xp.where((near.step > 0) | is_level, secant, 0), next_step, done)

    return _walk(measure, slope_at_zero, first, 0.0, decide).estimate


def finest_tolerance(dtype: np.dtype) -> float:
    """About the least that rounding lets a search reach."""
    return 1e-6 if dtype == np.float32 else 1e-11


def power_of_two(values: Small) -> Small:
    """The greatest power of two that is no more than each value. Its derivative is zero."""
    return xp.ldexp(xp.ones_like(values), xp.frexp(held_fixed(values))[1] - 1)


def ratio(top: Small, bottom: Small) -> Small:
    """`top / bottom`, or 0 where `bottom` is not positive."""
    is_positive = bottom > 0
    return xp.where(is_positive, top / xp.where(is_positive, bottom, 1), 0)


def finite_or_zero(values: Small) -> Small:
    """`values`, with 0 for each that is infinite or NaN."""
    return xp.where(xp.isfinite(values), values, 0)
