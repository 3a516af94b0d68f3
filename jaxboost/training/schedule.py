"""How many rounds a run may take, and how long their steps are: the pilot's, and from those the final run's."""

import math
from typing import NamedTuple

import numpy as np

from jaxboost.boosting import defaults
from jaxboost.boosting.pacing import Pacing
from jaxboost.boosting.setup import Setup
from jaxboost.data.dataset import HELD_OUT
from jaxboost.training.origin import Origin
from jaxboost.training.stopping import EarlyStopping

PACES = "paces"  # what a pilot keeps beside its curves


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

    def stopping(self) -> EarlyStopping:
        assert self.patience is not None
        return EarlyStopping(self.patience, self.stop_on, self.higher_is_better)


def _hastened(setup: Setup, factor: float, pacing: Pacing | None) -> Setup:
    rate = np.asarray(setup.plan.rate)
    return setup.with_plan(rate=(rate * factor).astype(rate.dtype), pacing=pacing)


def pilot_plan(origin: Origin, schedule: Schedule, part: int) -> tuple[Setup, Schedule]:
    """For a run that this `part` of the rows stops. If a final run will follow, it takes larger steps."""
    setup, n_outputs, beside_network = origin.setup, origin.setup.n_outputs, origin.setup.hooks.trains_network
    if not schedule.free_rate or (part != HELD_OUT and n_outputs == 1):
        return setup, schedule
    if part != HELD_OUT:
        return setup.with_plan(pacing=Pacing.steered_by(part, np.ones((1, n_outputs)), origin.first_round)), schedule
    paces = defaults.PACES_BESIDE_NETWORK if beside_network else defaults.PILOT_PACES
    table, first = np.outer(paces, np.ones(n_outputs)), origin.first_round
    pacing = Pacing.steered_by(part, table, first) if n_outputs > 1 or beside_network else Pacing.listed(table, first)
    patience = math.ceil((schedule.patience or 1) / (defaults.PILOT_HASTE * paces.min()))
    return _hastened(setup, defaults.PILOT_HASTE, pacing), schedule._replace(most_rounds=len(paces), patience=patience)


def final_plan(
    origin: Origin, schedule: Schedule, n_rounds: int, curves: dict[str, np.ndarray]
) -> tuple[Setup, int, dict[str, np.ndarray]]:
    """From a pilot's best `n_rounds` and its curves, the final run's setup and rounds, and the curves to match."""
    if not schedule.free_rate:
        return origin.setup, n_rounds, curves
    curves, first = dict(curves), origin.first_round
    paced = curves.pop(PACES, np.ones((n_rounds, origin.setup.n_outputs)))
    if origin.setup.hooks.trains_network:  # in more rounds, it would be trained for longer than was tested
        mean = paced[:n_rounds].mean()
        pacing = Pacing.listed(paced[:n_rounds] / mean, first)
        return _hastened(origin.setup, defaults.PILOT_HASTE * mean, pacing), n_rounds, curves

    steps = defaults.final_steps(n_rounds)
    # How many of the pilot's rounds went as far as the final ones have, after each of those.
    reached = np.interp(steps.cumsum(), [0, *defaults.PILOT_PACES.cumsum()], np.arange(len(defaults.PILOT_PACES) + 1))
    slowed = paced / defaults.PILOT_PACES[: len(paced), None]
    slowed = slowed[np.clip(np.ceil(reached - 1e-9).astype(int) - 1, 0, len(slowed) - 1)]
    pacing = Pacing.listed((steps / steps.mean())[:, None] * slowed, first)
    curves = {name: np.interp(reached - 1, np.arange(len(c)), c, right=np.nan) for name, c in curves.items()}
    return _hastened(origin.setup, defaults.PILOT_HASTE * steps.mean(), pacing), len(steps), curves
