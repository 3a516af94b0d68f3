"""The host's loop around compiled rounds."""

import contextlib
import time
from collections.abc import Sequence

import jax
import numpy as np

from jaxboost.boosting.setup import Setup, precision_of
from jaxboost.data.dataset import HELD_OUT
from jaxboost.kernels.threads import thread_map
from jaxboost.training.checkpoint import Checkpoint
from jaxboost.training.host_metrics import host_scorers
from jaxboost.training.monitor import Callback, Progress, ProgressBar, wants_stop
from jaxboost.training.run import MOST_ROUNDS_AT_ONCE, Record, Run
from jaxboost.training.stopping import EarlyStopping

_SECONDS_AT_ONCE = 2.0  # how long progress and Ctrl-C may wait
# Each call maps its temporaries afresh, which in a large fit costs about a round. So slow rounds may keep them waiting.
_FEWEST_AT_ONCE, _MOST_SECONDS_AT_ONCE = 16, 8.0


def train(
    runs: Sequence[Run],
    n_rounds: int,
    bar: ProgressBar,
    stopping: EarlyStopping | None = None,
    watched: str = "held_out",
    callbacks: Sequence[Callback] = (),
    checkpoint: Checkpoint | None = None,
) -> None:
    """Advance `runs` side by side to `n_rounds`, or until their mean on the `watched` rows stops improving."""
    lead, processes = runs[0], runs[0].data.processes
    with_held_out = stopping is not None and watched == "held_out"
    one_at_a_time = bool(callbacks or host_scorers(lead.problem))

    def follow(records: Sequence[Record]) -> dict[str, np.ndarray]:
        if stopping is not None:
            steady = _mean_history(lead.setup, [each.steady for each in records], with_held_out)
            part = HELD_OUT if with_held_out else lead.setup.parts[watched]
            undefined = np.mean([each.undefined[:, part] for each in records], axis=0)
            stopping.follow(steady[stopping.curve_name(watched)], steady[watched], undefined)
        for run in runs:
            run.keep_fields(stopping.best_rounds if stopping else None)
        return _mean_history(lead.setup, [each.losses for each in records], with_held_out)

    def finished() -> bool:
        return lead.n_rounds >= n_rounds or (stopping is not None and stopping.stopped)

    if checkpoint is not None:
        checkpoint.restore(runs)
        follow([run.record for run in runs])
    at_once = 1
    with contextlib.closing(bar):
        while not finished():
            sure_to_run = n_rounds if stopping is None else min(n_rounds, stopping.earliest_stop)
            count, began = min(at_once, sure_to_run - lead.n_rounds), time.perf_counter()
            history = follow(_advanced(runs, count))
            at_once = 1 if one_at_a_time else _rounds_at_once(count, time.perf_counter() - began)
            latest = {name: float(values[-1]) for name, values in history.items()}
            with processes.together():
                if processes.rank == 0:
                    bar.show(lead.n_rounds, latest)
                stop = wants_stop(callbacks, Progress(lead.n_rounds, latest, lead.model_for_later()))
            # Clocks and callbacks differ from process to process, yet all must do the same next.
            wishes, stops, dues = zip(
                *processes.share((at_once, stop, bool(checkpoint and checkpoint.due))), strict=True
            )
            if any(stops):
                return  # unsaved, so that a resumed fit reaches this round again and can stop on it again
            if checkpoint is not None and (any(dues) or finished()):
                checkpoint.save(runs)
            at_once = min(wishes)


def _advanced(runs: Sequence[Run], count: int) -> list[Record]:
    """A small tree keeps few cores busy, so runs that need no Python go on at once. Their first round compiles."""
    lead, device = runs[0], jax.default_device.value
    if len(runs) == 1 or not lead.is_one_cpu_program or not lead.n_rounds:
        return [run.advance(count) for run in runs]

    def advance(run: Run) -> Record:
        with precision_of(run.data), jax.default_device(device):  # JAX's scopes do not reach another thread
            return run.advance(count)

    return thread_map(advance, runs)


def _rounds_at_once(count: int, seconds: float) -> int:
    """The number of rounds to run next, given that the last `count` took `seconds`."""
    each = seconds / count
    wanted = max(_SECONDS_AT_ONCE / each, min(_FEWEST_AT_ONCE, _MOST_SECONDS_AT_ONCE / each))
    return int(np.clip(wanted, 1, MOST_ROUNDS_AT_ONCE))


@np.errstate(invalid="ignore")
def mean_over_folds(losses: Sequence[np.ndarray]) -> np.ndarray:
    """The mean of (rounds, 1 + metrics, parts) arrays. A fold in which a metric is undefined has no say in it."""
    left_out = np.isnan(np.asarray(losses))
    left_out[:, :, 0] = False
    return np.where(left_out, 0, losses).sum(0, np.float64) / (~left_out).sum(0)


def _mean_history(setup: Setup, losses: Sequence[np.ndarray], with_held_out: bool) -> dict[str, np.ndarray]:
    mean = mean_over_folds(losses)
    return setup.history(mean) | (setup.history(mean, {"held_out": HELD_OUT}) if with_held_out else {})
