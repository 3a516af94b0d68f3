"""Censored likelihoods against SciPy's, in float32, from the bulk to tails that a float32 `cdf` cannot resolve."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from jaxboost.losses import Likelihood

e = np.exp
CASES = {  # a loss, its scores, and SciPy's distribution for any scores
    "Normal": (Likelihood(dist.Normal), [50.0, 2.0], lambda a, b: stats.norm(a, e(b))),
    "Weibull": (Likelihood(dist.Weibull), [7.0, -0.3], lambda a, b: stats.weibull_min(e(b), scale=e(a))),
    "StudentT": (Likelihood(dist.StudentT, fixed={"loc": 0}), [1.0, 0.5], lambda a, b: stats.t(e(a), scale=e(b))),
    "counts": (Likelihood(dist.Poisson), [4.0], lambda a: stats.poisson(e(a))),
}


def log_mass(truth, lower, upper):
    mass = np.where(truth.cdf(lower) < 0.5, truth.cdf(upper) - truth.cdf(lower), truth.sf(lower) - truth.sf(upper))
    mass[lower == upper] = (truth.pmf if hasattr(truth, "pmf") else truth.pdf)(lower[lower == upper])
    return np.log(mass)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, monkeypatch):
    # NumPyro would take TensorFlow Probability's incomplete beta function, where that happens to be installed.
    monkeypatch.setitem(sys.modules, "tensorflow_probability.substrates.jax.math", None)
    loss, raw, scipys = CASES[name]
    truth, raw = scipys(*raw), np.array(raw)
    low, quarter, middle, high = truth.ppf([0.01, 0.25, 0.5, 0.99])
    least, far, further = truth.ppf(1e-8), truth.isf(1e-7), truth.isf(1e-12)
    narrow = [] if name == "counts" else [(quarter, quarter + 1e-5 * abs(quarter))]
    bulk = [(low, low), (low, middle), (middle, high), (-np.inf, quarter), (high, np.inf), (middle, np.inf), *narrow]
    whole = [(-np.inf, np.inf), (truth.support()[0] - (name == "counts"), middle)]
    tails = [(-np.inf, least), (far, np.inf), (further, np.inf), (far, further)]
    bounds = np.array(bulk + whole + tails, np.float32)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))(raw.squeeze(), tuple(bounds.T))
    gradients = gradients.reshape(len(bounds), -1)

    def expected(raw):
        return -log_mass(scipys(*raw), *bounds.astype(float).T)

    slopes = np.stack([(expected(raw + step) - expected(raw - step)) / 2e-4 for step in 1e-4 * np.eye(len(raw))], 1)
    exact = slice(-len(tails))
    np.testing.assert_allclose(values[exact], expected(raw)[exact], rtol=0.005, atol=0.02)  # a float32 cdf
    np.testing.assert_allclose(gradients[exact], slopes[exact], rtol=0.02, atol=0.01)
    np.testing.assert_allclose(values, expected(raw), rtol=0.02)
    np.testing.assert_allclose(gradients, slopes, rtol=0.05, atol=0.05)


def test_events_are_intervals_with_no_upper_end():
    loss, time, event = Likelihood(dist.LogNormal), np.array([0, 0.5, 2, 900]), np.array([0, 1, 0, 0])
    each = jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))
    values, gradients = each(jnp.zeros(2), {"time": time, "event": event})
    truth = stats.lognorm(1)
    np.testing.assert_allclose(values, -np.where(event, truth.logpdf(time), truth.logsf(time)), rtol=2e-3)
    assert np.isfinite(gradients).all()
