"""Newton's method with a line search, for the constant that minimises the loss."""

from typing import NamedTuple

import numpy as np

from jaxboost.compiler.programs import Small, fetched, while_loop, xp
from jaxboost.objective.directions import mixing_pattern, refined
from jaxboost.objective.hooks import Hooks
from jaxboost.objective.learned import as_vector, improvement, with_vector
from jaxboost.objective.newton import newton_direction
from jaxboost.objective.seam import Parameters, Reading, rises
from jaxboost.objective.search import close_search, finest_tolerance
from jaxboost.objective.start.centring import centring
from jaxboost.objective.start.landscape import Landscape
from jaxboost.objective.start.survey import Survey, survey

_MOST_STEPS = 40
_LEAST_EIGENVALUE = 0.01
_LONGEST_STEP = 16  # widths: what Newton's step comes to where there is no curvature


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
    return xp.where(still, 0, newton_direction(xp.where(xp.isfinite(slope), slope, 0), hessian, _LEAST_EIGENVALUE))


def _searched(land: Landscape, here: Reading, constant: Small, direction: Small, first: Small) -> Small:
    def measure(step: Small) -> tuple[Small, Small]:
        there = land.at(constant + step * direction)
        return land.total(rises(here, there)), land.total(there.gradient) @ direction

    tolerance = finest_tolerance(land.dtype) if len(constant) == 1 else 0.03
    return close_search(measure, land.total(here.gradient) @ direction, first, tolerance)


def _advance(land: Landscape, hooks: Hooks, position: Position, find_redundant: bool) -> tuple[Position, Small]:
    """One step. Also returns how far that was, in widths."""
    constant, directions, redundant = position.constant, position.directions, position.redundant
    scores, moves = land.scores(constant), ~position.held.all()
    land = land.replace(parameters=position.parameters)
    land = land._replace(objective=hooks.adapted(land.objective, scores, np.int32(0), np.uint32(0)))
    here, turned = land.at(constant), 0.0
    if directions is not None:
        redundant = redundant_outputs(here.gradient) if find_redundant else redundant
        mixing = mixing_pattern(~position.held | ~moves, redundant)
        axes = xp.eye(len(constant), dtype=land.dtype)
        directions = xp.where(mixing.T, refined(directions, position.survey.hessian, mixing), axes)
    found = survey(land, here, directions, position.survey)
    if directions is not None:
        correction = xp.linalg.solve(directions, refined(directions, found.hessian, mixing)) - axes
        turned = (abs(correction) * found.width[None] / found.width[:, None]).max()

    newton = _newton_step(found, position.held | redundant)
    length = (abs(newton) / found.width).max()
    direction = (newton if directions is None else directions @ newton)[position.leader]
    step = _searched(land, here, constant, direction, xp.minimum(1, 4 / length))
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
    changes = {"constant": constant, "parameters": parameters, "directions": directions, "redundant": redundant}
    return position._replace(survey=found, **changes), distance.astype(land.dtype)


def descend(land: Landscape, hooks: Hooks, position: Position, *, find_redundant: bool = True) -> Position:
    """Step until the steps are tiny. The loss adapts, and its learned fields move, as the constant does."""
    land = land.within(position.domain)
    one_search_suffices = len(position.constant) == 1 and not any(hooks.learned) and hooks.adapt is None
    tolerance = 0.1 if one_search_suffices else 1000 * finest_tolerance(land.dtype)

    def advance(state: tuple[Small, Position, Small]) -> tuple[Small, Position, Small]:
        return state[0] + 1, *_advance(land, hooks, state[1], find_redundant)

    first = np.int32(0), position, np.asarray(np.inf, land.dtype)
    _, position, distance = while_loop(lambda state: (state[0] < _MOST_STEPS) & (state[2] > tolerance), advance, first)
    return position._replace(converged=distance <= 0.1)
