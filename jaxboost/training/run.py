"""Boosting driven from the host, a few rounds at a time, with one compiled program for any round count."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxboost.boosting import rounds
from jaxboost.boosting.core import Setup, begin, settled
from jaxboost.boosting.diagnosis import explain_failure
from jaxboost.boosting.rounds import Carry, Problem, Report
from jaxboost.compiler.tracing import compiled, run
from jaxboost.data.dataset import Dataset
from jaxboost.kernels.memory import explain_exhaustion, release_freed_memory
from jaxboost.model.model import Model, joined
from jaxboost.parallel.placement import from_own_share, own_share
from jaxboost.parallel.sharded import split_along
from jaxboost.training.bounds import bounded_losses

MOST_ROUNDS_AT_ONCE = 32
_MANY_ROWS = 500_000

Log = tuple[Report, tuple[Array, ...]]  # a round's report, and the loss's parameters after it


def _advance(problem: Problem, carry: Carry, count: Array) -> tuple[Carry, Array, Log]:
    """Run `count` rounds, or up to the first that is not healthy or has a loss of NaN. Also returns how many ran."""
    one_round = jax.jit(lambda problem, carry: rounds.boost_round(problem, carry))  # traced once, used twice

    def add_round(state: tuple[Carry, Array, Log]) -> tuple[Carry, Array, Log]:
        carry, done, log = state
        carry, report = settled(problem, *one_round(problem, carry))
        entry = report, carry.parameters
        return (
            carry,
            done + 1,
            jax.tree.map(lambda a, b: jax.lax.dynamic_update_index_in_dim(a, b, done, 0), log, entry),
        )

    def goes_on(state: tuple[Carry, Array, Log]) -> Array:
        _, done, (reports, _) = state
        return (done < count) & reports.healthy.all() & ~jnp.isnan(reports.losses[:, 0]).any()

    shapes = one_round.eval_shape(problem, carry)[1], carry.parameters
    log = jax.tree.map(lambda a: jnp.ones((MOST_ROUNDS_AT_ONCE, *a.shape), a.dtype), shapes)
    return settled(problem, *jax.lax.while_loop(goes_on, add_round, (carry, jnp.int32(0), log)))


def _compile_side_by_side(problem: Problem) -> None:
    """Fill JAX's caches for `begin` and `_advance` at once, since compiling either leaves cores idle."""
    if any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(problem)):
        return  # as on a mesh: `_advance` is compiled for the carry's devices, which only running `begin` tells
    first = compiled(begin, problem).lower(problem)
    carry = first.out_info[0]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(jax.enable_x64(jax.enable_x64.value)(first.compile))  # an error recurs when it is called
        compiled(_advance, problem, carry, donate=(1,)).lower(problem, carry, np.int32(0)).compile()


def _continue(problem: Problem, raw: Array, round: Array) -> Carry:
    return settled(problem, rounds.resume(problem, raw)._replace(round=round))[0]


def scores_of(model: Model, data: Dataset) -> np.ndarray:
    """A model's scores, offsets included, for this process's share of the rows: (outputs, rows)."""
    rows = data.rows
    raw = np.asarray(model.forest.scores(own_share(rows.table.bins)))
    if rows.offset is not None:
        raw += own_share(rows.offset)
    return raw.astype(data.layout.dtype)


class Run:
    """One sequence of rounds on one Dataset, with everything that it has produced kept on the host."""

    def __init__(
        self, setup: Setup, data: Dataset, earlier: Model | None = None, raw: np.ndarray | None = None
    ) -> None:
        """Begin at the best constant, or go on from an `earlier` model, whose `scores_of` are `raw`."""
        self.setup, self.data, self.problem, self.earlier = setup, data, setup.on(data), earlier
        self.carry: Carry
        with explain_exhaustion("Training", self.problem):
            if raw is None:
                _compile_side_by_side(self.problem)
            if data.n_rows >= _MANY_ROWS:
                release_freed_memory()
            self.carry, start = run(begin, self.problem) if raw is None else self._continued(raw)
            self.start, self.first_parameters = jax.tree.map(np.array, (start, self.carry.parameters))
        self.logs: list[Log] = []
        self.n_rounds = 0
        self._advance = compiled(_advance, self.problem, self.carry, donate=(1,))
        self.advance(0)  # compiles, so that rounds are timed without it, and gives an empty model its shapes

    def _continued(self, raw: Any) -> tuple[Carry, Any]:
        assert self.earlier is not None
        if (mesh := self.data.layout.mesh) is not None:
            raw = from_own_share(raw, NamedSharding(mesh, split_along(1)), (len(raw), len(self.data.rows.weight)))
        return run(_continue, self.problem, raw, np.int32(self.earlier.n_rounds)), self.earlier.start

    def advance(self, count: int) -> np.ndarray:
        """Run `count` more rounds, at most MOST_ROUNDS_AT_ONCE. Returns their losses, (count, 1 + metrics, parts)."""
        end = self.n_rounds + count
        losses = [self._advance_up_to(count)]
        while self.n_rounds < end:
            losses.append(self._advance_up_to(end - self.n_rounds))
        return np.concatenate(losses)

    def _advance_up_to(self, count: int) -> np.ndarray:
        arguments = self.problem, self.carry, np.int32(count)
        with explain_exhaustion("Training", arguments, self._advance):
            self.carry, done, log = self._advance(*arguments)
            done = int(done)
        log = jax.tree.map(lambda values: np.asarray(values)[:done].copy(), log)
        if not log[0].healthy.all():
            raise explain_failure(self.problem, self.carry, self.data)
        if np.isnan(log[0].losses[:, 0]).any() and self.problem.rows.offset is None:
            log[0].losses[-1] = run(bounded_losses, self.problem, self.carry)
        self.logs.append(log)
        self.n_rounds += done
        return log[0].losses

    @property
    def losses(self) -> np.ndarray:
        """What `advance` has returned so far, end to end."""
        return np.concatenate([report.losses for report, _ in self.logs])

    @property
    def paces(self) -> np.ndarray:
        """Each round's multiple of the learning rate for each output, if the plan has pacing."""
        return np.concatenate([np.asarray(report.pace) for report, _ in self.logs])

    def model(self, n_rounds: int | None = None) -> Model:
        """The model after `n_rounds` of this run's rounds, or after all of them."""
        reports, parameters = jax.tree.map(lambda values: values[:n_rounds], self._whole_log())
        last = [values[-1] for values in parameters] if len(reports.values) else self.first_parameters
        model = self.setup.model(self.start, last, reports)
        return joined([model] if self.earlier is None else [self.earlier, model])

    def state(self) -> dict[str, np.ndarray]:
        """All that has changed since the run began, with this process's share of the rows' scores."""
        return _named({"carry": jax.tree.map(own_share, self.carry), "log": self._whole_log()})

    def restore(self, state: dict[str, np.ndarray]) -> None:
        """Take up the `state` of a run that began as this one did."""
        now = {"carry": self.carry, "log": self.logs[0]}
        if (names := list(_named(now))) != list(state):
            raise ValueError("The checkpoint is from another version of jaxboost. Delete it to start afresh.")
        saved = jax.tree.unflatten(jax.tree.structure(now), [state[name] for name in names])
        self.carry = jax.tree.map(_placed_like, self.carry, saved["carry"])
        self.logs, self.n_rounds = [saved["log"]], len(saved["log"][0].values)

    def _whole_log(self) -> Log:
        return jax.tree.map(lambda *pieces: np.concatenate(pieces), *self.logs)


def _named(tree: object) -> dict[str, np.ndarray]:
    return {jax.tree_util.keystr(path, simple=True, separator="/"): a for path, a in jax.tree.leaves_with_path(tree)}


def _placed_like(old: Array, share: np.ndarray) -> Array:
    # The copy is the device's own, which the next rounds may overwrite.
    return jnp.copy(from_own_share(share, old.sharding, old.shape) if old.committed else share)
