"""Safe Newton steps on short vectors: a leaf's outputs, the starting constant, a loss's learned fields."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxboost.objective.derivatives import Objective
from jaxboost.objective.search import line_search

_LARGEST_HESSIAN = 64


def newton_direction(gradient: Array, hessian: Array, floor: float) -> Array:
    """A descent direction from any symmetric matrix: at a unit diagonal, its eigenvalues are made at least `floor`."""
    hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)
    diagonal = jnp.abs(jnp.diagonal(hessian))
    scale = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    scaled = hessian * scale[:, None] * scale[None]
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(scaled))
    # Adding a constant correction keeps the step differentiable where eigenvalues repeat.
    correction = (vectors * (jnp.maximum(jnp.abs(values), floor) - values)[None]) @ vectors.T
    return -scale * jnp.linalg.solve(scaled + correction, scale * gradient)


def descend(function: Callable[[Array], Array], point: Array) -> Array:
    """The step from `point` to the least of `function` along its Newton direction, no further than a full step."""
    gradient = jax.grad(function)(point)
    gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    if len(point) <= _LARGEST_HESSIAN:
        hessian = jax.lax.map(jax.vjp(jax.grad(function), point)[1], jnp.eye(len(point), dtype=point.dtype))[0]
        direction, capped = newton_direction(gradient, hessian, 1e-3), jnp.diagonal(hessian).any()
    else:
        direction, capped = -gradient / (jnp.abs(gradient).max() + jnp.finfo(point.dtype).tiny), jnp.array(False)
    fixed, origin, slope_at_zero = jax.lax.stop_gradient((direction, point, gradient @ direction))

    def slope(step: Array) -> Array:
        value, gradient = jax.value_and_grad(function)(origin + step * fixed)
        return jax.lax.stop_gradient(jnp.where(jnp.isfinite(value), gradient @ fixed, jnp.nan))

    return line_search(slope, slope_at_zero, 1.0, 0.3, capped=capped).step * direction


def learned_vector(parameters: tuple[Array, ...], learned: tuple[bool, ...]) -> tuple[Array, Callable[[Array], tuple]]:
    """The learned parameters as one vector, and a function from such a vector to all the parameters."""
    vector, unravel = ravel_pytree([p for p, free in zip(parameters, learned, strict=True) if free])

    def restore(vector: Array) -> tuple[Array, ...]:
        fresh = iter(unravel(vector))
        return tuple(next(fresh) if free else p for p, free in zip(parameters, learned, strict=True))

    return vector, restore


def update_learned(objective: Objective, raw: Array, learned: tuple[bool, ...], rate: Array) -> tuple[Array, ...]:
    """The loss's parameters, with the learned ones moved toward their best values at these scores."""
    if not any(learned):
        return objective.parameters
    vector, restore = learned_vector(objective.parameters, learned)
    return restore(vector + rate * descend(lambda v: objective.replace(parameters=restore(v)).total(raw), vector))
