"""Arrays in, arrays out: the few operations that each kind of device does in its own way."""

import jax

from jaxboost.kernels import cpu, cuda
from jaxboost.kernels.cpu import CpuKernels
from jaxboost.kernels.gpu import GpuKernels
from jaxboost.kernels.native import library
from jaxboost.kernels.tpu import TpuKernels
from jaxboost.kernels.xla import Kernels

KERNEL_NAMES = ("auto", "cpu", "cuda", "tpu", "xla")
_GPUS = ("gpu", "cuda", "rocm")


def select(name: str, platform: str) -> Kernels:
    """The kernels called `name`; for "auto", the fastest proven ones on `platform`."""
    if name == "cpu" and (platform != "cpu" or library() is None or not cpu.register()):
        raise ValueError('kernels="cpu" needs data on the CPU and the compiled library. Use kernels="auto".')
    if (name == "cuda" and platform not in _GPUS) or (name == "tpu" and platform != "tpu"):
        needed = "an NVIDIA GPU" if name == "cuda" else "a TPU"
        raise ValueError(f'kernels="{name}" needs data on {needed}, not on the {platform.upper()}. Use kernels="auto".')
    if platform in _GPUS:  # the CUDA kernels stay opt-in until they have passed on a real GPU
        return cuda.for_device(jax.local_devices(backend=platform)[0]) if name == "cuda" else GpuKernels()
    if name == "xla" or platform not in ("cpu", "tpu"):
        return Kernels()
    if platform == "tpu":
        return TpuKernels()
    return CpuKernels() if cpu.register() else Kernels()
