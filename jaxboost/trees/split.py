"""The best split of one node, from its histogram.

With gradient sums L and R on the two sides, and curvature sums a and b that each include the ridge penalty λ, the gain
is L²/a + R²/b - (L + R)²/(a + b - λ). That cancels badly in float32. So it is computed as (Lb - Ra)²/(ab(a + b)), less
the cost of paying the penalty for two leaves instead of one, which is the same for every cut.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxboost.kernels.hashing import hash_bits
from jaxboost.kernels.interface import MISSING_BIN, N_BINS
from jaxboost.kernels.problem import Rules
from jaxboost.trees.statistics import COUNT, CURVATURE

CATEGORY_SMOOTHING = 10.0  # rows; keeps rare levels near the middle of the order in which levels are cut
_BUCKETS = 64  # into which a column's levels are sorted
_ROUNDING_MARGIN = 8  # a gain must be this many times what rounding to fixed point alone could show


class Split(NamedTuple):
    gain: Array  # 0 where there is no split worth making
    column: Array
    left: Array  # (S + 2,) the left side's sums
    left_bins: Array  # (32,)


def cut_spacings(n_bins: Array, max_cuts: Array) -> Array:
    """For each column, the greatest power of two that, as the gap between cuts, still leaves `max_cuts` of them."""
    spacings = 2 ** jnp.arange(1, N_BINS.bit_length(), dtype=jnp.int32)[:, None]
    leaves_enough = _real(spacings) * max_cuts <= _real(n_bins)[None]
    return jnp.where(leaves_enough, spacings, 1).max(0)


def _real(sums: Array) -> Array:
    return sums.astype(jnp.float32)


def bounded_value(sums: Array, rules: Rules, bounds: Array) -> Array:
    """The Newton value of rows with these `sums` (planes first), kept within the node's bounds."""
    return jnp.clip(-_real(sums[0]) / (_real(sums[CURVATURE]) + rules.ridge), bounds[0], bounds[1])


def _improvement(sums: Array, rules: Rules, old: Array, new: Array) -> Array:
    """What these rows gain when their value goes from `old` to `new`. It is exactly 0 if a bound holds both alike."""
    weight = _real(sums[CURVATURE]) + rules.ridge
    return (old - new) * (2 * _real(sums[0]) + weight * (old + new))


def _weight_and_squares(total: Array, rules: Rules) -> tuple[Array, Array]:
    """A node's penalised curvature, and the sum of its squared Newton values."""
    weight = _real(total[CURVATURE]) + rules.ridge
    return weight, ((_real(total[:CURVATURE]) / weight) ** 2).sum()


def _gains(left: Array, total: Array, rules: Rules, bounds: Array) -> Array:
    """The gain of each cut, from its left sums (planes, columns, cuts)."""
    right = total[:, None, None] - left
    allowed = jnp.minimum(left[COUNT], right[COUNT]) >= rules.min_rows
    allowed &= jnp.minimum(left[CURVATURE], right[CURVATURE]) > 0
    if rules.monotone is None:
        a, b = _real(left[CURVATURE]) + rules.ridge, _real(right[CURVATURE]) + rules.ridge
        contrast = _real(left[:CURVATURE]) * b[None] - _real(right[:CURVATURE]) * a[None]
        weight, squares = _weight_and_squares(total, rules)
        ridge_cost = squares * weight * rules.ridge
        gain = ((contrast / (a * b)[None] * contrast).sum(0) - ridge_cost) / (weight + rules.ridge)
    else:
        value, left_value, right_value = (bounded_value(sums, rules, bounds) for sums in (total, left, right))
        allowed &= _real(rules.monotone)[:, None] * (right_value - left_value) >= 0
        ridge_cost = rules.ridge * value**2
        gain = (
            _improvement(left, rules, value, left_value) + _improvement(right, rules, value, right_value) - ridge_cost
        )
    return jnp.where(allowed, gain, -jnp.inf)


def _buckets(histogram: Array, total: Array, rules: Rules) -> Array:
    """Categories are cut in the order of their smoothed gradient, which is rounded to save sorting them."""
    curvature = _real(histogram[CURVATURE])
    mean = _real(total[0]) / jnp.maximum(_real(total[CURVATURE]), 1)
    key = (_real(histogram[0]) - curvature * mean) / (curvature + rules.category_smoothing)
    low, high = key.min(1, keepdims=True, initial=0), key.max(1, keepdims=True, initial=0)
    place = (key - low) * (_BUCKETS / (high - low))
    return jnp.where(place > 0, jnp.minimum(place, _BUCKETS - 1), 0).astype(jnp.int32)


def _sampled_cuts(spacing: Array, seed: Array) -> Array:
    """(columns, bins): evenly spaced cuts from a random first one, and always the cut after the missing values."""
    bins = jnp.arange(N_BINS, dtype=jnp.int32)[None]
    offset = hash_bits(~seed, jnp.arange(len(spacing))).astype(jnp.int32)
    on_grid = (bins + offset[:, None]) & (spacing[:, None] - 1) == 0
    return on_grid | (bins == MISSING_BIN)


def _threshold(cut: Array, running_count: Array) -> Array:
    """The last bin that goes left. Empty bins between the two sides are shared evenly."""
    last_empty = (running_count <= running_count[cut]).sum() - 1
    return jnp.where(cut > MISSING_BIN, (cut + last_empty) // 2, cut)


def _least_gain(total: Array, rules: Rules) -> Array:
    weight, squares = _weight_and_squares(total, rules)
    n_gradients = len(total) - 2
    return _ROUNDING_MARGIN * (n_gradients + squares) * _real(total[COUNT]) / weight


def best_split(histogram: Array, total: Array, allowed: Array, bounds: Array, seed: Array, rules: Rules) -> Split:
    """Search the cuts of every `allowed` column of `histogram` (columns, planes, bins)."""
    histogram = histogram.swapaxes(0, 1)
    present, bins = histogram[COUNT] > 0, jnp.arange(N_BINS)
    categorical = jnp.zeros(len(allowed), bool) if rules.categorical is None else rules.categorical
    if rules.categorical is not None:
        order = jnp.where(categorical[:, None], _buckets(histogram, total, rules), bins[None])
        histogram = jnp.zeros_like(histogram).at[:, jnp.arange(len(order))[:, None], order].add(histogram)

    # Each cut is scored twice: with the missing values on the left, then on the right.
    running = jnp.cumsum(histogram, axis=2)
    left = jnp.concatenate([running, running - running[:, :, :1]], axis=2)
    free_levels = jnp.maximum(present.sum(1) - 2, 0)
    level_costs = jnp.where(categorical, rules.level_cost * _real(free_levels), 0)
    gain = _gains(left, total, rules, bounds) - level_costs[:, None]

    tried = _sampled_cuts(rules.cut_spacing, seed) | categorical[:, None]
    tried &= allowed[:, None] & (running[COUNT] < total[COUNT])
    has_missing = present[:, MISSING_BIN] & ~categorical
    tried = jnp.concatenate([tried, tried & has_missing[:, None]], axis=1)
    gain = jnp.where(tried & ~jnp.isnan(gain), gain, -jnp.inf)

    column, choice = jnp.divmod(jnp.argmax(gain), 2 * N_BINS)
    cut, sums, best = choice % N_BINS, left[:, column, choice], gain[column, choice]
    larger_left = sums[COUNT] >= total[COUNT] - sums[COUNT]  # where the node has not seen a bin, it follows most rows
    missing_left = jnp.where(present[column, MISSING_BIN], choice < N_BINS, larger_left)
    goes_left = jnp.where(bins == MISSING_BIN, missing_left, bins <= _threshold(cut, running[COUNT, column]))
    if rules.categorical is not None:
        by_level = jnp.where(present[column], order[column] <= cut, larger_left)
        goes_left = jnp.where(categorical[column], by_level, goes_left)

    worthwhile = best > _least_gain(total, rules)
    left_bins = jnp.packbits(goes_left, bitorder="little")
    return Split(jnp.where(worthwhile, best, 0), column.astype(jnp.int32), sums, left_bins)
