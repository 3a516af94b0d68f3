"""How a loss on one row, one group or the whole batch is applied to all the rows.

These are the only functions that hold a loss's graph, each of them once. Every one takes a trace, the loss's
parameters, the scores (K, rows) and the `Targets`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.compiler.batching import over_rows
from jaxboost.compiler.tracing import Traced
from jaxboost.data.rows import Rows
from jaxboost.kernels import Kernels
from jaxboost.kernels.hashing import hash_bits, hash_uniform


class Targets(NamedTuple):
    """What a loss needs to know of the rows."""

    y: Any
    weight: Array  # (rows,)
    offset: Array | None  # (K or 1, rows)
    members: tuple[Array, ...]  # as in `Rows`
    # How far to scatter scores that are all equal, for a loss such as a correlation that has no value there.
    jitter: Array | None
    seed: Array | None  # for a random loss


class Seeded(NamedTuple):
    """What the trace of a random loss takes in place of `y`."""

    y: Any
    seeds: Array  # (rows,) uint32


def targets_of(rows: Rows, seed: Array | None = None) -> Targets:
    return Targets(rows.y, rows.weight, rows.offset, rows.members, None, seed)


def _y(targets: Targets) -> Any:
    if targets.seed is None:
        return targets.y
    return Seeded(targets.y, hash_bits(targets.seed, jnp.arange(len(targets.weight), dtype=jnp.int32)))


class Slopes(NamedTuple):
    """A loss's derivatives by the scores."""

    gradient: Array
    curvature: Array | None  # a group's or a batch's own, which shares most of its work with the gradient


class Kind:
    """A subclass says how to apply a trace, and how to weight what it gives."""

    def _apply(self, function: Callable[..., Any], raw: Array, targets: Targets, *by_row: Array) -> tuple[Any, Any]:
        """Apply `function(raw, y, ..., *by_row)`, which gives a number and arrays with an entry for each score.

        Returns them with rows last, the number repeated for each row that it covers. Either may be None.
        """
        raise NotImplementedError

    def shares(self, targets: Targets) -> Array:
        """Each row's weight in a mean of the loss's values."""
        return targets.weight

    def _gradient_weight(self, targets: Targets) -> Array:
        return targets.weight

    def slopes(
        self, traced: Traced, parameters: Any, scores: Array, targets: Targets, unchecked: Array | bool = False
    ) -> tuple[Array, Slopes | None]:
        """The weighted values and, unless the trace is a metric's, their derivatives.

        The gradient is NaN where the value is not finite. An `unchecked` one is not, and so does not need the value.
        """
        values, slopes = self._apply(lambda *unit: traced(parameters, *unit), _raw(scores, targets), targets)
        if slopes is not None:
            is_usable = jnp.isfinite(values)[None] | unchecked
            slopes = slopes._replace(gradient=jnp.where(is_usable, slopes.gradient, jnp.nan))
            slopes = jax.tree.map(functools.partial(_weighted, weight=self._gradient_weight(targets)), slopes)
        return _weighted(values, self.shares(targets)), slopes

    def slopes_stored(
        self, traced: Traced, parameters: Any, scores: Array, targets: Targets, unchecked: Array, kernels: Kernels
    ) -> tuple[Array, Slopes | None]:
        """The same, as the results of a program."""
        return kernels.stored_together(self.slopes(traced, parameters, scores, targets, unchecked))

    def curvature(self, traced: Traced, parameters: Any, scores: Array, targets: Targets, *by_row: Array) -> Array:
        """The weighted result of a trace that gives only an array."""
        raw = _raw(scores, targets)
        _, curvature = self._apply(lambda *unit: (None, traced(parameters, *unit)), raw, targets, *by_row)
        return _weighted(curvature, self._gradient_weight(targets))

    hessian_product = curvature

    def learned_slopes(
        self, traced: Traced, parameters: Any, scores: Array, targets: Targets, kernels: Kernels
    ) -> tuple[Array, Array]:
        """The weighted values, and the gradient of their sum by the learned parameters."""
        raise NotImplementedError


def _raw(scores: Array, targets: Targets) -> Array:
    return scores if targets.offset is None else scores + targets.offset


def _weighted(values: Array, weight: Array) -> Array:
    """A row of no weight counts as zero whatever its value, yet keeps its derivative by that weight if it has one."""
    weight = jnp.broadcast_to(weight, values.shape)
    return weight * jnp.where((weight > 0) | jnp.isfinite(values), values, 0)


def _jittered(raw: Array, counted: Array, jitter: Array | None) -> Array:
    """Scores (..., rows, K), scattered a little where all that are `counted` (..., rows) are equal."""
    if jitter is None:
        return raw
    low = raw.min(-2, keepdims=True, where=counted[..., None], initial=jnp.inf)
    high = raw.max(-2, keepdims=True, where=counted[..., None], initial=-jnp.inf)
    noise = hash_uniform(0, jnp.arange(raw.shape[-2] * raw.shape[-1])).reshape(raw.shape[-2:]) - 0.5
    return raw + jnp.where(low == high, jitter, 0) * jnp.broadcast_to(noise, raw.shape).astype(raw.dtype)


class _Row(Kind):
    def _apply(self, function: Callable[..., Any], raw: Array, targets: Targets, *by_row: Array) -> tuple[Any, Any]:
        return over_rows(lambda raw, rest: function(raw, *rest), raw, (_y(targets), *(each.T for each in by_row)))

    def learned_slopes(
        self, traced: Traced, parameters: Any, scores: Array, targets: Targets, kernels: Kernels
    ) -> tuple[Array, Array]:
        values, gradient = self._apply(lambda *row: traced(parameters, *row), _raw(scores, targets), targets)
        return _weighted(values, targets.weight), kernels.row_sums(_weighted(gradient, targets.weight))


def _of_members(values: Array, members: Array) -> Array:
    """From (rows, ...) to (groups, size, ...). A group's padding repeats its first row."""
    rows = jnp.where(members < 0, members[:, :1], members)
    return jnp.asarray(values).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


class _Group(Kind):
    """A group's weight is the mean of its rows'. Its traces take and give lists, an item for each size of group."""

    def _gathered(self, raw: Array, targets: Targets, by_row: tuple[Array, ...]) -> list[tuple[Any, ...]]:
        sizes = []
        for members in targets.members:
            arrays = raw.T, _y(targets), targets.weight, *(each.T for each in by_row)
            scores, y, weight, *rest = jax.tree.map(functools.partial(_of_members, members=members), arrays)
            mask = (members >= 0) & (weight > 0)
            sizes.append((_jittered(scores, mask, targets.jitter), y, mask, *rest))
        return sizes

    def _scattered(self, per_member: list[Array], targets: Targets) -> Array:
        """From (groups, size, ...) for each size to (..., rows)."""
        members, n_rows = jnp.concatenate([each.ravel() for each in targets.members]), len(targets.weight)
        # Only integers are scattered, and once for all the results of a pass. Padding rows are in no group.
        nowhere, places = len(members) + jnp.arange(n_rows, dtype=jnp.int32), jnp.arange(len(members), dtype=jnp.int32)
        place = nowhere.at[members].set(places, mode="drop", wrap_negative_indices=False)
        values = jnp.concatenate([each.reshape(-1, *each.shape[2:]) for each in per_member])
        return values.at[place].get(mode="fill", fill_value=0, unique_indices=True, wrap_negative_indices=False).T

    def _repeated(self, per_group: list[Array], targets: Targets) -> Array:
        """From (groups, ...) for each size to (..., rows)."""
        pairs = zip(per_group, targets.members, strict=True)
        return self._scattered([values[:, None].repeat(members.shape[1], 1) for values, members in pairs], targets)

    def _weights(self, targets: Targets) -> list[tuple[Array, Array]]:
        """For each size, each group's total weight, and the number of its rows that have any, or 1."""
        weights = [jnp.where(members >= 0, _of_members(targets.weight, members), 0) for members in targets.members]
        return [(each.sum(1), jnp.maximum((each > 0).astype(each.dtype).sum(1), 1)) for each in weights]

    def shares(self, targets: Targets) -> Array:
        return targets.weight * self._repeated([1 / count for _, count in self._weights(targets)], targets)

    def _gradient_weight(self, targets: Targets) -> Array:
        means = self._repeated([total / count for total, count in self._weights(targets)], targets)
        return jnp.where(targets.weight > 0, means, 0)

    def _apply(self, function: Callable[..., Any], raw: Array, targets: Targets, *by_row: Array) -> tuple[Any, Any]:
        values, arrays = function(self._gathered(raw, targets, by_row))
        arrays = jax.tree.map(lambda each: self._scattered(each, targets), arrays, is_leaf=lambda x: type(x) is list)
        return values and self._repeated(values, targets), arrays

    def learned_slopes(
        self, traced: Traced, parameters: Any, scores: Array, targets: Targets, kernels: Kernels
    ) -> tuple[Array, Array]:
        results = traced(parameters, self._gathered(_raw(scores, targets), targets, ()))
        values, gradient = (_weighted(self._repeated(each, targets), self.shares(targets)) for each in results)
        return values, kernels.row_sums(gradient)


class _Batch(Kind):
    """The loss is a mean, so it is scaled by the total weight to match a sum over rows."""

    def _gradient_weight(self, targets: Targets) -> Array:
        return jnp.where(targets.weight > 0, targets.weight.sum(), 0)

    def _arguments(self, raw: Array, targets: Targets) -> tuple[Any, ...]:
        return _jittered(raw.T, targets.weight > 0, targets.jitter), _y(targets), targets.weight

    def _apply(self, function: Callable[..., Any], raw: Array, targets: Targets, *by_row: Array) -> tuple[Any, Any]:
        value, arrays = function(*self._arguments(raw, targets), *(each.T for each in by_row))
        return None if value is None else jnp.broadcast_to(value, raw.shape[1:]), jax.tree.map(jnp.transpose, arrays)

    def learned_slopes(
        self, traced: Traced, parameters: Any, scores: Array, targets: Targets, kernels: Kernels
    ) -> tuple[Array, Array]:
        value, gradient = traced(parameters, *self._arguments(_raw(scores, targets), targets))
        values = _weighted(jnp.broadcast_to(value, targets.weight.shape), targets.weight)
        return values, gradient * kernels.row_sums(targets.weight)


ROW, GROUP, BATCH = _Row(), _Group(), _Batch()
