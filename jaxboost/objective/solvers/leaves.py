"""The problem that a leaf solver is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jaxboost.compiler.hints import varying_with
from jaxboost.objective import search
from jaxboost.objective.derivatives import Objective, RowObjective
from jaxboost.objective.implicit import implicit, narrowest_window
from jaxboost.objective.newton import newton_direction

FULL_HESSIAN_OUTPUTS = 8
SAVED = "saved"  # names what a backward pass keeps rather than recomputes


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
        objective = self.objective.replace(y=varying_with(values, self.objective.y))
        return self.sums(objective.gradient(self.scores(values)))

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
        passes: ArrayLike = search.MOST_PASSES,
        outputs_together: ArrayLike = False,
        leaves_together: bool = False,
        at_once: bool = False,
        short_by: ArrayLike = 0.0,
    ) -> search.Bracket:
        """Search along `direction`, with one step size for each value unless some are to move together.

        Each output is searched with the others held still, or for speed with all of them moving `at_once`. A loss that
        couples rows always moves a tree's leaves together. A search can stop `short_by` a share of its first
        slope. The steps are differentiated implicitly.
        """
        pooling = _Pooling(leaves_together or self.objective.couples_rows, at_once or len(direction) == 1)
        line = _Line(self, direction, jnp.asarray(outputs_together), jnp.asarray(short_by, direction.dtype), pooling)
        fixed = jax.lax.stop_gradient(line)
        slope_at_zero = fixed.pooled(fixed.leaves.gradient) + fixed.toll
        found = search.line_search(
            lambda step: fixed.slope(step) + fixed.toll,
            slope_at_zero,
            jax.lax.stop_gradient(first),
            tolerance,
            slack,
            capped,
            passes,
        )
        found = jax.tree.map(lambda array: checkpoint_name(array, SAVED), found)
        on_slope = jnp.isinf(found.high) | (found.low_slope >= -jnp.asarray(tolerance))
        least = found.step * narrowest_window(direction.dtype)
        window = jnp.maximum(jnp.where(on_slope, 0, found.high - found.low), least)
        return found._replace(step=implicit(_correction, found.step, (line, window)))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Pooling:
    leaves: bool
    at_once: bool


class _Line(NamedTuple):
    """The loss along a direction, as a function of the step sizes."""

    leaves: Leaves
    direction: Array
    outputs_together: Array
    short_by: Array
    pooling: _Pooling

    def _pool_leaves(self, per_leaf: Array) -> Array:
        return per_leaf.sum(1, keepdims=True) if self.pooling.leaves else per_leaf

    def pooled(self, slopes: Array) -> Array:
        """The derivative by each step size, from the derivative by each value."""
        slopes = self._pool_leaves(jnp.where(self.direction == 0, 0, slopes * self.direction))
        return jnp.where(self.outputs_together, slopes.sum(0, keepdims=True), slopes) if len(slopes) > 1 else slopes

    @property
    def toll(self) -> Array:
        """What is added to the slope, to stop short."""
        return -self.short_by * self.pooled(self.leaves.gradient)

    def _by_output(self, measure: Callable[[Array], Array], step: Array, change: Array) -> Array:
        """Row k of `measure(values)`, where output k and those that move with it have stepped `step + change`."""
        if len(step) == 1:
            return measure((step + change) * self.direction)

        def one(k: Array) -> Array:
            moving = ((jnp.arange(len(step)) == k) | self.outputs_together)[:, None]
            return measure(jnp.where(moving, step + change, step * self.pooling.at_once) * self.direction)[k]

        return jax.lax.map(one, jnp.arange(len(step)))

    def slope_nearby(self, step: Array, change: Array) -> Array:
        return self._by_output(lambda values: self.pooled(self.leaves.slopes(values)), step, change)

    def slope(self, step: Array) -> Array:
        if self.pooling.at_once:
            return self.pooled(self.leaves.slopes(step * self.direction))
        return self.slope_nearby(step, jnp.zeros_like(step))

    def loss_nearby(self, step: Array, change: Array) -> Array:
        def losses(values: Array) -> Array:
            terms = self.leaves.objective.terms(self.leaves.scores(values))
            sums = self.leaves.sums(jnp.broadcast_to(terms[None], self.leaves.leaf.shape))
            return self._pool_leaves(jnp.broadcast_to(sums, values.shape))

        return self._by_output(losses, step, change)


def _correction(step: Array, problem: tuple[_Line, Array]) -> Array:
    """The Newton step on the loss averaged over a window. If that holds a kink, the step follows the kink."""
    line, window = problem[0], jax.lax.stop_gradient(problem[1])
    fixed = jax.lax.stop_gradient(line)
    bend = fixed.slope_nearby(step, window) - fixed.slope_nearby(step, -window)
    usable = (bend > 0) & jnp.isfinite(bend)
    window = jnp.where(usable, window, 0)
    rise = line.loss_nearby(step, window) - line.loss_nearby(step, -window) + 2 * window * line.toll
    return -rise * _ratio(usable, jnp.where(usable, bend, 0))


def _ratio(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), 0)
