"""The pure core: `init`, `step` and `boost`, which work under `jit`, `vmap` and `grad`."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.boosting.config import Config, is_number
from jaxboost.boosting.diagnosis import explain_failure
from jaxboost.boosting.driving import drive, settled
from jaxboost.boosting.rounds import boost_round
from jaxboost.boosting.setup import Setup, forest_of, precision_of, started
from jaxboost.boosting.state import Carry, Problem, Report, begin, refreshed
from jaxboost.compiler.implicit import SAVED
from jaxboost.compiler.programs import run
from jaxboost.compiler.pytrees import Form
from jaxboost.data.dataset import Dataset, is_traced
from jaxboost.kernels.memory import explain_exhaustion
from jaxboost.loss import Loss, LossLike
from jaxboost.metrics import OnHost
from jaxboost.metrics.names import AnyMetric, Metrics, named_metrics
from jaxboost.metrics.scorers import detached
from jaxboost.model.model import Model
from jaxboost.objective.binding import bind, bind_hooks, prepared_loss
from jaxboost.objective.check.screen import screen_loss
from jaxboost.objective.start.find import Start
from jaxboost.parallel.placement import for_caller
from jaxboost.trees.domain import into_domain

_ROUNDS_WITHOUT_FIT = 100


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
    constant: Array  # the start, before any link into the loss's domain
    carry: Carry
    scores: Array  # (K, rows) as the loss takes them

    @property
    def raw(self) -> Array:
        """The training rows' scores, (rows,) or (rows, K), offsets included."""
        layout = self.setup.layout
        raw = for_caller(self.scores, layout.mesh)[:, : layout.sizes[0]]
        return raw[0] if len(raw) == 1 else raw.T

    @property
    def start(self) -> Array:
        """The score that every row began at, (K,)."""
        constant, domain = for_caller((self.constant, self.carry.domain), self.setup.layout.mesh)
        return constant if domain is None else into_domain(domain, constant)

    @property
    def round(self) -> Array:
        """The number of rounds so far."""
        return for_caller(self.carry.round, self.setup.layout.mesh)

    @property
    def loss(self) -> Loss:
        """The loss, with its adapted and learned values."""
        return self.setup.loss(for_caller(self.carry.parameters, self.setup.layout.mesh))

    def with_loss(self, loss: LossLike, data: Dataset) -> "State":
        """Go on from the same scores under another loss."""
        data, plan = _in_precision_of(self.setup, data), self.setup.plan
        with precision_of(data):
            loss, n_outputs = prepared_loss(loss, data, plan.n_outputs)
            kernels, hessian = self.setup.objective.kernels, plan.solver.needs_hessian
            objective, hooks = (
                bind(loss, data.rows, n_outputs, kernels, hessian=hessian),
                bind_hooks(loss, data, n_outputs),
            )
            screen_loss(loss, data.rows, n_outputs)
            parameters = objective.parameters
            state = hooks.first_optimizer_state(parameters)
        metrics = tuple(detached(metric, self.carry.parameters) for metric in self.setup.metrics)
        setup = dataclasses.replace(
            self.setup, objective=objective, hooks=hooks, metrics=metrics, loss_form=Form.of(loss)
        )
        carry = self.carry._replace(parameters=parameters, reference=parameters, optimizer_state=state)
        return State(setup, self.constant, carry, self.scores)

    def model(self, infos: Info | Sequence[Info]) -> Model:
        """The model so far, from every step's `Info`: a list of them, or the stack that `jax.lax.scan` returns."""
        if isinstance(infos, Info):
            reports = infos.report
        else:
            stack: Any = jnp.stack if is_traced(tuple(infos)) else np.stack
            reports = jax.tree.map(lambda *each: stack(each), *(info.report for info in infos))
        return _model(self.setup, self.constant, self.carry, reports)


def _model(setup: Setup, constant: Array, carry: Carry, reports: Report) -> Model:
    constant, domain, parameters = for_caller((constant, carry.domain, carry.parameters), setup.layout.mesh)
    return setup.model(forest_of(reports, constant, domain).trimmed(), parameters, reports.losses)


def _in_precision_of(setup: Setup, data: Dataset) -> Dataset:
    """`data`, in float64 if the loss turned out to need that."""
    widen = isinstance(data, Dataset) and data.layout.dtype.itemsize < setup.layout.dtype.itemsize
    return data.widened() if widen else data


def _raw_scores(problem: Problem, carry: Carry) -> Array:
    raw, offset = carry.applied_to(problem.objective).linked(carry.reading.scores), problem.rows.offset
    return raw if offset is None else raw + offset


def _init(problem: Problem, start: Start) -> tuple[Carry, Array]:
    carry = begin(problem, start)
    return carry, _raw_scores(problem, carry)


def _step(problem: Problem, carry: Carry) -> tuple[Carry, Report, Array]:
    carry, report = boost_round(problem, refreshed(problem, carry.ready()))  # the caller may have changed the rows
    return carry, report, _raw_scores(problem, carry)


def _with_round_count(config: Config | None) -> Config:
    if config is None:
        return Config(n_estimators=_ROUNDS_WITHOUT_FIT)
    unset = isinstance(config, Config) and not is_number(config.n_estimators)
    return config.replace(n_estimators=_ROUNDS_WITHOUT_FIT) if unset else config


def _on_device(metrics: Metrics | None) -> dict[str, AnyMetric]:
    named = named_metrics(metrics)
    if any(isinstance(metric, OnHost) for metric in named.values()):
        raise TypeError("A metric in OnHost runs between rounds, so only fit and cross_validate can take it.")
    return named


def init(data: Dataset, loss: LossLike, config: Config | None = None, *, metrics: Metrics | None = None) -> State:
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
    data, setup, start = started(data, loss, _with_round_count(config), _on_device(metrics), keeps_y=False)
    setup = setup.with_plan(weighted=True)  # a step may be given weights
    with precision_of(data):
        return State(setup, start.constant, *drive(_init, setup.on(data), start))


def step(state: State, data: Dataset) -> tuple[State, Info]:
    """One round. `data` is the Dataset given to `init`, or a `replace` of it with other targets or weights."""
    setup = state.setup
    data = _in_precision_of(setup, data)
    with precision_of(data):
        if data.layout != setup.layout:
            raise ValueError("step needs the Dataset that init was given, or one made from it with replace.")
        carry, report, scores = drive(_step, setup.on(data), state.carry)
        if not is_traced(report) and not report.healthy:
            raise explain_failure(setup.on(data), carry, data)
    report = for_caller(report, data.layout.mesh)
    return State(setup, state.constant, carry, scores), Info(report, setup.history(report.losses))


@jax.tree_util.register_static
class _Count(int):
    pass


def _boost(problem: Problem, start: Start, n_rounds: _Count) -> tuple[Carry, Array, Report]:
    # A backward pass keeps only each round's scores, tree and step sizes, and recomputes the rest.
    @functools.partial(jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(SAVED))
    def one_round(problem: Problem, carry: Carry) -> tuple[Carry, Report]:
        return settled(problem, boost_round(problem, carry))

    first = settled(problem, begin(problem, start))
    carry, reports = jax.lax.scan(lambda carry, _: one_round(problem, carry), first, length=int(n_rounds))
    # A transformed call cannot raise, so a failed fit predicts NaN.
    constant = jnp.where(reports.healthy.all() & ~start.is_unbounded, start.constant, jnp.nan)
    return settled(problem, (carry, constant, reports))


def boost(data: Dataset, loss: LossLike, config: Config, *, metrics: Metrics | None = None) -> Model:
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
    if isinstance(config, Config) and not is_number(config.n_estimators):
        raise ValueError(
            'boost cannot stop early, so n_estimators="auto" will not do. Give Config an integer n_estimators '
            "and read the best round from model.history, or use jaxboost.fit outside jit, vmap and grad."
        )
    data, setup, start = started(data, loss, config, _on_device(metrics))
    problem = setup.on(data)
    with precision_of(data), explain_exhaustion("Training", problem):
        carry, constant, reports = run(_boost, problem, start, _Count(config.n_estimators))
        if not is_traced(reports) and not np.all(reports.healthy):
            carry, _, _ = run(_boost, problem, start, _Count(np.argmin(reports.healthy) + 1))
            raise explain_failure(problem, carry, data)
    return _model(setup, constant, carry, for_caller(reports, data.layout.mesh))
