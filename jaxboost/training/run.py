"""One sequence of rounds, a few at a time, with everything that it has produced kept on the host."""

import functools
import operator
import weakref
from collections.abc import Callable
from itertools import compress
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Wrapped

from jaxboost.boosting.diagnosis import explain_failure
from jaxboost.boosting.driving import host_can_drive, inlining_pays, settled
from jaxboost.boosting.rounds import boost_round
from jaxboost.boosting.setup import forest_of
from jaxboost.boosting.state import Carry, Problem, Report
from jaxboost.compiler.programs import Small, fetched, from_host, program
from jaxboost.kernels.memory import array_bytes, explain_exhaustion, return_freed_memory
from jaxboost.model.model import Model
from jaxboost.objective.learned import as_vector, with_vector
from jaxboost.objective.seam import Parameters
from jaxboost.parallel.placement import from_own_share, own_share
from jaxboost.training.host_metrics import fill_host_metrics, host_scorers
from jaxboost.training.origin import Origin
from jaxboost.trees.forest import Forest

T = TypeVar("T")

MOST_ROUNDS_AT_ONCE = 32
_BYTES_WORTH_RETURNING = 2**24  # of rows; a smaller fit has freed too little to repay a walk of the heap
_compiled: weakref.WeakSet[Wrapped] = weakref.WeakSet()


class Record(NamedTuple):
    """What some rounds leave beside their trees. Each array has a first axis for the rounds."""

    losses: np.ndarray  # (1 + metrics, parts)
    steady: np.ndarray  # the same in float64, with the loss summed from its changes: what early stopping follows
    undefined: np.ndarray  # (parts,) as in `Report`
    paces: np.ndarray | None


class Fields(NamedTuple):
    """The fields of a loss that adapts or learns, after one round."""

    parameters: Parameters
    validated: Small | None  # the learned ones, as the reported losses used them


class _Entry(NamedTuple):
    report: Report
    fields: Fields | None


def _one_round(problem: Problem, carry: Carry) -> tuple[Carry, _Entry]:
    carry, report = boost_round(problem, carry)
    hooks = problem.hooks
    if not hooks.change_parameters:
        return carry, _Entry(report, None)
    validated = as_vector(fetched(carry.reference), hooks.learned) if any(hooks.learned) else None
    return carry, _Entry(report, Fields(fetched(carry.parameters), validated))


def _rounds_from_host(problem: Problem, carry: Carry, count: int) -> tuple[Carry, _Entry]:
    """Run `count` rounds, or up to the first that is not healthy."""
    entries: list[_Entry] = []
    with from_host():
        carry = carry.ready()
        while len(entries) < count and (not entries or entries[-1].report.healthy):
            carry, entry = _one_round(problem, carry)
            entries.append(entry)
    return carry, jax.tree.map(lambda *each: np.array(each), *entries)


def _rounds_inlined(problem: Problem, carry: Carry, count: Array) -> tuple[Carry, Array, _Entry]:
    """The same as one program, for any count up to MOST_ROUNDS_AT_ONCE. Also returns how many ran."""
    one_round = jax.jit(lambda problem, carry: _one_round(problem, carry))  # traced once, used twice

    def add_round(state: tuple[Carry, Array, _Entry]) -> tuple[Carry, Array, _Entry]:
        carry, done, log = state
        carry, entry = settled(problem, one_round(problem, carry))
        return (
            carry,
            done + 1,
            jax.tree.map(lambda a, b: jax.lax.dynamic_update_index_in_dim(a, b, done, 0), log, entry),
        )

    def goes_on(state: tuple[Carry, Array, _Entry]) -> Array:
        _, done, log = state
        return (done < count) & log.report.healthy.all()

    shapes = one_round.eval_shape(problem, carry)[1]
    log = jax.tree.map(lambda a: jnp.ones((MOST_ROUNDS_AT_ONCE, *a.shape), a.dtype), shapes)
    return settled(problem, jax.lax.while_loop(goes_on, add_round, (carry, jnp.int32(0), log)))


class Run:
    """Rounds on one Dataset. `likely_rounds` counts those of all the runs that can share its compiled code."""

    def __init__(self, origin: Origin, likely_rounds: int) -> None:
        self.origin, self.setup, self.data = origin, origin.setup, origin.data
        # Settings that every round passes to a compiled piece are put on the device once.
        self.problem = self.setup.with_plan(grow=jax.device_put(self.setup.plan.grow)).on(self.data)
        self._from_host = host_can_drive(self.problem) and not inlining_pays(
            self.problem, likely_rounds, may_be_edited=not self.setup.has_ready_made_loss
        )
        is_on_one_cpu = host_can_drive(self.problem) and not self._from_host
        self.is_one_cpu_program = is_on_one_cpu and not host_scorers(self.problem)
        with explain_exhaustion("Training", self.problem):
            self.carry = origin.carry()
            if is_on_one_cpu:
                # The program overwrites these arrays, so none may be shared with the start or with another.
                self.carry = jax.tree.map(lambda values: jax.device_put(np.array(values)), self.carry)
            self._start = jax.tree.map(np.array, origin.start)
        self._forests: list[Forest] = []
        self._reports: list[Report] = []  # of the rounds that are not yet in a forest
        self._records: list[Record] = []
        self.fields: dict[int, Fields] = {}  # by the number of rounds
        self.n_rounds = 0

    def advance(self, count: int) -> Record:
        """Run `count` more rounds, from 1 to MOST_ROUNDS_AT_ONCE."""
        if self._from_host:
            with explain_exhaustion("Training", (self.problem, self.carry)):
                self.carry, log = _rounds_from_host(self.problem, self.carry, count)
        else:
            log = self._advance_inlined(count)
        if not log.report.healthy.all():
            raise explain_failure(self.problem, self.carry, self.data)
        fill_host_metrics(self.problem, self.carry, log.report.losses[-1])
        self._reports.append(log.report)
        if sum(len(each.values) for each in self._reports) >= MOST_ROUNDS_AT_ONCE:
            self._gather_reports()
        self._records.append(Record(log.report.losses, self._steady(log.report), log.report.undefined, log.report.pace))
        for index in range(0 if log.fields is None else count):
            self.fields[self.n_rounds + index + 1] = jax.tree.map(operator.itemgetter(index), log.fields)
        self.n_rounds += count
        return self._records[-1]

    def keep_fields(self, best_rounds: int | None) -> None:
        """Forget the fields of all rounds but the last and the best, since they may be a whole network."""
        self.fields = {n: fields for n, fields in self.fields.items() if n in (best_rounds, self.n_rounds)}

    def _advance_inlined(self, count: int) -> _Entry:
        rounds = program(_rounds_inlined, self.problem, self.carry, np.int32(count), donate=(1,))
        with explain_exhaustion("Training", (self.problem, self.carry, np.int32(count)), rounds):
            if self.is_one_cpu_program:
                self._make_room(rounds)
            self.carry, done, log = rounds(self.problem, self.carry, np.int32(count))
            done = int(done)
        return jax.tree.map(lambda values: np.asarray(values)[:done].copy(), log)

    def _make_room(self, rounds: Wrapped) -> None:
        """Compiling takes over 100 MiB for a moment, and a large start as much. Neither should add to what follows."""
        if rounds not in _compiled:
            return_freed_memory()
            self.carry = rounds(self.problem, self.carry, np.int32(0))[0]
            _compiled.add(rounds)
            return_freed_memory()
        elif not self.n_rounds and array_bytes(self.problem.rows) >= _BYTES_WORTH_RETURNING:
            return_freed_memory()

    def _gather_reports(self) -> None:
        if self._reports:
            self._forests.append(forest_of(_joined(self._reports), self._start.constant, self._start.domain).trimmed())
            self._reports = []

    def _steady(self, reports: Report) -> np.ndarray:
        steady = reports.losses.astype(np.float64)
        changes = np.nan_to_num(reports.changes.astype(np.float64))
        before = self._records[-1].steady[-1, 0] if self._records else steady[0, 0] - changes[0]
        before = np.where(np.isfinite(before) | (changes[0] == 0), before, 0)  # some rows are finite, if not all
        steady[:, 0] = np.cumsum([before, *changes], 0)[1:]
        return steady

    @property
    def record(self) -> Record:
        """That of all the rounds so far."""
        if not self._records:
            empty = np.zeros((0, 1 + len(self.problem.metrics), self.problem.plan.n_parts), self.data.layout.dtype)
            return Record(empty, empty, empty[:, 0], None)
        self._records = [_joined(self._records)]
        return self._records[0]

    @property
    def forest(self) -> Forest:
        """That of all the rounds so far."""
        self._gather_reports()
        if not self._forests:
            return Forest.empty(self._start.constant, self._start.domain, self.problem.plan.n_trees)
        self._forests = [Forest.join(self._forests)]
        return self._forests[0]

    def model(self, n_rounds: int | None = None, pinned: np.ndarray | None = None) -> Model:
        """The model after `n_rounds` of this run's rounds, or all of them, with any `pinned` learned values."""
        n_rounds = self.n_rounds if n_rounds is None else n_rounds
        return self._model(n_rounds, self._parameters(n_rounds), pinned)

    def model_for_later(self) -> Callable[[], Model]:
        """A function that gives the model as it is now."""
        return functools.partial(self._model, self.n_rounds, self._parameters(self.n_rounds), None)

    def reference(self, n_rounds: int) -> Parameters:
        """The loss's fields as that round's losses were reported. It must be the last round or the best."""
        if not self.fields:
            return self.carry.reference
        hooks, fields = self.problem.hooks, self.fields[n_rounds]
        reference = hooks.with_trained(self.carry.reference, tuple(compress(fields.parameters, hooks.trained)))
        return reference if fields.validated is None else with_vector(reference, hooks.learned, fields.validated)

    def _parameters(self, n_rounds: int) -> Parameters:
        return self.fields[n_rounds].parameters if self.fields and n_rounds else self._start.parameters

    def _model(self, n_rounds: int, parameters: Parameters, pinned: np.ndarray | None) -> Model:
        learned = self.problem.hooks.learned
        if pinned is not None:
            with from_host():
                vector = np.where(np.isnan(pinned), as_vector(parameters, learned), pinned)
            parameters = with_vector(parameters, learned, vector)
        model = self.setup.model(self.forest.rounds(slice(n_rounds)), parameters, self.record.losses[:n_rounds])
        return self.origin.after_earlier(model.replace(added=self.origin.added))

    def state(self) -> dict[str, np.ndarray]:
        """All that has changed since the run began, with this process's share of the rows' arrays."""
        carry = jax.tree.map(lambda values: own_share(values) if isinstance(values, Array) else values, self.carry)
        forest = self.forest
        rounds = {
            "trees": forest.trees,
            "values": forest.values,
            "directions": forest.directions,
            "weight": forest.weight,
        }
        fields = {"fields": self.fields, "rounds of fields": np.array(list(self.fields), int)}
        named = jax.tree.leaves_with_path({"carry": carry, "record": self.record, "forest": rounds} | fields)
        return {_name(path): np.asarray(values) for path, values in named}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        """Take up the `state` of a run that began as this one did."""

        def saved(name: str, like: T) -> T:
            return jax.tree.map_with_path(lambda path, _: state[_name(path)], {name: like})[name]

        try:
            self.carry = jax.tree.map(_placed_like, self.carry, saved("carry", self.carry))
            losses, steady, undefined = (state[f"record/{name}"] for name in ("losses", "steady", "undefined"))
            self._records = [Record(losses, steady, undefined, state.get("record/paces"))]
            like = Fields(self._start.parameters, 0 if any(self.problem.hooks.learned) else None)
            self.fields = saved("fields", dict.fromkeys(state["rounds of fields"].tolist(), like))
            rounds = {name: state.get(f"forest/{name}") for name in ("values", "directions", "weight")}
            trees = saved("forest", {"trees": self.forest.trees})["trees"]
        except KeyError:
            raise ValueError("The checkpoint is from another version of jaxboost. Delete it to start afresh.") from None
        self._forests = [self.forest.replace(trees=trees, **rounds)]
        self.n_rounds = self.forest.n_rounds


def _joined(by_round: list[T]) -> T:
    return by_round[0] if len(by_round) == 1 else jax.tree.map(lambda *pieces: np.concatenate(pieces), *by_round)


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _placed_like(old: Small, share: np.ndarray) -> Small:
    if not isinstance(old, Array):
        return share
    # The copy is the device's own, which the next rounds may overwrite.
    return jnp.copy(from_own_share(share, old.sharding, old.shape) if old.committed else share)
