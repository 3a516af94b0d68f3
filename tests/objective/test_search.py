"""The line searches, on curves whose minimum is known."""

import jax
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.compiler.programs import from_host, xp
from jaxboost.objective.search import close_search, rough_search
from jaxboost.objective.solvers.leaves import Line

CURVES = {  # the value and the slope; the nearest minimum is at 1
    "square": lambda x: ((x - 1) ** 2 / 2, x - 1),
    "kink": lambda x: (abs(x - 1), xp.sign(x - 1)),
    "plateau": lambda x: (xp.maximum(1 - x, 0), xp.where(x < 1, -1.0, 0.0)),
    "steep": lambda x: (xp.exp(3 * (x - 1)) / 3 - x, xp.exp(3 * (x - 1)) - 1),
    "redescending": lambda x: (xp.log1p((x - 1) ** 2) / 2, (x - 1) / (1 + (x - 1) ** 2)),
    "domain": lambda x: (xp.where(x < 1.2, (x - 1) ** 2 / 2, np.nan), xp.where(x < 1.2, x - 1, np.nan)),
}


def measured(curve, best):
    """The curve stretched so that its minimum is at each of `best`, and its slope at zero."""

    def measure(step):
        value, slope = curve(step / best)
        return (value - curve(0 * best)[0]) * best, slope

    return measure, curve(0 * best)[1]


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_a_close_search_finds_the_minimum_from_any_first_step_however_it_is_driven(curve):
    best = np.logspace(-5, 12, 35)

    def search():
        return close_search(*measured(curve, best), np.ones(35), 1e-9)

    with from_host():
        from_the_host = search()
    with jax.enable_x64():
        inlined = jax.jit(search)()
    for found in from_the_host / best, np.asarray(inlined) / best:
        assert (found > 1 - 1e-6).all() and (found < (4.1 if curve is CURVES["plateau"] else 1 + 1e-6)).all()


@pytest.mark.parametrize("name", CURVES)
def test_a_rough_search_is_within_a_small_factor_and_exact_on_a_parabola(name):
    best = np.logspace(-5, 12, 35) * 1.1
    with from_host():
        found = rough_search(*measured(CURVES[name], best), np.ones(35), 0.0, lambda found: found.done)
    np.testing.assert_allclose(np.log2(found.estimate / best), 0, atol=1e-9 if name == "square" else 2)


def test_a_search_stops_at_the_first_of_many_minima():
    def ripples(x):  # each dip is lower than the last
        return -xp.sin(x) - x / 10, -xp.cos(x) - 1 / 10

    with from_host():
        found = close_search(*measured(ripples, np.ones(20)), np.geomspace(1e-3, 1.5, 20), 1e-9)
    np.testing.assert_allclose(found, np.arccos(-0.1), rtol=1e-6)


def test_a_kinked_loss_s_leaves_are_mostly_found_in_one_pass(monkeypatch):
    passes, measure = [], Line.measure
    monkeypatch.setattr(Line, "measure", lambda *arguments: passes.append(None) or measure(*arguments))
    random = np.random.default_rng(0)
    X = random.normal(size=(3000, 5))
    y = X[:, 0] + X[:, 1] * X[:, 2] + random.standard_t(3, 3000)
    jb.fit(X, y, lambda raw, y: abs(raw - y).clip(0.5), n_estimators=100, learning_rate=0.05)
    assert 100 <= len(passes) < 130
