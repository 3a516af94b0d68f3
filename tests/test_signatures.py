"""Every setting shows in the signatures and the help, and an unknown one gets advice."""

import dataclasses
import inspect
import pydoc

import pytest

import jaxboost as jb
from jaxboost.boosting.config import SETTINGS

TAKE_SETTINGS = [jb.Config, jb.fit, jb.cross_validate, jb.Regressor, jb.Classifier]


def help_of(callable):
    return " ".join(pydoc.render_doc(callable, renderer=pydoc.plaintext).replace("|", " ").split())


@pytest.mark.parametrize("callable", TAKE_SETTINGS)
def test_every_setting_has_its_default_and_its_description(callable):
    parameters, text = inspect.signature(callable).parameters, help_of(callable)
    for field in dataclasses.fields(jb.Config):
        assert parameters[field.name].default == field.default
        assert f"{field.name}: {SETTINGS[field.name].description[:20]}" in text


@pytest.mark.parametrize("callable", [*TAKE_SETTINGS, jb.refit, jb.Regressor.fit, jb.Classifier.fit])
def test_every_argument_is_named_and_described_once(callable):
    for name, parameter in inspect.signature(callable).parameters.items():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert name == "self" or inspect.getdoc(callable).count(f"\n    {name}: ") == 1


def test_the_estimators_take_every_argument_of_fit():
    offered = {*inspect.signature(jb.Regressor).parameters, *inspect.signature(jb.Regressor.fit).parameters}
    assert offered >= set(inspect.signature(jb.fit).parameters)


@pytest.mark.parametrize(
    ("call", "name", "advice"),
    [
        (jb.Regressor, "num_leaves", "Did you mean 'max_leaves'"),
        (jb.Regressor, "class_weight", "Unknown setting 'class_weight'"),
        (jb.Classifier, "class_weights", "Did you mean 'class_weight'"),
        (jb.Classifier, "eval_metric", "Did you mean 'metrics'"),
        (jb.Classifier, "metrics", "an argument of the estimator's fit"),
        (jb.Config().replace, "eta", "Did you mean 'learning_rate'"),
        (lambda **given: jb.cross_validate([[0]], [0], **given), "cv", "Did you mean 'folds'"),
        (lambda **given: jb.Regressor().fit([[0]], [0], **given), "base_margin", "Did you mean 'offset'"),
    ],
)
def test_an_unknown_name_gets_advice(call, name, advice):
    with pytest.raises(TypeError, match=advice):
        call(**{name: 1})
