"""What is compiled, when, and for how long it is kept."""

import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend

import jaxboost as jb
from jaxboost.compiler import tracing
from tests.compilations import compilations

random = np.random.default_rng(0)
X, Y = random.normal(size=(900, 3)), random.normal(size=900)
SHIFT = 0.0


class Shifted(jb.Loss):
    shift: float = 0.0

    def __call__(self, raw, y):
        return (raw - y - self.shift) ** 2


def test_a_second_fit_compiles_nothing():
    jb.fit(X, Y, Shifted(), n_estimators=3, max_depth=3)
    jb.fit(X, Y, lambda raw, y: abs(raw - y), n_estimators=3, max_depth=3)
    with compilations() as compiled:
        changes = dict(learning_rate=0.5, reg_lambda=7, min_samples_leaf=3, subsample=0.5, colsample_bynode=0.5)
        jb.fit(X, Y, Shifted(2), n_estimators=70, max_depth=3, random_state=5, **changes)
        jb.fit(X[:850], Y[:850], Shifted(), sample_weight=random.random(850), max_depth=3)
        model = jb.fit(X, Y, lambda score, target: abs(score - target), n_estimators=3, max_depth=3)
        for n_rows in range(1, 500, 7):
            model.predict(X[:n_rows])
    assert compiled == []


def test_edits_to_what_a_loss_refers_to_take_effect(monkeypatch):
    table = np.zeros(2, np.float32)

    def loss(raw, y):
        return (raw - y - SHIFT - jnp.sum(table)) ** 2

    def start():
        return jb.fit(X, Y, loss, n_estimators=1, max_depth=3).start[0] - Y.mean()

    assert start() == pytest.approx(0, abs=1e-4)
    table[:] = 1
    assert start() == pytest.approx(2, abs=1e-4)
    monkeypatch.setitem(globals(), "SHIFT", 5.0)
    assert start() == pytest.approx(7, abs=1e-4)


def test_traces_differ_exactly_when_functions_do():
    def described(function):
        return tracing.trace(function, np.float32(0)).code

    assert described(lambda x: jax.nn.relu(x) * 2) == described(lambda z: jax.nn.relu(z) * 2)
    assert described(lambda x: x * 0.1) != described(lambda x: x * 0.1000001)
    assert described(lambda x: x**2) != described(lambda x: x**3)
    one, two = (
        tracing.trace(jax.jit(lambda x, c=c: x + jnp.sum(np.full(50, c, np.float32))), np.float32(0)) for c in (1, 2)
    )
    assert [tracing.run(call, each, np.float32(0)) for each in (one, two)] == [50, 100]


def call(function, argument):
    return function(argument)


def test_an_edited_derivative_rule_takes_effect():
    def start(shift):
        loss = jax.custom_jvp(lambda raw, y: (raw - y) ** 2)
        loss.defjvp(lambda x, dx: (loss(*x), 2 * (x[0] - x[1] - shift) * dx[0]))
        return jb.init(jb.Dataset(X, Y), loss).start[0]

    assert start(3.0) - start(0.0) == pytest.approx(3, abs=1e-3)


def test_old_programs_are_freed():
    def live_after(numbers):
        for number in numbers:
            tracing.run(call, tracing.trace(lambda x, n=number: x + n, np.float32(0)), np.float32(0))
        gc.collect()
        return len(get_backend().live_executables())

    assert live_after(range(30)) >= live_after(range(30, 70))


def test_importing_starts_nothing():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxboost
assert before == {name: jax.config.values[name] for name in before}
assert not {"sklearn", "matplotlib", "optax", "pandas"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_without_the_compiled_library_fits_agree_and_warn_once():
    script = """
import sys, warnings, numpy as np
sys.modules["jaxboost_native"] = None
import jaxboost
X = np.random.default_rng(0).normal(size=(900, 3))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    models = [jaxboost.fit(X, X[:, 0] * X[:, 1], n_estimators=5, max_depth=3) for _ in range(2)]
print(sum("slow" in str(w.message) for w in caught), *models[1].predict(X[:20]))
"""
    warned, *slow = map(float, subprocess.check_output([sys.executable, "-c", script]).split())
    assert warned == 1
    np.testing.assert_allclose(
        slow, jb.fit(X, X[:, 0] * X[:, 1], n_estimators=5, max_depth=3).predict(X[:20]), atol=1e-5
    )


@pytest.mark.parametrize("device", [None, 0])
def test_a_first_fit_compiles_each_program_once(device):
    """The start and the rounds are compiled ahead of their calls, which must then find them."""
    scale = jax.device_put(np.float32(2), None if device is None else jax.devices()[device])
    with compilations() as compiled:
        jb.fit(np.arange(40.0)[:, None], np.arange(40.0), lambda raw, y: scale * (raw - y) ** 6, n_estimators=2)
    assert compiled.count("jit(_advance)") == compiled.count("jit(begin)") == 1
