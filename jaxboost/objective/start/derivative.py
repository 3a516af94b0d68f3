"""The start's derivative, from the condition that the loss's slope is zero there."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.compiler.implicit import with_derivative_of
from jaxboost.compiler.programs import Small, on_host
from jaxboost.objective.learned import Mask, as_vector, with_vector
from jaxboost.objective.seam import Parameters
from jaxboost.objective.start.descent import Position
from jaxboost.objective.start.landscape import Landscape


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Learned:
    mask: Mask


def _newton_in_window(problem: tuple[Landscape, _Learned, Array, Array]) -> Array:
    """Newton's step from a point, on the loss averaged over a window, so that it follows a kink there.

    The point is the constant and then the learned fields. Each row of `moves` is half the window in one direction.
    """
    land, learned, point, moves = problem
    n_outputs = len(land.base)

    def values(land: Landscape, point: Array) -> Array:
        if any(learned.mask):
            land = land.replace(parameters=with_vector(land.objective.parameters, learned.mask, point[n_outputs:]))
        return land.objective.values(land.scores(point[:n_outputs]))

    def gradient(point: Array) -> Array:
        fixed = jax.lax.stop_gradient(land)
        scores = fixed.scores(point[:n_outputs])
        if not any(learned.mask):
            return fixed.total(fixed.objective.read(scores).gradient)
        moved = fixed.objective.replace(
            parameters=with_vector(fixed.objective.parameters, learned.mask, point[n_outputs:])
        )
        return jnp.concatenate([fixed.total(moved.read(scores).gradient), moved.learned_gradient(scores)[1]])

    rises = jax.lax.map(lambda move: land.total(values(land, point + move) - values(land, point - move)), moves)
    bends = jax.lax.map(lambda move: moves @ (gradient(point + move) - gradient(point - move)), moves)
    bends = jax.lax.stop_gradient(bends)
    scale = jnp.where(jnp.diagonal(bends) > 0, jax.lax.rsqrt(jnp.diagonal(bends)), 0)
    inverse = jnp.linalg.pinv(bends * scale[:, None] * scale[None], rtol=1e-5)
    return -(scale * (inverse @ (scale * rises))) @ moves


def differentiable(land: Landscape, learned: Mask, found: Position) -> tuple[Small, Parameters]:
    """The constant and the loss's parameters, with their derivatives by all that `land` holds."""
    if on_host():
        return found.constant, found.parameters
    n_outputs, share = len(found.constant), 2.0**-5 if land.dtype == jnp.float32 else 2.0**-23
    vector = as_vector(found.parameters, learned) if any(learned) else jnp.zeros(0, land.dtype)
    directions = jnp.eye(n_outputs, dtype=land.dtype) if found.directions is None else found.directions
    widths = jnp.where(found.held | found.redundant, 0, found.survey.width)
    moves = jax.scipy.linalg.block_diag((directions * widths[None]).T, jnp.diag(jnp.maximum(abs(vector), 1))) * share
    point = jnp.concatenate([found.constant, vector])
    point = with_derivative_of(_newton_in_window, (land, _Learned(learned), point, moves), point)
    return point[:n_outputs], with_vector(land.objective.parameters, learned, point[n_outputs:])
