"""Each kernel against NumPy, and whole trees against the reference grower. A check raises AssertionError."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from jaxboost.boosting import defaults
from jaxboost.boosting.config import Config
from jaxboost.boosting.plan import make_plan
from jaxboost.data.dataset import Dataset
from jaxboost.kernels import Kernels
from jaxboost.kernels.interface import N_BINS, Growth, Table, TreeShape
from jaxboost.trees.grow import grow

_grow = jax.jit(grow)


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
        stays = sets[leaf, np.asarray(table.bins)[np.arange(n_rows), column[leaf]]]
        left_bins = np.packbits(sets, axis=1, bitorder="little")
        moved = jax.jit(kernels.partition)(table, leaf, column, left_bins, right.astype(np.int32))
        assert_array_equal(moved, np.where(stays, leaf, right[leaf]).astype(np.uint16), strict=True)


def check_leaf_sums(kernels: Kernels, n_rows: int) -> None:
    """Leaves of very different sizes, some not finite, must not disturb each other, and a rerun must agree exactly."""
    rng = np.random.default_rng(2)
    for n_channels, n_trees, n_leaves, dtype in (4, 2, 256, np.float32), (1, 1, 5, np.float32), (2, 1, 40, np.float64):
        if dtype is np.float64 and jax.default_backend() == "tpu":  # which only imitates it
            continue
        leaf = rng.integers(0, n_leaves - 1, (n_trees, n_rows), np.uint16)
        leaves = np.tile(leaf, (n_channels // n_trees, 1))
        sizes = 10.0 ** rng.uniform(-25, 25, n_leaves)[leaves] * rng.lognormal(0, 2, leaves.shape)
        values: Any = (sizes * rng.normal(0.5, 1, leaves.shape)).astype(dtype)
        values[0, :3] = np.inf, -np.inf, np.nan
        with jax.enable_x64(dtype is np.float64):
            sums = jax.jit(kernels.leaf_sums, static_argnums=2)
            found, again = (np.asarray(sums(values, leaf, n_leaves)) for _ in range(2))
        expected, size = (
            np.stack([np.bincount(index, terms, n_leaves) for index, terms in zip(leaves, each, strict=True)])
            for each in (values, np.abs(values))
        )
        size = np.where(np.isfinite(size) & (size > 0), size, 1)
        assert_allclose(found / size, expected / size, rtol=0, atol=1e-5 if dtype is np.float32 else 1e-13)
        assert_array_equal(found, again, "the sums do not repeat")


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


def growth_for(kernels: Kernels, data: Dataset, gradient: np.ndarray, config: Config) -> tuple[Growth, TreeShape]:
    """What `grow` needs for one tree on `gradient`, with every tenth row left out."""
    plan = make_plan(defaults.complete(config, data.n_rows, len(data.binner.features), 1), data, 1, kernels)
    size = len(data.rows.weight)
    active = (np.arange(size) < data.n_rows) & (np.arange(size) % 10 > 0)
    padded = np.where(active, np.resize(gradient, size), 0).astype(np.float32)
    arrays = padded[None, None], active[None].astype(np.float32), active, plan.monotone, plan.groups, plan.grow
    return Growth(*jax.device_put((*arrays, np.ones(1, np.uint32)))), plan.shape


def _check_trees(kernels: Kernels, n_rows: int, **settings: Any) -> None:
    rng = np.random.default_rng(6)
    X = rng.normal(size=(n_rows, 6))
    X[:, 5] = rng.integers(0, 12, n_rows)
    gradient = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + X[:, 5] % 3 + rng.normal(size=n_rows)
    X[rng.random(n_rows) < 0.1, 1] = np.nan
    data = Dataset(X, gradient, categorical_features=[5])
    config = Config(min_samples_leaf=5, colsample_bynode=0.7, **settings)
    problem = data.rows.table, *growth_for(Kernels(), data, gradient, config)
    (tree, leaf), (expected, expected_leaf) = (_grow(each, *problem) for each in (kernels, Kernels()))
    assert np.count_nonzero(expected.count) > 8, "the reference grew next to nothing"
    for name in "children", "column", "left_bins", "count":
        assert_array_equal(getattr(tree, name), getattr(expected, name), name)
    assert_allclose(tree.gain, expected.gain, rtol=1e-3, atol=1e-6 * float(expected.gain.max()))
    assert_array_equal(leaf, expected_leaf)


CHECKS: dict[str, Callable[[Kernels, int], None]] = {
    "histogram": check_histogram,
    "partition": check_partition,
    "leaf sums": check_leaf_sums,
    "leaf values": check_leaf_values,
    "row sums": check_row_sums,
    "derivatives": check_derivatives,
    "level-wise tree": functools.partial(_check_trees, max_depth=7, max_leaves=None),
    "best-first tree": functools.partial(_check_trees, max_depth=None, max_leaves=40),
}
