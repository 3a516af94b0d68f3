"""Fitting a loss's learned fields at fixed scores. They are handled as one vector."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.compiler.programs import Small, fetched, held_fixed, piece, stacked, xp
from jaxboost.kernels import Kernels
from jaxboost.objective.newton import newton_direction
from jaxboost.objective.seam import Objective, Parameters, shifted
from jaxboost.objective.search import Bracket, finite_or_zero, power_of_two, rough_search

Mask = tuple[bool, ...]  # for each of the loss's parameters, whether it is learned

LARGEST_HESSIAN = 64
_NUDGE = 2.0**-7  # of a value, or of 1, for the differences of gradients that make the Hessian


def as_vector(parameters: Parameters, learned: Mask) -> Small:
    """The learned parameters, end to end."""
    return xp.concatenate([xp.ravel(values) for values, free in zip(parameters, learned, strict=True) if free])


def with_vector(parameters: Parameters, learned: Mask, vector: Small) -> Parameters:
    """The parameters, with the learned ones taken from `vector`."""
    changed, first = [], 0
    for values, free in zip(parameters, learned, strict=True):
        changed.append(vector[first : first + values.size].reshape(values.shape) if free else values)
        first += values.size * free
    return tuple(changed)


def lone_numbers(parameters: Parameters, learned: Mask) -> np.ndarray:
    """Which entries of the vector are a whole field, as a scale is, and not one of many, as a coefficient is."""
    sizes = [values.size for values, free in zip(parameters, learned, strict=True) if free]
    return np.repeat(np.equal(sizes, 1), sizes)


def nudges_for(vector: Small) -> Small:
    return _NUDGE * power_of_two(xp.maximum(abs(vector), 1))


@piece
def _totals(kernels: Kernels, gradient: Array) -> Array:
    return kernels.row_sums(gradient)


@piece
def total_change(kernels: Kernels, before: Array, after: Array) -> Array:
    """How much the sum of the rows' values rose, less what rounding them could account for."""
    return kernels.row_sums(after - before - jnp.finfo(before.dtype).eps * abs(before))


def improvement(
    objective: Objective,
    learned: Mask,
    scores: Array,
    *,
    movable: np.ndarray | None = None,
    centring: Small | None = None,
) -> Small:
    """A step for the vector that lowers the loss: Newton's, if that is about right.

    Only `movable` entries move. With a `centring`, the step is to be taken with `centring @ step` added to the scores.
    """
    vector = as_vector(fetched(objective.parameters), learned)
    indices = np.arange(len(vector)) if movable is None else np.flatnonzero(movable)
    axes = np.arange(len(vector)) == indices[:, None] if len(indices) <= LARGEST_HESSIAN else None

    def read(objective: Objective, scores: Array, point: Small, origin: Small) -> tuple[Array, Small]:
        moved = objective.replace(parameters=with_vector(objective.parameters, learned, point))
        if centring is None:
            values, gradient = moved.learned_gradient(scores)
            return values, fetched(gradient)
        scores = shifted(scores, centring @ (point - origin))
        values, gradient = moved.learned_gradient(scores)
        return values, fetched(gradient) + fetched(_totals(moved.kernels, moved.read(scores).gradient)) @ centring

    before, gradient = read(objective, scores, vector, vector)
    gradient = finite_or_zero(gradient)
    if axes is None:
        direction = -gradient / (abs(gradient).max() + np.finfo(gradient.dtype).tiny)
    else:
        nudges = xp.asarray(axes) * nudges_for(vector)[None]
        changes = stacked(lambda i: read(objective, scores, vector + nudges[i], vector)[1] - gradient, len(indices))
        hessian = changes[:, indices] / nudges.sum(1, keepdims=True)
        direction = newton_direction(gradient[indices], hessian, 1e-3) @ xp.asarray(axes, vector.dtype)

    fixed_objective, fixed_scores, origin, line, before = held_fixed((objective, scores, vector, direction, before))

    def measure(step: Small) -> tuple[Small, Small]:
        values, gradient = read(fixed_objective, fixed_scores, origin + step * line, origin)
        return fetched(total_change(objective.kernels, before, values)), gradient @ line

    def newton_holds(found: Bracket) -> Small:
        return (found.near.step == 0.5) & (found.near.slope > -0.55)  # as it is on a parabola

    found = rough_search(measure, held_fixed(gradient) @ line, 0.5, 0.0, newton_holds)
    return xp.where(found.is_open & newton_holds(found), 1, found.estimate) * direction
