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
from jaxboost.boosting.driving import inlining_pays
from jaxboost.boosting.setup import set_up
from jaxboost.compiler import programs, tracing
from jaxboost.objective.seam import Objective
from tests.compilations import compilations

X, Y = np.random.default_rng(0).normal(size=(900, 3)), np.random.default_rng(1).normal(size=900)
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
        jb.fit(X[:850], Y[:850], Shifted(), n_estimators=9, max_leaves=17)
        model = jb.fit(X, Y, lambda score, target: abs(score - target), n_estimators=3, max_depth=3)
        for n_rows in range(1, 500, 7):
            model.predict(X[:n_rows])
    assert compiled == []


def test_only_a_ready_made_loss_keeps_its_trace():
    data, power = jb.Dataset(X, Y[:, None]), [2]

    def slopes(loss):
        return set_up(data, jb.losses.Masked(loss), jb.Config(), {}).objective.slopes

    assert slopes(jb.losses.Huber()) is slopes(jb.losses.Huber())
    assert slopes(jb.losses.Huber()).code != slopes(jb.losses.Squared()).code
    with jax.default_matmul_precision("bfloat16"):
        under_other_settings = slopes(jb.losses.Huber())
    assert under_other_settings is not slopes(jb.losses.Huber())

    def edited(raw, y):
        return (raw - y) ** power[0]

    before, power[0] = slopes(edited), 4
    assert slopes(edited).code != before.code


@pytest.mark.parametrize(
    ("loss", "settings", "n_programs"),
    [
        (lambda raw, y: (raw - y) ** 4, {"n_estimators": 400}, 0),
        (jb.losses.Squared(), {"n_estimators": 400}, 1),
        (lambda raw, y: (raw - y) ** 4, {}, 1),  # one for the pilot's folds and the final run together
        (lambda raw, y: sum((raw - y + k / 99) ** 2 for k in range(40)), {}, 0),
    ],
    ids=["may be edited", "ready-made", "default", "long loss"],
)
def test_rounds_are_one_program_where_that_repays_its_compiling(loss, settings, n_programs):
    jax.clear_caches()
    with compilations() as compiled:
        jb.fit(X[:200], np.random.default_rng(0).normal(X[:200, 0]), loss, max_leaves=4, **settings)
    assert sum("_rounds_inlined" in name for name in compiled) == n_programs


def test_more_rows_repay_one_program_sooner():
    def pays(n_rows):
        data = jb.Dataset(np.resize(X, (n_rows, 3)), np.resize(Y, n_rows))
        return inlining_pays(set_up(data, jb.losses.Squared(), jb.Config(), {}).on(data), 100, may_be_edited=False)

    assert pays(300_000) and not pays(100_000)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are options of the CPU's compiler")
def test_a_program_does_not_store_what_its_loop_leaves_unchanged():
    def loop(x, y):
        return jax.lax.while_loop(lambda x: x[0] < 9, lambda x: jnp.where(y > 0, x + 2 * y, x * (1 - y)), x)

    rows = np.ones((2, 2**16), np.float32)
    assert programs.program(loop, *rows).lower(*rows).compile().memory_analysis().temp_size_in_bytes < 2**12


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
    assert [programs.run(call, each, np.float32(0)) for each in (one, two)] == [50, 100]


def call(function, argument):
    return function(argument)


def loss_from(parts):
    """A loss in which each of `parts` is used in one way."""
    shared, table, private = jnp.asarray(parts["shared"]), np.array(parts["table"]), jnp.asarray(parts["private"])

    @jax.custom_jvp
    def forward(x):
        return shared[0] * x

    forward.defjvp(lambda x, dx: (forward(*x), (shared[1] + private[1] + parts["jvp"]) * dx[0]))

    @jax.custom_vjp
    def backward(x):
        return x

    backward.defvjp(lambda x: (x, None), lambda _, slope: (slope * shared[1] * parts["vjp"],))
    nested = jax.jit(lambda x: x * table.sum() + jnp.asarray(parts["nested"])[1] * x)

    def loss(raw, y):
        looped = jax.lax.fori_loop(0, parts["turns"], lambda _, x: x * parts["in a loop"], raw)
        return parts["operation"](forward(raw) + backward(raw) + nested(raw) + looped - y) ** parts["power"]

    return loss


PARTS = {  # two values for each
    "shared": ([1.0, 2.0], [1.0, 3.0]),
    "table": ([1.0, 2.0], [1.0, 2.5]),
    "private": ([1.0, 2.0], [1.0, 4.0]),
    "nested": ([0.0, 1.0], [0.0, 1.5]),
    "jvp": (0.0, 1e-2),
    "vjp": (1.0, 2.0),
    "turns": (2, 3),
    "in a loop": (0.5, 0.6),
    "operation": (jnp.tanh, jnp.sin),
    "power": (2, 4),
}


@pytest.mark.parametrize("edited", PARTS)
def test_losses_that_differ_in_one_place_never_share_a_gradient(edited):
    random, data, raw = np.random.default_rng(len(edited)), jb.Dataset(X[:8], Y[:8]), np.float32(0.03)
    parts = {name: values[random.integers(2)] for name, values in PARTS.items()}
    gradients = []
    for value in PARTS[edited]:
        loss = loss_from(parts | {edited: value})
        objective = set_up(data, loss, jb.Config(), {}).on(data).objective
        with programs.from_host():
            gradients.append(np.asarray(objective.read(np.full((1, len(objective.weight)), raw)).gradient)[0, 0])
        assert gradients[-1] == pytest.approx(float(jax.grad(loss)(raw, np.float32(Y[0]))), rel=1e-4)
    assert gradients[0] != pytest.approx(gradients[1], rel=1e-4)


def test_an_edited_rule_on_a_learned_field_takes_effect():
    def fitted_scale(slope):
        through = jax.custom_jvp(lambda value: value)
        through.defjvp(lambda value, change: (value[0], slope * change[0]))

        class Scaled(jb.Loss):
            log_scale: float = jb.learned(0.0)

            def __call__(self, raw, y):
                return (y - raw) ** 2 * jnp.exp(-2 * through(self.log_scale)) / 2 + through(self.log_scale)

        return np.exp(jb.fit(X, 5 * Y, Scaled(), n_estimators=1, learning_rate=1e-6).loss.log_scale)

    assert fitted_scale(0.0) == 1 and fitted_scale(1.0) == pytest.approx(5 * Y.std(), rel=1e-3)


def test_a_rule_that_differs_only_in_a_later_derivative_is_not_shared_under_a_transformation():
    def curvature(second):
        slope = jax.custom_jvp(lambda x: 2 * x)
        slope.defjvp(lambda x, dx: (slope(*x), second * dx[0]))
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvp(lambda x, dx: (square(*x), slope(*x) * dx[0]))
        return programs.run(slope_of, tracing.trace(jax.grad(square), np.float32(0)), np.float32(1))

    assert [curvature(2.0), curvature(5.0)] == [2, 5]


def slope_of(function, argument):
    return jax.grad(function)(argument)


def test_a_flag_that_changes_compiling_is_part_of_the_key():
    def names(quick):
        jax.config.update("jax_disable_most_optimizations", quick)  # the fixture in conftest.py puts it back
        with compilations() as compiled:
            jb.fit(X, Y, lambda raw, y: (raw - y) ** 2 / 7, n_estimators=1)
        return compiled

    assert "jit(slopes_stored)" in names(False) and "jit(slopes_stored)" in names(True) and names(False) == []


def test_old_programs_are_freed():
    def live_after(numbers):
        for number in numbers:
            programs.run(call, tracing.trace(lambda x, n=number: x + n, np.float32(0)), np.float32(0))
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


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_an_edit_compiles_only_the_loss_and_that_once(n_outputs):
    def fit(power):
        jb.fit(X, Y, lambda raw, y: jnp.sum(jnp.hypot(raw - y, 0.3) ** power), n_outputs=n_outputs, n_estimators=20)

    fit(1.25)
    with compilations() as compiled:
        fit(1.35)
    assert compiled == ["jit(slopes_stored)"]


def test_a_smooth_loss_takes_two_passes_a_round(monkeypatch):
    passes, read = [], Objective.read
    monkeypatch.setattr(Objective, "read", lambda *given, **named: passes.append(1) or read(*given, **named))
    at_round = {}
    callbacks = [lambda progress: at_round.update({progress.round: len(passes)})]
    jb.fit(
        X,
        X[:, 0] + Y > 0,
        lambda raw, y: jax.nn.softplus(raw) - y * raw,
        n_estimators=60,
        learning_rate=0.05,
        min_samples_leaf=30,
        callbacks=callbacks,
    )
    assert 2 <= (at_round[60] - at_round[10]) / 50 < 2.3


def test_the_persistent_cache_serves_every_program(tmp_path):
    script = f"""
import jax, numpy as np, jaxboost
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
X, loss = np.random.default_rng(0).normal(size=(300, 2)), lambda raw, y: abs(raw - y)
fitted = jaxboost.fit(X, X[:, 0], loss, n_estimators=3)
boosted = jaxboost.boost(jaxboost.Dataset(X, X[:, 0]), loss, jaxboost.Config(n_estimators=3))
print(events.count("cache_misses"), events.count("cache_hits"), fitted.values.sum(), boosted.values.sum())
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script], text=True).split() for _ in range(2))
    assert int(first[0]) > 5 and second[:2] == ["0", str(int(first[0]) + int(first[1]))] and first[2:] == second[2:]


def test_a_fit_works_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        strict = jb.fit(X, Y, Shifted(), n_estimators=3)
    np.testing.assert_array_equal(strict.predict(X), jb.fit(X, Y, Shifted(), n_estimators=3).predict(X))


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "jitted"])
def test_a_loss_that_closes_over_a_numpy_array_is_traced_in_either_precision(wrap):
    grid = np.linspace(-1, 1, 5)
    loss = wrap(lambda raw, y: jnp.log(jnp.cosh(grid + raw - y)).sum())
    for unit, dtype in (200, np.float64), (1, np.float32):
        model = jb.fit(X, unit * X[:, 0].clip(-1, 1), loss, n_estimators=30)
        assert model.values.dtype == dtype and np.corrcoef(model.predict(X), X[:, 0].clip(-1, 1))[0, 1] > 0.99


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_numpy_array_that_was_edited_in_place_is_not_stale(shape):
    shift = np.zeros(shape)
    for value in 0, 5:
        shift[...] = value
        model = jb.fit(X, Y, lambda raw, y: jnp.mean((raw - y - shift) ** 2), n_estimators=1)
        assert model.start[0] == pytest.approx(Y.mean() + value, abs=1e-4)
