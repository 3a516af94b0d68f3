"""Cross-validation, which also chooses the number of rounds."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxboost.boosting.config import SETTINGS, Config, is_number, refuse_unknown
from jaxboost.boosting.setup import precision_of, start_on
from jaxboost.boosting.signatures import passes_on
from jaxboost.data.dataset import HELD_OUT, Dataset
from jaxboost.data.table import binned_rows
from jaxboost.loss import LossLike
from jaxboost.metrics.names import Metrics, named_metrics
from jaxboost.model.model import Model
from jaxboost.training.direction import higher_is_better
from jaxboost.training.fit import (
    as_dataset,
    check_options,
    default_loss,
    fit,
    patience,
    refuse_oversized_trees,
    settings_used,
)
from jaxboost.training.folds import Fold, Folds, kept_rows, n_given_rows, read_folds
from jaxboost.training.loop import train
from jaxboost.training.monitor import ProgressBar
from jaxboost.training.origin import Origin
from jaxboost.training.pinning import pinned_fields
from jaxboost.training.run import Run
from jaxboost.training.schedule import Schedule
from jaxboost.training.stopping import MOST_ROUNDS


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The result of `cross_validate`.

    Attributes:
        n_rounds: The round count with the least mean held-out loss, or the best mean of the metric `stop_on`.
        history: "train", "held_out" and each metric's curves, as (folds, rounds).
        raw: Each row's score from the model that held it out, offset included; NaN if none did.
        models: Each fold's model, with `n_rounds` rounds.
        settings: What was used, with `n_rounds` as `n_estimators`: pass `**settings` to `fit` for the final model.
    """

    n_rounds: int
    history: dict[str, np.ndarray]
    raw: np.ndarray
    models: list[Model]
    settings: dict[str, Any]

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """Each fold's losses and metrics after `n_rounds` rounds."""
        return {name: curves[:, self.n_rounds - 1] for name, curves in self.history.items()}

    @property
    def loss(self) -> float:
        """The mean held-out loss after `n_rounds` rounds."""
        return float(self.scores["held_out"].mean())

    def __repr__(self) -> str:
        spread = self.scores["held_out"].std()
        return f"CrossValidation({len(self.models)} folds, {self.n_rounds} rounds, loss {self.loss:.5g} ± {spread:.2g})"


@passes_on(fit, SETTINGS)
def cross_validate(
    X: Any,
    y: Any = None,
    loss: LossLike | None = None,
    *,
    folds: Folds = 5,
    stratify: Any = "auto",
    sample_weight: Any = None,
    offset: Any = None,
    group: Any = None,
    categorical_features: Sequence[int | str] = (),
    metrics: Metrics | None = None,
    early_stopping_rounds: int | None = None,
    stop_on: str | None = None,
    verbose: bool | int | None = None,
    **settings: Any,
) -> CrossValidation:
    """Boost on each fold side by side, and find the round count with the least mean held-out loss.

    The rows are binned and the round is compiled once for all folds. Bins do not depend on the target.

    Args:
        folds: A number of random folds, which keep each `group` whole; a scikit-learn splitter; a list of pairs
            (training rows, held-out rows), as positions or masks; or each row's fold label.
        stratify: Labels to spread evenly over random folds, or to give a splitter as its `y`. True takes `y`, and
            "auto" does if it looks like classes.

    Examples:
        >>> X = np.linspace(0, 1, 200)[:, None]
        >>> result = cross_validate(X, np.sin(6 * X[:, 0]), folds=3, n_estimators=30)
        >>> result.history["held_out"].shape, result.raw.shape
        ((3, 30), (200,))
    """
    refuse_unknown(settings, inspect.signature(cross_validate).parameters)
    check_options(early_stopping_rounds, verbose)
    config, loss, named = Config(**settings), default_loss(loss), named_metrics(metrics, stop_on)
    if config.n_estimators == 0:
        raise ValueError("To cross-validate, n_estimators must be at least 1.")
    if isinstance(X, Dataset) and X.processes.size > 1:
        raise ValueError("cross_validate needs a Dataset that one process holds. Across several, use fit(folds=...).")
    refuse_oversized_trees(X, None, config)
    about_rows = {"sample_weight": sample_weight, "offset": offset, "group": group}
    data = as_dataset(X, y, config, categorical_features, None, about_rows, drop_weightless=False)

    origin = Origin.of(data, loss, config, named)
    data, setup = origin.data, origin.setup.validated_on(HELD_OUT)
    with precision_of(data):
        splits = read_folds(folds, data, int(setup.plan.seed), stratify)
        if is_number(config.n_estimators):
            most_rounds = wait = int(config.n_estimators)
        else:
            most_rounds, wait = MOST_ROUNDS, patience(setup)
        schedule = Schedule(most_rounds, early_stopping_rounds or wait, stop_on, higher_is_better(origin, stop_on))
        # Each fold has a start of its own, so that nothing of its held-out rows is in its scores.
        origins = [Origin(rows, setup, start_on(setup, rows)) for rows in (split.of(data) for split in splits)]
        runs = [Run(each, len(splits) * schedule.likely_rounds) for each in origins]
        stopping = schedule.stopping()
        train(runs, most_rounds, ProgressBar(verbose, "cross-validating", None), stopping)
        best = stopping.chosen_rounds()
        models = [run.model(best, pinned_fields([run], best)) for run in runs]
    losses = np.stack([run.record.losses[: len(stopping.curve)] for run in runs])
    history = setup.history(losses, setup.parts | {"held_out": HELD_OUT})
    raw = _out_of_fold(data, models, splits)
    return CrossValidation(best, history, raw, models, settings_used(config, setup, models[0]))


def _out_of_fold(data: Dataset, models: list[Model], splits: list[Fold]) -> np.ndarray:
    """For each row of the user's X, the mean score from the models that held it out."""
    masks = [split.held_out for split in splits]
    bins, total = binned_rows(data.rows.table)[: data.n_rows], np.zeros((data.n_rows, models[0].n_outputs))
    for model, held in zip(models, masks, strict=True):
        total[held] += model.forest.scores(bins[held]).T
    times_held = np.sum(masks, axis=0)
    raw = total / np.where(times_held > 0, times_held, np.nan)[:, None]
    if data.rows.offset is not None:
        raw += np.asarray(data.rows.offset).T[: data.n_rows]
    in_place = np.full((n_given_rows(data), raw.shape[1]), np.nan)
    in_place[kept_rows(data)] = raw
    return in_place[:, 0] if raw.shape[1] == 1 else in_place
