"""The plain-XLA kernels for GPUs, on whatever device is here."""

import jax
import numpy as np
import pytest

from jaxboost.devices.checks import CHECKS
from jaxboost.kernels import GpuKernels
from jaxboost.kernels.gpu import fixed_point_sums

sums = jax.jit(fixed_point_sums, static_argnums=2)


@pytest.mark.parametrize("name", ["histogram", "leaf sums", "derivatives"])
def test_kernels_pass_the_device_checks(name):
    CHECKS[name](GpuKernels(), 3001)


def test_sums_do_not_depend_on_the_order_of_the_terms():
    rng = np.random.default_rng(0)
    values, leaf = rng.standard_cauchy((1, 500)).astype(np.float32), rng.integers(0, 9, (1, 500), np.uint16)
    order = rng.permutation(500)  # too few rows to be spread over copies, so all of a leaf's share one cell
    np.testing.assert_array_equal(sums(values, leaf, 9), sums(values[:, order], leaf[:, order], 9))


def test_extreme_terms_survive():
    huge = np.finfo(np.float32).max
    values = np.array([[1e-36, 1e-36, huge, -huge / 2, 2.0**24, 1, -(2.0**24), np.inf, -np.inf]], np.float32)
    leaf = np.array([[0, 0, 1, 1, 2, 2, 2, 3, 3]], np.uint16)
    np.testing.assert_allclose(sums(values, leaf, 5)[0], [2e-36, huge / 2, 1, np.nan, 0], rtol=1e-6)


def test_the_fullest_cell_does_not_overflow():
    n_rows, value = 2**20, np.nextafter(np.float32(2), 0)
    found = sums(np.full((1, n_rows), value), np.zeros((1, n_rows), np.uint16), 2**16)
    np.testing.assert_allclose(found[0, 0], n_rows * value, rtol=1e-6)


def test_a_sum_of_sums_has_second_derivatives():
    leaf, values = np.array([[0, 9, 9]], np.uint16), np.array([[1.0, 2.0, 3.0]], np.float32)
    hessian = jax.jit(jax.hessian(lambda values: (GpuKernels().leaf_sums(values, leaf, 10) ** 2).sum()))(values)
    np.testing.assert_array_equal(hessian.reshape(3, 3), 2 * (leaf == leaf.T))
