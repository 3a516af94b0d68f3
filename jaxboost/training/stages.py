"""The stages of a fit: choosing the number of rounds on held-out rows, then boosting on all rows."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxboost.boosting import defaults
from jaxboost.boosting.diagnosis import why_nothing_was_learned
from jaxboost.boosting.pacing import Pacing
from jaxboost.boosting.setup import start_on
from jaxboost.data.dataset import HELD_OUT
from jaxboost.kernels.memory import release_scratch
from jaxboost.model.model import Model
from jaxboost.training import fingerprint
from jaxboost.training.checkpoint import Checkpoint, Choice
from jaxboost.training.folds import Fold
from jaxboost.training.holdout import held_out_rows
from jaxboost.training.loop import mean_over_folds, train
from jaxboost.training.monitor import Callback, Interrupted, ProgressBar
from jaxboost.training.origin import Origin
from jaxboost.training.pinning import pinned_fields
from jaxboost.training.run import Run
from jaxboost.training.stopping import EarlyStopping

_PACES, _PINNED = "paces", "pinned"  # what a pilot keeps beside its curves
_LIKELY_RUNS = 3  # a pilot's folds and the final run
_ROUNDS_WITHOUT_HOLDOUT = 100  # for data with one row, or one group


class Schedule(NamedTuple):
    """When to stop."""

    most_rounds: int
    patience: int | None  # None runs all the rounds
    stop_on: str | None  # a metric, in place of the loss
    higher_is_better: bool
    free_rate: bool = False  # the learning rate is to be chosen along with the rounds

    @property
    def likely_rounds(self) -> int:
        return self.most_rounds if self.patience is None else min(self.most_rounds, 10 * self.patience)

    def stopping(self, patience: int) -> EarlyStopping:
        return EarlyStopping(patience, self.stop_on, self.higher_is_better)


@dataclass
class Stages:
    """One call of `fit`, whose arguments have been checked."""

    origin: Origin
    schedule: Schedule
    callbacks: Sequence[Callback]
    verbose: bool | int | None
    checkpoint_path: str | os.PathLike[str] | None
    folds: Sequence[Fold] | None = None  # the user's, for the pilot

    def __post_init__(self) -> None:
        self.setup, self.data, self.earlier = self.origin.setup, self.origin.data, self.origin.earlier
        self._model_so_far: Callable[[], Model] | None = None
        self._is_piloted = self.schedule.patience is not None and len(self.data.layout.sizes) == 1
        self._likely_rounds = self.schedule.likely_rounds * (_LIKELY_RUNS if self._is_piloted else 1)

    def fit(self) -> Model:
        """Choose the rounds, unless the settings or an evaluation set will, and boost."""
        self._check_processes_agree()
        checkpoint, schedule = self._open_checkpoint(), self.schedule
        piloted = self._is_piloted
        try:
            choice = self._choose(checkpoint) if piloted else Choice(schedule.most_rounds, {})
            if checkpoint is not None:
                checkpoint.choice = choice
            curves = dict(choice.curves)
            self.setup = self.setup.with_plan(pinned=curves.pop(_PINNED, None))
            final = Choice(choice.n_rounds, curves)
            if piloted and schedule.free_rate:
                final = self._repeated(final) if self.setup.hooks.trains_network else self._slowed(final)
            return self._boost(final, None if piloted else schedule.patience, checkpoint)
        except KeyboardInterrupt:
            if self._model_so_far is None:
                raise
            raise Interrupted(self._model_so_far()) from None
        finally:
            release_scratch()

    def _choose(self, checkpoint: Checkpoint | None) -> Choice:
        """The pilot: boost on one or more folds until their held-out loss stops falling."""
        most_rounds, patience = self.schedule.most_rounds, self.schedule.patience or 1
        if self.schedule.free_rate:
            beside_network, n_outputs = self.setup.hooks.trains_network, self.setup.n_outputs
            paces = defaults.PACES_BESIDE_NETWORK if beside_network else defaults.PILOT_PACES
            steered = n_outputs > 1 or beside_network
            pacing = Pacing.listed(np.outer(paces, np.ones(n_outputs)), self.origin.first_round, steered=steered)
            self._change_rate(defaults.PILOT_HASTE, pacing)
            most_rounds, patience = len(paces), math.ceil(patience / (defaults.PILOT_HASTE * paces.min()))
        if checkpoint is not None and checkpoint.choice is not None:
            return checkpoint.choice
        splits = self.folds or self._random_folds()
        if not splits:
            return Choice(min(most_rounds, _ROUNDS_WITHOUT_HOLDOUT), {})
        setup = self.setup.validated_on(HELD_OUT)
        origins = [self.origin._replace(setup=setup, data=split.of(self.data)) for split in splits]
        if self.folds and self.earlier is None:  # a random fold has about the start of all rows, but these may not
            origins = [origin._replace(start=start_on(setup, origin.data)) for origin in origins]
        folds = [Run(origin, self._likely_rounds) for origin in origins]
        self._model_so_far = folds[0].model
        stopping, bar = self.schedule.stopping(patience), ProgressBar(self.verbose, "choosing rounds", None)
        train(folds, most_rounds, bar, stopping, checkpoint=checkpoint)
        model = folds[0].model()
        self._model_so_far = lambda: model  # which lets go of the folds' rows

        n_rounds, n_run = stopping.chosen_rounds(), len(stopping.curve)
        if n_rounds == 1 and stopping.curve[-1] > stopping.curve[0]:
            warnings.warn(
                "The model learned next to nothing: more trees only raised the loss on held-out rows. The features may "
                "not predict the target, or the rows may be too few or out of step with y.",
                stacklevel=4,
            )
        losses = mean_over_folds([fold.record.losses[:n_run] for fold in folds])
        curves = setup.history(losses, {"held_out": HELD_OUT})
        if setup.plan.pacing is not None:
            curves[_PACES] = np.mean([np.asarray(fold.record.paces)[:n_run] for fold in folds], axis=0)
        if (pinned := pinned_fields(folds, n_rounds)) is not None:
            curves[_PINNED] = pinned
        return Choice(n_rounds, curves)

    def _random_folds(self) -> list[Fold]:
        return [Fold(~mask, mask) for mask in held_out_rows(self.data.on_host(), int(self.setup.plan.seed))]

    def _change_rate(self, factor: float, pacing: Pacing | None) -> None:
        rate = np.asarray(self.setup.plan.rate)
        self.setup = self.setup.with_plan(rate=(rate * factor).astype(rate.dtype), pacing=pacing)

    def _repeated(self, pilot: Choice) -> Choice:
        """Take the pilot's own steps. In more rounds, a network would be trained for longer than was tested."""
        curves = dict(pilot.curves)
        if _PACES in curves:
            paces = curves.pop(_PACES)[: pilot.n_rounds]
            self._change_rate(paces.mean(), Pacing.listed(paces / paces.mean(), self.origin.first_round, steered=False))
        return Choice(pilot.n_rounds, curves)

    def _slowed(self, pilot: Choice) -> Choice:
        """Go about as far as the pilot did, in smaller steps. Its paces and curves are stretched to match."""
        steps, curves = defaults.final_steps(pilot.n_rounds), dict(pilot.curves)
        # How many of the pilot's rounds went as far as the final ones have, after each of those.
        reached = np.interp(
            steps.cumsum(), [0, *defaults.PILOT_PACES.cumsum()], np.arange(len(defaults.PILOT_PACES) + 1)
        )
        paces = np.outer(steps / steps.mean(), np.ones(self.setup.n_outputs))
        if _PACES in curves:
            slowed = curves.pop(_PACES)
            slowed = slowed / defaults.PILOT_PACES[: len(slowed), None]
            paces *= slowed[np.clip(np.ceil(reached - 1e-9).astype(int) - 1, 0, len(slowed) - 1)]
        self._change_rate(steps.mean(), Pacing.listed(paces, self.origin.first_round, steered=False))
        return Choice(
            len(steps), {k: np.interp(reached - 1, np.arange(len(c)), c, right=np.nan) for k, c in curves.items()}
        )

    def _boost(self, choice: Choice, patience: int | None, checkpoint: Checkpoint | None) -> Model:
        """Boost on all the training rows. With a `patience`, stop on the last evaluation set."""
        last_name, last_part = [*self.setup.parts.items()][-1]
        stopping = None if patience is None else self.schedule.stopping(patience)
        setup = self.setup.validated_on(last_part if stopping else None)
        run = Run(self.origin._replace(setup=setup), self._likely_rounds)
        self._model_so_far = run.model
        bar = ProgressBar(self.verbose, "boosting", None if stopping else choice.n_rounds)
        train([run], choice.n_rounds, bar, stopping, last_name, self.callbacks, checkpoint)
        if stopping is None:
            model = run.model(None, self.setup.plan.pinned)
        else:
            model = run.model(stopping.chosen_rounds(), pinned_fields([run], stopping.chosen_rounds()))
        _warn_if_idle(model, run)
        return self._with_curves(model, choice.curves)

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
