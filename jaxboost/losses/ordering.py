"""Sorting and running sums, for losses and metrics that depend on the rows' order. Each gives one result on any run."""

import jax
import jax.numpy as jnp
from jax import Array


def _sort_keys(values: Array) -> Array:
    """Integers in the order of `values`, which XLA sorts several times faster on a CPU."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    integer = jnp.dtype(f"int{8 * values.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(abs(values), integer)
    return jnp.where(values < 0, -bits, bits)


def ascending(values: Array) -> tuple[Array, Array]:
    """The order that sorts a vector, with ties in their first order, and sorted keys that are equal where it is."""
    keys, order = jax.lax.sort((_sort_keys(values), jnp.arange(len(values), dtype=jnp.int32)), num_keys=1)
    return order, keys


def tied_spans(keys: Array) -> tuple[Array, Array]:
    """For each of some sorted keys, the place of the first that equals it, and the place after the last."""
    places, differs = jnp.arange(len(keys), dtype=jnp.int32), keys[1:] != keys[:-1]
    first = jax.lax.cummax(jnp.where(jnp.append(True, differs), places, 0))
    end = jax.lax.cummin(jnp.where(jnp.append(differs, True), places + 1, len(keys)), reverse=True)
    return first, end


def totals_before(values: Array) -> Array:
    """The sum of the values before each place, and then that of them all."""
    return jnp.cumsum(jnp.pad(values, (1, 0)), dtype=values.dtype)
