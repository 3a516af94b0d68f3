"""What the default solver promises for any loss, on generated ones.

A generated loss is a class whose fields are drawn at random, so that each compiles once.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pytest
import treelite
from scipy.special import expit

import jaxboost as jb

X, X_NEW = np.random.default_rng(0).uniform(-1, 1, (2, 1500, 3))


def effects(X):
    return np.sin(3 * X[:, 0]) + X[:, 1], np.sign(X[:, 2]) / 2


def slope_targets(X, random):
    (level, slope), z = effects(X), random.normal(size=len(X))
    return {"y": level + slope * z + random.normal(0, 0.3, len(X)), "z": z}


def normal_targets(X, random):
    mean, log_scale = effects(X)
    return {"y": random.normal(mean, np.exp(log_scale - 1))}


def class_targets(X, random):
    return {"y": (3 * np.c_[*effects(X), np.zeros(len(X))] + random.gumbel(size=(len(X), 3))).argmax(1)}


FAMILIES = {
    "slope": (lambda raw, y: (y["y"] - raw[0] - raw[1] * y["z"]) ** 2, slope_targets, 2),
    "kinked slope": (lambda raw, y: abs(y["y"] - raw[0] - raw[1] * y["z"]), slope_targets, 2),
    "normal": (lambda raw, y: ((y["y"] - raw[0]) * jnp.exp(-raw[1])) ** 2 / 2 + raw[1], normal_targets, 2),
    "softmax": (lambda raw, y: -jax.nn.log_softmax(raw)[y["y"]], class_targets, 3),
}


class Mapped(jb.Loss):
    inner: object = jb.static()
    matrix: np.ndarray
    shift: np.ndarray

    def __call__(self, raw, y):
        return self.inner((self.matrix * raw).sum(1) + self.shift, y)


def random_map(random, size):
    """Far from diagonal, with a condition of up to 100, in any units."""
    turns = [np.linalg.qr(random.normal(size=(size, size)))[0] for _ in range(2)]
    matrix = turns[0] * np.geomspace(1, 10 ** random.uniform(-2, -1), size) @ turns[1]
    return matrix * 10.0 ** random.uniform(-3, 3, size), random.normal(size=size)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_affine_map_of_the_outputs_leaves_the_held_out_loss_about_the_same(family):
    (inner, targets, size), random = FAMILIES[family], np.random.default_rng(1)
    y, y_new = targets(X, random), targets(X_NEW, random)

    def gain(matrix, shift):
        settings = {"n_outputs": size, "n_estimators": 60, "learning_rate": 0.1, "max_leaves": 6}
        loss = Mapped(inner, matrix, shift)
        constant = jb.fit(X, y, loss, **settings | {"n_estimators": 1, "learning_rate": 1e-9}, eval_set=(X_NEW, y_new))
        return (
            constant.history["valid"][0]
            - jb.fit(X, y, loss, **settings, eval_set=(X_NEW, y_new)).history["valid"].min()
        )

    plain = gain(np.eye(size), np.zeros(size))
    for _ in range(4):
        assert gain(*random_map(random, size)) == pytest.approx(plain, rel=0.1)


@pytest.fixture(scope="module")
def uncentred():
    y = slope_targets(X, np.random.default_rng(2))
    return {"X": X, "y": y | {"z": y["z"] + 20}, "loss": FAMILIES["slope"][0], "n_outputs": 2, "n_estimators": 40}


def test_a_model_whose_trees_move_several_outputs_does_all_that_others_do(uncentred, tmp_path):
    model = jb.fit(**uncentred)
    raw = model.predict_raw(X_NEW)
    assert model.forest.directions is not None and np.abs(raw[:, 1] - effects(X_NEW)[1]).mean() < 0.15
    explanation = model.explain(X_NEW[:20])
    np.testing.assert_allclose(explanation.base_values + explanation.values.sum(1), raw[:20], atol=1e-4)
    np.testing.assert_allclose(model.predict_raw(X_NEW[:20], smooth=0.0), raw[:20], atol=1e-4)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(jb.load(tmp_path / "model").predict_raw(X_NEW), raw)
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    np.testing.assert_allclose(session.run(["raw"], {"X": X_NEW})[0], raw, atol=1e-4)
    np.testing.assert_allclose(treelite.gtil.predict(model.to_treelite(), X_NEW).reshape(raw.shape), raw, atol=1e-4)
    refitted = jb.refit(model, X, uncentred["y"], steps=5)
    assert uncentred["loss"](refitted.predict(X).T, uncentred["y"]).mean() < model.history["train"][-1]


@pytest.mark.parametrize("output", [0, 1])
def test_one_output_s_constraint_holds_in_coupled_outputs(uncentred, output):
    model = jb.fit(**uncentred, monotone_constraints={2: np.where(np.arange(2) == output, [1, -1], 0).tolist()})
    line = np.c_[np.zeros((50, 2)), np.linspace(-1, 1, 50)]
    assert (np.diff(model.predict(line)[:, output]) * [1, -1][output] >= -1e-6).all()


def test_each_output_keeps_its_own_rate_when_coupled(uncentred):
    model = jb.fit(**uncentred, learning_rate=[1e-9, 0.3])
    assert np.ptp(model.predict(X)[:, 0]) < 1e-5


def test_uncoupled_outputs_and_a_softmax_keep_plain_trees():
    for inner, targets, size in (FAMILIES["normal"], FAMILIES["softmax"]):
        loss = Mapped(inner, np.eye(size), np.zeros(size))
        model = jb.fit(X, targets(X, np.random.default_rng(3)), loss, n_outputs=size, n_estimators=2)
        assert model.forest.directions is None


class Rugged(jb.Loss):
    """A random blend of a kink, a steep wall, a ripple, a plateau and a parabola, in the first output's residual."""

    blend: np.ndarray
    unit: float

    def terms(self, raw, y):
        z = (jnp.sum(raw) - y) / self.unit
        shapes = abs(z), jnp.exp(z) - z, 1 - jnp.cos(3 * z), -jnp.exp(-(z**2)), z**2 / 10
        return sum(weight * shape for weight, shape in zip(self.blend, shapes, strict=True))

    def __call__(self, raw, y):
        return self.terms(raw, y) + jnp.sum(jnp.diff(jnp.ravel(raw)) ** 2) / self.unit**2


class RuggedGroups(jb.GroupLoss):
    row: Rugged

    def __call__(self, raw, y, mask):
        return jnp.log1p(jnp.mean(jax.vmap(self.row.terms)(raw, y) + 1, where=mask))


class RuggedBatch(jb.BatchLoss):
    row: Rugged

    def __call__(self, raw, y, weight):
        return jnp.average(jax.vmap(self.row.terms)(raw, y) + 1, weights=weight) ** 2


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda row: row, {}),
        (lambda row: row, {"monotone_constraints": [1, 1, 0]}),
        (lambda row: row, {"n_outputs": 2}),
        (lambda row: row, {"n_outputs": 2, "multi_strategy": "multi_output_tree"}),
        (RuggedGroups, {"group": np.arange(len(X)) // 6}),
        (RuggedBatch, {}),
    ],
    ids=["row", "monotone", "two outputs", "shared trees", "group", "batch"],
)
def test_no_round_raises_the_loss(wrap, options):
    random = np.random.default_rng(4)
    for _ in range(8):
        unit, rate = 10.0 ** random.uniform(-4, 4), random.choice([0.1, 0.5, 1.0, 1.0])
        y = unit * (3 * effects(X)[0] + random.standard_t(4, len(X)).clip(-6, 6))
        loss = wrap(Rugged(random.dirichlet(np.full(5, 0.3)), unit))
        settings = {"n_estimators": 15, "learning_rate": rate, "min_samples_leaf": 1, "reg_lambda": 0.0}
        curve = jb.fit(X, y, loss, **settings, **options).history["train"]
        assert (np.diff(curve) <= 1e-6 * np.abs(curve).max()).all() and curve[-1] < curve[0]


def test_many_classes_at_a_high_rate_never_rise():
    random, y = np.random.default_rng(5), np.arange(1500) % 100
    features = random.normal(size=(100, 6))[y] + random.normal(0, 0.4, (1500, 6))
    curve = jb.Classifier(n_estimators=6, learning_rate=1.0).fit(features, y).model_.history["train"]
    assert (np.diff(curve, prepend=np.log(100)) < 0).all()


@pytest.mark.parametrize("rate", [0.1, 1.0])
def test_no_step_jumps_a_period(rate):
    truth = 3 * X[:, 0]
    y = np.random.default_rng(6).vonmises(truth, 8)
    model = jb.fit(X, y, lambda raw, y: 1 - jnp.cos(raw - y), n_estimators=40, learning_rate=rate, max_leaves=8)
    assert np.abs(model.values).max() < 2 * np.pi and np.cos(model.predict(X) - truth).mean() > 0.9


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("n_levels", [1, 3])
def test_quantiles_leave_a_tie(seed, n_levels):
    random = np.random.default_rng(seed)
    sign, floor, level = random.choice([-1, 1]), random.choice([0, 7.3]), random.uniform(0.05, 0.3)
    active = X[:, 0] > random.uniform(0.3, 0.8)
    y = floor + sign * active * random.uniform(10, 12, len(X))
    loss = jb.losses.Quantile(level if sign > 0 else 1 - level) if n_levels == 1 else jb.losses.Quantiles()
    predicted = jb.fit(X, y, loss, n_estimators=150).predict(X).reshape(len(X), -1)
    assert np.abs(predicted - y[:, None]).mean(0).max() < 0.3 * np.abs(y - floor).mean()


def test_a_loss_that_falls_forever_does_not_saturate():
    y = np.where(np.random.default_rng(7).random(len(X)) < expit(8 * X[:, 0] - 4), 30.0, -8.0)
    model = jb.fit(X, y, lambda raw, y: -jax.nn.sigmoid(raw) * y, n_estimators=1, learning_rate=1.0)
    assert 1 < np.abs(model.predict(X)).max() < 10


def test_a_newton_step_far_past_the_minimum_is_cut_short():
    y = np.zeros(len(X))
    y[np.argsort(X[:, 0])[-6::2]] = 1  # in a leaf of six, Newton's step is about 250 and the minimum about 6
    settings = {"n_estimators": 1, "learning_rate": 0.02, "reg_lambda": 0.0, "min_samples_leaf": 6}
    assert 0.05 < jb.fit(X, y, optax.sigmoid_binary_cross_entropy, **settings).values.max() < 0.2


def naive_negative_binomial(raw, y):
    mean, log_gamma = jnp.exp(raw), jax.scipy.special.gammaln
    return log_gamma(y + 1) - log_gamma(y + 1e6) + (y + 1e6) * jnp.log(mean + 1e6) - y * jnp.log(mean)


NAIVE = {
    "overflow": (lambda raw, y: jnp.log(jnp.cosh(raw - y)), lambda f: 150 * f, lambda raw: raw / 150),
    "underflow": (
        lambda raw, y: -jnp.log(jnp.exp(-((raw - y) ** 2) / 2)),
        lambda f: 8 * f,
        lambda raw: raw / 8,
    ),
    "cancellation": (naive_negative_binomial, lambda f: np.round(np.exp(8 + f / 50)), lambda raw: (raw - 8) * 50),
    "a huge constant": (lambda raw, y: (abs(raw - y) + 1e9) - 1e9, lambda f: f, lambda raw: raw),
}


@pytest.mark.parametrize(("loss", "targets", "inverse"), NAIVE.values(), ids=NAIVE)
def test_a_loss_that_is_finite_in_float64_fits(loss, targets, inverse):
    with warnings.catch_warnings(action="error"):
        model = jb.fit(X, targets(effects(X)[0]), loss, n_estimators=100)
    assert np.abs(inverse(model.predict(X_NEW)) - effects(X_NEW)[0]).mean() < 0.1
    assert not jax.config.jax_enable_x64


def correlation(raw, y, weight):
    raw, y = (each - jnp.average(each, weights=weight) for each in (raw, y))
    return -jnp.sum(weight * raw * y) / jnp.sqrt(jnp.sum(weight * raw**2) * jnp.sum(weight * y**2))


@pytest.mark.parametrize("kind", [jb.BatchLoss, jb.GroupLoss])
def test_a_correlation_fits_though_no_constant_has_one(kind):
    loss = type("Correlation", (kind,), {"__call__": lambda self, raw, y, weight: correlation(raw, y, 1.0 * weight)})()
    y, group = np.random.default_rng(8).normal(effects(X)[0]), np.arange(len(X)) // 30
    model = jb.fit(X, y, loss, group=group if kind is jb.GroupLoss else None)
    assert np.corrcoef(model.predict(X_NEW), effects(X_NEW)[0])[0, 1] > 0.93


def test_a_leaf_in_which_the_loss_has_no_minimum_takes_an_ordinary_step():
    treated = 1.0 * (np.random.default_rng(9).random(len(X)) < np.where(X[:, 0] < -0.9, 0, 0.5))
    model = jb.fit(X, treated, lambda raw, y: y * raw**2 - 2 * raw * (1 - y), n_estimators=10, learning_rate=0.1)
    assert 2 < model.predict(X).max() < 1e3


def kling_gupta(raw, y, weight):
    (mean, spread), (y_mean, y_spread) = (
        (centre := jnp.average(each, weights=weight), jnp.sqrt(jnp.average((each - centre) ** 2, weights=weight)))
        for each in (raw, y)
    )
    errors = correlation(raw, y, weight) - correlation(y, y, weight), spread / y_spread - 1, mean / y_mean - 1
    return jnp.sqrt(sum(error**2 for error in errors))


def error_and_correlation(raw, y, weight):
    return jnp.average((raw - y) ** 2, weights=weight) / 1e4 + correlation(raw, y, weight)


@pytest.mark.parametrize("function", [kling_gupta, error_and_correlation])
def test_a_correlation_does_not_drown_the_terms_that_are_in_the_targets_units(function):
    loss = type("Mixed", (jb.BatchLoss,), {"__call__": lambda self, *arguments: function(*arguments)})()
    y, truth = 300 + 50 * np.random.default_rng(8).normal(effects(X)[0], 0.3), 300 + 50 * effects(X_NEW)[0]
    errors = jb.fit(X, y, loss, n_estimators=100).predict(X_NEW) - truth
    assert np.sqrt(np.mean(errors**2)) < 0.4 * truth.std()


def test_a_weak_correlation_is_learned_within_small_groups():
    loss = type(
        "Correlation", (jb.GroupLoss,), {"__call__": lambda self, raw, y, mask: correlation(raw, y, 1.0 * mask)}
    )
    y = np.random.default_rng(8).normal(effects(X)[0], 2) / 100
    model = jb.fit(X, y, loss(), group=np.arange(len(X)) // 10, n_estimators=30, max_leaves=8)
    assert np.corrcoef(model.predict(X_NEW), effects(X_NEW)[0])[0, 1] > 0.6
