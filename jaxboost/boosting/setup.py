"""Checking and tracing a loss and its settings for a Dataset, and finding the start."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboost.boosting import defaults
from jaxboost.boosting.by_output import with_listed_outputs
from jaxboost.boosting.choice import choose_kernels
from jaxboost.boosting.config import Config
from jaxboost.boosting.constraints import Constraints
from jaxboost.boosting.diagnosis import NO_MINIMUM
from jaxboost.boosting.driving import drive
from jaxboost.boosting.plan import Plan, make_plan
from jaxboost.boosting.state import Problem, Report, first_start
from jaxboost.compiler.fork import refuse_if_forked
from jaxboost.compiler.programs import Small, fetched, from_host, is_transformed
from jaxboost.compiler.pytrees import Form
from jaxboost.compiler.scopes import standard_promotion
from jaxboost.data.dataset import FIRST_EVAL, TRAIN, Dataset, Layout, is_traced
from jaxboost.kernels.memory import explain_exhaustion
from jaxboost.loss import Loss, LossLike, is_ready_made, loss_name
from jaxboost.metrics.names import AnyMetric
from jaxboost.metrics.scorers import Scorer, bind_scorer
from jaxboost.model.model import Model
from jaxboost.objective.binding import bind, bind_hooks, for_fixed_targets, prepared_loss
from jaxboost.objective.check.screen import screen_loss
from jaxboost.objective.hooks import Hooks
from jaxboost.objective.kinds import BATCH
from jaxboost.objective.outputs import output_names
from jaxboost.objective.seam import Objective
from jaxboost.objective.start.find import Start
from jaxboost.parallel.placement import outside_any_mesh
from jaxboost.trees.forest import Forest

_WRONG_ARGUMENTS = "Pass a jaxboost.Dataset and a jaxboost.Config. For arrays and keywords, use jaxboost.fit."


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Setup:
    """A loss, metrics and settings, traced for one Dataset's shapes. It holds none of the rows."""

    objective: Objective
    hooks: Hooks
    metrics: tuple[Scorer, ...]
    plan: Plan
    loss_form: Form = field(metadata={"static": True})
    metric_names: tuple[str, ...] = field(metadata={"static": True})
    layout: Layout
    constraints: Constraints = field(metadata={"static": True})

    @property
    def n_outputs(self) -> int:
        return self.plan.n_outputs

    @property
    def has_ready_made_loss(self) -> bool:
        return is_ready_made(self.loss(self.objective.parameters))

    def validated_on(self, part: int) -> "Setup":
        """With the rows that decide the stopping. A round that has no use for them is not compiled again."""
        return self.with_plan(validation_part=part) if self.objective.kind is BATCH or any(self.hooks.learned) else self

    def with_plan(self, **changes: Any) -> "Setup":
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, **changes))

    def suited_to(self, start: Start, config: Config) -> "Setup":
        """With the "auto" settings that depend on the loss's gradient."""
        with contextlib.nullcontext() if is_transformed() else from_host():
            changes = defaults.for_concentration(config, self.plan.grow.max_leaves, fetched(start.concentration))
        reg_lambda = changes.get("reg_lambda", self.plan.reg_lambda).astype(self.layout.dtype)
        return self.with_plan(grow=self.plan.grow._replace(**changes), reg_lambda=reg_lambda)

    def on(self, data: Dataset) -> Problem:
        """The problem of boosting on `data`."""
        return Problem(data.rows, self.objective.on(data.rows, self.plan.seed), self.hooks, self.metrics, self.plan)

    def loss(self, parameters: Sequence[Any]) -> Loss:
        """The user's loss, holding these values."""
        form = self.loss_form
        return form.holding(parameters) if is_traced(tuple(parameters)) else form.holding_concrete(parameters)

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

    def model(self, forest: Forest, parameters: Sequence[Any], losses: Small) -> Model:
        """The model of a forest, the loss's parameters after it, and its rounds' `Report.losses`."""
        constraints = self.constraints.as_settings()
        return Model(forest, self.loss(parameters), self.history(losses), self.layout.binner, constraints=constraints)


def forest_of(reports: Report, start: Small, domain: Small | None) -> Forest:
    """The forest made of `reports`, stacked by round."""
    return Forest(reports.trees, reports.values, start, reports.directions, reports.weight, domain)


@contextlib.contextmanager
def precision_of(data: Dataset) -> Iterator[None]:
    """A scope in which JAX computes in the data's precision and on its devices, whatever else the caller has set.

    Matrix products keep all of that precision, which an accelerator would otherwise cut, unless the caller chose.
    """
    if not isinstance(data, Dataset):
        raise TypeError(_WRONG_ARGUMENTS)
    refuse_if_forked("Training")
    widen = data.layout.dtype == np.float64 and not jax.enable_x64.value
    if widen and is_traced(data):
        raise ValueError("This Dataset needs float64. Make the transformed call inside `with jax.enable_x64():`.")
    with (
        jax.enable_x64() if widen else contextlib.nullcontext(),
        jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"),
        standard_promotion(),
        outside_any_mesh(),
    ):
        yield


def set_up(
    data: Dataset, loss: LossLike, config: Config, metrics: Mapping[str, AnyMetric], *, keeps_y: bool = True
) -> Setup:
    """Check the loss and the settings against the data, and trace them. Unless it `keeps_y`, for any targets."""
    if not isinstance(config, Config):
        raise TypeError(_WRONG_ARGUMENTS)
    readable, rows = data.on_host(), data.rows
    with data.processes.together():
        loss, n_outputs = prepared_loss(loss, readable, config.n_outputs)
        hooks = bind_hooks(loss, data, n_outputs)
        config = defaults.beside_network(config) if hooks.trains_network else config
        config = with_listed_outputs(config, output_names(loss), n_outputs)
        config = defaults.complete(config, data.n_rows, len(data.binner.features), n_outputs)
    chosen = choose_kernels(config, readable, n_outputs)
    with data.processes.together():
        plan = make_plan(config, readable, n_outputs, chosen)
        objective = bind(loss, rows, n_outputs, chosen, hessian=plan.solver.needs_hessian)
        objective = for_fixed_targets(objective, readable.rows) if keeps_y else objective
        screen_loss(loss, rows, n_outputs)
        scorers = tuple(bind_scorer(metric, loss, objective, readable, n_outputs) for metric in metrics.values())
        form, constraints = Form.of(loss), Constraints.of(config, data.binner)
    return Setup(objective, hooks, scorers, plan, form, tuple(metrics), data.layout, constraints)


def start_on(setup: Setup, data: Dataset) -> Start:
    """The start for the training rows of `data`."""
    problem = setup.on(data)
    with explain_exhaustion("Training", problem):
        return jax.block_until_ready(drive(first_start, problem))


class Started(NamedTuple):
    data: Dataset
    setup: Setup
    start: Start


def started(
    data: Dataset, loss: LossLike, config: Config, metrics: Mapping[str, AnyMetric], *, keeps_y: bool = True
) -> Started:
    """Set up and find the start, in float64 if the loss turns out to need that and can have it."""
    with precision_of(data):
        setup = set_up(data, loss, config, metrics, keeps_y=keeps_y)
        start = start_on(setup, data)
        setup = setup.suited_to(start, config)
    if is_transformed():
        return Started(data, setup, start)
    if data.layout.dtype != np.float64 and np.asarray(start.needs_precision):
        return started(data.widened(), loss, config, metrics, keeps_y=keeps_y)
    if np.asarray(start.is_unbounded):
        name = loss_name(setup.loss(setup.objective.parameters))
        raise ValueError(f"The loss {name} has no minimum: it falls without end as the score moves. {NO_MINIMUM}")
    return Started(data, setup, start)
