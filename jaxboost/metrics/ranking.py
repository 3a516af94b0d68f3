"""A metric on the order of the rows in each group."""

import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.losses.ordering import ascending, greatest_first, tied_spans, totals_before
from jaxboost.losses.ranking import MOST_RELEVANCE, discounts, relevance_gains
from jaxboost.metrics.base import Link, ReadyMade, Sample, Setting


@dataclass(frozen=True)
class NDCG(ReadyMade):
    """Normalised discounted cumulative gain, `"ndcg"` or `"ndcg@10"`, as a mean over groups.

    A row's gain is `2**y - 1`, and tied rows share their places. A group's weight is the mean of its rows'. One with
    no relevant row scores 1, as in XGBoost and LightGBM.

    Attributes:
        k: The number of places that count. By default, all.
    """

    k: int | None = None
    _: KW_ONLY

    name = "ndcg"
    higher_is_better = True

    def __post_init__(self) -> None:
        if self.k is not None and (not isinstance(self.k, numbers.Integral) or self.k < 1):
            raise ValueError(f"NDCG's k must be a positive integer or None, not {self.k!r}.")

    @property
    def title(self) -> str:
        return self.name if self.k is None else f"{self.name}@{self.k}"

    def prepared(self, setting: Setting) -> Self:
        y = self.checked_targets(setting)
        if not setting.has_groups:
            raise ValueError(f"The metric {self.title} needs group=, a group label for each row.")
        if y.ndim != 1:
            raise ValueError(f"The metric {self.title} needs y of shape (rows,), not with {y.shape[1]} columns.")
        self.require(y, (y >= 0) & (y <= MOST_RELEVANCE), f"relevance grades from 0 to {MOST_RELEVANCE}")
        return self

    def read(self, link: Link, raw: Array) -> Array:
        return self.ranking_score(link, raw)

    def by_part(self, read: Array, sample: Sample) -> Array:
        scores, y = jax.lax.stop_gradient(self.one_number(read)), self.targets(sample.y)
        values = weights = jnp.zeros_like(sample.weight)
        for members in sample.members:  # each group's value and weight go to its first row
            weight = jnp.where(members >= 0, sample.weight[members], 0)
            counted = weight > 0
            values = values.at[members[:, 0]].set(jax.vmap(self._of_group)(scores[members], y[members], counted))
            weights = weights.at[members[:, 0]].set(weight.sum(1) / jnp.maximum(counted.sum(1), 1))
        return sample.means(values[None], weights)[0]

    def _of_group(self, scores: Array, y: Array, counted: Array) -> Array:
        gains, places = relevance_gains(y, counted, scores.dtype), jnp.arange(len(y))
        worth = jnp.where(places < (self.k or len(y)), discounts(len(y), scores.dtype), 0)
        order, keys = ascending(jnp.where(counted, -scores, jnp.inf))
        first, end = tied_spans(keys)
        before = totals_before(worth)
        gained = (gains[order] * (before[end] - before[first]) / (end - first)).sum()
        ideal = (greatest_first(gains) * worth).sum()
        return jnp.where(ideal > 0, gained / ideal, 1)
