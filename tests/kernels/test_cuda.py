"""The real CUDA source and the real launcher, on host threads behind a mock driver."""

import ctypes
import functools
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxboost.devices.checks import CHECKS, random_table
from jaxboost.kernels import Kernels, cuda, native, nvrtc, select

pytestmark = pytest.mark.skipif(
    native.library() is None or not shutil.which("g++"), reason="needs the compiled library and g++"
)
MOCK = Path(__file__).with_name("mock_cuda")


def build(source, output, *options):
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic", "-x", "c++", *options]
    subprocess.run([*command, str(source), "-o", str(output), "-ldl"], check=True)
    return str(output)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    path = build(MOCK / "driver.cc", tmp_path_factory.mktemp("cuda") / "driver.so", "-I", jax.ffi.include_dir())
    loaded, handler = ctypes.CDLL(path), getattr(native.library(), cuda.LAUNCH)
    ctypes.c_void_p.in_dll(loaded, "real_handler").value = ctypes.cast(handler, ctypes.c_void_p).value
    jax.devices("cpu")
    jax.ffi.register_ffi_target(cuda.LAUNCH, jax.ffi.pycapsule(loaded.handler_with_stream), platform="cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield loaded


@functools.cache
def host_image(driver, defines):
    output = Path(driver).with_name("_".join(str(value) for _, value in defines) + ".so")
    options = [f"-D{name}={value}" for name, value in defines]
    options += ["-fsanitize=shift-exponent,integer-divide-by-zero,alignment", "-fsanitize-undefined-trap-on-error"]
    return cuda.add_image(build(MOCK / "host.h", output, "-I", nvrtc.SOURCE.parent, *options).encode(), driver)


@jax.tree_util.register_static
@dataclass(frozen=True)
class HostKernels(cuda.CudaKernels):
    driver: str = ""

    def image(self, defines):
        return host_image(self.driver, defines)


@pytest.fixture
def kernels(driver):
    """Small blocks, so that a few thousand rows make many tiles, and shares that straddle slots."""
    return HostKernels(multiprocessors=3, threads=32, items=8, least_share=100, driver=driver._name)


def counter(driver, name):
    return ctypes.c_int.in_dll(driver, name).value


@pytest.mark.parametrize("name", ["histogram", "partition", "leaf sums", "derivatives", "best-first tree"])
def test_kernels_pass_the_device_checks(kernels, driver, name):
    launches = counter(driver, "n_launches")
    CHECKS[name](kernels, 2001)
    assert counter(driver, "n_launches") > launches or name == "derivatives"
    assert counter(driver, "n_left_pushed") == 0


def test_an_h100s_own_sizes_match_the_xla_twin(driver):
    rng, n_rows = np.random.default_rng(0), 9000
    table, leaf = random_table(rng, n_rows, 28), rng.integers(0, 8, n_rows, np.uint16)
    statistics = rng.integers(-1000, 1000, (3, n_rows), np.int32)
    split = rng.integers(0, 28, 8, np.int32), rng.integers(0, 256, (8, 32), np.uint8), np.arange(8, 16, dtype=np.int32)

    @jax.jit
    def stages(kernels):
        histogram = kernels.histogram(table, statistics, leaf.astype(np.int32), 7)
        sums = kernels.leaf_sums(jax.numpy.asarray(statistics, np.float32), leaf[None], 8)
        return histogram, kernels.partition(table, jax.numpy.asarray(leaf), *map(jax.numpy.asarray, split)), sums

    jax.tree.map(
        np.testing.assert_array_equal, stages(HostKernels(multiprocessors=4, driver=driver._name)), stages(Kernels())
    )


@pytest.mark.parametrize("n_rows", [1, 255, 256, 257])
def test_row_counts_around_a_tile(kernels, n_rows):
    rng = np.random.default_rng(n_rows)
    arguments = random_table(rng, n_rows, 28), rng.integers(-9, 9, (3, n_rows), np.int32), np.zeros(n_rows, np.int32), 2
    found, expected = (jax.jit(each.histogram, static_argnums=3)(*arguments) for each in (kernels, Kernels()))
    np.testing.assert_array_equal(found, expected)


def test_leaf_sums_under_vmap_keep_extreme_terms(kernels):
    tiny, huge = np.finfo(np.float32).tiny, np.finfo(np.float32).max
    values = np.array([[[tiny, tiny, huge, -huge / 2, 2.0**24, 1, -(2.0**24), -0.0]]], np.float32)
    leaf = np.array([[0, 0, 1, 1, 2, 2, 2, 3]], np.uint16)
    sums = jax.vmap(lambda values: kernels.leaf_sums(values, leaf, 2048))(np.concatenate([values, -values]))
    np.testing.assert_array_equal(sums[:, 0, :4], np.float32([[1], [-1]]) * np.float32([2 * tiny, huge / 2, 1, 0]))


def test_a_module_is_loaded_once(kernels, driver):
    values, leaf = np.ones((1, 10), np.float32), np.zeros((1, 10), np.uint16)
    kernels.leaf_sums(values, leaf, 2).block_until_ready()
    loaded = counter(driver, "n_modules")
    assert kernels.leaf_sums(values, leaf, 3).tolist() == [[10, 0, 0]]
    assert counter(driver, "n_modules") == loaded


@pytest.mark.parametrize(
    ("kernel", "shared_words", "message"),
    [
        ("absent", 1, "cuModuleGetFunction returned CUDA_ERROR_NOT_FOUND"),
        ("count_slots", 2**15, "cuFuncSetAttribute returned CUDA_ERROR_INVALID_VALUE"),
        ("count_slots", 1, "cuLaunchKernel returned 719"),  # the mock saw shared memory overrun
    ],
)
def test_a_driver_error_is_raised_by_name(kernels, driver, kernel, shared_words, message):
    zeros = jax.numpy.zeros(4, np.int32)
    with pytest.raises(Exception, match=message):
        kernels._launch(kernel, [zeros], [zeros], [4, 4], blocks=1, shared_words=shared_words)[0].block_until_ready()
    assert counter(driver, "n_left_pushed") == 0


def test_a_missing_driver_is_named(kernels, tmp_path):
    lost = replace(kernels, driver=str(tmp_path / "absent.so"))
    with pytest.raises(Exception, match=r'absent\.so.*kernels="xla"'):
        lost.leaf_sums(np.ones((1, 4), np.float32), np.zeros((1, 4), np.uint16), 2).block_until_ready()


@pytest.mark.parametrize("name", ["cuda", "tpu"])
def test_another_devices_kernels_are_refused(name):
    with pytest.raises(ValueError, match="not on the CPU"):
        select(name, "cpu")


def test_the_cuda_kernels_are_not_the_default():
    assert not isinstance(select("auto", "gpu"), cuda.CudaKernels)
