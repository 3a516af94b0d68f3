"""Training under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxboost as jb
from tests.compilations import compilations

random = np.random.default_rng(0)
X, X_VALID = random.normal(size=(2, 401, 3))
Y, Y_VALID = (np.sin(2 * x[:, 0]) + x[:, 1] + 0.3 * random.standard_t(4, 401) for x in (X, X_VALID))
SMALL = dict(n_estimators=4, max_depth=2, min_samples_leaf=30)


class Smooth(jb.Loss):
    scale: float = 1.0

    def __call__(self, raw, y):
        return jnp.hypot(raw - y, self.scale)


class Cauchy(Smooth):
    def __call__(self, raw, y):
        return jnp.log1p(((raw - y) / self.scale) ** 2)


class Kinked(Smooth):
    def __call__(self, raw, y):
        return jnp.maximum(0.7137 * self.scale * (y - raw), 0.3 * (raw - y))


class Normal(Smooth):
    n_outputs = 2

    def __call__(self, raw, y):
        return ((raw[0] - y) * jnp.exp(-raw[1])) ** 2 / 2 + self.scale * raw[1]


def validation_loss(model):
    return jnp.mean((model.predict_raw(X_VALID).reshape(401, -1) - Y_VALID[:, None].copy()) ** 2)


@pytest.mark.parametrize(
    ("loss", "solver"),
    [(Smooth, "auto"), (Cauchy, "auto"), (Cauchy, "shared_step"), (Kinked, "line_search"), (Normal, "line_search")],
)
def test_gradients_through_training_match_finite_differences(loss, solver):
    with jax.enable_x64():
        data, nudge = jb.Dataset(X, Y), np.random.default_rng(1).normal(size=(2, 401))

        def outcome(t):
            config = jb.Config(learning_rate=0.4 + t[0], reg_lambda=5 + 10 * t[1], leaf_solver=solver, **SMALL)
            changed = data.replace(sample_weight=1 + t[2] * nudge[0], y=Y.copy() + t[3] * nudge[1])
            return validation_loss(jb.boost(changed, loss(1 + t[4]), config))

        both = jax.jit(jax.value_and_grad(outcome))
        numeric = [(both(step)[0] - both(-step)[0]) / 2e-6 for step in 1e-6 * np.eye(5)]
        np.testing.assert_allclose(both(np.zeros(5))[1], numeric, rtol=0.01, atol=2e-5)
        assert np.count_nonzero(np.abs(numeric) > 1e-3) >= 3


def test_a_loss_may_close_over_a_traced_value():
    data, config = jb.Dataset(X, Y), jb.Config(**SMALL)
    slope = jax.grad(lambda shift: jb.boost(data, lambda raw, y: (raw - y - shift) ** 2, config).predict(X).mean())
    assert slope(0.0) == pytest.approx(1, rel=1e-3)


def test_a_sweep_compiles_once_and_matches_separate_fits():
    data = jb.Dataset(X, Y)

    def outcome(rate, seed, loss, weight):
        config = jb.Config(learning_rate=rate, reg_lambda=10 * rate, subsample=0.8, random_state=seed, **SMALL)
        return validation_loss(jb.boost(data.replace(sample_weight=weight), loss, config))

    rates, seeds, scales = np.array([0.1, 0.3, 0.6]), np.arange(3), np.array([0.5, 1.0, 2.0])
    weights = np.random.default_rng(2).poisson(1, (3, 401)).astype(float)
    with compilations() as compiled:
        together = jax.jit(jax.vmap(outcome))(rates, seeds, Smooth(scales), weights)
    assert len(compiled) == 1
    apart = [outcome(rates[i], i, Smooth(scales[i]), weights[i]) for i in range(3)]
    np.testing.assert_allclose(together, apart, rtol=1e-4)


def test_fit_boost_and_steps_in_a_scan_agree():
    data, config = jb.Dataset(X, Y), jb.Config(**SMALL)
    fitted, boosted = jb.fit(X, Y, Smooth(), **SMALL), jb.boost(data, Smooth(), config)
    state, infos = jax.lax.scan(lambda state, _: jb.step(state, data), jb.init(data, Smooth(), config), length=4)
    for model in (boosted, state.model(infos)):
        np.testing.assert_allclose(model.predict(X), fitted.predict(X), atol=1e-5)
        np.testing.assert_allclose(model.history["train"], fitted.history["train"], rtol=1e-5)
    np.testing.assert_allclose(state.raw, fitted.predict(X), atol=1e-5)
    assert infos.loss[-1] == pytest.approx(np.hypot(np.asarray(state.raw) - Y, 1).mean(), rel=1e-5)


def test_trees_and_a_linear_part_train_in_turn_without_recompiling():
    truth = 2.0 * (X[:, 0] > 0) + 1.5 * X[:, 1]
    data = jb.Dataset(X[:, :1], {"y": truth, "z": X[:, 1]})

    def loss_with(slope):
        return lambda raw, y: (raw + slope * y["z"] - y["y"]) ** 2

    slope, counts = jnp.float32(0), []
    state = jb.init(data, loss_with(slope), jb.Config(max_depth=2, learning_rate=0.5))
    improve = jax.jit(
        lambda s, raw: s - 0.3 * jax.grad(lambda s: loss_with(s)(raw, {"y": truth, "z": X[:, 1]}).mean())(s)
    )
    for _ in range(25):
        with compilations() as compiled:
            state, _ = jb.step(state.with_loss(loss_with(slope), data), data)
            slope = improve(slope, state.raw)
        counts.append(len(compiled))
    assert slope == pytest.approx(1.5, abs=0.05) and not any(counts[2:])


def test_refit_reaches_the_least_squares_leaves():
    model = jb.fit(X, Y, Smooth(), **SMALL)
    design = np.concatenate([np.eye(4)[leaf] for leaf in model.apply(X).T], axis=1)
    best = design @ np.linalg.lstsq(design, Y + 5)[0]
    np.testing.assert_allclose(jb.refit(model, X, Y + 5, jb.losses.Squared(), steps=100).predict(X), best, atol=0.02)
    with compilations() as compiled:
        jb.refit(model, X, Y + 4, jb.losses.Squared(), steps=100)
    assert not compiled
    by_adam = jb.refit(model, X, Y, optimizer=optax.adam(0.05))
    assert Smooth()(by_adam.predict(X), Y).mean() < model.history["train"][-1] - 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: jb.fit(X, Y * t), "jaxboost.boost"),
        (lambda t: jb.Dataset(X * t, Y), "data.replace"),
        (lambda t: jb.Config(max_depth=t), "max_depth fixes the shape"),
        (lambda t: jb.boost(jb.Dataset(X, Y), Smooth(), jb.Config(learning_rate=t)), "integer n_estimators"),
    ],
)
def test_what_cannot_be_transformed_says_what_to_use(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.jit(call)(2.0)


def test_a_dataset_made_inside_jit_from_constants_works():
    outcome = jax.jit(
        lambda rate: validation_loss(jb.boost(jb.Dataset(X, Y), Smooth(), jb.Config(learning_rate=rate, **SMALL)))
    )
    assert outcome(0.5) < outcome(0.05)
