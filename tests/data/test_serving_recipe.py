"""The recipe in docs/deployment.md, as it is printed, gives the matrix of `Model.encode`."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxboost as jb
from jaxboost.io.saved_features import describe_encoding
from tests.data import tables
from tests.forests import random_model

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def check():
    page = (HERE.parents[1] / "docs/deployment.md").read_text("utf8")
    (block,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def encode(" in code)
    recipe = {}
    exec(block, recipe)

    def check(model, X):
        features = json.loads(json.dumps(describe_encoding(model.binner, model.feature_names)))
        served, expected = recipe["encode"](X, features), model.encode(X).values
        for feature, ours, theirs in zip(features, served.T, expected.T, strict=True):
            np.testing.assert_array_equal(ours, theirs, err_msg=feature["name"])
        return {feature["name"]: feature["kind"] for feature in features}

    return check


@pytest.mark.parametrize("rows", [slice(None), slice(5, 6), slice(-1, None), slice(0)], ids=str)
def test_every_kind_of_column(check, rows):
    X = tables.every_kind()
    kinds = check(random_model(X, categorical=tables.coded(X)), X[rows].iloc[:, ::-1])
    assert [kinds[name] for name in ("float", "time of day", "period")] == ["number", "time_of_day", "time"]


def test_columns_backed_by_arrow(check):
    plain = ["float", "nullable", "boolean", "decimal", "text", "datetime", "zoned", "date", "duration", "time of day"]
    table = pa.table(tables.every_kind()[[*plain, "whole categories", "categorical datetimes", "categorical dates"]])
    X = table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    check(random_model(X), X)


def test_unseen_and_respelt_levels(check):
    model = random_model(pd.DataFrame({"c": ["Évry", "ab", "AB", "7"], "code": pd.Categorical([1, 5, 5, 9])}))
    X = pd.DataFrame({"c": [" E\u0301VRY", "Ab", "AB", "\uff17 ", "new", None], "code": [9, 2, np.nan, 1, 5, 5]})
    check(model, X)
    assert (model.encode(X).values[:, 0] >= 0).tolist() == [True, False, True, True, False, False]


def test_integer_labels(check):
    check(random_model(tables.numbered()), tables.numbered()[[0, 1, 2]])


@pytest.mark.filterwarnings("ignore:No value in column")
def test_a_version_1_model(check):
    model, X = jb.load(HERE / "version_1_every_kind.jaxboost"), tables.every_kind()
    seconds = model.encode(X).values[:, X.columns.get_loc("time of day")]
    X = X.assign(
        **{"time of day": seconds, "coded times": seconds, "coded decimals": X["coded decimals"].astype(float)}
    )
    assert check(model, X)["period"] == "category"
    check(model, X.assign(text=X["text"].str.upper()))
