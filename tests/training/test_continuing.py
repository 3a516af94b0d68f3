"""A model that is continued or refitted keeps its classes, its loss and its constraints."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxboost as jb

random = np.random.default_rng(0)
X = random.normal(size=(300, 3))
Y = X[:, 0] + 3 * X[:, 1] * X[:, 2]
CODES = np.digitize(X[:, 0], [-0.5, 0.5])
ANIMALS = np.array(["ant", "bee", "cat"])[CODES]
SMALL = dict(n_estimators=10, max_depth=3)
CONSTRAINTS = {"monotone_constraints": [-1, 0, 0], "interaction_constraints": [[1], [0, 2]]}


@pytest.fixture(scope="module")
def classifier():
    return jb.Classifier(**SMALL).fit(X, ANIMALS)


@pytest.fixture(scope="module")
def constrained():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    return jb.fit(frame, Y, monotone_constraints={"a": -1}, interaction_constraints=[["b"], ["a", "c"]], **SMALL)


def reloaded(model, folder):
    model.save(folder / "model")
    return jb.load(folder / "model")


@pytest.mark.parametrize("absent", ["ant", "bee", "cat"])
def test_a_batch_may_lack_a_class(classifier, absent, tmp_path):
    rows = absent != ANIMALS
    expected = jb.fit(X[rows], CODES[rows], init_model=classifier.model_.replace(classes=None), **SMALL).predict(X)
    for earlier in classifier, reloaded(classifier.model_.first_rounds(10), tmp_path):
        more = jb.Classifier(**SMALL).fit(X[rows], ANIMALS[rows], init_model=earlier)
        assert more.classes_.tolist() == more.model_.classes.tolist() == ["ant", "bee", "cat"]
        np.testing.assert_allclose(more.predict_proba(X), expected, atol=1e-5)
    for y in ANIMALS, CODES:
        model = jb.fit(X[rows], y[rows], jb.losses.Softmax(), init_model=classifier.model_, **SMALL)
        assert model.classes.tolist() == ["ant", "bee", "cat"]
        np.testing.assert_allclose(model.predict(X), expected, atol=1e-5)


def test_a_batch_may_have_one_class_and_its_evaluation_set_others(classifier):
    rows = ANIMALS == "cat"
    more = jb.Classifier(class_weight="balanced", learning_rate=1e-6, **SMALL)
    more.fit(X[rows], ANIMALS[rows], eval_set=(X, ANIMALS), init_model=classifier)
    assert more.model_.history["valid"][-1] == pytest.approx(classifier.model_.history["train"][-1], rel=1e-3)


def test_a_new_label_is_refused_by_name_unless_it_has_no_weight(classifier):
    y, model = np.where(np.arange(300) == 7, "dog", ANIMALS), classifier.model_
    for call in (
        lambda: jb.Classifier().fit(X, y, init_model=classifier),
        lambda: jb.fit(X, y, init_model=model),
        lambda: jb.fit(X, ANIMALS, eval_set=(X, y), init_model=model),
        lambda: jb.refit(model, X, y),
    ):
        with pytest.raises(ValueError, match="the label 'dog', which is not among"):
            call()
    assert jb.Classifier(**SMALL).fit(X, y, y != "dog", init_model=classifier).score(X, ANIMALS) > 0.95


def test_labels_that_look_like_codes_are_labels(classifier):
    model, rows = classifier.model_.replace(classes=np.array([1, 2, 3])), CODES < 2
    refitted = jb.refit(model, X[rows], CODES[rows] + 1, steps=3)
    np.testing.assert_array_equal(refitted.classes[refitted.predict(X[rows]).argmax(1)], CODES[rows] + 1)
    with pytest.raises(ValueError, match=r"the label 0.*classes=None"):
        jb.fit(X, CODES, init_model=model)
    with pytest.raises(ValueError, match="Dataset's y holds the model's labels"):
        jb.fit(jb.Dataset(X[rows], CODES[rows] + 1, binner=model.binner), init_model=model)


def test_a_model_that_does_not_name_its_classes_needs_them_all(classifier):
    unnamed = classifier.model_.replace(classes=None)
    assert jb.Classifier(**SMALL).fit(X, ANIMALS, init_model=unnamed).score(X, ANIMALS) > 0.95
    with pytest.raises(ValueError, match=r"predicts 3 classes .* y has 2"):
        jb.Classifier(**SMALL).fit(X[CODES > 0], ANIMALS[CODES > 0], init_model=unnamed)


def test_an_ordinal_model_keeps_its_order_and_its_cuts():
    grades = pd.Series(pd.Categorical.from_codes(CODES, ["low", "mid", "high"], ordered=True))
    first = jb.Classifier(jb.losses.Ordinal(), **SMALL).fit(X, grades)
    more = jb.Classifier(jb.losses.Ordinal(), learning_rate=1e-6, **SMALL)
    more.fit(X[CODES < 2], grades[CODES < 2].astype(str), init_model=first)
    np.testing.assert_allclose(more.predict_proba(X), first.predict_proba(X), atol=1e-3)


def test_an_estimator_goes_on_under_the_model_s_loss():
    counts = np.random.default_rng(1).poisson(np.exp(2 + X[:, 0]))
    first = jb.Regressor(jb.losses.Poisson(), **SMALL).fit(X, counts)
    expected = jb.fit(X, counts, jb.losses.Poisson(), init_model=first.model_, **SMALL).predict(X)
    np.testing.assert_array_equal(jb.Regressor(**SMALL).fit(X, counts, init_model=first).predict(X), expected)
    plain = jb.Classifier(optax.softmax_cross_entropy_with_integer_labels, **SMALL).fit(X, ANIMALS)
    more = jb.Classifier(**SMALL).fit(X, ANIMALS, init_model=plain)
    assert more.model_.loss_name == plain.model_.loss_name and more.score(X, ANIMALS) > 0.95


def keeps(model):
    """Whether the model falls with the first feature, and whether the second has no interactions."""
    rows = np.stack(np.meshgrid(*[np.linspace(-2, 2, 9)] * 3, indexing="ij"), -1)
    grid = model.predict(rows.reshape(-1, 3)).reshape(9, 9, 9)
    return np.diff(grid, axis=0).max() <= 1e-6, np.ptp(np.diff(grid, axis=1), axis=(0, 2)).max() <= 1e-6


def test_constraints_outlive_saving_cutting_and_refitting(constrained, tmp_path):
    refitted = jb.refit(reloaded(constrained.first_rounds(5), tmp_path), X, Y, steps=10)
    more = jb.Regressor(**SMALL).fit(X, Y, init_model=refitted).model_
    for model in constrained, refitted, more:
        assert model.constraints == CONSTRAINTS and keeps(model) == (True, True)


def test_every_way_to_a_model_records_its_constraints():
    boosted = jax.jit(lambda data: jb.boost(data, jb.losses.Squared(), jb.Config(**CONSTRAINTS, **SMALL)))
    assert boosted(jb.Dataset(X, Y)).constraints == CONSTRAINTS
    assert jb.cross_validate(X, Y, folds=2, **CONSTRAINTS, **SMALL).models[0].constraints == CONSTRAINTS


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"monotone_constraints": []}, (False, True)),
        ({"monotone_constraints": {"a": 0}}, (False, True)),
        ({"interaction_constraints": []}, (True, False)),
    ],
)
def test_constraints_can_be_lifted(constrained, given, kept):
    more = jb.fit(X, Y, init_model=constrained, **given, **SMALL)
    assert keeps(more) == kept and more.constraints.keys() == CONSTRAINTS.keys() - given.keys()
