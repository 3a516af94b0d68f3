"""Boosting driven from the host, a few rounds at a time, with one compiled program for any round count."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost import rounds
from jaxboost.boosting import Setup
from jaxboost.data.dataset import Dataset
from jaxboost.diagnosis import explain_failure
from jaxboost.model import Model
from jaxboost.rounds import Carry, Problem, Report
from jaxboost.tracing import compiled, run

MOST_ROUNDS_AT_ONCE = 32
_SECONDS_AT_ONCE = 1.0  # how long progress and Ctrl-C may have to wait

Log = tuple[Report, tuple[Array, ...]]  # a round's report, and the loss's parameters after it


def _advance(problem: Problem, carry: Carry, count: Array) -> tuple[Carry, Array, Log]:
    """Run `count` rounds, or up to the first that is not healthy. Also returns how many ran."""
    one_round = jax.jit(lambda problem, carry: rounds.boost_round(problem, carry))  # traced once, used twice

    def add_round(state: tuple[Carry, Array, Log]) -> tuple[Carry, Array, Log]:
        carry, done, log = state
        carry, report = one_round(problem, carry)
        entry = report, carry.parameters
        return (
            carry,
            done + 1,
            jax.tree.map(lambda a, b: jax.lax.dynamic_update_index_in_dim(a, b, done, 0), log, entry),
        )

    shapes = one_round.eval_shape(problem, carry)[1], carry.parameters
    log = jax.tree.map(lambda a: jnp.ones((MOST_ROUNDS_AT_ONCE, *a.shape), a.dtype), shapes)
    return jax.lax.while_loop(lambda s: (s[1] < count) & s[2][0].healthy.all(), add_round, (carry, jnp.int32(0), log))


class Run:
    """One sequence of rounds on one Dataset, with everything that it has produced kept on the host."""

    def __init__(self, setup: Setup, data: Dataset, earlier: Model | None = None, raw: Array | None = None) -> None:
        """Begin at the best constant, or at the scores `raw` of an `earlier` model."""
        self.setup, self.data, self.problem, self.earlier = setup, data, setup.on(data), earlier
        if earlier is None:
            start, self.carry = run(rounds.begin, self.problem)
        else:
            start, carry = earlier.start, run(rounds.resume, self.problem, raw)
            self.carry = carry._replace(round=np.int32(earlier.n_rounds))
        self.start, self.first_parameters = jax.device_get((start, self.carry.parameters))
        self.logs: list[Log] = []
        self.n_rounds = 0
        self.pace = 1  # rounds that take about _SECONDS_AT_ONCE
        self._advance = compiled(_advance, self.problem, self.carry, donate=(1,))
        self.advance(0)  # compiles, so that the pace is timed without it, and gives an empty model its shapes

    def advance(self, count: int) -> np.ndarray:
        """Run `count` more rounds and return their losses, (count, 1 + metrics, parts)."""
        began = time.perf_counter()
        self.carry, done, log = self._advance(self.problem, self.carry, np.int32(count))
        done = int(done)
        log = jax.tree.map(lambda values: np.asarray(values)[:done].copy(), log)
        if not log[0].healthy.all():
            raise explain_failure(self.problem, self.carry, self.data)
        self.logs.append(log)
        self.n_rounds += count
        if count:
            self.pace = int(np.clip(count * _SECONDS_AT_ONCE / (time.perf_counter() - began), 1, MOST_ROUNDS_AT_ONCE))
        return log[0].losses

    def model(self, n_rounds: int | None = None) -> Model:
        """The model after `n_rounds` of this run's rounds, or after all of them."""
        reports, parameters = jax.tree.map(lambda *pieces: np.concatenate(pieces)[:n_rounds], *self.logs)
        last = [values[-1] for values in parameters] if len(reports.values) else self.first_parameters
        model = self.setup.model(self.start, last, reports)
        return _joined([model] if self.earlier is None else [self.earlier, model])


def _joined(models: list[Model]) -> Model:
    """The models' rounds end to end, with room for no more leaves than some tree has."""
    n_leaves = max(2, *(1 - int(np.min(model.trees.children, initial=-1)) - 1 for model in models))
    n_trees = max(model.trees.column.shape[1] for model in models)

    def resized(values: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
        values = np.asarray(values)[:, :, :size]
        padding = [(0, size - values.shape[2] if axis == 2 else 0) for axis in range(values.ndim)]
        values = np.pad(values, padding, constant_values=fill)
        return np.broadcast_to(values, (len(values), max(n_trees, values.shape[1]), *values.shape[2:]))

    def arrays(model: Model) -> tuple[object, np.ndarray]:
        children, *splits, count = model.trees
        fitted = (
            resized(children, n_leaves - 1, ~0),
            *(resized(a, n_leaves - 1) for a in splits),
            resized(count, n_leaves),
        )
        return type(model.trees)(*fitted), resized(model.values, n_leaves)

    trees, values = jax.tree.map(lambda *pieces: np.concatenate(pieces), *map(arrays, models))
    history = {
        name: np.concatenate([model.history.get(name, np.full(model.n_rounds, np.nan)) for model in models])
        for name in models[-1].history
    }
    return models[-1].replace(trees=trees, values=values, history=history)
