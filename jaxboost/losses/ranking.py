"""Losses on the order of the rows in each group, such as a query's documents. Fit them with `group=`."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.loss import GroupLoss
from jaxboost.losses.domain import require_count, require_targets, target_array
from jaxboost.losses.ordering import ascending, greatest_first, sort_keys

MOST_RELEVANCE = 31
_AT_ONCE = 3  # leaders, whose pairs then stay in a CPU's cache
_NEAR = 0.01  # added to the distance between a pair's scores, which its weight is divided by
_WIDEST = 80  # scores further than this below a group's best are drawn in, since exp would be 0 for them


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


def discounts(n_places: int, dtype: np.dtype) -> Array:
    """What share of its gain a row is worth in each place."""
    return 1 / jnp.log2(jnp.arange(2, n_places + 2, dtype=dtype))


class LambdaRank(RankingLoss):
    """One less NDCG, with the gradients of LambdaRank (Burges, 2010) in place of its own, which are zero.

    Each pair of rows is pushed toward its right order as by a log loss, weighted by how much swapping it would change
    NDCG. As in LightGBM, pairs count more the closer their scores, since a short step can swap those, and a group's
    total push grows only as a logarithm. A row's gain is `2**y - 1`, and tied rows are ranked worst first. The work
    for a group is its size times `truncation`.

    Attributes:
        truncation: NDCG counts this many places, so each pair has a member among them.
    """

    truncation: int = 30

    def __post_init__(self) -> None:
        require_count(self, "truncation", 1)

    def __call__(self, raw: Array, y: Array, mask: Array) -> Array:  # type: ignore[override]
        return _shortfall(self.truncation, raw, y, mask)

    def curvature(self, raw: Array, y: Array, mask: Array) -> Array:  # type: ignore[override]
        """The diagonal of the Hessian of the pairs' log losses, with their weights held fixed."""
        return _lambdas(self.truncation, raw, y, mask).curvature


class _Lambdas(NamedTuple):
    shortfall: Array
    gradient: Array
    curvature: Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _shortfall(truncation: int, raw: Array, y: Array, mask: Array) -> Array:
    return _lambdas(truncation, raw, y, mask).shortfall


@_shortfall.defjvp
def _with_lambdas(truncation: int, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    found = _lambdas(truncation, *primals)
    return found.shortfall, (found.gradient * tangents[0]).sum()


@functools.partial(jax.jit, static_argnums=0)
def _lambdas(truncation: int, raw: Array, y: Array, mask: Array) -> _Lambdas:
    gains, worth = relevance_gains(y, mask, raw.dtype), discounts(min(truncation, len(raw)), raw.dtype)
    ideal = (greatest_first(gains)[: len(worth)] * worth).sum()
    gains /= jnp.where(ideal > 0, ideal, 1)
    behind = jnp.where(mask, jnp.where(mask, raw, -jnp.inf).max() - raw, 0)
    # The grade takes the place of a key's last bits, and so decides between rows that are tied, or all but tied.
    keys, grades = sort_keys(jnp.where(mask, behind, jnp.inf)), jnp.ceil(jnp.where(mask, y, 0).astype(raw.dtype))
    leaders = ascending(keys & ~MOST_RELEVANCE | grades.astype(keys.dtype))[0][: len(worth)]

    def of_leaders(values: Array) -> Array:
        return jnp.zeros_like(raw).at[leaders].set(values, unique_indices=True)

    discount = jnp.where(mask, of_leaders(worth), 1)  # padding is behind no leader
    rows = _Rows(gains, discount, behind, jnp.exp(-jnp.minimum(behind, _WIDEST)))
    leading = _Rows(gains[leaders], worth, behind[leaders], 1 / rows.strength[leaders])
    (push, bend), (own_push, own_bend) = _pair_sums(leading, rows, jnp.where(behind.max() > 0, _NEAR, 1))
    gradient, curvature = push - of_leaders(own_push), bend + of_leaders(own_bend)

    total = jnp.maximum(2 * curvature.sum(), jnp.finfo(raw.dtype).eps)
    damping = jnp.log1p(total) / (total * math.log(2))
    shortfall = jnp.where(ideal > 0, 1 - (leading.gain * worth).sum(), 0)
    return _Lambdas(shortfall, damping * gradient, damping * curvature)


class _Rows(NamedTuple):
    gain: Array  # over the ideal DCG
    discount: Array
    behind: Array  # the best score
    strength: Array  # exp of the score, so that no pair needs an exp of its own; for a leader, the inverse of that


_Sums = tuple[Array, Array]  # of first and second derivatives


def _pair_sums(leaders: _Rows, rows: _Rows, near: Array) -> tuple[_Sums, _Sums]:
    """Pair each leader with each row behind it. Returns the sums for each row, and those for each leader."""

    def add(sums: _Sums, some: _Rows) -> tuple[_Sums, _Sums]:
        stake = (some.gain - rows.gain) * jnp.maximum(some.discount - rows.discount, 0)
        distance = near + abs(some.behind - rows.behind)
        odds = jnp.minimum(some.strength * rows.strength, 1)  # that the row behind is the better
        # Each of these ends in its one division, so XLA stores nothing else of their size.
        push = stake * jnp.where(stake > 0, odds, 1) / (distance * (1 + odds))
        bend = abs(stake) * odds / (distance * (1 + odds) ** 2)
        return (sum(push, sums[0]), sum(bend, sums[1])), (push.sum(1), bend.sum(1))

    count, zeros = len(leaders.gain), jnp.zeros_like(rows.gain)
    batches = jax.tree.map(lambda each: jnp.pad(each, (0, -count % _AT_ONCE)).reshape(-1, _AT_ONCE, 1), leaders)
    of_rows, of_leaders = jax.lax.scan(add, (zeros, zeros), batches)
    return of_rows, (of_leaders[0].ravel()[:count], of_leaders[1].ravel()[:count])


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
