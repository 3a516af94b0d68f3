"""The native kernels against their XLA twins, and both against NumPy."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from jaxboost.kernels import CpuKernels, Kernels, host, routing
from jaxboost.kernels.interface import GrowSettings, Growth, Structure, Table, TreeShape
from jaxboost.kernels.native import library
from jaxboost.kernels.sparse import nonzero_cells
from jaxboost.trees.grow import grow

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the native kernels run on CPUs")
grow_compiled = jax.jit(grow)
PLAIN = GrowSettings(65536, 0, 0, 1, 1, 1, 0, 256)


@pytest.fixture(params=["plain", "AVX2 or NEON", "AVX-512"])
def each_instruction_set(request):
    level = ["plain", "AVX2 or NEON", "AVX-512"].index(request.param)
    if library().jaxboost_limit_instructions(level) < level:
        pytest.skip(f"this processor lacks {request.param}")
    yield
    library().jaxboost_limit_instructions(2)


def problem(seed, n_rows=3000, settings=PLAIN, n_columns=7):
    random = np.random.default_rng(seed)
    n_bins = np.resize([256, 40, 3, 1, 200, 9, 130], n_columns).astype(np.int32)
    bins = (random.random((n_rows, n_columns)) * n_bins).astype(np.uint8)
    bins[:, 0] = np.maximum(bins[:, 0], 1)
    categorical = np.resize([False] * 4 + [True, True, False], n_columns)
    effect = random.normal(size=(1, n_columns, 256))
    effect = np.where(categorical[:, None], effect, effect.cumsum(2) / 4)
    active = random.random(n_rows) < 0.8
    signal = effect[:, np.arange(n_columns), bins].sum(2)
    gradient = (signal - signal.mean(1, keepdims=True) + random.normal(size=signal.shape)) * active
    growth = Growth(
        gradient[None].astype(np.float32),
        (random.gamma(2, size=(1, n_rows)) * active).astype(np.float32),
        active,
        None,
        np.zeros((0, n_columns), bool),
        GrowSettings(*map(np.float32, settings)),
        np.array([seed], np.uint32),
    )
    return Table(bins, np.ascontiguousarray(bins.T), n_bins, categorical), growth


@pytest.mark.parametrize("seed", range(8))
def test_the_root_split_is_the_best_of_all(seed):
    table, growth = problem(seed, settings=PLAIN._replace(reg_lambda=3, min_samples_leaf=50))
    table = table._replace(categorical=np.zeros(7, bool))
    g, h, bins = growth.gradient[0, 0][growth.active], growth.curvature[0][growth.active], table.bins[growth.active]

    def gain(left):
        score = [g[side].sum() ** 2 / (h[side].sum() + 3 * h.mean()) for side in (left, ~left, left | ~left)]
        return score[0] + score[1] - score[2] if 50 <= left.sum() <= len(left) - 50 else 0

    cuts = [
        (column <= cut) & (keep | (column > 0)) for column in bins.T for cut in range(256) for keep in (True, False)
    ]
    tree, leaf = grow_compiled(CpuKernels(), table, growth, TreeShape(2))
    assert gain(np.asarray(leaf)[0][growth.active] == 0) == pytest.approx(max(map(gain, cuts)), rel=1e-3)
    assert tree.gain[0, 0] == pytest.approx(max(map(gain, cuts)), rel=2e-3)


@pytest.mark.parametrize("outlier", [1, 1e4, 1e30])
def test_packed_cells_never_overflow(outlier):
    """All rows share a few bins, with gradients of one sign, across several blocks."""
    n_rows = 150_000
    bins = np.stack([1 + (np.arange(n_rows) >= 100_000), np.ones(n_rows)], 1).astype(np.uint8)
    table = Table(bins, None, np.array([3, 2], np.int32), None)
    gradient = np.where(bins[:, 0] == 1, -1, 3).astype(np.float32)
    gradient[:50] *= outlier**0.5
    growth = problem(0)[1]._replace(
        gradient=gradient[None, None], curvature=np.ones((1, n_rows), np.float32), active=np.ones(n_rows, bool)
    )
    tree, _ = grow_compiled(CpuKernels(), table, growth._replace(groups=np.zeros((0, 2), bool)), TreeShape(2))
    left, right = gradient[:100_000].sum(dtype=float), gradient[100_000:].sum(dtype=float)
    assert tree.count.tolist() == [[100_000, 50_000]]
    assert tree.gain[0, 0] == pytest.approx(left**2 / 1e5 + right**2 / 5e4 - (left + right) ** 2 / 1.5e5, rel=1e-3)


def test_every_row_is_labelled_with_the_leaf_it_is_routed_to(each_instruction_set):
    table, growth = problem(1, n_rows=70_000)
    for layout in (table, table._replace(columns=None)):
        tree, leaf = grow_compiled(CpuKernels(), layout, growth, TreeShape(200))
        np.testing.assert_array_equal(leaf[0], routing.route(table.bins, *(a[0] for a in tree[:3])))
        np.testing.assert_array_equal(tree.count[0], np.bincount(leaf[0][growth.active]))


def test_every_instruction_set_grows_the_same_trees(each_instruction_set):
    table, growth = problem(3, n_rows=70_000, n_columns=21)
    limited = jax.block_until_ready(grow_compiled(CpuKernels(), table, growth, TreeShape(200)))
    library().jaxboost_limit_instructions(2)
    jax.tree.map(np.testing.assert_array_equal, limited, grow_compiled(CpuKernels(), table, growth, TreeShape(200)))


@pytest.mark.parametrize("share", [0.05, 0.3, 0.6])
def test_a_compact_copy_of_sampled_columns_changes_no_tree(share):
    """The copy is made from the column-major table, so without that the same columns are counted in place."""
    table, growth = problem(2, n_rows=9013, n_columns=90, settings=PLAIN._replace(colsample_bytree=share))
    compact, in_place = (
        grow_compiled(CpuKernels(), layout, growth, TreeShape(32)) for layout in (table, table._replace(columns=None))
    )
    assert np.count_nonzero(compact[0].count) > 20
    jax.tree.map(np.testing.assert_array_equal, compact, in_place)


@pytest.mark.parametrize("seed", range(12))
def test_columns_that_share_a_byte_change_no_tree(seed):
    """Columns of few bins are packed from the column-major table, so without that each is counted by itself."""
    random = np.random.default_rng(seed)
    n_rows, n_columns, n_gradients = [(9013, 200, 1), (70_000, 30, 1), (9013, 30, 3)][seed % 3]
    settings = PLAIN._replace(max_leaves=random.choice([0, 32]), colsample_bynode=random.choice([1, 0.3]))
    _, growth = problem(seed, n_rows, settings._replace(colsample_bytree=random.choice([1, 0.6])), n_columns)
    n_bins = random.choice(random.choice([2, 3, 3, 4, 7, 16, 17, 85, 128, 256], 4), n_columns).astype(np.int32)
    bins = (random.random((n_rows, n_columns)) * np.minimum(n_bins, random.choice([3, 256]))).astype(np.uint8)
    bins[:, 0], n_bins[0] = bins[:, 1], 256  # a tie, which the first column must win though it is packed last
    table = Table(bins, np.ascontiguousarray(bins.T), n_bins, np.arange(n_columns) % 5 == 4)
    effects = np.sin(bins[:, :12] + np.arange(12)).sum(1) + 3 * (bins[:, 0] > 0)
    gradient = (random.normal(size=(1, n_gradients, n_rows)) + effects - effects.mean()) * growth.active
    growth = growth._replace(gradient=np.float32(gradient))
    packed, apart = (
        grow_compiled(CpuKernels(), layout, growth, TreeShape(32)) for layout in (table, table._replace(columns=None))
    )
    assert np.count_nonzero(packed[0].count) > 20
    jax.tree.map(np.testing.assert_array_equal, packed, apart)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0, 3e38])
def test_nonsense_statistics_and_settings_give_a_valid_tree(bad):
    table, growth = problem(2)
    nonsense = GrowSettings(*[np.float32(bad)] * len(PLAIN))
    table = table._replace(n_bins=np.array([-5, 2, 10**9, 0, 2, 300, 7], np.int32))
    for changed in (
        {"curvature": growth.curvature * 0 + bad},
        {"gradient": growth.gradient * 0 + bad},
        {"settings": nonsense},
    ):
        tree, leaf = grow_compiled(CpuKernels(), table, growth._replace(**changed), TreeShape(16))
        np.testing.assert_array_equal(leaf[0], routing.route(table.bins, *(a[0] for a in tree[:3])))


def test_mismatched_shapes_are_refused():
    table, growth = problem(0)
    with pytest.raises(Exception, match="shapes do not agree"):
        jax.block_until_ready(CpuKernels().grow(table, growth._replace(active=growth.active[1:]), TreeShape(4)))


@pytest.mark.parametrize("kernels", [CpuKernels(), Kernels()])
def test_leaf_sums(kernels):
    random = np.random.default_rng(0)
    values, leaf = random.random((4, 50_001), np.float32), random.integers(0, 9, (2, 50_001), np.uint16)
    leaf[:, :700] = 3
    expected = [np.bincount(leaf[c % 2], values[c]) for c in range(4)]
    np.testing.assert_allclose(kernels.leaf_sums(values, leaf, 9), expected, rtol=1e-5)
    slopes = jax.grad(lambda v: (kernels.leaf_sums(v, leaf, 9) * jnp.arange(9.0)[None]).sum())(values)
    np.testing.assert_array_equal(slopes, np.tile(leaf, (2, 1)))


def test_a_leaf_out_of_range_is_left_out_of_the_sums():
    leaf = np.resize(np.uint16([0, 1, 2, 65535]), (1, 1000))
    assert CpuKernels().leaf_sums(np.ones((1, 1000), np.float32), leaf, 2).tolist() == [[250, 250]]


def test_several_arrays_are_summed_in_one_call():
    random = np.random.default_rng(0)
    arrays = [random.random((n_channels, 20_001), np.float32) for n_channels in (2, 4)]
    leaf = random.integers(0, 9, (2, 20_001), np.uint16)
    sums = jax.jit(lambda arrays: CpuKernels().leaf_sums_of_each(arrays, leaf, 9))
    for found, values in zip(sums(arrays), arrays, strict=True):
        np.testing.assert_allclose(found, [np.bincount(leaf[c % 2], row) for c, row in enumerate(values)], rtol=1e-6)
    assert sums.lower(arrays).as_text().count("custom_call") == 1


def test_growth_is_one_operation():
    """Each other one would be a kernel for XLA to compile."""
    table, growth = problem(0)
    bare = table._replace(columns=None, categorical=None)
    text = grow_compiled.lower(CpuKernels(), bare, growth, TreeShape(256)).compile().as_text()
    assert "fusion" not in text and text.count("custom-call(") == 1


def test_sums_do_not_stall_in_float32():
    assert CpuKernels().row_sums(jnp.full(2**24 + 2**22, 1, jnp.float32)) == 2**24 + 2**22


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_binning_matches_searchsorted(dtype, each_instruction_set):
    random = np.random.default_rng(0)
    edges = [np.sort(random.normal(size=size)).astype(np.float32) for size in (0, 1, 100, 254)]
    edges[1][0], edges[2] = -0.0, np.sort(np.append(edges[2], np.float32([0, -np.inf])))
    pool = np.concatenate([*edges, np.nextafter(edges[2], np.float32(9)), [np.nan, -np.nan, np.inf, 0.0, -0.0] * 9])
    values = random.choice(pool, (2006, 8)).astype(dtype)[::-2, ::2]
    out = np.zeros((1003, 4), np.uint8)
    host.bin_values(values, host.edge_table(edges), out)
    expected = [np.where(np.isnan(v), 0, 1 + np.searchsorted(e, v)) for e, v in zip(edges, values.T, strict=True)]
    np.testing.assert_array_equal(out.T, expected)
    np.testing.assert_array_equal(host.transposed(out), expected)


@pytest.mark.parametrize("n_leaves", [2, 128, 129])
def test_prediction_matches_xla(n_leaves):
    table, _ = problem(0)
    grown = [grow_compiled(CpuKernels(), table, problem(seed)[1], TreeShape(n_leaves))[0] for seed in range(3)]
    trees = jax.tree.map(lambda *each: np.stack(each), *grown)
    values = np.random.default_rng(0).normal(size=(3, 2, n_leaves)).astype(np.float32)
    scores, leaves = routing.sum_trees(table.bins, *trees[:3], values), routing.find_leaves(table.bins, *trees[:3])
    for n_rows in (0, 1, 63, 64, 257, 3000):
        forest = host.PackedTrees(trees, values)
        np.testing.assert_allclose(forest.sums(table.bins[:n_rows]), np.asarray(scores)[:, :n_rows], atol=1e-5)
        np.testing.assert_array_equal(forest.leaves(table.bins[:n_rows]), np.asarray(leaves)[..., :n_rows])


@pytest.mark.parametrize("n_splits", [1, 20, 300])
def test_prediction_stays_in_bounds_on_any_arrays(n_splits):
    random = np.random.default_rng(0)
    wild = [-(2**31), 2**31 - 1, -70_000, 70_000, *range(-30, 30)]
    children, column = random.choice(wild, (50, 1, n_splits, 2)), random.choice(wild, (50, 1, n_splits))
    trees = Structure(children, column, random.integers(0, 256, (50, 1, n_splits, 32)), None, None)
    forest = host.PackedTrees(trees, np.ones((50, 1, n_splits + 1)))
    assert (forest.sums(problem(0)[0].bins) == 50).all()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to pin a process to one core")
def test_the_model_does_not_depend_on_the_thread_count():
    script = """
import os, sys, zlib
if sys.argv[1] == "one":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
else:
    os.environ["PJRT_NPROC"] = "12"  # XLA's pool, whatever the cores
import jax.numpy as jnp, numpy as np, jaxboost
X = np.random.default_rng(0).normal(size=(150_000, 9))
model = jaxboost.fit(X, np.sin(X).sum(1), lambda raw, y: jnp.log1p((raw - y) ** 2), n_estimators=8, subsample=0.8)
print(zlib.crc32(model.predict_raw(X).tobytes()), model.history["train"].tolist())
flags = np.hstack([X[:60_000, :2], *(X[:60_000] > level for level in (1.5, 1.7, 1.9, 2.1, 2.3))])
data = jaxboost.Dataset(flags, X[:60_000, :5])
assert data.rows.table.entries is not None
model = jaxboost.fit(data, loss=lambda raw, y: ((raw - y) ** 2).sum(), n_outputs=5, n_estimators=2, max_depth=6)
print(zlib.crc32(model.predict_raw(flags).tobytes()))
"""
    one, many = (subprocess.check_output([sys.executable, "-c", script, cores]) for cores in ("one", "all"))
    assert one == many


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_native_sort_agrees_with_numpy(dtype):
    random = np.random.default_rng(0)
    odd = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, np.finfo(dtype).tiny / 4, np.finfo(dtype).min])
    for values in random.standard_cauchy(9000), random.integers(5, size=9000), random.choice(odd, 9000), np.ones(9000):
        column = values.astype(dtype)[::2]
        np.testing.assert_array_equal(host.sorted_copy(column), np.sort(column))


def test_arrays_that_are_stored_together_take_one_loop():
    """XLA by itself would store the exponential, and make a loop for each result."""

    def both(x):
        return CpuKernels().stored_together({"less": jnp.exp(x) - x, "more": (jnp.exp(x) + x)[None], "other": x[:2]})

    x = np.resize(np.float32([0.5, -np.inf, np.nan, 3, -0.0]), 50_000)
    found = jax.jit(both)(x)
    np.testing.assert_allclose(found["less"], np.exp(x) - x, rtol=1e-6)
    np.testing.assert_allclose(found["more"], [np.exp(x) + x], rtol=1e-6)
    np.testing.assert_array_equal(found["other"], x[:2])
    program = jax.jit(both).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < x.nbytes and program.as_text().count(" exponential(") == 1
    assert jax.grad(lambda x: both(x)["less"].sum())(np.zeros(3, np.float32)).tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_dense_array_s_entries_are_those_that_scipy_finds(dtype, each_instruction_set):
    random = np.random.default_rng(0)
    for shape in [(0, 5), (300, 1), (300, 64), (9000, 131)]:
        matrix = random.choice([0, -0.0, 1, -2.5, np.nan], shape, p=[0.7, 0.2, 0.04, 0.03, 0.03]).astype(dtype)
        for given in (matrix, np.asfortranarray(matrix), matrix[::2]):
            found, expected = nonzero_cells(given), scipy.sparse.csr_array(given)
            for name in ("data", "indices", "indptr"):
                np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))
