"""The best split of one node, from its histogram.

With gradient sums L and R and regularised curvatures a and b on the two sides, the gain is
L²/a + R²/b - (L + R)²/(a + b - λ). It is computed as (Lb - Ra)²/(ab(a + b)) less a toll that is the same for
every cut, because that form loses nothing to cancellation in float32.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxboost.kernels.hashing import hash_bits
from jaxboost.kernels.interface import MISSING_BIN, N_BINS
from jaxboost.trees.statistics import COUNT, CURVATURE

CATEGORY_SMOOTHING = 10.0  # rows; keeps rare levels near the middle of the order in which levels are cut
_BUCKETS = 64


class Rules(NamedTuple):
    """One tree's settings, in fixed-point units."""

    ridge: Array
    category_smoothing: Array
    level_cost: Array  # charged for each level that a categorical split is free to place
    min_rows: Array
    comb: Array  # (columns,) one less than the spacing of the cuts that a node tries
    monotone: Array | None  # (columns,)
    categorical: Array | None  # (columns,)


class Split(NamedTuple):
    gain: Array  # 0 where there is no split worth making
    column: Array
    left: Array  # (S + 2,) the left side's sums
    left_bins: Array  # (32,)


def comb_masks(n_bins: Array, max_cuts: Array) -> Array:
    """One less than the greatest power of two that, as a spacing, still leaves `max_cuts` cuts in each column."""
    spacings = 2 ** jnp.arange(8, dtype=jnp.int32)[:, None]
    return jnp.where(_real(2 * spacings) * max_cuts <= _real(n_bins)[None], spacings, 0).sum(0, dtype=jnp.int32)


def _real(sums: Array) -> Array:
    return sums.astype(jnp.float32)


def bounded_value(sums: Array, rules: Rules, bounds: Array) -> Array:
    """The Newton value of rows with these `sums` (planes first), kept within the node's bounds."""
    return jnp.clip(-_real(sums[0]) / (_real(sums[CURVATURE]) + rules.ridge), bounds[0], bounds[1])


def _benefit(sums: Array, rules: Rules, bounds: Array) -> Array:
    value = bounded_value(sums, rules, bounds)
    return -value * (2 * _real(sums[0]) + (_real(sums[CURVATURE]) + rules.ridge) * value)


def _gains(left: Array, total: Array, rules: Rules, bounds: Array) -> Array:
    """The gain of each cut, from its left sums (planes, columns, cuts)."""
    right = total[:, None, None] - left
    allowed = jnp.minimum(left[COUNT], right[COUNT]) >= rules.min_rows
    allowed &= jnp.minimum(left[CURVATURE], right[CURVATURE]) > 0
    if rules.monotone is None:
        a, b = _real(left[CURVATURE]) + rules.ridge, _real(right[CURVATURE]) + rules.ridge
        contrast = _real(left[:CURVATURE]) * b[None] - _real(right[:CURVATURE]) * a[None]
        weight = _real(total[CURVATURE]) + rules.ridge
        toll = ((_real(total[:CURVATURE]) / weight) ** 2).sum() * weight * rules.ridge
        gain = ((contrast / (a * b)[None] * contrast).sum(0) - toll) / (weight + rules.ridge)
    else:
        rise = bounded_value(right, rules, bounds) - bounded_value(left, rules, bounds)
        allowed &= _real(rules.monotone)[:, None] * rise >= 0
        gain = _benefit(left, rules, bounds) + _benefit(right, rules, bounds) - _benefit(total, rules, bounds)
    return jnp.where(allowed, gain, -jnp.inf)


def _buckets(histogram: Array, total: Array, rules: Rules) -> Array:
    """Categories are cut in the order of their smoothed gradient, which is rounded to save sorting them."""
    curvature = _real(histogram[CURVATURE])
    mean = _real(total[0]) / jnp.maximum(_real(total[CURVATURE]), 1)
    key = (_real(histogram[0]) - curvature * mean) / (curvature + rules.category_smoothing)
    low, high = key.min(1, keepdims=True, initial=0), key.max(1, keepdims=True, initial=0)
    place = (key - low) * (_BUCKETS / (high - low))
    return jnp.where(place > 0, jnp.minimum(place, _BUCKETS - 1), 0).astype(jnp.int32)


def best_split(histogram: Array, total: Array, allowed: Array, bounds: Array, seed: Array, rules: Rules) -> Split:
    """Search the cuts of every `allowed` column of `histogram` (columns, planes, bins)."""
    histogram = histogram.swapaxes(0, 1)
    present, bins = histogram[COUNT] > 0, jnp.arange(N_BINS)
    categorical = jnp.zeros(len(allowed), bool) if rules.categorical is None else rules.categorical
    if rules.categorical is not None:
        order = jnp.where(categorical[:, None], _buckets(histogram, total, rules), bins[None])
        histogram = jnp.zeros_like(histogram).at[:, jnp.arange(len(order))[:, None], order].add(histogram)

    # The first N_BINS cuts send missing values left, and the rest send them right.
    running = jnp.cumsum(histogram, axis=2)
    left = jnp.concatenate([running, running - running[:, :, :1]], axis=2)
    gain = _gains(left, total, rules, bounds)
    gain -= jnp.where(categorical, rules.level_cost * _real(jnp.maximum(present.sum(1) - 2, 0)), 0)[:, None]
    two_ways = present[:, MISSING_BIN] & ~categorical
    valid = allowed[:, None] & (two_ways[:, None] | (jnp.arange(2 * N_BINS) < N_BINS)[None])
    phase = hash_bits(~seed, jnp.arange(len(allowed))).astype(jnp.int32)
    on_comb = (
        ((bins[None] + phase[:, None]) & rules.comb[:, None] == 0) | (bins == MISSING_BIN)[None] | categorical[:, None]
    )
    valid &= jnp.tile(on_comb & (running[COUNT] < total[COUNT]), 2)
    gain = jnp.where(valid & ~jnp.isnan(gain), gain, -jnp.inf)

    column, choice = jnp.divmod(jnp.argmax(gain), 2 * N_BINS)
    cut, sums = choice % N_BINS, left[:, column, choice]
    larger_left = sums[COUNT] >= total[COUNT] - sums[COUNT]  # where the node has not seen a bin, it follows most rows
    counts = running[COUNT, column]
    last = jnp.where(cut > 0, (counts <= counts[cut]).sum() - 1, cut)  # empty bins between the sides are shared evenly
    missing_left = jnp.where(present[column, MISSING_BIN], choice < N_BINS, larger_left)
    goes_left = jnp.where(bins == MISSING_BIN, missing_left, bins <= (cut + last) // 2)
    if rules.categorical is not None:
        by_level = jnp.where(present[column], order[column] <= cut, larger_left)
        goes_left = jnp.where(categorical[column], by_level, goes_left)

    weight = _real(total[CURVATURE]) + rules.ridge
    squares = ((_real(total[:CURVATURE]) / weight) ** 2).sum()
    rounding = 8 * (len(total) - 2 + squares) * _real(total[COUNT]) / weight  # what rounding alone could show
    best = gain[column, choice]
    packed = jnp.packbits(goes_left, bitorder="little")
    return Split(jnp.where(best > rounding, best, 0), column.astype(jnp.int32), sums, packed)
