"""Which way the metric that a fit stops on is better."""

import dataclasses
import warnings

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.boosting.driving import drive
from jaxboost.boosting.state import Carry, Problem
from jaxboost.compiler.programs import Small, fold, piece, xp
from jaxboost.data.dataset import TRAIN
from jaxboost.metrics.scorers import Scene
from jaxboost.training.origin import Origin

_STEPS = 2.0 ** np.arange(6, -7, -1)  # times a typical leaf


def higher_is_better(origin: Origin, stop_on: str | None) -> bool:
    """What the metric `stop_on` says, or if it does not, whether it is higher for scores that fit the targets better.

    Without this, stopping on a function that counts right answers would keep the first round, which has the fewest.
    """
    if stop_on is None:
        return False
    setup = origin.setup
    scorer = setup.metrics[setup.metric_names.index(stop_on)]
    if scorer.higher_is_better is not None:
        return scorer.higher_is_better
    problem = dataclasses.replace(setup, metrics=(scorer,)).on(origin.data)
    before, after = np.asarray(drive(_before_and_after_fitting, problem, origin.carry()))
    if after > before:
        warnings.warn(
            f"The metric {stop_on!r} rises as the loss falls, so the round with its highest value is kept. To say "
            "which way is better, wrap it in jaxboost.metrics.Metric(function, higher_is_better=...).",
            stacklevel=4,
        )
    return bool(after > before)


def _before_and_after_fitting(problem: Problem, carry: Carry) -> Small:
    """The metric on the training rows, and again once each row has gone down its own slope as far as suits it."""
    carry = carry.ready()
    whole = carry.applied_to(problem.objective, carry.parameters)
    loss = problem.on_part(whole, TRAIN)
    here = loss.read(carry.reading.scores)

    def moved(times: Small) -> Array:
        return _downhill(here.scores, here.gradient, carry.geometry.typical_step * times.astype(here.scores.dtype))

    def try_step(index: Small, best: tuple[Array, Array]) -> tuple[Array, Array]:
        scores = moved(xp.asarray(_STEPS)[index])
        return _lower(best, (scores, loss.read(scores).values))

    def metric(scores: Array) -> Small:
        return problem.metrics[0].by_part(Scene(whole, scores, problem.rows.part, problem.plan.n_parts))[TRAIN]

    return xp.stack([metric(here.scores), metric(fold(try_step, len(_STEPS), (here.scores, here.values))[0])])


@piece
def _downhill(scores: Array, gradient: Array, step: Array) -> Array:
    return scores - jnp.sign(jnp.nan_to_num(gradient)) * step[:, None]


@piece
def _lower(old: tuple[Array, Array], new: tuple[Array, Array]) -> tuple[Array, Array]:
    """Of two pairs (scores, values), each row's with the lower value."""
    is_lower = new[1] < old[1]
    return jnp.where(is_lower, new[0], old[0]), jnp.where(is_lower, new[1], old[1])
