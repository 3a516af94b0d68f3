"""The start: the minimiser wherever trees can learn from that, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats
from jax.scipy import stats
from jax.scipy.special import gammaln

import jaxboost as jb


def start_of(loss, y, n_outputs=1, **about_rows):
    data = jb.Dataset(np.zeros((len(jax.tree.leaves(y)[0]), 1)), y, **about_rows)
    return np.asarray(jb.init(data, loss, jb.Config(n_outputs=n_outputs)).start)


def polynomial(raw, y):
    return (y[0] - raw[0] - raw[1] * y[1] - raw[2] * y[1] ** 2) ** 2


@pytest.mark.parametrize("seed", range(6))
def test_coupled_outputs_start_at_least_squares_in_any_units(seed):
    random = np.random.default_rng(seed)
    unit, centre = 10.0 ** random.uniform(-3, 3, 2), random.uniform(0, 12)
    t = unit[0] * (centre + random.normal(size=500))
    y = unit[1] * (np.sin(t / unit[0]) + random.normal(size=500))
    fitted, best = np.polyval(start_of(polynomial, (y, t), 3)[::-1], t), np.polyval(np.polyfit(t, y, 2), t)
    np.testing.assert_allclose(fitted, best, atol=2e-3 * unit[1])


@pytest.mark.parametrize("seed", range(4))
def test_parameters_without_links_start_at_their_estimates(seed):
    random = np.random.default_rng(seed)
    y = random.gamma(10.0 ** random.uniform(-0.3, 1.3), 10.0 ** random.uniform(-3, 4), 500)
    shape, _, scale = scipy.stats.gamma.fit(y, floc=0)
    start = start_of(lambda raw, y: -stats.gamma.logpdf(y, raw[0], scale=raw[1]), y, 2)
    np.testing.assert_allclose(start, [shape, scale], rtol=5e-3)


@pytest.mark.parametrize("n_classes", [3, 12, 40])
def test_a_softmax_starts_at_the_shares_without_drifting_along_its_flat_direction(n_classes):
    y = np.repeat(np.arange(n_classes), 1 + np.arange(n_classes) ** 2)
    start = start_of(optax.softmax_cross_entropy_with_integer_labels, y, n_classes)
    np.testing.assert_allclose(jax.nn.softmax(start), np.bincount(y) / len(y), rtol=5e-3)
    assert abs(start).max() < 12


def test_large_data_is_searched_on_a_sample_and_finished_on_all_rows():
    y = np.random.default_rng(0).lognormal(size=40_001)
    assert start_of(lambda raw, y: abs(raw - y), y)[0] == pytest.approx(np.median(y), rel=1e-5)
    rare = np.isin(np.arange(40_001), [1, 2])  # the sample has neither
    assert jax.nn.sigmoid(start_of(optax.sigmoid_binary_cross_entropy, rare)[0]) == pytest.approx(rare.mean(), rel=1e-3)


def test_a_bounded_loss_starts_at_the_larger_of_two_distant_modes():
    y = np.random.default_rng(0).normal(np.repeat([0, 3000], [100, 150]))
    assert start_of(lambda raw, y: -jnp.exp(-((raw - y) ** 2)), y)[0] == pytest.approx(3000, abs=0.6)


def test_a_periodic_loss_starts_in_the_targets_own_period():
    y = np.random.default_rng(0).vonmises(2.0, 0.3, 2000)
    assert start_of(lambda raw, y: 1 - jnp.cos(raw - y), y)[0] == pytest.approx(scipy.stats.circmean(y), abs=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("unit", [1e-3, 1, 1e4])
def test_a_pole_at_zero_leaves_the_start_on_the_targets_side(sign, unit):
    y = sign * unit * np.random.default_rng(0).gamma(3, size=500)
    assert start_of(lambda raw, y: y / raw + raw / y, y)[0] == pytest.approx(
        sign * np.sqrt(y.sum() / (1 / y).sum()), rel=1e-3
    )


@pytest.mark.parametrize("mean", [3, 300, 3e4])
def test_a_rate_starts_clear_of_its_edge_on_either_side_of_zero(mean):
    y = 1.0 * np.random.default_rng(0).geometric(1 / mean, 500)
    chance = start_of(lambda raw, y: -jnp.log(raw) - (y - 1) * jnp.log1p(-raw), y)[0]
    natural = start_of(lambda raw, y: -jnp.log(-raw) - raw * y, y)[0]
    np.testing.assert_allclose([chance, -natural], 1 / y.mean(), rtol=2e-3)


def test_a_fall_beyond_a_pole_is_no_sign_of_a_minimum_at_infinity():
    def loss(raw, y):  # a beta-binomial's, which the gamma function also gives for negative parameters
        posterior = gammaln(raw[0] + y) + gammaln(raw[1] + 60 - y) - gammaln(raw.sum() + 60)
        return gammaln(raw).sum() - gammaln(raw.sum()) - posterior

    random = np.random.default_rng(0)
    y = 1.0 * random.binomial(60, random.beta(1.6, 1.7, 2000))
    best = scipy.stats.fit(scipy.stats.betabinom, y, {"n": (60, 60), "a": (1, 3), "b": (1, 3)}).params
    np.testing.assert_allclose(start_of(loss, y, 2), [best.a, best.b], rtol=0.01)


@pytest.mark.parametrize("n_outputs", [3, 10])
def test_a_dirichlet_s_parameters_start_positive(n_outputs):
    def loss(raw, y):
        return gammaln(raw).sum() - gammaln(raw.sum()) - ((raw - 1) * jnp.log(y)).sum()

    truth = np.linspace(2, 9, n_outputs)
    y = np.random.default_rng(0).dirichlet(truth, 3000)
    np.testing.assert_allclose(start_of(loss, y, n_outputs), truth, rtol=0.08)


def test_a_minimum_at_infinity_is_no_start():
    y = np.where(np.random.default_rng(0).random(500) < 0.1, 30.0, -8.0)
    assert abs(start_of(lambda raw, y: -jax.nn.sigmoid(raw) * y, y)[0]) < 1e-9


def test_an_output_that_has_ceased_to_matter_is_brought_back():
    def student(raw, y):
        df, z = 2 + jnp.exp(raw[0]), (y - raw[1]) * jnp.exp(-raw[2])
        return (df + 1) / 2 * jnp.log1p(z**2 / df) + raw[2] + 1 / (4 * df)  # the constant as a series, to compile fast

    y = 5e4 + 3e3 * np.random.default_rng(0).uniform(-1, 1, 3000)  # the best degrees of freedom are infinite
    tail, centre, log_scale = start_of(student, y, 3)
    assert abs(tail) < 3 and centre == pytest.approx(y.mean(), abs=100)
    assert log_scale == pytest.approx(np.log(y.std()), abs=0.2)


def test_a_mixture_starts_with_its_components_apart():
    def mixture(raw, y):
        return -jax.nn.logsumexp(stats.norm.logpdf(y, raw[:2], jnp.exp(raw[2:])))

    random = np.random.default_rng(0)
    start = start_of(mixture, random.choice([900.0, 1500.0], 3000) + random.normal(0, 100, 3000), 4)
    np.testing.assert_allclose(np.sort(start[:2]), [900, 1500], atol=15)


def test_outputs_that_must_be_in_order_find_a_finite_start():
    def interval(raw, y):
        return jnp.log(raw[1] - raw[0]) + ((y - (raw[0] + raw[1]) / 2) / (raw[1] - raw[0])) ** 2 / 2

    y = np.random.default_rng(0).normal(50, 4, 1000)
    np.testing.assert_allclose(start_of(interval, y, 2), y.mean() + y.std() * np.array([-0.5, 0.5]), rtol=1e-3)


def test_a_loss_that_ignores_shifts_starts_at_zero():
    class WithinGroups(jb.GroupLoss):
        def __call__(self, raw, y, mask):
            return jnp.var(raw - y, where=mask)

    X = np.random.default_rng(0).uniform(size=(500, 3))
    model = jb.fit(X, 100 * X[:, 0], WithinGroups(), group=np.arange(500) // 5, n_estimators=50)
    assert abs(model.start[0]) < 1e-6 and np.std(model.predict(X) - 100 * X[:, 0]) < 3


def test_a_loss_that_falls_without_end_is_refused_by_fit_and_check_loss_alike():
    X = np.random.default_rng(0).normal(size=(100, 1))
    for loss in (lambda raw, y: -((raw - y) ** 2), lambda raw, y: y - raw):
        with pytest.raises(ValueError, match="has no minimum"):
            jb.fit(X, X[:, 0], loss)
        assert [problem.kind for problem in jb.check_loss(loss, X[:, 0]).problems] == ["no minimum"]


def test_an_output_on_a_tiny_scale_has_not_ceased_to_matter():
    y = np.random.default_rng(0).normal(50, 1, (200, 2)) * [1, 1e4]
    np.testing.assert_allclose(start_of(lambda raw, y: ((raw - y) ** 2).sum(), y, 2), y.mean(0), rtol=1e-4)


@pytest.mark.parametrize("case", ["saturation", "threshold"])
def test_outputs_that_multiply_are_not_led_astray_by_zeros(case):
    x = np.random.default_rng(0).choice([1.0, 3, 10, 30, 100], 1000)
    if case == "saturation":
        start = start_of(lambda raw, y: (y[0] - raw[0] * y[1] / (raw[1] + y[1])) ** 2, (300 * x / (9 + x), x), 2)
    else:
        y = np.random.default_rng(1).normal(9 * (x + 400 - 430), 1), x + 400
        start = start_of(lambda raw, y: jnp.hypot(y[0] - raw[1] * (y[1] - raw[0]), 5), y, 2)
    np.testing.assert_allclose(start, [300, 9] if case == "saturation" else [430, 9], rtol=0.01)


def test_targets_that_are_all_alike_are_their_own_start():
    assert start_of(lambda raw, y: y * jnp.exp(raw) - raw, np.array([1e-3]))[0] == pytest.approx(np.log(1e3), rel=1e-4)


@pytest.mark.parametrize("slope", [-0.4, 0.4])
def test_a_divisor_is_found_on_either_side_of_its_pole(slope):
    random = np.random.default_rng(0)
    dose = random.uniform(20, 90, 500)
    y = np.log(dose / 200) / slope + random.normal(0, 0.1, 500)
    start = start_of(lambda raw, y: (y[0] - jnp.log(y[1] / raw[0]) / raw[1]) ** 2, (y, dose), 2)
    np.testing.assert_allclose(start, [200, slope], rtol=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_a_narrow_domain_far_from_the_targets_is_found_between_the_loss_s_own_numbers(seed):
    random = np.random.default_rng(seed)
    low = float(random.choice([-1, 1]) * random.uniform(300, 5000))
    high, ends, y = low + 40, np.array([low, low + 40]), random.normal(0.5, 0.2, 200)
    written = lambda raw, y: (jnp.log((raw - low) / (high - raw)) - y) ** 2  # noqa: E731
    closed_over = lambda raw, y: (jnp.log(jnp.divide(*(jnp.array([1, -1]) * (raw - ends)))) - y) ** 2  # noqa: E731
    model = jb.fit(y[:, None], y, closed_over if seed % 2 else written, n_estimators=1)
    assert model.start[0] == pytest.approx(low + 40 * scipy.special.expit(y.mean()), abs=0.01)


@pytest.mark.parametrize("unit", [1e-27, 3e9, 6e24])
def test_a_score_in_extreme_units_is_found_and_learned_from_ordinary_targets(unit):
    X = np.random.default_rng(0).uniform(1, 3, (500, 1))
    model = jb.fit(X, X[:, 0], lambda raw, y: (jnp.sqrt(1 + (raw / unit) ** 2) - y) ** 2, n_estimators=60)
    assert np.abs(np.sqrt(1 + (model.predict(X).astype(float) / unit) ** 2) - X[:, 0]).mean() < 0.05


def test_a_population_s_size_does_not_start_among_the_gamma_function_s_poles():
    def unmarked(raw, y):
        return gammaln(raw + 1) - gammaln(raw - 99) - gammaln(raw - 149) + gammaln(raw - 249 + y)

    y = np.random.default_rng(0).hypergeometric(150, 850, 100, 500).astype(float)
    assert start_of(unmarked, y)[0] == pytest.approx(150 * 100 / y.mean(), rel=0.02)


def test_many_classes_on_many_rows_start_at_their_shares_though_the_sample_s_survey_is_kept():
    shares = 0.5 ** np.arange(12)
    y = np.random.default_rng(0).choice(12, 60_000, p=shares / shares.sum())
    start = start_of(optax.softmax_cross_entropy_with_integer_labels, y, 12)
    np.testing.assert_allclose(jax.nn.softmax(start), np.bincount(y) / len(y), rtol=0.01)
