"""The native grower and the XLA grower give the same trees, over random data and settings."""

from typing import NamedTuple

import jax
import numpy as np
import pytest

from jaxboost.kernels import CpuKernels, Kernels, routing
from jaxboost.kernels.interface import GrowSettings, Growth, Table, TreeShape
from jaxboost.trees.grow import grow
from jaxboost.trees.self_check import splits_in_common

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the native kernels run on CPUs")
grow_compiled, route = jax.jit(grow), jax.jit(routing.route)


class Family(NamedTuple):
    """All that decides the compiled programs. Everything else is drawn afresh for each case."""

    shape: TreeShape
    n_cases: int
    n_rows: int = 1200
    n_columns: int = 8
    n_trees: int = 1
    n_gradients: int = 1
    n_groups: int = 0
    monotone: bool = False
    categories: bool = True


FAMILIES = {
    "best first": Family(TreeShape(32), 50, n_trees=2),
    "best first, constrained": Family(TreeShape(16), 400, n_groups=3, monotone=True),
    "level by level, numbers only": Family(TreeShape(128, levels=7), 25, categories=False),
    "deeper than the rows allow": Family(TreeShape(256, levels=10), 12, n_rows=256, n_columns=3),
    "vector leaves, wide and long": Family(TreeShape(8, levels=3), 12, n_rows=20_000, n_columns=40, n_gradients=3),
}


def random_table(rng, family):
    shape = family.n_rows, family.n_columns
    n_bins = rng.choice([1, 2, 3, 9, 40, 130, 256], family.n_columns).astype(np.int32)
    skew, missing = rng.choice([1, 1, 4], family.n_columns), rng.choice([0, 0, 0.1, 0.7], family.n_columns)
    bins = np.minimum(1 + rng.random(shape) ** skew * (n_bins - 1), n_bins - 1)
    bins = np.where(rng.random(shape) < missing, 0, bins).astype(np.uint8)
    categorical = rng.random(family.n_columns) < rng.choice([0, 0.3, 1]) if family.categories else None
    return Table(bins, np.ascontiguousarray(bins.T), n_bins, categorical)


def random_settings(rng, shape):
    level_wise = shape.levels is not None
    settings = GrowSettings(
        max_leaves=0 if level_wise else rng.integers(2, shape.n_leaves + 1),
        max_depth=rng.integers(max(shape.levels - 2, 1), shape.levels + 1) if level_wise else rng.choice([0, 0, 2, 5]),
        reg_lambda=rng.choice([0, 1, 30]),
        min_samples_leaf=rng.choice([1, 5, 40]),
        colsample_bytree=rng.choice([1, rng.uniform(0.1, 1)]),
        colsample_bynode=rng.choice([1, rng.uniform(0.1, 1)]),
        category_penalty=rng.choice([0, 1, 3]),
        max_cuts=rng.choice([256, rng.integers(1, 40)]),
    )
    return GrowSettings(*map(np.float32, settings))


def random_growth(rng, family, table):
    columns, per_tree = np.arange(family.n_columns), (family.n_trees, family.n_columns)
    numeric = np.ones(family.n_columns, bool) if table.categorical is None else ~table.categorical
    steps = rng.normal(size=(family.n_trees, family.n_gradients, family.n_columns, 256))
    effects = np.where(numeric[:, None], steps.cumsum(-1) / 4, steps)
    signal = effects[:, :, columns, table.bins].sum(-1)
    gradient = signal - signal.mean(-1, keepdims=True) + rng.choice([0, 1]) + rng.standard_t(3, signal.shape)
    curvature = rng.gamma(rng.choice([0.5, 100]), size=(family.n_trees, family.n_rows))
    active = rng.random(family.n_rows) < rng.choice([1, 0.8, 0.3])
    gradient_unit, curvature_unit = 10 ** rng.uniform(-6, 6, 2)
    return Growth(
        gradient=np.float32(gradient * gradient_unit * active),
        curvature=np.float32(curvature * curvature_unit * active),
        active=active,
        monotone=np.int32(rng.integers(-1, 2, per_tree) * numeric) if family.monotone else None,
        groups=rng.random((family.n_groups, family.n_columns)) < rng.choice([0.5, 1]),
        settings=random_settings(rng, family.shape),
        seeds=rng.integers(0, 2**32, family.n_trees, np.uint32),
    )


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_native_and_xla_grow_the_same_trees(family):
    n_splits = n_tied = 0
    for seed in range(family.n_cases):
        print("seed", seed)
        rng = np.random.default_rng(seed)
        table = random_table(rng, family)
        growth = random_growth(rng, family, table)
        grown = [grow_compiled(kernels, table, growth, family.shape) for kernels in (CpuKernels(), Kernels())]
        for index in range(family.n_trees):
            (ours, our_leaf), (twin, twin_leaf) = jax.tree.map(lambda a, i=index: np.asarray(a)[i], grown)
            for tree, leaf in (ours, our_leaf), (twin, twin_leaf):
                np.testing.assert_array_equal(leaf, route(table.bins, *tree[:3]))
                np.testing.assert_array_equal(tree.count, np.bincount(leaf[growth.active], minlength=len(tree.count)))
                assert np.count_nonzero(tree.count) <= (growth.settings.max_leaves or 2**growth.settings.max_depth)
            n_same = splits_in_common(ours, twin)
            n_splits += np.count_nonzero(ours.gain[:n_same])
            if n_same == len(ours.column):
                np.testing.assert_array_equal(ours.children, twin.children)
            else:  # as when two columns part a few rows alike, but with the sides swapped
                n_tied += 1
    assert n_splits > 2 * family.n_cases and n_tied <= 0.25 * family.n_cases * family.n_trees


@pytest.mark.parametrize("seed", range(8))
def test_trees_whose_roots_are_counted_together_are_those_that_grow_alone(seed):
    rng = np.random.default_rng(seed)
    family = Family(TreeShape(8), 1, 50_000, int(rng.choice([11, 37])), n_trees=int(rng.choice([1, 2, 3, 5, 9])))
    table = random_table(rng, family)
    table = table._replace(n_bins=np.maximum(table.n_bins, 2))
    growth = random_growth(rng, family, table)
    growth = growth._replace(settings=growth.settings._replace(colsample_bytree=np.float32(rng.choice([1, 0.9]))))
    together = grow_compiled(CpuKernels(), table, growth, family.shape)
    for index in range(family.n_trees):
        own = {name: getattr(growth, name)[index : index + 1] for name in ("gradient", "curvature", "seeds")}
        alone = grow_compiled(CpuKernels(), table._replace(columns=None), growth._replace(**own), family.shape)
        jax.tree.map(lambda all, one, i=index: np.testing.assert_array_equal(all[i], one[0]), together, alone)


@pytest.mark.parametrize(("n_rows", "n_columns", "share"), [(420_000, 23, 1), (200_000, 67, 1), (300_000, 40, 0.9)])
def test_a_table_that_is_swept_gives_the_trees_of_xla(n_rows, n_columns, share):
    """These are larger than the cache is taken to be. The outliers fill cells within one block of rows."""
    rng, family = np.random.default_rng(n_columns), Family(TreeShape(8, levels=3), 1, n_rows, n_columns)
    bins = rng.integers(1, 256, (n_rows, n_columns), np.uint8)
    table = Table(bins, np.ascontiguousarray(bins.T), np.full(n_columns, 256, np.int32), None)
    gradient = np.float32(np.sin(bins[:, 1::7] / 50).sum(1) + rng.normal(size=n_rows))
    curvature, active = rng.random(n_rows, np.float32), np.arange(n_rows) % 50 > 0
    gradient[9000:9400] *= 300
    curvature[70_000:70_400] *= 1000
    settings = GrowSettings(*np.float32([0, 3, 1, 5000, share, 1, 0, 256]))
    rows = (gradient * active)[None, None], (curvature * active)[None], active
    growth = Growth(*rows, None, np.zeros((0, n_columns), bool), settings, np.uint32([0]))
    ours, twin = (grow_compiled(kernels, table, growth, family.shape) for kernels in (CpuKernels(), Kernels()))
    assert np.count_nonzero(ours[0].count) == 8
    np.testing.assert_array_equal(ours[1], twin[1])
    np.testing.assert_allclose(ours[0].gain, twin[0].gain, rtol=1e-5)
