"""A value at prediction finds the level that it was in the fit, or else there is a message."""

import contextlib
import io
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest

import jaxboost as jb
from jaxboost.data.binner import Binner
from jaxboost.data.opening import open_table
from tests.data import tables
from tests.forests import random_model, reloaded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

READERS = [pd.read_csv, pl.read_csv, pyarrow.csv.read_csv]


def binner_of(levels):
    return Binner.fit(open_table(pd.DataFrame({"c": levels})), None, 255, ["c"])


def found(binner, X):
    """The level that each row is taken for."""
    X = pd.DataFrame({"c": X}) if isinstance(X, list) else X
    return [["unseen", *binner.features[0].levels][each] for each in binner.transform(X)[:, 0]]


@pytest.mark.parametrize(
    "make", [pd.DataFrame, pl.DataFrame, pa.table, lambda table: np.array(table["c"], object)[:, None]]
)
def test_case_and_outer_spaces_do_not_matter_if_one_level_fits(make):
    binner = binner_of(["Ayr", "Évry ", "Straße", "ab", "AB", "St Ives"])
    given = [" AYR\t", unicodedata.normalize("NFD", "évry\u00a0"), "STRASSE", "ab", "AB", "Ab", "StIves"]
    assert found(binner, make({"c": given})) == ["Ayr", "Évry ", "Straße", "ab", "AB", "unseen", "unseen"]
    assert found(binner, make({"c": ["St\u00a0Ives", "st\n ives", "\uff21yr", "Evry"]})) == [
        *2 * ["St Ives"],
        "Ayr",
        "unseen",
    ]


@pytest.mark.parametrize("read", READERS)
def test_a_reader_that_guesses_types_never_changes_a_level_in_silence(read):
    pool = ["0", "00", "0.0", "-0", "1", "01", "+1", "1.0", "1.10", "1.1", "1e3", "1000", "True", "false", "A2", "x"]
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(150):
        levels = random.choice(pool, random.integers(2, 6), replace=False).tolist()
        given = levels[: random.integers(1, 3)]
        try:
            taken = found(binner_of(levels), read(io.BytesIO("\n".join(["c", *given]).encode())))
        except ValueError as error:
            assert "Column 'c'" in str(error) and "Read it as text" in str(error)
            outcomes.add("refused")
        else:
            assert taken == given, levels
            outcomes.add("matched")
    assert outcomes == {"refused", "matched"}


def test_booleans_and_plain_numbers_match_their_text():
    assert found(binner_of(["TRUE", "FALSE", "Unknown"]), [False, True, None]) == ["FALSE", "TRUE", "unseen"]
    assert found(binner_of(["1", "0"]), [False, True]) == ["0", "1"]
    assert found(binner_of([True, False]), ["false", " TRUE"]) == [False, True]
    assert found(binner_of([7, 8]), ["7.0", " 8", "9", ""]) == [7, 8, "unseen", "unseen"]
    assert found(binner_of(["1", "2", "A"]), [0, 1]) == ["unseen", "1"]


@pytest.mark.parametrize(
    ("levels", "given"), [(["red", "blue"], 0), (["red", "blue"], False), (["True", "False", "?"], 0), ([1, 2], "01")]
)
def test_codes_in_place_of_words_are_refused(levels, given):
    with pytest.raises(ValueError, match=r"Column 'c' .* Its categories were"):
        found(binner_of(levels), [given])


def test_a_categorical_is_judged_by_the_levels_that_its_rows_have():
    assert found(binner_of([1, 2]), pd.DataFrame({"c": pd.Categorical([2], [2, "other"])})) == [2]


def test_bins_of_pandas_cut_match_with_and_without_missing_values():
    whole, holed = (pd.DataFrame({"c": pd.cut(values, [0, 1, 2])}) for values in ([1, 2], [1, 2, np.nan]))
    for fitted in (whole, holed):
        for given in (whole, holed, whole.astype(object), holed.astype(object)):
            assert found(binner_of(fitted["c"]), given)[:2] == ["(0, 1]", "(1, 2]"]


def test_a_whole_column_of_unseen_levels_gets_a_warning():
    model = random_model(pd.DataFrame({"c": ["a", "b", None]}))
    for call in (model.predict, model.encode):
        with pytest.warns(UserWarning, match="No value in column 'c' of X") as caught:
            call(pd.DataFrame({"c": ["x", "y", None]}))
        assert [each.filename for each in caught] == [__file__]
        for ordinary in (["x"], ["x", "y", "a"], [None, None]):
            call(pd.DataFrame({"c": ordinary}))


@pytest.mark.parametrize("last", ["a", "z"])
def test_batches_are_one_column_to_that_warning(last):
    batches = [pd.DataFrame({"c": values}) for values in (["x", "y"], ["y", "y"], [last, last])]
    with pytest.warns(UserWarning, match="No value") if last == "z" else contextlib.nullcontext([None]) as caught:
        jb.Dataset.from_batches(batches, np.zeros(6), binner=binner_of(["a", "b"]))
    assert len(caught) == 1


def test_a_level_that_a_reader_took_for_missing_gets_a_warning():
    X = pd.read_csv(io.StringIO("c\nNA\nZA\n"))
    with pytest.warns(UserWarning, match="Column 'c' .* the level 'NA'"):
        found(binner_of(["NA", "ZA"]), X)
    assert found(binner_of(["NA", "ZA", None]), X) == [None, "ZA"]


def test_codes_that_a_reader_typed_batch_by_batch_are_refused():
    batches = pd.read_csv(io.StringIO("c\n00\n01\n00\nA2\n"), chunksize=2)
    with pytest.raises(ValueError, match=r"Column 'c' .* numbers in one batch"):
        jb.Dataset.from_batches(batches, np.zeros(4), categorical_features=["c"])


def test_a_model_file_keeps_how_each_column_is_read(tmp_path):
    X = tables.every_kind().assign(name=[f"name {row}" for row in range(tables.N_ROWS)])
    with pytest.warns(UserWarning, match="left out"):
        model = random_model(X, categorical=tables.coded(X))
    loaded = reloaded(model, tmp_path)
    assert loaded.binner == model.binner
    np.testing.assert_array_equal(loaded.bin(X.assign(text=X["text"].str.upper(), name=0)), model.bin(X))


def test_a_few_rows_of_a_categorical_with_many_levels_are_read_as_all_are():
    codes = np.random.default_rng(0).integers(-1, 1500, 6000)
    frame = pd.DataFrame({"shop": pd.Categorical.from_codes(codes, [f"shop {i}" for i in range(1500)])})
    binner, few = jb.Dataset(frame, codes).binner, np.append(np.arange(40), np.flatnonzero(codes < 0))
    np.testing.assert_array_equal(binner.transform(frame.iloc[few]), binner.transform(frame)[few])
    assert len(open_table(frame.iloc[few]).read(0).levels) <= len(few)
