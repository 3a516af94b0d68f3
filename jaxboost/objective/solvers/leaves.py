"""The problem that a leaf solver is given."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxboost.objective import search
from jaxboost.objective.derivatives import Objective, RowObjective
from jaxboost.objective.newton import newton_direction

FULL_HESSIAN_OUTPUTS = 8


class Leaves(NamedTuple):
    """The loss as a function of the values (K, L) that a round's leaves add to the scores."""

    objective: Objective
    raw: Array  # (K, rows)
    leaf: Array  # (K, rows), or (1, rows) where the outputs share a tree
    gradient: Array  # (K, L) sums over each leaf
    curvature: Array  # (K, L)
    ridge: Array  # (K, 1) what reg_lambda adds to each leaf's curvature
    trusted: Array  # (K,) whether the curvature is the loss's own
    reach: Array  # (K,) the size of recent leaf values; 0 in the first round
    rate: Array  # (K,) the learning rate

    def scores(self, values: Array) -> Array:
        return self.raw + self.objective.kernels.leaf_values(values, self.leaf)

    def sums(self, per_row: Array) -> Array:
        return self.objective.kernels.leaf_sums(per_row, self.leaf, self.gradient.shape[1])

    def slopes(self, values: Array) -> Array:
        """The derivative of the loss by each value: one pass over the rows."""
        return self.sums(self.objective.gradient(self.scores(values)))

    @property
    def shrinkage(self) -> Array:
        """The factor by which reg_lambda shrinks a Newton step, and so any other leaf value."""
        return _ratio(self.curvature, self.curvature + self.ridge)

    @property
    def diagonal_step(self) -> Array:
        """Each leaf's Newton step, one output at a time. Under unit curvature, its mean pseudo-residual."""
        return -_ratio(self.gradient, self.curvature + self.ridge)

    def newton_step(self) -> tuple[Array, Array]:
        """Each leaf's Newton step, and whether it couples the outputs through their full Hessian."""
        n_outputs, objective = len(self.raw), self.objective
        shared = len(self.leaf) < n_outputs <= FULL_HESSIAN_OUTPUTS
        if not shared or not isinstance(objective, RowObjective) or objective.straight:
            return self.diagonal_step, jnp.array(False)
        hessians = jax.lax.map(lambda k: self.sums(objective.hessian_row(self.raw, k)), jnp.arange(n_outputs))
        hessians = jnp.where(jnp.eye(n_outputs, dtype=bool)[..., None], (self.curvature + self.ridge)[None], hessians)
        steps = jax.vmap(newton_direction, (1, 2, None), 1)(self.gradient, hessians, 0.25)
        return jnp.where(self.trusted.all(), steps, self.diagonal_step), self.trusted.all()

    def typical(self, values: Array) -> Array:
        """The mean size of each output's values over its rows, (K,)."""
        return _ratio((jnp.abs(values) * self.curvature).sum(1), self.curvature.sum(1))

    def first_step(self, direction: Array) -> Array:
        """For each output, (K, 1), the multiple of `direction` that is as large as recent leaves were."""
        size = self.typical(direction)
        first = _ratio(jnp.where(self.reach > 0, self.reach, 1), size)
        return jnp.where(self.trusted | (size == 0), 1, first)[:, None]

    def search(
        self,
        direction: Array,
        first: Array,
        tolerance: ArrayLike,
        *,
        slack: ArrayLike = 0,
        capped: ArrayLike = False,
        outputs_together: ArrayLike = False,
        leaves_together: bool = False,
    ) -> search.Bracket:
        """Search along `direction`, with one step size for each value unless some are to move together.

        A loss that couples rows always moves a tree's leaves together.
        """
        leaves, direction, first = jax.lax.stop_gradient((self, direction, first))

        def pooled(slopes: Array) -> Array:
            slopes = jnp.where(direction == 0, 0, slopes * direction)
            if leaves_together or self.objective.couples_rows:
                slopes = slopes.sum(1, keepdims=True)
            return jnp.where(outputs_together, slopes.sum(0, keepdims=True), slopes) if len(slopes) > 1 else slopes

        def slope(step: Array) -> Array:
            return pooled(leaves.slopes(step * direction))

        return search.line_search(slope, pooled(leaves.gradient), first, tolerance, slack, capped)


def _ratio(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), 0)
