"""What the ready-made metrics share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.kernels import Kernels
from jaxboost.loss import Loss

Link = Callable[[Array], Any]  # from one row's scores, its prediction: any pytree of arrays


class Sample(NamedTuple):
    """All the rows, of which a metric gives one value for each part: training, held-out, and each evaluation set."""

    y: Any
    weight: Array  # (rows,)
    part: Array  # (rows,)
    members: tuple[Array, ...]  # as in `Rows`
    kernels: Kernels
    n_parts: int

    def means(self, values: Array, weight: Array | None = None) -> Array:
        """Weighted means of `values` (columns, rows), as (columns, parts). A part with no weight gets NaN."""
        weight = self.weight if weight is None else weight
        terms = jnp.concatenate([weight[None], jnp.where(weight > 0, weight * values, 0)])
        sums = self.kernels.leaf_sums(terms, self.part[None], self.n_parts)
        return jnp.where(sums[:1] > 0, sums[1:] / jnp.where(sums[:1] > 0, sums[:1], 1), jnp.nan)

    def each_part(self, function: Callable[[Array], Array], order: Array) -> Array:
        """A number from the weights of each part alone, with the rows in this `order`."""
        weight, part = self.weight[order], self.part[order]

        def of_part(label: Array) -> Array:
            own = jnp.where(part == label, weight, 0)
            return jax.lax.cond((own > 0).any(), function, lambda _: jnp.full((), jnp.nan, own.dtype), own)

        return jax.lax.map(of_part, jnp.arange(self.n_parts, dtype=part.dtype))


class Setting(NamedTuple):
    """What a metric may look at before the first round."""

    loss: Loss
    n_outputs: int
    y: Any  # of every row that has weight, as NumPy arrays; where they are traced, of no rows
    has_groups: bool


@dataclass(frozen=True, kw_only=True)
class ReadyMade:
    """A metric on a model's predictions. It is worked out on the device, within the round.

    Attributes:
        target: If `y` is a dict or a tuple, the key or position of the targets to compare with.
        link: What makes a prediction of one row's scores. By default, what the model's `predict` does.
    """

    target: str | int | None = None
    link: Link | None = field(default=None, compare=False)  # it is traced apart

    name: ClassVar[str]
    higher_is_better: ClassVar[bool]

    @property
    def title(self) -> str:
        """What the history calls it, unless the user names it."""
        return self.name

    def prepared(self, setting: Setting) -> Self:
        """A copy that suits the loss and the targets. Raises a ValueError if none would."""
        return self

    def read(self, link: Link, raw: Array) -> Array:
        """What the metric needs to know of one row's scores."""
        return self.prediction(link, raw)

    def by_part(self, read: Array, sample: Sample) -> Array:
        """The value on each part, from what was `read` of every row."""
        raise NotImplementedError

    def targets(self, y: Any) -> Any:
        """The part of `y` that is compared with the predictions."""
        return y if self.target is None else y[self.target]

    def checked_targets(self, setting: Setting) -> np.ndarray:
        """The targets as one array with a number or a vector for each row."""
        y = self.chosen_targets(setting)
        if isinstance(y, dict | tuple):
            example = next(iter(y)) if isinstance(y, dict) else 0
            raise ValueError(
                f"The metric {self.title} needs one array of targets, but y is a {type(y).__name__} of them. "
                f"Say which, as in jaxboost.metrics.{type(self).__name__}(target={example!r})."
            )
        if y.ndim > 2:
            raise ValueError(f"The metric {self.title} needs a number or a vector in each row of y, not {y.shape[1:]}.")
        return y

    def chosen_targets(self, setting: Setting) -> Any:
        y = setting.y
        keys = list(y) if isinstance(y, dict) else list(range(len(y))) if isinstance(y, tuple) else []
        if self.target is not None and self.target not in keys:
            has = f"has only {keys}" if keys else "is one array"
            raise ValueError(f"The metric {self.title} has target={self.target!r}, but y {has}.")
        return self.targets(y)

    def require(self, y: np.ndarray, allowed: np.ndarray, wanted: str) -> None:
        """Refuse targets that are not `allowed`."""
        if not allowed.all():
            raise ValueError(f"The metric {self.title} needs {wanted}, but y holds {y[~allowed][0].tolist()}.")

    def prediction(self, link: Link, raw: Array) -> Array:
        """One row's prediction, as a vector."""
        predicted = link(raw)
        if isinstance(predicted, dict | tuple | list):
            raise ValueError(
                f"The metric {self.title} needs a prediction that is one array, not a {type(predicted).__name__}. "
                f"Give jaxboost.metrics.{type(self).__name__} a link=, from a row's scores to its prediction."
            )
        return jnp.ravel(predicted).astype(raw.dtype)

    def mismatch(self, n_predicted: int, wanted: str) -> ValueError:
        """The error for predictions of the wrong size."""
        return ValueError(
            f"The metric {self.title} needs {wanted}, but the model predicts {n_predicted} for each row. "
            f"Give jaxboost.metrics.{type(self).__name__} a link=, from a row's scores to what should be compared."
        )

    def ranking_score(self, link: Link, raw: Array) -> Array:
        """Numbers in the order of the predictions, as a vector.

        Where one score makes one prediction, that is the score itself, in which a saturated link has made no ties.
        """
        predicted = self.prediction(link, raw)
        if raw.size > 1 or predicted.size > 1:
            return predicted
        low, high = (self.prediction(link, jnp.full_like(raw, point)) for point in (0.25, 0.75))
        return jnp.where(low > high, -raw, raw).reshape(1)

    def one_number(self, read: Array) -> Array:
        """From (rows, 1) to (rows,)."""
        if read.shape[1] != 1:
            raise self.mismatch(read.shape[1], "one prediction")
        return read[:, 0]


def as_columns(values: Array, dtype: np.dtype) -> Array:
    """From (rows,) or (rows, columns) to (columns, rows)."""
    return values.reshape(len(values), -1).T.astype(dtype)
