"""Sending binned rows down trees, in plain XLA.

Each turn of a loop of unknown length makes a GPU report to the host. So a caller that knows the trees' `depth` gives
it, and else a turn takes several trees down several levels. A CPU is quickest with one tree and one level at a time.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_LEVELS_AT_ONCE = 8
_MOST_TREES_AT_ONCE = 32  # under vmap, there may be many more rows than there seem to be
_PATHS_AT_ONCE = 2**20  # rows times trees; enough to fill a GPU


class _Stride(NamedTuple):
    """How much one turn of a loop does."""

    trees: int = 1
    levels: int = 1
    depth: int | None = None  # if given, the levels are counted out


_SHORTEST = _Stride()


def goes_left(left_bins: Array, node: Array, bins: Array) -> Array:
    """Whether each of `bins` is in the set of its `node`."""
    return (left_bins[node, bins >> 3] >> (bins & 7) & 1).astype(bool)


def route(bins: Array, children: Array, column: Array, left_bins: Array, stride: _Stride = _SHORTEST) -> Array:
    """The leaf of each row of `bins` (rows, columns) in trees with any leading axes, as (..., rows)."""

    def descend_one(at: Array, children: Array, column: Array, left_bins: Array) -> Array:
        node = jnp.maximum(at, 0)
        value = jnp.take_along_axis(bins, column[node][:, None], axis=1)[:, 0]
        child = children[node, 1 - goes_left(left_bins, node, value).astype(jnp.int32)]
        return jnp.where(at < 0, at, child)

    descend_all = functools.reduce(lambda function, _: jax.vmap(function), column.shape[:-1], descend_one)

    def descend(at: Array, n_levels: int) -> Array:
        unroll = min(n_levels, stride.levels)
        return jax.lax.fori_loop(
            0, n_levels, lambda _, at: descend_all(at, children, column, left_bins), at, unroll=unroll
        )

    root = jnp.zeros((*column.shape[:-1], bins.shape[0]), jnp.int32)
    if stride.depth is not None:
        return ~descend(root, stride.depth)
    return ~jax.lax.while_loop(lambda at: (at >= 0).any(), lambda at: descend(at, stride.levels), root)


def _at_best_stride(function: Callable[[_Stride], Array], bins: Array, depth: int | None) -> Array:
    n_rows = bins.shape[0] if isinstance(bins.shape[0], int) else _PATHS_AT_ONCE  # an export's rows may be a symbol
    long = _Stride(min(_PATHS_AT_ONCE // max(n_rows, 1), _MOST_TREES_AT_ONCE), _LEVELS_AT_ONCE, depth)
    return jax.lax.platform_dependent(cpu=lambda: function(_SHORTEST), default=lambda: function(long))


def _in_batches(stride: _Stride, children: Array, *others: Array) -> list[Array]:
    """Arrays indexed by round, as (batches, rounds in a batch, ...). Trees with no split and no value fill the last."""
    n_rounds, n_trees = children.shape[:2]
    n_batches = -(-n_rounds // max(stride.trees // n_trees, 1))
    size = -(-n_rounds // n_batches) if n_rounds else 1

    def batched(array: Array, fill: int = 0) -> Array:
        spare = [(0, n_batches * size - n_rounds)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, spare, constant_values=fill).reshape(n_batches, size, *array.shape[1:])

    return [batched(children, ~0), *map(batched, others)]


@functools.partial(jax.jit, static_argnames="depth")
def find_leaves(bins: Array, children: Array, column: Array, left_bins: Array, depth: int | None = None) -> Array:
    """The leaves of trees indexed (rounds, T), as (rounds, T, rows)."""

    def found(stride: _Stride) -> Array:
        batches = _in_batches(stride, children, column, left_bins)
        leaves = jax.lax.map(lambda trees: route(bins, trees[0], trees[1], trees[2], stride), batches)
        return leaves.reshape(leaves.shape[0] * leaves.shape[1], *leaves.shape[2:])[: len(column)]

    return _at_best_stride(found, bins, depth)


@functools.partial(jax.jit, static_argnames="depth")
def sum_trees(
    bins: Array, children: Array, column: Array, left_bins: Array, values: Array, depth: int | None = None
) -> Array:
    """The sum over rounds of each row's leaf `values` (rounds, K, L), as (K, rows)."""

    def summed(stride: _Stride) -> Array:
        def add_rounds(total: Array, rounds: list[Array]) -> tuple[Array, None]:
            children, column, left_bins, values = rounds
            leaf = route(bins, children, column, left_bins, stride)
            return total + jnp.take_along_axis(values, leaf, axis=2).sum(0), None

        zeros = jnp.zeros((values.shape[1], bins.shape[0]), values.dtype)
        return jax.lax.scan(add_rounds, zeros, _in_batches(stride, children, column, left_bins, values))[0]

    return _at_best_stride(summed, bins, depth)
