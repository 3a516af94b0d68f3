"""Metrics bound to a fit's rows and its loss, as a round evaluates them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.compiler.programs import Small, apply_traced, fetched, inlined, piece, xp
from jaxboost.compiler.pytrees import Form
from jaxboost.compiler.tracing import Traced, trace
from jaxboost.data.dataset import Dataset, is_traced
from jaxboost.data.rows import Rows
from jaxboost.kernels import Kernels
from jaxboost.loss import Loss, as_loss
from jaxboost.metrics.base import Link, ReadyMade, Sample, Setting
from jaxboost.metrics.names import AnyMetric
from jaxboost.metrics.wrappers import Metric, OnHost
from jaxboost.objective.binding import bind_metric, prepared_loss
from jaxboost.objective.kinds import Kind, Targets
from jaxboost.objective.seam import Objective, Parameters
from jaxboost.parallel.placement import to_host


class Scene(NamedTuple):
    """What a metric is shown after a round."""

    loss: Objective  # with its present parameters
    scores: Array
    part: Array
    n_parts: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Predictions:
    """A trace from the loss's parameters and one row's scores to what a metric reads of its prediction."""

    traced: Traced
    parameters: Parameters | None = None  # if the loss has been changed for another, its last

    def of(self, loss: Objective, scores: Array) -> Any:
        parameters = loss.parameters if self.parameters is None else self.parameters
        return apply_traced(_predicted, self.traced, parameters, loss.linked(scores), loss.targets.offset)


def _predicted(traced: Traced, parameters: Parameters, scores: Array, offset: Array | None) -> Any:
    return jax.vmap(lambda raw: traced(parameters, raw), 1)(scores if offset is None else scores + offset)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FunctionScorer:
    """A metric that is written like a loss."""

    objective: Objective
    higher_is_better: bool | None = field(metadata={"static": True})

    def by_part(self, scene: Scene) -> Small:
        targets = scene.loss.targets._replace(seed=None)
        metric = self.objective.replace(domain=scene.loss.domain, targets=targets).seeded(np.uint32(0))
        values = metric.values_by_part(scene.scores, scene.part, range(scene.n_parts))
        arguments = metric.kernels, values, metric.targets, scene.part
        return fetched(_means(*arguments, kind=metric.kind, n_parts=scene.n_parts))


@piece
def _means(kernels: Kernels, values: Array, targets: Targets, part: Array, *, kind: Kind, n_parts: int) -> Array:
    totals, sizes = kernels.leaf_sums(jnp.stack([values, kind.shares(targets)]), part[None], n_parts)
    return totals / jnp.where(sizes > 0, sizes, 1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ReadyMadeScorer:
    """One of the metrics that have names."""

    predictions: Predictions
    metric: ReadyMade = field(metadata={"static": True})

    @property
    def higher_is_better(self) -> bool:
        return self.metric.higher_is_better

    def by_part(self, scene: Scene) -> Small:
        read, loss = self.predictions.of(scene.loss, scene.scores), scene.loss
        return fetched(
            _by_part(loss.kernels, read, loss.targets, scene.part, metric=self.metric, n_parts=scene.n_parts)
        )


@piece
def _by_part(kernels: Kernels, read: Array, targets: Targets, part: Array, *, metric: ReadyMade, n_parts: int) -> Array:
    return metric.by_part(read, Sample(targets.y, targets.weight, part, targets.members, kernels, n_parts))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HostScorer:
    """A metric in plain Python. The round leaves room for its values, and `fit` fills them in."""

    predictions: Predictions
    metric: OnHost = field(metadata={"static": True})

    @property
    def higher_is_better(self) -> bool:
        return self.metric.higher_is_better

    def by_part(self, scene: Scene) -> Small:
        return xp.full(scene.n_parts, np.nan, scene.scores.dtype)

    def on_host(self, predicted: Any, rows: Rows, n_parts: int) -> np.ndarray:
        """The value on each part, from every row's prediction. All processes must call this together."""
        arrays = predicted, rows.y, rows.weight, rows.part, rows.group
        predicted, y, weight, part, group = jax.tree.map(to_host, arrays)
        values = np.full(n_parts, np.nan)
        for label in range(n_parts):
            if len(chosen := np.flatnonzero((part == label) & (weight > 0))):
                values[label] = self._called(*jax.tree.map(lambda a, i=chosen: a[i], (y, predicted, weight, group)))
        return values

    def _called(self, y: Any, predicted: Any, weight: np.ndarray, group: np.ndarray | None) -> float:
        function, named = self.metric.function, {}
        asked = inspect.signature(function).parameters
        if np.ptp(weight):
            if "sample_weight" not in asked and not any(each.kind is each.VAR_KEYWORD for each in asked.values()):
                raise TypeError("The rows have weights, so the function in OnHost must take an argument sample_weight.")
            named["sample_weight"] = weight
        if "group" in asked and group is not None:
            named["group"] = group
        value = function(y, predicted, **named)
        if isinstance(value, tuple) or np.size(value) != 1 or np.asarray(value).dtype.kind not in "fiub":
            raise TypeError(f"The function in OnHost must return one number, not {value!r}.")
        return float(np.asarray(value).item())


Scorer = FunctionScorer | ReadyMadeScorer | HostScorer


def bind_scorer(metric: AnyMetric, loss: Loss, objective: Objective, data: Dataset, n_outputs: int) -> Scorer:
    """Check a metric against the rows, which NumPy can read, and against the prepared `loss`, and trace it."""
    rows = data.rows
    if isinstance(metric, Metric | Loss):
        function, higher = (metric.function, metric.higher_is_better) if isinstance(metric, Metric) else (metric, None)
        prepared = prepared_loss(as_loss(function), data, n_outputs)[0]
        return FunctionScorer(bind_metric(prepared, rows, n_outputs, objective.kernels), higher)

    def predictions(link: Link | None, read: Callable[[Link, Array], Any]) -> Predictions:
        def of_row(parameters: Parameters, raw: Array) -> Any:
            own_link = Form.of(loss).holding(parameters).predict
            return read(link or own_link, raw[0] if n_outputs == 1 else raw)

        with inlined():
            return Predictions(trace(of_row, objective.parameters, np.zeros(n_outputs, rows.weight.dtype)))

    if isinstance(metric, OnHost):
        return HostScorer(predictions(metric.link, lambda link, raw: link(raw)), metric)
    metric = metric.prepared(Setting(loss, n_outputs, _counted_targets(rows), bool(rows.members)))
    return ReadyMadeScorer(predictions(metric.link, metric.read), metric)


def _counted_targets(rows: Rows) -> Any:
    if is_traced((rows.y, rows.weight)):
        return jax.tree.map(lambda values: np.zeros((0, *values.shape[1:]), values.dtype), rows.y)
    counted = np.asarray(rows.weight) > 0
    return jax.tree.map(lambda values: np.asarray(values)[counted], rows.y)


def detached(scorer: Scorer, parameters: Parameters) -> Scorer:
    """The scorer for a fit whose loss is about to be changed. It goes on predicting with the old one's `parameters`."""
    if isinstance(scorer, FunctionScorer) or scorer.predictions.parameters is not None:
        return scorer
    return type(scorer)(Predictions(scorer.predictions.traced, parameters), scorer.metric)  # type: ignore[arg-type]
