"""Sorting and running sums, for losses and metrics that depend on the rows' order. Each gives one result on any run."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.kernels.order import running_maxima, running_sums, sorted_order

LOG_ZERO = -1e30  # finite, so that no gradient is NaN
_COLUMN = 128

_Scaled = tuple[Array, Array]  # (top, total) stands for total * exp(top), and so spans any range


def sort_keys(values: Array) -> Array:
    """Integers in the order of `values`, which are quicker to sort."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    integer = jnp.dtype(f"int{8 * values.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(abs(values), integer)
    return jnp.where(values < 0, -bits, bits)


def ascending(values: Array) -> tuple[Array, Array]:
    """The order that sorts a vector, with ties in their first order, and sorted keys that are equal where it is."""
    return sorted_order(sort_keys(values))


def greatest_first(values: Array) -> Array:
    """A vector of floats that are not negative, sorted. It has no derivative."""
    return jax.lax.bitcast_convert_type(ascending(values)[1], values.dtype)[::-1]


def tied_spans(keys: Array) -> tuple[Array, Array]:
    """For each of some sorted keys, the place of the first that equals it, and the place after the last."""
    places, differs = jnp.arange(len(keys), dtype=jnp.int32), keys[1:] != keys[:-1]
    first = running_maxima(jnp.where(jnp.append(True, differs), places, 0))
    end = len(keys) - running_maxima(jnp.where(jnp.append(True, differs[::-1]), places, 0))[::-1]
    return first, end


def totals_before(values: Array) -> Array:
    """The sum of the values before each place, and then that of them all."""
    return running_sums(jnp.pad(values, (1, 0)))


def in_columns(values: Array) -> Array:
    """A sequence written down one column after another, and padded with zeros."""
    length = min(len(values), _COLUMN)
    return jnp.pad(values, (0, -len(values) % length)).reshape(-1, length).T


def among_columns(places: Array, columns: Array) -> Array:
    """Where these places of a sequence are in its flattened `columns`."""
    return places % len(columns) * columns.shape[1] + places // len(columns)


def log_running_totals(columns: Array, *, reverse: bool) -> Array:
    """`jax.lax.cumlogsumexp` of a sequence that is `in_columns`.

    On a CPU it goes down all the columns at once, a vector at a time, which is dozens of times faster.
    """
    by_rows, whole = (functools.partial(each, reverse=reverse) for each in (_log_totals_by_rows, _log_totals))
    return jax.lax.platform_dependent(columns, cpu=by_rows, default=whole)


def _log_totals(columns: Array, *, reverse: bool) -> Array:
    return jax.lax.cumlogsumexp(columns.T.ravel(), reverse=reverse).reshape(-1, len(columns)).T


def _log_totals_by_rows(columns: Array, *, reverse: bool) -> Array:
    def advance(so_far: _Scaled, logs: Array) -> tuple[_Scaled, Array]:
        top, total = _added(so_far, (logs, jnp.ones_like(logs)))
        return (top, total), top + jnp.log(total)

    def add_column(so_far: _Scaled, column: _Scaled) -> tuple[_Scaled, _Scaled]:
        return _added(so_far, column), so_far

    nothing = jnp.full_like(columns[0], LOG_ZERO), jnp.zeros_like(columns[0])
    each_column = jax.lax.scan(advance, nothing, columns, reverse=reverse)[0]
    before_column = jax.lax.scan(add_column, (nothing[0][0], nothing[1][0]), each_column, reverse=reverse)[1]
    return jax.lax.scan(advance, before_column, columns, reverse=reverse)[1]


def _added(first: _Scaled, second: _Scaled) -> _Scaled:
    lead = first[0] - second[0]
    shrink = jnp.exp(jnp.where(lead >= 0, -lead, lead))
    total = jnp.where(lead >= 0, first[1] + second[1] * shrink, first[1] * shrink + second[1])
    return jnp.where(lead >= 0, first[0], second[0]), total
