"""One tree's problem in fixed point, as the XLA grower and the CUDA kernels both take it."""

from typing import NamedTuple

from jax import Array

from jaxboost.kernels.interface import TreeShape
from jaxboost.limits import MAX_LEAVES

WIDEST_STEP = 128  # leaves that are split at once
_WIDEST_DRAFT_STEP = 64  # the same for best-first growth, where more would mostly be pruned


class Rules(NamedTuple):
    """One tree's settings, in fixed-point units."""

    ridge: Array
    category_smoothing: Array
    level_cost: Array  # charged for each level that a categorical split is free to place
    min_rows: Array
    cut_spacing: Array  # (columns,) the gap between the cuts that a node tries, a power of two
    monotone: Array | None  # (columns,)
    categorical: Array | None  # (columns,)


class TreeProblem(NamedTuple):
    statistics: Array  # (S + 2, rows) int32: the gradients, the curvature, and 1; zero on inactive rows
    active: Array  # (rows,) bool
    total: Array  # (S + 2,)
    gain_unit: Array  # converts a gain back to the gradients' units
    rules: Rules
    columns: Array  # (columns,) bool: those that the tree has drawn
    column_share: Array  # of those, what each node draws
    groups: Array  # as in `Growth`
    max_splits: Array
    max_depth: Array
    seed: Array  # the root's


def size_and_width(shape: TreeShape) -> tuple[int, int]:
    """The leaves that a growing tree has room for, and the most that one step splits."""
    if shape.levels is not None:
        return shape.n_leaves, min(shape.n_leaves // 2, WIDEST_STEP)
    draft_size = min(2 * shape.n_leaves, MAX_LEAVES)  # with room for splits that will be pruned
    width = min(max(shape.n_leaves // 8, 4), _WIDEST_DRAFT_STEP)
    return draft_size, min(width, shape.n_leaves // 2)
