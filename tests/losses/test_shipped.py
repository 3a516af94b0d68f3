"""One set of checks, run over every shipped loss."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxboost
from jaxboost import losses
from jaxboost.loss import overrides
from tests.forests import WRAPPERS

N = 12
random = np.random.default_rng(0)
REAL, POSITIVE = random.normal(1, 3, N), random.gamma(2, 2, N)
COUNTS, GRADES, BINARY = np.array([0, 0, 1, 2, 3, 1, 7, 0, 25, 4, 2, 1]), np.arange(N) % 4, np.arange(N) % 2
EVENTS = {"time": np.array([1.0, 2, 2, 2, 3, 0.5, 5, 5, 7, 8, 9, 9]), "event": np.arange(N) % 3 > 0}
# Seen, censored on the right, on the left, in a wide interval, in a narrow one, and not observed at all.
INTERVALS = np.tile([1, 1, 0, 1, 1, 0], 2) * POSITIVE, np.tile([1, np.inf, 1, 3, 1.0001, np.inf], 2) * POSITIVE
WEIGHT = np.array([1.0, 2, 0, 1, 3, 1, 1, 0, 2, 1, 1, 1])
MASK = np.arange(N) < 9
SIGN = 2 * BINARY - 1


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """A loss, its targets, its values and predictions by another route, and targets and fields that it must refuse."""

    loss: jaxboost.Loss
    y: object
    values: Callable
    predictions: Callable = lambda raw: raw
    bad_y: object = None
    bad_fields: dict = dataclasses.field(default_factory=dict)
    exact_curvature: bool = False

    @functools.cached_property
    def prepared(self):
        return self.loss.prepare(self.y)

    @property
    def raw(self):
        count = self.prepared.n_outputs
        return np.random.default_rng(1).normal(size=(N, count) if count > 1 else N)

    def each(self, method, raw):
        """`method` on each row, or once on the group or the batch."""
        y = jax.tree.map(jnp.asarray, self.y)
        if isinstance(self.loss, jaxboost.GroupLoss | jaxboost.BatchLoss):
            return method(raw, y, jnp.asarray(MASK if isinstance(self.loss, jaxboost.GroupLoss) else WEIGHT))
        return jax.vmap(method)(raw, y)

    def total(self, raw, loss=None):
        return self.each(loss or self.prepared, raw).sum()


def pinball(excess, level):
    return np.where(excess > 0, level, level - 1) * excess


def log_loss(raw, y):
    return -y * special.log_expit(raw) - (1 - y) * special.log_expit(-raw)


def focal(margin):
    return -(special.expit(-margin) ** 1.5) * special.log_expit(margin)


def focal_probability(raw):
    """The probability of 1 at which the expected loss has no slope at `raw`."""
    if_one, if_zero = ((focal(sign * (raw + 1e-6)) - focal(sign * (raw - 1e-6))) for sign in (1, -1))
    return if_zero / (if_zero - if_one)


def grade_probabilities(raw):
    return np.diff(special.expit(np.array([-np.inf, -1, 0, 2, np.inf]) - raw[:, None]))


def tweedie(raw):
    mean, y = np.exp(raw), COUNTS
    return y**0.7 / (-0.3 * 0.7) + y * mean**-0.3 / 0.3 + mean**0.7 / 0.7


def mixture(raw):
    densities = stats.norm.pdf(REAL[:, None], raw[:, :3], np.exp(raw[:, 3:6]) + 0.01)
    return -np.log((special.softmax(raw[:, 6:], 1) * densities).sum(1))


def breslow(raw):
    time, event, share = EVENTS["time"], EVENTS["event"], WEIGHT / WEIGHT.sum()
    return sum(
        share[i] * (np.log((share * np.exp(raw))[time >= time[i]].sum()) - raw[i]) for i in np.flatnonzero(event)
    )


def aft_case(name, family):
    def times(raw):
        scale = np.exp(-0.2) + 1e-3
        return family(scale if name == "normal" else 1 / scale, scale=np.exp(raw))

    def values(raw):
        (lower, upper), time = INTERVALS, times(raw)
        return -np.where(lower == upper, time.logpdf(lower), np.log(time.sf(lower) - time.sf(upper) + 1e-300))

    loss, backwards = losses.AFT(name, -0.2), (POSITIVE, POSITIVE / 2)
    return Case(loss, INTERVALS, values, lambda raw: times(raw).median(), backwards, {"distribution": "gamma"})


WIDE, LABELS = np.c_[REAL, POSITIVE], np.c_[BINARY, GRADES / 3]
SOFT = special.softmax(WIDE, 1)
NOT_FINITE = np.append(REAL[1:], np.nan)
CASES = {
    "squared": Case(
        losses.Squared(),
        WIDE,
        lambda raw: ((raw - WIDE) ** 2).sum(1) / 2,
        bad_y={"y": REAL},
        bad_fields={"n_outputs": 0},
        exact_curvature=True,
    ),
    "absolute": Case(losses.Absolute(), WIDE, lambda raw: np.abs(raw - WIDE).sum(1), bad_y=NOT_FINITE),
    "quantile": Case(
        losses.Quantile(0.8), REAL, lambda raw: pinball(REAL - raw, 0.8), bad_y=NOT_FINITE, bad_fields={"level": 80}
    ),
    "quantiles": Case(
        losses.Quantiles([0.2, 0.7]),
        REAL,
        lambda raw: pinball(REAL[:, None] - raw, np.array([0.2, 0.7])).sum(1),
        np.sort,
        WIDE,
        {"levels": (0.9, 0.1)},
    ),
    "expectile": Case(
        losses.Expectile(0.8),
        REAL,
        lambda raw: pinball(REAL - raw, 0.8) * np.abs(REAL - raw),
        bad_y=NOT_FINITE,
        bad_fields={"level": 0},
    ),
    "huber": Case(
        losses.Huber(delta=2),
        WIDE,
        lambda raw: special.huber(2, raw - WIDE).sum(1),
        bad_y=NOT_FINITE,
        bad_fields={"delta": 0, "quantile": 1.5},
    ),
    "log-cosh": Case(
        losses.LogCosh(2),
        REAL,
        lambda raw: 4 * np.log(np.cosh((raw - REAL) / 2)),
        bad_y=NOT_FINITE,
        bad_fields={"scale": -1},
    ),
    "cauchy": Case(
        losses.Cauchy(2),
        REAL,
        lambda raw: 2 * (stats.cauchy.logpdf(0, 0, 2) - stats.cauchy.logpdf(REAL, raw, 2)),
        bad_y=NOT_FINITE,
        bad_fields={"scale": "auto"},
    ),
    "tukey": Case(
        losses.Tukey(3),
        REAL,
        lambda raw: 1.5 * (1 - np.maximum(1 - (raw - REAL) ** 2 / 9, 0) ** 3),
        bad_y=NOT_FINITE,
        bad_fields={"scale": np.inf},
    ),
    "logistic": Case(
        losses.Logistic(), GRADES / 3, lambda raw: log_loss(raw, GRADES / 3), special.expit, SIGN, exact_curvature=True
    ),
    "multilabel": Case(
        losses.Multilabel(), LABELS, lambda raw: log_loss(raw, LABELS).sum(1), special.expit, WIDE, exact_curvature=True
    ),
    "softmax": Case(
        losses.Softmax(),
        GRADES,
        lambda raw: -special.log_softmax(raw, 1)[range(N), GRADES],
        lambda raw: special.softmax(raw, 1),
        GRADES / 2,
        {"n_outputs": 1},
        True,
    ),
    "soft labels": Case(
        losses.Softmax(),
        SOFT,
        lambda raw: -(special.log_softmax(raw, 1) * SOFT).sum(1),
        lambda raw: special.softmax(raw, 1),
        LABELS,
        exact_curvature=True,
    ),
    "exponential": Case(
        losses.Exponential(), BINARY, lambda raw: np.exp(-SIGN * raw), lambda raw: special.expit(2 * raw), SIGN
    ),
    "hinge": Case(losses.Hinge(), BINARY > 0, lambda raw: np.maximum(0, 1 - SIGN * raw), lambda raw: raw > 0, GRADES),
    "focal": Case(
        losses.Focal(1.5, 0.25),
        BINARY,
        lambda raw: (0.75 - BINARY / 2) * focal(SIGN * raw),
        focal_probability,
        BINARY / 2,
        {"gamma": -1, "alpha": 1},
    ),
    "ordinal": Case(
        losses.Ordinal(spacing=[-1, 0, np.log(2)]),
        GRADES,
        lambda raw: -np.log(grade_probabilities(raw)[range(N), GRADES]),
        grade_probabilities,
        GRADES + 1,
        {"n_classes": 1},
    ),
    "poisson": Case(
        losses.Poisson(),
        COUNTS,
        lambda raw: stats.poisson.logpmf(COUNTS, COUNTS) - stats.poisson.logpmf(COUNTS, np.exp(raw)),
        np.exp,
        REAL,
    ),
    "gamma": Case(
        losses.Gamma(),
        POSITIVE,
        lambda raw: stats.expon.logpdf(POSITIVE, 0, POSITIVE) - stats.expon.logpdf(POSITIVE, 0, np.exp(raw)),
        np.exp,
        COUNTS,
    ),
    "tweedie": Case(losses.Tweedie(1.3), COUNTS, tweedie, np.exp, REAL, {"power": 2}),
    "negative binomial": Case(
        losses.NegativeBinomial(np.log(0.5)),
        COUNTS,
        lambda raw: -stats.nbinom.logpmf(COUNTS, 2, 2 / (2 + np.exp(raw))),
        np.exp,
        POSITIVE,
        {"log_dispersion": np.nan},
    ),
    "normal": Case(
        losses.Normal(min_scale=0.01),
        REAL,
        lambda raw: -stats.norm.logpdf(REAL, raw[:, 0], np.exp(raw[:, 1]) + 0.01),
        lambda raw: raw[:, 0],
        WIDE,
        {"min_scale": 0},
    ),
    "log-normal": Case(
        losses.LogNormal(min_scale=0.01),
        POSITIVE,
        lambda raw: -stats.lognorm.logpdf(POSITIVE, np.exp(raw[:, 1]) + 0.01, 0, np.exp(raw[:, 0])),
        lambda raw: stats.lognorm.mean(np.exp(raw[:, 1]) + 0.01, 0, np.exp(raw[:, 0])),
        COUNTS,
    ),
    "student": Case(
        losses.StudentT(special.logit(249 / 999), min_scale=0.01),
        REAL,
        lambda raw: -stats.t.logpdf(REAL, 4, raw[:, 0], np.exp(raw[:, 1]) + 0.01),
        lambda raw: raw[:, 0],
        NOT_FINITE,
        {"tail": None},
    ),
    "mixture": Case(
        losses.GaussianMixture(3, min_scale=0.01),
        REAL,
        mixture,
        lambda raw: (special.softmax(raw[:, 6:], 1) * raw[:, :3]).sum(1),
        WIDE,
        {"n_components": 2.5},
    ),
    "cox": Case(losses.Cox(), EVENTS, breslow, np.exp, (POSITIVE, GRADES)),
    "log-normal times": aft_case("normal", stats.lognorm),
    "log-logistic times": aft_case("logistic", stats.fisk),
    "weibull times": aft_case("extreme", stats.weibull_min),
    "listnet": Case(
        losses.ListNet(),
        GRADES,
        lambda raw: stats.entropy(special.softmax(GRADES[MASK]), special.softmax(raw[MASK])),
        bad_y=100 * GRADES,
        exact_curvature=True,
    ),
}
ELSEWHERE = {"LambdaRank"}  # its gradient is not that of its value: see test_ordered.py
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def finite_differences(function, raw, step, signs):
    """For each entry of `raw`, the sum of `function` at -step, 0 and step along it, times `signs`."""
    moves = step * np.eye(raw.size).reshape(-1, *raw.shape)
    sums = [sum(sign * np.sum(function(raw + i * move)) for i, sign in enumerate(signs, -1) if sign) for move in moves]
    return np.reshape(sums, raw.shape)


def test_every_shipped_loss_has_a_case():
    assert {type(case.loss).__name__ for case in CASES.values()} == set(losses.__all__) - ELSEWHERE - WRAPPERS


@every_case
def test_values_derivatives_and_links(case):
    """In float32, against references in float64. The same compiled code must stay finite far from the targets."""

    @jax.jit
    def evaluate(loss, raw):
        curvature = case.each(loss.curvature, raw) if overrides(loss, "curvature") else jnp.zeros_like(raw)
        return case.each(loss, raw), jax.grad(case.total)(raw, loss), curvature, jax.vmap(loss.predict)(raw)

    values, gradient, curvature, predictions = evaluate(case.prepared, case.raw)
    tolerance = 1e-3 if isinstance(case.loss, losses.AFT) else 2e-5  # float32 rounds the narrow interval's width
    np.testing.assert_allclose(values, case.values(case.raw), rtol=tolerance, atol=1e-5)
    slopes = finite_differences(case.values, case.raw, 1e-5, (-1, 0, 1)) / 2e-5
    np.testing.assert_allclose(gradient, slopes, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(predictions, case.predictions(case.raw), rtol=1e-4, atol=1e-6)
    if case.exact_curvature:
        bends = finite_differences(case.values, case.raw, 1e-4, (1, -2, 1)) / 1e-8
        np.testing.assert_allclose(curvature, bends, rtol=1e-3, atol=1e-4)

    far = 8 if isinstance(case.loss, losses.Poisson | losses.Gamma | losses.Tweedie | losses.Exponential) else 25
    for raw in (0 * case.raw, far * np.sign(case.raw), -far * np.sign(case.raw)):
        values, gradient, curvature, _ = evaluate(case.prepared, raw)
        assert np.isfinite(values).all()
        assert np.isfinite(gradient).all()
        assert ((curvature >= 0) & np.isfinite(curvature)).all()


@every_case
def test_targets_outside_the_domain_are_refused(case):
    case.loss.check(case.y)
    with pytest.raises(ValueError, match=f"{type(case.loss).__name__} needs"):
        case.loss.check(case.bad_y)


@every_case
def test_bad_fields_are_refused(case):
    type(case.loss)()
    for name, value in case.bad_fields.items():
        with pytest.raises(ValueError, match=f"{type(case.loss).__name__}'s {name} must be"):
            type(case.loss)(**{name: value})


@pytest.fixture(scope="module")
def stump():
    return jaxboost.fit(REAL[:, None], REAL, n_estimators=1, min_samples_leaf=1)


@every_case
@pytest.mark.parametrize("as_given", [True, False], ids=["given fields", "default fields"])
def test_a_loss_comes_back_whole_from_a_file(case, as_given, stump, tmp_path):
    loss = case.prepared if as_given else type(case.loss)().prepare(case.y)
    values, start = np.repeat(stump.values, loss.n_outputs, 1), np.repeat(stump.start, loss.n_outputs)
    stump.replace(loss=loss, values=values, start=start).save(tmp_path / "model")
    loaded = jaxboost.load(tmp_path / "model").loss
    assert type(loaded) is type(loss)
    np.testing.assert_equal(*({k: np.asarray(v).tolist() for k, v in vars(each).items()} for each in (loaded, loss)))
    assert jax.tree.structure(loaded) == jax.tree.structure(loss)
