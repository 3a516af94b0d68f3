"""Tables as users have them give the bins of clean data, or a message that names the column."""

import datetime
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import jaxboost as jb

DAYS = [datetime.datetime(2024, 1, day) for day in (3, 1, 2)]


def binner_of(X, **options):
    return jb.Dataset(X, np.arange(float(X.shape[0])), **options).binner


def bins(values, new=None, make=pd.DataFrame, **options):
    binner = binner_of(make({"c": values}), **options)
    return binner.transform(make({"c": values if new is None else new}))[:, 0].tolist()


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    "values",
    [
        [3.0, 1.0, 2.0],
        [np.inf, -np.inf, 0.0],
        [1e300, -1e300, 1e-300],
        [20240103, 20240101, 20240102],
        [Decimal("0.3"), Decimal("0.1"), Decimal("0.2")],
        DAYS,
        [day.date() for day in DAYS],
        [day.replace(tzinfo=datetime.UTC) for day in DAYS],
        [day - DAYS[0] for day in DAYS],
        [datetime.time(hour) for hour in (9, 0, 5)],
        ["c", "a", "b"],
    ],
    ids=lambda values: str(values[0]),
)
def test_order_and_missing_values_survive(values, make):
    assert bins(values, make=make) == [3, 1, 2]
    with_missing = bins([*values, None], make=make)
    assert with_missing == ([3, 1, 2, 4] if values[0] == "c" else [3, 1, 2, 0])


def test_integers_and_times_beyond_float64_stay_apart():
    assert bins([2**62 + 2, -(2**62), 2**62 + 1, 2**62]) == [4, 1, 3, 2]
    assert bins(np.array([2**64 - 1, 0, 2**64 - 2], np.uint64)) == [3, 1, 2]
    assert bins(pd.array([2**62 + 1, None, 2**62], "Int64"), [2.0**63, np.nan, 0.5]) == [2, 0, 1]
    assert bins(
        np.datetime64("2024-01-01", "ns") + np.array([2, 0, 1], "m8[ns]"), np.array(["9000", "1000"], "M8[s]")
    ) == [3, 1]


def test_times_are_compared_as_instants():
    utc = pd.Series(DAYS).dt.tz_localize("UTC")
    assert bins(utc, utc.dt.tz_convert("Asia/Tokyo").dt.as_unit("s")) == [3, 1, 2]


def test_bins_hold_equal_counts_and_a_frequent_value_takes_only_one():
    values = np.r_[np.zeros(9000), np.random.default_rng(0).exponential(size=900)]
    counts = np.bincount(bins(values, max_bin=10))
    assert counts[0] == 0 and counts[1] == 9000 and len(counts) == 11 and np.ptp(counts[2:]) <= 3
    assert np.ptp(np.bincount(bins(values[9000:], max_bin=10))[1:]) <= 1


def test_arrays_of_every_kind_agree():
    dense = np.random.default_rng(0).integers(0, 3, (50, 4))
    binner = binner_of(dense.astype(float))
    for X in [
        dense.astype(np.int8),
        dense.astype(np.float16),
        dense.astype(object),
        jnp.asarray(dense),
        np.asfortranarray(dense * 1.0),
        dense.astype(">f8"),
        scipy.sparse.csr_array(dense),
        scipy.sparse.coo_matrix(dense),
    ]:
        assert binner_of(X) == binner
        np.testing.assert_array_equal(binner.transform(X), dense + 1)
    np.testing.assert_array_equal(binner.transform(np.ma.masked_equal(dense, 1)), np.where(dense == 1, 0, dense + 1))


def test_categories_are_matched_by_value_where_a_change_of_type_loses_nothing():
    assert bins(pd.Categorical([1, 2, 3]), [3.0, 1.0, 7.0, np.nan]) == [3, 1, 0, 0]
    assert bins(pd.Categorical([1, 2, 3]), ["3", "1", "7"]) == [3, 1, 0]
    assert bins(["1", "2", "3"], [3, 1]) == [3, 1]
    assert bins(["a", "b"], pd.Categorical(["b", "z"], ["z", "b"])) == [2, 0]
    assert bins([1.5, 2.5], ["2.5", None]) == [2, 0]
    assert bins([7, 7, 3], categorical_features=["c"]) == [1, 1, 2]


@pytest.mark.parametrize(
    ("values", "new", "message"),
    [
        (["01", "02"], [1, 2], "were text .* now are numbers"),
        (pd.Categorical([1, 2]), ["one"], "were numbers .* now are text"),
        ([1.0, 2.0], ["n/a"], "now holds the text 'n/a'"),
        ([1.0, 2.0], DAYS, "now holds times"),
        (DAYS, ["2024-01-01"], "held datetime64"),
        (DAYS, [DAYS[0].replace(tzinfo=datetime.UTC)], "had no time zone"),
        ([*map(str, range(30)), "unknown"], None, "look like numbers, such as 'unknown'"),
        ([f"{i},5" for i in range(30)], None, "look like numbers, such as '0,5'"),
        ([*range(30), "?"], None, r"look like numbers, such as '\?'"),
        ([str(datetime.date(2020, 1, 1) + datetime.timedelta(i)) for i in range(400)], None, "look like dates"),
    ],
)
def test_ambiguous_columns_are_refused_by_name(values, new, message):
    with pytest.raises(ValueError, match=f"Column 'c' .*{message}"):
        bins(values, new)


def test_columns_are_matched_by_name():
    frame = pd.DataFrame({"a": [1, 2], 7: [4, 3]})
    binner = binner_of(frame)
    assert binner.transform(frame[[7, "a"]].assign(extra="x")).tolist() == [[1, 2], [2, 1]]
    with pytest.raises(ValueError, match=r"lacks columns .*\['7'\]"):
        binner.transform(frame[["a"]])


def test_thousands_of_levels_are_learned_and_missing_values_find_their_side():
    random = np.random.default_rng(0)
    level, x, effect = random.integers(0, 2000, 30_000), random.random(30_000), random.normal(size=2000)
    X = pd.DataFrame({"id": [f"shop {i}" for i in level], "x": np.where(np.abs(x - 0.5) < 0.1, np.nan, x)})
    y = effect[level] + 3 * (np.abs(x - 0.5) < 0.1) + x
    model = jb.fit(X[:24_000], y[:24_000] + random.normal(0, 0.3, 24_000), n_estimators=150, max_leaves=32)
    assert np.mean((model.predict(X[24_000:]) - y[24_000:]) ** 2) < 0.1
