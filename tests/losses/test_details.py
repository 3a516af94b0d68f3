"""What particular losses promise beyond their values: scales, starts, distributions and precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxboost import losses
from jaxboost.losses.statistics import weighted_quantile

random = np.random.default_rng(0)
REAL, WEIGHT = random.normal(size=200), random.integers(0, 4, 200).astype(np.float32)
POSITIVE, GRADES = np.exp(REAL), random.integers(0, 3, 200)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_weighted_quantile_matches_numpy(dtype):
    with jax.enable_x64(dtype == np.float64):
        quantile = jax.jit(weighted_quantile)
        for values in (REAL, REAL.round(), 1e-20 * POSITIVE, -1e20 * POSITIVE, 0 * REAL):
            for level in (0.013, 0.501, 0.901, 1.0):
                expected = np.quantile(values.astype(dtype), level, weights=WEIGHT, method="inverted_cdf")
                assert quantile(values.astype(dtype), WEIGHT.astype(dtype), level) == expected


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (losses.Squared(), np.c_[REAL, POSITIVE]),
        (losses.Logistic(), GRADES > 0),
        (losses.Multilabel(), np.c_[GRADES > 0, GRADES / 2]),
        (losses.Softmax(), GRADES),
        (losses.Exponential(), GRADES > 0),
        (losses.Poisson(), GRADES),
        (losses.Gamma(), POSITIVE),
        (losses.Tweedie(), GRADES),
        (losses.Normal(min_scale=1e-9), REAL),
        (losses.LogNormal(min_scale=1e-9), POSITIVE),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_loss_is_level_at_its_own_start(loss, y):
    loss = loss.prepare(y)

    @jax.jit
    def slope(y, weight):
        return jax.grad(lambda raw: jax.vmap(loss, (None, 0))(raw, y) @ weight / weight.sum())(loss.start(y, weight))

    np.testing.assert_allclose(slope(y, WEIGHT), 0, atol=1e-5)


adapt = jax.jit(lambda loss, raw, y: loss.adapt(raw, y, WEIGHT))


def test_huber_adapts_to_each_column():
    y = np.c_[REAL, 1000 * POSITIVE]
    expected = np.quantile(np.abs(y), 0.801, axis=0, weights=WEIGHT, method="inverted_cdf")
    np.testing.assert_allclose(adapt(losses.Huber(0.801).prepare(y), 0 * y, y).delta, expected, rtol=1e-6)


@pytest.mark.parametrize("y", [REAL, np.maximum(REAL - 2, 0), 0 * REAL], ids=["distinct", "ties", "all zero"])
def test_an_exact_fit_leaves_huber_a_positive_delta(y):
    assert adapt(losses.Huber().prepare(y), y, y).delta > 1e-8


def test_a_given_scale_stays():
    assert adapt(losses.Huber(delta=3).prepare(REAL), 0 * REAL, REAL).delta == 3


@pytest.mark.parametrize("kind", [losses.LogCosh, losses.Cauchy, losses.Tukey])
def test_default_scales_are_95_percent_efficient_under_normal_noise(kind):
    noise = stats.norm.ppf((np.arange(2000) + 0.5) / 2000, scale=7)

    @jax.jit
    def efficiency(loss):
        loss = loss.adapt(0 * noise, jnp.asarray(noise), jnp.ones(2000))
        slope, bend = jax.vmap(jax.value_and_grad(jax.grad(loss)))(0 * noise, noise)
        return 49 * bend.mean() ** 2 / jnp.mean(slope**2)

    assert efficiency(kind().prepare(noise)) == pytest.approx(0.95, abs=0.003)


DISTRIBUTIONS = [losses.Normal(), losses.LogNormal(), losses.StudentT(), losses.GaussianMixture(3)]


@pytest.mark.parametrize("loss", DISTRIBUTIONS, ids=lambda loss: type(loss).__name__)
def test_a_distribution_agrees_with_its_own_density(loss):
    raw, levels = np.random.default_rng(1).normal(size=(3, loss.n_outputs)) / 2, [0.05, 0.5, 0.9]
    quantiles, draws = loss.quantile(raw, levels), loss.sample(raw, 20_000, random_state=0)
    np.testing.assert_array_equal(loss.quantile(raw, 0.9), quantiles[:, 2])
    np.testing.assert_array_equal(loss.sample(raw, 20_000, random_state=0), draws)
    density = jax.jit(lambda y: jnp.exp(-jax.vmap(loss)(raw, y)))
    for level, y in zip(levels, quantiles.T, strict=True):
        np.testing.assert_allclose(loss.cdf(raw, y), level, rtol=1e-8)
        np.testing.assert_allclose((loss.cdf(raw, y + 1e-6) - loss.cdf(raw, y - 1e-6)) / 2e-6, density(y), rtol=1e-4)
        np.testing.assert_allclose((draws <= y[:, None]).mean(1), level, atol=0.012)
    np.testing.assert_allclose(loss.mean(raw), jax.jit(jax.vmap(loss.predict))(raw), rtol=1e-5)
    assert (np.abs(draws.mean(1) - loss.mean(raw)) < 4 * stats.sem(draws, 1)).all()


@pytest.mark.parametrize("loss", DISTRIBUTIONS[:3], ids=lambda loss: type(loss).__name__)
def test_curvature_is_the_fisher_information(loss):
    raw = np.array([0.3, -0.4])
    y = loss.quantile(raw[None], (np.arange(20_000) + 0.5) / 20_000)[0]
    scores = np.asarray(jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(raw, y))
    expected = np.mean(jax.jit(jax.vmap(loss.curvature, (None, 0)))(raw, y), 0)
    drag = 10 if isinstance(loss, losses.Normal) else 1
    np.testing.assert_allclose(expected, (scores**2).mean(0) * [1, drag], rtol=0.01)


def test_a_distribution_refuses_predictions_and_percentages():
    with pytest.raises(ValueError, match="predict_raw"):
        losses.Normal().quantile(REAL, 0.5)
    with pytest.raises(ValueError, match="between 0 and 1"):
        losses.Normal().quantile(np.zeros((3, 2)), [5, 95])


def test_the_log_loss_keeps_its_precision_in_both_tails():
    raw, y = np.array([-40.0, 0, 0, 40]), np.array([0, 0, 1, 1])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(losses.Logistic())))(raw, y)
    np.testing.assert_allclose(values, -special.log_expit(np.abs(raw)), rtol=1e-5)
    np.testing.assert_allclose(slopes, (1 - 2 * y) * special.expit(-np.abs(raw)), rtol=1e-5)


def test_the_negative_binomial_tends_to_poisson():
    y = np.array([0, 1, 5, 40])
    values = jax.jit(jax.vmap(losses.NegativeBinomial(-30.0), (None, 0)))(np.log(6), y)
    np.testing.assert_allclose(values, -stats.poisson.logpmf(y, 6), atol=2e-3)


def test_cox_weights_are_repeated_rows_and_its_scores_may_span_any_range():
    raw, time, event, repeats = 100 * REAL[:9], np.arange(9.0) // 2, GRADES[:9] > 0, np.arange(9) % 3
    value = jax.jit(losses.Cox())(raw, np.c_[time, event], repeats.astype(float))
    raw, time, event = (np.repeat(values, repeats) for values in (raw, time, event))
    terms = [special.logsumexp(raw[time >= time[i]], b=1 / len(raw)) - raw[i] for i in np.flatnonzero(event)]
    assert value == pytest.approx(np.sum(terms) / len(raw), rel=1e-5)


def test_weibull_survival_curves():
    loss, raw, times = losses.AFT("extreme", -0.5), REAL[:3], [0.0, 0.5, 2.0]
    expected = stats.weibull_min.sf([times], 1 / float(loss.scale), scale=np.exp(raw)[:, None])
    np.testing.assert_allclose(loss.survival(raw, times), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (losses.Poisson(), 0 * REAL, "0 in every training row"),
        (losses.Cox(), (POSITIVE, 0 * GRADES), "every training row is censored"),
        (losses.Cox(), POSITIVE, r"\(time, event\)"),
        (losses.Softmax(), GRADES - 1, "class numbers from 0"),
        (losses.Ordinal(), 1000 * GRADES, "from 0 to 255"),
    ],
)
def test_training_targets_with_nothing_to_fit_are_refused(loss, y, message):
    with pytest.raises(ValueError, match=message):
        loss.prepare(y)


@pytest.mark.parametrize(
    ("loss", "y"),
    [(losses.Huber(), np.ones(2)), (losses.Multilabel(), np.ones(2)), (losses.Softmax(), 2), (losses.Ordinal(), 2)],
)
def test_a_loss_that_has_not_seen_its_targets_asks_for_their_size(loss, y):
    with pytest.raises(ValueError, match=r"Pass n_(outputs|classes)="):
        loss(0.0, y)
