"""Each kind of shipped loss, fitted, recovers the process that made the data, in awkward units."""

import numpy as np
import pytest
from scipy import special, stats

import jaxboost
from jaxboost import losses

N = 3000
X = np.random.default_rng(0).integers(0, 2, (N, 2)).astype(float)
SIGNAL = 2 * X[:, 0] - X[:, 1]


@pytest.fixture
def random():
    return np.random.default_rng(1)


def fit(loss, y, **others):
    return jaxboost.fit(X, y, loss=loss, n_estimators=80, learning_rate=0.2, max_leaves=4, **others)


def test_huber_fits_columns_in_different_units_through_outliers(random):
    units = np.array([1e-5, 1e5])
    y = (SIGNAL[:, None] + 0.2 * random.standard_cauchy((N, 2))) * units
    assert np.abs(fit(losses.Huber(), y).predict(X) / units - SIGNAL[:, None]).max() < 0.1


def test_tukey_ignores_outliers_but_not_the_rows_that_ties_outnumber(random):
    truth = 1e4 * X.prod(1)
    y = truth * random.normal(1, 0.05, N) + 1e6 * (random.random(N) < 0.1)
    assert np.abs(fit(losses.Tukey(), y).predict(X) - truth).max() < 200


def test_a_mixture_finds_both_modes_and_their_shares(random):
    upper = random.random(N) < 0.3 + 0.4 * X[:, 0]
    model = fit(losses.GaussianMixture(), 1e-4 * (10 * upper + X[:, 1] + random.normal(size=N)))
    found = model.loss.parameters(model.predict_raw(X))
    np.testing.assert_allclose(found["loc"] * 1e4, np.c_[X[:, 1], X[:, 1] + 10], atol=0.25)
    np.testing.assert_allclose(found["scale"] * 1e4, 1, atol=0.15)
    np.testing.assert_allclose(found["weight"][:, 1], 0.3 + 0.4 * X[:, 0], atol=0.06)


def test_student_learns_its_degrees_of_freedom(random):
    scale = 1e3 * (1 + 2 * X[:, 1])
    model = fit(losses.StudentT(), 1e4 * SIGNAL + scale * random.standard_t(3, N))
    np.testing.assert_allclose(model.loss.parameters(model.predict_raw(X))["scale"], scale, rtol=0.15)
    assert model.loss.df == pytest.approx(3, abs=0.6)


def test_ordinal_learns_its_cut_points(random):
    cuts = np.array([-1.0, 0.0, 2.5])
    model = fit(losses.Ordinal(), np.digitize(SIGNAL + random.logistic(size=N), cuts))
    np.testing.assert_allclose(np.diff(model.loss.cuts), np.diff(cuts), atol=0.2)
    np.testing.assert_allclose(model.predict(X).cumsum(1)[:, :3], special.expit(cuts - SIGNAL[:, None]), atol=0.05)


def test_aft_sees_through_every_kind_of_censoring(random):
    time = 1e3 * np.exp(SIGNAL) * random.weibull(2, N)
    visits = np.array([0, 300, 1000, 3000, 8000, np.inf])
    after, seen = np.searchsorted(visits, time), random.random(N) < 0.2
    model = fit(losses.AFT("extreme"), (np.where(seen, time, visits[after - 1]), np.where(seen, time, visits[after])))
    np.testing.assert_allclose(model.predict(X), stats.weibull_min.median(2, scale=1e3 * np.exp(SIGNAL)), rtol=0.1)
    assert model.loss.scale == pytest.approx(0.5, abs=0.04)


def test_cox_finds_the_hazard_ratios(random):
    time, end = random.exponential(np.exp(-SIGNAL)), random.exponential(2, N)
    raw = fit(losses.Cox(), (np.minimum(time, end).round(2), time < end)).predict_raw(X)
    np.testing.assert_allclose(raw - raw.mean(), SIGNAL - SIGNAL.mean(), atol=0.15)


def test_lambdarank_orders_within_groups_of_uneven_size(random):
    group = np.repeat(np.arange(140), [5] * 100 + [62, 63] * 20)
    generous = group % 2  # a query's own level of grades says nothing about the order within it
    y = np.clip(np.round(SIGNAL + 1 + random.normal(size=N) / 2), 0, 3) + generous
    raw = fit(losses.LambdaRank(), y, group=group).predict(X)
    assert stats.spearmanr(raw, SIGNAL).statistic == pytest.approx(1)
