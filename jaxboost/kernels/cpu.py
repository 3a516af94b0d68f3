"""The threaded C++ kernels, called through `jax.ffi`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxboost.kernels.interface import Entries, Growth, Structure, Table, TreeShape
from jaxboost.kernels.native import library, warn_of_slow_path
from jaxboost.kernels.xla import Kernels, T

_LEAST_ROOM = 256  # leaves; room that is not used costs the native grower nothing
_NO_ENTRIES = Entries._make(np.zeros(0, dtype) for dtype in ("i4", "u1", "u4", "u4", "u4", "u4", "u1", "u2", "u4"))


@functools.cache
def register() -> bool:
    """Hand the custom calls to XLA, and say whether it took them. A much newer jaxlib may not."""
    loaded = library()
    if loaded is None:
        warn_of_slow_path()
        return False
    jax.devices("cpu")  # a registration that fails before the backend has started breaks JAX for the whole process
    try:
        for name in ("jaxboost_grow", "jaxboost_leaf_sums", "jaxboost_sorted_order", "jaxboost_running"):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(loaded, name)), platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        cause = f"has native kernels that jax {jax.__version__} does not accept"
        warn_of_slow_path(cause, f"Upgrade jaxboost-trees, or install an older jax. XLA said: {error}")
        return False
    return True


def _native_sums(arrays: Sequence[Array], leaf: Array | np.ndarray, n_leaves: int) -> tuple[Array, ...]:
    register()
    sums = [ShapeDtypeStruct((len(values), n_leaves), values.dtype) for values in arrays]
    return tuple(jax.ffi.ffi_call("jaxboost_leaf_sums", sums, vmap_method="sequential")(leaf, *arrays))


_leaf_sums = jax.custom_jvp(_native_sums, nondiff_argnums=(2,))
_Arrays = tuple[Array, ...]
_Operands = tuple[_Arrays, Array]


@_leaf_sums.defjvp
def _leaf_sums_jvp(n_leaves: int, primals: _Operands, tangents: _Operands) -> tuple[_Arrays, _Arrays]:
    arrays, leaf = primals
    return _leaf_sums(arrays, leaf, n_leaves), Kernels().leaf_sums_of_each(tangents[0], leaf, n_leaves)


@jax.custom_jvp
def _row_sums(values: Array) -> Array:
    n_rows = values.shape[-1]
    no_trees = np.zeros((0, n_rows), np.uint16)
    (sums,) = _native_sums([values.reshape(-1, n_rows)], no_trees, 1)
    return sums.reshape(values.shape[:-1])


@_row_sums.defjvp
def _row_sums_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _row_sums(*primals), tangents[0].sum(-1)


@jax.custom_jvp
def _in_one_loop(arrays: list[Array]) -> list[Array]:
    """`arrays`, of one size, each as the sum of itself and a zero.

    XLA's CPU compiler (0.10 to 0.12) makes a loop for each result and stores what they share, except in a reduction.
    """
    # They are not flattened, since a broadcast would then need a division for each index.
    shape = max((values.shape for values in arrays), key=len)
    zeros, padding = [values.dtype.type(-0.0) for values in arrays], [(0, 0, 0)] * len(shape) + [(1, 0, 0)]
    pairs = [jax.lax.pad(values.reshape(*shape, 1), zero, padding) for values, zero in zip(arrays, zeros, strict=True)]
    sums = jax.lax.reduce(pairs, zeros, lambda first, second: list(map(jnp.add, first, second)), [len(shape)])
    return [total.reshape(values.shape) for total, values in zip(sums, arrays, strict=True)]


_in_one_loop.defjvp(lambda primals, tangents: (primals[0], tangents[0]))


def _or_empty(array: Array | None, ndim: int, dtype: type) -> Array | np.ndarray:
    """An absent array is passed as an empty constant, for which XLA compiles nothing."""
    return np.zeros((0,) * ndim, dtype) if array is None else array


@jax.tree_util.register_static
@dataclass(frozen=True)
class CpuKernels(Kernels):
    branches_freely = True

    def tree_shape(self, max_leaves: int, levels: int | None) -> TreeShape:
        return super().tree_shape(max(max_leaves, _LEAST_ROOM), None)

    def grow(self, table: Table, growth: Growth, shape: TreeShape) -> tuple[Structure, Array]:
        """One custom call and no other operation. Its working memory is kept until `memory.release_scratch`."""
        register()
        n_trees, _, n_rows = growth.gradient.shape
        n_splits = shape.n_leaves - 1
        results = [
            ShapeDtypeStruct((n_trees, n_splits, 2), jnp.int32),
            ShapeDtypeStruct((n_trees, n_splits), jnp.int32),
            ShapeDtypeStruct((n_trees, n_splits, 32), jnp.uint8),
            ShapeDtypeStruct((n_trees, n_splits), jnp.float32),
            ShapeDtypeStruct((n_trees, shape.n_leaves), jnp.int32),
            ShapeDtypeStruct((n_trees, n_rows), jnp.uint16),
        ]
        *structure, leaf = jax.ffi.ffi_call("jaxboost_grow", results, vmap_method="sequential")(
            table.bins,
            _or_empty(table.columns, 2, np.uint8),
            *(table.entries or _NO_ENTRIES),
            growth.gradient,
            growth.curvature,
            growth.active,
            table.n_bins,
            _or_empty(table.categorical, 1, bool),
            _or_empty(growth.monotone, 2, np.int32),
            growth.groups,
            growth.seeds,
            *growth.settings,
            setting_names=" ".join(growth.settings._fields),
        )
        return Structure(*structure), leaf

    def leaf_sums(self, values: Array, leaf: Array, n_leaves: int) -> Array:
        return _leaf_sums((values,), leaf, n_leaves)[0]

    def leaf_sums_of_each(self, arrays: Sequence[Array], leaf: Array, n_leaves: int) -> tuple[Array, ...]:
        return _leaf_sums(tuple(arrays), leaf, n_leaves)

    def row_sums(self, values: Array) -> Array:
        return _row_sums(values)  # XLA's own sum rounds differently with the thread count and the padding

    def stored_together(self, arrays: T) -> T:
        leaves, structure = jax.tree.flatten(arrays)
        for size in sorted({values.size for values in leaves}):
            places = [place for place, values in enumerate(leaves) if values.size == size]
            if len(places) > 1:
                for place, values in zip(places, _in_one_loop([leaves[place] for place in places]), strict=True):
                    leaves[place] = values
        return jax.tree.unflatten(structure, leaves)
