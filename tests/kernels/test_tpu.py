"""The TPU kernels, on whatever device is here."""

import pytest

from jaxboost.devices.checks import CHECKS
from jaxboost.kernels import TpuKernels, select, tpu


@pytest.mark.parametrize("name", ["histogram", "partition", "leaf sums", "leaf values", "derivatives"])
def test_kernels_pass_the_device_checks(name, monkeypatch):
    monkeypatch.setattr(tpu, "_CHUNK_BYTES", 1)  # chunks of 128 rows, the last overlapping
    CHECKS[name](TpuKernels(), 301)


def test_they_are_the_default_on_a_tpu():
    assert select("auto", "tpu") == TpuKernels() != select("xla", "tpu")
