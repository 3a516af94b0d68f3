"""The threaded C++ kernels, called through `jax.ffi`."""

import ctypes
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxboost.kernels.interface import Growth, Structure, Table, TreeShape
from jaxboost.kernels.native import library
from jaxboost.kernels.xla import Kernels

_PAGE = 4096


@functools.cache
def _registered() -> ctypes.CDLL:
    loaded = library()
    assert loaded is not None
    jax.devices("cpu")  # a registration that fails before the backend has started breaks JAX for the whole process
    for name in ("jaxboost_grow", "jaxboost_leaf_sums"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(loaded, name)), platform="cpu")
    return loaded


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _leaf_sums(values: Array, leaf: Array, n_leaves: int) -> Array:
    _registered()
    sums = ShapeDtypeStruct((len(values), n_leaves), values.dtype)
    return jax.ffi.ffi_call("jaxboost_leaf_sums", sums, vmap_method="sequential")(values, leaf)


@_leaf_sums.defjvp
def _leaf_sums_jvp(n_leaves: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _leaf_sums(*primals, n_leaves), Kernels().leaf_sums(tangents[0], primals[1], n_leaves)


@jax.tree_util.register_static
@dataclass(frozen=True)
class CpuKernels(Kernels):
    def grow(self, table: Table, growth: Growth, shape: TreeShape) -> tuple[Structure, Array]:
        n_trees, n_gradients, n_rows = growth.gradient.shape
        n_columns, n_leaves, by_column = len(table.n_bins), shape.max_leaves, table.columns is not None
        scratch = _registered().jaxboost_workspace_bytes(n_rows, n_columns, n_leaves, n_gradients, by_column)
        results = [
            ShapeDtypeStruct((n_trees, n_leaves - 1, 2), jnp.int32),
            ShapeDtypeStruct((n_trees, n_leaves - 1), jnp.int32),
            ShapeDtypeStruct((n_trees, n_leaves - 1, 32), jnp.uint8),
            ShapeDtypeStruct((n_trees, n_leaves - 1), jnp.float32),
            ShapeDtypeStruct((n_trees, n_leaves), jnp.int32),
            ShapeDtypeStruct((n_trees, n_rows), jnp.uint16),
            ShapeDtypeStruct((scratch // _PAGE + 1, _PAGE), jnp.uint8),
        ]
        *structure, leaf, _ = jax.ffi.ffi_call("jaxboost_grow", results, vmap_method="sequential")(
            table.bins,
            jnp.zeros((0, 0), jnp.uint8) if table.columns is None else table.columns,
            growth.gradient,
            growth.curvature,
            growth.active,
            table.n_bins,
            jnp.zeros(n_columns, bool) if table.categorical is None else table.categorical,
            jnp.zeros((n_trees, n_columns), jnp.int32) if growth.monotone is None else growth.monotone,
            growth.groups,
            jnp.stack(growth.settings),
            growth.seeds,
            max_depth=shape.max_depth,
            best_first=shape.best_first,
        )
        return Structure(*structure), leaf

    def leaf_sums(self, values: Array, leaf: Array, n_leaves: int) -> Array:
        return _leaf_sums(values, leaf, n_leaves)

    def row_sums(self, values: Array) -> Array:
        # XLA's own sum rounds differently with the thread count and the padding.
        flat = values.reshape(-1, values.shape[-1])
        return _leaf_sums(flat, jnp.zeros((1, flat.shape[1]), jnp.uint16), 1).reshape(values.shape[:-1])
