"""Finding where a loss stops being defined, if that is near enough to the start for trees to reach."""

from typing import NamedTuple

import numpy as np

from jaxboost.compiler.programs import Small, stacked, when, while_loop, xp
from jaxboost.objective.seam import Reading
from jaxboost.objective.search import power_of_two
from jaxboost.objective.start.landscape import Landscape
from jaxboost.trees.domain import no_edges

_SHARED = 0.9  # of the rows that are undefined at full reach, the share that must be so just past a common edge
_FEW_ROWS = 5
_ROWS_FOR_MANY = 512


class _Search(NamedTuple):
    count: Small
    inside: Small
    outside: Small
    trial: Small
    is_edge: Small
    undefined_at_reach: Small  # the number of rows
    overflows: Small


def _edge(land: Landscape, here: Reading, constant: Small, output: Small, reach: Small) -> tuple[Small, Small]:
    """The edge of one output within a signed `reach`, or infinity, and whether the loss overflows out there.

    A row is past the edge if its loss is undefined, or is falling again after a rise, as it is beyond a pole. Where
    rows have edges of their own, the nearest is the domain's only if no other row wants to go further, since else trees
    must be free to take it there.
    """
    side, is_own, counted = xp.sign(reach), xp.arange(len(constant)) == output, here.values != 0

    def look(state: _Search) -> _Search:
        there, is_first = land.at(xp.where(is_own, state.trial, constant)), state.count == 0
        pulls = side * there.gradient[output] < 0
        past_a_pole = pulls & (there.values > here.values + 1e-4 * abs(here.values)) & (not land.objective.couples_rows)
        # An overflow comes to a few rows at a time. A wall that was written as infinity comes to all at once.
        is_wall = (xp.isinf(there.values) | ~counted).all()
        overflows = xp.isinf(there.values).any() & ~is_wall
        n_undefined = xp.isnan(there.values).sum(dtype=np.int32)
        undefined_at_reach = xp.where(is_first, n_undefined, state.undefined_at_reach)

        is_past = (n_undefined > 0) | is_wall | past_a_pole.any()
        is_shared = (n_undefined >= _SHARED * undefined_at_reach) & (n_undefined >= _FEW_ROWS)
        holds_others_back = (pulls & ~past_a_pole).any() & ~is_shared
        refuted = xp.where(is_past, holds_others_back, is_first) | (overflows & (undefined_at_reach == 0))
        inside, outside = xp.where(is_past, state.inside, state.trial), xp.where(is_past, state.trial, state.outside)
        overflows = state.overflows | (overflows & (is_first | refuted))
        return _Search(
            state.count + 1, inside, outside, (inside + outside) / 2, ~refuted, undefined_at_reach, overflows
        )

    def goes_on(state: _Search) -> Small:
        return state.is_edge & (state.count < np.finfo(land.dtype).nmant - 2)

    furthest = constant[output] + reach
    first = _Search(np.int32(0), constant[output], furthest, furthest, reach != 0, np.int32(0), np.False_)
    found = while_loop(goes_on, look, first)
    # The edge is probably a round number, such as 0 or -1, if there is one to be had.
    gap = abs(found.outside - found.inside) + 4 * abs(xp.spacing(found.inside))
    grid = 64 * power_of_two(gap)
    rounded = xp.round(found.inside / grid) * grid + 0
    edge = xp.where(abs(rounded - found.inside) <= gap, rounded, found.inside)
    # All rows of a group or batch are undefined together, so none can show that it wants to go further.
    is_edge = found.is_edge & ((edge == xp.round(edge)) | (not land.objective.couples_rows))
    return xp.where(is_edge, edge, side * np.inf), found.overflows


def _has_a_pole_at_zero(land: Landscape, constant: Small, output: Small) -> Small:
    """Whether the loss climbs without limit as one output nears 0.

    The gamma function has more poles beyond, among which a bisection is lost. The climb tells a pole from a gap that a
    limit would fill, as for the Box-Cox power.
    """
    is_own, shares = xp.arange(len(constant)) == output, xp.asarray([1, 2.0**-6, 2.0**-12], land.dtype)

    def total(share: Small) -> Small:
        return land.total(land.at(xp.where(is_own, share * constant, constant)).values)

    def climbs(_: Small) -> Small:
        first_rise, second_rise = xp.diff(stacked(lambda k: total(shares[k]), 3))
        return (first_rise > 0) & (second_rise > first_rise / 2) & xp.isfinite(second_rise)

    return when(~xp.isfinite(total(0)), climbs, np.False_)


def _is_a_probability(land: Landscape, constant: Small, output: Small) -> Small:
    """Whether the loss is undefined in some rows soon past both 0 and 1 in one output, and in far fewer before.

    In a mixture each row has edges of its own, a little past those, and beyond them a likelihood has no maximum.
    """
    is_own, points = xp.arange(len(constant)) == output, xp.asarray([-1 / 4, 5 / 4, 1 / 64, 63 / 64], land.dtype)

    def n_undefined(index: Small) -> Small:
        return xp.isnan(land.at(xp.where(is_own, points[index], constant)).values).sum()

    def ends_there(_: Small) -> Small:
        outside, inside = stacked(n_undefined, len(points)).reshape(2, 2)
        return (4 * inside < outside).all()  # a chance that rounds to 1 is undefined a little early

    return when((constant[output] > 0) & (constant[output] < 1), ends_there, np.False_)


def find_edges(land: Landscape, here: Reading, constant: Small, reach: Small) -> tuple[Small, Small]:
    """The domain, (2, K), as far as it is within `reach` of the constant, and whether the loss overflows there."""

    def one(index: Small) -> tuple[Small, Small]:
        is_high, output = index // len(constant) > 0, index % len(constant)
        signed_reach = xp.where(is_high, reach[output], -reach[output])
        edge, overflows = _edge(land, here, constant, output, signed_reach)
        may_be_zero = xp.isinf(edge) & (constant[output] * (constant[output] + signed_reach) < 0)
        edge = when(may_be_zero, lambda edge: xp.where(_has_a_pole_at_zero(land, constant, output), 0, edge), edge)
        return xp.where(xp.isfinite(edge), edge, xp.where(is_high, np.inf, -np.inf).astype(land.dtype)), overflows

    edges, overflows = stacked(one, 2 * len(constant))
    edges = edges.reshape(2, -1)
    is_probability = stacked(lambda output: _is_a_probability(land, constant, output), len(constant)) & (reach > 0)
    return xp.where(is_probability[None] & xp.isinf(edges), xp.clip(edges, 0, 1), edges), overflows.any()


def find_edges_of_many(land: Landscape, here: Reading, constant: Small, reach: Small) -> tuple[Small, Small]:
    """The same where there are so many outputs that passes for each are dear.

    They are made on few rows, and only if the loss is undefined when all the outputs move at once.
    """
    across_zero = xp.where(abs(constant) < reach, 0, constant)
    points = xp.stack([constant - reach, constant + reach, across_zero])
    is_defined = stacked(lambda k: xp.isfinite(land.at(points[k]).values).all(), len(points))

    def one_by_one(_: tuple[Small, Small]) -> tuple[Small, Small]:
        few = land.sampled(_ROWS_FOR_MANY)
        return find_edges(few, few.at(constant), constant, reach)

    return when(~is_defined.all(), one_by_one, (no_edges(len(constant)).astype(land.dtype), np.False_))
