"""Boosting an output whose loss is undefined past an edge, such as a bare rate or scale.

The trees then add up to an unbounded number, which a link takes into the domain: `low + exp(z)` above one edge,
`high - exp(-z)` below one, and a sigmoid between two. No step and no new row can leave the domain, and scores that
span orders of magnitude are all as easy to learn.

A domain is a (2, K) array of each output's low and high edge, infinite where there is none. Scores are (K, ...).
"""

from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

Scores = TypeVar("Scores", bound=Any)


def _edges(domain: Any, scores: Any) -> tuple[Any, Any, Any, Any, Any]:
    """The array library, whether each output has a low and a high edge, and those edges or else 0 and 1."""
    xp = np if isinstance(domain, np.ndarray) and isinstance(scores, np.ndarray) else jnp
    low, high = xp.reshape(domain, (2, -1, *[1] * (scores.ndim - 1))).astype(scores.dtype)
    has_low, has_high = xp.isfinite(low), xp.isfinite(high)
    return xp, has_low, has_high, xp.where(has_low, low, 0), xp.where(has_high, high, 1)


def into_domain(domain: Any, unbounded: Scores) -> Scores:
    """The scores that the loss takes, from sums of trees."""
    xp, has_low, has_high, low, high = _edges(domain, unbounded)
    greatest = float(np.log(np.finfo(unbounded.dtype).max)) - 2
    growth = xp.exp(xp.clip(xp.where(has_high, -unbounded, unbounded), -greatest, greatest))
    below_high = xp.where(has_low, low + (high - low) / (1 + growth), high - growth)
    return xp.where(has_high, below_high, xp.where(has_low, low + growth, unbounded))


def out_of_domain(domain: Any, raw: Scores) -> Scores:
    """The inverse of `into_domain`."""
    xp, has_low, has_high, low, high = _edges(domain, raw)
    above, below = xp.where(has_low, raw - low, 1), xp.where(has_high, high - raw, 1)
    return xp.where(has_low | has_high, xp.log(above) - xp.log(below), raw)


def no_edges(n_outputs: int) -> np.ndarray:
    """The domain of a loss that is defined everywhere."""
    return np.outer([-np.inf, np.inf], np.ones(n_outputs))
