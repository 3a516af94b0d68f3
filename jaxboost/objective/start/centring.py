"""Finding the constant that makes up for a change in a learned field.

A learned coefficient of a covariate that is far from zero does nearly what a constant does. The two then form a narrow
valley, which neither the field nor the trees can follow alone. Moving them together is the same as centring it.
"""

from typing import NamedTuple

import numpy as np

from jaxboost.compiler.programs import Small, fetched, on_host, stacked, while_loop, xp
from jaxboost.objective.curvature import FEW_OUTPUTS
from jaxboost.objective.learned import LARGEST_HESSIAN, Mask, as_vector, nudges_for, with_vector
from jaxboost.objective.newton import newton_direction
from jaxboost.objective.start.landscape import Landscape
from jaxboost.objective.start.survey import BEND, Survey

_MOST_TRIES = 24
_SETTLED = 0.1  # the share of the rows' response that a constant may still make up for
_NARROW = 0.5  # centring must leave less than this share of their response


class _Tries(NamedTuple):
    count: Small
    nudge: Small
    shift: Small  # (K,) for each unit of the field
    first_response: Small  # with no shift; 0 until it is known
    response: Small
    done: Small


def centring(land: Landscape, learned: Mask, constant: Small, directions: Small | None, found: Survey) -> Small | None:
    """How far each output's constant should move with each learned number, (K, numbers). None if none need to."""
    if not any(learned) or len(constant) > FEW_OUTPUTS:
        return None
    parameters = land.objective.parameters
    vector, axes = as_vector(fetched(parameters), learned), xp.eye(len(constant), dtype=land.dtype)
    if len(vector) > LARGEST_HESSIAN:
        return None
    here, directions = land.at(constant), axes if directions is None else directions
    hessian = found.hessian if found.hessian.ndim == 2 else axes * found.hessian[None]

    def shift_for(index: Small) -> Small:
        longest = nudges_for(vector)[index]

        def advance(tries: _Tries) -> _Tries:
            moved = with_vector(parameters, learned, vector + xp.where(xp.arange(len(vector)) == index, tries.nudge, 0))
            there = land.replace(parameters=moved).at(constant + tries.nudge * tries.shift)
            change = directions.T @ (there.gradient - here.gradient)
            net, gross = land.total(change), land.total(abs(change))
            is_too_long = ~(gross @ found.spread <= BEND * found.pull @ found.spread)
            response = xp.where(is_too_long, tries.response, gross @ found.spread / tries.nudge)
            is_settled = ~is_too_long & (abs(net) @ found.spread <= _SETTLED * gross @ found.spread)
            correction = directions @ newton_direction(net / tries.nudge, hessian, 0.01)
            return _Tries(
                count=tries.count + 1,
                nudge=xp.where(is_too_long, tries.nudge / 16, xp.minimum(4 * tries.nudge, longest)),
                shift=tries.shift + xp.where(is_too_long | is_settled, 0, correction),
                first_response=xp.where(tries.first_response > 0, tries.first_response, response),
                response=response,
                done=is_settled,
            )

        zero = xp.zeros((), land.dtype)
        first = _Tries(np.int32(0), longest, xp.zeros_like(constant), zero, zero, np.False_)
        last = while_loop(lambda tries: ~tries.done & (tries.count < _MOST_TRIES), advance, first)
        return xp.where(last.response < _NARROW * last.first_response, last.shift, 0)

    shifts = stacked(shift_for, len(vector)).T
    return None if on_host() and not shifts.any() else shifts
