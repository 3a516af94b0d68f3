"""What a round is given, what it changes and what it reports, and how the first of these come about."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.boosting.plan import Plan
from jaxboost.compiler.programs import Small, fetched, piece, placed, xp
from jaxboost.data.dataset import TRAIN, Rows
from jaxboost.kernels import Kernels
from jaxboost.kernels.hashing import hash_bits, hash_uniform
from jaxboost.kernels.interface import Structure
from jaxboost.metrics.scorers import Scorer
from jaxboost.objective.curvature import COUNTED, GUARDED, IGNORED, Geometry
from jaxboost.objective.hooks import Hooks
from jaxboost.objective.kinds import BATCH, GROUP, Targets
from jaxboost.objective.seam import Objective, Parameters, Reading, within_part
from jaxboost.objective.start.find import Start, find_start
from jaxboost.objective.start.landscape import Landscape
from jaxboost.objective.trained import OptimizerState


class Problem(NamedTuple):
    """What stays the same from round to round."""

    rows: Rows
    objective: Objective
    hooks: Hooks
    metrics: tuple[Scorer, ...]
    plan: Plan

    @property
    def loss_changes(self) -> bool:
        """Whether the loss that a round trains on is not the one that is reported, on all the rows."""
        return self.hooks.change_parameters or self.objective.is_random or self.objective.kind is BATCH

    @property
    def reads_afresh(self) -> bool:
        """Whether the loss differs from round to round, so that one round's last pass cannot begin the next."""
        if self.hooks.change_parameters or self.objective.is_random:
            return True
        return self.objective.kind is BATCH and self.plan.samples_rows

    def on_part(self, objective: Objective, part: Small) -> Objective:
        """An objective that counts only one part of the rows."""
        return objective.weighted(
            within_part(self.rows.weight, self.rows.part, np.uint16(part) if isinstance(part, int) else part)
        )


class Carry(NamedTuple):
    """What changes."""

    reading: Reading  # at the present scores; if the problem `reads_afresh`, only its `scores` are of use
    reported: Small  # (rows,) if the loss changes, the values under `reference`
    roles: Small  # (rows,) before any sampling
    round: Small
    parameters: Parameters  # the loss's leaves
    reference: Parameters  # the leaves that losses are reported under: they learn, but do not adapt
    optimizer_state: OptimizerState
    geometry: Geometry
    trend: Small  # for pacing
    domain: Small | None
    jitter: Small | None
    sizes: Small  # (parts,) what each sum of values is divided by

    def ready(self) -> "Carry":
        """The carry with its small arrays where `xp` computes with them."""
        small = fetched(self._replace(reading=None, reported=None, roles=None))  # type: ignore[arg-type]
        return small._replace(reading=self.reading, reported=self.reported, roles=self.roles)

    def applied_to(self, objective: Objective, parameters: Parameters | None = None) -> Objective:
        """The loss, ready for these scores, with its own or other `parameters`."""
        parameters = objective.parameters if parameters is None else parameters
        targets = objective.targets._replace(jitter=self.jitter)
        return objective.replace(parameters=parameters, domain=self.domain, targets=targets)


class Report(NamedTuple):
    """What a round adds to the model."""

    trees: Structure  # (T, ...)
    values: Small  # (K, L) shrunk by the learning rate
    directions: Small | None  # (K, K)
    weight: Small | None  # (T, L) the sum of the sample weights in each leaf, if there are any
    losses: Small  # (1 + metrics, parts) after the round
    changes: Small  # (parts,) in the mean loss, summed row by row, so that a few huge or undefined values hide nothing
    undefined: Small  # (parts,) the share of the rows whose loss is not finite
    pace: Small | None  # (K,)
    healthy: Small  # whether the gradients and the training loss were finite


def zero_scores(problem: Problem) -> Array:
    shape, dtype = (problem.plan.n_outputs, len(problem.rows.weight)), problem.rows.weight.dtype
    return placed(xp.zeros(shape, dtype))


def landscape(problem: Problem, base: Array) -> Landscape:
    weight, part, n_train = fetched((problem.rows.weight, problem.rows.part, problem.rows.n_train))
    return Landscape(problem.objective.weighted(placed(xp.where(part == TRAIN, weight, 0))), base, n_train)


def _free_outputs(plan: Plan) -> Small | None:
    """The outputs that other outputs' trees may move. Those with a constraint or a rate of their own may not."""
    if not plan.solver.mixes_outputs:
        return None
    rates = xp.stack([plan.rate_at(np.int32(round)) for round in (0, 100)])
    free = xp.full(plan.n_outputs, (rates == rates[:, :1]).all())
    return free if plan.monotone is None else free & ~fetched(plan.monotone).any(1)


def first_start(problem: Problem) -> Start:
    """The constant that minimises the loss, and the loss's shape there."""
    return find_start(landscape(problem, zero_scores(problem)), problem.hooks, _free_outputs(problem.plan))


def later_start(problem: Problem, sums: Array, domain: Small) -> Start:
    """The loss's shape at the `sums` of a model that is being continued."""
    return find_start(landscape(problem, sums), problem.hooks, _free_outputs(problem.plan), domain)


@piece
def _group_shares(targets: Targets) -> Array:
    return GROUP.shares(targets)


@piece
def part_sums(kernels: Kernels, values: Array, part: Array, *, n_parts: int) -> Array:
    """The sum of `values` over each part."""
    return kernels.leaf_sums(values[None], part[None], n_parts)[0]


@piece
def drawn_roles(part: Array, group: Array | None, share: Small, seed: Small) -> Array:
    """Each row's role in a round that samples this `share` of the training rows, or of their groups."""
    unit = jnp.arange(len(part), dtype=jnp.int32) if group is None else group
    drawn = hash_uniform(hash_bits(seed, 0), unit) < share
    return jnp.where(part == TRAIN, jnp.where(drawn, COUNTED, GUARDED), IGNORED).astype(jnp.uint8)


def refreshed(problem: Problem, carry: Carry) -> Carry:
    """The carry with all that follows from its scores worked out afresh, as for other targets or weights."""
    rows, n_parts, kernels = problem.rows, problem.plan.n_parts, problem.objective.kernels
    objective, scores = carry.applied_to(problem.objective), carry.reading.scores
    shares = _group_shares(objective.targets) if objective.kind is GROUP else rows.weight
    sizes = fetched(part_sums(kernels, shares, rows.part, n_parts=n_parts))
    reading = problem.on_part(objective, TRAIN) if objective.kind is BATCH else objective
    reported = None
    if problem.loss_changes:
        reported = objective.replace(parameters=carry.reference).values_by_part(
            scores, rows.part, problem.plan.reported_parts
        )
    return carry._replace(
        reading=reading.replace(parameters=carry.parameters).read(scores),
        reported=reported,
        roles=drawn_roles(rows.part, rows.group, np.float32(1), np.uint32(0)),
        sizes=xp.where(sizes > 0, sizes, 1),
    )


def begin(problem: Problem, start: Start, base: Array | None = None, round: Small = np.int32(0)) -> Carry:  # noqa: B008
    """The state before the first round, or before the first that is added to the scores `base`."""
    land = landscape(problem, zero_scores(problem) if base is None else base)
    scores, trend = land.scores(start.constant), xp.zeros((2, problem.plan.n_outputs), land.dtype)
    parameters = start.parameters
    carry = Carry(
        reading=Reading(scores, None, None),
        reported=None,
        roles=None,
        round=round,
        parameters=parameters,
        reference=parameters,
        optimizer_state=problem.hooks.first_optimizer_state(parameters),
        geometry=start.geometry,
        trend=trend,
        domain=start.domain,
        jitter=start.jitter,
        sizes=None,
    )
    objective = carry.applied_to(land.objective).replace(parameters=parameters)
    adapted = problem.hooks.adapted(objective, scores, np.int32(0), problem.plan.seed)
    return refreshed(problem, carry._replace(reference=adapted.parameters))
