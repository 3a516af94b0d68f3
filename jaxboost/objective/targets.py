"""Showing a loss its targets before a fit, and naming the row that it refuses."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxboost.data.dataset import Dataset, Rows
from jaxboost.loss import Loss, loss_name

T = TypeVar("T")


class RefusedTargets(ValueError):
    """From a loss's `check` or `prepare`. `row` is the first that it refuses, among the rows that it was shown."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


def row_name(row: int, data: Dataset) -> str:
    """One of a Dataset's rows, as its user would count it."""
    ends = np.cumsum(data.layout.sizes)
    if (part := int(np.searchsorted(ends[:-1], row, "right"))) > 0:
        return f"row {row - ends[part - 1]} of eval_set[{part - 1}]"
    return f"row {data.row_number(row)}"


def with_targets_seen(loss: Loss, data: Dataset, rows: Rows) -> Loss:
    """The loss, prepared on the training targets, once it has checked all targets. `rows` are on the host."""
    counted = np.asarray(rows.weight) > 0

    def shown(method: Callable[[Any], T], end: int) -> T:
        chosen = slice(end) if counted[:end].all() else np.flatnonzero(counted[:end])
        try:
            return method(jax.tree.map(lambda values: np.asarray(values)[chosen], rows.y))
        except RefusedTargets as error:
            row = int(np.arange(end)[chosen][error.row])
            raise ValueError(f"{error} The first is {row_name(row, data)}.") from None

    if getattr(rows.y, "ndim", None) == 2 and not getattr(loss, "takes_missing_targets", False):
        shown(lambda y: _refuse_missing_entries(loss, y), sum(data.layout.sizes))
    loss = shown(loss.prepare, data.n_rows)
    shown(loss.check, sum(data.layout.sizes))
    return loss


def _refuse_missing_entries(loss: Loss, y: np.ndarray) -> None:
    if (missing := np.isnan(y).any(1)).any():
        raise RefusedTargets(
            f"y is missing (NaN) in {missing.sum():,} rows, which {loss_name(loss)} cannot take. To leave out just "
            "those entries, wrap it in jaxboost.losses.Masked. Or drop such rows, or give them weight 0.",
            int(missing.argmax()),
        )
