"""The seam's values, gradients and curvature, against JAX's dense Hessian."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxboost as jb
from jaxboost.boosting.setup import set_up
from jaxboost.compiler import programs
from jaxboost.compiler.batching import over_rows, without_indexing
from jaxboost.compiler.programs import computed, from_host
from jaxboost.objective.curvature import Nudges, read_hessian


def objective_of(loss, y, n_outputs=1, solver="auto", **about_rows):
    data = jb.Dataset(np.zeros((len(y), 1)), y, **about_rows)
    return set_up(data, loss, jb.Config(n_outputs=n_outputs, leaf_solver=solver), {}).on(data).objective


@pytest.mark.parametrize(
    "function",
    [
        optax.softmax_cross_entropy_with_integer_labels,
        lambda raw, y: raw[y] ** 3 + jnp.prod(raw) - raw.min(),
        lambda raw, y: jnp.cumsum(jax.nn.softplus(raw))[jnp.array([y, 0])].sum() + raw @ jnp.arange(4.0),
        lambda raw, y: (jnp.sort(raw)[1:] ** 2).mean() + (raw.reshape(2, 2) * raw[:2, None]).sum(0).max() * y,
        lambda raw, y: jax.lax.cond(y > 1, jnp.var, jnp.linalg.norm, raw) + jnp.where(raw > 0, raw, 0.5).sum(),
    ],
)
def test_rewritten_functions_and_gradients_are_those_of_vmap(function):
    random = np.random.default_rng(0)
    raw, y = random.normal(size=(4, 50)).astype(np.float32), random.integers(0, 4, 50, np.int32)
    for transform in (lambda f: f, jax.grad):
        ours = jax.jit(lambda raw, y, t=transform: over_rows(t(lambda *row: without_indexing(function, *row)), raw, y))
        expected = jax.jit(jax.vmap(transform(function), (1, 0), -1))(raw, y)
        np.testing.assert_allclose(ours(raw, y), expected, rtol=1e-4, atol=1e-5)


def test_no_reduction_over_outputs_is_left_inside_a_softmax():
    slopes = jax.value_and_grad(lambda raw, _: jax.nn.logsumexp(raw) + jax.nn.softmax(raw)[0])
    assert (
        "reduce" not in jax.jit(lambda raw: over_rows(slopes, raw, None)).lower(np.ones((4, 9), np.float32)).as_text()
    )


def test_xla_would_still_repeat_a_sum_over_outputs_for_each_of_them(monkeypatch):
    def operations():
        slopes = jax.value_and_grad(lambda raw, _: raw.sum() ** 2 + (raw * raw).sum() ** 2)
        mapped = jax.jit(lambda raw: over_rows(slopes, raw, None))
        return mapped.lower(np.ones((16, 1000), np.float32)).compile().cost_analysis()["flops"]

    stored = operations()
    monkeypatch.setattr("jaxboost.compiler.batching.computed_once", lambda values: values)
    assert stored < operations()


class Spread(jb.GroupLoss):
    def __call__(self, raw, y, mask):
        return jax.nn.logsumexp(raw, where=mask) - jnp.sum(raw * y, where=mask) / mask.sum()


class Pooled(jb.BatchLoss):
    def __call__(self, raw, y, weight):
        return jnp.log(jnp.average(jnp.exp(raw), weights=weight)) - jnp.average(raw * y, weights=weight)


GROUP = np.random.default_rng(0).permutation(np.repeat(np.arange(4), [1, 3, 9, 27]))
Y, WEIGHT = np.random.default_rng(1).random(40).astype(np.float32), (1.0 + GROUP) / np.mean(1.0 + GROUP)


@pytest.mark.parametrize(
    ("loss", "n_outputs", "total"),
    [
        (lambda r, y: (r[0] - y) ** 2 * jnp.exp(r[1]), 2, lambda r: WEIGHT @ ((r[0] - Y) ** 2 * jnp.exp(r[1]))),
        (
            Spread(),
            1,
            lambda r: sum(WEIGHT[g == GROUP][0] * Spread()(r[0], Y, jnp.array(g == GROUP)) for g in range(4)),
        ),
        (Pooled(), 1, lambda r: 40 * Pooled()(r[0], Y, WEIGHT)),
    ],
)
@pytest.mark.parametrize("solver", ["auto", "newton"], ids=["by differences", "exact"])
def test_value_gradient_and_curvature(loss, n_outputs, total, solver):
    objective = objective_of(loss, Y, n_outputs, solver, sample_weight=WEIGHT, group=GROUP)
    padded = np.random.default_rng(2).normal(size=(n_outputs, len(objective.weight))).astype(np.float32)
    raw, sizes = padded[:, :40], np.full(n_outputs, 2.0**-6, np.float32)

    def curvature(seed):
        probes = read_hessian(objective, here, Nudges(None, sizes, seed), apart=n_outputs > 1, whole=False)
        return np.concatenate([probe.diagonal for probe in computed(probes)])

    with from_host():
        here = objective.read(padded)
        curvatures = np.array([curvature(seed) for seed in np.arange(800, dtype=np.uint32)])
    value, gradient, hessian = jax.jit(lambda raw: (total(raw), jax.grad(total)(raw), jax.hessian(total)(raw)))(raw)
    assert np.sum(here.values) == pytest.approx(float(value), rel=1e-5)
    assert not np.asarray(here.gradient)[:, 40:].any() and curvatures.min() > -1e-4
    np.testing.assert_allclose(np.asarray(here.gradient)[:, :40], gradient, atol=1e-4)
    diagonal = np.reshape(hessian, (raw.size, -1)).diagonal()
    np.testing.assert_allclose(curvatures.mean(0)[:, :40].ravel(), diagonal, rtol=0.15, atol=1e-4)


def test_a_loss_with_only_a_forward_derivative_fits():
    def loss(raw, y):
        halvings = jax.lax.while_loop(lambda state: state[0] < 3, lambda state: (state[0] + 1, state[1] / 2), (0, raw))
        return (halvings[1] - y) ** 2

    assert jb.fit(Y[:, None], Y, loss, n_estimators=1).start[0] == pytest.approx(8 * Y.mean(), rel=1e-4)


def test_a_large_round_s_first_attempt_gives_the_same_trees_with_fewer_copies(monkeypatch):
    X = np.random.default_rng(0).normal(size=(600, 3))
    data, config = jb.Dataset(X, np.sin(3 * X[:, 0])), jb.Config(n_estimators=8, learning_rate=1.0, reg_lambda=0.0)

    def compiled():
        boosted = jax.jit(lambda data: jb.boost(data, lambda raw, y: -jnp.cos(4 * (raw - y)), config).values)
        program = boosted.lower(data).compile()
        return program(data), len(re.findall(rf"f32\[(1,)?{len(data.rows.weight)}\]\S* copy\(", program.as_text()))

    values, copies = compiled()
    monkeypatch.setattr("jaxboost.objective.solvers.landing._COPIES_COST", 1)
    programs._program.cache_clear()
    apart, fewer = compiled()
    np.testing.assert_allclose(apart, values, atol=1e-4)
    assert fewer < copies
