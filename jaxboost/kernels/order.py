"""Sorts and running totals of a vector, which XLA takes about ten times as long over on a CPU as native code does.

A loss has no `Kernels`, so these choose by JAX's default platform, and by the one that they are compiled for.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxboost.kernels.cpu import register
from jaxboost.kernels.native import library

T = TypeVar("T")


def _either(native: Callable[[Array], T], twin: Callable[[Array], T], values: Array, *dtypes: type) -> T:
    """`native(values)` on a CPU if they have one of these `dtypes`, and else `twin(values)`."""
    has_native = jax.default_backend() == "cpu" and library() is not None  # beside a GPU, JAX may have no CPU backend
    if values.dtype not in dtypes or not has_native or not register():
        return twin(values)
    return jax.lax.platform_dependent(values, cpu=native, default=twin)


def sorted_order(keys: Array) -> tuple[Array, Array]:
    """The order that sorts integer `keys`, with ties in their first order, and the sorted keys."""

    def native(keys: Array) -> tuple[Array, Array]:
        results = ShapeDtypeStruct(keys.shape, np.int32), ShapeDtypeStruct(keys.shape, keys.dtype)
        order, in_order = jax.ffi.ffi_call("jaxboost_sorted_order", results, vmap_method="expand_dims")(keys)
        return order, in_order

    def twin(keys: Array) -> tuple[Array, Array]:
        in_order, order = jax.lax.sort((keys, jnp.arange(len(keys), dtype=jnp.int32)), num_keys=1)
        return order, in_order

    return _either(native, twin, keys, np.int32, np.int64)


def _running(values: Array, *, greatest: bool) -> Array:
    result = ShapeDtypeStruct(values.shape, values.dtype)
    return jax.ffi.ffi_call("jaxboost_running", result, vmap_method="expand_dims")(values, greatest=greatest)


def running_maxima(values: Array) -> Array:
    """`jax.lax.cummax` of integers."""
    return _either(lambda values: _running(values, greatest=True), jax.lax.cummax, values, np.int32)


@jax.custom_jvp
def running_sums(values: Array) -> Array:
    """`jax.lax.cumsum`."""
    return _either(
        lambda values: _running(values, greatest=False), jax.lax.cumsum, values, np.int32, np.float32, np.float64
    )


@running_sums.defjvp
def _running_sums_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    is_whole = tangents[0].dtype == jax.dtypes.float0
    return running_sums(*primals), tangents[0] if is_whole else jax.lax.cumsum(*tangents)
