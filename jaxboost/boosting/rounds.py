"""One round of gradient boosting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.boosting.fields import with_learned_fields, with_trained_fields
from jaxboost.boosting.pacing import updated_trend
from jaxboost.boosting.plan import Plan, Turns
from jaxboost.boosting.reporting import scored
from jaxboost.boosting.state import Carry, Problem, Report, drawn_roles
from jaxboost.compiler.implicit import saved
from jaxboost.compiler.programs import Small, fetched, held_fixed, piece, when, xp
from jaxboost.data.dataset import TRAIN
from jaxboost.kernels import Kernels
from jaxboost.kernels.hashing import hash_bits
from jaxboost.kernels.interface import GrowSettings, Growth, Structure, Table, TreeShape
from jaxboost.objective.curvature import (
    COUNTED,
    FEW_OUTPUTS,
    NEGLIGIBLE_WEIGHT,
    Curvature,
    Geometry,
    Site,
)
from jaxboost.objective.directions import along, refined
from jaxboost.objective.kinds import BATCH
from jaxboost.objective.seam import Objective
from jaxboost.objective.search import ratio
from jaxboost.objective.solvers.landing import Parts, land, land_safely
from jaxboost.objective.solvers.leaves import Leaves, sum_by_leaf
from jaxboost.objective.start.find import has_no_floor
from jaxboost.objective.start.guess import is_wide
from jaxboost.trees.grow import grow
from jaxboost.trees.monotone import enforce_monotone
from jaxboost.trees.sketch import split_targets

_TREES, _SKETCH = 1, 2  # streams of random numbers; the sampling of rows has 0
_KEYS = np.uint32(0x5BD1E995)  # sets a round's keys apart from its other streams, and from the keys of the history
_TURN_SHARE = 0.2  # of the way that directions turn in a round, since one round's Hessian is noisy


def boost_round(problem: Problem, carry: Carry) -> tuple[Carry, Report]:
    """Let the loss adapt, grow trees on its gradients, solve for their leaves, and add them to the scores."""
    plan, solver = problem.plan, problem.plan.solver
    whole, site = _site(problem, carry)

    wants_hessian = plan.n_trees < plan.n_outputs <= FEW_OUTPUTS and not whole.couples_rows
    leaf, grown = _grow(problem, site, solver.curvature(site, wants_hessian), carry.round)
    trees, leaves = grown.trees, Leaves.of(site, leaf, grown.sums, grown.trees.count, grown.trusted, plan.reg_lambda)

    values, radius = solver.solve(leaves)
    is_finite = xp.isfinite(leaves.gradient).all()
    values = xp.where(is_finite, values, 0)
    if plan.monotone is not None:
        values = fetched(_monotone(trees, values, leaves.curvature, plan.monotone))

    rate = plan.rate_at(carry.round)
    pace, trend = _paced(problem, carry, leaves, values)
    shrunk, parts = values * _shares(plan, carry, rate, pace)[:, None], Parts(problem.rows.part, carry.sizes)
    if solver.backtracks:
        shrunk, landing = land_safely(leaves, shrunk, parts, whole_trees=plan.monotone is not None)
    else:
        landing = land(leaves, shrunk, parts)

    geometry = _next_geometry(carry.geometry, leaves, grown.coupling, values, radius)
    after = carry._replace(reading=landing.reading, round=carry.round + 1, geometry=geometry, trend=trend)
    after, shift = with_learned_fields(problem, whole, after, rate)
    if shift is not None:
        directions = carry.geometry.directions
        shift = shift if directions is None else xp.linalg.solve(directions, shift)
        shrunk = shrunk + xp.where(leaves.count > 0, shift[:, None], 0)
    after, losses, changes, undefined = scored(problem, with_trained_fields(problem, whole, after), landing)
    healthy = is_finite & xp.isfinite(losses[0, TRAIN]) & ~has_no_floor(losses[0, TRAIN])
    shrunk, directions = _for_the_model(shrunk, carry.geometry.directions, plan.n_trees)
    return after, Report(trees, shrunk, directions, grown.leaf_weight, losses, changes, undefined, pace, healthy)


@piece
def _drawn_weight(weight: Array, roles: Array) -> Array:
    return jnp.where(roles == COUNTED, weight, 0)


def _site(problem: Problem, carry: Carry) -> tuple[Objective, Site]:
    """This round's loss on all the training rows, and where the round stands on those that it draws."""
    plan, roles, here = problem.plan, carry.roles, carry.reading
    seed = plan.seed * np.uint32(0x85EBCA6B) + carry.round.astype(np.uint32)
    if plan.samples_rows:
        roles = drawn_roles(problem.rows.part, problem.rows.group, plan.subsample, seed)
    whole = objective = carry.applied_to(problem.objective, carry.parameters).seeded(seed ^ _KEYS)
    if problem.loss_changes:
        whole = objective = problem.hooks.adapted(problem.on_part(whole, TRAIN), here.scores, carry.round, plan.seed)
        if objective.kind is BATCH:
            objective = objective.weighted(_drawn_weight(objective.weight, roles))
        if problem.reads_afresh:
            here = objective.read(here.scores)
    return whole, Site(objective, here, roles, carry.geometry, seed)


class _Rules(NamedTuple):
    """The parts of a `Plan` that decide a tree."""

    settings: GrowSettings
    monotone: Array | None
    groups: Array
    turns: Turns | None


class _Grown(NamedTuple):
    """A round's trees, and all that is small about their leaves and the curvature."""

    trees: Structure
    sums: tuple[Small, ...]  # from `sum_by_leaf`
    leaf_weight: Small | None
    trusted: Small
    coupling: Small | None


@piece
def _grown(
    kernels: Kernels,
    table: Table,
    found: Curvature,
    rows: tuple[Array, Array],
    rules: _Rules,
    counters: tuple[Array, Array],
    *,
    shape: TreeShape,
    n_trees: int,
    weighted: bool,
) -> tuple[Array, _Grown]:
    (roles, weight), (round, seed) = rows, counters
    active = (roles == COUNTED) & (weight >= NEGLIGIBLE_WEIGHT)
    gradient = found.gradient if found.tree_gradient is None else found.tree_gradient
    targets = split_targets(kernels, gradient, found.diagonal, n_trees, hash_bits(seed, _SKETCH))
    seeds = hash_bits(hash_bits(seed, _TREES), np.arange(n_trees))
    growth = Growth(targets.gradient, targets.curvature, active, rules.monotone, rules.groups, rules.settings, seeds)
    if rules.turns is not None:
        table = table._replace(n_bins=jnp.where(rules.turns.due(round), table.n_bins, 1))
    trees, leaf = grow(kernels, table, growth, shape)
    gain = jnp.minimum(trees.gain * targets.gain_unit[:, None], jnp.finfo(jnp.float32).max)
    trees, leaf = saved((trees._replace(gain=gain.astype(jnp.float32)), leaf))
    leaf_weight = None
    if weighted:
        row_weight = jnp.broadcast_to(jnp.where(active, held_fixed(weight), 0), leaf.shape)
        leaf_weight = kernels.leaf_sums(row_weight, leaf, shape.n_leaves).astype(jnp.float32)
    sums = sum_by_leaf(kernels, found, leaf, shape.n_leaves)
    return leaf, _Grown(trees, sums, leaf_weight, found.trusted, found.coupling)


def _grow(problem: Problem, site: Site, found: Curvature, round: Small) -> tuple[Array, _Grown]:
    """Each row's leaf in each of the round's trees, and the trees."""
    plan, rows = problem.plan, problem.rows
    rules = _Rules(plan.grow, plan.monotone, plan.groups, plan.turns)
    arguments = site.objective.kernels, rows.table, found, (site.roles, rows.weight), rules, (round, site.seed)
    leaf, grown = _grown(*arguments, shape=plan.shape, n_trees=plan.n_trees, weighted=plan.weighted)
    return leaf, fetched(grown)


@piece
def _monotone(trees: Structure, values: Array, curvature: Array, signs: Array) -> Array:
    return jax.vmap(enforce_monotone)(trees, values, curvature, signs)


@piece
def _held_out_slopes(
    kernels: Kernels,
    gradient: Array,
    parts: tuple[Array, Array],
    leaf: Array,
    directions: Array | None,
    *,
    n_leaves: int,
) -> Array:
    usable = (parts[0] == parts[1])[None] & jnp.isfinite(gradient)
    return kernels.leaf_sums(along(directions, jnp.where(usable, gradient, 0)), leaf, n_leaves)


def _paced(problem: Problem, carry: Carry, leaves: Leaves, values: Small) -> tuple[Small | None, Small]:
    """This round's pace for each output, and the trend that will set the next."""
    pacing, trend = problem.plan.pacing, carry.trend
    if pacing is None:
        return None, trend
    pace = pacing.pace(carry.round, trend)
    if len(values) == 1 and not problem.hooks.trains_network:
        return pace, trend

    def followed(trend: Small) -> Small:
        objective, here = leaves.site.objective, leaves.site.here
        if problem.loss_changes:
            here = problem.on_part(objective, pacing.part).read(here.scores)
        parts = problem.rows.part, pacing.part
        arguments = objective.kernels, here.gradient, parts, leaves.leaf, carry.geometry.directions
        slopes = fetched(_held_out_slopes(*arguments, n_leaves=values.shape[1]))
        return updated_trend(trend, -(slopes * values).sum(1))

    return pace, when(pacing.steered, followed, trend)


def _shares(plan: Plan, carry: Carry, rate: Small, pace: Small | None) -> Small:
    """How much of each output's leaf values is taken.

    A loss that holds a correlation and also wants the targets' units takes its first tree whole. Shrinking that means
    nothing to the correlation, which then lets later trees widen the scores only slowly.
    """
    shares = rate if pace is None else rate * pace
    if carry.jitter is None or not plan.solver.backtracks:
        return shares
    return xp.where((carry.round == 0) & is_wide(carry.jitter) & (shares > 0), 1, shares)


def _next_geometry(old: Geometry, leaves: Leaves, coupling: Small | None, values: Small, radius: Small) -> Geometry:
    """A typical step is the leaves' geometric mean, weighted by gain: neither ties nor outliers then decide it."""
    sizes, gradient, radius, coupling = held_fixed((abs(values), leaves.gradient, radius, coupling))
    gain = xp.where(sizes > 0, abs(gradient) * sizes, 0)
    shares = ratio(gain, gain.sum(1, keepdims=True))
    typical = xp.exp((shares * xp.log(xp.where(gain > 0, sizes, 1))).sum(1))
    typical = xp.where(shares.any(1) & xp.isfinite(typical), typical, old.typical_step)
    directions = old.directions if coupling is None else refined(old.directions, coupling, old.mixing, _TURN_SHARE)
    return old._replace(typical_step=typical, radius=radius, trusted=leaves.trusted, directions=directions)


def _for_the_model(values: Small, directions: Small | None, n_trees: int) -> tuple[Small, Small | None]:
    """A shared tree's leaves hold every output, so it needs no directions."""
    return (directions @ values, None) if directions is not None and n_trees == 1 else (values, directions)
