"""How a loss on one row, one group or the whole batch is applied to all the rows.

These are the only functions that hold a loss's graph, each of them once. Every one takes a trace, the loss's
parameters, the scores (K, rows) and the `Targets`.
"""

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


class Kind:
    """A subclass says how to apply a trace, and how to weight what it gives."""

    def _apply(self, function: Callable[..., Any], raw: Array, targets: Targets, *by_row: Array) -> tuple[Any, Any]:
        """Apply `function(raw, y, ..., *by_row)`, which gives a number and an array with an entry for each score.

        Returns them with rows last, the number repeated for each row that it covers. Either may be None.
        """
        raise NotImplementedError

    def shares(self, targets: Targets) -> Array:
        """Each row's weight in a mean of the loss's values."""
        return targets.weight

    def _gradient_weight(self, targets: Targets) -> Array:
        return targets.weight

    def slopes(self, traced: Traced, parameters: Any, scores: Array, targets: Targets) -> tuple[Array, Array | None]:
        """The weighted values and, unless the trace is a metric's, gradient."""
        values, gradient = self._apply(lambda *unit: traced(parameters, *unit), _raw(scores, targets), targets)
        if gradient is not None:
            gradient = jnp.where(jnp.isfinite(values)[None], gradient, jnp.nan)
            gradient = _weighted(gradient, self._gradient_weight(targets))
        return _weighted(values, self.shares(targets)), gradient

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


class _Group(Kind):
    """A group's weight is the mean of its rows'. Its traces take a list of arguments, one for each size of group."""

    def _gathered(self, raw: Array, targets: Targets, by_row: tuple[Array, ...]) -> list[tuple[Any, ...]]:
        sizes = []
        for members in targets.members:
            rows = jnp.where(members < 0, members[:, :1], members)
            mask = (members >= 0) & (targets.weight[rows] > 0)
            y = jax.tree.map(lambda values, rows=rows: values[rows], _y(targets))
            sizes.append((_jittered(raw.T[rows], mask, targets.jitter), y, mask, *(each.T[rows] for each in by_row)))
        return sizes

    def _scattered(self, per_member: list[Array], targets: Targets) -> Array:
        """From (groups, size, ...) for each size to (..., rows)."""
        n_rows, trailing = len(targets.weight), per_member[0].shape[2:]
        rows = jnp.concatenate([jnp.where(members < 0, n_rows, members).ravel() for members in targets.members])
        values = jnp.concatenate([each.reshape(-1, *trailing) for each in per_member])
        return jnp.zeros((n_rows, *trailing), values.dtype).at[rows].set(values, mode="drop").T

    def _repeated(self, per_group: list[Array], targets: Targets) -> Array:
        """From (groups, ...) for each size to (..., rows)."""
        pairs = zip(per_group, targets.members, strict=True)
        return self._scattered([values[:, None].repeat(members.shape[1], 1) for values, members in pairs], targets)

    def _group_sums(self, values: Array, targets: Targets) -> Array:
        sums = [jnp.where(members >= 0, values[members], 0).sum(1) for members in targets.members]
        return self._repeated(sums, targets)

    def shares(self, targets: Targets) -> Array:
        counted = (targets.weight > 0).astype(targets.weight.dtype)
        return targets.weight / jnp.maximum(self._group_sums(counted, targets), 1)

    def _gradient_weight(self, targets: Targets) -> Array:
        return jnp.where(targets.weight > 0, self._group_sums(self.shares(targets), targets), 0)

    def _apply(self, function: Callable[..., Any], raw: Array, targets: Targets, *by_row: Array) -> tuple[Any, Any]:
        values, arrays = function(self._gathered(raw, targets, by_row))
        return values and self._repeated(values, targets), arrays and self._scattered(arrays, targets)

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
        value, array = function(*self._arguments(raw, targets), *(each.T for each in by_row))
        return None if value is None else jnp.broadcast_to(value, raw.shape[1:]), None if array is None else array.T

    def learned_slopes(
        self, traced: Traced, parameters: Any, scores: Array, targets: Targets, kernels: Kernels
    ) -> tuple[Array, Array]:
        value, gradient = traced(parameters, *self._arguments(_raw(scores, targets), targets))
        values = _weighted(jnp.broadcast_to(value, targets.weight.shape), targets.weight)
        return values, gradient * kernels.row_sums(targets.weight)


ROW, GROUP, BATCH = _Row(), _Group(), _Batch()
