"""Metrics in `fit`, `cross_validate`, the estimators and the core."""

import numpy as np
import optax
import pytest
from scipy.special import expit
from sklearn import metrics as sk

import jaxboost as jb
from jaxboost.metrics import MAE, Metric, OnHost
from jaxboost.training.stopping import EarlyStopping

random = np.random.default_rng(0)
X = random.normal(size=(900, 3))
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2]
NOISY = SIGNAL + random.normal(size=900)
LABEL, WEIGHT = NOISY > 0, random.choice([0, 1, 3.0], 900)
OLD, NEW = slice(600), slice(600, None)
SETTINGS = {"n_estimators": 40, "learning_rate": 0.3, "max_leaves": 8}


def fit(y, loss, **options):
    return jb.fit(X[OLD], y[OLD], loss, **{"eval_set": (X[NEW], y[NEW])} | SETTINGS | options)


def is_right(raw, y):
    return (raw > 0) == y


@pytest.mark.parametrize(
    ("metrics", "name", "reference"),
    [
        (None, "auc", sk.roc_auc_score),
        ([Metric(is_right, higher_is_better=True)], "is_right", lambda y, p: sk.accuracy_score(y, p > 0.5)),
        (
            OnHost(sk.average_precision_score, higher_is_better=True),
            "average_precision_score",
            sk.average_precision_score,
        ),
    ],
)
def test_stopping_keeps_the_highest_round(metrics, name, reference):
    whole = fit(LABEL, jb.losses.Logistic())
    curve = np.array([reference(LABEL[NEW], each) for each in whole.staged_predict(X[NEW])])
    model = fit(LABEL, jb.losses.Logistic(), metrics=metrics, stop_on=name, early_stopping_rounds=40)
    assert 1 < model.n_rounds < 40 and curve[model.n_rounds - 1] == curve.max()
    np.testing.assert_allclose(model.history[f"valid_{name}"], curve[: model.n_rounds], rtol=1e-5)


def test_a_function_that_does_not_say_is_followed_the_way_that_it_improves():
    options = {"stop_on": "m", "early_stopping_rounds": 10}
    with pytest.warns(UserWarning, match="'m' rises as the loss falls"):
        model = fit(LABEL, jb.losses.Logistic(), metrics={"m": is_right}, **options)
    assert model.n_rounds == fit(LABEL, jb.losses.Logistic(), metrics={"m": "accuracy"}, **options).n_rounds > 1

    wild = np.where(np.arange(900) % 50, NOISY, 300)  # one step for all the rows would raise their absolute error
    model = fit(wild, None, metrics={"m": lambda raw, y: abs(raw - y)}, **options)
    assert model.n_rounds == fit(wild, None, metrics={"m": "mae"}, **options).n_rounds


def test_a_metric_that_is_level_at_first_does_not_stop_the_fit():
    rare = SIGNAL > 2
    model = fit(
        rare, jb.losses.Logistic(), learning_rate=0.03, n_estimators=200, stop_on="accuracy", early_stopping_rounds=3
    )
    curve = model.history["valid_accuracy"]
    assert (curve[:5] == curve[0]).all() and curve[-1] > curve[0]


def test_a_level_metric_stops_where_the_loss_does():
    stopping = EarlyStopping(2, "accuracy", higher_is_better=True)
    stopping.follow(np.array([0.5, 0.7, 0.7, 0.7, 0.7, 0.7, 0.9]), np.array([9, 8, 7, 6, 7, 8, 1.0]), np.zeros(7))
    assert stopping.stopped and stopping.chosen_rounds() == 4


@pytest.mark.parametrize(
    ("loss", "link"),
    [(optax.sigmoid_binary_cross_entropy, expit), (lambda raw, y: (raw - y) ** 2, lambda raw: raw.clip(0, 1))],
    ids=["logits", "probabilities"],
)
def test_a_plain_function_s_scores_are_read_as_it_means_them(loss, link):
    model = fit(LABEL, loss, metrics=["accuracy", "log_loss"], n_estimators=3)
    predicted = link(model.predict(X[NEW]))
    assert model.history["valid_accuracy"][-1] == pytest.approx(sk.accuracy_score(LABEL[NEW], predicted > 0.5))
    assert model.history["valid_log_loss"][-1] == pytest.approx(sk.log_loss(LABEL[NEW], predicted), rel=1e-4)


def test_a_classifier_s_metrics_see_its_probabilities_and_weights():
    y, loss = np.array(["a", "b", "c"])[np.digitize(NOISY, [-1, 1])], optax.softmax_cross_entropy_with_integer_labels
    classifier = jb.Classifier(loss, n_estimators=3).fit(
        X[OLD],
        y[OLD],
        eval_set=(X[NEW], y[NEW], WEIGHT[NEW]),
        metrics={"ours": "log_loss", "theirs": OnHost(sk.log_loss, higher_is_better=False)},
    )
    expected = sk.log_loss(y[NEW], classifier.predict_proba(X[NEW]), sample_weight=WEIGHT[NEW])
    history = classifier.model_.history
    np.testing.assert_allclose([history["valid_ours"][-1], history["valid_theirs"][-1]], expected, rtol=1e-5)


class Scaled(jb.Loss):
    factor: float = 1.0

    def __call__(self, raw, y):
        return (raw - y["y"]) ** 2

    def adapt(self, raw, y, weight, round):
        return self.replace(factor=round + 1.0)

    def predict(self, raw):
        return self.factor * raw


def test_predictions_have_the_offset_and_the_loss_s_present_fields():
    model = jb.fit(
        X, {"y": NOISY, "other": SIGNAL}, Scaled(), offset=X[:, 0], metrics=MAE(target="other"), n_estimators=3
    )
    assert model.loss.factor == 3
    assert model.history["train_mae"][-1] == pytest.approx(abs(model.predict(X, offset=X[:, 0]) - SIGNAL).mean(), 1e-5)


def test_cross_validation_leaves_out_folds_where_the_metric_is_undefined():
    folds = np.where(LABEL | (np.arange(900) % 2 == 0), np.arange(900) // 2 % 2, 2)  # the last has one class
    result = jb.cross_validate(X, LABEL, jb.losses.Logistic(), folds=folds, stop_on="auc", **SETTINGS)
    curves = result.history["held_out_auc"]
    assert np.isnan(curves[2]).all() and result.n_rounds == curves[:2].mean(0).argmax() + 1 > 1
    expected = sk.roc_auc_score(LABEL[folds == 0], result.raw[folds == 0])
    assert result.scores["held_out_auc"][0] == pytest.approx(expected, rel=1e-5)


def test_the_pilot_records_every_metric():
    model = fit(LABEL, jb.losses.Logistic(), eval_set=None, metrics="accuracy", stop_on="auc", early_stopping_rounds=5)
    assert model.n_rounds == model.history["held_out_auc"].argmax() + 1 > 1
    assert {"held_out", "held_out_accuracy"} <= model.history.keys()


def test_a_host_metric_is_given_groups_and_keeps_its_own_errors():
    def n_groups(y, predicted, group):
        return len(np.unique(group))

    model = jb.fit(X, NOISY, group=np.arange(900) // 9, metrics=OnHost(n_groups, higher_is_better=True), n_estimators=2)
    assert model.history["train_n_groups"].tolist() == [100, 100]
    with pytest.raises(ZeroDivisionError):
        fit(NOISY, None, metrics=OnHost(lambda y, predicted: 1 / 0, higher_is_better=True))


def test_the_core_takes_names_and_keeps_them_under_another_loss():
    data = jb.Dataset(X, {"y": NOISY})
    state, _ = jb.step(jb.init(data, Scaled(), metrics=MAE(target="y")), data)
    state, info = jb.step(state.with_loss(lambda raw, y: abs(raw - y["y"]), data), data)
    assert float(info.losses["train_mae"]) == pytest.approx(abs(np.asarray(state.raw) - NOISY).mean(), rel=1e-5)
    with pytest.raises(TypeError, match="OnHost runs between"):
        jb.init(data, Scaled(), metrics=OnHost(sk.r2_score, higher_is_better=True))


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (LABEL, {"metrics": ["logloss"]}, "Did you mean 'log_loss'"),
        (LABEL, {"stop_on": "aucpr"}, "Did you mean 'average_precision'"),
        (LABEL, {"metrics": [sk.f1_score]}, "f1_score is scikit-learn's.*OnHost"),
        (LABEL, {"metrics": [lambda y_true, y_pred: 0]}, "OnHost"),
        (LABEL, {"metrics": "ndcg@0"}, "positive integer"),
        (LABEL, {"metrics": "ndcg@5"}, "needs group="),
        (NOISY, {"metrics": "auc"}, "auc needs labels 0 and 1"),
        (NOISY, {"metrics": "rmse", "loss": jb.losses.Quantiles([0.1, 0.9])}, "predicts 2 for each row"),
        ({"y": NOISY}, {"metrics": "mae", "loss": Scaled()}, r"MAE\(target='y'\)"),
        (NOISY, {"metrics": MAE(target="y")}, "y is one array"),
        (X, {"metrics": "concordance"}, r"\(time, event\)"),
        (NOISY, {"metrics": OnHost(lambda y, p: 0, higher_is_better=True), "sample_weight": WEIGHT}, "sample_weight"),
        (NOISY, {"metrics": OnHost(lambda y, p: ("name", 0.5, True), higher_is_better=True)}, "one number"),
        (LABEL, {"stop_on": "auc", "eval_set": (X[LABEL], LABEL[LABEL]), "early_stopping_rounds": 1}, "both classes"),
    ],
)
def test_mistakes_are_named(y, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.fit(X, y, n_estimators=2, **options)
