"""What kernels take and return, and the plain-XLA versions that every other version is tested against.

Per-row arrays keep rows on their last axis, where vector instructions want them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.kernels.routing import goes_left

N_BINS = 256
MISSING_BIN = 0


class Table(NamedTuple):
    """Binned features. Histograms read whole rows and partitioning reads one column, so both layouts are kept."""

    bins: Array  # (rows, columns) uint8
    columns: Array  # (columns, rows) uint8
    n_bins: Array  # (columns,) int32; 1 for a column that cannot split
    categorical: Array | None  # (columns,) bool


class Structure(NamedTuple):
    """The splits of trees with room for L leaves; leading axes index the trees.

    Node 0 is the root and children come after their parent. An unused node has both children equal to ~0.
    """

    children: Array  # (..., L - 1, 2) int32: a node's number, or ~leaf
    column: Array  # (..., L - 1) int32
    left_bins: Array  # (..., L - 1, 32) uint8: the set of bins that go left, lowest bit first
    gain: Array  # (..., L - 1) float32
    count: Array  # (..., L) int32: training rows in each leaf


class GrowSettings(NamedTuple):
    """Scalars that may change without recompiling."""

    reg_lambda: Array
    min_samples_leaf: Array
    colsample_bytree: Array
    colsample_bynode: Array
    category_smoothing: Array
    category_penalty: Array


class Growth(NamedTuple):
    """Everything that decides one round's T trees, each of which fits S gradients that share a curvature."""

    gradient: Array  # (T, S, rows) float32, weighted; zero on inactive rows
    curvature: Array  # (T, rows) float32, weighted and not negative; zero on inactive rows
    active: Array  # (rows,) bool
    monotone: Array | None  # (T, columns) int32 signs
    groups: Array  # (groups, columns) bool: columns that may share a path; no groups means no limit
    settings: GrowSettings
    seeds: Array  # (T,) uint32


@jax.tree_util.register_static
@dataclass(frozen=True)
class TreeShape:
    max_leaves: int
    max_depth: int
    best_first: bool


@jax.tree_util.register_static
@dataclass(frozen=True)
class Kernels:
    """The reference kernels. A subclass overrides what its device does better."""

    def grow(self, table: Table, growth: Growth, shape: TreeShape) -> tuple[Structure, Array] | None:
        """Whole trees in one call, or None to have `trees.grow` build them from `histogram` and `partition`."""
        return None

    def histogram(self, table: Table, statistics: Array, slot: Array, n_slots: int) -> Array:
        """Sum int32 `statistics` (P, rows) into (n_slots, columns, P, N_BINS). Rows in slot `n_slots` are skipped."""
        by_row = statistics.T

        def one_column(bins: Array) -> Array:
            empty = jnp.zeros((n_slots * N_BINS, len(statistics)), jnp.int32)
            return empty.at[slot * N_BINS + bins].add(by_row, mode="drop")

        sums = jax.lax.map(one_column, table.columns)  # vmap would build a rows x columns index
        return sums.reshape(len(sums), n_slots, N_BINS, -1).transpose(1, 0, 3, 2)

    def partition(self, table: Table, leaf: Array, column: Array, left_bins: Array, right_leaf: Array) -> Array:
        """Move each row of leaf l whose bin in `column[l]` is not in `left_bins[l]` to `right_leaf[l]`."""
        bins = jnp.take_along_axis(table.columns, column[leaf][None], axis=0)[0]
        return jnp.where(goes_left(left_bins, leaf, bins), leaf, right_leaf[leaf].astype(leaf.dtype))

    def leaf_sums(self, values: Array, leaf: Array, n_leaves: int) -> Array:
        """Sum `values` (C, rows) by `leaf` (T, rows) into (C, n_leaves). Channel c follows tree c % T."""
        # A float32 scatter stalls once a sum dwarfs its terms, so rows are spread over copies of each sum.
        n_channels, n_rows = values.shape
        n_copies = max(1, min(n_rows // 256, 2**20 // (n_channels * n_leaves)))
        index = leaf.astype(jnp.int32) * n_copies + jnp.arange(n_rows, dtype=jnp.int32) % n_copies
        index = jnp.tile(index, (n_channels // len(leaf), 1))
        sums = jax.vmap(lambda v, i: jax.ops.segment_sum(v, i, n_leaves * n_copies))(values, index)
        return sums.reshape(n_channels, n_leaves, n_copies).sum(2)

    def leaf_values(self, values: Array, leaf: Array) -> Array:
        """Look up `values` (K, L) for each row by `leaf` (K or 1, rows), giving (K, rows)."""
        first = jnp.arange(len(values), dtype=jnp.int32)[:, None] * values.shape[1]
        return values.ravel().at[first + leaf].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def row_sums(self, values: Array) -> Array:
        """Sum over the last axis."""
        return values.sum(-1)
