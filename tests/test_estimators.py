import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_diabetes, load_iris
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxboost as jb
from jaxboost.boosting.config import SETTINGS

QUICK = dict(n_estimators=20, max_depth=3)
X, Y = load_diabetes(return_X_y=True, as_frame=True)
FLOWERS, SPECIES = load_iris(return_X_y=True)
RELATIVE = "weights are relative: they do not count as repeated rows"


@pytest.mark.filterwarnings("ignore:The model learned nothing")
@parametrize_with_checks(
    [jb.Regressor(**QUICK), jb.Classifier(**QUICK)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{k}_data": RELATIVE for k in ("dense", "sparse")
    },
)
def test_scikit_learn_s_checks(estimator, check):
    check(estimator)


def test_every_setting_is_a_parameter_with_the_same_default():
    assert {name: jb.Regressor().get_params()[name] for name in SETTINGS} == vars(jb.Config())


def test_a_lambda_survives_pickling_and_parallel_search():
    pipeline = make_pipeline(StandardScaler(), jb.Regressor(lambda raw, y: jnp.abs(raw - y), **QUICK))
    search = GridSearchCV(pipeline, {"regressor__learning_rate": [1e-3, 0.2]}, cv=2, n_jobs=2).fit(X, Y)
    assert search.best_params_ == {"regressor__learning_rate": 0.2} and search.best_score_ > 0.3
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))


def test_inspection_and_calibration():
    regressor = jb.Regressor(**QUICK).fit(X, Y)
    important = permutation_importance(regressor, X, Y, random_state=0).importances_mean
    assert (
        {*X.columns[important.argsort()[-2:]]}
        == {*X.columns[regressor.feature_importances_.argsort()[-2:]]}
        == {"bmi", "s5"}
    )
    assert np.diff(partial_dependence(regressor, X, ["bmi"], grid_resolution=3)["average"]).min() > 0
    assert CalibratedClassifierCV(jb.Classifier(**QUICK), cv=2).fit(X, Y > 140).score(X, Y > 140) > 0.75


def test_a_plain_function_gets_codes_and_a_link(tmp_path):
    names = np.array(["z", "y", "x"])[SPECIES]
    classifier = jb.Classifier(optax.softmax_cross_entropy_with_integer_labels, **QUICK)
    classifier.fit(FLOWERS, names, eval_set=(FLOWERS[:60], names[:60]))
    truth = classifier.predict_proba(FLOWERS)[np.arange(150), 2 - SPECIES]
    assert classifier.model_.history["valid"][-1] == pytest.approx(-np.log(truth[:60]).mean(), abs=1e-6)
    classifier.model_.save(tmp_path / "model")
    np.testing.assert_array_equal(jb.load(tmp_path / "model").predict(FLOWERS), classifier.predict_proba(FLOWERS))


def test_an_ordinal_loss_sees_the_declared_order():
    grades = pd.Series(pd.Categorical.from_codes(SPECIES, ["low", "mid", "high"], ordered=True))
    classifier = jb.Classifier(jb.losses.Ordinal(), **QUICK).fit(FLOWERS, grades)
    assert classifier.classes_.tolist() == ["high", "low", "mid"] and classifier.score(FLOWERS, grades) > 0.95
    assert np.diff([classifier.decision_function(FLOWERS[code == SPECIES]).mean() for code in range(3)]).min() > 0


def test_class_weights_are_sample_weights():
    y = np.where(Y > 250, "high", "low")
    weighted = jb.Classifier(**QUICK).fit(
        X, y, np.where(y == "high", 1 / np.mean(y == "high"), 1 / np.mean(y == "low"))
    )
    balanced = jb.Classifier(class_weight="balanced", **QUICK).fit(X, y)
    np.testing.assert_allclose(balanced.predict_proba(X), weighted.predict_proba(X), atol=1e-5)
    with pytest.raises(ValueError, match="class_weight"):
        jb.Classifier(class_weight={"hihg": 2}).fit(X, y)


def test_an_elementwise_loss_fits_each_column():
    y = np.stack([Y, -1000 * Y], 1)
    predicted = jb.Regressor(optax.l2_loss, **QUICK).fit(X, y).predict(X)
    assert np.corrcoef(predicted[:, 0], Y)[0, 1] > 0.8 and np.corrcoef(predicted.T)[0, 1] < -0.99


def test_sparse_input_is_never_made_dense(monkeypatch):
    sparse = scipy.sparse.csr_array(np.maximum(X.to_numpy(), 0))
    expected = jb.Regressor(**QUICK).fit(sparse.toarray(), Y).predict(sparse.toarray())
    for kind in (scipy.sparse.csr_array, scipy.sparse.csc_array):
        monkeypatch.setattr(kind, "toarray", None)
    np.testing.assert_array_equal(jb.Regressor(**QUICK).fit(sparse, Y).predict(sparse), expected)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", "b", None] * 50, "missing .* row 2"),
        (["a", "b", np.nan] * 50, "missing .* row 2"),
        (FLOWERS[:, 0], "Use Regressor"),
        ([1] * 150, "one class"),
    ],
)
def test_bad_labels_are_named(y, message):
    with pytest.raises(ValueError, match=message):
        jb.Classifier().fit(FLOWERS, y)
