"""Held-out rows are an honest test, and what they choose is right for new rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxboost as jb
from jaxboost.boosting import defaults
from jaxboost.boosting.pacing import Pacing
from jaxboost.training.holdout import held_out_rows, inseparable_rows


def table(n_rows, seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 4))
    return X, 2 * X[:, 0] + np.sin(2 * X[:, 1]), random


X_NEW, SIGNAL_NEW, _ = table(3000, 99)


def error(predicted):
    return np.sqrt(np.mean((predicted - SIGNAL_NEW) ** 2))


@pytest.mark.parametrize("seed", range(4))
def test_copies_stay_in_one_fold(seed):
    X, signal, random = table(400, seed)
    y = random.random(400) < expit(signal - 3)
    times = np.where(y, 6, 1) if seed % 2 else random.integers(1, 4, 400)  # oversampling, or a join
    source = random.permutation(np.repeat(np.arange(400), times))
    masks = held_out_rows(jb.Dataset(X[source], y[source]), seed)
    assert all(not set(source[mask]) & set(source[~mask]) for mask in masks) and len(masks) == 5


@pytest.mark.parametrize("case", ["noisy cells", "exact cells", "attributes of a place"])
def test_rows_that_repeat_by_chance_are_no_copies(case):
    random = np.random.default_rng(0)
    X = random.integers(4, size=(3000, 3))
    if case == "attributes of a place":
        X = random.normal(size=(300, 8))[random.integers(300, size=3000)]
    y = X.sum(1) % 3 if case == "exact cells" else random.random(3000) < 0.05
    assert inseparable_rows(jb.Dataset(X, y)) is None


def test_copies_do_not_make_a_fit_run_on():
    X, signal, random = table(300, 0)
    y = signal + random.normal(0, 2, 300)
    assert error(jb.fit(np.tile(X, (3, 1)), np.tile(y, 3)).predict(X_NEW)) < 1.25 * error(jb.fit(X, y).predict(X_NEW))


@pytest.mark.parametrize("as_field", [False, True])
def test_every_rare_outcome_is_held_out_once(as_field):
    X, signal, random = table(30_000, 0)
    rare = np.isin(np.arange(30_000), random.choice(30_000, 7, replace=False))
    masks = held_out_rows(jb.Dataset(X, {"time": signal, "event": rare} if as_field else rare * signal), 0)
    assert sorted(rare[mask].sum() for mask in masks) == [1, 1, 1, 2, 2]


@pytest.mark.parametrize("size", [1e3, 1e9])
def test_outliers_neither_own_leaves_nor_decide_the_stopping(size):
    X, signal, random = table(800, 1)
    y = signal + random.normal(0, 0.3, 800)
    clean, spoilt = (jb.fit(X, each, jb.losses.Absolute()) for each in (y, np.where(np.arange(800) < 24, size, y)))
    assert error(spoilt.predict(X_NEW)) < 1.25 * error(clean.predict(X_NEW))


class Normal(jb.Loss):
    log_scale: float = jb.learned(0.0)
    slope: float = jb.learned(0.0)

    def __call__(self, raw, y):
        return ((y["y"] - raw - self.slope * y["z"]) * jnp.exp(-self.log_scale)) ** 2 / 2 + self.log_scale


@pytest.mark.parametrize("stopping", ["folds", "eval_set"])
def test_a_learned_scale_is_that_of_new_rows_and_does_not_cut_the_mean_short(stopping):
    def rows(n_rows, seed):
        X, signal, random = table(n_rows, seed)
        z = random.normal(size=n_rows)
        return X, {"y": 50 * (signal + random.normal(0, 0.1, n_rows)) + 7 * z, "z": z}

    (X, y), (X_new, y_new) = rows(400, 2), rows(2000, 3)
    options = {"eval_set": rows(1000, 4), "learning_rate": 0.2} if stopping == "eval_set" else {}
    model = jb.fit(X, y, Normal(), **options)
    spread = np.std(y_new["y"] - model.predict(X_new) - model.loss.slope * y_new["z"])
    assert np.exp(model.loss.log_scale) == pytest.approx(spread, rel=0.3)
    if stopping == "eval_set":
        X_valid, y_valid = options["eval_set"]
        options["eval_set"] = X_valid, y_valid["y"] - 7 * y_valid["z"]
    known_slope = jb.fit(X, y["y"] - 7 * y["z"], **options)
    assert spread < 1.2 * np.std(y_new["y"] - 7 * y_new["z"] - known_slope.predict(X_new))


def test_an_output_that_overfits_early_does_not_stop_the_others(monkeypatch):
    def loss(raw, y):
        return ((y - raw[0]) * jnp.exp(-raw[1])) ** 2 / 2 + raw[1]

    X, signal, random = table(500, 5)
    y = signal + random.normal(0, 0.1, 500)
    paced = error(jb.fit(X, y, loss, n_outputs=2).predict(X_NEW)[:, 0])
    monkeypatch.setattr(Pacing, "steered_by", lambda part, *arguments: Pacing.listed(*arguments))
    assert paced < 0.95 * error(jb.fit(X, y, loss, n_outputs=2).predict(X_NEW)[:, 0])


def test_a_normal_s_scale_is_held_back_until_its_mean_has_settled(monkeypatch):
    X, signal, random = table(500, 5)
    y, y_new = signal + random.normal(0, 0.3, 500), SIGNAL_NEW + random.normal(0, 0.3, len(X_NEW))

    class TracedAfresh(jb.losses.Normal):
        pass

    def held_out_loss():
        model = jb.fit(X, y, TracedAfresh(), n_estimators=100)
        return jax.vmap(model.loss)(model.predict_raw(X_NEW), y_new).mean()

    held_back = held_out_loss()
    monkeypatch.setattr("jaxboost.losses.distributions._drag", jnp.ones_like)
    assert held_back < held_out_loss() - 0.1


def test_a_pilot_that_is_still_improving_goes_on_in_larger_steps(monkeypatch):
    X, signal, _ = table(2500, 6)

    def fitted(paces):
        monkeypatch.setattr(defaults, "PILOT_PACES", np.repeat(paces, [12, 6, 6]))
        return jb.fit(X, signal, folds=[(np.arange(2000), np.arange(2000, 2500))], max_leaves=2)

    cut_short = fitted([1, 1, 1])
    assert error(fitted([1, 4, 9]).predict(X_NEW)) < 0.9 * error(cut_short.predict(X_NEW))


@pytest.mark.parametrize("pilot_rounds", [1, 90, 500, 1000, 1001, 1250])
def test_the_final_steps_go_a_little_further_than_the_pilot(pilot_rounds):
    steps = defaults.final_steps(pilot_rounds)
    assert 1.1 < steps.sum() / defaults.PILOT_PACES[:pilot_rounds].sum() < 1.25 and len(steps) <= 1600


def test_a_given_count_grows_smaller_trees_where_few_rows_have_the_gradient():
    X, signal, random = table(6000, 7)
    claims = random.poisson(0.03 * np.exp(signal / 10)) * random.lognormal(0, 1, 6000)

    def deviance(**settings):
        model = jb.fit(
            X[:3000],
            claims[:3000],
            jb.losses.Tweedie(),
            n_estimators=50,
            eval_set=(X[3000:], claims[3000:]),
            **settings,
        )
        return model.history["valid"][-1], model.settings

    (suited, settings), (plain, _) = deviance(), deviance(max_leaves=16, reg_lambda=1.0)
    assert suited < 0.8 * plain and settings["max_leaves"] == 8 and settings["reg_lambda"] > 100
    assert jb.fit(X[:3000], signal[:3000], n_estimators=1).settings["reg_lambda"] == 1
