"""Launching a kernel on XLA's stream, through csrc/launch.cc."""

import ctypes
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxboost.kernels import native
from jaxboost.kernels.cuda import nvrtc

LAUNCH = "jaxboost_cuda_launch"
STAGES = "initialize", "execute"
_DRIVER = "libcuda.so.1"


def add_image(image: bytes, driver: str) -> str:
    """Hand machine code to the launcher, which loads it through `driver` on first use. Returns its name there."""
    loaded, name = native.library(), hashlib.sha256(image).hexdigest()
    assert loaded is not None
    status = loaded.jaxboost_cuda_add_image(name.encode(), image, ctypes.c_int64(len(image)), driver.encode())
    native.check_status(status)
    return name


@functools.cache
def _register() -> None:
    jax.devices()  # a registration that fails before the backend has started breaks JAX for the whole process
    handlers = {stage: jax.ffi.pycapsule(getattr(native.library(), f"jaxboost_cuda_{stage}")) for stage in STAGES}
    jax.ffi.register_ffi_target(LAUNCH, handlers, platform="CUDA")


@functools.cache
def _image(source: str, capability: int, defines: nvrtc.Defines) -> str:
    _register()
    return add_image(nvrtc.compile_kernels(source, capability, defines)[0], _DRIVER)


@dataclass(frozen=True)
class Gpu:
    """A kind of GPU, and how work is cut up for it. The defaults describe an H100."""

    capability: int = 90
    multiprocessors: int = 132
    threads: int = 512  # in a block
    items: int = 8  # rows for each thread
    least_share: int = 2048  # rows that make it worth a block's while to clear and flush a histogram

    @property
    def shared_words(self) -> int:
        """The shared memory that a block may ask for."""
        kibibytes = 96 if self.capability >= 80 else 64 if self.capability >= 70 else 48
        return kibibytes * 256

    def tiles(self, n_rows: int) -> int:
        return -(-n_rows // (self.threads * self.items))

    def image(self, source: str, defines: nvrtc.Defines) -> str:
        """The launcher's name for a source file, compiled with `defines`."""
        return _image(source, self.capability, defines)

    def module(self, source: str, **defines: int) -> "Module":
        everything = {"THREADS": self.threads, "ITEMS": self.items} | defines
        return Module(self.image(source, tuple(everything.items())), self.threads)


@dataclass(frozen=True)
class Module:
    """The kernels of one source file."""

    image: str
    threads: int

    def launch(
        self,
        kernel: str,
        read: Sequence[Array],
        written: Sequence[Array | ShapeDtypeStruct],
        integers: Sequence[int],
        *,
        blocks: int,
        shared_words: int,
    ) -> Sequence[Array]:
        """Run a kernel. Of `written`, an array is updated, and a bare shape starts out uninitialised."""
        updated = {i: array for i, array in enumerate(written) if not isinstance(array, ShapeDtypeStruct)}
        call = jax.ffi.ffi_call(
            LAUNCH,
            [ShapeDtypeStruct(array.shape, array.dtype) for array in written],
            input_output_aliases={len(read) + position: i for position, i in enumerate(updated)},
            vmap_method="sequential",
        )
        return call(
            *read,
            *updated.values(),
            image=self.image,
            kernel=kernel,
            blocks=np.int32(blocks),
            threads=np.int32(self.threads),
            shared_bytes=np.int32(4 * shared_words),
            n_read=np.int32(len(read)),
            integers=np.array(integers, np.int32),
        )
