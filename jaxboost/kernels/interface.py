"""What kernels take and return.

Per-row arrays keep rows on their last axis, where vector instructions want them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

N_BINS = 256
MISSING_BIN = 0


class Table(NamedTuple):
    """Binned features. Histograms read whole rows and partitioning reads one column, so both layouts are kept."""

    bins: Array  # (rows, columns) uint8
    columns: Any  # (columns, rows) uint8, or None to save memory on a CPU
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
    count: Array  # type: ignore[assignment]  # (..., L) int32: training rows in each leaf


class GrowSettings(NamedTuple):
    """Scalars that may change without recompiling."""

    reg_lambda: Array
    min_samples_leaf: Array
    colsample_bytree: Array
    colsample_bynode: Array
    category_smoothing: Array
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
    max_leaves: int
    max_depth: int
    best_first: bool
