"""Any kernels on a mesh: each device works on its own rows, and only their sums cross between devices."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxboost.kernels.cuda import CudaKernels
from jaxboost.kernels.interface import Structure, Table, TreeShape
from jaxboost.kernels.problem import TreeProblem
from jaxboost.kernels.xla import Kernels

T = TypeVar("T")
ROWS = "rows"  # the mesh's one axis
_WHOLE = PartitionSpec()
_Kernel = Callable[..., Array]
_Layout = PartitionSpec | Table  # a Table that holds each array's layout


def split_along(axis: int) -> PartitionSpec:
    """The layout of an array whose rows are on `axis`."""
    return PartitionSpec(*[None] * axis, ROWS)


_TABLE = Table(split_along(0), split_along(1), _WHOLE, _WHOLE)  # type: ignore[arg-type]


@jax.tree_util.register_static
@dataclass(frozen=True)
class ShardedKernels(Kernels):
    """`inner` on each device. Every split needs the sum of all devices' histograms, so a tree is never one call."""

    inner: Kernels
    mesh: Mesh

    def _on_each(self, kernel: _Kernel, inputs: tuple[_Layout, ...], output: PartitionSpec) -> _Kernel:
        return jax.shard_map(kernel, mesh=self.mesh, in_specs=inputs, out_specs=output, check_vma=False)

    def _summed(self, kernel: _Kernel, *inputs: _Layout) -> _Kernel:
        return self._on_each(lambda *arrays: jax.lax.psum(kernel(*arrays), ROWS), inputs, _WHOLE)

    def grow_tree(self, table: Table, problem: TreeProblem, shape: TreeShape) -> tuple[Structure, Array] | None:
        if not isinstance(self.inner, CudaKernels):
            return None
        own = functools.partial(self.inner.grow_tree, shape=shape, axis=ROWS)
        whole = jax.tree.map(lambda _: _WHOLE, problem)
        inputs = _TABLE, whole._replace(statistics=split_along(1), active=split_along(0))
        on_each = jax.shard_map(
            own, mesh=self.mesh, in_specs=inputs, out_specs=(_WHOLE, split_along(0)), check_vma=False
        )
        return on_each(table, problem)

    def histogram(self, table: Table, statistics: Array, slot: Array, n_slots: int) -> Array:
        def own(table: Table, statistics: Array, slot: Array) -> Array:
            return self.inner.histogram(table, statistics, slot, n_slots)

        return self._summed(own, _TABLE, split_along(1), split_along(0))(table, statistics, slot)

    def partition(self, table: Table, leaf: Array, column: Array, left_bins: Array, right_leaf: Array) -> Array:
        inputs = _TABLE, split_along(0), _WHOLE, _WHOLE, _WHOLE
        return self._on_each(self.inner.partition, inputs, split_along(0))(table, leaf, column, left_bins, right_leaf)

    def leaf_sums(self, values: Array, leaf: Array, n_leaves: int) -> Array:
        def own(values: Array, leaf: Array) -> Array:
            return self.inner.leaf_sums(values, leaf, n_leaves)

        return self._summed(own, split_along(1), split_along(1))(self._padded(values), self._padded(leaf))

    def leaf_values(self, values: Array, leaf: Array) -> Array:
        return self._on_each(self.inner.leaf_values, (_WHOLE, split_along(1)), split_along(1))(values, leaf)

    def row_sums(self, values: Array) -> Array:
        return self._summed(self.inner.row_sums, split_along(values.ndim - 1))(self._padded(values))

    def _padded(self, values: Array) -> Array:
        """A sample of the rows need not divide among the devices, as all of them do."""
        missing = -values.shape[-1] % self.mesh.size
        return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, missing)]) if missing else values


def laid_out(kernels: Kernels, tree: T, n_rows: int | None = None) -> T:
    """On a mesh, split the arrays whose last axis has `n_rows` among the devices, and give each all of the others.

    Left to the compiler, a program's results might not be laid out as its next call needs them, or a host can read.
    """
    if not isinstance(kernels, ShardedKernels):
        return tree

    def constrained(values: Array) -> Array:
        spec = split_along(values.ndim - 1) if jnp.shape(values)[-1:] == (n_rows,) else _WHOLE
        return jax.lax.with_sharding_constraint(values, NamedSharding(kernels.mesh, spec))

    return jax.tree.map(constrained, tree)
