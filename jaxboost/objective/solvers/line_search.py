"""Friedman's TreeBoost."""

from jax import Array

from jaxboost.objective.search import finest_tolerance
from jaxboost.objective.solvers.leaves import Leaves


def line_search(leaves: Leaves) -> Array:
    """The value that minimises the true loss over each leaf's rows: for absolute error, their median residual."""
    direction, coupled = leaves.newton_step()
    tolerance = finest_tolerance(direction.dtype)
    found = leaves.search(direction, leaves.first_step(direction), tolerance, outputs_together=coupled)
    return found.step * direction * leaves.shrinkage
