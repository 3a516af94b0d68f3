import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_diabetes, load_iris
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, KFold, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxboost as jb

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


def test_a_lambda_survives_pickling_and_parallel_search():
    pipeline = make_pipeline(StandardScaler(), jb.Regressor(lambda raw, y: jnp.abs(raw - y), **QUICK))
    search = GridSearchCV(pipeline, {"regressor__learning_rate": [1e-3, 0.2]}, cv=2, n_jobs=2).fit(X, Y)
    assert search.best_params_ == {"regressor__learning_rate": 0.2} and search.best_score_ > 0.3
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def test_a_pipeline_transforms_the_evaluation_rows(routing):
    regressor = jb.Regressor(**QUICK).set_fit_request(X_val=True, y_val=True)
    pipeline = Pipeline([("scale", StandardScaler()), ("boost", regressor)], transform_input=["X_val"])

    def error(rows):
        return pytest.approx(np.mean((pipeline.predict(X[rows]) - Y[rows]) ** 2) / 2, rel=1e-4)

    pipeline.fit(X[:300], Y[:300], X_val=X[300:], y_val=Y[300:])
    assert regressor.model_.history["valid"][-1] == error(slice(300, None))
    pipeline.fit(X[:300], Y[:300], X_val=(X[300:350], X[350:]), y_val=(Y[300:350], Y[350:]))
    assert regressor.model_.history["valid_2"][-1] == error(slice(350, None))


def test_offsets_and_groups_are_routed_to_fit_predict_and_score(routing):
    offset, group = np.linspace(-500, 500, len(Y)), np.arange(len(Y)) // 20
    y, settings, splitter = Y + offset, QUICK | {"subsample": 0.5}, KFold(2)
    regressor = jb.Regressor(**settings).set_fit_request(offset=True, group=True).set_predict_request(offset=True)
    pipeline = make_pipeline(StandardScaler(), regressor)
    scores = cross_val_score(regressor, X, y, cv=splitter, params={"offset": offset, "group": group})
    train, held = next(splitter.split(X))
    model = jb.fit(X.iloc[train], y[train], offset=offset[train], group=group[train], **settings)
    expected = model.predict(X.iloc[held], offset=offset[held])
    assert scores[0] == pytest.approx(r2_score(y[held], expected))
    pipeline.fit(X.iloc[train], y[train], offset=offset[train], group=group[train])
    with_offset = pipeline.predict(X.iloc[held], offset=offset[held])
    np.testing.assert_allclose(with_offset - pipeline.predict(X.iloc[held]), offset[held], atol=1e-6)


def test_folds_go_in_the_constructor_or_in_fit():
    settings, splitter = QUICK | {"early_stopping_rounds": 20}, TimeSeriesSplit(2)
    expected = jb.fit(X, Y, folds=splitter, **settings).history["held_out"]
    for regressor in (
        clone(jb.Regressor(folds=splitter, **settings)).fit(X, Y, folds=None),
        jb.Regressor(folds=3, **settings).fit(X, Y, folds=list(splitter.split(X))),
    ):
        np.testing.assert_array_equal(regressor.model_.history["held_out"], expected)


class Scaled(jb.Loss):
    inner: jb.Loss
    factor: float = 1.0

    def __call__(self, raw, y):
        return self.factor * self.inner(raw, y)


def test_a_search_reaches_the_fields_of_nested_losses():
    loss = Scaled(jb.losses.Quantile(0.9))
    pipeline = make_pipeline(jb.Regressor(loss, **QUICK))
    assert pipeline.get_params()["regressor__loss__inner__level"] == 0.9
    search = GridSearchCV(pipeline, {"regressor__loss__inner__level": [0.01, 0.5]}, cv=2).fit(X, Y)
    assert search.best_estimator_[0].model_.loss.inner.level == 0.5 and loss.inner.level == 0.9


def test_a_loss_s_parameters_mean_what_its_constructor_s_do():
    fixed = jb.Regressor().set_params(loss__delta=1.0, loss=jb.losses.Huber())
    assert (clone(fixed).loss.delta, clone(fixed).loss.adaptive) == (1.0, False)
    ordinal = jb.Classifier(jb.losses.Ordinal())
    assert ordinal.set_params(**ordinal.get_params()).loss.n_classes is None
    for estimator, name, message in [
        (fixed, "loss__quantile", "quantile must be"),
        (fixed, "loss__level", "Invalid parameter 'loss__level'.*delta"),
        (jb.Regressor(), "loss__level", "has no fields"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.set_params(**{name: 5})


def test_a_subclass_may_add_parameters_fix_them_or_pass_them_on():
    class Stumps(jb.Regressor):
        def __init__(self, note="", n_estimators=5):
            super().__init__(n_estimators=n_estimators, max_depth=1)
            self.note = note

    class Noted(jb.Classifier):
        def __init__(self, note="", **settings):
            super().__init__(**settings)
            self.note = note

    stumps = clone(Stumps("a")).fit(X, Y)
    assert stumps.get_params() == {"note": "a", "n_estimators": 5} and stumps.apply(X).max() == 1
    noted = clone(Noted("a", class_weight="balanced", **QUICK)).set_params(n_estimators=3)
    assert noted.get_params() == jb.Classifier(class_weight="balanced", max_depth=3, n_estimators=3).get_params() | {
        "note": "a"
    }
    assert noted.fit(X, Y > 140).n_estimators_ == 3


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


def test_sparse_values_are_never_made_dense(monkeypatch):
    sparse = scipy.sparse.csr_array(np.maximum(X.to_numpy(), 0))
    expected = jb.Regressor(**QUICK).fit(sparse.toarray(), Y).predict(sparse.toarray())
    for kind in (scipy.sparse.csr_array, scipy.sparse.csc_array):

        def only_bins(matrix, toarray=kind.toarray):
            assert matrix.dtype.kind == "u"  # so small a table is faster dense, once it is binned
            return toarray(matrix)

        monkeypatch.setattr(kind, "toarray", only_bins)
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
