"""A loss bound to its rows: values, gradients and curvature. Scores are (K, rows) here, whatever the loss sees."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.compiler.batching import over_rows
from jaxboost.compiler.tracing import Traced
from jaxboost.kernels import Kernels
from jaxboost.kernels.hashing import hash_uniform

EXACT_DIAGONAL_OUTPUTS = 32  # past this, the K passes of an exact diagonal give way to random probes
_PROBES = 2


@dataclass(frozen=True)
class Objective:
    """The weighted sum of a loss over rows."""

    function: Traced  # (parameters, scores, y[, mask or weight]) -> a number
    own_curvature: Traced | None
    parameters: tuple[Array, ...]  # the loss's leaves
    kernels: Kernels
    straight: bool = field(metadata={"static": True})  # piecewise linear: it has no second derivative to take
    y: Any = None
    weight: Any = None
    guarded: Any = None  # rows on which the loss must stay finite, even while they are not sampled
    members: tuple[Array, ...] = ()

    @property
    def couples_rows(self) -> bool:
        return True

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def terms(self, raw: Array) -> Array:
        """Each row's weighted share of the loss."""
        raise NotImplementedError

    def gradient(self, raw: Array) -> Array:
        """The derivative of `total`; NaN in rows where the loss is not finite."""
        raise NotImplementedError

    def _own_curvature(self, raw: Array, function: Traced) -> Array:
        raise NotImplementedError

    def total(self, raw: Array) -> Array:
        return self.kernels.row_sums(self.terms(raw))

    def curvature(self, raw: Array, seed: Array) -> Array:
        """The diagonal of the Hessian of `total`, or the loss's stand-in for it."""
        if self.own_curvature is not None:
            return self._own_curvature(raw, self.own_curvature)
        if self.straight:
            return jnp.zeros_like(raw)
        return self._diagonal(raw, seed)

    def _diagonal(self, raw: Array, seed: Array) -> Array:
        """For random signs z, z * Hz has the diagonal as its mean. It cannot go negative for a softmax, Cox or
        pairwise loss, whose diagonals dominate."""
        times_hessian = jax.vjp(self.gradient, raw)[1]
        index = jnp.arange(raw.shape[1])[None] * len(raw) + jnp.arange(len(raw))[:, None]

        def add_probe(i: Array, total: Array) -> Array:
            signs = jnp.where(hash_uniform(seed + i.astype(jnp.uint32), index) < 0.5, -1, 1).astype(raw.dtype)
            return total + signs * times_hessian(signs)[0] / _PROBES

        return jax.lax.fori_loop(0, _PROBES, add_probe, jnp.zeros_like(raw))

    def part_means(self, raw: Array, part: Array, n_parts: int) -> Array:
        """The mean loss over each part of the rows."""
        sums = self.kernels.leaf_sums(self.terms(raw)[None], part[None], n_parts)[0]
        return sums / self._part_sizes(part, n_parts)

    def _part_sizes(self, part: Array, n_parts: int) -> Array:
        sizes = self.kernels.leaf_sums(self._shares()[None], part[None], n_parts)[0]
        return jnp.where(sizes > 0, sizes, 1)

    def _shares(self) -> Array:
        return self.weight

    def _weighted(self, values: Array, weight: Array) -> Array:
        rows = (None,) * (values.ndim - 1)
        return weight[rows] * jnp.where(self.guarded[rows] | jnp.isfinite(values), values, 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowObjective(Objective):
    @property
    def couples_rows(self) -> bool:
        return False

    def _each_row(self, function: Any, raw: Array) -> Array:
        return over_rows(function, raw, self.y)

    def _loss(self, raw: Array, y: Any) -> Array:
        return self.function(self.parameters, raw, y)

    def terms(self, raw: Array) -> Array:
        return self._weighted(self._each_row(self._loss, raw), self.weight)

    def gradient(self, raw: Array) -> Array:
        def one(raw: Array, y: Any) -> Array:
            value, gradient = jax.value_and_grad(self._loss)(raw, y)
            return jnp.where(jnp.isfinite(value), gradient, jnp.nan)

        return self._weighted(self._each_row(one, raw), self.weight)

    def _hessian_row(self, raw: Array, y: Any, k: Any) -> Array:
        # Reverse over reverse, which a loss with a custom_vjp allows too.
        return jax.vjp(lambda raw: jax.grad(self._loss)(raw, y), raw)[1](jax.nn.one_hot(k, len(raw), dtype=raw.dtype))[
            0
        ]

    def _diagonal(self, raw: Array, seed: Array) -> Array:
        if len(raw) > EXACT_DIAGONAL_OUTPUTS:
            return super()._diagonal(raw, seed)

        def entry(k: Any) -> Array:
            return self._each_row(lambda raw, y: self._hessian_row(raw, y, k)[k], raw)

        diagonal = entry(0)[None] if len(raw) == 1 else jax.lax.map(entry, jnp.arange(len(raw)))
        return self._weighted(diagonal, self.weight)

    def _own_curvature(self, raw: Array, function: Traced) -> Array:
        def one(raw: Array, y: Any) -> Array:
            given = function(self.parameters, raw, y)
            return jnp.diagonal(given) if given.ndim == 2 else given

        return self._weighted(self._each_row(one, raw), self.weight)

    def hessian_row(self, raw: Array, k: Array) -> Array:
        """Row k of each row's Hessian, (K, rows)."""

        def one(raw: Array, y: Any) -> Array:
            if self.own_curvature is None:
                return self._hessian_row(raw, y, k)
            given = self.own_curvature(self.parameters, raw, y)
            return (given if given.ndim == 2 else jnp.diag(given))[k]

        return self._weighted(self._each_row(one, raw), self.weight)

    def take(self, rows: Array) -> Self:
        """The objective on some of its rows."""
        y, weight, guarded = jax.tree.map(lambda values: values[rows], (self.y, self.weight, self.guarded))
        return self.replace(y=y, weight=weight, guarded=guarded)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupObjective(Objective):
    """A group's weight is the mean of its rows'. `function` and `own_curvature` take all sizes of group at once."""

    def _gathered(self, raw: Array) -> list[tuple[Array, Any, Array]]:
        groups = []
        for members in self.members:
            rows = jnp.where(members < 0, members[:, :1], members)
            mask = (members >= 0) & self.guarded[rows]
            groups.append((raw.T[rows], jax.tree.map(lambda values, rows=rows: values[rows], self.y), mask))
        return groups

    def _scattered(self, per_member: list[Array]) -> Array:
        """From (groups, size, ...) for each size to (..., rows)."""
        n_rows, trailing = len(self.weight), per_member[0].shape[2:]
        rows = jnp.concatenate([jnp.where(members < 0, n_rows, members).ravel() for members in self.members])
        values = jnp.concatenate([each.reshape(-1, *trailing) for each in per_member])
        return jnp.zeros((n_rows, *trailing), values.dtype).at[rows].set(values, mode="drop").T

    def _to_rows(self, per_group: list[Array]) -> Array:
        pairs = zip(per_group, self.members, strict=True)
        return self._scattered([jnp.broadcast_to(values[:, None], members.shape) for values, members in pairs])

    def _group_sums(self, values: Array) -> Array:
        return self._to_rows([jnp.where(members >= 0, values[members], 0).sum(1) for members in self.members])

    def _sizes(self) -> Array:
        return jnp.maximum(self._group_sums(self.guarded.astype(self.weight.dtype)), 1)

    def _shares(self) -> Array:
        return self.weight / self._sizes()

    def _with_group_weight(self, values: Array) -> Array:
        return self._weighted(values, jnp.where(self.guarded, self._group_sums(self.weight) / self._sizes(), 0))

    def terms(self, raw: Array) -> Array:
        return self._weighted(self._to_rows(self.function(self.parameters, self._gathered(raw))), self._shares())

    def gradient(self, raw: Array) -> Array:
        groups = self._gathered(raw)

        def losses(scores: list[Array]) -> list[Array]:
            return self.function(self.parameters, [(s, *group[1:]) for s, group in zip(scores, groups, strict=True)])

        values, backward = jax.vjp(losses, [group[0] for group in groups])
        gradients = backward([jnp.ones_like(value) for value in values])[0]
        checked = [
            jnp.where(jnp.isfinite(v)[:, None, None], g, jnp.nan) for v, g in zip(values, gradients, strict=True)
        ]
        return self._with_group_weight(self._scattered(checked))

    def _own_curvature(self, raw: Array, function: Traced) -> Array:
        return self._with_group_weight(self._scattered(function(self.parameters, self._gathered(raw))))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BatchObjective(Objective):
    def _loss(self, raw: Array, weight: Array) -> Array:
        return self.function(self.parameters, raw.T, self.y, weight)

    def total(self, raw: Array) -> Array:
        return self._loss(raw, self.weight)

    def terms(self, raw: Array) -> Array:
        return self.total(raw) * self.weight / self.weight.sum()

    def gradient(self, raw: Array) -> Array:
        value, gradient = jax.value_and_grad(self.total)(raw)
        return jnp.where(self.weight[None] > 0, jnp.where(jnp.isfinite(value), gradient, jnp.nan), 0)

    def _own_curvature(self, raw: Array, function: Traced) -> Array:
        return jnp.where(self.weight[None] > 0, function(self.parameters, raw.T, self.y, self.weight).T, 0)

    def part_means(self, raw: Array, part: Array, n_parts: int) -> Array:
        def mean(label: Array) -> Array:
            weight = jnp.where(part == label, self.weight, 0)
            return jax.lax.cond(weight.any(), self._loss, lambda *_: jnp.zeros((), raw.dtype), raw, weight)

        return jax.lax.map(mean, jnp.arange(n_parts, dtype=part.dtype))
