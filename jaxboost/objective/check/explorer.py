"""Exploring a loss from the host, for `check_loss` and `plot.loss`. Scores are (K, rows), as the loss takes them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost import kernels
from jaxboost.compiler.programs import fetched
from jaxboost.compiler.pytrees import Form
from jaxboost.data.dataset import Dataset
from jaxboost.loss import Loss
from jaxboost.objective.binding import bind, bind_hooks
from jaxboost.objective.seam import Reading
from jaxboost.objective.start.find import Start, find_start
from jaxboost.objective.start.landscape import Landscape
from jaxboost.trees.domain import into_domain


class Explorer:
    """A loss on a Dataset's rows, as a function of their scores. Use it inside `from_host`."""

    def __init__(self, loss: Loss, data: Dataset, n_outputs: int) -> None:
        self.loss, self.data, self.n_outputs = loss, data, n_outputs
        chosen = kernels.select("xla", data.layout.platform)
        self.objective = bind(loss, data.rows, n_outputs, chosen).on(data.rows)
        self.hooks = bind_hooks(loss, data, n_outputs)
        self.y = jax.tree.map(lambda values: np.asarray(values)[: data.n_rows], data.rows.y)

    def on(self, data: Dataset) -> "Explorer":
        """The loss, with its present values, on the same rows in another form."""
        other = Explorer(Form.of(self.loss).holding(fetched(self.objective.parameters)), data, self.n_outputs)
        jitter = jax.tree.map(data.layout.dtype.type, self.objective.targets.jitter)
        other.objective = other.objective.replace(targets=other.objective.targets._replace(jitter=jitter))
        return other

    def find_start(self) -> Start:
        """The start that `fit` would find. From then on the loss is as it would be in the first round."""
        zeros = self.padded(np.zeros((self.n_outputs, 1)))
        start = find_start(Landscape(self.objective, jnp.asarray(zeros), np.int32(self.data.n_rows)), self.hooks)
        targets = self.objective.targets._replace(jitter=start.jitter)
        objective = self.objective.replace(parameters=start.parameters, targets=targets)
        scores = self.padded(scores_near(start, np.zeros((1, 1))))
        self.objective = self.hooks.adapted(objective, scores, np.int32(0), np.uint32(0))
        return start

    def padded(self, raw: np.ndarray) -> Any:
        """Scores for all of the Dataset's rows, from a column or from scores for those that count."""
        weight = self.data.rows.weight
        full = np.empty((self.n_outputs, len(weight)), weight.dtype)
        full[:, : self.data.n_rows], full[:, self.data.n_rows :] = raw, raw[:, :1]
        return full

    def read(self, raw: np.ndarray, weight: Any = None) -> Reading:
        """The loss at these scores on the rows that count, in NumPy, under its own or another `weight`."""
        objective = self.objective if weight is None else self.objective.weighted(weight)
        reading = objective.read(self.padded(raw))
        return jax.tree.map(lambda each: np.asarray(each, float)[..., : self.data.n_rows], reading)

    def describe(self, raw: np.ndarray, row: int) -> str:
        """A row's number, score and target, for a message."""
        y = jax.tree.map(lambda values: _short(values[row]), self.y)
        return f"row {self.data.row_number(row)}, where raw={_short(raw[:, row].squeeze())} and y={y}"


def scores_near(start: Start, distances: np.ndarray) -> np.ndarray:
    """Scores that trees could give, at these `distances` (K or 1, rows) from the start, in typical steps."""
    sums = start.constant[:, None].astype(float) + start.geometry.typical_step[:, None] * distances
    return sums if start.domain is None else into_domain(start.domain, sums)


def _short(values: Any) -> Any:
    numbers = [float(f"{value:.6g}") if isinstance(value, float) else value for value in np.ravel(values).tolist()]
    return numbers[0] if jnp.ndim(values) == 0 else numbers[:8] + [...] * (len(numbers) > 8)
