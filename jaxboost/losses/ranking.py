"""Losses on the order of the rows in each group, such as a query's documents. Fit them with `group=`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.loss import GroupLoss
from jaxboost.losses.domain import require_count, require_targets, target_array

MOST_RELEVANCE = 31


class RankingLoss(GroupLoss):
    """A loss on relevance grades. Only differences between a group's scores mean anything: higher comes first."""

    n_outputs = 1

    def start(self, y: Any, weight: Array) -> float:
        return 0.0

    def check(self, y: Any) -> None:
        y = target_array(self, y)
        require_targets(self, y, (y >= 0) & (y <= MOST_RELEVANCE), f"relevance grades from 0 to {MOST_RELEVANCE}")


def relevance_gains(y: Array, mask: Array, dtype: np.dtype) -> Array:
    """What each row is worth in first place."""
    return jnp.exp2(jnp.where(mask, y, 0).astype(dtype)) - 1


def discounts(n_places: int, dtype: np.dtype) -> np.ndarray:
    """What share of its gain a row is worth in each place."""
    return (1 / np.log2(np.arange(n_places) + 2)).astype(dtype)


class LambdaRank(RankingLoss):
    """The log loss of each pair's order, weighted by how much swapping the pair would change NDCG (Burges, 2010).

    A row's gain is `2**y - 1`. The work for a group is its size times `truncation`.

    Attributes:
        truncation: NDCG counts this many places, so each pair has a member among them.
    """

    truncation: int = 30

    def __post_init__(self) -> None:
        require_count(self, "truncation", 1)

    def __call__(self, raw: Array, y: Array, mask: Array) -> Array:  # type: ignore[override]
        _, stake, margin = self._pairs(raw, y, mask)
        return jnp.sum(stake * jax.nn.softplus(-margin))

    def curvature(self, raw: Array, y: Array, mask: Array) -> Array:  # type: ignore[override]
        """The Hessian's exact diagonal."""
        leaders, stake, margin = self._pairs(raw, y, mask)
        each = stake * jax.nn.sigmoid(margin) * jax.nn.sigmoid(-margin)
        return each.sum(0).at[leaders].add(each.sum(1))

    def _pairs(self, raw: Array, y: Array, mask: Array) -> tuple[Array, Array, Array]:
        """The leading rows, and for each with every row behind it, the NDCG at stake and the better row's lead."""
        count, raw = min(self.truncation, len(raw)), jnp.where(mask, raw, 0)
        places, gains = jnp.arange(count), relevance_gains(y, mask, raw.dtype)
        discounts = 1 / jnp.log2(places.astype(raw.dtype) + 2)
        ideal = jax.lax.top_k(gains, count)[0] @ discounts
        leaders = jax.lax.top_k(jnp.where(mask, jax.lax.stop_gradient(raw), -jnp.inf), count)[1]
        place = jnp.full(len(raw), count).at[leaders].set(places)
        drop = discounts[:, None] - jnp.append(discounts, 0)[place][None]
        better = (gains[leaders, None] - gains[None]) / jnp.where(ideal > 0, ideal, 1)
        stake = jnp.where((drop > 0) & mask[None], jnp.abs(better) * drop, 0)
        return leaders, stake, jnp.sign(better) * (raw[leaders, None] - raw[None])


class ListNet(RankingLoss):
    """The listwise loss of Cao et al. (2007): how far the softmax of a group's scores is from that of its grades.

    It is their cross-entropy less its least value. The work for a group is its size.
    """

    def __call__(self, raw: Array, y: Array, mask: Array) -> Array:  # type: ignore[override]
        wanted, given = _log_shares(y.astype(raw.dtype), mask), _log_shares(raw, mask)
        return jnp.sum(jnp.where(mask, jnp.exp(wanted) * (wanted - given), 0))

    def curvature(self, raw: Array, y: Array, mask: Array) -> Array:  # type: ignore[override]
        """The Hessian's exact diagonal."""
        share = jnp.exp(_log_shares(raw, mask))
        return jnp.where(mask, share * (1 - share), 0)


def _log_shares(scores: Array, mask: Array) -> Array:
    return jax.nn.log_softmax(jnp.where(mask, scores, -1e30))
