"""Prediction as a JAX function, exact and smooth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from tests import links
from tests.forests import KINDS, Linked, odd_rows, random_model, reloaded, table, with_domain

NUMBERS = np.random.default_rng(0).normal(size=(600, 3)).astype(np.float32)


@pytest.mark.parametrize("kind", KINDS)
def test_jit_with_categories(kind):
    model, rows = random_model(table(False), *KINDS[kind]), odd_rows(table(False))
    model = model.replace(link="sigmoid" if model.n_outputs == 1 else "softmax")
    offset = np.linspace(-1, 1, len(rows))
    inside, leaves = jax.jit(lambda m, X, o: (m.predict(X, offset=o), m.apply(X)))(model, model.encode(rows), offset)
    np.testing.assert_allclose(inside, model.predict(rows, offset=offset), atol=1e-5)
    np.testing.assert_array_equal(leaves, model.apply(rows))


def test_encoded_rows_get_the_same_bins():
    model, rows = random_model(table()), odd_rows(table())
    encoded = model.encode(rows)
    np.testing.assert_array_equal(model.bin(encoded), model.bin(rows))
    with jax.enable_x64():
        np.testing.assert_array_equal(jax.jit(model.bin)(encoded), model.bin(rows))
    with pytest.raises(ValueError, match=r"model\.encode"):
        jax.jit(model.predict_raw)(encoded.values)


def test_integer_categories_need_no_encoding():
    X = np.c_[NUMBERS[:, 0], np.resize([9, 2, 2, 500, np.nan], 600)].astype(np.float32)
    model, rows = random_model(X, categorical=[1]), np.r_[X, np.float32([[0, 0], [0, 2.5], [0, -1], [0, np.inf]])]
    np.testing.assert_array_equal(jax.jit(model.bin)(rows), model.bin(rows))


def test_vmap_over_rows_and_models_and_scan():
    models = [random_model(NUMBERS, seed=seed) for seed in range(2)]
    expected = np.stack([model.predict_raw(NUMBERS) for model in models])
    stacked = jax.tree.map(lambda *each: np.stack(each), *models)
    np.testing.assert_allclose(jax.vmap(lambda m: m.predict_raw(NUMBERS))(stacked), expected, atol=1e-5)
    by_row = jax.jit(jax.vmap(lambda x: models[0].predict_raw(x[None])[0]))(NUMBERS)
    np.testing.assert_allclose(by_row, expected[0], atol=1e-5)
    _, scanned = jax.lax.scan(lambda _, X: (None, models[0].predict_raw(X)), None, NUMBERS.reshape(6, 100, 3))
    np.testing.assert_allclose(scanned.ravel(), expected[0], atol=1e-5)


def test_grad_reaches_leaves_and_offsets_but_not_inputs():
    model = random_model(NUMBERS)

    def total(values, offset, X):
        return model.replace(values=values).predict_raw(X, offset=offset).sum()

    to_values, to_offset, to_X = jax.jit(jax.grad(total, (0, 1, 2)))(model.values, np.zeros(600), NUMBERS)
    np.testing.assert_array_equal(to_values, model.trees.count)
    assert (to_offset == 1).all() and not to_X.any()
    with pytest.raises(ValueError, match="offset has shape"):
        jax.grad(total, 1)(model.values, np.zeros(300), NUMBERS)


@pytest.mark.parametrize("smooth", [None, 0.05])
def test_export_with_any_number_of_rows(smooth):
    model, rows = random_model(table(False), 3, 3).replace(link="softmax"), odd_rows(table(False))
    (n_rows,) = jax.export.symbolic_shape("rows")
    shapes = jax.ShapeDtypeStruct((n_rows, 5), np.float32), jax.ShapeDtypeStruct((n_rows,), np.float32)
    function = jax.jit(lambda matrix, offset: model.predict(jb.Encoded(matrix), offset=offset, smooth=smooth))
    restored = jax.export.deserialize(jax.export.export(function)(*shapes).serialize())
    for n in (1, 120):
        found = restored.call(model.encode(rows[:n]).values.astype(np.float32), np.ones(n, np.float32))
        np.testing.assert_allclose(found, model.predict(rows[:n], smooth=smooth), atol=1e-4)


def test_a_loaded_model_without_its_loss(tmp_path):
    model = random_model(NUMBERS, loss=Linked(jnp.exp))
    loaded = reloaded(model, tmp_path)
    np.testing.assert_allclose(jax.jit(jb.Model.predict_raw)(loaded, NUMBERS), model.predict_raw(NUMBERS), atol=1e-5)
    for predict in (jb.Model.predict, jax.jit(jb.Model.predict)):
        with pytest.raises(ValueError, match="inverse link of the loss Linked"):
            predict(loaded, NUMBERS)


def test_one_model_predicts_in_both_precisions():
    class Scaled(jb.Loss):
        scale: np.ndarray

        def predict(self, raw):
            return raw * self.scale

    model = random_model(NUMBERS, 3, 3, loss=Scaled(np.array([0.1, 0.2, 0.3])))
    inside = jax.jit(lambda X: model.predict(X))
    np.testing.assert_allclose(inside(NUMBERS), model.predict(NUMBERS), atol=1e-5)
    np.testing.assert_array_equal(model.predict(NUMBERS), model.predict_raw(NUMBERS) * [0.1, 0.2, 0.3])


@pytest.mark.parametrize("link", [jax.nn.sigmoid, jnp.exp, jax.nn.softmax])
def test_common_links_match_jax_far_into_the_tails(link):
    raw = np.array([[-800, -40, 0], [800, 40, 1e-9], [np.nan, 1, 2]])
    with jax.enable_x64():
        expected = np.asarray(link(raw.copy()))
    np.testing.assert_allclose(random_model(NUMBERS, 3, loss=Linked(link)).apply_link(raw), expected, rtol=1e-14)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("link", [None, lambda raw: (raw > 0) * raw * np.float32(2), links.needs_xla])
def test_strict_promotion_changes_nothing(link, x64):
    model = with_domain(random_model(table(False), 3, 3, directed=True, loss=link and Linked(link)))
    model = model.replace(values=model.values.astype(np.float32), bounds=np.array([[0, 0, 3], [9, 4, 6]], np.float32))
    rows, offset = model.encode(odd_rows(table(False))), np.arange(120)

    def predictions(model, rows, offset):
        return model.predict(rows, offset=offset), model.predict_raw(rows, smooth=0.1), model.apply(rows), model.start

    def results(model):
        inspected = model.explain(rows).values, model.partial_dependence(0, rows, link=True, resolution=2).values
        return *predictions(model, rows, offset), *inspected

    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found, traced = results(model.replace()), jax.eval_shape(predictions, model, rows, offset)
    np.testing.assert_equal(found, results(model))
    assert [each.shape for each in traced] == [each.shape for each in found[:4]]


def test_new_numbers_of_rows_compile_nothing(caplog):
    model = random_model(table(False), 3, 3, loss=Linked(lambda raw: jnp.exp(raw) / jnp.exp(raw).sum()))
    rows = table(False).iloc[np.arange(2100) % 1500]
    model.predict(rows[:2], smooth=0.1)
    with jax.log_compiles():
        for n in (0, 1, 700, 2100):
            raw = model.predict_raw(model.encode(rows[:n]))
            np.testing.assert_allclose(model.predict(rows[:n]), np.exp(raw) / np.exp(raw).sum(1, keepdims=True))
            assert model.predict(rows[:n], smooth=0.2).shape == (n, 3)
    assert not caplog.records or jb.kernels.library() is None


@pytest.mark.parametrize("kind", KINDS)
def test_smooth_tends_to_exact(kind):
    model, rows = random_model(table(False), *KINDS[kind]), odd_rows(table(False))
    rows.loc[10:20, "whole"] = 2.5  # on a threshold
    exact = model.predict_raw(rows)
    errors = [np.abs(model.predict_raw(rows, smooth=width) - exact).mean() for width in (0.3, 0.03, 0.003, 1e-10, 0)]
    assert errors[0] > errors[1] > errors[2] and max(errors[3:]) < 1e-12


def test_smooth_is_the_mean_over_blurred_rows():
    X = np.random.default_rng(0).permuted(np.tile(np.arange(255.0)[:, None], 2), axis=0)
    model, rng = random_model(X, n_leaves=20), np.random.default_rng(1)
    for row in X[:4]:
        blurred = row + 255 * rng.logistic(scale=0.1 * np.sqrt(3) / np.pi, size=(40_000, 2))
        scores = model.predict_raw(blurred)
        assert model.predict_raw(row[None], smooth=0.1)[0] == pytest.approx(scores.mean(), abs=4 * scores.std() / 200)


def test_smooth_gradients_match_differences_and_are_finite():
    model, rows = random_model(table(False)), odd_rows(table(False))
    matrix = model.encode(rows).values
    gradient = jax.jit(jax.grad(lambda m, w: model.predict_raw(jb.Encoded(m), smooth=w).sum(), (0, 1)))
    for width in (0.0, 1e-6, 0.05):
        to_rows, to_width = gradient(matrix, width)
        assert np.isfinite(to_rows).all() and np.isfinite(to_width)
    for column in range(2):
        step = 1e-6 * (np.arange(5) == column)
        above, below = (model.predict_raw(jb.Encoded(matrix + d), smooth=0.05) for d in (step, -step))
        assert np.abs(above - below).max() > 0
        np.testing.assert_allclose(to_rows[:, column], (above - below) / 2e-6, atol=2e-3, rtol=1e-3)
    assert not to_rows[:, 2:].any()


def test_smooth_gradients_recover_slopes_in_any_units():
    rng = np.random.default_rng(0)
    Z = rng.uniform(-1, 1, size=(3000, 2))
    units = np.array([1e-4, 1e5])
    model = jb.fit(Z * units, Z[:, 0] ** 2 + 2 * Z[:, 1], n_estimators=100, max_depth=3, monotone_constraints=[0, 1])
    inner = 0.7 * Z[:300]
    slopes = jax.jit(jax.grad(lambda X: model.predict_raw(X, smooth=0.05).sum()))(inner * units) * units
    assert np.abs(slopes - np.c_[2 * inner[:, 0], np.full(300, 2)]).mean(0).max() < 0.15
    assert slopes[:, 1].min() > 0


@pytest.mark.parametrize("width", [-0.1, 2, True, "wide", [0.1], np.nan])
def test_a_width_must_be_a_share(width):
    with pytest.raises(ValueError, match="smooth must be"):
        random_model(NUMBERS).predict_raw(NUMBERS, smooth=width)
