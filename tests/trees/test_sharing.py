"""Nearby tree sizes and column counts share compiled code, and what is padded for that changes no tree."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxboost as jb
from jaxboost.data.table import padded_width
from jaxboost.kernels.memory import release_scratch
from tests.compilations import compilations


def table(n_columns, n_rows=1500):
    X = np.random.default_rng(0).normal(size=(n_rows, n_columns))
    return X, np.sin(3 * X).sum(1)


def n_leaves(X, y, **settings):
    model = jb.fit(X, y, n_estimators=2, min_samples_leaf=1, **settings)
    return len(np.unique(model.apply(X).reshape(len(X), -1)[:, 0]))


def test_a_search_over_sizes_and_columns_compiles_nothing():
    n_leaves(*table(9), max_leaves=74)
    with compilations() as compiled:
        assert [n_leaves(*table(12), max_leaves=limit) for limit in (2, 73, 256)] == [2, 73, 256]
        assert n_leaves(*table(16), max_depth=3) == n_leaves(*table(16), max_depth=3, max_leaves=100) == 8
    assert compiled == []


def test_the_xla_grower_shares_code_up_to_a_power_of_two():
    n_leaves(*table(3), max_leaves=8, kernels="xla")
    with compilations() as compiled:
        assert n_leaves(*table(5), max_leaves=5, max_depth=9, kernels="xla") == 5
    assert compiled == []


def test_the_xla_grower_takes_a_table_with_no_copy_by_column():
    X, y = table(3)
    lean, whole = jb.Dataset.from_batches([(X, y)]), jb.Dataset(X, y)
    assert lean.rows.table.columns is None
    settings = dict(n_estimators=2, max_leaves=8, kernels="xla")
    np.testing.assert_array_equal(jb.fit(lean, **settings).predict(X), jb.fit(whole, **settings).predict(X))


def test_extra_columns_change_no_tree(monkeypatch):
    X, y = table(11)
    X[:, 4] = np.floor(np.abs(X[:, 4]) * 3)
    settings = dict(
        n_estimators=5,
        colsample_bytree=0.7,
        colsample_bynode=0.5,
        max_cuts=8,
        categorical_features=[4],
        monotone_constraints={10: 1},
        interaction_constraints=[[0, 1, 4]],
    )
    padded = jb.fit(X, y, **settings)
    monkeypatch.setattr("jaxboost.data.table._MOST_CELLS_PADDED", 0)
    np.testing.assert_array_equal(padded.predict(X), jb.fit(X, y, **settings).predict(X))


@pytest.mark.parametrize(("n_rows", "n_columns", "width"), [(5000, 10, 16), (5000, 290, 320), (10**6, 10, 10)])
def test_only_small_tables_are_padded(n_rows, n_columns, width):
    assert padded_width(n_rows, n_columns) == width


def test_scratch_memory_is_kept_between_rounds_and_freed_with_the_data():
    data = jb.Dataset(*table(9))
    state = jb.init(data, jb.losses.Squared())
    gc.collect()  # of other tests' data
    float(jb.step(state, data)[1].loss)
    assert release_scratch() > 0
    float(jb.step(state, data)[1].loss)
    del data, state
    gc.collect()
    assert release_scratch() == 0


def test_fits_in_threads_do_not_share_scratch_memory():
    X, y = table(9)

    def predictions(limit):
        return jb.fit(X, y, n_estimators=20, max_leaves=limit).predict(X)

    limits = [4, 200, 31, 90] * 2
    one_at_a_time = list(map(predictions, limits))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(predictions, limits)), one_at_a_time)
