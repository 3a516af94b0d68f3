"""Sorts and running totals against NumPy, with the native code and without."""

import jax
import numpy as np
import pytest

from jaxboost.kernels import order


@pytest.fixture(params=["native", "xla"], autouse=True)
def either_version(request, monkeypatch):
    if request.param == "xla":
        monkeypatch.setattr(order, "library", lambda: None)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("size", [1, 13, 160, 161, 5000])
def test_sorting_is_stable(dtype, size):
    random, limits = np.random.default_rng(size), np.iinfo(dtype)
    tied = random.choice([limits.min, -1, 0, 256, limits.max], (3, size))
    keys = np.concatenate([tied, random.integers(limits.min, limits.max, (3, size)), np.ones((1, size), int)])
    with jax.enable_x64():
        places, in_order = jax.jit(jax.vmap(order.sorted_order))(keys.astype(dtype))
    np.testing.assert_array_equal(places, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(in_order, np.sort(keys))


def test_running_totals():
    values = np.random.default_rng(0).integers(-1000, 1000, (5, 3001), np.int32)
    np.testing.assert_array_equal(jax.vmap(order.running_maxima, 1)(values.T), np.maximum.accumulate(values, 1))
    for dtype in np.int32, np.float32, np.float64:
        with jax.enable_x64():
            sums = jax.jit(jax.vmap(order.running_sums))(values.astype(dtype))
        assert sums.dtype == dtype
        np.testing.assert_array_equal(sums, values.cumsum(1))


def test_running_sums_have_a_gradient():
    slopes = jax.grad(lambda values: order.running_sums(values).sum())(np.ones(4, np.float32))
    assert slopes.tolist() == [4, 3, 2, 1]


def test_beside_a_gpu_no_cpu_backend_is_needed(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(order, "register", lambda: pytest.fail("this would start the CPU backend"))
    assert order.sorted_order(np.int32([3, 1, 2]))[0].tolist() == [1, 2, 0]
