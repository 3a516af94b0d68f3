"""Making leaf values obey monotone constraints, whichever solver chose them."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.kernels.interface import Structure


def enforce_monotone(tree: Structure, values: Array, weight: Array, signs: Array) -> Array:
    """Clip one tree's leaf `values` so that at each split on a signed column, one side lies wholly below the other.

    Values that already obey are unchanged. Otherwise the sides meet halfway between their weighted means.
    """
    n_splits = len(tree.column)
    used = tree.children[:, 0] != tree.children[:, 1]
    # Nodes, then leaves, then a spare slot for the unused nodes to point at.
    slots = jnp.where(tree.children < 0, n_splits + ~tree.children, tree.children)
    slots = jnp.where(used[:, None], slots, 2 * n_splits + 1)
    nodes = jnp.arange(n_splits)

    def gather_up(summary: Array, node: Array) -> tuple[Array, None]:
        both = summary[slots[node]]
        return summary.at[node].set(jnp.stack([*both[:, :2].sum(0), both[:, 2].min(), both[:, 3].max()])), None

    summary = jnp.pad(jnp.stack([values * weight, weight, values, values], 1), ((n_splits, 1), (0, 0)))
    summary = jax.lax.scan(gather_up, summary, nodes, reverse=True)[0]

    def bound_down(bounds: Array, node: Array) -> tuple[Array, None]:
        sign, (lower, upper) = signs[tree.column[node]], bounds[node]
        sides = jnp.where(sign < 0, slots[node, ::-1], slots[node])
        low, high = summary[sides]
        middle = (low[0] / jnp.where(low[1] > 0, low[1], 1) + high[0] / jnp.where(high[1] > 0, high[1], 1)) / 2
        middle = jnp.clip(middle, jnp.minimum(low[3], high[2]), jnp.maximum(low[3], high[2]))
        middle = jnp.clip(middle, lower, upper)
        split = jnp.where(sign == 0, jnp.array([[lower, upper]] * 2), jnp.array([[lower, middle], [middle, upper]]))
        return bounds.at[sides].set(split), None

    unbounded = jnp.tile(jnp.array([-jnp.inf, jnp.inf], values.dtype), (2 * n_splits + 2, 1))
    bounds = jax.lax.scan(bound_down, unbounded, nodes)[0][n_splits:-1]
    return jnp.clip(values, bounds[:, 0], bounds[:, 1])
