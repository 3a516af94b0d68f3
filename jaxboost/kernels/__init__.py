"""Arrays in, arrays out: the few operations that each kind of device does in its own way."""

from jaxboost.kernels.cpu import CpuKernels
from jaxboost.kernels.native import library, warn_of_slow_path
from jaxboost.kernels.xla import Kernels

KERNEL_NAMES = ("auto", "cpu", "xla")


def select(name: str, platform: str) -> Kernels:
    """The kernels called `name`; for "auto", the fastest proven ones on `platform`."""
    if name == "cpu" and (platform != "cpu" or library() is None):
        raise ValueError('kernels="cpu" needs data on the CPU and the compiled library. Use kernels="auto".')
    if name == "xla" or platform != "cpu":
        return Kernels()
    if library() is None:
        warn_of_slow_path()
        return Kernels()
    return CpuKernels()
