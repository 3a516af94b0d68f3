import numpy as np
import pandas as pd
import pytest

from tests.forests import KINDS, into_domain_by_hand, mean_score, random_model, table, with_domain


@pytest.mark.filterwarnings("ignore:No value in column")
@pytest.mark.parametrize("kind", KINDS)
def test_over_rows_is_the_mean_prediction(kind):
    model, X = random_model(table(), *KINDS[kind]), table().iloc[:100]
    grid = [-1, 0.3, np.nan], ["town 1", "town 99", "nowhere", None]
    result = model.partial_dependence(("real", "town"), X, grid=grid)
    expected = [[model.predict_raw(X.assign(real=a, town=b)).mean(0) for b in grid[1]] for a in grid[0]]
    np.testing.assert_allclose(result.values, expected, atol=1e-12)
    assert result.feature_names == ("real", "town")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("features", [["real"], ["town"], ["when", "code"]])
def test_without_rows_is_the_weighted_traversal(kind, features):
    model = random_model(table(), *KINDS[kind])
    result = model.partial_dependence(features, resolution=4)
    known = {model.feature_names.index(name) for name in features}
    for index in np.ndindex(*map(len, result.grid)):
        row = (
            table()
            .iloc[:1]
            .assign(**{name: grid[i] for name, grid, i in zip(features, result.grid, index, strict=True)})
        )
        np.testing.assert_allclose(result.values[index], mean_score(model, model.bin(row)[0], known), atol=1e-12)


def test_in_a_domain_rows_are_linked_before_averaging_and_the_traversal_after():
    plain, X = random_model(table(), 3, 3), table().iloc[:100]
    model, grid = with_domain(plain), [0, 3]
    over_rows = [into_domain_by_hand(plain.predict_raw(X.assign(whole=value))).mean(0) for value in grid]
    np.testing.assert_allclose(model.partial_dependence("whole", X, grid=grid).values, over_rows)
    traversal = into_domain_by_hand(plain.partial_dependence("whole", grid=grid).values)
    np.testing.assert_allclose(model.partial_dependence("whole", grid=grid).values, traversal)


def test_link_averages_predictions():
    model, X = random_model(table(), 3, 3).replace(link="softmax"), table().iloc[:100]
    result = model.partial_dependence(1, X, link=True)
    np.testing.assert_array_equal(result.grid[0], np.arange(6))
    np.testing.assert_allclose(result.values, [model.predict(X.assign(whole=value)).mean(0) for value in range(6)])


def test_default_grids_of_odd_features():
    X = pd.DataFrame(
        {
            "flag": np.arange(40) % 2,
            "constant": 1.0,
            "infinite": np.r_[-np.inf, np.arange(38), np.inf],
            "huge": 2**60 + np.arange(40),
            "zoned": pd.date_range("2020", periods=40, tz="Asia/Tokyo"),
        }
    )
    model = random_model(X)
    grids = {name: model.partial_dependence(name).grid[0] for name in X}
    assert grids["flag"].tolist() == [0, 1] and len(grids["constant"]) == 1
    assert grids["infinite"].tolist() == list(range(38)) and grids["huge"].tolist() == X["huge"].tolist()
    np.testing.assert_allclose(
        model.partial_dependence("zoned").values, model.partial_dependence("zoned", grid=X["zoned"]).values
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": "size"}, "not in X"),
        ({"features": [0, 1, 2]}, "one feature or a pair"),
        ({"features": ["real", 0]}, "different"),
        ({"features": 0, "link": True}, "needs X"),
        ({"features": 0, "grid": []}, "list of its values"),
        ({"features": 0, "grid": ["tall"]}, "'real'"),
        ({"features": 0, "resolution": 0}, "resolution"),
        ({"features": [0, 1], "grid": [1, 2, 3]}, "must be a pair"),
        ({"features": [0, 1], "grid": [np.arange(2000)] * 2}, "past the limit"),
        ({"features": 0, "X": table().iloc[:0]}, "no rows"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        random_model(table()).partial_dependence(**arguments)
