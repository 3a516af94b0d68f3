"""Each ready-made metric beside scikit-learn's or a sum over pairs, with ties, zero weights and several parts."""

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

from jaxboost import Dataset, losses, metrics
from jaxboost.kernels import Kernels
from jaxboost.metrics.base import Sample, Setting

N = 240
random = np.random.default_rng(0)
WEIGHT = random.choice([0, 0.3, 1, 2.5], N)
GROUP = np.repeat(np.arange(16), [1, 1, 2, 3, 5, 8, 8, 9, 13, 16, 17, 20, 27, 30, 40, 40])[random.permutation(N)]
PART = np.array([0, 2, 3], np.uint16)[GROUP % 3]  # none is held out
SIGNAL = random.normal(size=(N, 3))
RAW = (SIGNAL + random.normal(size=(N, 3))).round() + 0.25  # many ties
BINARY, CLASSES, LABELS = SIGNAL[:, 0] > 0.5, SIGNAL.argmax(1), (SIGNAL > 0.3).astype(int)
GRADES = np.where(GROUP == 7, 0, SIGNAL[:, 0].clip(0).round())
TIME, EVENT = np.exp(-SIGNAL[:, 0]).round(1), random.random(N) < 0.7


def computed(metric, loss, raw, y):
    """The metric on each part, as a round works it out."""
    loss = loss.prepare(y)
    metric = metric.prepared(Setting(loss, raw[0].size, y, True))
    members = Dataset(np.zeros((N, 1)), np.zeros(N), group=GROUP).rows.members

    @jax.jit
    def by_part(raw, y, weight, part):
        read = jax.vmap(lambda row: metric.read(metric.link or loss.predict, row))(raw)
        return metric.by_part(read, Sample(y, weight, part, members, Kernels(), 4))

    return np.asarray(by_part(raw, y, WEIGHT, PART))


def weighted(function, y, predicted, **options):
    return lambda rows: function(y[rows], predicted[rows], sample_weight=WEIGHT[rows], **options)


def ndcg(k):
    def of_group(rows):
        gains = 2 ** GRADES[rows] - 1
        return sk.ndcg_score([gains], [RAW[rows, 0]], k=k) if gains.any() and len(gains) > 1 else 1

    def reference(rows):
        groups = [rows & (label == GROUP) for label in np.unique(GROUP[rows])]
        return np.average([of_group(each) for each in groups], weights=[WEIGHT[each].mean() for each in groups])

    return reference


def harrell(risk, event):
    def reference(rows):
        time, seen, own = TIME[rows], event[rows], risk[rows]
        sooner = (time[:, None] < time) | ((time[:, None] == time) & ~seen)
        pairs = np.outer(WEIGHT[rows] * seen, WEIGHT[rows]) * sooner
        return np.average((np.sign(own[:, None] - own) + 1) / 2, weights=pairs)

    return reference


def mean_log_loss(rows):
    return np.mean([weighted(sk.log_loss, LABELS[:, k], expit(RAW[:, k]))(rows) for k in range(3)])


ONE, FAR, LOGISTIC = RAW[:, 0], 8 * RAW[:, 0].clip(-3, 3), losses.Logistic()
APART = RAW + random.normal(size=(N, 3)) / 10  # equal softmaxes of different scores may round apart
SHARES, COUNTS = softmax(APART, 1), random.poisson(3, N)
CASES = {
    "auc": (metrics.AUC(), LOGISTIC, ONE, BINARY, weighted(sk.roc_auc_score, BINARY, ONE)),
    "auc past saturation": (metrics.AUC(), LOGISTIC, 30 * ONE, BINARY, weighted(sk.roc_auc_score, BINARY, ONE)),
    "auc, falling link": (
        metrics.AUC(link=lambda raw: jax.nn.sigmoid(-raw)),
        LOGISTIC,
        ONE,
        BINARY,
        weighted(sk.roc_auc_score, BINARY, -ONE),
    ),
    "auc of classes": (
        metrics.AUC(),
        losses.Softmax(),
        APART,
        CLASSES,
        weighted(sk.roc_auc_score, CLASSES, SHARES, multi_class="ovr"),
    ),
    "auc of labels": (metrics.AUC(), losses.Multilabel(), RAW, LABELS, weighted(sk.roc_auc_score, LABELS, RAW)),
    "precision": (metrics.AveragePrecision(), LOGISTIC, ONE, BINARY, weighted(sk.average_precision_score, BINARY, ONE)),
    "precision of two outputs": (
        metrics.AveragePrecision(),
        losses.Softmax(),
        APART[:, :2],
        1 * BINARY,
        weighted(sk.average_precision_score, BINARY, APART[:, 1] - APART[:, 0]),
    ),
    "accuracy": (metrics.Accuracy(), LOGISTIC, ONE, BINARY, weighted(sk.accuracy_score, BINARY, ONE > 0)),
    "accuracy of classes": (
        metrics.Accuracy(),
        losses.Softmax(),
        RAW,
        CLASSES,
        weighted(sk.accuracy_score, CLASSES, RAW.argmax(1)),
    ),
    "accuracy of labels": (
        metrics.Accuracy(),
        losses.Multilabel(),
        RAW,
        LABELS,
        weighted(sk.accuracy_score, LABELS, RAW > 0),
    ),
    "log loss, sure and wrong": (metrics.LogLoss(), LOGISTIC, FAR, BINARY, weighted(sk.log_loss, BINARY, expit(FAR))),
    "log loss of one-hot rows": (
        metrics.LogLoss(),
        losses.Softmax(),
        APART,
        np.eye(3)[CLASSES],
        weighted(sk.log_loss, CLASSES, SHARES),
    ),
    "log loss of labels": (metrics.LogLoss(), losses.Multilabel(), RAW, LABELS, mean_log_loss),
    "rmse through a link": (
        metrics.RMSE(),
        losses.Poisson(),
        ONE,
        COUNTS,
        weighted(sk.root_mean_squared_error, COUNTS, np.exp(ONE)),
    ),
    "rmse of columns": (
        metrics.RMSE(),
        losses.Squared(),
        RAW,
        SIGNAL,
        weighted(sk.root_mean_squared_error, SIGNAL, RAW),
    ),
    "mae of a mean": (
        metrics.MAE(),
        losses.Normal(),
        RAW[:, :2],
        SIGNAL[:, 0],
        weighted(sk.mean_absolute_error, SIGNAL[:, 0], ONE),
    ),
    "ndcg": (metrics.NDCG(), losses.ListNet(), ONE, GRADES, ndcg(None)),
    "ndcg@3": (metrics.NDCG(3), losses.ListNet(), ONE, GRADES, ndcg(3)),
    "concordance of hazards": (metrics.Concordance(), losses.Cox(), ONE, (TIME, EVENT), harrell(ONE, EVENT)),
    "concordance of bounds": (
        metrics.Concordance(),
        losses.AFT(),
        -APART[:, 0],
        (TIME + 1, np.where(EVENT, TIME + 1, np.inf)),
        harrell(APART[:, 0], EVENT),
    ),
    "concordance of times": (metrics.Concordance(), losses.Squared(), -ONE, TIME, harrell(ONE, TIME >= 0)),
}


@pytest.mark.parametrize("name", CASES)
def test_each_part_has_the_reference_s_value(name):
    *arguments, reference = CASES[name]
    values = computed(*arguments)
    expected = [reference((label == PART) & (WEIGHT > 0)) for label in (0, 2, 3)]
    np.testing.assert_allclose(values[[0, 2, 3]], expected, rtol=2e-5)
    assert np.isnan(values[1])


def test_a_class_that_a_part_lacks_is_left_out_of_its_mean():
    y = np.where(PART == 2, CLASSES % 2, CLASSES)
    rows = (PART == 2) & (WEIGHT > 0)
    each = [weighted(sk.roc_auc_score, y == k, SHARES[:, k])(rows) for k in (0, 1)]
    assert computed(metrics.AUC(), losses.Softmax(), APART, y)[2] == pytest.approx(np.mean(each), rel=1e-5)


def test_an_empty_part_leaves_the_gradient_finite():
    def rmse(raw):
        return metrics.RMSE().by_part(raw[:, None], Sample(SIGNAL[:, 0], WEIGHT, PART, (), Kernels(), 4))[0]

    value, gradient = jax.jit(jax.value_and_grad(rmse))(ONE)
    shares = WEIGHT * (PART == 0) / WEIGHT[PART == 0].sum()
    np.testing.assert_allclose(gradient, shares * (ONE - SIGNAL[:, 0]) / value, rtol=1e-4, atol=1e-8)
