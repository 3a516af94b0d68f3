"""The stages of a fit: choosing the number of rounds on held-out rows, then boosting on all rows."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxboost.boosting import defaults
from jaxboost.boosting.core import Setup
from jaxboost.boosting.diagnosis import why_nothing_was_learned
from jaxboost.boosting.pacing import Pacing
from jaxboost.data.dataset import Dataset
from jaxboost.model.model import Model
from jaxboost.training import fingerprint
from jaxboost.training.bounds import with_bounds
from jaxboost.training.checkpoint import Checkpoint, Choice
from jaxboost.training.folds import Fold
from jaxboost.training.loop import train
from jaxboost.training.monitor import Callback, Interrupted, ProgressBar
from jaxboost.training.run import Run, scores_of
from jaxboost.training.stopping import EarlyStopping, held_out_rows

_PACES = "paces"
_ROUNDS_WITHOUT_HOLDOUT = 100  # for data with one row, or one group


class Schedule(NamedTuple):
    """When to stop."""

    most_rounds: int
    patience: int | None  # None runs all the rounds
    suffix: str  # of the name of the curve to stop on
    free_rate: bool = False  # the learning rate is to be chosen along with the rounds


@dataclass
class Stages:
    """One call of `fit`, whose arguments have been checked."""

    setup: Setup
    data: Dataset
    schedule: Schedule
    earlier: Model | None
    callbacks: Sequence[Callback]
    verbose: bool | int | None
    checkpoint_path: str | os.PathLike[str] | None
    folds: Sequence[Fold] | None = None  # the user's, for the pilot

    def __post_init__(self) -> None:
        self._raw = None if self.earlier is None else scores_of(self.earlier, self.data)
        self._model_so_far: Callable[[], Model] | None = None

    def fit(self) -> Model:
        """Choose the rounds, unless the settings or an evaluation set will, and boost."""
        self._check_processes_agree()
        checkpoint, schedule = self._open_checkpoint(), self.schedule
        piloted = schedule.patience is not None and len(self.data.layout.sizes) == 1
        try:
            choice = self._choose(checkpoint) if piloted else Choice(schedule.most_rounds, {})
            if checkpoint is not None:
                checkpoint.choice = choice
            final = self._slowed(choice) if piloted and schedule.free_rate else choice
            return self._boost(final, None if piloted else schedule.patience, checkpoint)
        except KeyboardInterrupt:
            if self._model_so_far is None:
                raise
            raise Interrupted(self._model_so_far()) from None

    def _choose(self, checkpoint: Checkpoint | None) -> Choice:
        """The pilot: boost on one or more folds until their held-out loss stops falling."""
        most_rounds, patience = self.schedule.most_rounds, self.schedule.patience or 1
        if self.schedule.free_rate:
            n_outputs, first = self.setup.n_outputs, self.earlier.n_rounds if self.earlier else 0
            pacing = Pacing.by_held_out_rows(n_outputs, first) if n_outputs > 1 else None
            self._change_pace(defaults.PILOT_HASTE, pacing)
            most_rounds, patience = defaults.PILOT_ROUNDS, -(-patience // defaults.PILOT_HASTE)
        if checkpoint is not None and checkpoint.choice is not None:
            return checkpoint.choice
        splits = self.folds or self._random_folds()
        if not splits:
            return Choice(min(most_rounds, _ROUNDS_WITHOUT_HOLDOUT), {})
        folds = [self._start(split.of(self.data)) for split in splits]
        self._model_so_far = folds[0].model
        stopping, watched = EarlyStopping(patience), "held_out" + self.schedule.suffix
        bar = ProgressBar(self.verbose, "choosing rounds", None)
        train(folds, most_rounds, bar, stopping, watched, checkpoint=checkpoint)
        model = folds[0].model()
        self._model_so_far = lambda: model  # which lets go of the fold's rows
        curves, n_rounds = {watched: np.array(stopping.curve)}, stopping.chosen_rounds()
        if n_rounds == 1 and stopping.curve[-1] > stopping.curve[0]:
            warnings.warn(
                "The model learned next to nothing: more trees only raised the loss on held-out rows. The features may "
                "not predict the target, or the rows may be too few or out of step with y.",
                stacklevel=4,
            )
        if self.setup.plan.pacing is not None:
            curves[_PACES] = np.mean([fold.paces[: len(stopping.curve)] for fold in folds], axis=0)
        return Choice(n_rounds, curves)

    def _random_folds(self) -> list[Fold]:
        return [Fold(~mask, mask) for mask in held_out_rows(self.data.on_host(), int(self.setup.plan.seed))]

    def _change_pace(self, factor: float, pacing: Pacing | None) -> None:
        rate = np.asarray(self.setup.plan.rate)
        plan = replace(self.setup.plan, rate=(rate * factor).astype(rate.dtype), pacing=pacing)
        self.setup = replace(self.setup, plan=plan)

    def _slowed(self, pilot: Choice) -> Choice:
        """Go about as far as the pilot did, in smaller steps. Its curves are stretched to match."""
        (stretch, n_rounds), curves, pacing = defaults.final_pace(pilot.n_rounds), dict(pilot.curves), None
        if self.setup.plan.pacing is not None and _PACES in curves:
            pacing = self.setup.plan.pacing.repeating(curves.pop(_PACES), stretch)
        self._change_pace(1 / stretch, pacing)
        reached = np.arange(1, n_rounds + 1) / stretch - 1
        return Choice(n_rounds, {k: np.interp(reached, np.arange(len(c)), c, right=np.nan) for k, c in curves.items()})

    def _boost(self, choice: Choice, patience: int | None, checkpoint: Checkpoint | None) -> Model:
        """Boost on all the training rows. With a `patience`, stop on the last evaluation set."""
        run = self._start(self.data)
        self._model_so_far = run.model
        stopping = None if patience is None else EarlyStopping(patience)
        watched = [*self.setup.parts][-1] + self.schedule.suffix
        bar = ProgressBar(self.verbose, "boosting", None if stopping else choice.n_rounds)
        train([run], choice.n_rounds, bar, stopping, watched, self.callbacks, checkpoint)
        model = run.model(stopping.chosen_rounds() if stopping else None)
        _warn_if_idle(model, run)
        return self._with_curves(with_bounds(model, run.problem, run.data), choice.curves)

    def _start(self, data: Dataset) -> Run:
        return Run(self.setup, data, self.earlier, self._raw)

    def _with_curves(self, model: Model, curves: dict[str, np.ndarray]) -> Model:
        """The model with these curves of the new rounds in its history."""
        first, history = self.earlier.n_rounds if self.earlier else 0, dict(model.history)
        for name, curve in curves.items():
            history[name] = np.full(model.n_rounds, np.nan)
            history[name][:first] = self.earlier.history.get(name, np.nan) if self.earlier else np.nan
            shown = curve[: model.n_rounds - first]
            history[name][first : first + len(shown)] = shown
        return model.replace(history=history)

    def _identity(self) -> dict[str, str]:
        earlier = self.earlier and (self.earlier.trees, self.earlier.values, self.earlier.start)
        return fingerprint.of_setup(self.setup, self.schedule, earlier, self.folds)

    def _check_processes_agree(self) -> None:
        if self.data.processes.size > 1:
            self.data.processes.agree(self._identity() | {"use of a checkpoint": self.checkpoint_path is None})

    def _open_checkpoint(self) -> Checkpoint | None:
        if self.checkpoint_path is None:
            return None
        return Checkpoint(self.checkpoint_path, fingerprint.of_data(self.data) | self._identity(), self.data.processes)


def _warn_if_idle(model: Model, run: Run) -> None:
    splits = model.trees.children[..., 0, 0] != model.trees.children[..., 0, 1]
    if model.n_rounds and not (splits.any() and model.values.any()):
        cause = why_nothing_was_learned(run.problem, run.carry, run.data)
        warnings.warn(f"The model learned nothing and predicts a constant: {cause}.", stacklevel=5)
