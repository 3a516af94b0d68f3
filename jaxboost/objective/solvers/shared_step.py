"""Friedman's Gradient_Boost."""

from jax import Array

from jaxboost.objective.search import finest_tolerance
from jaxboost.objective.solvers.leaves import Leaves


def scaled_to_fit(leaves: Leaves, direction: Array) -> Array:
    """The multiple of each output's `direction` that minimises the loss."""
    tolerance = finest_tolerance(direction.dtype)
    return leaves.search(direction, leaves.first_step(direction), tolerance, leaves_together=True).step * direction


def shared_step(leaves: Leaves) -> Array:
    """The leaves' mean pseudo-residuals, times one line-searched step size for the tree."""
    return scaled_to_fit(leaves, leaves._replace(ridge=0 * leaves.ridge).diagonal_step) * leaves.shrinkage
