"""The pure core: `init`, `step` and `boost`, which work under `jit`, `vmap` and `grad`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost import kernels, limits
from jaxboost.boosting import defaults, rounds
from jaxboost.boosting.config import Config, is_number
from jaxboost.boosting.constraints import Constraints
from jaxboost.boosting.diagnosis import explain_failure
from jaxboost.boosting.plan import Plan, make_plan
from jaxboost.boosting.rounds import Carry, Problem, Report
from jaxboost.compiler.fork import refuse_if_forked
from jaxboost.compiler.tracing import run
from jaxboost.data.dataset import FIRST_EVAL, TRAIN, Dataset, Layout, is_traced
from jaxboost.loss import Loss, as_loss, loss_name
from jaxboost.model.model import Model
from jaxboost.objective.binding import Hooks, bind, bind_hooks
from jaxboost.objective.derivatives import Objective
from jaxboost.objective.screen import screen_loss
from jaxboost.objective.solvers.leaves import SAVED
from jaxboost.parallel.placement import for_caller, outside_any_mesh
from jaxboost.parallel.sharded import ShardedKernels, laid_out
from jaxboost.trees.forest import Forest

_ROUNDS_WITHOUT_FIT = 100
_WRONG_ARGUMENTS = "Pass a jaxboost.Dataset and a jaxboost.Config. For arrays and keywords, use jaxboost.fit."


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Setup:
    """A loss, metrics and settings, traced for one Dataset's shapes. It holds none of the rows."""

    objective: Objective
    hooks: Hooks
    metrics: tuple[Objective, ...]
    plan: Plan
    loss_structure: Any = field(metadata={"static": True})
    metric_names: tuple[str, ...] = field(metadata={"static": True})
    n_outputs: int = field(metadata={"static": True})
    layout: Layout
    constraints: Constraints = field(metadata={"static": True})

    def on(self, data: Dataset) -> Problem:
        """The problem of boosting on `data`."""
        rows = data.rows

        def filled(objective: Objective) -> Objective:
            return objective.replace(y=rows.y, weight=rows.weight, members=rows.members)

        return Problem(rows, filled(self.objective), self.hooks, tuple(map(filled, self.metrics)), self.plan)

    def loss(self, parameters: Sequence[Any]) -> Loss:
        """The user's loss, holding these values."""
        if not is_traced(tuple(parameters)):
            parameters = [np.asarray(value) if np.ndim(value) else np.asarray(value).item() for value in parameters]
        return jax.tree.unflatten(self.loss_structure, parameters)

    @property
    def parts(self) -> dict[str, int]:
        """The names of the training rows and each evaluation set."""
        n_sets = self.plan.n_parts - FIRST_EVAL
        return {"train": TRAIN} | {f"valid_{i + 1}" if i else "valid": FIRST_EVAL + i for i in range(n_sets)}

    def history(self, losses: Any, parts: Mapping[str, int] | None = None) -> dict[str, Any]:
        """Name the entries of `losses`, (..., 1 + metrics, parts)."""
        parts = parts or self.parts
        suffixes = "", *(f"_{name}" for name in self.metric_names)
        return {name + end: losses[..., m, part] for m, end in enumerate(suffixes) for name, part in parts.items()}

    def model(self, start: Any, parameters: Sequence[Any], reports: Report) -> Model:
        """The model made of `reports`, stacked by round."""
        history = self.history(reports.losses)
        forest, constraints = Forest(reports.trees, reports.values, start), self.constraints.as_settings()
        return Model(forest, self.loss(parameters), history, self.layout.binner, constraints=constraints)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Info:
    """What one `step` made: the round's trees, and in `losses` the mean loss after it."""

    report: Report
    losses: dict[str, Array]

    @property
    def loss(self) -> Array:
        """The mean training loss."""
        return self.losses["train"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    """Boosting in progress. It keeps one shape from round to round, so it can be carried through `jax.lax.scan`."""

    setup: Setup
    start: Array
    carry: Carry

    @property
    def raw(self) -> Array:
        """The training rows' scores, (rows,) or (rows, K), offsets included."""
        layout = self.setup.layout
        raw = for_caller(self.carry.raw, layout.mesh)[:, : layout.sizes[0]]
        return raw[0] if len(raw) == 1 else raw.T

    @property
    def round(self) -> Array:
        """The number of rounds so far."""
        return for_caller(self.carry.round, self.setup.layout.mesh)

    @property
    def loss(self) -> Loss:
        """The loss, with its adapted and learned values."""
        return self.setup.loss(for_caller(self.carry.parameters, self.setup.layout.mesh))

    def with_loss(self, loss: Any, data: Dataset) -> "State":
        """Go on from the same scores under another loss."""
        with precision_of(data):
            loss, n_outputs = prepared_loss(loss, data, len(self.carry.raw))
            objective = bind(loss, data.rows, n_outputs, self.setup.objective.kernels)
            hooks = bind_hooks(loss, data, n_outputs)
            screen_loss(loss, data.rows, n_outputs)
            setup = dataclasses.replace(
                self.setup, objective=objective, hooks=hooks, loss_structure=jax.tree.structure(loss)
            )
        parameters = objective.parameters
        return State(setup, self.start, self.carry._replace(parameters=parameters, yardstick=parameters))

    def model(self, infos: Info | Sequence[Info]) -> Model:
        """The model so far, from every step's `Info`: a list of them, or the stack that `jax.lax.scan` returns."""
        if isinstance(infos, Info):
            reports = infos.report
        else:
            stack = jnp.stack if is_traced(tuple(infos)) else np.stack
            reports = jax.tree.map(lambda *each: stack(each), *(info.report for info in infos))
        return self.setup.model(*for_caller((self.start, self.carry.parameters), self.setup.layout.mesh), reports)


@contextlib.contextmanager
def precision_of(data: Dataset) -> Iterator[None]:
    """A scope in which JAX computes in the data's precision, and on its devices whatever mesh the caller has set."""
    if not isinstance(data, Dataset):
        raise TypeError(_WRONG_ARGUMENTS)
    refuse_if_forked("Training")
    widen = data.layout.dtype == np.float64 and not jax.enable_x64.value
    if widen and is_traced(data):
        raise ValueError("This Dataset needs float64. Make the transformed call inside `with jax.enable_x64():`.")
    with jax.enable_x64() if widen else contextlib.nullcontext(), outside_any_mesh():
        yield


def prepared_loss(loss: Any, data: Dataset, n_outputs: int | None) -> tuple[Loss, int]:
    """The loss, having seen the targets unless they are traced, and its number of outputs."""
    loss, rows = as_loss(loss), data.on_host().rows
    if not is_traced((rows.y, rows.weight)):
        counted = np.asarray(rows.weight) > 0

        def targets(end: int) -> Any:
            chosen = slice(end) if counted[:end].all() else np.flatnonzero(counted[:end])
            return jax.tree.map(lambda values: np.asarray(values)[chosen], rows.y)

        loss = loss.prepare(targets(data.n_rows))
        loss.check(targets(sum(data.layout.sizes)))
    own = getattr(loss, "n_outputs", None)
    if own and n_outputs and own != n_outputs:
        raise ValueError(f"n_outputs is {n_outputs}, but the loss {loss_name(loss)} has {own} outputs.")
    n_outputs = int(own or n_outputs or 1)
    limits.require("Outputs", n_outputs, limits.MAX_OUTPUTS)
    if rows.offset is not None and len(rows.offset) not in (1, n_outputs):
        raise ValueError(f"offset has {len(rows.offset)} columns, but the loss has {n_outputs} outputs.")
    return loss, n_outputs


def set_up(data: Dataset, loss: Any, config: Config, metrics: Mapping[str, Any]) -> Setup:
    """Check the loss and the settings against the data, and trace them."""
    if not isinstance(config, Config):
        raise TypeError(_WRONG_ARGUMENTS)
    readable = data.on_host()
    with data.processes.together():
        return _set_up(data, readable, loss, config, metrics)


def _set_up(data: Dataset, readable: Dataset, loss: Any, config: Config, metrics: Mapping[str, Any]) -> Setup:
    loss, n_outputs = prepared_loss(loss, readable, config.n_outputs)
    config = defaults.complete(config, data.n_rows, len(data.binner.features), n_outputs)
    chosen = kernels.select(config.kernels, data.layout.platform)
    if data.layout.mesh is not None:
        chosen = ShardedKernels(chosen, data.layout.mesh)
    scorers = tuple(
        bind(prepared_loss(metric, readable, n_outputs)[0], data.rows, n_outputs, chosen, derivatives=False)
        for metric in metrics.values()
    )
    objective, hooks = bind(loss, data.rows, n_outputs, chosen), bind_hooks(loss, data, n_outputs)
    screen_loss(loss, data.rows, n_outputs)
    plan = make_plan(config, data, n_outputs, chosen)
    structure, constraints = jax.tree.structure(loss), Constraints.of(config, data.binner)
    return Setup(objective, hooks, scorers, plan, structure, tuple(metrics), n_outputs, data.layout, constraints)


def settled(problem: Problem, carry: Carry, *others: Any) -> tuple[Any, ...]:
    """The results of a compiled program, laid out on the mesh if there is one: `carry` by rows, `others` whole."""
    chosen = problem.objective.kernels
    return laid_out(chosen, carry, len(problem.rows.weight)), *laid_out(chosen, others)


def begin(problem: Problem) -> tuple[Carry, Array]:
    """The state before the first round, and the starting constant."""
    start, carry = rounds.begin(problem)
    return settled(problem, carry, start)


def _step(problem: Problem, carry: Carry) -> tuple[Carry, Report]:
    return settled(problem, *rounds.boost_round(problem, carry))


def _with_round_count(config: Config | None) -> Config:
    if config is None:
        return Config(n_estimators=_ROUNDS_WITHOUT_FIT)
    unset = isinstance(config, Config) and not is_number(config.n_estimators)
    return config.replace(n_estimators=_ROUNDS_WITHOUT_FIT) if unset else config


def init(data: Dataset, loss: Any, config: Config | None = None, *, metrics: Mapping[str, Any] | None = None) -> State:
    """Start at the constant that minimises the loss.

    Examples:
        >>> data = Dataset(np.arange(8.0)[:, None], np.arange(8.0))
        >>> state, infos = init(data, lambda raw, y: (raw - y) ** 2), []
        >>> for _ in range(3):
        ...     state, info = step(state, data)
        ...     infos.append(info)
        >>> state.model(infos).n_rounds
        3
    """
    with precision_of(data):
        setup = set_up(data, loss, _with_round_count(config), metrics or {})
        carry, start = run(begin, setup.on(data))
        return State(setup, start, carry)


def step(state: State, data: Dataset) -> tuple[State, Info]:
    """One round. `data` is the Dataset given to `init`, or a `replace` of it with other targets or weights."""
    setup = state.setup
    if data.layout != setup.layout:
        raise ValueError("step needs the Dataset that init was given, or one made from it with replace.")
    with precision_of(data):
        carry, report = run(_step, setup.on(data), state.carry)
        if not is_traced(report) and not report.healthy:
            raise explain_failure(setup.on(data), carry, data)
    report = for_caller(report, data.layout.mesh)
    return State(setup, state.start, carry), Info(report, setup.history(report.losses))


@jax.tree_util.register_static
class _Count(int):
    pass


def _boost(problem: Problem, n_rounds: _Count) -> tuple[Carry, Array, Report]:
    carry, start = begin(problem)
    # A backward pass keeps only each round's scores, tree and step sizes, and recomputes the rest.
    one_round = jax.checkpoint(_step, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(SAVED))
    carry, reports = jax.lax.scan(lambda carry, _: one_round(problem, carry), carry, length=int(n_rounds))
    # A transformed call cannot raise, so a failed fit predicts NaN.
    return settled(problem, carry, jnp.where(reports.healthy.all(), start, jnp.nan), reports)


def boost(data: Dataset, loss: Any, config: Config, *, metrics: Mapping[str, Any] | None = None) -> Model:
    """Run exactly `config.n_estimators` rounds, as one JAX computation.

    Examples:
        >>> data = Dataset(np.arange(8.0)[:, None], np.arange(8.0))
        >>> def final_loss(rate):
        ...     config = Config(n_estimators=5, learning_rate=rate)
        ...     return boost(data, lambda raw, y: (raw - y) ** 2, config).history["train"][-1]
        >>> slow, fast = jax.vmap(final_loss)(jnp.array([0.1, 0.5]))
        >>> bool(fast < slow)
        True
    """
    with precision_of(data):
        setup = set_up(data, loss, config, metrics or {})
        if not is_number(config.n_estimators):
            raise ValueError(
                'boost cannot stop early, so n_estimators="auto" will not do. Give Config an integer n_estimators '
                "and read the best round from model.history, or use jaxboost.fit outside jit, vmap and grad."
            )
        problem = setup.on(data)
        carry, start, reports = run(_boost, problem, _Count(config.n_estimators))
        if not is_traced(reports) and not np.all(reports.healthy):
            carry, _, _ = run(_boost, problem, _Count(np.argmin(reports.healthy) + 1))
            raise explain_failure(problem, carry, data)
    return setup.model(*for_caller((start, carry.parameters, reports), data.layout.mesh))
