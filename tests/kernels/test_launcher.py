"""The launcher, against a mock driver that refuses to load code while a program is running."""

import importlib.util
import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest

from jaxboost.kernels import cuda
from jaxboost.kernels.cuda import launcher, nvrtc
from tests.kernels.mock_cuda import MockGpu, built, driver, needs_mock, variable

COMMAND_BUFFER_COMPATIBLE = 1


def add_up(module, kernel="float32_sums", shared_words=8):
    values, leaf = jnp.ones((1, 10)), jnp.zeros((1, 10), jnp.uint16)
    (sums,) = module.launch(kernel, [values, leaf], [jnp.zeros(2)], [10, 1, 2, 1], blocks=1, shared_words=shared_words)
    return sums.tolist()


@pytest.fixture
def sums():
    return MockGpu().module("sums.cu", **cuda.SUM_DIGITS)


@pytest.fixture
def unloaded(sums, tmp_path):
    """A copy of the kernels that no GPU has loaded."""
    path = next(path for options, path in built.items() if "sums.cu" in options[0] and "-DTHREADS=32" in options)
    return launcher.Module(launcher.add_image(shutil.copy(path, tmp_path).encode(), driver()._name), sums.threads)


@needs_mock
def test_code_is_loaded_once_and_launches_can_be_recorded_in_a_graph(unloaded):
    before = variable("n_modules").value
    assert add_up(unloaded) == add_up(unloaded, shared_words=20_000) == [10, 0]
    assert variable("n_modules").value == before + 1 and variable("n_left_pushed").value == 0
    assert variable("traits").value & COMMAND_BUFFER_COMPATIBLE


@needs_mock
def test_a_gpu_that_is_stuck_loading_does_not_hold_up_another(unloaded):
    before, variable("first_gpu_waits").value = variable("n_modules").value, 1
    assert add_up(unloaded) == [10, 0]
    assert variable("n_modules").value == before + 2


@needs_mock
@pytest.mark.parametrize(
    ("kernel", "shared_words", "message"),
    [
        ("absent", 8, "cuModuleGetFunction returned CUDA_ERROR_NOT_FOUND"),
        ("float32_sums", 2**15, "cuFuncSetAttribute returned CUDA_ERROR_INVALID_VALUE"),
        ("float32_sums", 1, "cuLaunchKernel returned 719"),  # the mock saw shared memory overrun
    ],
)
def test_a_driver_error_is_raised_by_name(sums, kernel, shared_words, message):
    with pytest.raises(Exception, match=message):
        add_up(sums, kernel, shared_words)
    assert variable("n_left_pushed").value == 0


@needs_mock
def test_a_missing_driver_is_named(sums, tmp_path):
    lost = launcher.Module(launcher.add_image(b"code", str(tmp_path / "absent.so")), sums.threads)
    with pytest.raises(Exception, match=r'absent\.so.*kernels="xla"'):
        add_up(lost)


@pytest.mark.parametrize(
    ("plugin", "packages", "system", "expected"),
    [
        (13, [13], [], "nvidia/cu13/lib/libnvrtc.so.13"),
        (12, [12], [], "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        (12, [12, 13], [], "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),  # another library brought the newer one
        (13, [12, 13], [], "nvidia/cu13/lib/libnvrtc.so.13"),
        (12, [], [12], "libnvrtc.so.12"),
        (12, [13], [13], None),
    ],
)
def test_nvrtc_is_found_for_either_cuda(monkeypatch, tmp_path, plugin, packages, system, expected):
    layouts = {12: ("nvidia_cuda_nvrtc_cu12", "cuda_nvrtc"), 13: ("nvidia_cuda_nvrtc", "cu13")}
    for major in packages:
        name, folder = layouts[major]
        files = [f"nvidia/{folder}/lib/libnvrtc{each}.so.{major}" for each in ("", "-builtins", ".alt")]
        for file in (*files, f"{name}-1.dist-info/METADATA"):
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(f"Name: {name}\n")
        (tmp_path / f"{name}-1.dist-info/RECORD").write_text("".join(f"{file},,\n" for file in files))
    (tmp_path / f"jax_cuda{plugin}_plugin").mkdir()

    def load(path):
        if not Path(path).exists() and path not in [f"libnvrtc.so.{major}" for major in system]:
            raise OSError(path)
        return path.removeprefix(f"{tmp_path}/")

    with monkeypatch.context() as patch:
        patch.setattr("sys.path", [str(tmp_path)])
        patch.setattr(importlib.util, "find_spec", lambda name: (tmp_path / name).exists())
        patch.setattr(nvrtc.ctypes, "CDLL", load)
        assert nvrtc.library.__wrapped__() == expected
