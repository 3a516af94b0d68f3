"""Each algorithm in Friedman's paper, against scikit-learn or the definition written in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingClassifier
from sklearn.tree import DecisionTreeRegressor

import jaxboost as jb

random = np.random.default_rng(0)
X = random.integers(0, 15, (1500, 4)).astype(float)
SIGNAL = 2 * np.cos(X[:, 0] / 3) + X[:, 1] * X[:, 2] / 60
Y = SIGNAL + random.standard_t(3, len(X))
PLAIN = dict(max_depth=3, min_samples_leaf=1, reg_lambda=0.0)
ONE_TREE = dict(PLAIN, n_estimators=1, learning_rate=1.0)


def squared(raw, y):
    return (raw - y) ** 2


def absolute(raw, y):
    return jnp.abs(raw - y)


def leaves_of(model, output=None):
    leaf = model.apply(X)[:, 0] if output is None else model.apply(X)[:, 0, output]
    return [(leaf == number, model.values[0, output or 0, number]) for number in np.unique(leaf)]


def test_least_squares_with_weights_matches_scikit_learn():
    weight = np.random.default_rng(1).gamma(2, size=len(X))
    settings = dict(n_estimators=8, learning_rate=0.4)
    ours = jb.fit(X, Y, squared, sample_weight=weight, **settings, **PLAIN)
    theirs = GradientBoostingRegressor(max_depth=3, **settings).fit(X, Y, weight)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-4)
    np.testing.assert_allclose(ours.history["train"], theirs.train_score_, rtol=1e-5)


@pytest.mark.parametrize(("solver", "tolerance"), [("newton", 1e-4), ("auto", 1e-2)])
def test_best_first_newton_boosting_matches_scikit_learn(solver, tolerance):
    y, settings = Y > 1, dict(learning_rate=0.3, min_samples_leaf=20)
    plain = dict(n_estimators=6, max_leaves=11, reg_lambda=0.0, leaf_solver=solver)
    ours = jb.fit(X, y, optax.sigmoid_binary_cross_entropy, **plain, **settings)
    theirs = HistGradientBoostingClassifier(max_iter=6, max_leaf_nodes=11, **settings).fit(X, y)
    np.testing.assert_allclose(ours.predict_raw(X), theirs.decision_function(X), atol=tolerance)


def test_lad_starts_at_the_median_and_fits_signs_with_median_leaves():
    model = jb.fit(X, Y, absolute, leaf_solver="line_search", **ONE_TREE)
    assert np.sort(Y)[749] - 1e-5 <= model.start[0] <= np.sort(Y)[750] + 1e-5
    signs = np.where(model.start[0] < Y.astype(np.float32), 1, -1)
    ours = sum(signs[rows].sum() ** 2 / rows.sum() for rows, _ in leaves_of(model))
    assert ours == pytest.approx((DecisionTreeRegressor(max_depth=3).fit(X, signs).predict(X) ** 2).sum(), rel=0.01)
    for rows, value in leaves_of(model):
        low, high = (np.quantile(Y[rows], 0.5, method=side) for side in ("lower", "higher"))
        assert low - 1e-4 <= model.start[0] + value <= high + 1e-4


def test_gradient_boost_scales_a_least_squares_tree_by_one_step():
    model = jb.fit(X, Y, lambda raw, y: jnp.abs(raw - y) ** 1.5, leaf_solver="shared_step", **ONE_TREE)
    residual = Y - model.start[0]
    tree = DecisionTreeRegressor(max_depth=3).fit(X, np.sign(residual) * np.abs(residual) ** 0.5).predict(X)
    step = minimize_scalar(lambda step: (np.abs(residual - step * tree) ** 1.5).sum()).x
    np.testing.assert_allclose(model.predict(X), model.start[0] + step * tree, atol=1e-3)


def test_huber_s_delta_follows_the_residuals_but_history_has_one_yardstick():
    class Huber(jb.Loss):
        delta: float = 1.0

        def __call__(self, raw, y):
            return optax.huber_loss(raw, y, delta=self.delta)

        def adapt(self, raw, y, weight):  # ignores the weights, so it must be spared the padding
            return self.replace(delta=jnp.quantile(jnp.abs(y - raw), 0.9))

    model = jb.fit(X, Y, Huber(), n_estimators=12, **PLAIN)
    assert model.loss.delta == pytest.approx(np.quantile(np.abs(Y - model.first_rounds(11).predict(X)), 0.9), rel=1e-4)
    first = np.quantile(np.abs(Y - model.start[0]), 0.9)
    assert model.history["train"][-1] == pytest.approx(float(Huber(first)(model.predict(X), Y).mean()), rel=1e-4)


def test_newton_leaves_count_reg_lambda_in_rows():
    y, offset = (Y > 1).astype(float), np.random.default_rng(2).normal(size=len(X))
    loss, settings = optax.sigmoid_binary_cross_entropy, ONE_TREE | {"reg_lambda": 30.0}
    model = jb.fit(X, y, loss, offset=offset, leaf_solver="newton", **settings)
    p = expit(model.start[0] + offset)
    assert p.mean() == pytest.approx(y.mean(), rel=1e-5)
    for rows, value in leaves_of(model):
        h = p * (1 - p)
        assert value == pytest.approx((y - p)[rows].sum() / (h[rows].sum() + 30 * h.mean()), rel=1e-4)


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_k_class_newton_leaves(strategy):
    y = np.digitize(Y, [0, 3])
    loss, settings = optax.softmax_cross_entropy_with_integer_labels, ONE_TREE | {"reg_lambda": 100.0}
    model = jb.fit(X, y, loss, n_outputs=3, multi_strategy=strategy, leaf_solver="newton", **settings)
    p = softmax(model.start)
    np.testing.assert_allclose(p, np.bincount(y) / len(y), rtol=1e-3)
    residual, hessian, ridge = np.eye(3)[y] - p, np.diag(p) - np.outer(p, p), np.diag(100 * p * (1 - p))
    if strategy == "one_output_per_tree":
        for rows, value in leaves_of(model, 1):
            assert value == pytest.approx(residual[rows, 1].sum() / ((rows.sum() + 100) * hessian[1, 1]), rel=1e-3)
        return
    leaf = model.apply(X)[:, 0]
    for number in [number for number, count in enumerate(np.bincount(leaf)) if count < 300]:  # else the floor acts
        rows = leaf == number
        expected = np.linalg.solve(rows.sum() * hessian + ridge, residual[rows].sum(0))
        np.testing.assert_allclose(model.values[0, :, number], expected, atol=1e-3)


@pytest.mark.parametrize(("optimizer", "steps"), [(optax.lbfgs(), 20), (optax.adam(0.1), 150)])
def test_optax_optimizers_reach_each_leaf_s_minimum_in_any_units(optimizer, steps):
    def loss(raw, y):
        return 1e-5 * jnp.hypot(raw - y, 1e3)

    model = jb.fit(X, Y * 1e3, loss, leaf_solver=optimizer, leaf_steps=steps, **ONE_TREE)
    for rows, value in leaves_of(model):
        best = minimize_scalar(lambda v, rows=rows: np.hypot(v - Y[rows], 1).sum()).x
        assert (model.start[0] + value) / 1e3 == pytest.approx(best, abs=0.01)


@pytest.mark.parametrize("loss", [squared, absolute])
def test_units_of_the_target_and_the_weights_do_not_matter(loss):
    def predictions(scale, weight):
        weights = np.full(len(X), weight)
        return jb.fit(X, Y * scale, loss, sample_weight=weights, n_estimators=30, **PLAIN).predict(X) / scale

    plain = predictions(1, 1)
    for scale, weight in [(1e7, 1e-9), (1e-7, 1e300)]:
        scaled = predictions(scale, weight)
        assert np.abs(scaled - Y).mean() == pytest.approx(np.abs(plain - Y).mean(), rel=0.01)
        if loss is squared:  # at a kink, rounding flips a row's gradient, and the trees then drift apart
            np.testing.assert_allclose(scaled, plain, atol=1e-3)


@pytest.mark.parametrize(("scale", "shift"), [(1, 1e12), (1e25, 0), (1e80, 0), (1e-25, 0)])
def test_targets_beyond_float32_are_fitted_in_float64(scale, shift):
    plain = jb.fit(X, Y, squared, n_estimators=10, **PLAIN).predict(X)
    model = jb.fit(X, Y * scale + shift, squared, n_estimators=10, **PLAIN)
    assert np.abs((model.predict(X) - shift) / scale - plain).mean() < 0.01
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("flipped", [False, True])
def test_absolute_error_does_not_stall_on_tied_targets(flipped):
    truth = np.maximum(np.round(SIGNAL) - 1, 0) * (-1 if flipped else 1)
    assert np.mean(truth == 0) > 0.5
    model = jb.fit(X, truth, absolute, n_estimators=300, learning_rate=0.1, **PLAIN)
    assert np.abs(model.predict(X) - truth).mean() < 0.3 * np.abs(truth).mean()


def test_a_gradient_that_is_wrong_at_exactly_zero_does_no_harm():
    y = (np.median(SIGNAL + Y) < SIGNAL + Y).astype(float)
    naive = jb.fit(
        X, y, lambda x, y: jnp.maximum(x, 0) - x * y + jnp.log1p(jnp.exp(-jnp.abs(x))), n_estimators=3, **PLAIN
    )
    careful = jb.fit(X, y, jb.losses.Logistic(), n_estimators=3, **PLAIN)
    np.testing.assert_allclose(naive.predict_raw(X), careful.predict_raw(X), atol=1e-3)


def test_steps_stay_in_the_loss_s_domain():
    y = np.exp(SIGNAL) * np.random.default_rng(3).gamma(2, size=len(X))
    model = jb.fit(
        X, y, lambda raw, y: raw - y * jnp.log(raw), n_estimators=40, learning_rate=0.5, subsample=0.7, **PLAIN
    )
    assert model.predict(X).min() > 0 and np.corrcoef(np.log(model.predict(X)), SIGNAL)[0, 1] > 0.85


def test_sampling_takes_the_stated_shares_and_follows_the_seed():
    settings = dict(n_estimators=40, subsample=0.3, colsample_bytree=0.5, **PLAIN)
    model, again, other = (jb.fit(X, Y, squared, random_state=seed, **settings) for seed in (None, None, 1))
    assert model.trees.count.sum(2).mean() == pytest.approx(450, rel=0.03)
    assert (
        max(len(set(column[gain > 0])) for column, gain in zip(model.trees.column, model.trees.gain, strict=True)) == 2
    )
    assert np.array_equal(model.values, again.values) and not np.array_equal(model.values, other.values)


def test_a_rate_for_each_output():
    y = np.stack([Y, Y], 1)
    model = jb.fit(X, y, n_estimators=1, learning_rate=[0.1, 0.4], **PLAIN)
    np.testing.assert_allclose(model.values[0, 1], 4 * model.values[0, 0], rtol=1e-4)


def test_large_data_s_one_program_gives_the_model_that_the_host_does(monkeypatch):
    class Scaled(jb.Loss):
        log_scale: float = jb.learned(0.0)

        def __call__(self, raw, y):
            return jnp.hypot((raw - y) * jnp.exp(-self.log_scale), 1) + self.log_scale

    random = np.random.default_rng(0)
    X = random.normal(size=(300, 3))
    y = X[:, 0] + random.normal(size=300)
    from_the_host = jb.fit(X, y, Scaled(), n_estimators=5, max_depth=2)
    monkeypatch.setattr("jaxboost.boosting.driving._MANY_SCORES", 300)
    as_one_program = jb.fit(X, y, Scaled(), n_estimators=5, max_depth=2)
    np.testing.assert_allclose(as_one_program.predict(X), from_the_host.predict(X), atol=2e-3)
    assert as_one_program.loss.log_scale == pytest.approx(from_the_host.loss.log_scale, abs=1e-3)
