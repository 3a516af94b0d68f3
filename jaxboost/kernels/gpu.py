"""Plain XLA for GPUs, where a scatter is a storm of atomic adds in no fixed order.

Integer atomics give the same answer in any order and float atomics do not, so only integers are scattered here.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.kernels.interface import Table
from jaxboost.kernels.xla import Kernels, masked_sums

_FEW_LEAVES = 8  # up to here, one masked sum for each leaf beats a scatter
_HISTOGRAM_COPIES = 128  # over all slots; atomics on one address take turns
_GUARD_BITS = 20  # kept below the last bit of the largest term of a sum

LeafSums = Callable[[Array, Array, int], Array]


def _power_of_two(biased: Array, dtype: jnp.dtype) -> Array:
    bits = biased.astype(f"int{8 * dtype.itemsize}") << jnp.finfo(dtype).nmant
    return jax.lax.bitcast_convert_type(bits, dtype)


def _cell_sums(values: Array, cell: Array, n_cells: int, bits: int) -> Array:
    """Sum at most 2^(30 - bits) `values` in each cell, as integer digits of `bits` bits below the cell's largest."""
    info, dtype = jnp.finfo(values.dtype), values.dtype
    special = 2**info.nexp - 1  # the exponent of infinity and NaN
    exponent = jax.lax.bitcast_convert_type(values, f"int{info.bits}") >> info.nmant & special
    peak = jnp.full(n_cells, bits, jnp.int32).at[cell].max(exponent.astype(jnp.int32), mode="promise_in_bounds")
    own = peak.at[cell].get(mode="promise_in_bounds")

    # A cell that is not finite counts its terms that pull it up to infinity in one digit, and down in the next.
    rest = values * _power_of_two(bits + special - 2 - own, dtype)
    pulls = [~(values < jnp.inf), ~(values > -jnp.inf)]
    digits = []
    for place in range(-(-(info.nmant + _GUARD_BITS) // bits)):
        digit = jnp.round(rest)
        rest = (rest - digit) * 2.0**bits
        digit = jnp.where(own < special, digit, pulls[place] if place < 2 else 0).astype(jnp.int32)
        digits.append(jnp.zeros(n_cells, jnp.int32).at[cell].add(digit, mode="promise_in_bounds"))

    total = functools.reduce(lambda low, digit: digit + low / 2.0**bits, (d.astype(dtype) for d in digits[::-1]))
    unbounded = jnp.where(digits[0] > 0, jnp.inf, 0) - jnp.where(digits[1] > 0, jnp.inf, 0)
    return jnp.where(peak < special, total * _power_of_two(peak + 1 - bits, dtype), unbounded.astype(dtype))


def fixed_point_sums(values: Array, leaf: Array, n_leaves: int) -> Array:
    """`Kernels.leaf_sums` by integer scatters. Each leaf has its own scale, so none is lost beside a larger one."""
    n_channels, n_rows = values.shape
    n_copies = max(min(n_rows // 256, 2**20 // (n_channels * n_leaves)), -(-n_rows // 2**20))
    bits = 30 - max(math.ceil(math.log2(n_rows / n_copies)), 8)
    cell = leaf.astype(jnp.int32) * n_copies + jnp.arange(n_rows, dtype=jnp.int32)[None] % n_copies
    cell = jnp.tile(cell, (n_channels // len(leaf), 1))
    sums = jax.vmap(lambda values, cell: _cell_sums(values, cell, n_leaves * n_copies, bits))(values, cell)
    return sums.reshape(n_channels, n_leaves, n_copies).sum(2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 3))
def differentiably(sums: LeafSums, values: Array, leaf: Array, n_leaves: int) -> Array:
    """`sums(values, leaf, n_leaves)`, with the derivative of the plain sum."""
    return sums(values, leaf, n_leaves)


@differentiably.defjvp
def _sums_jvp(
    sums: LeafSums, n_leaves: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return differentiably(sums, *primals, n_leaves), Kernels().leaf_sums(tangents[0], primals[1], n_leaves)


@jax.tree_util.register_static
@dataclass(frozen=True)
class GpuKernels(Kernels):
    def histogram(self, table: Table, statistics: Array, slot: Array, n_slots: int) -> Array:
        n_copies = max(1, min(len(slot) // 1024, _HISTOGRAM_COPIES // n_slots))
        spread = slot * n_copies + jnp.arange(len(slot), dtype=jnp.int32) % n_copies
        sums = super().histogram(table, statistics, jnp.minimum(spread, n_slots * n_copies), n_slots * n_copies)
        return sums.reshape(n_slots, n_copies, *sums.shape[1:]).sum(1, dtype=jnp.int32)

    def leaf_sums(self, values: Array, leaf: Array, n_leaves: int) -> Array:
        if n_leaves <= _FEW_LEAVES:
            return masked_sums(values, leaf, n_leaves)
        return differentiably(fixed_point_sums, values, leaf, n_leaves)
