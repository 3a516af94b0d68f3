"""The stages of a fit: choosing the rounds and the style of the trees on held-out rows, then boosting on all rows."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxboost.boosting import defaults
from jaxboost.boosting.config import Config
from jaxboost.boosting.diagnosis import why_nothing_was_learned
from jaxboost.boosting.setup import start_on
from jaxboost.data.dataset import HELD_OUT
from jaxboost.data.messages import warn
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
from jaxboost.training.schedule import PACES, Schedule, final_plan, pilot_plan

_PINNED = "pinned"  # what a pilot keeps beside its curves
_LIKELY_RUNS = 3  # a pilot's folds and the final run
_ROUNDS_WITHOUT_HOLDOUT = 100  # for data with one row, or one group


class Trial(NamedTuple):
    """Runs that held-out rows have stopped."""

    choice: Choice
    runs: list[Run]


@dataclass
class Stages:
    """One call of `fit`, whose arguments have been checked."""

    origin: Origin
    config: Config
    schedule: Schedule
    callbacks: Sequence[Callback]
    verbose: bool | int | None
    checkpoint_path: str | os.PathLike[str] | None
    folds: Sequence[Fold] | None = None  # the user's, for the pilot

    def __post_init__(self) -> None:
        setup, data = self.origin.setup, self.origin.data
        self.is_piloted = self.schedule.patience is not None and len(data.layout.sizes) == 1
        self._watched, self.validation_part = ("held_out", HELD_OUT) if self.is_piloted else [*setup.parts.items()][-1]
        self._likely_rounds = self.schedule.likely_rounds * (_LIKELY_RUNS if self.is_piloted else 1)
        self._model_so_far: Callable[[], Model] | None = None
        self._checkpoint: Checkpoint | None = None
        self.chosen: dict[str, float] = {}  # the settings that the held-out rows chose

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        """The scope of all that follows. Ctrl-C leaves it with the model so far."""
        data = self.origin.data
        if data.processes.size > 1:
            data.processes.agree(self._identity() | {"use of a checkpoint": self.checkpoint_path is None})
        if self.checkpoint_path is not None:
            self._checkpoint = Checkpoint(
                self.checkpoint_path, fingerprint.of_data(data) | self._identity(), data.processes
            )
        try:
            yield
        except KeyboardInterrupt:
            if self._model_so_far is None:
                raise
            raise Interrupted(self._model_so_far()) from None
        finally:
            release_scratch()

    def fit(self) -> Model:
        """Choose the rounds, unless the settings or an evaluation set will, and boost."""
        if self.schedule.patience is None:
            model, run = self._boost(self.origin, self.schedule.most_rounds)
        elif not self.is_piloted:
            model, run = self.stopped(self.try_out([self.origin], callbacks=self.callbacks))
        else:
            choice = self._audition()
            self.warn_if_futile(choice)
            model, run = self.finish(self.origin.grown_with(choice.changes), choice)
            self.chosen = dict(choice.changes)
        if defaults.is_auto(self.config.learning_rate):
            self.chosen["learning_rate"] = round(float(np.max(run.setup.plan.rate)), 6)  # type: ignore[arg-type]
        warn_if_idle(model, run)
        return model

    def _audition(self) -> Choice:
        """The pilot: try the usual trees, and each other style that might do better, on the same folds."""
        checkpoint, styles = self._checkpoint, [None, *defaults.AUDITIONS]
        first, best = (0, None) if checkpoint is None else (checkpoint.stage, checkpoint.choice)
        folds = self.pilot_origins() if first < len(styles) else []
        for stage in range(first, len(styles) if folds else first):
            if (changes := self._worth_trying(styles[stage], best)) is None:
                continue
            if checkpoint is not None:
                checkpoint.stage, checkpoint.choice = stage, best
            choice = self.try_out([fold.grown_with(changes) for fold in folds]).choice._replace(changes=changes)
            best = choice if best is None or choice.loss < best.loss else best
        best = best or Choice(min(self.schedule.most_rounds, _ROUNDS_WITHOUT_HOLDOUT), {}, math.inf, False, {})
        if checkpoint is not None:
            checkpoint.stage, checkpoint.choice = len(styles), best
        return best

    def _worth_trying(self, audition: defaults.Audition | None, best: Choice | None) -> dict[str, float] | None:
        """The changes that put a style on top of the `best` so far, or None if it is not worth a trial."""
        if audition is None or best is None:
            return {}
        is_promising = audition.is_promising(best.n_rounds, self.origin.setup.n_outputs, self.origin.data)
        changes = self.changes_for([audition.style])
        return best.changes | changes if self.schedule.free_rate and is_promising and changes else None

    def changes_for(self, styles: Sequence[defaults.Style]) -> dict[str, float]:
        """What these styles change, of the settings that the user left to "auto"."""
        changes = {name: value for style in styles for name, value in style(self.origin.setup.plan.grow).items()}
        return {name: value for name, value in changes.items() if defaults.is_auto(getattr(self.config, name))}

    def pilot_origins(self) -> list[Origin]:
        """An origin for each fold; or just the one, if an evaluation set does the stopping."""
        origin, data = self.origin, self.origin.data
        if not self.is_piloted:
            return [origin]
        splits = self.folds or [
            Fold(~mask, mask) for mask in held_out_rows(data.on_host(), int(origin.setup.plan.seed))
        ]
        origins = [origin._replace(data=split.of(data)) for split in splits]
        if self.folds and origin.earlier is None:  # a random fold has about the start of all rows, but these may not
            origins = [each._replace(start=start_on(each.setup, each.data)) for each in origins]
        return origins

    def try_out(self, origins: Sequence[Origin], *, callbacks: Sequence[Callback] = (), label: str = "") -> Trial:
        """Boost from each origin, side by side, until their mean held-out loss stops falling."""
        runs = []
        for origin in origins:
            setup, schedule = pilot_plan(origin, self.schedule, self.validation_part)
            runs.append(Run(origin._replace(setup=setup.validated_on(self.validation_part)), self._likely_rounds))
        self._model_so_far, stopping = runs[0].model, schedule.stopping()
        bar = ProgressBar(self.verbose, ("choosing rounds" if self.is_piloted else "boosting") + label, None)
        train(runs, schedule.most_rounds, bar, stopping, self._watched, callbacks, self._checkpoint)
        model = runs[0].model()
        self._model_so_far = lambda: model  # which lets go of the folds' rows

        n_rounds, records = stopping.chosen_rounds(), [run.record for run in runs]
        losses = mean_over_folds([record.losses[: len(stopping.curve)] for record in records])
        curves = setup.history(losses, {"held_out": HELD_OUT}) if self.is_piloted else {}
        if setup.plan.pacing is not None:
            curves[PACES] = np.mean([np.asarray(record.paces)[: len(stopping.curve)] for record in records], axis=0)
        if (pinned := pinned_fields(runs, n_rounds)) is not None:
            curves[_PINNED] = pinned
        is_futile = n_rounds == 1 and stopping.curve[-1] > stopping.curve[0]
        return Trial(Choice(n_rounds, curves, stopping.best, is_futile, {}), runs)

    def warn_if_futile(self, choice: Choice) -> None:
        if choice.is_futile and self.is_piloted:
            warn(
                "The model learned next to nothing: more trees only raised the loss on held-out rows. The features may "
                "not predict the target, or the rows may be too few or out of step with y."
            )

    def stopped(self, trial: Trial) -> tuple[Model, Run]:
        """The best round's model, of a run that an evaluation set stopped."""
        return trial.runs[0].model(trial.choice.n_rounds, trial.choice.curves.get(_PINNED)), trial.runs[0]

    def finish(self, origin: Origin, pilot: Choice) -> tuple[Model, Run]:
        """Boost on all the training rows, as far as the `pilot` says."""
        curves = dict(pilot.curves)
        origin = origin._replace(setup=origin.setup.with_plan(pinned=curves.pop(_PINNED, None)))
        setup, n_rounds, curves = final_plan(origin, self.schedule, pilot.n_rounds, curves)
        model, run = self._boost(origin._replace(setup=setup), n_rounds)
        return _with_curves(model, curves, origin.earlier), run

    def _boost(self, origin: Origin, n_rounds: int) -> tuple[Model, Run]:
        run = Run(origin, self._likely_rounds)
        self._model_so_far, bar = run.model, ProgressBar(self.verbose, "boosting", n_rounds)
        train([run], n_rounds, bar, None, self._watched, self.callbacks, self._checkpoint)
        return run.model(None, origin.setup.plan.pinned), run

    def _identity(self) -> dict[str, str]:
        earlier = self.origin.earlier
        trees = earlier and (earlier.trees, earlier.values, earlier.start)
        automatic = [name for name, value in vars(self.config).items() if defaults.is_auto(value)]
        return fingerprint.of_setup(self.origin.setup, self.schedule, trees, self.folds, automatic)


def _with_curves(model: Model, curves: dict[str, np.ndarray], earlier: Model | None) -> Model:
    """The model with these curves of the new rounds in its history."""
    first, history = earlier.n_rounds if earlier else 0, dict(model.history)
    for name, curve in curves.items():
        history[name] = np.full(model.n_rounds, np.nan)
        history[name][:first] = earlier.history.get(name, np.nan) if earlier else np.nan
        shown = curve[: model.n_rounds - first]
        history[name][first : first + len(shown)] = shown
    return model.replace(history=history)


def warn_if_idle(model: Model, run: Run) -> None:
    """Say why, if the model is a constant."""
    splits = model.trees.children[..., 0, 0] != model.trees.children[..., 0, 1]
    if model.n_rounds and not (splits.any() and model.values.any()):
        cause = why_nothing_was_learned(run.problem, run.carry, run.data)
        warn(f"The model learned nothing and predicts a constant: {cause}.")
