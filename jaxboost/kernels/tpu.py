"""Kernels for TPUs, which multiply matrices quickly and scatter and gather slowly.

Sums and look-ups by row become products with one-hot int8 matrices, which are exact, a chunk of rows at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.kernels.interface import N_BINS, Table
from jaxboost.kernels.xla import Kernels, masked_sums

_CHUNK_BYTES = 2**24  # of one-hot matrices
_LANES = 128
_MOST_LEAVES = 2048  # comparing each row with every leaf stops paying somewhere; past here, rows are gathered


def _by_chunk(
    n_rows: int, bytes_a_row: int, update: Callable[[Array, Array, Array, int], Array], start: Array
) -> Array:
    """Fold `update(state, first row, which rows are new, size)` over chunks. The last overlaps the one before it."""
    size = min(max(_CHUNK_BYTES // bytes_a_row // _LANES, 1) * _LANES, n_rows)

    def one_chunk(state: Array, begin: Array) -> tuple[Array, None]:
        first = jnp.minimum(begin, n_rows - size)
        return update(state, first, first + jnp.arange(size, dtype=jnp.int32) >= begin, size), None

    return jax.lax.scan(one_chunk, start, jnp.arange(0, n_rows, size, dtype=jnp.int32))[0]


def _rows(values: Array, first: Array, size: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(values, first, size, values.ndim - 1)


def _one_hot(index: Array, size: int) -> Array:
    """From (..., rows) to bool (..., size, rows)."""
    return index.astype(jnp.int32)[..., None, :] == jax.lax.broadcasted_iota(
        jnp.int32, (*index.shape[:-1], size, 1), index.ndim - 1
    )


def _digits(values: Array) -> Array:
    """The four signed base-256 digits of int32 `values`, lowest first, on a new leading axis."""
    biased = values + np.uint32(0x80808080).view(np.int32)
    return jnp.stack([(biased >> 8 * place & 255) - 128 for place in range(4)]).astype(jnp.int8)


def _number(digits: Array) -> Array:
    """The inverse of `_digits`, also for int32 sums of digits: whatever overflows on the way cancels."""
    return digits[0] + (digits[1] << 8) + (digits[2] << 16) + (digits[3] << 24)


def _pick(values: Array, index: Array) -> Array:
    """`values[index[r], r]` for each row r."""
    return jnp.where(_one_hot(index, len(values)), values.astype(jnp.int32), 0).sum(0, dtype=jnp.int32)


@jax.tree_util.register_static
@dataclass(frozen=True)
class TpuKernels(Kernels):
    def histogram(self, table: Table, statistics: Array, slot: Array, n_slots: int) -> Array:
        n_columns, n_planes = len(table.by_column), len(statistics)

        def add_chunk(sums: Array, first: Array, new: Array, size: int) -> Array:
            member = _one_hot(jnp.where(new, _rows(slot, first, size), n_slots), n_slots)
            digits = jnp.where(member[None, None], _digits(_rows(statistics, first, size))[:, :, None], 0)
            bins = _one_hot(_rows(table.by_column, first, size), N_BINS).astype(jnp.int8).reshape(-1, size)
            return sums + jnp.einsum("dr,br->db", digits.reshape(-1, size), bins, preferred_element_type=jnp.int32)

        empty = jnp.zeros((4 * n_planes * n_slots, n_columns * N_BINS), jnp.int32)
        sums = _by_chunk(len(slot), sum(empty.shape), add_chunk, empty)
        return _number(sums.reshape(4, n_planes, n_slots, n_columns, N_BINS)).transpose(1, 2, 0, 3)

    def partition(self, table: Table, leaf: Array, column: Array, left_bins: Array, right_leaf: Array) -> Array:
        n_leaves = len(column)
        if n_leaves > _MOST_LEAVES:
            return super().partition(table, leaf, column, left_bins, right_leaf)
        sets = jax.lax.bitcast_convert_type(left_bins.T, jnp.int8)
        splits = jnp.concatenate([_digits(column), _digits(right_leaf), sets])

        def route_chunk(moved: Array, first: Array, _: Array, size: int) -> Array:
            old = _rows(leaf, first, size)
            own = jnp.matmul(splits, _one_hot(old, n_leaves).astype(jnp.int8), preferred_element_type=jnp.int32)
            bins = _pick(_rows(table.by_column, first, size), _number(own[:4]))
            stays = _pick(own[8:], bins >> 3) >> (bins & 7) & 1
            new = jnp.where(stays == 1, old, _number(own[4:8]).astype(leaf.dtype))
            return jax.lax.dynamic_update_slice_in_dim(moved, new, first, 0)

        return _by_chunk(len(leaf), n_leaves + 4 * (len(splits) + len(table.by_column)), route_chunk, leaf)

    # Floats are masked, not multiplied: zero times another leaf's infinity would be NaN.

    def leaf_sums(self, values: Array, leaf: Array, n_leaves: int) -> Array:
        if n_leaves > _MOST_LEAVES:
            return super().leaf_sums(values, leaf, n_leaves)
        return masked_sums(values, leaf, n_leaves)

    def leaf_values(self, values: Array, leaf: Array) -> Array:
        if values.shape[1] > _MOST_LEAVES:
            return super().leaf_values(values, leaf)
        return jnp.where(_one_hot(leaf, values.shape[1]), values[:, :, None], 0).sum(1)
