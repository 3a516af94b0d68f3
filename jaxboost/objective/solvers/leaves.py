"""The problem that a leaf solver is given: the loss as a function of a round's leaf values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.compiler.implicit import saved, with_derivative_of
from jaxboost.compiler.programs import Small, fetched, held_fixed, piece, stacked, xp
from jaxboost.kernels import Kernels
from jaxboost.objective.curvature import COUNTED, GUARDED, Curvature, Site
from jaxboost.objective.directions import along, moves
from jaxboost.objective.newton import newton_direction
from jaxboost.objective.seam import Reading, rises
from jaxboost.objective.search import close_search, finest_tolerance, power_of_two, ratio

_LEAST_EIGENVALUE = 0.25  # of a leaf's Hessian at a unit diagonal; a few rows say little about a narrow valley


@piece
def _moved(kernels: Kernels, scores: Array, values: Array, leaf: Array, directions: Array | None) -> Array:
    return scores + moves(directions, kernels.leaf_values(values, leaf))


def counted(values: Array, roles: Array) -> Array:
    """The counted rows' `values` (C, rows). A guarded row gives 0, or NaN if it is not finite."""
    is_lost = (roles[None] == GUARDED) & ~jnp.isfinite(values)
    return jnp.where(roles[None] == COUNTED, values, jnp.where(is_lost, jnp.nan, 0))


@piece
def _changes(
    kernels: Kernels,
    before: Reading | None,
    there: Reading,
    roles: Array,
    leaf: Array,
    directions: Array | None,
    jumps: Array | None,
    *,
    n_leaves: int,
) -> tuple[Array | None, Array]:
    slopes = counted(along(directions, there.gradient), roles)
    if before is None:
        return None, kernels.leaf_sums(slopes, leaf, n_leaves)
    changes, slopes = kernels.stored_together((counted(rises(before, there, jumps)[None], roles), slopes))
    return kernels.leaf_sums(changes, leaf[:1], n_leaves), kernels.leaf_sums(slopes, leaf, n_leaves)


def sum_by_leaf(kernels: Kernels, found: Curvature, leaf: Array, n_leaves: int) -> tuple[Array, ...]:
    """The sums that `Leaves.of` takes."""
    whole = [] if found.hessian is None else [found.hessian.reshape(-1, leaf.shape[-1])]
    return kernels.leaf_sums_of_each([found.gradient, found.diagonal, *whole], leaf, n_leaves)


class Leaves(NamedTuple):
    """Values are (K, L), along the directions."""

    site: Site
    leaf: Array  # (K, rows), or (1, rows) where the outputs share a tree
    count: Small  # type: ignore[assignment]  # (K or 1, L) of the rows in each leaf
    gradient: Small  # (K, L) sums over each leaf
    curvature: Small  # (K, L)
    hessian: Small | None  # (L, K, K)
    ridge: Small  # (K, 1) what reg_lambda adds to each leaf's curvature
    trusted: Small  # (K,)

    @classmethod
    def of(
        cls, site: Site, leaf: Array, sums: Sequence[Small], count: Small, trusted: Small, reg_lambda: Small
    ) -> "Leaves":
        """From `sum_by_leaf`, and the trees' `count`."""
        gradient, curvature, *whole = sums
        hessian = whole[0].T.reshape(count.shape[1], len(gradient), -1) if whole else None
        ridge = reg_lambda * curvature.sum(1, keepdims=True) / xp.maximum(count[0].sum(), 1).astype(curvature.dtype)
        return cls(site, leaf, count, gradient, curvature, hessian, ridge, trusted)

    @property
    def share_a_tree(self) -> bool:
        """Whether there is only one tree, so that each row is in one leaf."""
        return len(self.leaf) == 1

    @property
    def shrinkage(self) -> Small:
        """The factor by which reg_lambda shrinks a Newton step, and so any other leaf value."""
        return ratio(self.curvature, self.curvature + self.ridge)

    @property
    def diagonal_step(self) -> Small:
        """Each leaf's Newton step, one output at a time. Under unit curvature, its mean pseudo-residual."""
        return -ratio(self.gradient, self.curvature + self.ridge)

    def newton_step(self) -> Small:
        """Each leaf's Newton step, from its whole Hessian if that is known."""
        if self.hessian is None:
            return self.diagonal_step
        on_diagonal = np.eye(len(self.gradient), dtype=bool)[None]
        hessian = xp.where(on_diagonal, (self.curvature + self.ridge).T[:, None], self.hessian)
        return xp.where(
            self.trusted.all(), newton_direction(self.gradient.T, hessian, _LEAST_EIGENVALUE).T, self.diagonal_step
        )

    def read(self, values: Small) -> Reading:
        """The loss once these values are added."""
        objective, here, _, geometry, _ = self.site
        return objective.read(_moved(objective.kernels, here.scores, values, self.leaf, geometry.directions))

    def changes(self, there: Reading, *, with_rise: bool = True) -> tuple[Small, Small]:
        """How far the loss has risen in each leaf of the first tree, (1, L), and its slope by each value."""
        objective, here, roles, geometry, _ = self.site
        arguments = objective.kernels, here if with_rise else None, there, roles, self.leaf
        return fetched(_changes(*arguments, geometry.directions, geometry.jumps, n_leaves=self.gradient.shape[1]))

    def line(self, direction: Small, *, leaves_together: bool = False, outputs_together: bool = False) -> "Line":
        """The loss along a direction. A loss that couples rows always moves a tree's leaves together."""
        return Line(self, direction, _Pooling(leaves_together or self.site.objective.couples_rows, outputs_together))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Pooling:
    leaves: bool
    outputs: bool


class Line(NamedTuple):
    """The loss as a function of step sizes: one for each value, or for each set of values that move together."""

    leaves: Leaves
    direction: Small
    pooling: _Pooling

    @property
    def _axes(self) -> tuple[int, ...]:
        return (0,) * (self.pooling.outputs and len(self.direction) > 1) + (1,) * self.pooling.leaves

    def greatest(self, per_value: Small) -> Small:
        """The greatest among the values that share each step size."""
        return per_value.max(self._axes, keepdims=True) if self._axes else per_value

    def _slopes(self, by_value: Small) -> Small:
        slopes = xp.where(self.direction == 0, 0, by_value * self.direction)
        return slopes.sum(self._axes, keepdims=True) if self._axes else slopes

    @property
    def slope_at_zero(self) -> Small:
        return self._slopes(self.leaves.gradient)

    @property
    def moves_alone(self) -> bool:
        """Whether no two step sizes move the same row, so that each can be judged by the loss's value."""
        return self.pooling.outputs or len(self.direction) == 1

    def measure(self, step: Small) -> tuple[Small | None, Small]:
        """The change in the loss and its slope, with all outputs moving at once."""
        change, slopes = self.leaves.changes(self.leaves.read(step * self.direction), with_rise=self.moves_alone)
        return change.sum(1, keepdims=True) if self.moves_alone and self.pooling.leaves else change, self._slopes(
            slopes
        )

    def measure_apart(self, step: Small) -> tuple[Small, Small]:
        """The change in the loss and its slope, as each output moves with the others held still."""
        if self.moves_alone:
            return self.measure(step)  # type: ignore[return-value]

        def one(k: Small) -> tuple[Small, Small]:
            leaves = self.leaves
            there = leaves.read(xp.where(xp.arange(len(step))[:, None] == k, step, 0) * self.direction)
            own_tree = leaves if leaves.share_a_tree else leaves._replace(leaf=_repeated(leaves.leaf, k))
            change, slopes = own_tree.changes(there)
            change = change.sum(1, keepdims=True) if self.pooling.leaves else change
            return change[0], self._slopes(slopes)[k]

        return stacked(one, len(step))

    def first_step(self, limit: Small) -> Small:
        """The longest power of two, up to 1, by which no value moves further than its output's `limit`."""
        excess = self.greatest(abs(self.direction) / limit[:, None])
        return power_of_two(1 / xp.maximum(excess, 1))

    def minimum(self) -> Small:
        """The step sizes that minimise the loss. They are differentiated by the condition that its slope is zero."""
        fixed: Line = held_fixed(self)
        dtype, trusted = self.direction.dtype, fixed.leaves.trusted
        size = fixed.greatest(abs(fixed.direction) / fixed.leaves.site.geometry.typical_step[:, None])
        first = xp.where(trusted.all() & (size < 16), 1, ratio(xp.ones_like(size), size))
        step = close_search(fixed.measure_apart, fixed.slope_at_zero, first, finest_tolerance(dtype))
        step = saved(step)
        # The window is the narrowest over which differences of the loss still resolve its slope.
        window = step * (2e-3 if dtype == np.float32 else 1e-7)
        return with_derivative_of(_newton_in_window, (self, step, window), step)


@piece
def _repeated(leaf: Array, tree: Array) -> Array:
    return jnp.broadcast_to(leaf[tree][None], leaf.shape)


def _newton_in_window(problem: tuple[Line, Array, Array]) -> Array:
    """Newton's step on the loss averaged over a window. If that holds a kink, the step follows the kink."""
    line, step, window = problem
    (before, slope_before), (after, slope_after) = (line.measure_apart(step + side * window) for side in (-1, 1))
    bend = held_fixed(slope_after - slope_before)
    usable = (bend > 0) & jnp.isfinite(bend)
    return -jnp.where(usable, after - before, 0) / jnp.where(usable, bend, 1)
