"""Keeping predictions where the loss is defined.

Training never leaves the domain of a loss such as `(log1p(raw) - log1p(y)) ** 2`. But a new row's leaves can add up to
a score that no training row has, and so to one past the domain's edge. It is then held to the training rows' range.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.boosting import rounds
from jaxboost.boosting.rounds import Carry, Problem
from jaxboost.compiler.tracing import run
from jaxboost.data.dataset import TRAIN, Dataset
from jaxboost.model.model import Model
from jaxboost.objective.derivatives import RowObjective
from jaxboost.objective.landscape import spread_rows
from jaxboost.parallel.placement import own_share
from jaxboost.parallel.sharded import laid_out

_MARGIN = 0.1  # of the training range; an edge that is further from it than this is taken to be out of reach
_ROWS_TRIED = 32
_PARTIAL = {"log", "log1p", "sqrt", "rsqrt", "pow", "asin", "acos", "acosh", "atanh", "erf_inv"}  # NaN for some numbers


def with_bounds(model: Model, problem: Problem, data: Dataset) -> Model:
    """The model, with `bounds` on each side where its training scores come near the edge of the loss's domain."""
    objective, rows, start = problem.objective, data.rows, np.asarray(model.start, np.float64)
    if model.inverse_link or rows.offset is not None or objective.couples_rows or not objective.function.uses(_PARTIAL):
        return model

    def undefined_at(ends: np.ndarray) -> np.ndarray:
        return np.asarray(run(_undefined, problem, *(each.astype(data.layout.dtype) for each in (start, ends))))

    # The furthest that any row could reach is known without a pass over the rows, and usually settles it.
    reach = start + np.stack([model.values.min(2).sum(0), model.values.max(2).sum(0)])
    if not undefined_at(reach).any():
        return model
    trained = (own_share(rows.weight) > 0) & (own_share(rows.part) == TRAIN)
    raw = model.forest.scores(own_share(rows.table.bins))
    own = raw.min(1, where=trained, initial=np.inf), raw.max(1, where=trained, initial=-np.inf)
    lows, highs = zip(*data.processes.share(own), strict=True)
    ends, outward = np.stack([np.min(lows, 0), np.max(highs, 0)]), np.array([[-1], [1]])
    near = undefined_at(ends + outward * _MARGIN * (ends[1] - ends[0]))
    return model.replace(bounds=np.where(near, ends, outward * np.inf)) if near.any() else model


def _undefined(problem: Problem, start: Array, ends: Array) -> Array:
    """For each of `ends`, (2, K), whether the loss is NaN in some row when that one output moves there."""
    objective = rounds.training_objective(problem, problem.objective.parameters)
    assert isinstance(objective, RowObjective)
    sample = objective.take(spread_rows(_ROWS_TRIED, problem.rows.n_train))

    def one(place: Array) -> Array:
        scores = jnp.where(jnp.arange(len(start)) == place % len(start), ends.ravel()[place], start)
        return jnp.isnan(sample.terms(jnp.tile(scores[:, None], _ROWS_TRIED))).any()

    return laid_out(problem.objective.kernels, jax.lax.map(one, jnp.arange(ends.size)).reshape(ends.shape))


def bounded_losses(problem: Problem, carry: Carry) -> Array:
    """A round's losses with every score held to the training rows' range."""
    trained = problem.rows.training_weight[None] > 0
    low = carry.raw.min(1, keepdims=True, where=trained, initial=jnp.inf)
    high = carry.raw.max(1, keepdims=True, where=trained, initial=-jnp.inf)
    return laid_out(problem.objective.kernels, rounds.evaluate(problem, carry.raw.clip(low, high), carry.yardstick))
