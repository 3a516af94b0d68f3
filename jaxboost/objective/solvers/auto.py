"""The default: Newton's step inside a trust radius, and a rough line search where that is not enough.

- A leaf with trusted curvature whose Newton step is inside the radius takes it, at no cost.
- A longer Newton step is kept if the loss is still falling well halfway along.
- Without trusted curvature, each leaf walks out from the size of recent leaves until the loss stops falling.
"""

import jax.numpy as jnp
from jax import Array

from jaxboost.compiler.implicit import saved, with_derivative_of
from jaxboost.compiler.programs import Small, held_fixed, on_host, xp
from jaxboost.objective.curvature import Geometry, measured_curvature
from jaxboost.objective.search import RETREAT, Bracket, Trial, interpolated, ratio, rough_search
from jaxboost.objective.solvers.interface import Solver
from jaxboost.objective.solvers.leaves import Leaves, Line

# A search seeks the point where this share of the first slope is left, and extrapolates from there as on a parabola.
# A loss that falls forever, ever more slowly, then cannot drive its output into saturation.
_SHORT_BY = 0.25
_HALFWAY = 0.5
# A first step a little past the likely minimum brackets it in one pass. Of several outputs, one may saturate there.
_OVERSHOOT = 2
_LEAST_STEP = 1e-5  # times the first that was tried
_ENDLESS = 2.0**40  # times the first step, or times 1 if a tie made that tiny: a leaf that walks so far has no minimum
# Searches end unfinished once they have less than a share of their tree's gain still to find. Past `_FAR` typical steps
# they must have most of it, and their leaves more than a few rows, so that outliers cannot carry a leaf away.
_MINOR_SHARE, _MAJOR_SHARE, _FAR = 0.1, 0.5, 4
_RETREATING_SHARE = 0.25  # larger, since such a leaf's gain is reckoned at a step that was too long
_FEW_ROWS = 20


def _solve(leaves: Leaves) -> tuple[Small, Small]:
    geometry, direction = leaves.site.geometry, leaves.newton_step()
    if on_host() and leaves.trusted.all() and (abs(direction) <= geometry.radius[:, None]).all():
        return direction, geometry.radius  # the rest would come to the same
    line = leaves.line(direction, outputs_together=leaves.share_a_tree)
    fixed: Line = held_fixed(line)
    trusted = ~fixed.greatest(~leaves.trusted[:, None] & (fixed.direction != 0))
    within_reach = fixed.first_step(xp.where(leaves.trusted, geometry.radius, 2 * geometry.typical_step))
    first = xp.where(trusted, _HALFWAY, (_OVERSHOOT if len(direction) == 1 else 1) * within_reach)
    unsearched = trusted & (within_reach == 1)
    steepness = xp.where(unsearched, 0, -fixed.slope_at_zero)
    typical_steps = fixed.greatest(abs(fixed.direction) / geometry.typical_step[:, None])
    endless = _ENDLESS * xp.maximum(first, ratio(xp.ones_like(first), fixed.greatest(abs(fixed.direction))))
    few_rows = xp.minimum(_FEW_ROWS, leaves.count[0].sum() // 20)
    is_small = fixed.greatest(leaves.count) < few_rows

    def suffices(found: Bracket) -> Small:
        gain = steepness * found.estimate
        total = gain.sum(1, keepdims=True)
        is_far = found.near.step * typical_steps >= _FAR
        steepness_left = xp.minimum(found.near.slope / (_SHORT_BY - 1), 1)
        walking = xp.where(found.is_open & ~found.done, gain * steepness_left**2, 0).sum(1, keepdims=True)
        walks_on = (walking >= total * xp.where(is_far, _MAJOR_SHARE, _MINOR_SHARE)) & ~(is_far & is_small)
        walks_on &= found.near.step < endless
        retreating = xp.where(found.is_open | found.done, 0, steepness * found.next_step).sum(1, keepdims=True)
        retreats_on = (trusted | (retreating >= total * _RETREATING_SHARE)) & (found.far.step >= _LEAST_STEP * first)
        return ~xp.where(found.is_open, walks_on & ~trusted, retreats_on)

    found: Bracket = saved(rough_search(fixed.measure, -steepness, first, _SHORT_BY, suffices))
    interpolates = found.turns & (found.estimate >= found.far.step / RETREAT)
    has_no_minimum = found.near.step >= endless
    step = xp.where(interpolates, found.estimate, xp.where(has_no_minimum, first, found.near.step))
    step = with_derivative_of(_interpolated_again, (line, interpolates, found.near.step, found.far.step), step)

    is_newton = unsearched | (trusted & (found.near.step >= _HALFWAY))
    values = xp.where(is_newton, 1, step / (1 - _SHORT_BY) * leaves.shrinkage) * direction
    return values, _next_radius(geometry, abs(fixed.direction), trusted & ~is_newton & (steepness > 0))


def _interpolated_again(problem: tuple[Line, Array, Array, Array]) -> Array:
    """The searches' answers as a formula in the two steps that bracket them."""
    line, interpolates, near_step, far_step = problem
    steepness = jnp.where(interpolates, -line.slope_at_zero, 1)

    def trial(step: Array, stand_in: float) -> Trial:
        step = jnp.where(interpolates, step, 0)
        change, slope = line.measure_apart(step)
        slope = jnp.where(interpolates, slope / steepness + _SHORT_BY, stand_in)
        return Trial(step, jnp.where(interpolates, change / steepness + _SHORT_BY * step, 0), slope)

    near, far = trial(near_step, -1), trial(far_step, 1)
    # With several trees the search moved them all at once, and one alone may show no turn.
    return interpolated(near, far._replace(slope=jnp.where(far.slope > near.slope, far.slope, near.slope + 1)))


def _next_radius(geometry: Geometry, sizes: Small, cut_short: Small) -> Small:
    """Keep clear of the Newton steps that were cut short. If none was, take in those that were confirmed."""
    radius = geometry.radius
    beyond = sizes > radius[:, None]
    shortest_cut = xp.where(cut_short & beyond, sizes, xp.inf).min(1)
    grown = xp.where(beyond.any(1), xp.minimum(2 * sizes.max(1), 4 * radius), radius)
    shrunk = xp.minimum(radius, xp.maximum(shortest_cut / 2, geometry.typical_step))
    return xp.where(shortest_cut < xp.inf, shrunk, grown)


AUTO = Solver(_solve, measured_curvature, mixes_outputs=True, backtracks=True)
