"""Outputs by name."""

import jax
import numpy as np
import pytest

import jaxboost as jb
from tests.forests import random_model

X = np.random.default_rng(0).normal(size=(100, 3))


class Named(jb.Loss):
    output_names = "level", "<slope>"


def test_names_reach_every_result_and_the_file(tmp_path):
    random_model(X, 2, 2, loss=Named()).save(tmp_path / "model")
    model, names = jb.load(tmp_path / "model"), ["level", "<slope>"]
    explanation = model.explain(X)
    assert model.output_names == explanation.output_names == model.partial_dependence(0).output_names == names
    slope = explanation.output("<slope>")
    np.testing.assert_allclose(slope.base_values + slope.values.sum(1), model.predict_raw(X)[:, 1], atol=1e-5)
    np.testing.assert_array_equal(model.importances(output="<slope>"), model.importances(output=1))
    assert set(model.trees_to_dataframe().query("output == 1").output_name) == {"<slope>"}
    assert "&lt;slope&gt;" in model._repr_html_()
    with pytest.raises(ValueError, match=r"one of \['level', '<slope>'\]"):
        model.importances(output="scale")
    with pytest.raises(TypeError, match="has 2 outputs"):
        jb.load(tmp_path / "model", loss=jb.losses.Quantiles())


def test_settings_take_outputs_by_name():
    class Pair(Named):
        def __call__(self, raw, y):
            return ((raw - y) ** 2).sum()

    def fitted(**settings):
        config = jax.tree.map(np.asarray, jb.Config(n_estimators=3, **settings))  # as it passes through jit
        return jb.fit(X, -X[:, :2], Pair(), **vars(config))

    named = fitted(learning_rate={"<slope>": 0.1, "level": 0.5}, monotone_constraints={1: {"<slope>": 1}})
    listed = fitted(learning_rate=[0.5, 0.1], monotone_constraints={1: [0, 1]})
    np.testing.assert_array_equal(named.predict(X), listed.predict(X))
    assert named.constraints == listed.constraints
    for wrong, message in (
        ({"learning_rate": {"level": 0.1}}, "none for .'<slope>"),
        ({"monotone_constraints": [0, {"slope": 1}, 0]}, "one of .'level'"),
        ({"monotone_constraints": {0: {"level": 1, 0: -1}}}, "two entries"),
    ):
        with pytest.raises(ValueError, match=message):
            fitted(**wrong)


def test_a_classifiers_outputs_are_named_after_its_labels():
    assert random_model(X, 3, 3).replace(classes=np.array([4, 5, 9])).output_names == ["4", "5", "9"]
    assert random_model(X).replace(classes=np.array([4, 5])).output_names is None


@pytest.mark.parametrize("names", ["ab", ("a", "a"), (0, 1), ("a", "b", "c")])
def test_names_must_be_one_string_for_each_output(names):
    class Wrong(jb.Loss):
        n_outputs, output_names = 2, names

    with pytest.raises(ValueError, match="output_names"):
        random_model(X, 2, 2, loss=Wrong()).explain(X)
