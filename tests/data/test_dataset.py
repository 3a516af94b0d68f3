"""Building a Dataset, and changing its per-row values."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.data import binner
from jaxboost.data import table as tables

RANDOM = np.random.default_rng(0)
X, Y, WEIGHT = RANDOM.normal(size=(60, 3)), RANDOM.normal(size=60), RANDOM.integers(3, size=60)


def assert_same_rows(one, other):
    def real(data):
        n = sum(data.layout.sizes)
        offset = None if data.rows.offset is None else data.rows.offset.T
        return jax.tree.map(lambda a: np.asarray(a)[:n], (data.rows.table.bins, data.rows.y, data.rows.weight, offset))

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6, strict=True), real(one), real(other))


def test_dropping_weightless_rows_is_leaving_them_out(monkeypatch):
    monkeypatch.setattr(tables, "_CELLS_AT_ONCE", 21)
    kept = WEIGHT > 0
    dropped = jb.Dataset(X, np.where(kept, Y, np.nan), sample_weight=WEIGHT, eval_set=(X, Y), drop_weightless=True)
    assert_same_rows(dropped, jb.Dataset(X[kept], Y[kept], sample_weight=WEIGHT[kept], eval_set=(X, Y)))
    assert [dropped.row_number(row) for row in range(dropped.n_rows)] == list(np.flatnonzero(kept))


def test_only_columns_that_vary_in_the_training_rows_can_split():
    table = np.zeros((70_000, 3))
    table[69_998, 0], table[1, 1] = 1, np.nan
    data = jb.Dataset(table, table[:, 0], eval_set=(np.full((1, 3), np.nan), [0.0]))
    assert list(np.flatnonzero(np.asarray(data.rows.table.n_bins) > 1)) == [0, 1]


@pytest.mark.parametrize("weighted", [False, True])
def test_a_large_table_is_binned_with_no_second_copy(weighted, monkeypatch):
    monkeypatch.setattr(tables, "_MOST_CELLS_KEPT_TWICE", 0)
    monkeypatch.setattr(binner, "SAMPLE_ROWS", 1000)
    monkeypatch.setattr(tables, "_CELLS_AT_ONCE", 100_000)
    table = RANDOM.random((2**16, 200), np.float32)
    weight = np.arange(len(table)) % 9 if weighted else None
    tracemalloc.start()
    try:
        data = jb.Dataset(table, table[:, 0], sample_weight=weight, drop_weightless=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * table.size and data.rows.table.columns is None


@pytest.mark.parametrize(
    ("before", "change"),
    [
        ({}, {"y": -Y}),
        ({"y": Y > 0}, {"y": WEIGHT}),
        ({"y": WEIGHT}, {"y": Y}),
        ({"y": {"a": Y, "b": X}}, {"y": {"a": -Y, "b": -X}}),
        ({}, {"sample_weight": 1e300 * (1 + WEIGHT)}),
        ({}, {"offset": X}),
        ({"offset": Y}, {"offset": X}),
    ],
)
def test_replace_is_like_building_anew(before, change):
    before = {"y": Y} | before
    assert_same_rows(jb.Dataset(X, **before).replace(**change), jb.Dataset(X, **before | change))


def test_replace_leaves_evaluation_sets_and_the_original_alone():
    data = jb.Dataset(X, Y, eval_set=(X, Y, WEIGHT))
    changed = data.replace(y=-Y, sample_weight=1 + WEIGHT)
    assert_same_rows(changed, jb.Dataset(X, -Y, sample_weight=1 + WEIGHT, eval_set=(X, Y, WEIGHT)))
    assert_same_rows(data, jb.Dataset(X, Y, eval_set=(X, Y, WEIGHT)))


def test_replace_takes_traced_values():
    data = jb.Dataset(X, Y)
    traced = jax.jit(lambda data, y, w: data.replace(y=y, sample_weight=w, offset=y))(data, -Y, jnp.asarray(WEIGHT))
    assert_same_rows(traced, data.replace(y=-Y, sample_weight=WEIGHT, offset=-Y))


def test_replace_allows_missing_targets_only_in_weightless_rows():
    y = np.where(WEIGHT > 0, Y, np.nan)
    assert_same_rows(jb.Dataset(X, Y, sample_weight=WEIGHT).replace(y=y), jb.Dataset(X, y, sample_weight=WEIGHT))
    with pytest.raises(ValueError, match="missing"):
        jb.Dataset(X, Y).replace(y=y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y[1:]}, "y has 59 rows"),
        ({"y": X}, r"y must have shape \(60,\)"),
        ({"y": {"a": Y}}, "structure"),
        ({"y": Y + 1e9}, "needs float64"),
        ({"offset": Y + 1e9}, "needs float64"),
        ({"sample_weight": -WEIGHT}, "not negative"),
    ],
)
def test_replace_names_mistakes(change, message):
    with pytest.raises(ValueError, match=message):
        jb.Dataset(X, Y).replace(**change)
