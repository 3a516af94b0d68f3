"""The CUDA kernels, compiled by NVRTC at first use and launched on XLA's stream."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxboost.kernels import native
from jaxboost.kernels.cuda import nvrtc
from jaxboost.kernels.cuda.growth import Grower
from jaxboost.kernels.cuda.launcher import Gpu
from jaxboost.kernels.gpu import GpuKernels, differentiably
from jaxboost.kernels.interface import Structure, Table, TreeShape
from jaxboost.kernels.problem import TreeProblem

SUM_DIGITS = {"FLOAT32_DIGITS": 3, "FLOAT64_DIGITS": 5}  # what sums.cu is compiled with
_SUM_CELLS = 2048  # with five digits and an exponent each, they fill the shared memory that every GPU grants


@jax.tree_util.register_static
@dataclass(frozen=True)
class CudaKernels(GpuKernels):
    gpu: Gpu

    def grow_tree(
        self, table: Table, problem: TreeProblem, shape: TreeShape, axis: str | None = None
    ) -> tuple[Structure, Array]:
        """With an `axis`, the rows are this device's share of that axis of a mesh."""

        @jax.custom_batching.sequential_vmap  # a batched loop would copy the histograms at each launch
        def grown(table: Table, problem: TreeProblem) -> tuple[Structure, Array]:
            return Grower(self.gpu, table, problem, shape, axis).grow()

        return grown(table, problem)

    def leaf_sums(self, values: Array, leaf: Array, n_leaves: int) -> Array:
        if n_leaves > _SUM_CELLS:
            return super().leaf_sums(values, leaf, n_leaves)
        return differentiably(self._leaf_sums, values, leaf, n_leaves)

    def _leaf_sums(self, values: Array, leaf: Array, n_leaves: int) -> Array:
        (n_channels, n_rows), kind = values.shape, values.dtype.name
        n_tiles, n_copies = self.gpu.tiles(n_rows), min(32, 2 ** ((_SUM_CELLS // n_leaves).bit_length() - 1))
        (sums,) = self.gpu.module("sums.cu", **SUM_DIGITS).launch(
            f"{kind}_sums",
            [values, leaf.astype(jnp.uint16)],
            [ShapeDtypeStruct((n_channels, n_tiles, n_leaves), values.dtype)],
            [n_rows, len(leaf), n_leaves, n_copies],
            blocks=n_channels * n_tiles,
            shared_words=(1 + SUM_DIGITS[f"{kind.upper()}_DIGITS"]) * n_leaves * n_copies,
        )
        return sums.sum(1)


def is_nvidia(device: jax.Device) -> bool:
    return str(getattr(device, "compute_capability", "")).replace(".", "").isdecimal()  # AMD's are names


def what_is_missing(device: jax.Device) -> str | None:
    """What the kernels need in order to run on a GPU and do not have, with the cure."""
    if not is_nvidia(device):
        return f"an NVIDIA GPU, not {device.device_kind}."
    if native.library() is None:
        return f"the compiled library. {native.HOW_TO_BUILD}"
    if nvrtc.library() is None:
        return 'NVRTC. Run pip install "jax[cuda13]", or "jax[cuda12]".'
    return None


def for_device(device: jax.Device) -> CudaKernels:
    """The kernels sized for a GPU on which nothing is missing."""
    return CudaKernels(Gpu(int(device.compute_capability.replace(".", "")), device.core_count))
