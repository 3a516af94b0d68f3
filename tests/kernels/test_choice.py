"""What `kernels="auto"` does on a GPU. The CPU poses as one, and runs the CUDA kernels on the mock."""

import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxboost as jb
from jaxboost import kernels
from jaxboost.boosting import choice, defaults
from jaxboost.kernels import CudaKernels, GpuKernels, cuda, select
from jaxboost.kernels.cuda import launcher, nvrtc
from tests.kernels.mock_cuda import MockGpu, mock_kernels, needs_mock, planted, variable

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(700, 6))
Y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2]
SETTINGS = {"n_estimators": 3, "max_leaves": 8, "leaf_solver": "newton"}


@pytest.fixture
def on_gpu(monkeypatch):
    """A function that makes the CPU an NVIDIA GPU with the given kernels."""
    jax.config.update("jax_disable_most_optimizations", True)  # conftest.py puts it back

    def pose(candidate):
        monkeypatch.setattr(kernels, "_GPUS", ("cpu",))
        monkeypatch.setattr(cuda, "is_nvidia", lambda _: True)
        monkeypatch.setattr(nvrtc, "library", lambda: "present")
        monkeypatch.setattr(cuda, "for_device", lambda _: candidate)

    return pose


def chosen(data=None, n_outputs=1, **settings):
    data = data or jb.Dataset(X, Y)
    config = defaults.complete(jb.Config(**(SETTINGS | settings)), data.n_rows, X.shape[1], n_outputs)
    return choice.choose_kernels(config, data, n_outputs)


@needs_mock
def test_sound_kernels_are_checked_once_and_then_fit(on_gpu):
    expected = jb.fit(X, Y, **SETTINGS).predict(X)
    on_gpu(mock_kernels())
    with warnings.catch_warnings(action="error"):
        data = jb.Dataset(X, Y)
        with jax.debug_nans():  # the trial has some on purpose
            jax.eval_shape(lambda: chosen(data))
        launches = variable("n_launches").value
        assert chosen() == mock_kernels() and variable("n_launches").value == launches > 0
        np.testing.assert_allclose(jb.fit(X, Y, **SETTINGS).predict(X), expected, atol=1e-5)
    assert variable("n_launches").value > launches


@needs_mock
@pytest.mark.parametrize(
    ("file", "right", "wrong", "message"),
    [
        ("rows.cuh", "first + i < end ? record[i].of[p] : 0", "record[i].of[p]", "split .* gains"),
        ("choose.cuh", "final_leaf[node.leaf] = leaf_of(home)", "final_leaf[node.leaf] = 1", "in the wrong leaf"),
        ("sums.cu", "if (TileRow(tile, i) >= n_rows)", "if (TileRow(tile, i) >= n_rows - 1)", "sums by leaf"),
    ],
    ids=["a row counted twice", "rows sent astray", "a row left out"],
)
def test_a_wrong_kernel_is_caught(on_gpu, file, right, wrong, message):
    on_gpu(mock_kernels(sources=planted(file, right, wrong)))
    with pytest.warns(UserWarning, match=f"plain XLA.*failed their self-check.*{message}"):
        assert chosen() == GpuKernels()


@dataclass(frozen=True)
class NoDriver(MockGpu):
    def image(self, source, defines):
        variable("n_launches")  # registers the custom call
        return launcher.add_image(b"no code", "absent.so")


@needs_mock
def test_after_a_launch_error_the_fit_goes_on_in_plain_xla(on_gpu):
    expected = jb.fit(X, Y, **SETTINGS).predict(X)
    on_gpu(CudaKernels(NoDriver()))
    with pytest.warns(UserWarning, match=r"failed their self-check.*absent\.so"):
        np.testing.assert_allclose(jb.fit(X, Y, **SETTINGS).predict(X), expected, atol=1e-5)
    assert chosen(kernels="cuda") == CudaKernels(NoDriver())  # asked for by name, they are not checked


@needs_mock
def test_the_trial_has_the_fits_own_sizes(on_gpu, monkeypatch):
    on_gpu(mock_kernels())
    seen = []
    monkeypatch.setattr(choice, "check_tree", lambda *arguments: seen.append(arguments))
    monkeypatch.setattr(choice, "check_leaf_sums", lambda *_: None)
    data = jb.Dataset(X.round().clip(0), Y + 1e9, categorical_features=[0], mesh=jax.make_mesh((1,), ("a",)))
    chosen(data, 9, multi_strategy="multi_output_tree", interaction_constraints=[[0, 1]], max_leaves=30)
    ((tried, trial),) = seen
    assert tried.inner == mock_kernels() and trial.shape.n_leaves == 32
    assert trial[1:] == (*data.rows.table.bins.shape, 6, 2, False, True, np.float64)


def test_without_nvrtc_auto_warns_and_cuda_refuses(on_gpu, monkeypatch):
    on_gpu(None)
    monkeypatch.setattr(nvrtc, "library", lambda: None)
    with pytest.warns(UserWarning, match="plain XLA.*They need"):
        assert select("auto", "cpu") == GpuKernels()
    with pytest.raises(ValueError, match='kernels="cuda" needs'):
        select("cuda", "cpu")


def test_another_makers_gpu_gets_plain_xla_in_silence(monkeypatch):
    monkeypatch.setattr(
        jax, "local_devices", lambda **_: [SimpleNamespace(compute_capability="gfx942", device_kind="MI300X")]
    )
    with warnings.catch_warnings(action="error"):
        assert select("auto", "gpu") == GpuKernels()


@pytest.mark.parametrize("name", ["cuda", "tpu"])
def test_another_devices_kernels_are_refused(name):
    with pytest.raises(ValueError, match="not on the CPU"):
        select(name, "cpu")
