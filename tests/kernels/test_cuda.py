"""The CUDA kernels' results, on the mock."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxboost.devices.checks import CHECKS
from jaxboost.kernels import CpuKernels
from jaxboost.kernels.interface import TreeShape
from jaxboost.parallel.placement import row_mesh
from jaxboost.parallel.sharded import ShardedKernels
from jaxboost.trees.self_check import Trial, trial_problem
from tests.kernels.mock_cuda import mock_kernels, needs_mock, variable
from tests.training import cluster
from tests.trees.test_twins import Family, grow_compiled, random_growth, random_table

pytestmark = needs_mock
KERNELS = mock_kernels()
FAMILIES = {  # with 5 to 8 columns and one gradient, they share a build of the kernels
    "best first": Family(TreeShape(32), 30, n_trees=2),
    "best first, constrained": Family(TreeShape(16), 60, n_columns=5, n_groups=3, monotone=True),
    "level by level": Family(TreeShape(128, levels=7), 10, n_rows=1025, categories=False),
    "deeper than one pass a level": Family(TreeShape(1024, levels=12), 3, n_rows=6000, n_columns=6),
    "vector leaves, three strips": Family(TreeShape(8), 8, n_columns=19, n_gradients=6),
}


def assert_same_trees(found, expected):
    """The kernels compile the CPU's own gain, so not even a tie may go the other way."""
    (trees, leaf), (twins, twin_leaf) = found, expected
    for name in "children", "column", "left_bins", "count":
        np.testing.assert_array_equal(getattr(trees, name), getattr(twins, name), name)
    np.testing.assert_allclose(trees.gain, twins.gain, rtol=1e-3)  # but the cost of levels is a sum of floats
    np.testing.assert_array_equal(leaf, twin_leaf)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_they_grow_the_native_growers_trees(family):
    n_splits, launches = 0, variable("n_launches").value
    for seed in range(family.n_cases):
        print("seed", seed)
        rng = np.random.default_rng(seed)
        table = random_table(rng, family)
        growth = random_growth(rng, family, table)
        found = grow_compiled(KERNELS, table, growth, family.shape)
        assert_same_trees(found, grow_compiled(CpuKernels(), table, growth, family.shape))
        n_splits += np.count_nonzero(found[0].gain)
    assert n_splits > 2 * family.n_cases and variable("n_launches").value > launches


@pytest.mark.parametrize("shape", [TreeShape(64), TreeShape(1024, levels=10)], ids=["ties", "wide levels"])
def test_a_perfect_grid_whose_gains_all_tie(shape):
    """Each of ten bits adds as much, so each leaf's columns tie, and so do the leaves."""
    bits = (np.arange(1024)[:, None] >> np.arange(10) & 1).astype(np.uint8)
    bins = np.concatenate([bits[:, :4] + 2 * bits[:, 6:], bits[:, 4:6]], axis=1) + np.uint8(1)
    table, growth = trial_problem(Trial(shape, *bins.shape))
    table = table._replace(bins=bins, columns=bins.T.copy())
    settings = growth.settings._replace(
        **jax.tree.map(np.float32, {"min_samples_leaf": 1, "reg_lambda": 0, "max_cuts": 256, "colsample_bynode": 1})
    )
    gradient = bins.sum(1, dtype=np.float32)[None, None] - 13
    ones = np.ones(1024, np.float32)
    growth = growth._replace(gradient=gradient, curvature=ones[None], active=ones > 0, settings=settings)
    found = grow_compiled(KERNELS, table, growth, shape)
    assert_same_trees(found, grow_compiled(CpuKernels(), table, growth, shape))
    assert np.count_nonzero(found[0].count) == shape.n_leaves


def test_an_h100s_own_block_and_strip():
    shape, kernels = TreeShape(8), mock_kernels(threads=512, least_share=2048)
    problem = *trial_problem(Trial(shape, 9000, 28, categories=True)), shape
    assert_same_trees(grow_compiled(kernels, *problem), grow_compiled(CpuKernels(), *problem))


def test_no_active_rows_give_no_split():
    shape = TreeShape(32)
    table, growth = trial_problem(Trial(shape, 1, 8))
    nothing = growth._replace(gradient=0 * growth.gradient, curvature=0 * growth.curvature, active=np.zeros(1, bool))
    trees, leaf = grow_compiled(KERNELS, table, nothing, shape)
    assert (trees.children == ~0).all() and not trees.count.any() and not leaf.any()


def test_growth_under_vmap_and_grad():
    shape = TreeShape(8)
    table, growth = trial_problem(Trial(shape, 600, 8))

    def spread(kernels, gradient, max_leaves):
        settings = growth.settings._replace(max_leaves=max_leaves)
        _, leaf = grow_compiled(kernels, table, growth._replace(gradient=gradient, settings=settings), shape)
        return (kernels.leaf_sums(gradient[0], leaf, 8) ** 2).sum()

    slopes = jax.jit(jax.vmap(jax.grad(spread, 1), (None, None, 0)))
    found, expected = (slopes(each, growth.gradient, jnp.array([2.0, 8.0])) for each in (KERNELS, CpuKernels()))
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert [len(np.unique(each)) for each in found] == [2, 8]


def on_three_devices(folder):
    kernels = ShardedKernels(KERNELS, row_mesh(jax.make_mesh((3,), ("rows",))))
    for shape in TreeShape(32), TreeShape(16, levels=4):
        table, growth = trial_problem(Trial(shape, 1800, 8, categories=True))
        order = np.argsort(table.bins[:, 0])  # so that a device may have none of a leaf's rows
        table = table._replace(bins=table.bins[order], columns=table.columns[:, order])
        growth = growth._replace(gradient=growth.gradient[..., order], curvature=growth.curvature[:, order])
        growth = growth._replace(active=growth.active[order])
        yield shape, jax.device_get([grow_compiled(each, table, growth, shape) for each in (kernels, CpuKernels())])
    yield "launches", variable("n_launches").value


def test_a_mesh_grows_the_trees_of_one_device(tmp_path):
    (results,) = cluster.launch(on_three_devices, tmp_path, devices=[3])
    assert results.pop("launches") > 0
    for found, expected in results.values():
        assert_same_trees(found, expected)


@pytest.mark.parametrize("name", ["leaf sums", "derivatives"])
def test_sums_pass_the_device_checks(name):
    CHECKS[name](KERNELS, 2001)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_keep_extreme_terms_in_either_precision(dtype):
    info, launches = np.finfo(dtype), variable("n_launches").value
    tiny, huge, whole = info.tiny, info.max, 2 / info.eps
    values = np.array([[[tiny, tiny, huge, -huge / 2, whole, 1, -whole, -0.0]]], dtype)
    leaf = np.array([[0, 0, 1, 1, 2, 2, 2, 3]], np.uint16)
    with jax.enable_x64():
        sums = np.asarray(jax.vmap(lambda each: KERNELS.leaf_sums(each, leaf, 2048))(np.concatenate([values, -values])))
    np.testing.assert_array_equal(sums[:, 0, :4], np.array([[1], [-1]]) * np.array([2 * tiny, huge / 2, 1, 0], dtype))
    assert sums.dtype == dtype and variable("n_launches").value == launches + 2
