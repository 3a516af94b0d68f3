"""Cross-validation, which also chooses the number of rounds."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxboost.boosting.config import SETTINGS, Config, is_number, refuse_unknown
from jaxboost.boosting.core import precision_of, set_up
from jaxboost.data.dataset import HELD_OUT, Dataset
from jaxboost.kernels import host
from jaxboost.model.model import Model
from jaxboost.training.bounds import with_bounds
from jaxboost.training.fit import default_loss, metric_suffix, named_metrics, patience, settings_used
from jaxboost.training.loop import train
from jaxboost.training.monitor import ProgressBar
from jaxboost.training.run import Run
from jaxboost.training.stopping import MOST_ROUNDS, EarlyStopping, assign_folds, class_labels


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The result of `cross_validate`.

    Attributes:
        n_rounds: The round count with the least mean held-out loss.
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


def cross_validate(
    X: Any,
    y: Any,
    loss: Any = None,
    *,
    folds: Any = 5,
    stratify: Any = "auto",
    sample_weight: Any = None,
    offset: Any = None,
    group: Any = None,
    categorical_features: Sequence[int | str] = (),
    metrics: Any = None,
    early_stopping_rounds: int | None = None,
    stop_on: str | None = None,
    verbose: bool | int | None = None,
    **settings: Any,
) -> CrossValidation:
    """Boost on each fold side by side, and find the round count with the least mean held-out loss.

    The rows are binned and the round is compiled once for all folds. Bins do not depend on the target.

    Args:
        X: As for `fit`, as is every argument but `folds` and `stratify`.
        y: An array or any pytree of per-row arrays.
        loss: The loss.
        folds: A number of random folds, which keep each `group` whole; or a scikit-learn splitter; or pairs of
            (training rows, held-out rows); or each row's fold label.
        stratify: Labels to spread evenly over random folds. "auto" takes `y` if it looks like classes.
        sample_weight: Relative weights.
        offset: Added to the scores.
        group: Each row's group label.
        categorical_features: Numeric columns that hold category codes.
        metrics: More functions to record.
        early_stopping_rounds: How long to wait for an improvement.
        stop_on: The metric to choose the round count by, in place of the loss.
        verbose: Whether to show a progress bar.
        **settings: Any of `Config`'s. An integer `n_estimators` is the most rounds.

    Examples:
        >>> X = np.linspace(0, 1, 200)[:, None]
        >>> result = cross_validate(X, np.sin(6 * X[:, 0]), folds=3, n_estimators=30)
        >>> result.history["held_out"].shape, result.raw.shape
        ((3, 30), (200,))
    """
    refuse_unknown(settings, [*SETTINGS, *cross_validate.__kwdefaults__])  # type: ignore[misc]
    config = Config(**settings)
    if config.n_estimators == 0 or (early_stopping_rounds is not None and early_stopping_rounds < 1):
        raise ValueError("n_estimators and early_stopping_rounds must be at least 1.")
    binning = {"max_bin": config.max_bin or 255, "categorical_features": categorical_features}
    data = Dataset(X, y, sample_weight=sample_weight, offset=offset, group=group, **binning)  # type: ignore[arg-type]
    with precision_of(data):
        setup = set_up(data, default_loss(loss), config, named_metrics(metrics))
        masks = list(_masks(data, folds, stratify, int(setup.plan.seed)))
        runs = [Run(setup, _fold(data, *pair)) for pair in masks]
        n_rounds = int(config.n_estimators) if is_number(config.n_estimators) else MOST_ROUNDS
        stopping = EarlyStopping(
            early_stopping_rounds or (n_rounds if is_number(config.n_estimators) else patience(setup))
        )
        train(
            runs,
            n_rounds,
            ProgressBar(verbose, "cross-validating", None),
            stopping,
            "held_out" + metric_suffix(setup, stop_on),
        )
    best = stopping.chosen_rounds()
    models = [with_bounds(run.model(best), run.problem, run.data) for run in runs]
    losses = np.stack([run.losses[: len(stopping.curve)] for run in runs])
    history = setup.history(losses, setup.parts | {"held_out": HELD_OUT})
    raw = _out_of_fold(data, models, [held for _, held in masks])
    return CrossValidation(best, history, raw, models, settings_used(config, data, models[0]))


def _masks(data: Dataset, folds: Any, stratify: Any, seed: int) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """Each fold's training rows and held-out rows."""
    n_rows, rows = data.n_rows, data.rows
    group = None if rows.group is None else np.asarray(rows.group)[:n_rows]
    strata = class_labels(data) if isinstance(stratify, str) and stratify == "auto" else stratify
    if strata is True:
        strata = np.asarray(rows.y)[:n_rows]
    elif strata is False or strata is None:
        strata = None
    elif np.shape(strata := np.asarray(strata)) != (n_rows,):
        raise ValueError(f'stratify must be "auto", True, False, or one label for each of the {n_rows:,} rows.')

    if isinstance(folds, numbers.Integral):
        most = n_rows if group is None else group.max() + 1
        if not 2 <= int(folds) <= most:
            raise ValueError(f"folds must be from 2 to {most:,}, the number of rows or groups, not {folds}.")
        folds = assign_folds(n_rows, int(folds), seed, group, strata)
    elif hasattr(folds, "get_n_splits"):
        folds = folds.split(np.empty((n_rows, 0)), strata, group)
    folds = list(folds)
    if len(folds) == n_rows and np.isscalar(folds[0]):
        labels = np.asarray(folds)
        folds = [(labels != label, labels == label) for label in np.unique(labels)]
    if not folds or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in folds):
        raise ValueError("folds must be a number, a splitter, (training, held-out) pairs, or a label for each row.")

    weighted = np.asarray(rows.weight)[:n_rows] > 0
    for index, pair in enumerate(folds):
        training, held = np.zeros((2, n_rows), bool)
        training[np.asarray(pair[0])], held[np.asarray(pair[1])] = True, True
        if (training & held).any() or not (training & weighted).any() or not (held & weighted).any():
            raise ValueError(f"Fold {index} must have some training rows and some other, held-out rows.")
        if group is not None and np.isin(group[held], group[training]).any():
            raise ValueError(f"Fold {index} has rows of one group on both sides. Use a grouped splitter, or a number.")
        yield training, held


def _fold(data: Dataset, training: np.ndarray, held: np.ndarray) -> Dataset:
    if not (training | held).all():
        data = data.replace(sample_weight=np.asarray(data.rows.weight)[: data.n_rows] * (training | held))
    return data.hold_out(held)


def _out_of_fold(data: Dataset, models: list[Model], masks: list[np.ndarray]) -> np.ndarray:
    """Each row's mean score from the models that held it out."""
    bins, total = np.asarray(data.rows.table.bins)[: data.n_rows], np.zeros((data.n_rows, models[0].n_outputs))
    for model, held in zip(models, masks, strict=True):
        total[held] += host.Forest(model.trees, model.values).scores(bins[held]).T + model.start
    times_held = np.sum(masks, axis=0)
    raw = total / np.where(times_held > 0, times_held, np.nan)[:, None]
    if data.rows.offset is not None:
        raw += np.asarray(data.rows.offset).T[: data.n_rows]
    return raw[:, 0] if raw.shape[1] == 1 else raw
