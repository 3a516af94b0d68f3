"""Refitting all of a model's leaves together, with its splits held fixed."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.boosting.config import Config
from jaxboost.boosting.diagnosis import explain_failure
from jaxboost.boosting.setup import precision_of
from jaxboost.boosting.state import Carry, Problem
from jaxboost.compiler.programs import Small, run
from jaxboost.data.dataset import TRAIN, Dataset
from jaxboost.data.table import binned_rows
from jaxboost.kernels.interface import Structure
from jaxboost.loss import LossLike
from jaxboost.model.model import Model
from jaxboost.objective.directions import along, moves
from jaxboost.objective.optimizers import Optimizer, minimise
from jaxboost.training.continuing import class_codes, continued_config
from jaxboost.training.fit import default_loss
from jaxboost.training.origin import Origin
from jaxboost.trees.monotone import enforce_monotone


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Ensemble:
    trees: Structure
    leaf: Small  # (rounds, T, rows)
    values: Small  # (rounds, K, L)
    directions: Small | None
    optimizer: Any = field(metadata={"static": True})
    steps: int = field(metadata={"static": True})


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
        optimizer: Any optax optimizer; by default L-BFGS, or Adam for a loss on ranks. It sees values in units of a
            typical leaf, so that a rate such as `optax.adam(0.05)` suits any loss.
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
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model, such as an estimator's model_, not {model!r}.")
    solver = _default_optimizer(value_jumps=False) if optimizer is None else optimizer
    if isinstance(solver, str):
        raise TypeError(f"optimizer must be an optax optimizer, such as optax.adam(0.05), not {solver!r}.")
    config = Config(leaf_solver=solver, leaf_steps=steps, monotone_constraints=monotone_constraints)
    config = config.replace(leaf_solver="auto")  # the optimizer has been checked, and grows no trees
    config, y = continued_config(config, model), class_codes(model, y, sample_weight)
    data = Dataset(X, y, sample_weight=sample_weight, offset=offset, group=group, binner=model.binner)
    origin = Origin.of(data, default_loss(loss, model), config, {}, model)
    data, setup, forest = origin.data, origin.setup, model.forest
    if optimizer is None and origin.start.geometry.jumps:
        solver = _default_optimizer(value_jumps=True)
    with precision_of(data):
        problem, carry, dtype = setup.on(data), origin.carry(), data.layout.dtype
        if not np.isfinite(np.asarray(carry.reading.gradient)).all():
            raise explain_failure(problem, carry, data)
        leaf = forest.leaves(model.with_added(binned_rows(data.rows.table)))
        directions = None if forest.directions is None else np.asarray(forest.directions, dtype)
        ensemble = _Ensemble(forest.trees, leaf, np.array(forest.values, dtype), directions, solver, steps)
        values, shift = map(np.asarray, run(_refit, problem, carry, ensemble))
    return model.replace(
        forest=forest.replace(values=values, start=np.asarray(forest.start, dtype) + shift),
        loss=setup.loss(carry.reference),
        history={},
        link=model.link if loss is None else None,
        bounds=model.bounds if loss is None else None,
        constraints=setup.constraints.as_settings(),
    )


@functools.cache
def _default_optimizer(*, value_jumps: bool) -> Optimizer:
    """Compiled code is keyed on the object. A line search finds no step where the value jumps, and Adam makes none."""
    import optax

    return optax.adam(0.05) if value_jumps else optax.lbfgs()


def _refit(problem: Problem, carry: Carry, ensemble: _Ensemble) -> tuple[Array, Array]:
    """The new leaf values, and how far the start moves."""
    objective = problem.on_part(carry.applied_to(problem.objective), TRAIN).replace(parameters=carry.reference)
    kernels, here = objective.kernels, objective.read(carry.reading.scores)
    n_rounds, _, n_leaves = ensemble.values.shape

    def summed(values: Array) -> Array:
        def add_round(total: Array, round: tuple[Array, Array, Array | None]) -> tuple[Array, None]:
            return total + moves(round[2], kernels.leaf_values(*round[:2])), None

        return jax.lax.scan(add_round, jnp.zeros_like(here.scores), (values, ensemble.leaf, ensemble.directions))[0]

    def by_leaf(gradient: Array) -> Array:
        """The transpose of `summed`, which autodiff would make a scatter."""

        def of_round(round: tuple[Array, Array | None]) -> Array:
            return kernels.leaf_sums(along(round[1], gradient), round[0], n_leaves)

        return jax.lax.map(of_round, (ensemble.leaf, ensemble.directions))

    row_weight = jnp.broadcast_to(objective.weight, here.scores.shape)
    weights = jax.lax.map(lambda leaf: kernels.leaf_sums(row_weight, leaf, n_leaves), ensemble.leaf)
    typical = (jnp.abs(ensemble.values) * weights).sum((0, 2)) / weights.sum((0, 2))
    unit = jnp.where(typical > 0, typical, 1)
    last_directions = None if ensemble.directions is None else ensemble.directions[-1]
    scale = jnp.abs(along(last_directions, here.gradient)).sum(1) @ unit

    def changes(point: Array) -> tuple[Array, Array]:
        """The last row of a point moves the start, as far as all the trees could."""
        shift = moves(last_directions, point[-1, :, :1] * unit[:, None])[:, 0] * max(n_rounds, 1) ** 0.5
        return point[:-1] * unit[:, None], shift

    def rise(point: Array) -> tuple[Array, Array]:
        (values, shift), pull_back = jax.vjp(changes, point)
        there = objective.read(here.scores + summed(values) + shift[:, None])
        gradient = there.gradient / scale
        (by_point,) = pull_back((by_leaf(gradient), kernels.row_sums(gradient)))
        return kernels.row_sums(there.values - here.values) / scale, by_point

    origin = jnp.zeros((n_rounds + 1, *ensemble.values.shape[1:]), here.scores.dtype)
    values, shift = changes(minimise(rise, origin, ensemble.optimizer, ensemble.steps))
    values += ensemble.values
    if problem.plan.monotone is not None:
        trees = jax.tree.map(lambda a: jnp.broadcast_to(a, (*values.shape[:2], *a.shape[2:])), ensemble.trees)
        values = jax.vmap(jax.vmap(enforce_monotone), (0, 0, 0, None))(trees, values, weights, problem.plan.monotone)
    return values, shift
