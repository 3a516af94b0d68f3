"""The losses and metrics that a round reports."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.boosting.state import Carry, Problem, part_sums
from jaxboost.compiler.programs import Small, fetched, held_fixed, piece, when, xp
from jaxboost.data.dataset import TRAIN
from jaxboost.kernels import Kernels
from jaxboost.metrics.scorers import Scene
from jaxboost.objective.kinds import BATCH, Kind, Targets
from jaxboost.objective.seam import Objective, Reading
from jaxboost.objective.search import finite_or_zero
from jaxboost.objective.solvers.landing import Landing, sum_by_part


@piece
def _totals_and_changes(kernels: Kernels, values: Array, before: Array, part: Array, *, n_parts: int) -> list[Array]:
    return sum_by_part(kernels, values, finite_or_zero(values - before), part, n_parts)


def _reported(problem: Problem, reference: Objective, landed: Reading) -> Array:
    """Each row's value under the `reference`, for a loss that changes."""
    if reference.kind is not BATCH:
        return reference.values(landed.scores)
    trained = problem.on_part(reference, TRAIN).values(landed.scores) if problem.reads_afresh else landed.values
    return reference.values_by_part(landed.scores, problem.rows.part, problem.plan.reported_parts[1:], trained)


@piece
def _undefined(kernels: Kernels, values: Array, targets: Targets, part: Array, *, kind: Kind, n_parts: int) -> Array:
    return part_sums(kernels, jnp.where(jnp.isfinite(values), 0, kind.shares(targets)), part, n_parts=n_parts)


def scored(problem: Problem, carry: Carry, landing: Landing) -> tuple[Carry, Small, Small, Small]:
    """The carry, and a `Report`'s `losses`, `changes` and `undefined`."""
    part, n_parts, objective = problem.rows.part, problem.plan.n_parts, problem.objective
    (scores, values, *_), totals, changes = carry.reading, landing.totals, landing.changes
    if problem.loss_changes:
        values = _reported(problem, carry.applied_to(objective, carry.reference), carry.reading)
        totals, changes = fetched(_totals_and_changes(objective.kernels, values, carry.reported, part, n_parts=n_parts))
        carry = carry._replace(reported=values)

    def counted(_: Small) -> Small:
        arguments = held_fixed((objective.kernels, values, objective.targets, part))
        return fetched(_undefined(*arguments, kind=objective.kind, n_parts=n_parts))

    is_needed = ~xp.isfinite(totals).all() if objective.kernels.branches_freely else True
    undefined = when(is_needed, counted, np.zeros(n_parts, totals.dtype))
    return carry, _with_metrics(problem, carry, scores, totals), changes / carry.sizes, undefined / carry.sizes


def _with_metrics(problem: Problem, carry: Carry, scores: Array, totals: Small) -> Small:
    if not problem.metrics:
        return (totals / carry.sizes)[None]
    loss = carry.applied_to(problem.objective, carry.parameters)
    scene = Scene(loss, scores, problem.rows.part, problem.plan.n_parts)
    return xp.asarray([totals / carry.sizes, *(metric.by_part(scene) for metric in problem.metrics)])


def mean_losses(problem: Problem, carry: Carry) -> Small:
    """What a round would report as its `losses` if it ended at the carry's scores."""
    reference = carry.applied_to(problem.objective, carry.reference)
    scores, part = carry.reading.scores, problem.rows.part
    values = reference.values_by_part(scores, part, problem.plan.reported_parts)
    totals = fetched(part_sums(reference.kernels, values, part, n_parts=problem.plan.n_parts))
    return _with_metrics(problem, carry, scores, totals)
