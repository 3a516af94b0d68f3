"""The TPU kernels, on whatever device is here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxboost.devices.checks import CHECKS, random_table
from jaxboost.kernels import TpuKernels, select, tpu


@pytest.mark.parametrize("name", ["histogram", "partition", "leaf sums", "leaf values", "derivatives"])
def test_kernels_pass_the_device_checks(name, monkeypatch):
    monkeypatch.setattr(tpu, "_CHUNK_BYTES", 1)  # chunks of 128 rows, the last overlapping
    CHECKS[name](TpuKernels(), 301)


def test_the_histograms_products_follow_the_rows_that_are_counted(monkeypatch):
    monkeypatch.setattr(tpu, "_CHUNK_BYTES", 1)
    rng, n_rows, n_slots, multiplied, einsum = np.random.default_rng(0), 5000, 16, [], jnp.einsum

    def counting(formula, digits, bins, **options):
        jax.debug.callback(lambda: multiplied.append(digits.size))
        return einsum(formula, digits, bins, **options)

    monkeypatch.setattr(jnp, "einsum", counting)
    slot = np.int32(rng.choice([0, 5, n_slots], n_rows, p=[0.1, 0.01, 0.89]))
    sums = TpuKernels().histogram(random_table(rng, n_rows, 2), jnp.ones((3, n_rows), jnp.int32), slot, n_slots)
    np.testing.assert_array_equal(sums[:, 0, 0].sum(1), np.bincount(slot)[:-1])
    n_chunks = np.ceil(np.bincount(slot)[:-1] / 128).sum()
    assert sum(multiplied) == n_chunks * 128 * 3 * 4  # digits of each statistic, once and not for each slot


def test_they_are_the_default_on_a_tpu():
    assert select("auto", "tpu") == TpuKernels() != select("xla", "tpu")
