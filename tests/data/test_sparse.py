"""A sparse matrix, or a dense one of mostly constant columns, gives the model that a byte for every cell gives."""

import contextlib
import subprocess
import sys

import jax
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import jaxboost as jb
from jaxboost.data import binner as binning
from jaxboost.data import entries, repeats, table, zeros
from jaxboost.data.binner import Binner
from jaxboost.data.opening import open_table
from jaxboost.kernels import host
from jaxboost.kernels.sparse import SparseBins
from jaxboost.parallel.processes import Processes

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="data stays sparse on CPUs")


@pytest.fixture(autouse=True)
def small_tables_have_entries(monkeypatch):
    monkeypatch.setattr(entries, "_LEAST_CELLS_SAVED", 0)


@contextlib.contextmanager
def every_cell():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entries, "_LEAST_CELLS_SAVED", np.inf)
        yield


def random_matrix(random, n_rows=1500, n_columns=64, dtype=np.float32):
    """Columns of flags, counts, signed amounts and missing values, from empty to full."""
    shape = n_rows, n_columns
    kinds = [np.ones(shape), random.poisson(2, shape), random.normal(size=shape), -random.exponential(size=shape)]
    values = np.choose(random.integers(4, size=n_columns), kinds)
    if np.dtype(dtype).kind == "f":
        values[random.random(shape) < random.choice([0, 0, 0.2, 1], n_columns)] = np.nan
    density = np.resize([1, 0.5, 0.1, 0.05, 0.05, 0.02, 0.02, 0.02, 0.01, 0.01, 0.01, 0.002, 0], n_columns)
    return np.where(random.random(shape) < density, values * (np.dtype(dtype).kind == "f" or 3), 0).astype(dtype)


def random_target(random, X):
    signal = np.tanh(np.nan_to_num(X, nan=1)) @ (3 * random.normal(size=X.shape[1]))
    return signal + random.normal(size=len(X))


def assert_same_model(one, other):
    assert one.binner == other.binner
    jax.tree.map(np.testing.assert_array_equal, (one.forest, one.history), (other.forest, other.history))


@pytest.mark.parametrize("seed", range(24))
def test_edges_and_bins_are_those_of_the_dense_copy(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(binning, "SAMPLE_ROWS", random.choice([700, 10**6]))
    X = random_matrix(random, 1200, 26, [np.float32, np.float64, np.int64, bool][seed % 4])
    X[:3, 2] = {"f": [np.inf, -np.inf, -0.0], "i": [2**60, 2**60 + 1, -5], "b": True}[X.dtype.kind]
    rows = np.flatnonzero(random.random(len(X)) < 0.8) if seed % 3 else None
    arguments = rows, random.choice([2, 3, 16, 255]), [[], [7, 4]][seed % 2]
    sparse = [scipy.sparse.csr_array, scipy.sparse.csc_matrix, scipy.sparse.coo_array][seed % 3](X)
    binner = Binner.fit(open_table(X), *arguments)
    assert Binner.fit(open_table(sparse), *arguments) == binner
    if seed % 5 == 0:
        monkeypatch.setattr(host, "library", lambda: None)
    np.testing.assert_array_equal(binner.compactly(sparse).dense(), binner.transform(X))
    np.testing.assert_array_equal(binner.transform(sparse), binner.transform(X))


def test_a_short_wide_array_gets_the_edges_that_each_column_would():
    X = random_matrix(np.random.default_rng(0), 20, 300)
    X += X[:, :1]
    at_once, one_by_one = (Binner.fit(open_table(each), None, 255, []) for each in (X, X.astype(object)))
    assert at_once == one_by_one


def test_repeated_unsorted_and_zero_entries_are_read_and_left_as_they_are():
    arrays = np.array([1.0, 2, 0, 3, -3, 4]), np.array([2, 0, 1, 1, 1, 2]), np.array([0, 3, 5, 6])
    X = scipy.sparse.csr_array(tuple(map(np.copy, arrays)))
    binner = Binner.fit(open_table(X), None, 255, [])
    assert binner.compactly(X).dense().tolist() == [[2, 1, 2], [1, 1, 1], [1, 1, 3]]
    jax.tree.map(np.testing.assert_array_equal, (X.data, X.indices, X.indptr), arrays)
    X.indices[0] = 3
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        binner.compactly(X)


def random_arguments(random, X, y):
    def maybe(value):
        return value if random.random() < 0.4 else None

    return dict(
        n_estimators=4,
        **([{"max_leaves": random.integers(2, 80)}, {"max_depth": random.integers(1, 9)}][random.integers(2)]),
        min_samples_leaf=random.choice([1, 3, 20]),
        reg_lambda=random.choice([0, 1, 50]),
        subsample=random.choice([1, 0.6]),
        colsample_bytree=random.choice([1, 0.7]),
        colsample_bynode=random.choice([1, 0.4]),
        max_cuts=random.choice([256, 4]),
        sample_weight=maybe(random.integers(3, size=len(y))),
        monotone_constraints=maybe(random.integers(-1, 2, X.shape[1])),
        interaction_constraints=maybe([list(range(0, 40)), list(range(30, 50))]),
        random_state=random.integers(100),
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_model_is_that_of_the_dense_copy(seed):
    random = np.random.default_rng(seed)
    X = random_matrix(random)
    y = random_target(random, X)
    arguments = random_arguments(random, X, y)
    with every_cell():
        expected = jb.fit(X, y, eval_set=(X[:100], y[:100]), **arguments)
    for given in X, scipy.sparse.csr_array(X):
        assert jb.Dataset(given, y).rows.table.entries is not None
        assert_same_model(jb.fit(given, y, eval_set=(given[:100], y[:100]), **arguments), expected)


RANDOM = np.random.default_rng(0)
X = random_matrix(RANDOM)
X[:, 1] = RANDOM.integers(4, size=len(X))
Y, SPARSE = random_target(RANDOM, X), scipy.sparse.csr_array(X)
QUICK = dict(n_estimators=5, max_leaves=20, min_samples_leaf=3)
USES = {
    "rounds chosen on held-out copies": lambda X, y: jb.fit(
        X[np.arange(1500) // 2], y.repeat(2)[:1500], learning_rate=0.9
    ),
    "folds": lambda X, y: jb.cross_validate(X, y, folds=3, **QUICK).raw,
    "continued": lambda X, y: jb.fit(X, -y, init_model=jb.fit(X, y, **QUICK), **QUICK),
    "refitted": lambda X, y: jb.refit(jb.fit(X, y, **QUICK), X, -y, steps=1),
    "categories": lambda X, y: jb.fit(X, y, categorical_features=[1], **QUICK),
    "batches": lambda X, y: jb.fit(
        jb.Dataset.from_batches((X[i : i + 500], y[i : i + 500]) for i in (0, 500, 1000)), **QUICK
    ),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_every_way_to_train_agrees(use):
    with every_cell():
        expected = use(X, Y)
    jax.tree.map(np.testing.assert_array_equal, use(SPARSE, Y), expected)


def test_columns_whose_usual_value_is_missing_or_not_zero():
    usual = np.resize([np.nan, -0.5, 7], X.shape[1])
    frame = pd.DataFrame(np.where(X == 0, usual, X)).assign(flag=X[:, 3] > 0).rename(columns=str)
    data = jb.Dataset(frame, Y)
    assert (np.asarray(data.rows.table.entries.place) < 0).sum() > 50
    with every_cell():
        expected = jb.fit(frame, Y, **QUICK)
    assert_same_model(jb.fit(data, **QUICK), expected)


def test_a_dense_array_of_mostly_zeros_is_read_as_sparse(monkeypatch):
    wide = np.asfortranarray(X[:, np.count_nonzero(X, 0) < 300])
    with every_cell():
        expected = jb.fit(wide, Y, **QUICK)
    predicted = expected.predict(wide)
    monkeypatch.setattr(zeros, "_LEAST_CELLS", 0)
    assert isinstance(expected.bin_compactly(wide), SparseBins)
    assert_same_model(jb.fit(wide, Y, **QUICK), expected)
    np.testing.assert_array_equal(expected.predict(wide), predicted)


@pytest.mark.parametrize(("max_leaves", "native"), [(20, True), (200, True), (20, False)])
def test_predictions_and_explanations_are_those_of_the_dense_copy(max_leaves, native, monkeypatch):
    model = jb.fit(X, Y, categorical_features=[1], n_estimators=3, max_leaves=max_leaves, min_samples_leaf=1)
    if not native:
        monkeypatch.setattr(host, "library", lambda: None)
    for rows in (slice(0), slice(1), slice(70), slice(None))[:: 1 if native else 3]:
        for method in model.predict, model.apply, model.bin, lambda X: model.encode(X).values:
            np.testing.assert_array_equal(method(SPARSE[rows]), method(X[rows]))
    one, other = model.explain(SPARSE[:40]), model.explain(X[:40])
    jax.tree.map(np.testing.assert_array_equal, (one.values, one.data), (other.values, other.data))
    assert one.used_features.tolist() == np.flatnonzero(model.importances("splits")).tolist()
    one, other = (model.partial_dependence([1, 3], given, resolution=3).values for given in (SPARSE, X))
    np.testing.assert_array_equal(one, other)


def test_the_chance_of_a_row_is_that_of_the_dense_copy():
    bins = Binner.fit(open_table(X), None, 255, []).compactly(SPARSE)
    sparse, dense = (repeats.log_chances(each, len(X), Processes.of(None)) for each in (bins, bins.dense()))
    np.testing.assert_allclose(sparse, dense)


def wide_matrix(n_rows, n_columns, per_row):
    random, size = np.random.default_rng(0), n_rows * per_row
    arrays = random.random(size, np.float32), random.integers(n_columns, size=size), np.arange(0, size + 1, per_row)
    return scipy.sparse.csr_array(arrays, (n_rows, n_columns))


def test_devices_that_need_every_cell_say_so_first(monkeypatch):
    mesh, matrix = jax.make_mesh((1,), ("rows",)), wide_matrix(2**19, 2**16, 1)
    monkeypatch.setattr(table, "capacity", lambda device: 2**34)
    with pytest.raises(MemoryError, match=r"one CPU device.*need 64\.0 GiB on the host, which has 16\.0 GiB"):
        jb.Dataset(matrix, np.zeros(2**19), mesh=mesh)
    with pytest.raises(MemoryError, match=r"need 64\.0 GiB"):
        jb.fit(matrix, np.zeros(2**19), kernels="xla", n_estimators=1)
    monkeypatch.setattr(table, "_BYTES_WORTH_A_WARNING", 1000)
    with pytest.warns(UserWarning, match=r"96,000 cells will need 187\.5 KiB"):
        jb.Dataset(SPARSE, Y, mesh=mesh)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_follows_the_entries():
    script = """
import re, numpy as np, scipy.sparse, jaxboost as jb
random, n = np.random.default_rng(0), 100_000
X = scipy.sparse.csr_array((random.random(10 * n), random.integers(50_000, size=10 * n), np.arange(n + 1) * 10))
y = X[:, :30].sum(1)
model = jb.fit(X, y, n_estimators=2, max_leaves=256, learning_rate=1, min_samples_leaf=1, reg_lambda=0)
assert np.corrcoef(model.predict(X), y)[0, 1] > 0.9
explanation = model.explain(X[:5000])
assert np.allclose(explanation.base_values + explanation.used_values.sum(1), model.predict(X[:5000]))
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 700 * 1024


def dummies(kind):
    """A frame of mostly zeros: flags, counts, amounts, missing values and integers that floats would merge."""
    frame = pd.DataFrame(random_matrix(np.random.default_rng(1), 17_000, 65)[:, np.arange(65) % 13 > 1]).add_prefix("x")
    levels = pd.Series(np.arange(len(frame)) % 15).astype(str)
    frame["long"] = np.where(levels == "3", 2**60 + np.arange(len(frame)) % 2, 0)
    frame["counts"] = pd.array(np.where(levels == "4", 3, 0), "Int8")
    frame.loc[::50, "counts"] = pd.NA
    if kind == "pandas sparse":
        frame = frame.astype({"x1": pd.SparseDtype("float32", 0), "x2": pd.SparseDtype("float32", np.nan)})
    if kind == "pandas":
        frame = frame.astype({name: ">f4" for name in frame.columns[:50]})
    frame = frame.join(pd.get_dummies(levels, sparse=kind == "pandas sparse"))
    return {"polars": pl.from_pandas, "arrow": pa.table}.get(kind, pd.DataFrame)(frame)


@pytest.mark.parametrize("kind", ["pandas", "pandas sparse", "polars", "arrow"])
def test_a_frame_of_mostly_zeros_is_binned_as_its_columns_are(kind, monkeypatch):
    frame = dummies(kind)
    shuffled = nw.from_native(frame).select(open_table(frame).names[::-1]).to_native()
    assert open_table(frame).stored is not None
    binner = Binner.fit(open_table(frame), None, 255, ["counts"])
    found = [binner.compactly(each).dense() for each in (frame, shuffled)]
    monkeypatch.setattr(zeros, "_LEAST_CELLS", np.inf)
    assert binner == Binner.fit(open_table(dummies("pandas")), None, 255, ["counts"])
    for bins in found:
        np.testing.assert_array_equal(bins, binner.transform(dummies("pandas")))


def test_a_frame_of_mostly_zeros_keeps_its_names_in_every_use():
    frame = dummies("pandas")
    y, shuffled = frame["3"] + 2.0 * frame["7"], frame[frame.columns[::-1]]
    model = jb.fit(frame, y, **QUICK)
    assert_same_model(jb.fit(jb.Dataset.from_batches(iter([(frame, y)])), **QUICK), model)
    np.testing.assert_array_equal(model.predict(shuffled), model.predict(frame.assign(note="text")))
    np.testing.assert_array_equal(model.encode(shuffled).values, model.encode(frame.assign(note="text")).values)
    np.testing.assert_array_equal(model.explain(shuffled).data, model.explain(frame.assign(note="text")).data)


@pytest.mark.parametrize("dtype", [bool, np.uint8, ">i2", np.int64])
@pytest.mark.parametrize("share", [0.03, 0.6])
def test_an_array_of_integers_is_binned_as_its_floats_are(dtype, share):
    random = np.random.default_rng(0)
    X = (random.integers(1, 250, (20_000, 60)) * (random.random((20_000, 60)) < share)).astype(dtype)
    found, expected = (jb.Dataset(each, np.arange(len(X))) for each in (X, X.astype(np.float64)))
    assert found.binner == expected.binner
    jax.tree.map(np.testing.assert_array_equal, found.rows.table, expected.rows.table)
