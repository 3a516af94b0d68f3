"""check_loss names each fault that is planted, and none in sound losses."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats

import jaxboost
from jaxboost import losses
from jaxboost.loss import as_loss
from jaxboost.objective.check import check_loss
from jaxboost.objective.check.screen import screen_loss

random = np.random.default_rng(0)
REAL = 500 + 100 * random.normal(size=120)
COUNTS = random.poisson(2, 120).astype(float)
BINARY = random.integers(0, 2, 120)
CLASSES = random.integers(0, 3, 120)
KEY = jax.random.key(0)
GROUP = np.repeat(np.arange(20), 6)


@jax.custom_jvp
def square_with_half_its_slope(x):
    return x**2


square_with_half_its_slope.defjvps(lambda tangent, _, x: x * tangent)


class Unmasked(jaxboost.GroupLoss):
    def __call__(self, raw, y, mask):
        return -jnp.sum(y * jax.nn.log_softmax(raw))


class HalfMasked(jaxboost.GroupLoss):
    def __call__(self, raw, y, mask):
        return -jnp.sum(mask * y * jax.nn.log_softmax(raw))


class Correlation(jaxboost.BatchLoss):
    def __call__(self, raw, y, weight):
        raw, y = raw - jnp.average(raw, weights=weight), y - jnp.average(y, weights=weight)
        return -jnp.sum(weight * raw * y) / jnp.sqrt(jnp.sum(weight * raw**2))


class Leaky(jaxboost.BatchLoss):
    def __call__(self, raw, y, weight):
        return jnp.average((raw - raw.mean() - y) ** 2, weights=weight)


class Detached(jaxboost.BatchLoss):
    def __call__(self, raw, y, weight):
        return jnp.average((raw - y) * jax.lax.stop_gradient(raw - y), weights=weight)


class Idle(jaxboost.Loss):
    shape: float = jaxboost.learned(1.0)

    def __call__(self, raw, y):
        return (raw - y) ** 2

    def curvature(self, raw, y):
        return raw - y


FAULTY = {
    "log of a zero target": (lambda raw, y: (raw - jnp.log(y)) ** 2, COUNTS, {}, ["not finite"]),
    "where trap": (lambda raw, y: jnp.where(raw > y, jnp.sqrt(raw - y), y - raw), REAL, {}, ["gradient not finite"]),
    "root at an exact fit": (lambda raw, y: jnp.sqrt((raw - y) ** 2), REAL, {}, ["gradient not finite"]),
    "wrong rule": (lambda raw, y: square_with_half_its_slope(raw - y), REAL, {}, ["wrong gradient"]),
    "step": (lambda raw, y: jnp.where((raw > 0) == y, 0.0, 1.0), BINARY, {}, ["no gradient"]),
    "cancelled": (lambda raw, y: 0 * raw + y, REAL, {}, ["no gradient"]),
    "likelihood not negated": (lambda raw, y: stats.norm.logpdf(y, raw), REAL, {}, ["no minimum"]),
    "labels of -1": (optax.sigmoid_binary_cross_entropy, 2 * BINARY - 1, {}, ["no minimum"]),
    "missing term": (lambda raw, y: jnp.exp(-raw) * y, REAL, {}, ["no minimum"]),
    "unused output": (lambda raw, y: (raw[0] - y) ** 2, REAL, {"n_outputs": 2}, ["unused output"]),
    "masked output": (lambda raw, y: (raw @ jnp.array([1.0, 0]) - y) ** 2, REAL, {"n_outputs": 2}, ["unused output"]),
    "index": (lambda raw, y: (raw[0] + raw[1] * raw[2] - y) ** 2, REAL, {"n_outputs": 2}, ["index"]),
    "labels from 1": (lambda raw, y: -jax.nn.log_softmax(raw)[y], CLASSES + 1, {"n_outputs": 3}, ["label"]),
    "NumPy": (lambda raw, y: np.abs(raw - y), REAL, {}, ["unusable"]),
    "outside the domain": (losses.Gamma(), COUNTS, {}, ["unusable"]),
    "hooks": (Idle(), REAL, {}, ["curvature", "learned field"]),
    "mask ignored": (Unmasked(), CLASSES, {"group": GROUP}, ["padding counts"]),
    "padding in the softmax": (HalfMasked(), CLASSES, {"group": GROUP}, ["padding counts"]),
    "unweighted mean": (Leaky(), REAL - 500, {}, ["weightless rows count"]),
    "wrong batch gradient": (Detached(), REAL, {}, ["wrong gradient"]),
}
SOUND = {
    "no link": (lambda raw, y: raw - y * jnp.log(raw), COUNTS * (COUNTS > 3), {}),
    "no spread at the start": (Correlation(), REAL, {}),
    "only in float64": (lambda raw, y: jnp.log(jnp.cosh(raw - y)), REAL, {}),
    "periodic": (lambda raw, y: 1 - jnp.cos(raw - y), REAL / 100, {}),
    "best at infinity": (lambda raw, y: -jax.nn.sigmoid(raw) * y, REAL - 550, {}),
    "absolute": (lambda raw, y: jnp.abs(raw - y), REAL * 1e-9, {}),
    "poisson": (lambda raw, y: jnp.exp(raw) - y * raw, COUNTS, {}),
    "normal": (lambda raw, y: -stats.norm.logpdf(y, raw[0], jnp.exp(raw[1])), REAL * 1e4, {"n_outputs": 2}),
    "softmax": (optax.softmax_cross_entropy_with_integer_labels, CLASSES, {"n_outputs": 3}),
    "adapting": (losses.Tukey(), REAL, {}),
    "group": (losses.ListNet(), CLASSES, {"group": GROUP}),
    "weights hide bad rows": (lambda raw, y: (raw - jnp.log(y)) ** 2, COUNTS, {"sample_weight": COUNTS}),
}


@pytest.mark.parametrize(("loss", "y", "settings", "kinds"), FAULTY.values(), ids=FAULTY)
def test_a_planted_fault_is_named(loss, y, settings, kinds):
    report = check_loss(loss, y, **settings)
    assert [problem.kind for problem in report.problems] == kinds, report
    assert not report


@pytest.mark.parametrize(("loss", "y", "settings"), SOUND.values(), ids=SOUND)
def test_a_sound_loss_passes(loss, y, settings):
    report = check_loss(loss, y, **settings)
    assert report, report
    assert "no problems" in str(report)


def test_the_report_quotes_the_row_as_the_user_numbered_it():
    def relative(raw, y):
        return jnp.abs(raw - y["price"]) / y["price"]

    report = check_loss(relative, {"price": np.array([0.0, 5, 7, 0, 9])}, sample_weight=[0, 1, 1, 1, 1])
    text = " ".join(str(report).split())
    assert "The loss relative has 1 problem" in text
    assert "in 1 of 4 rows, such as row 3" in text


def test_a_wrong_gradient_at_zero_is_only_a_note():
    report = check_loss(lambda raw, y: jnp.maximum(raw, 0) - raw * y + jnp.log1p(jnp.exp(-jnp.abs(raw))), BINARY)
    assert report
    assert [note.kind for note in report.notes] == ["wrong at zero"]


def test_missing_targets_are_refused():
    with pytest.raises(ValueError, match="needs the targets"):
        check_loss(losses.Squared(), None)


def screen(loss, y, n_outputs):
    screen_loss(as_loss(loss), jaxboost.Dataset(np.zeros((len(y), 1)), y).rows, n_outputs)


@pytest.mark.parametrize("index", [2, -3, np.array([0, 2])])
def test_screening_refuses_an_index_past_the_outputs(index):
    with pytest.raises(ValueError, match=r"reads entry (2|-3) of the score, which has only 2"):
        screen(lambda raw, y: jnp.sum((raw.sum() * raw[index] - y) ** 2), REAL, 2)


def test_screening_warns_of_an_unused_output():
    with pytest.warns(UserWarning, match=r"no gradient for raw\[1\]"):
        screen(lambda raw, y: (raw[0] * raw[2] - y) ** 2, REAL, 3)


@pytest.mark.parametrize(
    "loss",
    [
        lambda raw, y: -jax.nn.log_softmax(raw)[y],
        lambda raw, y: raw.sum() + jax.random.normal(KEY),
        lambda raw, y: raw[-1] * raw[:2].sum(),
        lambda raw, y: raw[jnp.minimum(y + 1, 2)],
        lambda raw, y: jax.lax.fori_loop(0, 3, lambda k, total: total + raw[k] ** 2, 0.0),
    ],
)
def test_screening_passes_sound_indexing(loss):
    with warnings.catch_warnings(action="error"):
        screen(loss, CLASSES, 3)
