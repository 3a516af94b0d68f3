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


def _chunk_size(n_rows: int, bytes_a_row: int) -> int:
    return min(max(_CHUNK_BYTES // bytes_a_row // _LANES, 1) * _LANES, n_rows)


def _by_chunk(n_rows: int, bytes_a_row: int, update: Callable[[Array, Array, int], Array], start: Array) -> Array:
    """Fold `update(state, first row, size)` over chunks. The last overlaps the one before it."""
    size = _chunk_size(n_rows, bytes_a_row)
    firsts = jnp.minimum(jnp.arange(0, n_rows, size, dtype=jnp.int32), n_rows - size)
    return jax.lax.scan(lambda state, first: (update(state, first, size), None), start, firsts)[0]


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
        """The rows are sorted by slot. Each product then takes a chunk of one slot's, and skipped rows take none."""
        n_rows, n_columns, n_planes = len(slot), len(table.n_bins), len(statistics)
        size = _chunk_size(n_rows, n_columns * N_BINS)
        by_slot = jax.lax.sort((slot, jnp.arange(n_rows, dtype=jnp.int32)), is_stable=False)
        slots, rows = (
            jnp.pad(each, (0, size), constant_values=fill) for each, fill in zip(by_slot, (n_slots, 0), strict=True)
        )

        def add_chunk(state: tuple[Array, Array]) -> tuple[Array, Array]:
            first, sums = state
            own, chunk = slots[first], _rows(rows, first, size)
            member = _rows(slots, first, size) == own
            digits = jnp.where(member[None, None], _digits(statistics[:, chunk]), 0).reshape(-1, size)
            bins = _one_hot(table.bins[chunk].T, N_BINS).astype(jnp.int8).reshape(-1, size)
            products = jnp.einsum("dr,br->db", digits, bins, preferred_element_type=jnp.int32)
            added = sums[own] + _number(products.reshape(4, n_planes, -1))
            return first + member.sum(dtype=jnp.int32), jax.lax.dynamic_update_index_in_dim(sums, added, own, 0)

        start = jnp.int32(0), jnp.zeros((n_slots, n_planes, n_columns * N_BINS), jnp.int32)
        _, sums = jax.lax.while_loop(lambda state: slots[state[0]] < n_slots, add_chunk, start)
        return sums.reshape(n_slots, n_planes, n_columns, N_BINS).swapaxes(1, 2)

    def partition(self, table: Table, leaf: Array, column: Array, left_bins: Array, right_leaf: Array) -> Array:
        n_leaves = len(column)
        if n_leaves > _MOST_LEAVES:
            return super().partition(table, leaf, column, left_bins, right_leaf)
        sets = jax.lax.bitcast_convert_type(left_bins.T, jnp.int8)
        splits = jnp.concatenate([_digits(column), _digits(right_leaf), sets])

        def route_chunk(moved: Array, first: Array, size: int) -> Array:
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
