"""Telling whether a loss's value jumps where rows change places, as one that weights rows by their ranks does.

Its gradient knows nothing of the jumps. They can outweigh all that a step gains, so its steps are judged by slopes.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.compiler.programs import Small, piece, stacked, xp
from jaxboost.kernels.hashing import hash_uniform
from jaxboost.objective.start.landscape import Landscape

_SCATTER = 2.0**-17  # of a typical step: enough to put equal scores in some order
_UNEXPLAINED = 8  # times the most that the slopes could account for
_ROUNDING = 64  # units in the last place


@piece
def _scattered(base: Array, constant: Array, size: Array, seed: Array) -> Array:
    noise = hash_uniform(seed, jnp.arange(base.size, dtype=jnp.int32)).reshape(base.shape).astype(base.dtype)
    return constant[:, None] + size[:, None] * noise


def value_jumps(land: Landscape, constant: Small, typical_step: Small) -> Small | None:
    """Compare two sets of scores that are all but equal to `constant`. None for a loss on one row: it has no ranks."""
    if not land.objective.couples_rows:
        return None
    land, size = land.replace(targets=land.objective.targets._replace(offset=None)), typical_step * _SCATTER

    def at(seed: Small) -> tuple[Small, Small]:
        there = land._replace(base=_scattered(land.base, constant, size, seed.astype(np.uint32))).at(0 * constant)
        return there.values, land.total(abs(there.gradient))

    values, pulls = stacked(at, 2)
    explained = (xp.max(pulls, 0) * size).sum()
    rounding = _ROUNDING * np.finfo(land.dtype).eps * land.total(abs(values[0]))
    return land.total(abs(values[1] - values[0])) > _UNEXPLAINED * explained + rounding
