"""`Masked` against the same losses on each column's own rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.losses import Cox, Huber, Logistic, Masked, Normal, Poisson, Softmax, Squared
from tests.forests import random_model

random = np.random.default_rng(0)
X = random.uniform(size=(600, 2))
missing = random.random((600, 2)) < [0.2, 0.6]
AMOUNTS = np.where(missing, np.nan, (X + random.normal(0, 0.05, (600, 2))) * [1, 1000])
LABELS = np.where(missing, np.nan, np.floor(X * [2, 3]))


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (Squared(n_outputs=2), AMOUNTS),
        (Normal(), AMOUNTS),
        (Poisson(), LABELS),
        (Softmax(), LABELS),
        ([Logistic(), Normal()], LABELS),
        (lambda raw, y: jnp.mean(abs(raw - y)), AMOUNTS),
    ],
)
def test_it_is_the_sum_over_the_entries_that_are_there(loss, y):
    masked = Masked(loss).prepare(y)
    raw = np.random.default_rng(1).normal(size=(600, masked.n_outputs)).astype(np.float32)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(masked)))(raw, y)
    expected, first = 0, 0
    for column, own in zip(y.T, masked.loss, strict=True):
        outputs = slice(first, first := first + (getattr(own, "n_outputs", None) or 1))
        expected += np.where(np.isnan(column), 0, jax.jit(jax.vmap(own))(raw[:, outputs].squeeze(), column))
        assert not np.asarray(gradients)[np.isnan(column), outputs].any()
    np.testing.assert_allclose(values, expected, 1e-5)
    assert np.isfinite(gradients).all()


def test_each_column_is_fitted_as_if_alone():
    settings = {"n_estimators": 20, "max_depth": 2, "learning_rate": 0.3, "reg_lambda": 0}
    model = jb.fit(X, AMOUNTS, Masked(Huber()), **settings)
    for column, seen in enumerate(~missing.T):
        alone = jb.fit(X, np.nan_to_num(AMOUNTS[:, column]), Huber(), sample_weight=seen, **settings)
        assert model.loss.loss[column].delta == pytest.approx(alone.loss.delta, rel=0.15)
        assert np.abs(model.predict(X)[:, column] - alone.predict(X)).mean() < alone.loss.delta / 3


def test_shipped_losses_in_it_are_saved_whole(tmp_path):
    loss = Masked([Logistic(), Normal()]).prepare(LABELS)
    random_model(X, 3, 3, loss=loss).save(tmp_path / "model")
    model = jb.load(tmp_path / "model")
    raw = model.predict_raw(X)
    np.testing.assert_allclose(model.predict(X), np.stack([1 / (1 + np.exp(-raw[:, 0])), raw[:, 1]], 1))
    assert model.output_names == ["y[0]", "loc[1]", "scale[1]"]
    assert model.loss.loss[1].min_scale == pytest.approx(loss.loss[1].min_scale)


def test_your_own_loss_in_it_is_given_back_to_load(tmp_path):
    class Scaled(jb.Loss):
        scale: float = 1.0

        def __call__(self, raw, y):
            return (self.scale * raw - y) ** 2

        def predict(self, raw):
            return self.scale * raw

    random_model(X, 2, 2, loss=Masked([Scaled(2.0), Scaled(3.0)]).prepare(AMOUNTS)).save(tmp_path / "model")
    model = jb.load(tmp_path / "model", loss=Masked(Scaled()))
    np.testing.assert_allclose(model.predict(X), model.predict_raw(X) * [2, 3])


@pytest.mark.parametrize(
    ("y", "loss", "message"),
    [
        (AMOUNTS, Squared(), f"Masked.*row {missing.any(1).argmax()}"),
        (AMOUNTS, lambda raw, y: jnp.sum((raw - y) ** 2), "Masked"),
        (AMOUNTS * [1, np.inf], Masked(Squared()), "infinite"),
        (AMOUNTS * [1, np.nan], Masked(Squared()), "Column 1 of y is NaN in every"),
        (X[:, 0], Masked(Squared()), r"\(rows, columns\)"),
        (LABELS, Masked(Logistic()), f"Column 1.*The first is row {(LABELS[:, 1] == 2).argmax()}"),
        (LABELS, Masked([Logistic()]), "losses for 1 columns"),
        (AMOUNTS, Masked(lambda raw, y: jnp.sum(np.array([1, 5]) * (raw - y) ** 2)), "whole row"),
        (AMOUNTS, Masked(lambda raw, y: jnp.sqrt(jnp.sum((raw - y) ** 2))), "whole row"),
    ],
)
def test_mistakes_are_named(y, loss, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(X, y, loss)


def test_a_loss_on_many_rows_is_refused():
    with pytest.raises(TypeError, match="Cox"):
        Masked(Cox())
