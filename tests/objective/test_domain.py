"""Losses that are undefined past some score: predictions stay inside, and all that is done with a model still holds."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax.scipy.special import betaln
from scipy.special import expit

import jaxboost as jb

X, X_NEW = np.random.default_rng(0).normal(size=(2, 2000, 4))


def signal(X):
    return X[:, :3].sum(1).clip(-4, 4)


def counts(X, seed):
    return np.random.default_rng(seed).poisson(np.exp(2 + signal(X))).astype(float)


def squared_log_error(raw, y):
    return (jnp.log1p(raw) - jnp.log1p(y)) ** 2


@pytest.fixture(scope="module")
def model():
    return jb.fit(X, counts(X, 1), squared_log_error, n_estimators=60, eval_set=(X_NEW, counts(X_NEW, 2)))


def test_predictions_stay_in_the_domain_and_history_is_their_loss(model):
    np.testing.assert_array_equal(model.forest.domain[:, 0], [-1, np.inf])
    assert model.start[0] == pytest.approx(np.expm1(np.log1p(counts(X, 1)).mean()), rel=1e-4)
    assert model.predict(100 * X_NEW).min() > -1
    staged = [np.mean((np.log1p(raw) - np.log1p(counts(X_NEW, 2))) ** 2) for raw in model.staged_predict(X_NEW)]
    np.testing.assert_allclose(model.history["valid"], staged, rtol=1e-4)


def test_a_link_fits_as_well_as_the_user_s_own(model):
    own = jb.fit(X, np.log1p(counts(X, 1)), lambda raw, y: (raw - y) ** 2, n_estimators=60)
    assert np.abs(np.log1p(model.predict(X_NEW)) - own.predict(X_NEW)).mean() < 0.1


def test_a_linked_model_is_traced_explained_saved_exported_continued_and_refitted(model, tmp_path):
    expected = model.predict(X_NEW)
    np.testing.assert_allclose(jax.jit(jb.Model.predict)(model, model.encode(X_NEW)), expected, rtol=1e-4, atol=1e-4)
    explanation = model.explain(X_NEW[:50])
    np.testing.assert_allclose(explanation.base_values + explanation.values.sum(1), expected[:50], atol=1e-6)
    model.save(tmp_path / "model")
    loaded = jb.load(tmp_path / "model", loss=squared_log_error)
    session = onnxruntime.InferenceSession(loaded.to_onnx().SerializeToString())
    np.testing.assert_allclose(session.run(["prediction"], {"X": X_NEW})[0], expected, atol=1e-6)
    y = counts(X, 1)
    for changed in jb.fit(X, y, init_model=loaded, n_estimators=5), jb.refit(loaded, X, y, steps=3):
        assert squared_log_error(changed.predict(X), y).mean() < model.history["train"][-1]


@pytest.mark.parametrize("seed", range(6))
def test_edges_are_found_wherever_they_are(seed):
    class Between(jb.Loss):
        low: float
        size: float

        def __call__(self, raw, y):
            share = (raw - self.low) / self.size
            return -y * jnp.log(share) - (1 - y) * jnp.log1p(-share)

    random = np.random.default_rng(seed)
    size = random.choice([-1, 1]) * 10.0 ** random.uniform(-3, 3)
    low, y = random.uniform(-1, 0) * size, 1.0 * (random.random(len(X)) < expit(3 * signal(X)))
    model = jb.fit(X, y, Between(low, size), n_estimators=50)
    np.testing.assert_allclose(model.forest.domain[:, 0], sorted([low, low + size]), atol=1e-4 * abs(size))
    assert np.abs((model.predict(X_NEW) - low) / size - expit(3 * signal(X_NEW))).mean() < 0.08


def test_the_gamma_function_s_first_pole_is_an_edge_but_a_gap_at_zero_is_not():
    def beta_binomial(raw, y):
        return betaln(raw, 2.0) - betaln(raw + y, 62 - y)

    def box_cox(raw, y):
        return ((5**raw - 1) / raw - y) ** 2

    random = np.random.default_rng(0)
    hits, noise = 1.0 * random.binomial(60, random.beta(1, 2, 500)), random.normal(2, 1, 500)
    pole, gap = (jb.fit(X[:500], y, loss, n_estimators=1) for loss, y in [(beta_binomial, hits), (box_cox, noise)])
    assert pole.forest.domain.ravel().tolist() == [0, np.inf] and gap.forest.domain is None


def test_a_pole_is_an_edge():
    y = np.exp(2 + signal(X))
    model = jb.fit(X, y, lambda raw, y: abs((raw - y) / (raw + y)), n_estimators=100)
    assert model.forest.domain[0, 0] == pytest.approx(-y.min(), abs=1e-2)
    assert np.median(np.abs(np.log(model.predict(X_NEW)) - 2 - signal(X_NEW))) < 0.2


def test_an_edge_that_differs_by_row_does_not_hold_the_others_back():
    floor = 3 * (X[:, 0] > 0)
    y = floor + np.random.default_rng(3).gamma(3, size=len(X))
    model = jb.fit(X, y, lambda raw, y: y - raw - 2 * jnp.log(y - raw), n_estimators=150)
    assert model.forest.domain is None and (model.predict(X) < y).all()
    assert np.median(np.abs(model.predict(X) - floor)) < 1


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (lambda raw, y: jnp.exp(raw) - y * raw, counts(X, 1)),
        (squared_log_error, 500 + 10 * X[:, 0]),
        (lambda raw, y: jnp.log(jnp.cosh(raw - y)), 60 * X[:, 0]),
    ],
    ids=["no edge", "far away", "overflow"],
)
def test_there_is_no_link_where_no_edge_is_near(loss, y):
    assert jb.fit(X, y, loss, n_estimators=1).forest.domain is None


def test_a_curved_valley_is_straightened():
    def decay(raw, y):
        return (y["y"] - raw[0] * jnp.exp(-raw[1] * y["t"])) ** 2

    random = np.random.default_rng(4)
    rate, t = 0.5 + 0.2 * np.tanh(X[:, 0]), random.uniform(9, 11, len(X))
    y = (5 + np.tanh(X[:, 1])) * np.exp(-rate * (t - 10)) + random.normal(0, 0.1, len(X))
    model = jb.fit(X, {"y": y, "t": t}, decay, n_outputs=2, n_estimators=150)
    assert np.abs(model.predict(X)[:, 1] - rate).mean() < 0.03


@pytest.mark.parametrize(
    ("loss", "edges"),
    [
        (lambda raw, y: -jnp.log(jnp.where(y > 0, raw, 1 - raw)), [0, 1]),
        (lambda raw, y: raw - jax.scipy.special.xlogy(y, raw), [0, np.inf]),
        (lambda raw, y: jnp.where(raw > 0, (raw - y) ** 2, jnp.inf), [0, np.inf]),
    ],
    ids=["either side", "zeros pull past it", "a wall"],
)
def test_an_edge_that_only_some_rows_have_is_found_if_they_share_it(loss, edges):
    y = 1.0 * (np.random.default_rng(5).random(len(X)) < expit(2 * signal(X)))
    model = jb.fit(X, y, loss, n_estimators=50, subsample=0.5)
    np.testing.assert_array_equal(model.forest.domain[:, 0], edges)
    assert np.abs(model.predict(X_NEW) - expit(2 * signal(X_NEW))).mean() < 0.12


def test_rows_that_a_round_does_not_sample_stay_in_the_domain_too():
    y = 3 * (X[:, 0] > 0) + np.random.default_rng(6).exponential(size=len(X))
    model = jb.fit(
        X, y, lambda raw, y: y - raw - jnp.log(y - raw) / 9, n_estimators=30, learning_rate=1.0, subsample=0.3
    )
    assert (model.predict(X) < y + 1e-6).all() and np.isfinite(model.history["train"]).all()


def test_each_of_many_outputs_gets_its_own_link():
    def loss(raw, y):
        rates, means = raw[:20], raw[20:]
        return (rates - y[:20] * jnp.log(rates)).sum() + ((means - y[20:]) ** 2).sum()

    y = np.random.default_rng(0).poisson(np.exp(signal(X) / 2)[:, None], (len(X), 40)).astype(float)
    model = jb.fit(X, y, loss, n_outputs=40, n_estimators=20)
    np.testing.assert_array_equal(model.forest.domain[0], np.repeat([0, -np.inf], 20))
    assert model.predict(100 * X_NEW)[:, :20].min() > 0


def mixture(raw, y):
    return -jnp.log((1 - raw) * jnp.exp(-(y**2) / 2) + raw * jnp.exp(-((y - 2) ** 2) / 2))


def test_a_mixture_s_bare_weight_is_a_probability():
    random = np.random.default_rng(0)
    model = jb.fit(X, random.normal(2.0 * (random.random(len(X)) < expit(signal(X)))), mixture, n_estimators=20)
    np.testing.assert_array_equal(model.forest.domain[:, 0], [0, 1])


def test_the_rounds_stop_before_many_held_out_rows_leave_the_domain():
    def loss(raw, y):  # below 0% cured, a death is ever more likely and a survivor's chance is soon negative
        cured, survival = raw / 100, jnp.exp(-y["years"])
        return -jnp.log(jnp.where(y["died"], (1 - cured) * survival, cured + (1 - cured) * survival))

    def drawn(X, random):
        years = np.where(random.random(len(X)) < expit(signal(X) - 1), np.inf, random.exponential(size=len(X)))
        end = random.uniform(1, 4, len(X))
        return {"years": np.minimum(years, end), "died": years < end}

    random = np.random.default_rng(0)
    model = jb.fit(X, drawn(X, random), loss)
    assert np.isnan(loss(model.predict(X_NEW), drawn(X_NEW, random))).mean() < 0.005
