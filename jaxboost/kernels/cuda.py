"""The kernels of cuda.cu, compiled by NVRTC and launched on XLA's stream by csrc/launch.cc."""

import ctypes
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxboost.kernels import native, nvrtc
from jaxboost.kernels.gpu import GpuKernels, differentiably
from jaxboost.kernels.interface import N_BINS, Table

LAUNCH = "jaxboost_cuda_launch"
_DRIVER = "libcuda.so.1"
_SMALL_SHARED = 12 * 1024  # words of shared memory that every GPU grants without being asked
_SPLIT_WORDS = 10
_SUM_CELLS = 2048


def add_image(image: bytes, driver: str) -> str:
    """Hand machine code to the launcher, which loads it through `driver` on first use. Returns its name there."""
    loaded, name = native.library(), hashlib.sha256(image).hexdigest()
    assert loaded is not None
    status = loaded.jaxboost_cuda_add_image(name.encode(), image, ctypes.c_int64(len(image)), driver.encode())
    native.check_status(status)
    return name


@functools.cache
def _image(capability: int, defines: nvrtc.Defines) -> str:
    _register()
    return add_image(nvrtc.compile_kernels(capability, defines)[0], _DRIVER)


@functools.cache
def _register() -> None:
    jax.devices()  # a registration that fails before the backend has started breaks JAX for the whole process
    jax.ffi.register_ffi_target(LAUNCH, jax.ffi.pycapsule(getattr(native.library(), LAUNCH)), platform="CUDA")


@jax.tree_util.register_static
@dataclass(frozen=True)
class CudaKernels(GpuKernels):
    """The defaults describe an H100. Sizes past what shared memory holds fall back to plain XLA."""

    capability: int = 90
    multiprocessors: int = 132
    threads: int = 512  # in a block
    items: int = 8  # rows for each thread
    least_share: int = 2048  # rows that make it worth a block's while to clear and flush a histogram

    def defines(self, n_planes: int = 3, n_columns: int = 32) -> nvrtc.Defines:
        """What cuda.cu is compiled with. The strip is as wide as the columns need and shared memory allows."""
        words = (96 if self.capability >= 80 else 64) * 256
        strip = min(32, 2 ** (n_columns - 1).bit_length(), 2 ** ((words // (n_planes * N_BINS)).bit_length() - 1))
        return ("THREADS", self.threads), ("ITEMS", self.items), ("PLANES", n_planes), ("STRIP", strip)

    def image(self, defines: nvrtc.Defines) -> str:
        """The launcher's name for cuda.cu, compiled with `defines`."""
        return _image(self.capability, defines)

    def _tiles(self, n_rows: int) -> int:
        return -(-n_rows // (self.threads * self.items))

    def _launch(
        self,
        kernel: str,
        read: Sequence[Array],
        written: Sequence[Array | ShapeDtypeStruct],
        integers: Sequence[int],
        *,
        blocks: int,
        shared_words: int,
        defines: nvrtc.Defines | None = None,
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
            image=self.image(defines or self.defines()),
            kernel=kernel,
            blocks=np.int32(blocks),
            threads=np.int32(self.threads),
            shared_bytes=np.int32(4 * shared_words),
            n_read=np.int32(len(read)),
            integers=np.array(integers, np.int32),
        )

    def histogram(self, table: Table, statistics: Array, slot: Array, n_slots: int) -> Array:
        if n_slots > _SMALL_SHARED:
            return super().histogram(table, statistics, slot, n_slots)
        (n_rows, n_columns), n_planes, slot = table.bins.shape, len(statistics), slot.astype(jnp.uint16)
        defines = self.defines(n_planes, n_columns)
        launch, strip = functools.partial(self._launch, defines=defines), dict(defines)["STRIP"]
        over_rows = functools.partial(
            launch, integers=[n_rows, n_slots], blocks=self._tiles(n_rows), shared_words=n_slots
        )
        (counts,) = over_rows("count_slots", [slot], [jnp.zeros(n_slots, jnp.int32)])
        room = ShapeDtypeStruct((n_rows, (n_planes + 4) // 4 * 4), jnp.int32)
        ends, records = over_rows(
            "group_rows", [slot, statistics], [jnp.cumsum(counts, dtype=jnp.int32) - counts, room]
        )
        n_strips = -(-n_columns // strip)
        (sums,) = launch(
            "histogram",
            [table.bins, records, ends],
            [jnp.zeros((n_slots, n_planes, N_BINS, n_columns), jnp.int32)],
            [n_columns, n_slots, self.least_share],
            blocks=max(2 * self.multiprocessors // n_strips, 1) * n_strips,
            shared_words=n_planes * N_BINS * strip,
        )
        return sums.transpose(0, 3, 1, 2)

    def partition(self, table: Table, leaf: Array, column: Array, left_bins: Array, right_leaf: Array) -> Array:
        n_rows, n_leaves = len(leaf), len(column)
        if n_leaves * _SPLIT_WORDS > _SMALL_SHARED:
            return super().partition(table, leaf, column, left_bins, right_leaf)
        sets = jax.lax.bitcast_convert_type(left_bins.reshape(n_leaves, -1, 4), jnp.int32)
        splits = jnp.concatenate([right_leaf[None], column[None], sets.T], dtype=jnp.int32)
        (moved,) = self._launch(
            "partition",
            [table.by_column, splits],
            [leaf.astype(jnp.uint16)],
            [n_rows, n_leaves],
            blocks=self._tiles(n_rows),
            shared_words=splits.size,
        )
        return moved.astype(leaf.dtype)

    def leaf_sums(self, values: Array, leaf: Array, n_leaves: int) -> Array:
        if n_leaves > _SUM_CELLS or values.dtype != jnp.float32:
            return super().leaf_sums(values, leaf, n_leaves)
        return differentiably(self._leaf_sums, values, leaf, n_leaves)

    def _leaf_sums(self, values: Array, leaf: Array, n_leaves: int) -> Array:
        n_channels, n_rows = values.shape
        n_tiles, n_copies = self._tiles(n_rows), min(32, 2 ** ((_SUM_CELLS // n_leaves).bit_length() - 1))
        (sums,) = self._launch(
            "leaf_sums",
            [values, leaf.astype(jnp.uint16)],
            [ShapeDtypeStruct((n_channels, n_tiles, n_leaves), jnp.float32)],
            [n_rows, len(leaf), n_leaves, n_copies],
            blocks=n_channels * n_tiles,
            shared_words=4 * n_leaves * n_copies,
        )
        return sums.sum(1)


def for_device(device: jax.Device) -> CudaKernels:
    """The kernels sized for an NVIDIA GPU, or a ValueError that says what is missing."""
    capability = device.compute_capability.replace(".", "")
    if not capability.isdecimal():  # AMD's are names
        raise ValueError(f'kernels="cuda" needs an NVIDIA GPU, not {device.device_kind}. Use kernels="auto".')
    if nvrtc.library() is None:
        raise ValueError('kernels="cuda" needs NVRTC. Run pip install "jax[cuda13]", or use kernels="auto".')
    if native.library() is None:
        raise ValueError(f'kernels="cuda" needs the compiled library. {native.HOW_TO_BUILD} Or use kernels="auto".')
    return CudaKernels(int(capability), device.core_count)
