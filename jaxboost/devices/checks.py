"""Each kernel against NumPy, and whole trees against the reference grower. A check raises AssertionError."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from jaxboost.kernels import Kernels
from jaxboost.kernels.interface import N_BINS, Table, TreeShape
from jaxboost.trees import self_check
from jaxboost.trees.self_check import Trial


def random_table(rng: np.random.Generator, n_rows: int, n_columns: int) -> Table:
    """Uniform bins, but for a last column in which nearly all rows share one."""
    bins: Any = rng.integers(0, N_BINS, (n_rows, n_columns), np.uint8)
    bins[rng.random(n_rows) < 0.95, -1] = 7
    return Table(jnp.asarray(bins), jnp.asarray(bins.T), jnp.full(n_columns, N_BINS, np.int32), None)


def check_histogram(kernels: Kernels, n_rows: int) -> None:
    rng = np.random.default_rng(0)
    for n_columns, n_planes, n_slots in (28, 3, 1), (37, 3, 16), (3, 8, 128):
        table = random_table(rng, n_rows, n_columns)
        statistics = rng.integers(-(2**31), 2**31, (n_planes, n_rows)).astype(np.int32)  # sums wrap, exactly
        slot = (rng.random(n_rows) ** 3 * (n_slots + 1)).astype(np.int32)
        slot[slot == 2] = n_slots  # an empty slot
        expected = np.zeros((n_slots + 1, n_columns, N_BINS, n_planes), np.int32)
        for column, bins in enumerate(np.asarray(table.columns)):
            np.add.at(expected, (slot, np.array(column), bins), statistics.T)
        histogram = jax.jit(kernels.histogram, static_argnums=3)
        assert_array_equal(histogram(table, statistics, slot, n_slots), expected[:-1].swapaxes(2, 3))
        assert not np.any(histogram(table, statistics, np.full_like(slot, n_slots), n_slots)), "skipped rows counted"


def check_partition(kernels: Kernels, n_rows: int) -> None:
    rng = np.random.default_rng(1)
    for n_columns, n_leaves in (28, 256), (300, 3):
        table, leaf = random_table(rng, n_rows, n_columns), rng.integers(0, n_leaves, n_rows, np.uint16)
        column, sets = rng.integers(0, n_columns, n_leaves, np.int32), rng.random((n_leaves, N_BINS)) < 0.5
        right = np.where(np.arange(n_leaves) % 3, rng.integers(0, 2**16, n_leaves), np.arange(n_leaves))
        own_bins = np.asarray(table.bins)[np.arange(n_rows), column[leaf]]
        stays = sets[leaf, own_bins]
        left_bins = np.packbits(sets, axis=1, bitorder="little")
        moved = jax.jit(kernels.partition)(table, leaf, column, left_bins, right.astype(np.int32))
        assert_array_equal(moved, np.where(stays, leaf, right[leaf]).astype(np.uint16), strict=True)


def check_leaf_sums(kernels: Kernels, n_rows: int) -> None:
    for n_channels, n_trees, n_leaves, dtype in (4, 2, 256, np.float32), (1, 1, 5, np.float32), (2, 1, 40, np.float64):
        if dtype is np.float32 or jax.default_backend() != "tpu":  # which only imitates float64
            trial = Trial(TreeShape(n_leaves), n_rows, 1, dtype=np.dtype(dtype))
            self_check.check_leaf_sums(kernels, trial, n_channels, n_trees)


def check_leaf_values(kernels: Kernels, n_rows: int) -> None:
    rng = np.random.default_rng(3)
    values = rng.normal(size=(3, 100)).astype(np.float32)
    values[0, :2] = np.inf, np.nan
    for n_trees in 1, 3:
        leaf = rng.integers(0, 100, (n_trees, n_rows), np.uint16)
        assert_array_equal(jax.jit(kernels.leaf_values)(values, leaf), np.take_along_axis(values, leaf, axis=1))


def check_row_sums(kernels: Kernels, n_rows: int) -> None:
    values = np.random.default_rng(4).random((2, n_rows), np.float32)
    assert_allclose(jax.jit(kernels.row_sums)(values), values.sum(1, dtype=np.float64), rtol=1e-5)


def check_derivatives(kernels: Kernels, n_rows: int) -> None:
    rng = np.random.default_rng(5)
    values, weights = rng.normal(size=(2, n_rows)).astype(np.float32), rng.normal(size=(2, 20)).astype(np.float32)
    leaf = rng.integers(0, 20, (2, n_rows), np.uint16)
    gradient = jax.jit(jax.grad(lambda values, leaf: (kernels.leaf_sums(values, leaf, 20) * weights).sum()))
    assert_array_equal(gradient(values, leaf), np.take_along_axis(weights, leaf, axis=1))


def _check_tree(trial: Trial, kernels: Kernels, n_rows: int) -> None:
    self_check.check_tree(kernels, trial._replace(n_rows=n_rows))


CHECKS: dict[str, Callable[[Kernels, int], None]] = {
    "histogram": check_histogram,
    "partition": check_partition,
    "leaf sums": check_leaf_sums,
    "leaf values": check_leaf_values,
    "row sums": check_row_sums,
    "derivatives": check_derivatives,
    "level-wise tree": functools.partial(_check_tree, Trial(TreeShape(128, 7), 0, 28, n_groups=2, monotone=True)),
    "best-first tree": functools.partial(_check_tree, Trial(TreeShape(64), 0, 37, n_gradients=3, categories=True)),
}
