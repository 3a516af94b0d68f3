"""The seam between a loss and boosting: from scores, each row's value and gradient.

Everything else sees a loss only through `Objective`, and so is compiled once for all losses. Scores are (K, rows)
here, whatever the loss sees.
"""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.compiler.batching import sum_over_outputs
from jaxboost.compiler.programs import Small, apply_traced, held_fixed, on_host, piece, xp
from jaxboost.compiler.tracing import Traced
from jaxboost.data.rows import Rows
from jaxboost.kernels import Kernels
from jaxboost.objective.kinds import BATCH, ROW, Kind, Targets, targets_of
from jaxboost.trees.domain import into_domain

Parameters = tuple[Array, ...]  # a loss's leaves


class Reading(NamedTuple):
    """The loss at some scores. Values and gradients are weighted, so their sums are the loss's."""

    scores: Small  # (K, rows) the start plus the trees: before any link into the domain, and without the offset
    values: Small  # (rows,)
    gradient: Small  # (K, rows) by `scores`; NaN in a row whose value is not finite
    curvature: Small | None = None  # (K, rows) where it comes with the gradient: see `Slopes`


def rises(before: Reading, after: Reading, jumps: Small | None = None) -> Small:
    """How much each row's value rose. What its rounding leaves in doubt, as for an outlier, is told from the slopes.

    If the value `jumps`, all of the rise is.
    """

    def by_trapezium(k: int | slice) -> Small:
        return (before.gradient[k] + after.gradient[k]) * (after.scores[k] - before.scores[k])

    rise, by_slopes = after.values - before.values, sum_over_outputs(by_trapezium, len(after.scores)) / 2
    doubt = 4 * np.finfo(rise.dtype).eps * abs(after.values)
    rise = rise + held_fixed(xp.clip(by_slopes - rise, -doubt, doubt))
    return rise if jumps is None else xp.where(jumps, by_slopes, rise)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    """A loss on a set of rows. Each of its traces takes `(parameters, ...)` and one row, group or batch."""

    slopes: Traced  # gives the value and the `Slopes`; for a metric, the value alone
    own_curvature: Traced | None  # for a group or a batch, `slopes` again
    hessian_product: Traced | None  # only for a solver that asks for it, and a loss that has a second derivative
    learned_slopes: Traced | None  # gives the value and its gradient by the learned parameters
    parameters: Parameters
    kernels: Kernels
    kind: Kind = field(metadata={"static": True})
    is_random: bool = field(metadata={"static": True})
    targets: Targets = field(default=None)  # type: ignore[assignment]  # set by `on`
    domain: Array | None = None  # see `into_domain`

    @property
    def couples_rows(self) -> bool:
        """Whether a row's gradient depends on other rows' scores."""
        return self.kind is not ROW

    @property
    def has_only_a_diagonal(self) -> bool:
        """Whether the loss gives a `curvature` of its own that says nothing of how its outputs are coupled."""
        given = self.own_curvature
        if given is None or self.kind is not ROW:
            return given is not None
        return given.code.jaxpr.outvars[0].aval.ndim != 2  # type: ignore[attr-defined]

    @property
    def weight(self) -> Array:
        return self.targets.weight

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def on(self, rows: Rows, seed: Small = np.uint32(0)) -> Self:  # noqa: B008
        """The loss on these rows."""
        return self.replace(targets=targets_of(rows)).seeded(seed)

    def seeded(self, seed: Small) -> Self:
        """The loss with other random keys, if it takes any."""
        return self.replace(targets=self.targets._replace(seed=seed)) if self.is_random else self

    def weighted(self, weight: Array) -> Self:
        """The loss under other weights."""
        return self.replace(targets=self.targets._replace(weight=weight))

    def linked(self, scores: Array) -> Array:
        """The scores in the loss's domain. With the offset, they are what it takes as `raw`."""
        return scores if self.domain is None else _linked(self.domain, scores)

    def read(self, scores: Array, *, unchecked: bool = False) -> Reading:
        """One pass over the rows. Inlined, an `unchecked` gradient alone costs less: see `Kind.slopes`."""
        values, (gradient, curvature) = self._slopes(scores, unchecked)
        return Reading(scores, values, self._chained(scores, gradient), self._chained_twice(scores, curvature))

    def values(self, scores: Array) -> Array:
        """The `values` of a reading. It is all that a metric has."""
        return self._slopes(scores, False)[0]

    def given_curvature(self, here: Reading) -> Array:
        """What the loss's `curvature` method gives: (K, rows), or (K, K, rows)."""
        assert self.own_curvature is not None
        if here.curvature is not None:
            return here.curvature
        return self._chained_twice(here.scores, self._apply(self.kind.curvature, self.own_curvature, here.scores))

    def times_hessian(self, scores: Array, direction: Array) -> Array:
        """The exact Hessian times `direction`. A link's own curvature is left out, as in Gauss-Newton."""
        assert self.hessian_product is not None
        product = self._apply(self.kind.hessian_product, self.hessian_product, scores, self._chained(scores, direction))
        return self._chained(scores, product)

    def learned_gradient(self, scores: Array) -> tuple[Array, Array]:
        """The rows' values, and the gradient of their sum by the learned parameters, as one vector."""
        assert self.learned_slopes is not None
        return self._apply(self.kind.learned_slopes, self.learned_slopes, scores, self.kernels)

    def values_by_part(self, scores: Array, part: Array, labels: Iterable[int], known: Array | None = None) -> Array:
        """Each row's value as a member of its own part, such as the training or the held-out rows.

        A batch loss takes a pass for each part, so it gives only those with these `labels`, added to any `known` ones.
        """
        if self.kind is not BATCH:
            return self.values(scores)
        values = _no_values(self.weight) if known is None else known
        for label in labels:
            values = _sum(values, self.weighted(within_part(self.weight, part, label)).values(scores))
        return values

    def _slopes(self, scores: Array, unchecked: bool) -> Any:
        """From the host they are all stored. Inlined, that depends on what reads them."""
        if on_host():
            return self._apply(self.kind.slopes_stored, self.slopes, scores, unchecked, self.kernels)
        return self._apply(self.kind.slopes, self.slopes, scores, unchecked)

    def _apply(self, function: Callable[..., Any], traced: Traced, scores: Array, *more: Any) -> Any:
        return apply_traced(function, traced, self.parameters, self.linked(scores), self.targets, *more)

    def _chained(self, scores: Array, values: Array) -> Array:
        return values if self.domain is None else _chained(self.domain, scores, values)

    def _chained_twice(self, scores: Array, curvature: Small | None) -> Small:
        return curvature if self.domain is None or curvature is None else _chained_twice(self.domain, scores, curvature)


@piece
def shifted(scores: Array, constant: Array) -> Array:
    """The scores, with a constant (K,) added in every row."""
    return scores + constant[:, None]


@piece
def within_part(weight: Array, part: Array, label: Any) -> Array:
    """The weights, with zeros outside one part of the rows."""
    return jnp.where(part == label, weight, 0)


@piece
def _no_values(weight: Array) -> Array:
    return jnp.zeros_like(weight)


@piece
def _sum(first: Array, second: Array) -> Array:
    return first + second


@piece
def _linked(domain: Array, scores: Array) -> Array:
    return into_domain(domain, scores)


@piece
def _chained(domain: Array, scores: Array, values: Array) -> Array:
    """`values` times the link's slope."""
    return values * jax.jvp(lambda scores: into_domain(domain, scores), (scores,), (jnp.ones_like(scores),))[1]


@piece
def _chained_twice(domain: Array, scores: Array, curvature: Array) -> Array:
    slope = _chained(domain, scores, jnp.ones_like(scores))
    return curvature * (slope**2 if curvature.ndim == 2 else slope[:, None] * slope[None])
