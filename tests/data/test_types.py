"""Every way of storing a column gives the bins of the plain way."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxboost as jb
from jaxboost.data.binner import Binner
from jaxboost.data.opening import open_table
from tests.data import tables
from tests.forests import random_model, reloaded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DAYS = pd.to_datetime(["2024-03-01", "2022-01-01", "2023-02-01", None])


def frame(values, dtype=None):
    return pd.DataFrame({"c": pd.Series(values, dtype=dtype)})


def bins(X, new=None, categorical=()):
    return Binner.fit(open_table(X), None, 255, categorical).transform(X if new is None else new)[:, 0].tolist()


@pytest.mark.parametrize(
    "values",
    [
        *(list(DAYS.to_period(frequency)) for frequency in ("D", "W", "M", "Q", "Y")),
        *(list(DAYS.to_numpy().astype(f"datetime64[{unit}]")) for unit in ("ns", "s", "D", "M")),
        [np.datetime64("2024"), datetime.date(2022, 1, 1), pd.Timestamp("2023-01-01"), None],
    ],
    ids=lambda values: repr(values[0]),
)
def test_periods_and_numpy_times_among_objects_are_ordered(values):
    later = frame(pd.to_datetime(["2030-01-01", "2000-01-01"]))
    for X in (frame(values, object), frame(values), np.array(values, object)[:, None]):
        assert bins(X) == [3, 1, 2, 0] and bins(X, later) == [3, 1]


def test_numpy_times_among_objects_keep_their_precision():
    ticks = [np.timedelta64(3, "ns"), np.timedelta64(1, "ns"), np.timedelta64(2, "ns"), None]
    assert bins(frame(ticks, object)) == [3, 1, 2, 0]
    assert bins(frame([np.datetime64("2024-01-01") + tick for tick in ticks[:3]], object)) == [3, 1, 2]


def test_periods_can_be_categories():
    months = DAYS.to_period("M")
    assert bins(frame(months), frame([months[0], months[0] + 1]), ["c"]) == [3, 0]
    assert bins(frame(months, "category"), frame(months)) == [3, 1, 2, 4]


@pytest.mark.parametrize("values", [["c", "a", "b", None], [30, 10, 20, None], [*DAYS.date[:3], None]])
def test_a_pandas_column_backed_by_an_arrow_dictionary(values):
    pieces = [pa.array(values[:2]).dictionary_encode(), pa.array(values[2:]).dictionary_encode()]
    table = pa.table({"c": pa.chunked_array(pieces)})
    backed = table.to_pandas(types_mapper=pd.ArrowDtype)
    assert bins(backed) == bins(backed, table) == bins(table, backed) == [3, 1, 2, 4]


@pytest.mark.parametrize(
    ("dtype", "base"),
    [(pl.Int128, 0), (pl.Int128, -(2**62)), (pl.Int128, 2**63), (pl.Decimal(38, 0), 2**62), ("UInt128", 2**63)],
)
def test_wide_integers_are_exact_within_64_bits(dtype, base):
    dtype = getattr(pl, dtype) if isinstance(dtype, str) else dtype
    assert bins(pl.DataFrame({"c": pl.Series([base + 3, base + 1, base + 2, None], dtype=pl.Int128).cast(dtype)})) == [
        3,
        1,
        2,
        0,
    ]


def test_wider_integers_are_floats_unless_that_merges_them():
    assert bins(frame([10**400, -(10**400), 2**100], object)) == [3, 1, 2]
    X = pl.DataFrame({"c": pl.Series([2**100 + 3, 2**100 + 1, 2**100 + 2], dtype=pl.Int128)})
    with pytest.raises(ValueError, match=r"Column 'c' .* more than 64 bits"):
        bins(X)
    assert bins(X, categorical=["c"]) == [3, 1, 2]


@pytest.mark.parametrize("batched", [False, True])
def test_wide_integers_as_targets_weights_and_groups(batched):
    X, plain = np.eye(3), np.array([1, 2, 2])
    wide = pl.Series(plain).cast(pl.Int128)
    group = pl.Series([2**100 + 1, 2**100 + 2, 2**100 + 2], dtype=pl.Int128)
    data = (
        jb.Dataset.from_batches([(X, wide, wide, None, group)])
        if batched
        else jb.Dataset(X, wide, sample_weight=wide, group=group)
    )
    expected = jb.Dataset(X, plain, sample_weight=plain, group=plain)
    for field in ("y", "weight", "group"):
        np.testing.assert_array_equal(getattr(data.rows, field), getattr(expected.rows, field), strict=True)


def test_a_time_of_day_is_not_a_number():
    clock = frame([datetime.time(hour) for hour in (9, 0, 5)])
    assert bins(clock, frame([9 * 3600, 0])) == [3, 1]
    with pytest.raises(ValueError, match=r"held numbers .* now holds times of day"):
        bins(frame([9, 0, 5]), clock)
    with pytest.raises(ValueError, match="numbers in one batch or process and times of day"):
        jb.Dataset.from_batches([clock, frame([9])], np.zeros(4))


@pytest.mark.parametrize("empty", [frame([pd.NaT]), frame([np.nan]), frame([None], "category"), frame([None], object)])
def test_a_column_with_no_values_may_have_any_type(empty):
    for X in (frame([1.5, Decimal(2)]), frame(DAYS.tz_localize("UTC")), frame(DAYS - DAYS[0]), frame(["a", "b"])):
        assert bins(X, empty) == [0]


def test_blank_text_among_numbers_is_missing():
    assert bins(frame([1.0, 2.0]), frame([" 2 ", "", " "])) == [2, 0, 0]


@pytest.mark.parametrize("given_as", [list, iter])
def test_batches_of_every_kind_of_column(given_as):
    X, y = tables.every_kind(), np.zeros(tables.N_ROWS)
    batches = given_as([X[-8:], X[:100], X[100:-8]])  # the first has only missing values
    batched = jb.Dataset.from_batches(batches, y, categorical_features=tables.coded(X))
    assert batched.binner == jb.Dataset(X, y, categorical_features=tables.coded(X)).binner


def test_integer_labels_are_not_names_but_still_tell_columns_apart(tmp_path):
    X = tables.numbered()
    model = reloaded(random_model(X), tmp_path)
    assert model.binner.names is None and model.feature_names == ["x0", "x1", "x2"]
    assert model.binner.position("0", "features") == 1 and model.binner.position(0, "features") == 0
    relabelled = [X.set_axis(labels, axis=1) for labels in (list("abc"), [7, 8, 9])]
    for same in (X[[0, 1, 2]], X[[1, 2, 0]].assign(extra=1), X.rename(columns=str), X.to_numpy(), *relabelled):
        np.testing.assert_array_equal(model.bin(same), model.bin(X))
    with pytest.raises(ValueError, match=r"lacks columns .*\['0'\]"):
        model.bin(X.set_axis([1, 2, 3], axis=1))
    batches = iter([X[:30], X[30:][[0, 1, 2]]])
    assert jb.Dataset.from_batches(batches, np.zeros(len(X))).binner == model.binner


def test_a_frame_made_from_an_array_is_matched_by_position():
    X = tables.numbered().set_axis(list("abc"), axis=1)
    model = random_model(X)
    np.testing.assert_array_equal(model.bin(pd.DataFrame(X.to_numpy())), model.bin(X))
    with pytest.raises(ValueError, match=r"lacks columns .*\['a'\].* has \[' A'\]"):
        model.bin(X.rename(columns={"a": " A"}))


@pytest.mark.parametrize("library", ["pandas", "polars", "polars categories", "arrow", "arrow categories"])
def test_a_long_column_of_text_is_read_as_its_pieces_are(library):
    words = np.array(["a", "b ", "", "NA", None, "7"], object)[np.random.default_rng(0).integers(6, size=5000)].tolist()
    frame = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}[library.split()[0]]({"word": words})
    if library == "polars categories":
        frame = frame.cast(pl.Categorical)
    if library == "arrow categories":
        frame = pa.table({"word": frame["word"].dictionary_encode()})
    binner = jb.Dataset(frame, np.zeros(5000)).binner
    assert set(binner.features[0].levels) == set(words)
    pieces = [binner.transform(frame[first : first + 1000]) for first in range(0, 5000, 1000)]
    np.testing.assert_array_equal(binner.transform(frame), np.concatenate(pieces))
