"""Losses that use the rest of JAX: solvers, random keys and networks."""

import functools

import diffrax
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest
from flax import linen

import jaxboost as jb
from jaxboost.compiler.tracing import trace
from jaxboost.training.run import MOST_ROUNDS_AT_ONCE, Run

random = np.random.default_rng(0)
X, Z = random.uniform(size=(600, 2)), random.normal(size=(600, 3))
STEP = 1.0 * (X[:, 0] > 0.5)
HYBRID_Y = {"y": 2 * STEP + np.sin(Z[:, 0] + Z[:, 1]) + random.normal(0, 0.3, 600), "z": Z}
FEW = {"n_estimators": 6, "learning_rate": 0.5, "max_leaves": 4}


def by_loop(raw):
    square = jnp.exp(2 * raw)
    return jax.lax.while_loop(lambda r: abs(r * r - square) > 1e-5 * square, lambda r: (r + square / r) / 2, square)


@jax.custom_vjp
def by_host(raw):
    return jax.pure_callback(np.exp, raw, raw, vmap_method="broadcast_all")


by_host.defvjp(
    lambda raw: (jax.pure_callback(np.exp, raw, raw, vmap_method="broadcast_all"),) * 2, lambda v, g: (v * g,)
)


def by_ode(raw):
    term = diffrax.ODETerm(lambda t, level, rate: rate * level)
    return diffrax.diffeqsolve(term, diffrax.Bosh3(), 0, 1, 0.125, 1.0, raw, max_steps=8).ys[0]


def by_root(raw, max_steps=12):
    solver = optimistix.Newton(1e-4, 1e-4)
    return optimistix.root_find(lambda x, raw: x**3 - jnp.exp(3 * raw), solver, 2.0, raw, max_steps=max_steps).value


@pytest.mark.parametrize(
    ("exp", "solver"),
    [
        (by_loop, "newton"),
        (by_loop, optax.lbfgs()),
        (by_host, "line_search"),
        (by_ode, "auto"),
    ],
)
def test_code_with_one_derivative_fits_as_its_closed_form_does(exp, solver):
    model = jb.fit(
        X, np.exp(STEP), lambda raw, y: (exp(raw) - y) ** 2, leaf_solver=solver, **FEW | {"n_estimators": 12}
    )
    assert np.abs(model.predict_raw(X) - STEP).mean() < 0.02


def test_a_solve_that_fails_at_some_of_the_scores_tried():
    def loss(raw, y):
        return (by_root(raw[0]) - y[0]) ** 2 + (raw[1] - y[1]) ** 2

    model = jb.fit(X, np.c_[np.exp(STEP), STEP], loss, n_outputs=2, **FEW | {"n_estimators": 12})
    assert np.abs(model.predict_raw(X).T - STEP).mean() < 0.02


def test_refit_needs_no_reverse_mode():
    model = jb.fit(X, STEP, **FEW)
    refitted = jb.refit(model, X, np.exp(1 - STEP), lambda raw, y: (by_loop(raw) - y) ** 2, steps=20)
    assert np.abs(refitted.predict_raw(X) - (1 - STEP)).mean() < 0.02


def test_a_failed_solve_is_nan_in_its_own_row_even_inside_a_loop():
    def twice(raw):
        return jax.lax.scan(lambda total, _: (total + by_root(raw), None), 0 * raw, length=2)[0]

    np.testing.assert_allclose(jax.vmap(trace(twice, np.float32(0)))(jnp.array([0.0, 9.0])), [2, np.nan], rtol=1e-4)


def test_keys_differ_by_row_round_and_seed_but_not_in_the_history():
    def noise(raw, y, key):
        return (raw - jax.random.normal(key)) ** 2

    rows, settings = np.arange(200.0)[:, None], {"n_estimators": 3, "learning_rate": 1.0, "max_leaves": 200}
    settings |= {"min_samples_leaf": 1, "reg_lambda": 0.0, "subsample": 1.0, "max_depth": None}
    model, again, other = (jb.fit(rows, rows[:, 0], noise, random_state=seed, **settings) for seed in (0, 0, 1))
    np.testing.assert_array_equal(model.values, again.values)
    # Each round's scores are that round's draws.
    draws = [model.first_rounds(n).predict_raw(rows) for n in (1, 2, 3)] + [other.predict_raw(rows)]
    np.testing.assert_allclose(np.cov(draws), np.eye(4), atol=0.3)
    still = jb.fit(rows, rows[:, 0], noise, eval_set=(rows, rows[:, 0]), **settings | {"learning_rate": 1e-9})
    assert np.ptp(still.history["valid"]) < 1e-6


class NoisyGroups(jb.GroupLoss):
    def __call__(self, raw, y, mask, key):
        return jnp.mean((raw - y + 0.05 * jax.random.normal(key, raw.shape)) ** 2, where=mask)


class NoisyBatch(jb.BatchLoss):
    def __call__(self, raw, y, weight, *, key=None):
        return jnp.average((raw - y + 0.05 * jax.random.normal(key, raw.shape)) ** 2, weights=weight)


def by_name(raw, y, key="y"):
    return (raw - y[key]) ** 2


def with_noise(raw, y, key):
    return (raw - y + 0.01 * jax.random.normal(key)) ** 2


@pytest.mark.parametrize(
    ("loss", "y", "group"),
    [
        (NoisyGroups(), STEP, np.arange(600) // 4),
        (NoisyBatch(), STEP, None),
        (by_name, {"y": STEP}, None),
        (functools.partial(with_noise, key=jax.random.key(0)), STEP, None),
    ],
)
def test_every_kind_of_loss_may_take_a_key_and_one_with_a_value_keeps_it(loss, y, group):
    assert np.abs(jb.fit(X, y, loss, group=group, **FEW).predict(X) - STEP).mean() < 0.04


def test_a_typed_key_as_a_field_adapts_and_is_saved(tmp_path):
    class Noisy(jb.Loss):
        key: jax.Array

        def __call__(self, raw, y):
            return with_noise(raw, y, self.key)

        def adapt(self, raw, y, weight, key):
            return self.replace(key=key)

    loss = Noisy(jax.random.key(0))
    assert jb.check_loss(loss, STEP)
    model = jb.fit(X, STEP, loss, **FEW)
    model.save(tmp_path / "model")
    assert jb.load(tmp_path / "model", loss=loss).loss.key == model.loss.key != loss.key


ADAM = optax.adam(0.05)


class Hybrid(jb.Loss):
    net: equinox.Module = jb.learned(optimizer=ADAM, steps=2)

    def __call__(self, raw, y):
        return (raw + self.net(y["z"]) - y["y"]) ** 2


def network():
    mlp = equinox.nn.MLP(3, "scalar", 8, 1, jnp.tanh, key=jax.random.key(0))
    return equinox.nn.Sequential([equinox.nn.Dropout(0.5, inference=True), mlp])


def test_a_network_takes_the_steps_of_a_loop_written_by_hand():
    weight = np.where(np.arange(600) % 3, 1 + X[:, 1], 0)
    spoiled = HYBRID_Y | {"z": np.where(weight[:, None] > 0, Z, np.nan)}
    model = jb.boost(jb.Dataset(X, spoiled, sample_weight=weight), Hybrid(network()), jb.Config(**FEW))

    @equinox.filter_jit
    def step(net, state, raw):
        def loss(net):
            return jnp.average((raw + jax.vmap(net)(Z) - HYBRID_Y["y"]) ** 2, weights=weight)

        updates, state = ADAM.update(equinox.filter_grad(loss)(net), state)
        return equinox.apply_updates(net, updates), state

    net, state = network(), ADAM.init(equinox.filter(network(), equinox.is_array))
    for n_rounds in np.arange(1, 7).repeat(2):
        net, state = step(net, state, model.first_rounds(n_rounds).predict_raw(X))
    passed_through_jit = jax.jit(lambda model: jax.vmap(model.loss.net)(Z))(model)
    np.testing.assert_allclose(passed_through_jit, jax.vmap(net)(Z), atol=1e-3)


def test_a_network_stops_with_the_trees_resumes_and_is_saved(tmp_path, monkeypatch):
    new = X[400:], jax.tree.map(lambda values: values[400:], HYBRID_Y)
    old = X[:400], jax.tree.map(lambda values: values[:400], HYBRID_Y)
    settings = {"loss": Hybrid(network()), "eval_set": new, "learning_rate": 0.3}
    kept, advance = [], Run.advance
    monkeypatch.setattr(Run, "advance", lambda run, count: (advance(run, count), kept.append(len(run.fields)))[0])
    model = jb.fit(*old, early_stopping_rounds=60, **settings)
    assert max(kept) <= MOST_ROUNDS_AT_ONCE + 2
    model.save(tmp_path / "model")
    loaded = jb.load(tmp_path / "model", loss=Hybrid(network()))
    errors = loaded.predict_raw(new[0]) + jax.vmap(loaded.loss.net)(new[1]["z"]) - new[1]["y"]
    assert np.mean(errors**2) == pytest.approx(model.history["valid"].min(), rel=1e-4)

    def interrupt(progress):
        if progress.round == model.n_rounds + 3:
            raise KeyboardInterrupt

    monkeypatch.setattr("jaxboost.training.checkpoint.Checkpoint.due", True)
    settings |= {"early_stopping_rounds": 60, "checkpoint": tmp_path / "checkpoint"}
    with pytest.raises(KeyboardInterrupt):
        jb.fit(*old, callbacks=[interrupt], **settings)
    assert equinox.tree_equal(jb.fit(*old, **settings).loss.net, model.loss.net)


def test_trees_wait_for_a_slow_network_and_do_not_fit_what_it_will_explain():
    class Slow(jb.Loss):
        slopes: jax.Array = jb.learned(np.zeros(3), optimizer=optax.sgd(0.01))

        def __call__(self, raw, y):
            return (raw + y["z"] @ self.slopes - y["y"]) ** 2

    y, folds = {"y": STEP + Z.sum(1) + Z[::-1, 0] / 3, "z": Z}, [(np.arange(450), np.arange(450, 600))]
    paced, steady = (jb.fit(X, y, Slow(), folds=folds, learning_rate=rate) for rate in ("auto", 0.1))
    assert np.nanmin(paced.history["held_out"]) < 0.9 * np.nanmin(steady.history["held_out"])
    assert paced.settings["max_cuts"] == 256


def test_a_linen_module_and_several_optimizers_beside_a_newton_field():
    class Additive(jb.Loss):
        first: float = jb.learned(0.0, optimizer=optax.noisy_sgd(0.05, eta=1e-9, key=jax.random.key(0)))
        second: dict = jb.learned(linen.Dense(1).init(jax.random.key(0), np.zeros(1)), optimizer=optax.sgd(0.05))
        third: float = jb.learned(0.0)
        layer: linen.Module = linen.Dense(1)

        def __call__(self, raw, y):
            z = y["z"]
            total = self.first * z[0] + self.layer.apply(self.second, z[1:2])[0] + self.third * z[2]
            return (raw + total - y["y"]) ** 2

    fitted = jb.fit(
        X, {"y": STEP + Z @ [1, 2, 3], "z": Z}, Additive(), n_estimators=90, learning_rate=0.1, max_leaves=2
    ).loss
    np.testing.assert_allclose(
        [fitted.first, fitted.second["params"]["kernel"][0, 0], fitted.third], [1, 2, 3], atol=0.03
    )


def test_an_nnx_module():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX
    net = nnx.Sequential(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), jnp.squeeze)
    model = jb.fit(X, {"y": STEP + Z @ [1, 0, -1], "z": Z}, Hybrid(net), n_estimators=90, max_leaves=2)
    np.testing.assert_allclose(model.loss.net.layers[0].kernel[:, 0], [1, 0, -1], atol=0.03)


@pytest.mark.parametrize("arguments", [{"optimizer": "adam"}, {"steps": 2}, {"optimizer": ADAM, "steps": 0}])
def test_learned_refuses_what_it_cannot_use(arguments):
    with pytest.raises((TypeError, ValueError), match="optimizer"):
        jb.learned(0.0, **arguments)


def test_a_solve_that_is_written_again_shares_its_compiled_code():
    first, second = (trace(jax.grad(lambda raw: by_root(raw)), np.float32(0)) for _ in range(2))
    assert first.code.key is second.code.key


@pytest.mark.parametrize("optimizer", [optax.lookahead(ADAM, 5, 0.5), optax.contrib.sophia(0.1)])
def test_an_optimizer_that_cannot_solve_leaves_is_refused_by_name(optimizer):
    with pytest.raises(ValueError, match="lookahead, sam and sophia"):
        jb.fit(X, STEP, leaf_solver=optimizer, **FEW)
