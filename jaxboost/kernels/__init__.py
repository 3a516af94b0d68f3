"""Arrays in, arrays out: the few operations that each kind of device does in its own way."""

import warnings
from collections.abc import Callable

import jax

from jaxboost.kernels import cpu, cuda
from jaxboost.kernels.cpu import CpuKernels
from jaxboost.kernels.cuda import CudaKernels
from jaxboost.kernels.gpu import GpuKernels
from jaxboost.kernels.native import library
from jaxboost.kernels.tpu import TpuKernels
from jaxboost.kernels.xla import Kernels

KERNEL_NAMES = ("auto", "cpu", "cuda", "tpu", "xla")
_GPUS = ("gpu", "cuda", "rocm")

Check = Callable[[CudaKernels], str | None]  # says what is wrong with them, if anything


def select(name: str, platform: str, check: Check | None = None) -> Kernels:
    """The kernels called `name`. "auto" is the fastest on `platform`: on a GPU, the CUDA ones if they pass `check`."""
    if name == "cpu" and (platform != "cpu" or library() is None or not cpu.register()):
        raise ValueError('kernels="cpu" needs data on the CPU and the compiled library. Use kernels="auto".')
    if (name == "cuda" and platform not in _GPUS) or (name == "tpu" and platform != "tpu"):
        needed = "an NVIDIA GPU" if name == "cuda" else "a TPU"
        raise ValueError(f'kernels="{name}" needs data on {needed}, not on the {platform.upper()}. Use kernels="auto".')
    if platform in _GPUS:
        return GpuKernels() if name == "xla" else _for_gpu(name, _default_device(platform), check)
    if name == "xla" or platform not in ("cpu", "tpu"):
        return Kernels()
    if platform == "tpu":
        return TpuKernels()
    return CpuKernels() if cpu.register() else Kernels()


def _default_device(platform: str) -> jax.Device:
    chosen = jax.default_device.value
    return chosen if getattr(chosen, "platform", None) == platform else jax.local_devices(backend=platform)[0]


def _for_gpu(name: str, device: jax.Device, check: Check | None) -> GpuKernels:
    missing = cuda.what_is_missing(device)
    if name == "cuda":
        if missing:
            raise ValueError(f'kernels="cuda" needs {missing} Or use kernels="auto".')
        return cuda.for_device(device)
    if not cuda.is_nvidia(device):
        return GpuKernels()
    if missing:
        return fall_back(f"They need {missing}")
    kernels = cuda.for_device(device)
    if check and (fault := check(kernels)):
        return fall_back(
            f"They failed their self-check on {device.device_kind}: {fault}\n"
            "Please report this, with the output of python -m jaxboost.devices."
        )
    return kernels


def fall_back(reason: str) -> GpuKernels:
    """Plain XLA in place of the CUDA kernels, with a warning."""
    warnings.warn(f"jaxboost is using plain XLA, which is slower than its CUDA kernels. {reason}", stacklevel=2)
    return GpuKernels()
