"""Trees that grow from `Entries` are exactly those that grow from a bin for every cell."""

import jax
import numpy as np
import pytest

from jaxboost.kernels import CpuKernels, Kernels
from jaxboost.kernels.interface import Entries, GrowSettings, Growth, Table, TreeShape
from jaxboost.trees.grow import grow

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the native kernels run on CPUs")
grow_compiled = jax.jit(grow)


def random_tables(random, n_rows, n_columns, n_dense, few_values=False):
    """One table, in both forms. The usual bin may be any, that of missing values included.

    With `few_values` the entries have codes, and few enough for the grower to search by.
    """
    shape = n_rows, n_columns
    n_bins = random.choice(random.choice([2, 3, 4, 9] + [40, 256] * (not few_values), 3), n_columns).astype(np.int32)
    usual = (random.choice([0, 0.4, 0.5, 0.99], n_columns) * n_bins).astype(np.uint8)
    is_stored = random.random(shape, np.float32) < random.choice([0.002, 0.02, 0.1, 0.6], n_columns)
    bins = np.where(is_stored, random.random(shape, np.float32) * n_bins, usual).astype(np.uint8)
    bins[:, 0] = bins[:, -1]  # a tie, which the first column must win
    n_bins[0] = n_bins[-1]
    is_dense = random.permutation(n_columns) < n_dense
    is_entry = (bins != usual) & ~is_dense
    (row, column), (sorted_column, sorted_row) = np.nonzero(is_entry), np.nonzero(is_entry.T)

    def padded(values, dtype):
        return np.pad(values.astype(dtype), (0, bins.size // 2 - len(values)))

    by_row = column * 256 + bins[row, column]
    coded, codes = np.unique(by_row, return_inverse=True)
    n_coded = 9 * n_columns if few_values else 0
    entries = Entries(
        place=np.where(is_dense, np.cumsum(is_dense) - 1, -1).astype(np.int32),
        usual=usual,
        row_starts=np.searchsorted(row, np.arange(n_rows + 1)).astype(np.uint32),
        by_row=padded(by_row, np.uint32),
        column_starts=np.searchsorted(sorted_column, np.arange(n_columns + 1)).astype(np.uint32),
        rows=padded(sorted_row, np.uint32),
        bins=padded(bins[sorted_row, sorted_column], np.uint8),
        codes=padded(codes, np.uint16),
        coded=np.pad(coded.astype(np.uint32), (0, n_coded))[:n_coded],
    )
    dense = bins[:, is_dense]
    return Table(dense, dense.T, n_bins, None, entries), Table(bins, None, n_bins, None)


def random_growth(random, bins, n_gradients, constrained):
    n_rows, n_columns = bins.shape
    effects = random.normal(size=(n_gradients, n_columns, 256)).cumsum(2) * random.choice([0, 0.03, 1])
    noise = random.standard_t(3, (n_gradients, n_rows))
    gradient = effects[:, np.arange(n_columns), bins].sum(2) + noise + random.choice([0, 100])
    gradient -= gradient.mean(1, keepdims=True) * random.integers(2)
    curvature = random.gamma(random.choice([0.1, 100]), size=n_rows)
    active = random.random(n_rows) < random.choice([1, 0.5])
    settings = GrowSettings(
        max_leaves=random.choice([0, 64]),
        max_depth=random.choice([6, 20]),
        reg_lambda=random.choice([0, 1, 30]),
        min_samples_leaf=random.choice([1, 5, 20]),
        colsample_bytree=random.choice([1, 0.7]),
        colsample_bynode=random.choice([1, 0.3]),
        category_penalty=1,
        max_cuts=random.choice([256, 3]),
    )
    return Growth(
        gradient=np.float32(gradient * active)[None],
        curvature=np.float32(curvature * active)[None],
        active=active,
        monotone=random.integers(-1, 2, (1, n_columns), np.int32) if constrained else None,
        groups=random.random((2 * constrained, n_columns)) < 0.8,
        settings=GrowSettings(*map(np.float32, settings)),
        seeds=random.integers(0, 2**32, 1, np.uint32),
    )


@pytest.mark.parametrize("few_values", [False, True])
@pytest.mark.parametrize(
    ("n_cases", "n_rows", "n_columns", "n_dense", "n_gradients", "constrained"),
    [
        (150, 700, 30, 3, 1, False),
        (150, 700, 30, 0, 1, True),
        (40, 400, 300, 1, 3, False),
        (6, 70_000, 12, 2, 1, False),
    ],
)
def test_entries_change_no_tree(n_cases, n_rows, n_columns, n_dense, n_gradients, constrained, few_values):
    n_splits = 0
    for seed in range(n_cases):
        print("seed", seed)
        random = np.random.default_rng(seed)
        sparse, dense = random_tables(random, n_rows, n_columns, n_dense, few_values)
        growth = random_growth(random, dense.bins, n_gradients, constrained)
        found, expected = (grow_compiled(CpuKernels(), table, growth, TreeShape(64)) for table in (sparse, dense))
        jax.tree.map(np.testing.assert_array_equal, found, expected)
        n_splits += np.count_nonzero(expected[0].gain)
    assert n_splits > 8 * n_cases


def test_other_kernels_see_every_cell():
    sparse, dense = random_tables(np.random.default_rng(0), 200, 10, 2)
    statistics, slot = np.arange(200, dtype=np.int32)[None], np.zeros(200, np.int32)
    histogram = jax.jit(Kernels().histogram, static_argnums=3)
    np.testing.assert_array_equal(histogram(sparse, statistics, slot, 1), histogram(dense, statistics, slot, 1))


@pytest.mark.parametrize("field", Entries._fields)
def test_nonsense_entries_are_not_followed_out_of_bounds(field):
    for seed in range(10):
        random = np.random.default_rng(seed)
        sparse, dense = random_tables(random, 700, 30, 3, few_values=seed % 2)
        good = getattr(sparse.entries, field)
        wild = random.integers(0, 2**32, len(good)).astype(good.dtype)
        entries = sparse.entries._replace(**{field: np.where(random.random(len(good)) < 0.3, wild, good)})
        growth = random_growth(random, dense.bins, 1, False)
        _, leaf = grow_compiled(CpuKernels(), sparse._replace(entries=entries), growth, TreeShape(64))
        assert leaf.max() < 64
