"""`Likelihood` against SciPy's distributions, and in fits."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxboost as jb
from jaxboost.losses import Likelihood
from tests.forests import random_model

e, sigmoid = np.exp, special.expit
X = np.random.default_rng(0).uniform(-1, 1, (1500, 2))
OLD, NEW = slice(1000), slice(1000, None)


def inflated(gate, counts):
    values = np.arange(200)
    return stats.rv_discrete(values=(values, (1 - gate) * counts.pmf(values) + gate * (values == 0)))


def covariance(low, first, second):
    root = np.array([[e(first), 0], [low, e(second)]])
    return root @ root.T


FAMILIES = {  # the loss's arguments, its outputs, and SciPy's distribution for their scores
    "Normal": ({}, "loc scale", lambda a, b: stats.norm(a, e(b))),
    "Laplace": ({}, "loc scale", lambda a, b: stats.laplace(a, e(b))),
    "Gumbel": ({}, "loc scale", lambda a, b: stats.gumbel_r(a, e(b))),
    "StudentT": ({"learned": {"df": 4}}, "loc scale", lambda a, b: stats.t(4, a, e(b))),
    "TruncatedNormal": (
        {"fixed": {"low": 0}},
        "loc scale",
        lambda a, b: stats.truncnorm(-a / e(b), np.inf, a, e(b)),
    ),
    "VonMises": ({}, "loc concentration", lambda a, b: stats.vonmises(e(b), a)),
    "LogNormal": ({}, "loc scale", lambda a, b: stats.lognorm(e(b), scale=e(a))),
    "Gamma": ({}, "concentration rate", lambda a, b: stats.gamma(e(a), scale=e(-b))),
    "Weibull": ({}, "scale concentration", lambda a, b: stats.weibull_min(e(b), scale=e(a))),
    "Pareto": ({"fixed": {"scale": 3}}, "alpha", lambda a: stats.pareto(e(a), scale=3)),
    "Beta": ({}, "concentration1 concentration0", lambda a, b: stats.beta(e(a), e(b))),
    "Poisson": ({}, "rate", lambda a: stats.poisson(e(a))),
    "Binomial": ({"fixed": {"total_count": 9}}, "logits", lambda a: stats.binom(9, sigmoid(a))),
    "NegativeBinomial2": ({}, "mean concentration", lambda a, b: stats.nbinom(e(b), sigmoid(b - a))),
    "ZeroInflatedPoisson": ({}, "gate rate", lambda a, b: inflated(sigmoid(a), stats.poisson(e(b)))),
    "Dirichlet": ({"size": 2}, "concentration[0] concentration[1]", lambda *a: stats.dirichlet(e(a))),
    "MultivariateNormal": (
        {"size": 2},
        "loc[0] loc[1] scale_tril[0] scale_tril[1] scale_tril[2]",
        lambda a, b, *c: stats.multivariate_normal([a, b], covariance(*c)),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_agrees_with_scipy(name):
    arguments, outputs, scipys = FAMILIES[name]
    loss = Likelihood(getattr(dist, name), **arguments)
    assert loss.output_names == tuple(outputs.split())
    scores = np.random.default_rng(0).uniform(0.2, 1, (6, loss.n_outputs))
    truths, raw = [scipys(*row) for row in scores], scores.squeeze()
    y = np.array([each.rvs(random_state=seed) for seed, each in enumerate(truths)]).squeeze()
    expected = [(getattr(each, "logpdf", None) or each.logpmf)(value) for each, value in zip(truths, y, strict=True)]

    def read(raw, y):
        batch = loss.distribution(raw)
        assert isinstance(batch, dist.Distribution) and batch.batch_shape == (6,)
        return -jax.vmap(loss)(raw, y), batch.log_prob(y), jax.vmap(loss.predict)(raw)

    values, batched, means = jax.jit(read)(raw, y)
    np.testing.assert_allclose([values, batched], [expected, expected], atol=1e-4)
    np.testing.assert_allclose(means, [each.mean() if callable(each.mean) else each.mean for each in truths], 1e-4)


def test_a_multivariate_fit_finds_each_rows_correlation():
    noise, slope = np.random.default_rng(1).normal(size=(2, 1500)), np.sign(X[:, 1])
    y = np.stack([2 * X[:, 0] + noise[0], 1000 + 50 * (slope * noise[0] + noise[1] / 2)], 1)
    model = jb.fit(X, y, Likelihood(dist.MultivariateNormal), n_estimators=40, max_depth=2, learning_rate=0.2)
    root = model.loss.parameters(model.predict_raw(X))["scale_tril"]
    assert np.abs(root[:, 1, 0] / 50 - slope).mean() < 0.25
    assert np.abs(model.predict(X)[:, 0] - 2 * X[:, 0]).mean() < 0.2


def test_censored_times_get_a_scale_for_each_row():
    random, shape = np.random.default_rng(1), np.where(X[:, 1] > 0, 4, 1)
    time, end = 300 * e(X[:, 0]) * random.weibull(shape), random.uniform(0, 900, 1500)
    y = {"time": np.minimum(time, end), "event": time <= end}
    model = jb.fit(X, y, Likelihood(dist.Weibull), n_estimators=40, max_depth=2, learning_rate=0.2)
    found = model.loss.parameters(model.predict_raw(X))
    assert np.abs(np.log(found["scale"] / 300) - X[:, 0]).mean() < 0.12
    assert np.abs(np.log(found["concentration"] / shape)).mean() < 0.15


def test_a_learned_parameter_and_a_saved_model(tmp_path):
    random = np.random.default_rng(1)
    y = random.poisson(e(1.5 + X[:, 0])) * (random.random(1500) > 0.3)
    model = jb.fit(X, y, Likelihood(dist.ZeroInflatedPoisson, learned=["gate"]), n_estimators=30, max_depth=2)
    model.save(tmp_path / "model")
    loaded = jb.load(tmp_path / "model")
    assert loaded.loss.parameters(loaded.predict_raw(X))["gate"] == pytest.approx(0.3, abs=0.04)
    assert loaded.output_names == ["rate"]
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))


def test_a_function_is_given_back_to_load(tmp_path):
    def laplace(raw, log_scale, shift):
        return dist.Laplace(raw + shift, jnp.exp(log_scale))

    fresh = Likelihood(laplace, output_names=["centre"], fixed={"shift": 2}, learned=["log_scale"])
    model = random_model(X, loss=fresh.replace(learned={"log_scale": 0.7}))
    model.save(tmp_path / "model")
    assert jb.load(tmp_path / "model").output_names == ["centre"]
    with pytest.raises(ValueError, match="loss="):
        jb.load(tmp_path / "model").predict(X)
    loaded = jb.load(tmp_path / "model", loss=fresh)
    np.testing.assert_allclose(loaded.predict(X), model.predict_raw(X) + 2)
    np.testing.assert_allclose(loaded.loss.distribution(np.zeros(3)).scale, e([0.7] * 3), 1e-6)


def test_arguments_that_come_with_each_row():
    y = {"y": np.array([0, 3, 9]), "total_count": np.array([1, 4, 9])}
    loss, raw = Likelihood(dist.Binomial).prepare(y), np.array([-1.0, 0, 1])
    expected = stats.binom.logpmf(y["y"], y["total_count"], sigmoid(raw))
    np.testing.assert_allclose(jax.jit(jax.vmap(loss))(raw, y), -expected, 1e-5)
    assert loss.predict(0.0) == 0.5 and loss.distribution(raw, total_count=y["total_count"]).mean[1] == 2
    with pytest.raises(ValueError, match="y holds 5"):
        loss.check(y | {"y": np.array([0, 5, 9])})
    with pytest.raises(ValueError, match=r"scale=\.\.\."):
        Likelihood(dist.LogNormal).prepare({"y": np.ones(2), "scale": np.ones(2)}).predict(0.0)


def test_a_functions_distribution_is_batched_however_deep():
    def mixture(raw):
        return dist.MixtureSameFamily(dist.Categorical(logits=raw[:2]), dist.Normal(raw[2:], 1.5))

    loss, raw = Likelihood(mixture, 4), np.random.default_rng(0).normal(size=(2, 4))
    expected = (special.softmax(raw[:, :2], 1) * stats.norm.pdf(raw[:, :1], raw[:, 2:], 1.5)).sum(1)
    np.testing.assert_allclose(
        jax.jit(lambda raw: loss.distribution(raw).log_prob(raw[:, 0]))(raw), np.log(expected), 1e-5
    )
    assert jax.eval_shape(lambda: loss.distribution(raw).sample(jax.random.key(0), (5,))).shape == (5, 2)


def test_any_object_with_a_log_prob():
    class Exponential:
        def __init__(self, raw):
            self.rate = jnp.exp(raw)

        def log_prob(self, y):
            return jnp.where(y < 0, jnp.nan, jnp.log(self.rate) - self.rate * y)

    loss = Likelihood(lambda raw: Exponential(raw))
    assert loss(0.0, 3.0) == 3 and loss.distribution(np.zeros(4)).rate.shape == (4,)
    for call, message in (
        (lambda: loss.predict(0.0), "predict is the mean"),
        (lambda: loss.check(np.array([1.0, -2.0])), "y holds -2"),
        (lambda: loss.check((np.ones(2), np.ones(2))), "need a cdf"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_what_stands_in_for_a_mean():
    assert Likelihood(dist.Cauchy).predict(jnp.array([3.0, 0])) == 3
    classes = Likelihood(dist.Categorical).prepare(np.array([0.0, 2.0]))
    np.testing.assert_allclose(classes.predict(jnp.log(jnp.array([1.0, 1, 2]))), [0.25, 0.25, 0.5])
    assert Likelihood(dist.VonMises).predict(jnp.array([4.0, 0])) == pytest.approx(4 - 2 * np.pi)


@pytest.mark.parametrize(
    ("family", "y", "message"),
    [
        ("Beta", [0.5, 0.5, 1.5], "y holds 1.5"),
        ("Gamma", [0.5, 0.5, 0.0], "y holds 0.0"),
        ("Beta", [0.5, 0.5, 1.0], "y holds 1.0.*as an interval"),
        ("Poisson", [0, 1, 2.5], "y holds 2.5"),
        ("Weibull", ([0, 1, -3], [1, np.inf, -1]), r"y holds \[-3.0, -1.0\]"),
        ("Weibull", ([1, 1, 5], [1, 1, 0]), '"event"'),
        ("Dirichlet", [[0.5, 0.5], [0.2, 0.8], [0.5, 0.6]], r"y holds \[0.5, 0.6"),
    ],
)
def test_targets_outside_the_support_are_refused_by_row(family, y, message):
    y = jax.tree.map(lambda values: np.array(values, float), y, is_leaf=lambda node: isinstance(node, list))
    with pytest.raises(ValueError, match=f"{message}.*The first is row 2"):
        jb.fit(X[:3], y, Likelihood(family), sample_weight=[1, 0, 1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Likelihood("Gama"), "Did you mean 'Gamma'"),
        (lambda: Likelihood(dist.Normal()), "fixed="),
        (lambda: Likelihood(dict), "in a function"),
        (lambda: Likelihood(dist.Normal, fixed={"sigma": 1}), r"takes \['loc', 'scale'\]"),
        (lambda: Likelihood(dist.Normal, fixed={"scale": -1}), "must be in Positive"),
        (lambda: Likelihood(dist.Normal, fixed={"scale": 1}, learned=["scale"]), "only one of"),
        (lambda: Likelihood(dist.Poisson, learned=["rate"]), "Leave one for the trees"),
        (lambda: Likelihood(dist.Normal, 3), "has the outputs"),
        (lambda: Likelihood(dist.Wishart), "concentration cannot be fitted"),
        (lambda: Likelihood(dist.Pareto).check(np.ones(3)), "support of Pareto moves"),
        (lambda: Likelihood(dist.Normal).check(np.ones((3, 2))), "Masked"),
        (lambda: Likelihood(dist.MultivariateNormal).check(np.ones(3) / 2), "several columns"),
        (lambda: Likelihood(dist.Normal).check({"y": np.ones(3), "sigma": np.ones(3)}), "'sigma'"),
        (lambda: Likelihood(dist.Normal).distribution(np.ones(3)), "predict_raw"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_replace_names_the_outputs_again():
    assert Likelihood(dist.StudentT).replace(fixed={"df": 3}).output_names == ("loc", "scale")
    assert Likelihood(dist.Normal, learned=["scale"]).replace(family=dist.Logistic, learned=()).n_outputs == 2
