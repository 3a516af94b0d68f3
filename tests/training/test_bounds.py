"""Losses that are undefined past some score."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import jaxboost as jb

random = np.random.default_rng(0)
X, X_NEW = random.normal(size=(2, 6000, 5))


def rate(X):
    return np.exp(2 + X[:, :3].sum(1).clip(-3, 3))


Y, Y_NEW = (random.poisson(rate(each)).astype(float) for each in (X, X_NEW))


def squared_log_error(raw, y):
    return (jnp.log1p(raw) - jnp.log1p(y)) ** 2


@pytest.fixture(scope="module")
def model():
    return jb.fit(X, Y, squared_log_error)


def test_predictions_stay_in_the_domain_and_scores_stay_sums(model):
    raw, predicted = model.predict_raw(X_NEW), model.predict(X_NEW)
    assert raw.min() < -1 < predicted.min()
    np.testing.assert_allclose(model.bounds[:, 0], [model.predict_raw(X).min(), np.inf])
    np.testing.assert_array_equal(predicted, np.maximum(raw, model.bounds[0]))
    explanation = model.explain(X_NEW[raw < -1])
    np.testing.assert_allclose(explanation.base_values + explanation.values.sum(1), raw[raw < -1], atol=1e-6)


def test_held_out_rows_past_the_edge_do_not_end_the_fit(model):
    assert np.isfinite(model.history["held_out"][: model.n_rounds // 2]).all()
    assert squared_log_error(model.predict(X_NEW), Y_NEW).mean() < 2 * squared_log_error(rate(X_NEW), Y_NEW).mean()


def test_bounds_are_traced_saved_and_exported(model, tmp_path):
    expected = model.predict(X_NEW)
    np.testing.assert_allclose(jax.jit(jb.Model.predict)(model, model.encode(X_NEW)), expected, atol=0.01)
    model.save(tmp_path / "model")
    loaded = jb.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(X_NEW), expected)
    session = onnxruntime.InferenceSession(loaded.to_onnx().SerializeToString())
    np.testing.assert_allclose(session.run(["prediction"], {"X": X_NEW})[0], expected, atol=1e-9)
    with pytest.raises(ValueError, match=r"model\.bounds.*link=False"):
        loaded.to_treelite()


def test_each_output_has_its_own_bounds():
    model = jb.fit(X, Y, lambda raw, y: (raw[0] - y) ** 2 + squared_log_error(-raw[1], y), n_outputs=2, n_estimators=60)
    assert np.isfinite(model.bounds).tolist() == [[False, False], [False, True]]
    assert model.predict(X_NEW)[:, 1].max() < 1


@pytest.mark.parametrize(
    ("loss", "y"), [(lambda raw, y: jnp.exp(raw) - y * raw, Y), (squared_log_error, 500 + 10 * X[:, 0])]
)
def test_no_bounds_are_set_where_no_edge_is_near(loss, y):
    assert jb.fit(X, y, loss, n_estimators=100).bounds is None
