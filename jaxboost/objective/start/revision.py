"""Turning the minimiser into a start that trees can learn from. Each of these can send the descent off again."""

import numpy as np

from jaxboost.compiler.programs import Small, stacked, when, xp
from jaxboost.objective.directions import MOST_MIXED_OUTPUTS
from jaxboost.objective.seam import Reading, rises
from jaxboost.objective.search import finite_or_zero
from jaxboost.objective.start.descent import Position
from jaxboost.objective.start.edges import find_edges, find_edges_of_many
from jaxboost.objective.start.guess import NEAR_ZERO
from jaxboost.objective.start.landscape import Landscape
from jaxboost.objective.start.survey import Survey
from jaxboost.trees.domain import no_edges, out_of_domain

_REACH = 5  # spreads: how far from the start an edge matters
_FADED = 0.05  # of the typical row's response to the strongest output


def first_twins(here: Reading) -> Small:
    """For each output, the first whose slope is the same in every row, as those of a mixture's components are."""
    gradient = here.gradient
    gaps = stacked(lambda k: abs(gradient - gradient[k][None]).max(1), len(gradient))
    twins = (gaps < 1e-5 * abs(gradient).max(1, keepdims=True)) | np.eye(len(gradient), dtype=bool)
    return twins.argmax(1).astype(np.int32)


def _spreads(position: Position) -> Small:
    """How far each output is from a typical row's minimum, counting its moves along all directions."""
    spread = position.survey.spread
    return spread if position.directions is None else abs(position.directions) @ spread


def _afresh(position: Position, **changes: Small) -> Position:
    """A changed position, at which nothing has been measured."""
    n_outputs, dtype = len(position.constant), position.constant.dtype
    directions = None if position.directions is None else xp.eye(n_outputs, dtype=dtype)
    blank = Survey.blank(n_outputs, dtype, whole=directions is not None)
    return position._replace(directions=directions, survey=blank, **changes)


def parted(position: Position) -> tuple[Position, Small]:
    """Twins are at a saddle, and would stay alike for ever. Shift them apart."""
    leader, index = position.leader, xp.arange(len(position.leader), dtype=np.int32)
    twins = leader[:, None] == leader[None]
    rank, count = (twins & (index[None] < index[:, None])).sum(1), twins.sum(1)
    shift = ((rank - (count - 1) / 2) / count).astype(position.constant.dtype) * position.survey.spread[leader]
    return _afresh(position, constant=position.constant + shift, leader=index), (count > 1).any()


def _origins_of_curves(land: Landscape, position: Position) -> Small:
    """Edges, (2, K), for outputs in whose logarithm a curved valley would be straight.

    Where outputs multiply, as an amplitude and a decay do, the valley is an exponential curve, and no fixed direction
    follows it. A step each way along a direction, and Newton's step back to the valley's floor, give its slope and
    its bend. The exponential with those two has an origin, which serves as an edge.
    """
    found, directions, constant = position.survey, position.directions, position.constant
    none = xp.asarray(no_edges(len(constant)), land.dtype)
    if directions is None:
        return none
    spread, stiffness = found.spread, xp.diagonal(found.hessian)

    def bend_along(direction: Small) -> Small:
        step = directions[:, direction] * spread[direction]
        slopes = sum(land.total(land.at(constant + side * step).gradient) for side in (-1, 1))
        return -(directions.T @ (slopes - 2 * xp.linalg.solve(directions.T, found.slope))) / stiffness

    bends = stacked(bend_along, len(constant)).T  # [output, direction], like `directions`
    distances = (directions * spread[None]) ** 2 / bends
    travel = found.pull / stiffness / spread  # how many of those steps a typical row is from its own minimum
    is_narrow = abs(distances) > _REACH * spread[:, None]
    strays = xp.where(
        is_narrow & ~np.eye(len(constant), dtype=bool), abs(bends) * travel[None] ** 2 / spread[:, None], 0
    )
    strays = xp.where(xp.isfinite(strays) & (stiffness > 0)[None], strays, 0)
    distance = xp.take_along_axis(distances, strays.argmax(1)[:, None], 1)[:, 0]
    origin = xp.where(abs(constant - distance) < abs(distance) / 10, 0, constant - distance)
    is_curved = (strays.max(1) > _REACH) & ~position.held
    return xp.where(xp.stack([is_curved & (distance > 0), is_curved & (distance < 0)]), origin[None], none)


def linked(land: Landscape, here: Reading, position: Position) -> tuple[Position, Small, Small]:
    """Give a link to each output that is near an edge. Also says whether any was, and whether the loss overflows."""
    unlinked = xp.isinf(position.domain).all(0)
    responds = here.gradient.any(1)  # or it has saturated, and what looks like an edge is only overflow
    reach = xp.where(unlinked & responds, _REACH * _spreads(position), 0)
    search = find_edges if len(reach) <= MOST_MIXED_OUTPUTS else find_edges_of_many
    edges, overflows = search(land, here, position.constant, reach)
    edges = when(xp.isinf(edges).all(), lambda _: _origins_of_curves(land, position), edges)
    constant = out_of_domain(edges, position.constant)
    usable = unlinked & xp.isfinite(edges).any(0) & (edges[0] < edges[1])
    constant = xp.where(usable, finite_or_zero(constant), position.constant)
    domain = xp.where(usable[None], edges, position.domain)
    return _afresh(position, constant=constant, domain=domain), usable.any(), overflows


def recalled(land: Landscape, here: Reading, position: Position, guess: Small) -> tuple[Position, Small]:
    """Bring back, and hold, each output whose minimum is at infinity, where it would no longer respond to anything.

    Either the loss is still not rising well beyond where the output stopped, as with a saturated sigmoid, or the output
    has levelled off and ceased to matter beside the others, as with a Student's degrees of freedom on Normal noise.
    """
    constant, found, n_outputs = position.constant, position.survey, len(position.constant)
    origin = xp.full_like(constant, NEAR_ZERO)
    if n_outputs > 1:
        origin = out_of_domain(position.domain, guess)
        origin = xp.where(xp.isfinite(origin), origin, NEAR_ZERO)
    outward = xp.sign(constant - origin)

    typical_response = (found.pull * found.spread).max() / land.total(xp.asarray(land.objective.weight))
    is_faint = found.peak * found.spread < _FADED * typical_response

    def is_lost(output: Small) -> Small:
        def rise(move: Small) -> Small:
            return land.total(rises(here, land.at(constant + xp.where(xp.arange(n_outputs) == output, move, 0))))

        def has_levelled_off(_: Small) -> Small:
            return rise(constant - origin) < _FADED * rise(origin - constant)

        distance = xp.maximum(2 * found.spread, abs(constant) / 256)  # rows that all fit exactly have no spread
        # It may fall again past a pole, so a shorter move must not raise it either.
        never_rises = stacked(lambda k: rise(distance * outward / (1 + 7 * k).astype(land.dtype)) <= 0, 2).all()
        return when(is_faint[output] & ~never_rises, has_levelled_off, never_rises)

    has_moved = ~position.held & (outward != 0)
    lost = stacked(lambda output: when(has_moved[output], lambda _: is_lost(output), np.False_), n_outputs)
    recalled = xp.where(lost, origin, constant)
    lost = when(lost.any(), lambda lost: lost & xp.isfinite(land.at(recalled).values).all(), lost)
    return _afresh(position, constant=recalled, held=position.held | lost), lost.any()
