"""Keeping a fit's progress in files, from which it goes on to the same model."""

import math
import os
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxboost.io.archive import read_archive, remove_unfinished_writes, write_archive
from jaxboost.parallel.processes import Processes
from jaxboost.training.run import Run

FORMAT, VERSION = "jaxboost checkpoint", 1
_SECONDS_BETWEEN_SAVES = 2.0
_WORK_PER_SAVE = 20  # times as long as the last save took, which bounds saving's share of the time as the files grow


class Choice(NamedTuple):
    """What held-out rows make of one style of trees."""

    n_rounds: int
    curves: dict[str, np.ndarray]  # the held-out losses that say so
    loss: float  # the least of those; or of a metric, negated if higher is better
    is_futile: bool  # whether every round raised it
    changes: dict[str, float]  # to the usual settings


class _Saved(NamedTuple):
    path: Path
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @property
    def position(self) -> tuple[int, int]:
        """The stage and the round. A fit repeats exactly, so this names one state."""
        return self.header["stage"], self.header["round"]


class Checkpoint:
    """One fit's checkpoint.

    A lone process replaces one file atomically. Several cannot all do that at one instant, so each writes two files
    in turn, and none starts a save before all have finished the last. Some state is then always in everyone's files.

    Attributes:
        stage: The number of the run under way: each of the pilot's styles, and then the final one.
        choice: The best of the earlier stages.
    """

    def __init__(self, path: str | os.PathLike[str], identity: dict[str, str], processes: Processes) -> None:
        """Read what an earlier attempt saved, and refuse it if its `identity`, a set of digests, was another."""
        self._identity, self._processes, self._next_save = identity, processes, -math.inf
        with processes.together():
            suffixes = (
                [f".{processes.rank}-of-{processes.size}.{turn}" for turn in "ab"] if processes.size > 1 else [""]
            )
            self._paths = [Path(os.fspath(path) + suffix) for suffix in suffixes]
            self._paths[0].parent.mkdir(parents=True, exist_ok=True)
            found = {saved.position: saved for saved in map(self._read, filter(Path.exists, self._paths))}
            for own in self._paths:
                remove_unfinished_writes(own)
        held = processes.share(set(found))
        self._saved = found[max(common)] if (common := set.intersection(*held)) else None
        self.choice: Choice | None = None
        self.stage = 0
        if self._saved is not None:
            self._paths.sort(key=self._saved.path.__eq__)  # the one to overwrite comes first
            self.stage = self._saved.header["stage"]
            if (choice := self._saved.header["choice"]) is not None:
                curves = _under("curves/", self._saved.arrays)
                self.choice = Choice(**choice | {"curves": curves, "loss": float(choice["loss"])})
        elif max(map(len, held)) > 1:
            warnings.warn(
                f"Some processes' files of the checkpoint {path} are gone, so the fit starts over.", stacklevel=5
            )

    def _read(self, path: Path) -> _Saved:
        header, arrays = read_archive(path, FORMAT, VERSION)
        for what, digest in self._identity.items():
            if header["identity"].get(what) != digest:
                raise ValueError(
                    f"The checkpoint {path} is from a fit that differs from this one in its {what}. "
                    "Repeat that fit's call to resume it, or delete the file or choose another path to start afresh."
                )
        return _Saved(path, header, arrays)

    def restore(self, runs: Sequence[Run]) -> None:
        """Bring new runs to where the earlier attempt left them, if it had reached them."""
        saved, self._saved, self._next_save = self._saved, None, -math.inf
        if saved is not None:
            with self._processes.together():
                for index, run in enumerate(runs):
                    run.restore(_under(f"runs/{index}/", saved.arrays))

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, runs: Sequence[Run]) -> None:
        """Write the runs' state. All processes must call this together."""
        began, choice = time.monotonic(), self.choice
        with self._processes.together():
            header = {"format": FORMAT, "version": VERSION, "identity": self._identity, "round": runs[0].n_rounds}
            arrays = {f"curves/{name}": curve for name, curve in (choice.curves if choice else {}).items()}
            for index, run in enumerate(runs):
                arrays |= {f"runs/{index}/{name}": array for name, array in run.state().items()}
            plain = choice and choice._asdict() | {"curves": None, "loss": repr(choice.loss)}
            write_archive(self._paths[0], header | {"stage": self.stage, "choice": plain}, arrays)
        self._paths.reverse()
        ended = time.monotonic()
        self._next_save = ended + max(_SECONDS_BETWEEN_SAVES, _WORK_PER_SAVE * (ended - began))


def _under(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
