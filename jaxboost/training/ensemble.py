"""`effort="high"`: several fits that see the data in different ways, averaged into one model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxboost.boosting import defaults
from jaxboost.boosting.driving import drive
from jaxboost.boosting.plan import for_added_columns
from jaxboost.boosting.reporting import mean_losses
from jaxboost.boosting.state import Carry, Problem
from jaxboost.compiler.programs import Small
from jaxboost.data.dataset import TRAIN
from jaxboost.data.table import binned_rows, with_added_columns
from jaxboost.loss import loss_parameters
from jaxboost.model.model import Model, joined
from jaxboost.objective.hooks import Hooks
from jaxboost.objective.seam import Parameters
from jaxboost.training import adding
from jaxboost.training.holdout import assign_folds, inseparable_rows
from jaxboost.training.host_metrics import fill_host_metrics
from jaxboost.training.origin import Origin
from jaxboost.training.run import Run
from jaxboost.training.stages import Stages, Trial, warn_if_idle

_PICKS = 12  # weights are multiples of one over this, at the finest
_ROUNDS_SCORED = 32


class _Member(NamedTuple):
    styles: Sequence[defaults.Style] = ()
    kinds: Sequence[adding.Kind] = ()


_PLAIN = _Member()
_OTHERS = (
    _Member([defaults.keen_on_categories], [adding.crosses]),
    _Member([defaults.keen_on_categories], [adding.linear_scores, adding.principal_axes]),
    _Member([defaults.keen_on_categories, defaults.small], [adding.similarity_scores, adding.category_statistics]),
    _Member([defaults.keen_on_categories, defaults.large_and_random]),
)


class _Views:
    """The rows as each member sees them."""

    def __init__(self, stages: Stages) -> None:
        self._stages, origin = stages, stages.origin
        data, weight = origin.data, np.asarray(origin.data.rows.weight)
        fold = assign_folds(data.n_rows, adding.N_FOLDS, int(origin.setup.plan.seed) + 1, inseparable_rows(data), None)
        gradient = np.nan_to_num(np.asarray(origin.carry().reading.gradient, np.float64), posinf=0, neginf=0)
        residuals, fold = -(gradient / np.where(weight > 0, weight, 1)).T, np.pad(fold, (0, len(weight) - len(fold)))
        unranked = np.zeros(len(data.binner.features))
        self._lesson = adding.Lesson(data.binner, binned_rows(data.rows.table), unranked, residuals, weight, fold)
        self._group = None

    def rank_features(self, model: Model) -> None:
        """Take importances from a plain model. A column of constrained features could break their constraints."""
        importance, constraints = model.importances("gain"), self._stages.origin.setup.constraints
        importance[[index for index, signs in enumerate(constraints.monotone) if np.any(signs)]] = 0
        if constraints.interaction:
            first_columns = np.searchsorted(model.binner.source, np.arange(model.n_features))
            groups = np.asarray(self._stages.origin.setup.plan.groups)[:, first_columns]
            self._group = (groups @ importance).argmax()
            importance *= groups[self._group]
        self._lesson = dataclasses.replace(self._lesson, importance=importance)

    def of(self, member: _Member, number: int, origin: Origin) -> Origin:
        """An `origin` with the member's settings, and with columns learned from its own training rows."""
        data, rows, n_own = origin.data, origin.data.rows, len(origin.data.binner.source)
        weight = np.where(np.asarray(rows.part) == TRAIN, np.asarray(rows.weight), 0)
        lesson = dataclasses.replace(self._lesson, weight=weight)
        added, bins = adding.learn_columns(lesson, member.kinds) or (None, None)
        table = with_added_columns(rows.table, n_own, bins, adding.MOST_COLUMNS)
        plan = for_added_columns(origin.setup.plan, n_own, len(table.n_bins), self._group)
        seed: Small = np.asarray((int(plan.seed) + number) % 2**32, np.uint32)
        plan = dataclasses.replace(plan, seed=seed)
        setup, data = dataclasses.replace(origin.setup, plan=plan), data.with_rows(rows._replace(table=table))
        origin = origin._replace(data=data, setup=setup, added=added)
        return origin.grown_with(self._stages.changes_for(member.styles))


def fit_ensemble(stages: Stages) -> Model:
    """Try every member on held-out rows, weigh them there, and fit those that count."""
    views, folds, members = _Views(stages), stages.pilot_origins(), [_PLAIN, *_OTHERS]
    if not folds:
        return stages.fit()
    trials: list[Trial] = []
    for number, member in enumerate(members):
        origins = [views.of(member, number, fold) for fold in folds]
        trials.append(stages.try_out(origins, label=f" {number + 1}/{len(members)}"))
        if member is _PLAIN:
            views.rank_features(trials[0].runs[0].model(trials[0].choice.n_rounds))
    lead = int(np.argmin([trial.choice.loss for trial in trials]))
    stages.warn_if_futile(trials[lead].choice)
    weights = _weights(trials, lead, stages.validation_part)

    parts, chosen = [], sorted(np.flatnonzero(weights).tolist(), key=lambda number: number == lead)  # the lead last
    for number in chosen:
        if stages.is_piloted:
            model, run = stages.finish(views.of(members[number], number, stages.origin), trials[number].choice)
        else:
            model, run = stages.stopped(trials[number])
        forest = run.forest.rounds(slice(model.n_rounds - stages.origin.first_round)).scaled(weights[number])
        parts.append(model.replace(forest=forest, added=run.origin.added, history={}))
    hooks, blend = run.setup.hooks, _interleaved(parts)
    own_fields = [loss_parameters(part.loss, run.data.layout.dtype) for part in parts]
    parameters = _mean_fields(hooks, own_fields, weights[chosen], -1)
    reference = hooks.with_learned(run.reference(parts[-1].n_rounds), parameters)
    warn_if_idle(blend, run)
    history = _history(blend, run, run.carry._replace(parameters=parameters, reference=reference), stages.origin)
    return run.origin.after_earlier(blend.replace(loss=run.setup.loss(parameters), history=history))


def _mean_fields(hooks: Hooks, several: Sequence[Parameters], weights: np.ndarray, lead: int) -> Parameters:
    """Learned fields are averaged as the scores are, since a coefficient goes with them. The rest are the lead's."""
    return tuple(
        np.average(np.stack(values), 0, weights).astype(values[lead].dtype) if is_learned else values[lead]
        for values, is_learned in zip(zip(*several, strict=True), hooks.learned, strict=True)
    )


def _sums(run: Run, n_rounds: int) -> np.ndarray:
    sums = run.forest.rounds(slice(n_rounds)).sums(binned_rows(run.data.rows.table))
    return np.asarray(sums if run.origin.sums is None else sums + np.asarray(run.origin.sums), run.data.layout.dtype)


def _judged(problem: Problem, carry: Carry, fields: Parameters, scores: Small, part: Small) -> Small:
    return problem.on_part(carry.applied_to(problem.objective, fields), part).values(scores)


def _weights(trials: Sequence[Trial], lead: int, part: int) -> np.ndarray:
    """From the best member, keep adding the one that most lowers the held-out loss of the mean score.

    Where a mean of scores is no good, as of two angles or two mixtures, the best member is left on its own.
    """
    folds = range(len(trials[lead].runs))
    sums = [np.stack([_sums(each.runs[fold], each.choice.n_rounds) for each in trials]) for fold in folds]
    fields = [[each.runs[fold].reference(each.choice.n_rounds) for each in trials] for fold in folds]

    def in_fold(fold: int, weights: np.ndarray) -> np.ndarray:
        judge, scores = trials[lead].runs[fold], np.tensordot(weights.astype(sums[fold].dtype), sums[fold], 1)
        mean_fields = _mean_fields(judge.setup.hooks, fields[fold], weights, lead)
        return drive(_judged, judge.problem, judge.carry, mean_fields, scores, np.uint16(part))

    def values(counts: np.ndarray) -> np.ndarray:
        return np.concatenate([in_fold(fold, counts / counts.sum()) for fold in folds])

    return _forward_selection(values, np.eye(len(trials)), lead)


def _forward_selection(values: Callable[[np.ndarray], np.ndarray], singles: np.ndarray, lead: int) -> np.ndarray:
    first = values(singles[lead]).astype(np.float64)

    def rise(counts: np.ndarray) -> float:
        rises = (values(counts) - first)[np.isfinite(first)]  # row by row, so that a few huge values hide nothing
        return rises.sum() if np.isfinite(rises).all() else np.inf

    path = [(0.0, singles[lead])]
    while len(path) < _PICKS:
        path.append(min(((rise(counts), counts) for counts in path[-1][1] + singles), key=lambda each: each[0]))
    counts = min(path, key=lambda each: each[0])[1]
    return counts / counts.sum()


def _interleaved(members: Sequence[Model]) -> Model:
    """All the members' rounds, ordered so that the first few are the beginning of each."""
    progress = np.concatenate([(np.arange(member.n_rounds) + 0.5) / member.n_rounds for member in members])
    model = joined(members)
    return model.replace(forest=model.forest.rounds(np.argsort(progress, kind="stable")))


def _history(model: Model, lead: Run, carry: Carry, origin: Origin) -> dict[str, np.ndarray]:
    """The losses and metrics, worked out after a few of the rounds and the last, and interpolated between."""
    bins, forest, dtype = model.with_added(binned_rows(origin.data.rows.table)), model.forest, origin.data.layout.dtype
    ends = np.unique(np.geomspace(1, model.n_rounds, _ROUNDS_SCORED).round().astype(int))
    sums, losses = np.asarray(forest.start)[:, None] + (0 if origin.sums is None else np.asarray(origin.sums)), []
    for first, end in zip([0, *ends], ends, strict=False):
        sums = sums + forest.rounds(slice(first, end)).replace(start=np.zeros(model.n_outputs)).sums(bins)
        carry = carry._replace(reading=carry.reading._replace(scores=jax.device_put(sums.astype(dtype))))
        losses.append(np.array(drive(mean_losses, lead.problem, carry)))
        fill_host_metrics(lead.problem, carry, losses[-1])
    rounds = np.arange(1, model.n_rounds + 1)
    return {name: np.interp(rounds, ends, curve) for name, curve in lead.setup.history(np.stack(losses)).items()}
