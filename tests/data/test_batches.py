"""Batches make the Dataset that the whole table makes, in little memory."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxboost as jb
from jaxboost.data import binner

N = 900
CUTS = [0, 0, 1, 300, 300, 650, N]
PIECES = list(map(slice, CUTS, CUTS[1:]))
RANDOM, ROW = np.random.default_rng(0), np.arange(N)
FRAME = pd.DataFrame(
    {
        "drifting": np.sort(RANDOM.normal(size=N)),
        "late text": pd.Series(np.where(ROW < 300, None, RANDOM.choice(list("abc"), N)), dtype=object),
        "late number": np.where(ROW < 650, np.nan, RANDOM.normal(size=N)),
        "many levels": [f"level {number}" for number in ROW // 3],
        "code": RANDOM.integers(9, size=N),
        "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.integers(10**9, size=N), "s"),
        "huge": 2**60 + RANDOM.integers(50, size=N),
        "constant": 1.0,
    }
)
Y = RANDOM.normal(size=N)
WEIGHT = np.where(ROW < 300, 0, RANDOM.integers(3, size=N))  # some batches have no weight at all


@pytest.fixture(autouse=True)
def few_sampled_rows(monkeypatch):
    monkeypatch.setattr(binner, "SAMPLE_ROWS", 350)


def assert_same(batched, whole):
    assert batched.layout == whole.layout and batched.rows.table.columns is None
    rows = whole.rows._replace(table=whole.rows.table._replace(columns=None))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), batched.rows, rows)


@pytest.mark.parametrize(
    "given_as", [list, iter, lambda batches: lambda: iter(batches)], ids=["list", "once", "function"]
)
@pytest.mark.parametrize("weighted", [False, True])
def test_frames_with_every_kind_of_column_and_value(given_as, weighted):
    values = {"y": {"a": Y, "b": ROW}, "sample_weight": WEIGHT if weighted else None, "offset": Y, "group": ROW % 11}
    options = {"categorical_features": ["code"], "max_bin": 40, "drop_weightless": True}
    batches = [(FRAME[rows], *jax.tree.map(lambda a, rows=rows: a[rows], list(values.values()))) for rows in PIECES]
    batches[-1] = (FRAME[PIECES[-1]].iloc[:, ::-1], *batches[-1][1:])
    assert_same(jb.Dataset.from_batches(given_as(batches), **options), jb.Dataset(FRAME, **values, **options))


@pytest.mark.parametrize(
    "convert", [lambda group: group, pl.from_arrow, pa.Table.to_pandas], ids=["arrow", "polars", "pandas"]
)
def test_parquet_row_groups_with_named_columns(convert, tmp_path):
    pq.write_table(pa.table(FRAME.assign(price=Y, cost=-Y, w=WEIGHT)), tmp_path / "rows.parquet", row_group_size=250)
    with pq.ParquetFile(tmp_path / "rows.parquet") as file:
        groups = (convert(file.read_row_group(index)) for index in range(file.num_row_groups))
        data = jb.Dataset.from_batches(groups, ["price", "cost"], sample_weight="w")
    assert_same(data, jb.Dataset(FRAME, np.stack([Y, -Y], 1), sample_weight=WEIGHT))


def test_arrays_from_a_reader_that_reuses_its_buffer():
    table, buffer = RANDOM.normal(size=(N, 4)), np.empty((300, 4))

    def batches():
        for first in range(0, N, 300):
            buffer[:] = table[first : first + 300]
            yield buffer[:, 1:], buffer[:, 0]

    whole = jb.Dataset(table[:, 1:], table[:, 0], eval_set=(table[:9, 1:], Y[:9]))
    assert_same(jb.Dataset.from_batches(batches(), eval_set=(table[:9, 1:], Y[:9])), whole)
    assert_same(jb.Dataset.from_batches(batches, eval_set=(table[:9, 1:], Y[:9]), binner=whole.binner), whole)


def test_integers_that_gain_missing_values_and_one_array_of_targets():
    batches = [np.arange(6).reshape(-1, 1), np.array([[np.nan], [2.5], [9]])]
    assert_same(jb.Dataset.from_batches(batches, Y[:9]), jb.Dataset(np.concatenate(batches), Y[:9]))


def test_fit_gives_the_model_of_the_whole_table():
    settings = {"n_estimators": 3, "max_depth": 2, "leaf_solver": "newton"}
    batched = jb.fit(jb.Dataset.from_batches([FRAME[rows] for rows in PIECES], Y), **settings)
    np.testing.assert_array_equal(batched.predict(FRAME), jb.fit(FRAME, Y, **settings).predict(FRAME))


@pytest.mark.parametrize("once", [False, True])
def test_about_a_byte_a_cell_is_kept(once):
    n_batches, shape = 64, (2048, 100)

    def batches():
        for seed in range(n_batches):
            X = np.random.default_rng(seed).random(shape, np.float32)
            yield X, X[:, 0]

    tracemalloc.start()
    try:
        jb.Dataset.from_batches(batches() if once else batches)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 < peak / (n_batches * np.prod(shape)) < 1.5


def test_batches_that_change_between_readings_are_refused():
    readings = iter([PIECES, PIECES[::-1]])
    with pytest.raises(ValueError, match="not the same when they were read again"):
        jb.Dataset.from_batches(lambda: (FRAME[rows] for rows in next(readings)), Y)
    spent = (FRAME[rows] for rows in PIECES)
    with pytest.raises(ValueError, match="not the same when they were read again"):
        jb.Dataset.from_batches(lambda: spent, Y)


@pytest.mark.parametrize(
    ("batches", "y", "message"),
    [
        ([], None, "X is empty"),
        (FRAME, Y, "For one table, use"),
        ([FRAME], None, "requires y"),
        ([FRAME], "price", "not a frame with a column called 'price'"),
        ([(FRAME, Y)], Y, "y is given both"),
        ([FRAME, FRAME], Y, "y has 900 rows, but X has 1,800"),
        ([(FRAME, Y), (FRAME, Y[1:])], None, r"batches\[1\].y has 899 rows"),
        ([(FRAME, Y), (FRAME, Y * np.nan)], None, "such as row 900"),
        ([(FRAME, Y), (FRAME, Y, WEIGHT)], None, "same kind of sample_weight"),
        ([(FRAME, Y), (FRAME.iloc[:, 1:], Y)], None, r"some lack \['drifting'\]"),
        ([(FRAME, Y), (FRAME.assign(code="x"), Y)], None, "'code' .* numbers in one batch"),
        ([(np.eye(2), Y[:2]), (np.eye(3), Y[:3])], None, "2 features in one batch or process and 3"),
    ],
)
def test_mistakes_are_named(batches, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.Dataset.from_batches(batches, y)
