"""Watching a fit: the progress bar, callbacks and Ctrl-C."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxboost.model.model import Model

_QUIET_SECONDS = 3.0


@dataclass(frozen=True)
class Progress:
    """What a callback is given after each round. A callback that returns True stops the fit.

    Attributes:
        round: The number of rounds so far.
        losses: The round's entry in each of `Model.history`.
        model: Call it for the model so far.
    """

    round: int
    losses: dict[str, float]
    model: Callable[[], Model]


Callback = Callable[[Progress], Any]


class Interrupted(KeyboardInterrupt):
    """Raised by `fit` on Ctrl-C. In a notebook or the interpreter, it is then `sys.last_value`.

    Attributes:
        model: The trees so far. While the number of rounds was being chosen, they had not seen the held-out rows.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.model = model

    def __str__(self) -> str:
        return (
            f"fit stopped after {self.model.n_rounds} rounds. The model so far is this exception's .model; "
            "in a notebook or the interpreter, that is sys.last_value.model."
        )


class ProgressBar:
    """A tqdm bar. With `verbose=None` it shows only in a terminal or a notebook, and only once a fit proves long."""

    def __init__(self, verbose: bool | int | None, title: str, total: int | None) -> None:
        notebook = "ipykernel" in sys.modules
        stream = sys.stdout if notebook else sys.stderr  # a notebook shows stderr as an error
        self._wanted = stream is not None and (notebook or stream.isatty() if verbose is None else verbose > 0)
        self._due = time.monotonic() + (_QUIET_SECONDS if verbose is None else 0)
        self._settings = {
            "desc": title,
            "total": total,
            "unit": " rounds",
            "leave": verbose is not None,
            "file": stream,
        }
        self._bar: Any = None

    def show(self, n_rounds: int, losses: dict[str, float]) -> None:
        if not self._wanted or time.monotonic() < self._due:
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(initial=n_rounds, **self._settings)
        self._bar.set_postfix({name: f"{value:.5g}" for name, value in losses.items()}, refresh=False)
        self._bar.update(n_rounds - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def wants_stop(callbacks: Sequence[Callback], progress: Progress) -> bool:
    """Call every callback, and say whether any asked to stop."""
    answers = [callback(progress) for callback in callbacks]
    return any(answer is not None and bool(answer) for answer in answers)
