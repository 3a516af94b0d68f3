"""A learned coefficient is found wherever its covariate's zero is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb

random = np.random.default_rng(0)
X = random.uniform(size=(2000, 3))
EFFECT = np.sin(4 * X[:, 0]) + X[:, 1]
COVARIATE = random.normal(size=2000) + 0.5 * EFFECT
OUTCOME = EFFECT - 0.7 * COVARIATE + 0.3 * random.normal(size=2000)
COUNT = random.poisson(np.exp(1 + EFFECT - 0.7 * COVARIATE))
SETTINGS = {"n_estimators": 100, "max_leaves": 6}


class Absolute(jb.Loss):
    slope: float = jb.learned(0.0)

    def __call__(self, raw, y):
        return abs(y[0] - raw - self.slope * y[1])


class Poisson(Absolute):
    def __call__(self, raw, y):
        return jnp.exp(raw + self.slope * y[1]) - y[0] * (raw + self.slope * y[1])


class Normal(Absolute):
    n_outputs = 2

    def __call__(self, raw, y):
        return (y[0] - raw[0] - self.slope * y[1]) ** 2 * jnp.exp(-raw[1]) + raw[1]


@pytest.mark.parametrize(("loss", "outcome"), [(Absolute(), OUTCOME), (Poisson(), COUNT), (Normal(), OUTCOME)])
@pytest.mark.parametrize("zero", [0, -5, 2000])
def test_the_coefficient_and_the_loss_do_not_depend_on_the_covariate_s_zero(loss, outcome, zero):
    y = np.stack([outcome, COVARIATE + zero], 1)
    model = jb.fit(X, y, loss, **SETTINGS)
    assert model.loss.slope == pytest.approx(-0.7, abs=0.04)
    of_predictions = float(jax.vmap(model.loss)(model.predict_raw(X), y).mean())
    assert model.history["train"][-1] == pytest.approx(of_predictions, rel=2e-3, abs=2e-3)


def test_held_out_rows_and_jit_leave_it_with_its_scores():
    y = np.stack([OUTCOME, COVARIATE + 50], 1)
    data = jb.Dataset(X, y)
    for model in jb.fit(data, loss=Absolute()), jax.jit(jb.boost)(data, Absolute(), jb.Config(**SETTINGS)):
        assert abs(OUTCOME - model.predict(X) - model.loss.slope * y[:, 1]).mean() < 0.25
