"""Derivatives, line searches and starts, against JAX's dense Hessian and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats

import jaxboost as jb
from jaxboost.boosting import rounds
from jaxboost.boosting.core import set_up
from jaxboost.compiler.batching import over_rows, without_indexing
from jaxboost.objective.search import line_search

random = np.random.default_rng(0)


def objective_of(loss, y, n_outputs=1, **about_rows):
    data = jb.Dataset(np.zeros((len(y), 1)), y, **about_rows)
    problem = set_up(data, loss, jb.Config(n_outputs=n_outputs), {}).on(data)
    return rounds.training_objective(problem, problem.objective.parameters)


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
    raw, y = random.normal(size=(4, 50)).astype(np.float32), random.integers(0, 4, 50, np.int32)
    for transform in (lambda f: f, jax.grad):
        ours = jax.jit(lambda raw, y, t=transform: over_rows(t(lambda *row: without_indexing(function, *row)), raw, y))
        expected = jax.jit(jax.vmap(transform(function), (1, 0), -1))(raw, y)
        np.testing.assert_allclose(ours(raw, y), expected, rtol=1e-4, atol=1e-5)


class Spread(jb.GroupLoss):
    def __call__(self, raw, y, mask):
        return jax.nn.logsumexp(raw, where=mask) - jnp.sum(raw * y, where=mask) / mask.sum()


class Pooled(jb.BatchLoss):
    def __call__(self, raw, y, weight):
        return jnp.log(jnp.average(jnp.exp(raw), weights=weight)) - jnp.average(raw * y, weights=weight)


GROUP = random.permutation(np.repeat(np.arange(4), [1, 3, 9, 27]))
Y, WEIGHT = random.random(40).astype(np.float32), (1.0 + GROUP) / np.mean(1.0 + GROUP)


@pytest.mark.parametrize(
    ("loss", "n_outputs", "total"),
    [
        (lambda r, y: (r[0] - y) ** 2 * jnp.exp(r[1]), 2, lambda r: WEIGHT @ ((r[0] - Y) ** 2 * jnp.exp(r[1]))),
        (
            Spread(),
            1,
            lambda r: sum(WEIGHT[g == GROUP][0] * Spread()(r[0], Y, jnp.array(g == GROUP)) for g in range(4)),
        ),
        (Pooled(), 1, lambda r: Pooled()(r[0], Y, WEIGHT)),
    ],
)
def test_value_gradient_and_curvature(loss, n_outputs, total):
    objective = objective_of(loss, Y, n_outputs, sample_weight=WEIGHT, group=GROUP)
    padded = jnp.asarray(random.normal(size=(n_outputs, len(objective.weight))), jnp.float32)
    raw, seeds = padded[:, :40], jnp.arange(400, dtype=jnp.uint32) * 77

    @jax.jit
    def both():
        curvatures = jax.vmap(lambda seed: objective.curvature(padded, seed))(seeds)
        ours = objective.total(padded), objective.gradient(padded), curvatures
        return ours, (total(raw), jax.grad(total)(raw), jax.hessian(total)(raw).reshape(raw.size, -1).diagonal())

    (value, gradient, curvatures), (true_value, true_gradient, diagonal) = both()
    assert (
        value == pytest.approx(float(true_value), rel=1e-5) and not gradient[:, 40:].any() and curvatures.min() > -1e-6
    )
    np.testing.assert_allclose(gradient[:, :40], true_gradient, atol=1e-4)
    np.testing.assert_allclose(curvatures.mean(0)[:, :40].ravel(), diagonal, rtol=0.15, atol=1e-6)


@pytest.mark.parametrize(
    "slope",
    [
        lambda x: x - 1,
        lambda x: jnp.sign(x - 1),
        lambda x: jnp.where(x < 1, -1.0, 0.0),
        lambda x: jnp.exp(3 * (x - 1)) - 1,
        lambda x: (x - 1) / (1 + (x - 1) ** 2),
        lambda x: jnp.where(x < 1.2, x - 1, jnp.nan),
    ],
    ids=["square", "kink", "plateau", "steep", "redescending", "domain"],
)
def test_line_search_finds_the_minimum_from_any_first_step(slope):
    best = np.logspace(-12, 12, 49, dtype=np.float32)
    found = line_search(lambda step: slope(step / best), slope(0 * best), 1.0, 1e-6)
    np.testing.assert_allclose(found.step, best, rtol=1e-4)


def start_of(loss, y, n_outputs=1):
    return np.asarray(jb.init(jb.Dataset(np.zeros((len(y), 1)), y), loss, jb.Config(n_outputs=n_outputs)).start)


def test_a_bounded_loss_starts_at_the_larger_of_two_distant_modes():
    y = np.r_[random.normal(0, 1, 100), random.normal(3000, 1, 150)]
    [start] = start_of(lambda raw, y: -jnp.exp(-((raw - y) ** 2)), y)
    assert start == pytest.approx(3000, abs=0.6)


def test_a_distribution_starts_at_its_estimates_without_saturating():
    def student(raw, y):
        return -stats.t.logpdf(y, 2 + jnp.exp(raw[0]), raw[1], jnp.exp(raw[2]))

    y = 5e4 + 3e3 * random.uniform(-1, 1, 3000)  # the best degrees of freedom are infinite
    tail, centre, log_scale = start_of(student, y, 3)
    assert (
        1 < tail < 5
        and centre == pytest.approx(y.mean(), abs=100)
        and log_scale == pytest.approx(np.log(y.std()), abs=0.1)
    )


def test_a_mixture_starts_with_its_components_apart():
    def mixture(raw, y):
        return -jax.nn.logsumexp(stats.norm.logpdf(y, raw[:2], jnp.exp(raw[2:])))

    start = start_of(mixture, random.choice([900.0, 1500.0], 3000) + random.normal(0, 100, 3000), 4)
    assert abs(start[0] - start[1]) > 158  # half the standard deviation of the targets
    assert (np.abs(start[:2] - 1200) < 500).all()


def test_learned_fields_are_fitted_with_the_trees():
    class Normal(jb.Loss):
        log_scale: float = jb.learned(0.0)
        untouched: float = 3.0

        def __call__(self, raw, y):
            return -stats.norm.logpdf(y, raw, jnp.exp(self.log_scale)) * self.untouched

    X = random.integers(0, 4, (2000, 1))
    model = jb.fit(X, 500.0 * X[:, 0] + random.normal(0, 20, 2000), Normal(), n_estimators=150, max_depth=2)
    assert np.exp(model.loss.log_scale) == pytest.approx(20, rel=0.1) and model.loss.untouched == 3


def test_a_loss_that_ignores_shifts_starts_at_zero():
    class WithinGroups(jb.GroupLoss):
        def __call__(self, raw, y, mask):
            return jnp.var(raw - y, where=mask)

    X = np.random.default_rng(0).uniform(size=(500, 3))
    model = jb.fit(X, 100 * X[:, 0], WithinGroups(), group=np.arange(500) // 5, n_estimators=50)
    assert abs(model.start[0]) < 1e-6 and np.std(model.predict(X) - 100 * X[:, 0]) < 3
