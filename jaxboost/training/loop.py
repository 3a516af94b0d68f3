"""The host's loop around compiled rounds."""

import contextlib
from collections.abc import Sequence

import numpy as np

from jaxboost.data.dataset import HELD_OUT
from jaxboost.training.monitor import Callback, Progress, ProgressBar, wants_stop
from jaxboost.training.run import Run
from jaxboost.training.stopping import EarlyStopping


def train(
    runs: Sequence[Run],
    n_rounds: int,
    bar: ProgressBar,
    stopping: EarlyStopping | None = None,
    watched: str = "held_out",
    callbacks: Sequence[Callback] = (),
) -> None:
    """Advance `runs` side by side to `n_rounds`, or until their mean `watched` loss stops falling.

    A run may go a few rounds past the one at which `stopping` stopped; its choice does not depend on how many.
    """
    lead = runs[0]
    with contextlib.closing(bar):
        while lead.n_rounds < n_rounds and not (stopping and stopping.stopped):
            count = 1 if callbacks else min(lead.pace, n_rounds - lead.n_rounds)
            losses = np.mean([run.advance(count) for run in runs], axis=0, dtype=np.float64)
            history = lead.setup.history(losses)
            if watched.startswith("held_out") and stopping:
                history |= lead.setup.history(losses, {"held_out": HELD_OUT})
            for loss in history[watched] if stopping else ():
                if stopping and not stopping.stopped:
                    stopping.update(float(loss))
            latest = {name: float(values[-1]) for name, values in history.items()}
            bar.show(lead.n_rounds, latest)
            if wants_stop(callbacks, Progress(lead.n_rounds, latest, lead.model)):
                return
