"""Sending binned rows down trees, in plain XLA."""

import jax
import jax.numpy as jnp
from jax import Array


def goes_left(left_bins: Array, node: Array, bins: Array) -> Array:
    """Whether each of `bins` is in the set of its `node`."""
    return (left_bins[node, bins >> 3] >> (bins & 7) & 1).astype(bool)


def route(bins: Array, children: Array, column: Array, left_bins: Array) -> Array:
    """The leaf of each row of `bins` (rows, columns) in one tree."""

    def descend(at: Array) -> Array:
        node = jnp.maximum(at, 0)
        value = jnp.take_along_axis(bins, column[node][:, None], axis=1)[:, 0]
        child = children[node, 1 - goes_left(left_bins, node, value).astype(jnp.int32)]
        return jnp.where(at < 0, at, child)

    root = jnp.zeros(bins.shape[0], jnp.int32)
    return ~jax.lax.while_loop(lambda at: (at >= 0).any(), descend, root)


@jax.jit
def find_leaves(bins: Array, children: Array, column: Array, left_bins: Array) -> Array:
    """The leaves of trees indexed (rounds, T), as (rounds, T, rows)."""
    return jax.lax.map(lambda trees: jax.vmap(route, (None, 0, 0, 0))(bins, *trees), (children, column, left_bins))


@jax.jit
def sum_trees(bins: Array, children: Array, column: Array, left_bins: Array, values: Array) -> Array:
    """The sum over rounds of each row's leaf `values` (rounds, K, L), as (K, rows)."""

    def add_round(total: Array, trees: tuple[Array, ...]) -> tuple[Array, None]:
        leaf = jax.vmap(route, (None, 0, 0, 0))(bins, *trees[:3])
        return total + jnp.take_along_axis(trees[3], leaf, axis=1), None

    zeros = jnp.zeros((values.shape[1], bins.shape[0]), values.dtype)
    return jax.lax.scan(add_round, zeros, (children, column, left_bins, values))[0]
