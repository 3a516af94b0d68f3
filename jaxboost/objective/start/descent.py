"""Newton's method with a line search, for the constant that minimises the loss."""

from typing import NamedTuple

import numpy as np

from jaxboost.compiler.programs import Small, fetched, when, while_loop, xp
from jaxboost.objective.directions import mixing_pattern, refined
from jaxboost.objective.hooks import Hooks
from jaxboost.objective.learned import as_vector, improvement, with_vector
from jaxboost.objective.newton import newton_direction
from jaxboost.objective.seam import Parameters, Reading, rises
from jaxboost.objective.search import close_search, finest_tolerance, finite_or_zero
from jaxboost.objective.start.centring import centring
from jaxboost.objective.start.landscape import Landscape
from jaxboost.objective.start.survey import Survey, carried_over, survey

_MOST_STEPS = 40
_LEAST_EIGENVALUE = 0.01
_LONGEST_STEP = 16  # widths: what Newton's step comes to where there is no curvature
_SHORT_STEP = 0.1  # widths
_STEPS_UNSURVEYED = 3


class Position(NamedTuple):
    """Where the search for the start stands."""

    constant: Small  # (K,)
    parameters: Parameters
    domain: Small  # (2, K)
    directions: Small | None
    survey: Survey  # along `directions`, from at most a short step before `constant`
    redundant: Small  # (K,) as `mixing_pattern` takes it
    held: Small  # (K,) outputs that may not move
    converged: Small
    leader: Small  # (K,) the output that each moves with: itself, or its first twin


def redundant_outputs(gradient: Small) -> Small:
    """Outputs whose slope is, in every row, the same mixture of earlier outputs' slopes."""
    largest = abs(gradient).max(1, keepdims=True)
    scaled = xp.where((largest > 0) & (largest < np.inf), gradient / largest, 0)
    unexplained = abs(xp.diagonal(xp.linalg.qr(scaled.T, mode="r")))
    return ~(unexplained > 10 * finest_tolerance(gradient.dtype) * xp.linalg.norm(scaled, axis=1))


def _newton_step(found: Survey, still: Small) -> Small:
    """Along the directions. A slope that is only rounding is not followed."""
    negligible = ~(abs(found.slope) > finest_tolerance(found.slope.dtype) * found.pull)
    slope = xp.where(still | negligible.all(), 0, found.slope)
    least_curvature = found.pull / (_LONGEST_STEP * found.width)
    if found.hessian.ndim == 1:
        return xp.where(still | negligible, 0, -slope / xp.maximum(abs(found.hessian), least_curvature))
    hessian = xp.where(still[:, None] | still[None], 0, found.hessian)
    diagonal = xp.maximum(abs(xp.diagonal(hessian)), least_curvature)
    hessian = xp.where(np.eye(len(slope), dtype=bool), diagonal[None], hessian)
    return xp.where(still, 0, newton_direction(finite_or_zero(slope), hessian, _LEAST_EIGENVALUE))


def _searched(land: Landscape, here: Reading, constant: Small, direction: Small, length: Small) -> Small:
    """The best multiple of a `direction` that is `length` widths long."""

    def measure(step: Small) -> tuple[Small, Small]:
        there = land.at(constant + step * direction)
        return land.total(rises(here, there)), land.total(there.gradient) @ direction

    # A lone output ends at this search's answer, which is wanted to within a share of a width, not of a short step.
    tolerance = xp.minimum(finest_tolerance(land.dtype) / xp.minimum(length, 1), 0.03) if len(constant) == 1 else 0.03
    return close_search(measure, land.total(here.gradient) @ direction, xp.minimum(1, 4 / length), tolerance)


def _surveyed(land: Landscape, here: Reading, position: Position) -> tuple[Position, Small]:
    """The position with a new survey, and how far its directions have still to turn."""
    if position.directions is None:
        return position._replace(survey=survey(land, here, None, position.survey)), np.zeros((), land.dtype)
    mixing = mixing_pattern(~position.held | position.held.all(), position.redundant)
    axes = xp.eye(len(position.constant), dtype=land.dtype)
    directions = xp.where(mixing.T, refined(position.directions, position.survey.hessian, mixing), axes)
    found = survey(land, here, directions, position.survey)
    correction = xp.linalg.solve(directions, refined(directions, found.hessian, mixing)) - axes
    turned = (abs(correction) * found.width[None] / found.width[:, None]).max()
    return position._replace(directions=directions, survey=found), turned


def _advance(land: Landscape, hooks: Hooks, position: Position, is_near: Small | None) -> tuple[Position, Small]:
    """One step. Also returns how far that was, in widths.

    A descent that goes on from a sample's says if the position `is_near` its last survey, which then still serves.
    """
    constant = position.constant
    scores, moves = land.scores(constant), ~position.held.all()
    land = land.replace(parameters=position.parameters)
    land = land._replace(objective=hooks.adapted(land.objective, scores, np.int32(0), np.uint32(0)))
    here = land.at(constant)
    if is_near is not None:
        position = position._replace(survey=carried_over(land, here, position.directions, position.survey))
    elif position.directions is not None:
        position = position._replace(redundant=redundant_outputs(here.gradient))
    unsurveyed = position, np.zeros((), land.dtype)
    position, turned = when(is_near is None or ~is_near, lambda state: _surveyed(land, here, state[0]), unsurveyed)
    directions, found = position.directions, position.survey

    newton = _newton_step(found, position.held | position.redundant)
    length = (abs(newton) / found.width).max()
    direction = (newton if directions is None else directions @ newton)[position.leader]
    step = _searched(land, here, constant, direction, length)
    constant, distance = constant + step * direction, step * length
    distance = xp.where(turned > 0.25, xp.maximum(distance, 1), distance)

    parameters = position.parameters
    if any(hooks.learned):
        vector = as_vector(fetched(parameters), hooks.learned)
        shifts = centring(land, hooks.learned, constant, directions, found)
        shifts = None if shifts is None else xp.where(position.held[:, None], 0, shifts)
        change = xp.where(moves, improvement(land.objective, hooks.learned, land.scores(constant), centring=shifts), 0)
        constant = constant if shifts is None else constant + shifts @ change
        parameters = with_vector(parameters, hooks.learned, vector + change)
        distance = xp.maximum(distance, (abs(change) / xp.maximum(abs(vector), 1)).max())
    return position._replace(constant=constant, parameters=parameters), distance.astype(land.dtype)


def descend(land: Landscape, hooks: Hooks, position: Position, *, from_sample: bool = False) -> Position:
    """Step until the steps are tiny. The loss adapts, and its learned fields move, as the constant does.

    A position `from_sample` is where a descent on some of the rows ended. A survey takes a pass for each output, so
    its own is kept for a few short steps.
    """
    land = land.within(position.domain)
    one_search_suffices = len(position.constant) == 1 and not any(hooks.learned) and hooks.adapt is None
    tolerance = _SHORT_STEP if one_search_suffices else 1000 * finest_tolerance(land.dtype)

    def advance(state: tuple[Small, Position, Small]) -> tuple[Small, Position, Small]:
        count, position, distance = state
        is_near = (count == 0) | ((count < _STEPS_UNSURVEYED) & (distance <= _SHORT_STEP))
        return count + 1, *_advance(land, hooks, position, is_near if from_sample else None)

    first = np.int32(0), position, np.asarray(np.inf, land.dtype)
    _, position, distance = while_loop(lambda state: (state[0] < _MOST_STEPS) & (state[2] > tolerance), advance, first)
    return position._replace(converged=distance <= _SHORT_STEP)
