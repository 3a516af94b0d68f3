"""The one search for a loss's minimum, which `fit`, `check_loss` and `plot.loss` all use."""

from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jaxboost.compiler.programs import Small, fetched, held_fixed, on_host, when, while_loop, xp
from jaxboost.objective.curvature import FEW_OUTPUTS, Geometry
from jaxboost.objective.directions import MOST_MIXED_OUTPUTS, are_coupled, mixing_pattern, refined
from jaxboost.objective.hooks import Hooks
from jaxboost.objective.seam import Parameters, Reading, rises
from jaxboost.objective.search import ratio
from jaxboost.objective.start import revision
from jaxboost.objective.start.centring import centring
from jaxboost.objective.start.derivative import differentiable
from jaxboost.objective.start.descent import Position, descend
from jaxboost.objective.start.guess import (
    N_GUESSES,
    NEAR_ZERO,
    guess,
    is_among_poles,
    is_degenerate,
    jitter_needed,
    past_a_pole,
)
from jaxboost.objective.start.jumps import value_jumps
from jaxboost.objective.start.landscape import Landscape
from jaxboost.objective.start.survey import Survey, survey
from jaxboost.trees.domain import into_domain, no_edges, out_of_domain

T = TypeVar("T")

_MOST_DESCENTS = 5
_ROWS_SEARCHED = 16384
_ROWS_LOOKED_AT = 4096  # around a start that is given, where each of many outputs takes passes of its own
_CLEARLY = 0.01  # of what a typical step of the strongest output is worth; less does not choose between descents
_RUNAWAY = 2.0**100
_VAST = 2.0**40  # a score or a slope this large comes with a curvature that is out of float32's range


class Start(NamedTuple):
    """On the host, `domain` and `geometry.directions` are None unless they do something."""

    constant: Small  # (K,) before the link into the domain
    parameters: Parameters  # with the learned ones fitted
    domain: Small | None
    jitter: Small | None
    geometry: Geometry
    concentration: Small  # how many times fewer rows there are in effect, since a few have most of the slope
    held: Small  # (K,) the outputs that are not at a minimum
    needs_precision: Small  # whether the loss overflows nearby, or it or its curvature is lost in rounding
    is_unbounded: Small  # whether it falls without end


class _Stage(NamedTuple):
    count: Small
    position: Position
    revised: Small
    overflows: Small
    is_unbounded: Small
    loss: Small

    @classmethod
    def at(cls, position: Position) -> "_Stage":
        return cls(np.int32(0), position, np.True_, np.False_, np.False_, np.zeros((), position.constant.dtype))


def has_no_floor(mean_loss: Small) -> Small:
    """Whether a loss has fallen so far that it can have no minimum."""
    return mean_loss < -(float(np.finfo(mean_loss.dtype).max) ** 0.6)


def _chosen(choice: Small, first: T, second: T) -> T:
    return jax.tree.map(lambda a, b: xp.where(choice, a, b), first, second)


def _adapted(land: Landscape, hooks: Hooks, position: Position) -> Landscape:
    land = land.within(position.domain).replace(parameters=position.parameters)
    scores = land.scores(position.constant)
    return land._replace(objective=hooks.adapted(land.objective, scores, np.int32(0), np.uint32(0)))


def _descend_and_revise(land: Landscape, hooks: Hooks, first: Position, *, may_link: bool) -> _Stage:
    def advance(stage: _Stage) -> _Stage:
        position = descend(land, hooks, stage.position)
        there = _adapted(land, hooks, position)
        here = there.at(position.constant)
        loss = there.total(here.values)
        ran_away = (loss < -_RUNAWAY) & (abs(position.constant).max() > _RUNAWAY)
        is_unbounded = ran_away | has_no_floor(loss / len(here.values))
        if not may_link:
            return _Stage(stage.count + 1, position, np.False_, np.False_, is_unbounded, loss)

        revised, has_changed, overflows = revision.linked(there, here, position)
        if len(position.constant) <= MOST_MIXED_OUTPUTS:
            apart, had_twins = revision.parted(position)
            recalled, had_lost = revision.recalled(there, here, position, first.constant)
            revised = _chosen(had_twins, apart, _chosen(has_changed, revised, recalled))
            has_changed |= had_twins | had_lost
        may_revise = (stage.count + 1 < _MOST_DESCENTS) & xp.isfinite(here.gradient).all() & ~is_unbounded
        again = has_changed & may_revise
        return _Stage(stage.count + 1, _chosen(again, revised, position), again, overflows, is_unbounded, loss)

    return while_loop(lambda stage: stage.revised, advance, _Stage.at(first))


def _lost_in_rounding(land: Landscape, here: Reading, position: Position) -> Small:
    """Whether the loss is not finite, or its values fail to show a short step, as differences of huge terms do."""
    is_finite = xp.isfinite(here.gradient).all()  # XLA may simplify an overflow out of the values alone
    if land.objective.couples_rows:
        return ~is_finite
    nudge = position.survey.width / 32
    there = land.at(position.constant + (nudge if position.directions is None else position.directions @ nudge))
    # Each row's rise should lie between what its slopes at the two ends predict, as it does across a kink too.
    by_first, by_last = ((each.gradient * (there.scores - here.scores)).sum(0) for each in (here, there))
    expected, leeway = (by_first + by_last) / 2, abs(by_last - by_first) / 2
    unexplained = xp.maximum(abs(rises(here, there) - expected) - leeway, 0)
    return ~is_finite | (land.total(unexplained) > land.total(abs(expected) + leeway) / 4)


def _geometry(land: Landscape, hooks: Hooks, position: Position, free: Small | None) -> Geometry:
    """Directions for the trees, which are the outputs' own unless those are coupled, and the distances along them."""
    found, directions, mixing = position.survey, position.directions, None
    if directions is not None:
        coupled = are_coupled(directions, found.hessian, position.redundant)
        mixing = mixing_pattern(xp.zeros_like(position.held) if free is None else free & coupled, position.redundant)
        inverse, axes = xp.linalg.inv(directions), xp.eye(len(directions), dtype=land.dtype)
        is_same = (mixing == mixing_pattern(~position.held | position.held.all(), position.redundant)).all()
        directions = xp.where(is_same, directions, refined(axes, inverse.T @ found.hessian @ inverse, mixing))
        found = survey(land, land.at(position.constant), directions, found)
        if on_host() and not mixing.any():
            directions = mixing = None
    jumps = value_jumps(land, position.constant, found.spread / 2)
    shifts = centring(land, hooks.learned, position.constant, directions, found)
    return Geometry(found.spread / 2, found.spread, found.trusted, directions, mixing, jumps, shifts)


def _first_position(land: Landscape, constant: Small, domain: Small, *, held: bool) -> Position:
    n_outputs, dtype = len(land.base), land.dtype
    several = 1 < n_outputs <= MOST_MIXED_OUTPUTS
    may_mix, may_have_twins = several and not land.objective.has_only_a_diagonal, several and not held
    return Position(
        constant=constant,
        parameters=fetched(land.objective.parameters),
        domain=domain,
        directions=np.eye(n_outputs, dtype=dtype) if may_mix else None,
        survey=Survey.blank(n_outputs, dtype, whole=may_mix),
        redundant=np.zeros(n_outputs, bool),
        held=np.full(n_outputs, held),
        converged=np.False_,
        leader=revision.first_twins(land.at(constant)) if may_have_twins else np.arange(n_outputs, dtype=np.int32),
    )


def _first_constant(land: Landscape, number: Small) -> tuple[Small, Small]:
    """The guesses, and then a point past each output's pole. Also says whether there is such a point."""
    none: tuple[Small, Small] = xp.zeros(len(land.base), land.dtype), np.False_
    guessed = when(number < N_GUESSES, lambda _: (guess(land, number), np.True_), none)
    return when(number >= N_GUESSES, lambda _: past_a_pole(land, number - N_GUESSES), guessed)


def _best_descent(land: Landscape, hooks: Hooks, domain: Small) -> _Stage:
    """Descend from the first guess. Where that may have led several outputs astray, try the others too."""
    has_rivals = 1 < len(land.base) <= FEW_OUTPUTS and not land.objective.couples_rows
    degenerate = is_degenerate(land) if has_rivals else False

    def goes_on(state: tuple[Small, _Stage]) -> Small:
        number, best = state
        in_doubt = (degenerate | best.position.held.any() | ~best.position.converged) & ~best.is_unbounded
        return (number == 0) | ((number < N_GUESSES + len(land.base)) & in_doubt & has_rivals)

    def advance(state: tuple[Small, _Stage]) -> tuple[Small, _Stage]:
        number, best = state
        constant, is_worth_trying = _first_constant(land, number) if has_rivals else (guess(land, number), True)

        def challenged(best: _Stage) -> _Stage:
            rival = _descend_and_revise(land, hooks, _first_position(land, constant, domain, held=False), may_link=True)
            position, found = rival.position, rival.position.survey
            is_better = rival.loss + _CLEARLY * (found.pull * found.spread).max() < xp.nan_to_num(best.loss, nan=np.inf)
            is_better &= ~is_among_poles(land, into_domain(position.domain, position.constant))
            # Past a pole, a loss that was not meant for that side tends to fall without end.
            is_better &= (number < N_GUESSES) | (position.converged & ~position.held.any() & ~rival.is_unbounded)
            return _chosen((number == 0) | is_better, rival, best)

        return number + 1, when(is_worth_trying, challenged, best)

    nowhere = _first_position(land, xp.zeros(len(land.base), land.dtype), domain, held=True)
    return while_loop(goes_on, advance, (np.int32(0), _Stage.at(nowhere)))[1]


def _on_all_rows(land: Landscape, hooks: Hooks, sampled: Position) -> Position:
    """Finish a descent that was made on a sample."""
    if len(sampled.constant) > 1:
        return descend(land, hooks, sampled, from_sample=True)
    # The sample may have lacked a rare outcome, and so a minimum, which all the rows have.
    position = descend(land, hooks, sampled._replace(held=xp.zeros_like(sampled.held)), from_sample=True)

    def recall(position: Position) -> Position:
        there = _adapted(land, hooks, position)
        _, is_lost = revision.recalled(there, there.at(position.constant), position, sampled.constant)
        return _chosen(is_lost, sampled, position)

    return when(sampled.held.any(), recall, position)


def _concentration(land: Landscape, here: Reading) -> Small:
    """The mean square of the rows' slopes over the square of their mean size: 1 if all are alike, and 1 / share if
    only a share of the rows have any."""
    weight = fetched(land.objective.weight)
    slopes = abs(here.gradient)
    slopes = ratio(slopes, land.total(slopes)[:, None]).mean(0)
    return land.total(ratio(slopes**2, weight)) * land.total(weight)


def find_start(land: Landscape, hooks: Hooks, free: Small | None = None, earlier_domain: Small | None = None) -> Start:
    """Find the start.

    Args:
        land: The loss.
        hooks: Its optional methods.
        free: The outputs that other outputs' trees may move, or None if none may.
        earlier_domain: If `land.base` is a model that is being continued, its domain. The constant then stays at 0.
    """
    n_outputs, dtype, continues = len(land.base), land.dtype, earlier_domain is not None
    jitter = jitter_needed(held_fixed(land))
    # The exact Hessian would show nothing of a kink.
    land = land.replace(hessian_product=None, targets=land.objective.targets._replace(jitter=jitter))
    given = np.zeros(n_outputs, dtype) if continues else hooks.own_start(land.objective)

    whole, fixed_hooks, fixed_given = held_fixed((land, hooks, given))
    only_looks = given is not None and n_outputs > FEW_OUTPUTS
    sample = whole.sampled(_ROWS_LOOKED_AT if only_looks else _ROWS_SEARCHED) if hooks.adapt is None else whole
    domain = earlier_domain if continues else no_edges(n_outputs).astype(dtype)
    if given is None:
        stage = _best_descent(sample, fixed_hooks, domain)
    else:
        first = _first_position(sample, fixed_given, domain, held=True)
        stage = _descend_and_revise(sample, fixed_hooks, first, may_link=not continues)
    position = stage.position
    if sample is not whole and given is None:
        position = _on_all_rows(whole, fixed_hooks, position)

    constant, parameters = given, land.objective.parameters
    if given is None:
        fitted = position._replace(parameters=hooks.with_learned(parameters, position.parameters))
        adapted = _adapted(land, hooks, fitted).objective.parameters
        moving = land.within(position.domain).replace(parameters=hooks.with_learned(adapted, parameters))
        constant, learned = differentiable(moving, hooks.learned, position)
        constant = constant + xp.where(constant == 0, NEAR_ZERO, 0).astype(dtype)
        parameters = hooks.with_learned(parameters, learned)
    elif not continues:
        constant = out_of_domain(position.domain, given)
        constant = xp.where(xp.isfinite(constant), constant, position.constant)

    there = _adapted(sample, fixed_hooks, position)
    here = there.at(position.constant)
    is_vast = xp.maximum(abs(position.constant), position.survey.peak).max() > _VAST
    return Start(
        constant=constant,
        parameters=parameters,
        domain=land.within(position.domain).objective.domain,
        jitter=jitter,
        geometry=_geometry(there, fixed_hooks, position, held_fixed(free)),
        concentration=_concentration(there, here),
        held=position.held,
        needs_precision=stage.overflows | is_vast | _lost_in_rounding(there, here, position),
        is_unbounded=stage.is_unbounded,
    )
