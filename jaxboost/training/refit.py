"""Refitting all of a model's leaves together, with its splits held fixed."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.boosting import rounds
from jaxboost.boosting.config import Config
from jaxboost.boosting.core import precision_of, set_up
from jaxboost.boosting.diagnosis import explain_failure
from jaxboost.compiler.tracing import run
from jaxboost.data.dataset import Dataset
from jaxboost.kernels.interface import Structure
from jaxboost.loss import LossLike
from jaxboost.model.model import Model
from jaxboost.objective.solvers import Optimizer
from jaxboost.objective.solvers.optimizer import minimise
from jaxboost.training.bounds import with_bounds
from jaxboost.training.continuing import class_codes, continued_config
from jaxboost.training.fit import default_loss
from jaxboost.trees.monotone import enforce_monotone


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Ensemble:
    trees: Structure
    leaf: Array  # (rounds, T, rows)
    values: Array  # (rounds, K, L)
    start: Array


def refit(
    model: Model,
    X: Any,
    y: Any,
    loss: LossLike | None = None,
    *,
    optimizer: Any = None,
    steps: int = 50,
    sample_weight: Any = None,
    offset: Any = None,
    group: Any = None,
    monotone_constraints: Any = None,
) -> Model:
    """Move the start and every leaf value together to lower `loss` on these rows.

    With many leaves this can overfit, and `steps` is what holds it back.

    Args:
        model: The model whose splits are kept and whose values are the starting point.
        X: The rows, as for `fit`.
        y: Their targets, or the labels of a classifier's model.
        loss: By default, the model's own.
        optimizer: Any optax optimizer; by default L-BFGS. It sees values in units of a typical leaf, so that a rate
            such as `optax.adam(0.05)` suits any loss.
        steps: The optimizer's steps. The best point that it visits is kept.
        sample_weight: Relative weights.
        offset: Added to the scores.
        group: Each row's group label.
        monotone_constraints: As for `fit`. By default, the model's own; an empty list lifts them.

    Examples:
        >>> X = np.linspace(0, 1, 200)[:, None]
        >>> model = jaxboost.fit(X, X[:, 0], n_estimators=10)
        >>> shifted = refit(model, X, X[:, 0] + 1)
        >>> shifted.predict(X).mean().round(2)
        np.float64(1.5)
    """
    import optax

    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model, such as an estimator's model_, not {model!r}.")
    solver = optax.lbfgs() if optimizer is None else optimizer
    if isinstance(solver, str):
        raise TypeError(f"optimizer must be an optax optimizer, such as optax.adam(0.05), not {solver!r}.")
    config = Config(leaf_solver=solver, leaf_steps=steps, monotone_constraints=monotone_constraints)
    config, y = continued_config(config, model), class_codes(model, y, sample_weight)
    data = Dataset(X, y, sample_weight=sample_weight, offset=offset, group=group, binner=model.binner)
    with precision_of(data):
        setup, dtype = set_up(data, default_loss(loss, model), config, {}), data.layout.dtype
        leaf = model.forest.leaves(np.asarray(data.rows.table.bins))
        ensemble = _Ensemble(model.trees, leaf, np.array(model.values, dtype), np.array(model.start, dtype))  # type: ignore[arg-type]
        values, start, carry, healthy = run(_refit, setup.on(data), ensemble)
        if not healthy:
            raise explain_failure(setup.on(data), carry, data)
        fitted = {"values": np.asarray(values), "start": np.asarray(start), "loss": setup.loss(carry.yardstick)}
        model = model.replace(**fitted, history={}, bounds=None, link=model.link if loss is None else None)
        model = model.replace(constraints=setup.constraints.as_settings())
        return with_bounds(model, setup.on(data), data)


def _refit(problem: rounds.Problem, ensemble: _Ensemble) -> tuple[Array, Array, rounds.Carry, Array]:
    kernels, rows, solver = problem.objective.kernels, problem.rows, problem.plan.solver
    assert isinstance(solver, Optimizer)
    zeros = jnp.zeros((len(ensemble.start), len(rows.weight)), ensemble.start.dtype)

    def summed(values: Array) -> Array:
        add = jax.checkpoint(lambda total, each: (total + kernels.leaf_values(*each), None))
        return jax.lax.scan(add, zeros, (values, ensemble.leaf))[0]

    raw = summed(ensemble.values) + ensemble.start[:, None] + (0 if rows.offset is None else rows.offset)
    carry = rounds.resume(problem, raw)
    objective = rounds.training_objective(problem, carry.yardstick)
    before, slopes = objective.terms(raw), jnp.abs(objective.gradient(raw)).sum(1)

    n_rounds, _, n_leaves = ensemble.values.shape
    weights = jax.lax.map(lambda leaf: kernels.leaf_sums(zeros + objective.weight[None], leaf, n_leaves), ensemble.leaf)
    typical = (jnp.abs(ensemble.values) * weights).sum((0, 2)) / weights.sum((0, 2))
    unit = jnp.where(typical > 0, typical, 1)[None, :, None]

    def moves(point: Array) -> tuple[Array, Array]:  # the last row moves the start, as far as all the trees could
        return point[:-1] * unit, (point[-1:] * unit)[0, :, 0] * max(n_rounds, 1) ** 0.5

    def change(point: Array) -> Array:
        values, start = moves(point)
        scale = (slopes * unit[0, :, 0]).sum()
        return kernels.row_sums(objective.terms(raw + summed(values) + start[:, None]) - before) / scale

    origin = jnp.zeros((n_rounds + 1, *ensemble.values.shape[1:]), raw.dtype)
    values, start = moves(minimise(change, origin, solver.optimizer, solver.steps))
    values += ensemble.values
    if problem.plan.monotone is not None:
        trees = jax.tree.map(lambda a: jnp.broadcast_to(a, (*values.shape[:2], *a.shape[2:])), ensemble.trees)
        values = jax.vmap(jax.vmap(enforce_monotone), (0, 0, 0, None))(trees, values, weights, problem.plan.monotone)
    return values, ensemble.start + start, carry, jnp.isfinite(before.sum() + slopes.sum())
