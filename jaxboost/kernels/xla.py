"""The plain-XLA kernels, which run on any device and which every other version is tested against."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.kernels.interface import N_BINS, Growth, Structure, Table, TreeShape
from jaxboost.kernels.problem import TreeProblem
from jaxboost.kernels.routing import goes_left

T = TypeVar("T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Kernels:
    """The reference kernels. A subclass overrides what its device does better."""

    branches_freely = False  # an accelerator waits for the host at each conditional

    def tree_shape(self, max_leaves: int, levels: int | None) -> TreeShape:
        """A shape that holds `max_leaves` and that nearby sizes share. `levels` is the depth of level-wise trees."""
        return TreeShape(max(2, 1 << (max_leaves - 1).bit_length()), levels)

    def grow(self, table: Table, growth: Growth, shape: TreeShape) -> tuple[Structure, Array] | None:
        """A round's trees in one call, or None to have `trees.grow` take them one at a time."""
        return None

    def grow_tree(self, table: Table, problem: TreeProblem, shape: TreeShape) -> tuple[Structure, Array] | None:
        """One tree, or None to have `trees.grow` build it from `histogram` and `partition`."""
        return None

    def histogram(self, table: Table, statistics: Array, slot: Array, n_slots: int) -> Array:
        """Sum int32 `statistics` (P, rows) into (n_slots, columns, P, N_BINS). Rows in slot `n_slots` are skipped."""
        by_row = statistics.T

        def one_column(bins: Array) -> Array:
            empty = jnp.zeros((n_slots * N_BINS, len(statistics)), jnp.int32)
            return empty.at[slot * N_BINS + bins].add(by_row, mode="drop")

        sums = jax.lax.map(one_column, table.by_column)  # vmap would build a rows x columns index
        return sums.reshape(len(sums), n_slots, N_BINS, -1).transpose(1, 0, 3, 2)

    def partition(self, table: Table, leaf: Array, column: Array, left_bins: Array, right_leaf: Array) -> Array:
        """Move each row of leaf l whose bin in `column[l]` is not in `left_bins[l]` to `right_leaf[l]`."""
        bins = jnp.take_along_axis(table.by_column, column[leaf][None], axis=0)[0]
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

    def leaf_sums_of_each(self, arrays: Sequence[Array], leaf: Array, n_leaves: int) -> tuple[Array, ...]:
        """`leaf_sums` of several arrays of one dtype, which some devices do in one call."""
        return tuple(self.leaf_sums(values, leaf, n_leaves) for values in arrays)

    def leaf_values(self, values: Array, leaf: Array) -> Array:
        """Look up `values` (K, L) for each row by `leaf` (K or 1, rows), giving (K, rows)."""
        first = jnp.arange(len(values), dtype=jnp.int32)[:, None] * values.shape[1]
        return values.ravel().at[first + leaf].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def row_sums(self, values: Array) -> Array:
        """Sum over the last axis."""
        return values.sum(-1)

    def stored_together(self, arrays: T) -> T:
        """A pytree of float arrays that share their work, so that those of one size are best made in one loop."""
        return arrays


def masked_sums(values: Array, leaf: Array, n_leaves: int) -> Array:
    """`Kernels.leaf_sums` with no scatter. On accelerators the mask is fused into the sum, and never stored."""
    member = leaf.astype(jnp.int32)[None, :, None] == jnp.arange(n_leaves, dtype=jnp.int32)[None, None, :, None]
    by_tree = values.reshape(-1, len(leaf), 1, values.shape[1])
    return jnp.where(member, by_tree, 0).sum(3).reshape(len(values), n_leaves)
