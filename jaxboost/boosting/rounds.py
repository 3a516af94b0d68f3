"""One round of gradient boosting, and the start that precedes the first. Pure functions of arrays."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxboost.boosting.pacing import updated_trend
from jaxboost.boosting.plan import Plan
from jaxboost.compiler.hints import computed_once, varying_with
from jaxboost.data.dataset import HELD_OUT, TRAIN, Rows
from jaxboost.kernels.hashing import hash_bits, hash_uniform
from jaxboost.kernels.interface import Growth, Structure
from jaxboost.objective.binding import Hooks
from jaxboost.objective.curvature import safe_curvature, unit_curvature
from jaxboost.objective.derivatives import Objective
from jaxboost.objective.newton import update_learned
from jaxboost.objective.solvers import SOLVERS, Leaves
from jaxboost.objective.solvers.leaves import SAVED
from jaxboost.objective.start import best_constant
from jaxboost.trees.grow import grow
from jaxboost.trees.monotone import enforce_monotone
from jaxboost.trees.sketch import split_targets

_SAMPLING, _TREES, _PROBES, _ADAPT, _BLUR, _SKETCH = range(6)  # independent streams of random numbers
_NEGLIGIBLE = 1e-6  # of the mean weight
_BLUR_WIDTH = 0.25  # of the mean leaf value so far


class Problem(NamedTuple):
    """What stays the same from round to round."""

    rows: Rows
    objective: Objective
    hooks: Hooks
    metrics: tuple[Objective, ...]
    plan: Plan


class Carry(NamedTuple):
    """What changes."""

    raw: Array  # (K, rows) scores, offsets included
    round: Array
    parameters: tuple[Array, ...]  # the loss's leaves
    yardstick: tuple[Array, ...]  # the leaves that losses are reported under: they learn, but do not adapt
    reach: Array  # (K,) the size of the last round's leaf values
    travelled: Array  # (K,) the sum of all rounds' reaches
    trend: Array | None  # for pacing


class Report(NamedTuple):
    """What a round adds to the model."""

    trees: Structure  # (T, ...)
    values: Array  # (K, L) shrunk by the learning rate
    losses: Array  # (1 + metrics, parts) after the round
    pace: Array | None  # (K,)
    healthy: Array  # whether the gradients and the training loss were finite


def training_objective(problem: Problem, parameters: tuple[Array, ...]) -> Objective:
    weight = problem.rows.training_weight
    return problem.objective.replace(parameters=parameters, weight=weight, guarded=weight > 0)


def _seed(problem: Problem, round: Array, stream: int) -> Array:
    return hash_bits(hash_bits(hash_bits(problem.plan.seed, stream), round), 0)


def _adapted(problem: Problem, parameters: tuple[Array, ...], raw: Array, round: Array) -> tuple[Array, ...]:
    rows, adapt = problem.rows, problem.hooks.adapt
    if adapt is None:
        return parameters
    return adapt(parameters, raw, rows.y, round, _seed(problem, round, _ADAPT), rows.training_weight)


def evaluate(problem: Problem, raw: Array, yardstick: tuple[Array, ...]) -> Array:
    """The mean loss and each metric on each part of the rows."""
    objectives = problem.objective.replace(parameters=yardstick), *problem.metrics
    rows, n_parts = problem.rows, problem.plan.n_parts
    return jnp.stack([each.replace(guarded=rows.weight > 0).part_means(raw, rows.part, n_parts) for each in objectives])


def resume(problem: Problem, raw: Array) -> Carry:
    """Begin boosting at the given scores."""
    parameters, zeros = problem.objective.parameters, jnp.zeros(len(raw), raw.dtype)
    trend = None if problem.plan.pacing is None else jnp.stack([zeros, zeros])
    return Carry(raw, jnp.int32(0), parameters, _adapted(problem, parameters, raw, jnp.int32(0)), zeros, zeros, trend)


def begin(problem: Problem) -> tuple[Array, Carry]:
    """Find the constant that minimises the loss, and begin boosting there."""
    rows, hooks, parameters = problem.rows, problem.hooks, problem.objective.parameters
    offset = jnp.zeros((len(problem.plan.rate_at(jnp.int32(0))), len(rows.weight)), rows.weight.dtype)
    offset = offset if rows.offset is None else offset + rows.offset
    constant = offset[:, 0] * 0

    def refine(_: int, state: tuple[Array, tuple[Array, ...]]) -> tuple[Array, tuple[Array, ...]]:
        adapted = _adapted(problem, state[1], offset + state[0][:, None], jnp.int32(0))
        constant, fitted = best_constant(training_objective(problem, adapted), offset, rows.n_train, hooks.learned)
        return constant, _with_learned(problem, state[1], fitted)

    if hooks.start is not None and rows.offset is None:
        constant = hooks.start(parameters, rows.y, rows.training_weight)
    elif hooks.adapt is None:
        constant, parameters = refine(0, (constant, parameters))
    else:  # the loss depends on the constant, and the constant on the loss
        constant, parameters = jax.lax.fori_loop(0, 3, refine, (constant, parameters))
    problem = problem._replace(objective=problem.objective.replace(parameters=parameters))
    return constant, resume(problem, offset + constant[:, None])


def boost_round(problem: Problem, carry: Carry) -> tuple[Carry, Report]:
    """Let the loss adapt, grow trees on its gradients, solve for their leaves, and add them to the scores."""
    plan, kernels, round = problem.plan, problem.objective.kernels, carry.round
    problem = _unhoisted(problem, round)
    whole = training_objective(problem, _adapted(problem, carry.parameters, carry.raw, round))
    objective, raw = _sampled(problem, whole, round), _blurred(problem, carry)

    gradient = computed_once(objective.gradient(raw))
    curvature, trusted = _curvature(problem, objective, raw, gradient, round)
    trees, leaf = _grow(problem, gradient, curvature, objective.weight > 0, round)

    gradients, curvatures = (kernels.leaf_sums(each, leaf, plan.shape.n_leaves) for each in (gradient, curvature))
    ridge = plan.reg_lambda * curvatures.sum(1, keepdims=True) / jnp.maximum(trees.count[0].sum(), 1)
    leaves = Leaves(objective, raw, leaf, gradients, curvatures, ridge, trusted, carry.reach, plan.rate_at(round))
    values = jnp.where(jnp.isfinite(gradients).all(), plan.solver(leaves), 0)
    if plan.monotone is not None:
        values = jax.vmap(enforce_monotone)(trees, values, curvatures, plan.monotone)

    pace, trend = _paced(problem, carry, leaves, values)
    shrunk = computed_once(values * (leaves.rate if pace is None else leaves.rate * pace)[:, None])
    raw = carry.raw + kernels.leaf_values(shrunk, leaf)
    parameters = update_learned(whole, raw, problem.hooks.learned, leaves.rate.mean())
    yardstick = _with_learned(problem, carry.yardstick, parameters)
    losses = evaluate(problem, raw, yardstick)

    healthy = jnp.isfinite(gradients).all() & jnp.isfinite(losses[0, TRAIN])
    reach = jax.lax.stop_gradient(leaves.typical(values))
    reaches = jnp.where(reach > 0, reach, carry.reach), carry.travelled + reach
    return Carry(raw, round + 1, parameters, yardstick, *reaches, trend), Report(trees, shrunk, losses, pace, healthy)


def _unhoisted(problem: Problem, round: Array) -> Problem:
    rows = problem.rows
    y, weight, part = varying_with(round, (rows.y, rows.weight, rows.part))
    objective = problem.objective.replace(y=y, weight=weight)
    return problem._replace(rows=rows._replace(y=y, weight=weight, part=part), objective=objective)


def _with_learned(problem: Problem, old: tuple[Array, ...], new: tuple[Array, ...]) -> tuple[Array, ...]:
    """The `old` parameters, but for the learned ones."""
    return tuple(b if learned else a for a, b, learned in zip(old, new, problem.hooks.learned, strict=True))


def _curvature(
    problem: Problem, objective: Objective, raw: Array, gradient: Array, round: Array
) -> tuple[Array, Array]:
    if problem.plan.solver is SOLVERS["shared_step"]:  # Gradient_Boost fits least-squares trees
        return unit_curvature(objective, raw)
    return safe_curvature(objective, raw, gradient, _seed(problem, round, _PROBES))


def _paced(problem: Problem, carry: Carry, leaves: Leaves, values: Array) -> tuple[Array | None, Array | None]:
    """This round's pace for each output, and the trend that will set the next."""
    rows, pacing, trend = problem.rows, problem.plan.pacing, carry.trend
    if pacing is None or trend is None:
        return None, None
    weight = jnp.where(rows.part == HELD_OUT, rows.weight, 0)
    slopes = leaves.sums(leaves.objective.replace(weight=weight, guarded=weight > 0).gradient(leaves.raw))
    return pacing.pace(carry.round, trend), updated_trend(trend, -(slopes * values).sum(1))


def _sampled(problem: Problem, objective: Objective, round: Array) -> Objective:
    rows = problem.rows
    unit = varying_with(round, jnp.arange(len(rows.weight)) if rows.group is None else rows.group)
    drawn = hash_uniform(_seed(problem, round, _SAMPLING), unit) < problem.plan.subsample
    # A row of next to no weight is left out like one of none, so that it cannot fill a leaf. It keeps its derivative.
    weight = objective.weight - jax.lax.stop_gradient(jnp.where(objective.weight < _NEGLIGIBLE, objective.weight, 0))
    return objective.replace(weight=jnp.where(drawn, weight, 0))


def _blurred(problem: Problem, carry: Carry) -> Array:
    """The scores at which a round evaluates the loss.

    Shrunk steps approach a kink without ever crossing it. Where many rows share that kink, as tied targets do, their
    gradients never change and the same useless tree is grown forever. A little noise lets them be seen from both sides.
    """
    if not problem.objective.straight or problem.plan.solver is not SOLVERS["auto"]:
        return carry.raw
    noise = hash_uniform(_seed(problem, carry.round, _BLUR), jnp.arange(carry.raw.shape[1])) * 2 - 1
    width = _BLUR_WIDTH * carry.travelled / jnp.maximum(carry.round, 1)
    return carry.raw + width[:, None] * noise[None].astype(width.dtype)


def _grow(problem: Problem, gradient: Array, curvature: Array, active: Array, round: Array) -> tuple[Structure, Array]:
    plan, kernels = problem.plan, problem.objective.kernels
    targets = split_targets(kernels, gradient, curvature, plan.n_trees, _seed(problem, round, _SKETCH))
    seeds = hash_bits(_seed(problem, round, _TREES), jnp.arange(plan.n_trees))
    growth = Growth(targets.gradient, targets.curvature, active, plan.monotone, plan.groups, plan.grow, seeds)
    table = problem.rows.table
    if plan.turns is not None:
        table = table._replace(n_bins=jnp.where(plan.turns.due(round), table.n_bins, 1))
    trees, leaf = grow(kernels, table, growth, plan.shape)
    gain = jnp.minimum(trees.gain * targets.gain_unit[:, None], jnp.finfo(jnp.float32).max)
    grown = trees._replace(gain=gain.astype(jnp.float32)), leaf
    return jax.tree.map(lambda array: checkpoint_name(array, SAVED), grown)
