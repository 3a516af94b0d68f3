"""Float64 is slow on a GPU and imitated on a TPU, so a fit takes it only where it must."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.compiler.jaxprs import equations

RANDOM = np.random.default_rng(0)
X, NOISE = RANDOM.normal(size=(4000, 1)), RANDOM.normal(size=4000)
PRICES = RANDOM.integers(1000, 9000, 4000) / 10
ORDINARY = {
    "kelvins": 310 + 0.4 * NOISE,
    "latitudes": 40.75 + 0.03 * NOISE,
    "integer revenues": np.exp(16 + NOISE).astype(np.int64),
    "revenues past int32": np.exp(21 + NOISE).astype(np.int64),
    "differences of prices": (PRICES + RANDOM.integers(1, 30, 4000) / 10) - PRICES,
}
BLURRED = {
    "a large constant": 1e5 + NOISE,
    "an integer constant": 10**9 + (100 * NOISE).astype(np.int64),
    "tight clusters": 1e6 * RANDOM.integers(1, 20, 4000) + NOISE,
    "identifiers": {"value": NOISE, "id": RANDOM.integers(2**40, size=4000)},
}


@pytest.mark.parametrize("n_rows", [200, 4000])
@pytest.mark.parametrize("name", [*ORDINARY, *BLURRED])
def test_only_targets_that_float32_would_blur_are_widened(name, n_rows):
    y = jax.tree.map(lambda values: values[:n_rows], (ORDINARY | BLURRED)[name])
    data = jb.Dataset(X[:n_rows], y)
    assert data.layout.dtype == (np.float32 if name in ORDINARY else np.float64)
    jax.tree.map(lambda held, given: np.testing.assert_allclose(held[:n_rows], given, rtol=1e-7), data.rows.y, y)


def test_the_narrowest_float32_targets_fit_as_well_as_centred_ones():
    signal = np.sin(3 * X[:, 0]) / 0.7
    shift = next(shift for shift in 1.5 * 2.0 ** np.arange(20, 0, -1) if is_narrow(signal + 0.05 * NOISE + shift))

    def error(shift):
        model = jb.fit(X, signal + 0.05 * NOISE + shift, n_estimators=150, learning_rate=0.05, max_depth=3)
        return np.abs(model.predict(X) - shift - signal).mean()

    assert shift > 500 and error(shift) < 1.05 * error(0)


def is_narrow(y):
    return jb.Dataset(X, y).layout.dtype == np.float32


@pytest.mark.parametrize(("chosen", "expected"), [(None, {"HIGHEST"}), ("bfloat16", {"DEFAULT", "HIGHEST"})])
def test_a_losss_matrix_products_keep_full_precision_unless_the_caller_chose(chosen, expected):
    def loss(raw, y):
        return jnp.sum((jnp.array([[1.0, 0.5], [0.0, 1.0]]) @ raw - y) ** 2)

    data = jb.Dataset(X[:50], np.stack([NOISE[:50], X[:50, 0]], 1))
    with jax.default_matmul_precision(chosen):
        program = jax.make_jaxpr(lambda data: jb.boost(data, loss, jb.Config(n_estimators=1, n_outputs=2)).values)(data)
    products = [each for each in equations(program.jaxpr) if each.primitive.name == "dot_general"]
    precisions = {each.params["precision"] and each.params["precision"][0].name for each in products}
    assert precisions == expected  # those that mix the outputs' trees are always exact
