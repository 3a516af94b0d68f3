"""What kernels take and return.

Per-row arrays keep rows on their last axis, where vector instructions want them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

N_BINS = 256
MISSING_BIN = 0


class Entries(NamedTuple):
    """The sparse columns of a `Table`: only their cells outside the usual bin, by row and again by column.

    The arrays of entries end in padding.
    """

    place: Array  # (columns,) int32: where a dense column is in `Table.bins`, and -1 for a sparse one
    usual: Array  # (columns,) uint8
    row_starts: Array  # (rows + 1,) uint32
    by_row: Array  # (entries,) uint32: the column times N_BINS, plus the bin
    column_starts: Array  # (columns + 1,) uint32
    rows: Array  # (entries,) uint32, rising within a column
    bins: Array  # (entries,) uint8
    codes: Array  # (entries,) uint16: `by_row` again, as places in `coded`. Both are empty past 2^16 of those
    coded: Array  # uint32: the distinct values of `by_row`, in rising order


class Table(NamedTuple):
    """Binned features. Histograms read whole rows and partitioning reads one column, so both layouts are kept.

    There may be more columns than the binner has. The extra ones hold zeros and cannot split.

    On one CPU device, `bins` and `columns` may lack the sparse columns, which are then in `entries`. So the host reads
    a table through `data.table.binned_rows`, and other kernels than the native ones through `by_column`.
    """

    bins: Array  # (rows, dense columns) uint8
    columns: Array | None  # (dense columns, rows) uint8, or None to save memory on a CPU
    n_bins: Array  # (columns,) int32; 1 for a column that cannot split
    categorical: Array | None  # (columns,) bool
    entries: Entries | None = None

    @property
    def by_column(self) -> Array:
        """Every column's bins, (columns, rows)."""
        dense, entries = self.bins.T if self.columns is None else self.columns, self.entries
        if entries is None:
            return dense
        whole = jnp.broadcast_to(entries.usual[:, None], (len(self.n_bins), dense.shape[1]))
        whole = whole.at[jnp.flatnonzero(entries.place >= 0, size=len(dense))].set(dense)
        column = jnp.searchsorted(entries.column_starts, jnp.arange(len(entries.rows), dtype=jnp.uint32), "right") - 1
        return whole.at[column, entries.rows.astype(column.dtype)].set(entries.bins, mode="drop")


class Structure(NamedTuple):
    """The splits of trees with room for L leaves; leading axes index the trees.

    Node 0 is the root and children come after their parent. An unused node has both children equal to ~0.
    """

    children: Array  # (..., L - 1, 2) int32: a node's number, or ~leaf
    column: Array  # (..., L - 1) int32
    left_bins: Array  # (..., L - 1, 32) uint8: the set of bins that go left, lowest bit first
    gain: Array  # (..., L - 1) float32
    count: Array  # type: ignore[assignment]  # (..., L) int32: training rows in each leaf


class GrowSettings(NamedTuple):
    """Float32 scalars that may change without recompiling: the fields of `Config` with these names, and 0 for None."""

    max_leaves: Array  # 0 grows level by level, and any other limit best first
    max_depth: Array  # 0 for no limit
    reg_lambda: Array
    min_samples_leaf: Array
    colsample_bytree: Array
    colsample_bynode: Array
    category_penalty: Array
    max_cuts: Array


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
    """What growth is compiled for. The limits that a tree must keep to are in `GrowSettings`."""

    n_leaves: int  # L, the room for leaves
    levels: int | None = None  # tells the XLA grower to go level by level, this deep; without it, it goes best first
