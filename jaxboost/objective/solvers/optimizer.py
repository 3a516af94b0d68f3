"""Any optax optimizer as a leaf solver."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.compiler.programs import Small, fetched, held_fixed, run
from jaxboost.objective.curvature import exact_curvature
from jaxboost.objective.optimizers import Optimizer, minimise
from jaxboost.objective.search import ratio
from jaxboost.objective.solvers.interface import Solver
from jaxboost.objective.solvers.leaves import Leaves
from jaxboost.objective.solvers.shared_step import scaled_to_fit


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Optimizer:
    """Starts all leaves at zero, in units where a good value is about 1 and the loss's curvature is about 1."""

    optimizer: Optimizer
    steps: int

    def __call__(self, leaves: Leaves) -> tuple[Small, Small]:
        """The optimizer traces the loss inside its own steps, so this is one program however the round is driven."""
        return fetched(run(_Optimizer._values, self, leaves)), leaves.site.geometry.radius

    def _values(self, leaves: Leaves) -> Array:
        def typical(values: Array) -> Array:
            return (abs(values) * leaves.curvature).sum(1, keepdims=True)

        guess = scaled_to_fit(leaves, leaves.diagonal_step)
        # Each output's curvature is rescaled so that the guess is its Newton step; `gain` is then the guess's.
        curvature = ratio(typical(leaves.diagonal_step), typical(guess)) * (leaves.curvature + leaves.ridge)
        live = (leaves.curvature > 0) & (curvature > 0) & jnp.isfinite(curvature)
        gain = -(leaves.gradient * guess).sum() / jnp.maximum(live.sum(), 1)
        gain = held_fixed(jnp.where(gain > 0, gain, 1))
        unit = held_fixed(jnp.where(live, jnp.sqrt(gain) * jax.lax.rsqrt(curvature), 0))

        def change(point: Array) -> tuple[Array, Array]:
            rises, slopes = leaves.changes(leaves.read(point * unit))
            return rises.sum() / gain, slopes * unit / gain

        return minimise(change, jnp.zeros_like(unit), self.optimizer, self.steps) * unit * leaves.shrinkage


def optimizer_solver(optimizer: Optimizer, steps: int) -> Solver:
    """A solver that keeps the best point of an optax optimizer's first `steps` steps."""
    return Solver(_Optimizer(optimizer, steps), exact_curvature, needs_hessian=True)
