"""A prediction that is smooth in the numeric features: the mean exact score when each one's rank is blurred.

Bins hold about equal numbers of training rows, so a feature's edges map its values to ranks from 0 to 1. Each rank
gets its own logistic noise. A leaf is a box, so its chance is a product of one interval's chance for each feature.
Being a mean of exact scores, the result keeps their bounds and their monotone constraints.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.compiler.scopes import unshared
from jaxboost.data import encoding
from jaxboost.data.binner import Binner
from jaxboost.kernels.interface import N_BINS, Structure
from jaxboost.kernels.routing import goes_left
from jaxboost.trees.forest import AnyArray, Forest

_ROWS_AT_ONCE = 256
_WINDOW = 16  # bins on each side whose widths are averaged, so that slopes do not carry the edges' sampling noise
_FAR = 1e6  # in ranks: as good as infinite
_NARROWEST = 1e-15
_TIE = 1e-7  # a value on an edge is below it, however small the width


class _Scale(NamedTuple):
    """Each binned column's piecewise-linear map from values to ranks. Bin b lies between knots b - 1 and b."""

    edges: AnyArray  # (columns, N_BINS) the value at each knot
    ranks: AnyArray  # (columns, N_BINS) the rank at each knot: -_FAR and _FAR at the two ends
    slopes: AnyArray  # (columns, N_BINS) of rank by value in each bin
    blurred: AnyArray  # (columns,) False for categories, and where fewer than two edges give no scale


@functools.lru_cache(8)
def _scale(binner: Binner, dtype: np.dtype) -> _Scale:
    all_edges = encoding.rounded_down(binner.edges[binner.source], dtype)
    knots, ranks, slopes = np.zeros_like(all_edges), np.full(all_edges.shape, _FAR), np.zeros(all_edges.shape)
    ranks[:, 0], blurred = -_FAR, ~binner.categorical & (binner.n_bins > 3)
    window = _WINDOW + 1.0 - np.abs(np.arange(-_WINDOW, _WINDOW + 1))
    greatest = np.finfo(dtype).max / 4
    for column in np.flatnonzero(blurred):
        n_edges = binner.n_bins[column] - 2
        edges = np.clip(all_edges[column, :n_edges], -greatest, greatest).astype(np.float64)
        gaps = np.maximum(np.diff(edges), np.finfo(dtype).tiny)
        total, weight = (np.convolve(a, window / window.sum())[_WINDOW:-_WINDOW] for a in (gaps, np.ones_like(gaps)))
        rises = np.maximum(gaps / (total / weight), 0.1)
        rises /= rises.mean() * (n_edges + 1)
        knots[column, 1 : n_edges + 1], ranks[column, 1 : n_edges + 1] = edges, np.append(0, np.cumsum(rises))
        slopes[column, 1 : n_edges + 2] = np.pad(np.minimum(rises / gaps, greatest), 1, "edge")
    return _Scale(knots, ranks.astype(dtype), slopes.astype(dtype), blurred)


def check_width(width: Any) -> None:
    """Refuse a concrete width that is not a share."""
    if isinstance(width, jax.core.Tracer) and width.ndim == 0:
        return
    array = np.array(np.nan) if isinstance(width, jax.core.Tracer) else np.asarray(width)
    if array.ndim or array.dtype.kind not in "fiu" or not 0 <= array <= 1:
        raise ValueError(
            f"smooth must be a share of each feature's distribution, from 0 to 1, such as 0.05, not {width!r}."
        )


@jax.jit
def smooth_sums(binner: Binner, forest: Forest, matrix: Array, width: Array) -> Array:
    """The start plus each tree's mean leaf value for each row of an encoded `matrix`, as (outputs, rows)."""
    forest = forest.expanded()
    scale = jax.tree.map(jnp.asarray, _scale(binner, matrix.dtype))
    bins = encoding.bin_matrix(binner, matrix).T.astype(jnp.int32)
    knot, beyond = _place(scale, matrix[:, binner.source.astype(np.int32)].T, bins)
    spread = jnp.maximum(jnp.asarray(width, matrix.dtype), _NARROWEST) * (math.sqrt(3) / math.pi)

    def ranks_of(tree: Structure) -> Array:
        """(3, splits): the least rank that reaches each split, its cut, and the greatest."""
        n_left = jax.lax.population_count(tree.left_bins).sum(1, dtype=jnp.int32) - (tree.left_bins[:, 0] & 1)
        cut = scale.ranks[tree.column, n_left]
        low, high = _interval(tree.column, cut, *_parents(tree.children))
        return jnp.stack([low, jnp.clip(cut, low, high), high])

    def leaf_chances(tree: Structure, ranks: Array) -> Array:
        column, splits = tree.column, jnp.arange(len(tree.column))[:, None]
        parent, is_right = _parents(tree.children)
        below_low, below_cut, below_high = (
            jax.nn.sigmoid(((rank[:, None] - knot[column]) - beyond[column]) / spread) for rank in ranks
        )
        inside = below_high - below_low
        reached = inside > 8 * jnp.finfo(inside.dtype).eps  # elsewhere the node has no weight, and the ratio is noise
        left = jnp.where(reached, (below_cut - below_low) / jnp.where(reached, inside, 1), 0.5)
        soft = scale.blurred[column][:, None] & (bins[column] > 0)
        left = jnp.where(soft, left, goes_left(tree.left_bins, splits, bins[column]))
        return _path_products(left, parent, is_right)

    @jax.checkpoint  # gradients keep a tree's nodes x rows in memory, not the forest's
    def add_round(total: Array, round: tuple[Structure, Array, Array]) -> tuple[Array, None]:
        chances = jax.vmap(leaf_chances)(round[0], round[2])
        leaves = round[1].astype(total.dtype).reshape(len(chances), -1, round[1].shape[1])
        return total + jnp.einsum("tkl,tlr->tkr", leaves, chances, precision="highest").reshape(total.shape), None

    zeros = jnp.zeros((forest.n_outputs, matrix.shape[0]), jnp.promote_types(forest.values.dtype, matrix.dtype))
    ranks = jax.vmap(jax.vmap(ranks_of))(forest.trees)  # all trees at once: a GPU waits for the host at each level
    return jax.lax.scan(add_round, zeros, (forest.trees, forest.values, ranks))[0] + forest.start[:, None]


def host_smooth_sums(binner: Binner, forest: Forest, matrix: np.ndarray, width: float) -> np.ndarray:
    """`smooth_sums` in float64, in blocks of one size, so that no new number of rows compiles."""
    forest.validate(len(binner.source))
    padded = np.pad(matrix.astype(np.float64), ((0, -len(matrix) % _ROWS_AT_ONCE), (0, 0)))
    out = np.empty((forest.n_outputs, len(padded)))
    with jax.enable_x64(), jax.core.eval_context():
        on_device = jax.device_put(unshared(forest))
        for first in range(0, len(padded), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            out[:, rows] = smooth_sums(binner, on_device, padded[rows], np.float64(width))
    return out[:, : len(matrix)]


def _place(scale: _Scale, values: Array, bins: Array) -> tuple[Array, Array]:
    """Each value's rank, as its nearest knot's and the rest: apart, rounding never moves it across the knot."""

    def at(table: AnyArray, index: Array) -> Array:
        return jnp.take_along_axis(table, jnp.clip(index, 0, N_BINS - 1), axis=1)

    greatest = jnp.finfo(values.dtype).max / 2
    values = jnp.clip(jnp.where(jnp.isnan(values), 0, values), -greatest, greatest)
    nearer_below = jnp.abs(values - at(scale.edges, bins - 1)) < jnp.abs(values - at(scale.edges, bins))
    nearest = bins - ((bins > 1) & (nearer_below | (at(scale.ranks, bins) == _FAR)))
    beyond = jnp.clip((values - at(scale.edges, nearest)) * at(scale.slopes, bins), -_FAR / 2, _FAR / 2)
    return at(scale.ranks, nearest), jnp.where(beyond == 0, beyond - _TIE, beyond)


def _parents(children: Array) -> tuple[Array, Array]:
    """The parent of each split and then each leaf, and whether it is the right child. -1 where there is none."""
    n_splits, used = len(children), (children[:, 0] != children[:, 1])[:, None]
    child = jnp.where(used, jnp.where(children < 0, n_splits + ~children, children), 2 * n_splits + 1)
    link = jnp.full(2 * n_splits + 1, -2, jnp.int32)
    link = link.at[child.ravel()].set(jnp.arange(2 * n_splits, dtype=jnp.int32), mode="drop")
    return link // 2, link % 2 == 1


def _interval(column: Array, cut: Array, parent: Array, is_right: Array) -> tuple[Array, Array]:
    """For each split, the ranks of its column that the splits above it let through."""

    def climb(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        at, low, high = state
        above = jnp.where((at >= 0) & (parent[at] < at), parent[at], -1)
        same = (above >= 0) & (column[above] == column)
        low = jnp.where(same & is_right[at], jnp.maximum(low, cut[above]), low)
        return above, low, jnp.where(same & ~is_right[at], jnp.minimum(high, cut[above]), high)

    start = jnp.arange(len(column), dtype=jnp.int32), jnp.full_like(cut, -_FAR), jnp.full_like(cut, _FAR)
    return jax.lax.while_loop(lambda state: (state[0] >= 0).any(), climb, start)[1:]


def _path_products(left: Array, parent: Array, is_right: Array) -> Array:
    """Each leaf's chance, from each split's chance of going `left`, (splits, rows). Each pass doubles the reach."""
    n_splits, above = len(left), jnp.maximum(parent, 0)
    own = jnp.where(is_right[:, None], 1 - left[above], left[above])
    is_root = jnp.arange(len(parent)) == jnp.where((parent < 0).all(), n_splits, 0)  # leaf 0, in a tree with no split
    own = jnp.where((parent < 0)[:, None], is_root[:, None], own)
    product, reach = own[:n_splits].at[0].set(1), above[:n_splits]
    for _ in range((n_splits - 1).bit_length()):
        product, reach = product * product[reach], reach[reach]
    return own[n_splits:] * product[above[n_splits:]]
