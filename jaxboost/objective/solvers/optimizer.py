"""Any optax optimizer as a leaf solver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.objective.solvers.leaves import Leaves
from jaxboost.objective.solvers.shared_step import scaled_to_fit


def minimise(function: Callable[[Array], Array], point: Array, optimizer: Any, steps: int) -> Array:
    """The best point that `optimizer` visits in `steps` steps."""
    import optax

    optimizer = optax.with_extra_args_support(optimizer)

    def advance(carry: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], None]:
        point, state, best, least = carry
        value, gradient = jax.value_and_grad(function)(point)
        best, least = jnp.where(value < least, point, best), jnp.where(value < least, value, least)
        updates, state = optimizer.update(gradient, state, point, value=value, grad=gradient, value_fn=function)
        return (optax.apply_updates(point, updates), state, best, least), None

    start = point, optimizer.init(point), point, jnp.array(jnp.inf, point.dtype)
    return jax.lax.scan(advance, start, length=steps + 1)[0][2]


@dataclass(frozen=True)
class Optimizer:
    """Starts all leaves at zero, in units where a good value is about 1 and the loss's curvature is about 1."""

    optimizer: Any
    steps: int

    def __call__(self, leaves: Leaves) -> Array:
        guess = scaled_to_fit(leaves, leaves.diagonal_step)
        # Each output's curvature is rescaled so that the guess is its Newton step; `gain` is then the guess's.
        stretch = leaves.typical(leaves.diagonal_step) / leaves.typical(guess)
        curvature = stretch[:, None] * (leaves.curvature + leaves.ridge)
        live = (leaves.curvature > 0) & (curvature > 0) & jnp.isfinite(curvature)
        gain = -(leaves.gradient * guess).sum() / jnp.maximum(live.sum(), 1)
        gain = jax.lax.stop_gradient(jnp.where(gain > 0, gain, 1))
        unit = jax.lax.stop_gradient(jnp.where(live, jnp.sqrt(gain) * jax.lax.rsqrt(curvature), 0))
        objective, before = leaves.objective, leaves.objective.terms(leaves.raw)

        def change(point: Array) -> Array:
            return objective.kernels.row_sums(objective.terms(leaves.scores(point * unit)) - before) / gain

        return minimise(change, jnp.zeros_like(unit), self.optimizer, self.steps) * unit * leaves.shrinkage
