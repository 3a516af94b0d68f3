"""Exploring a loss from the host with one small compiled function, for `check_loss`. Scores are (K, rows)."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.compiler.tracing import compiled
from jaxboost.data.dataset import Dataset
from jaxboost.objective.derivatives import Objective

SEARCHED_OUTPUTS = 16  # searches that take an output at a time stop after this many
_POWERS = 4.0 ** np.arange(-4, 12)


class Reading(NamedTuple):
    """The loss at some scores, on the rows that count."""

    raw: np.ndarray
    terms: np.ndarray  # (rows,) each row's share of the loss
    gradient: np.ndarray  # (K, rows)


def _evaluate(objective: Objective, raw: Array) -> tuple[Array, Array]:
    return objective.terms(raw), objective.gradient(raw)


class Probe:
    """A loss on a Dataset's rows, as a function of their scores."""

    def __init__(self, objective: Objective, data: Dataset, n_outputs: int) -> None:
        rows, self.data, self.n_outputs = data.rows, data, n_outputs
        self.objective = objective.replace(y=rows.y, weight=rows.weight, members=rows.members, guarded=rows.weight > 0)
        self.y = jax.tree.map(lambda values: np.asarray(values)[: data.n_rows], rows.y)
        self._evaluate = compiled(_evaluate, self.objective, self.padded(np.zeros((n_outputs, 1))))

    def padded(self, raw: np.ndarray) -> np.ndarray:
        """Scores for all of the Dataset's rows, from a column or from scores for those that count."""
        weight = self.data.rows.weight
        full = np.empty((self.n_outputs, len(weight)), weight.dtype)
        full[:, : self.data.n_rows], full[:, self.data.n_rows :] = raw, raw[:, :1]
        return full

    def read(self, raw: np.ndarray, **changes: Any) -> Reading:
        """The loss at these scores, with any `changes` to the objective."""
        raw = self.padded(raw)
        results = raw, *self._evaluate(self.objective.replace(**changes), raw)
        return Reading(*(np.asarray(each, float)[..., : self.data.n_rows] for each in results))

    def describe(self, raw: np.ndarray, row: int) -> str:
        """A row's number, score and target, for a message."""
        y = jax.tree.map(lambda values: _short(values[row]), self.y)
        return f"row {self.data.row_number(row)}, where raw={_short(raw[:, row].squeeze())} and y={y}"

    def centre(self, start: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """A column of scores near the best constant, and the outputs along which no minimum was found."""
        leaves = [values.reshape(len(values), -1)[:, 0].astype(float) for values in jax.tree.leaves(self.y)[:4]]
        typical = np.concatenate([np.nanquantile(values, np.linspace(0, 1, 11)) for values in leaves])
        grid = np.concatenate([typical, np.log(typical), _POWERS, -_POWERS, [1e-9]])
        centre = start.astype(float).reshape(-1, 1)
        for _ in range(1 if self.n_outputs == 1 else 2):
            endless: list[int] = []
            for k in range(min(self.n_outputs, SEARCHED_OUTPUTS)):
                centre[k], found = self._minimise(centre, k, np.unique([*grid[np.isfinite(grid)], centre[k, 0]]))
                endless += [] if found else [k]
        return centre, endless

    def _along(self, centre: np.ndarray, k: int, value: float) -> tuple[int, float, float]:
        """With output k at `value`: how many rows are not finite, and the others' loss and its slope's sign."""
        _, terms, gradient = self.read(np.where(np.arange(self.n_outputs)[:, None] == k, value, centre))
        slopes = gradient[k][np.isfinite(gradient[k])]
        tilt = np.sign(slopes.sum()) * (abs(slopes.sum()) > 1e-6 * np.abs(slopes).sum())
        return int((~np.isfinite(terms)).sum()), terms[np.isfinite(terms)].sum(), tilt

    def _minimise(self, centre: np.ndarray, k: int, grid: np.ndarray) -> tuple[float, bool]:
        faults, totals, tilts = np.array([self._along(centre, k, value) for value in grid]).T
        usable = faults == faults.min()
        sloped = np.flatnonzero(usable & (tilts != 0))
        dips = [(a, b) for a, b in itertools.pairwise(sloped) if tilts[a] < 0 < tilts[b]]
        if not dips:
            nearest = grid[usable][np.abs(grid[usable] - centre[k, 0]).argmin()]
            return nearest, len(set(tilts[sloped])) != 1
        low, high = grid[list(min(dips, key=lambda dip: totals[dip[0] : dip[1] + 1].min()))]
        for _ in range(16):
            middle = (low + high) / 2
            low, high = (middle, high) if self._along(centre, k, middle)[2] < 0 else (low, middle)
        return (low + high) / 2, True

    def widths(self, centre: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """For each output, (K, 1), how far its scores must scatter for its gradient to change by a quarter."""
        here, widths = np.nan_to_num(self.read(centre).gradient, posinf=0, neginf=0), np.ones((self.n_outputs, 1))
        for k in range(min(self.n_outputs, SEARCHED_OUTPUTS)):
            low, high, moved = -60, 60, np.arange(self.n_outputs)[:, None] == k
            while high - low > 1 and here[k].any():
                middle = (low + high) // 2
                gradient = self.read(centre + np.where(moved, 2.0**middle * noise, 0)).gradient
                changes = np.where(np.isfinite(gradient[k]), np.abs(gradient[k] - here[k]), np.abs(here[k]))
                bent = changes.sum() > np.abs(here[k]).sum() / 4
                low, high = (low, middle) if bent else (middle, high)
            widths[k] = 2.0**high if -59 < high < 60 else 1
        return widths


def _short(values: Any) -> Any:
    numbers = [float(f"{value:.6g}") if isinstance(value, float) else value for value in np.ravel(values).tolist()]
    return numbers[0] if jnp.ndim(values) == 0 else numbers[:8] + [...] * (len(numbers) > 8)
