"""Friedman's Gradient_Boost."""

from jaxboost.compiler.programs import Small
from jaxboost.objective.curvature import unit_curvature
from jaxboost.objective.search import ratio
from jaxboost.objective.solvers.interface import Solver
from jaxboost.objective.solvers.leaves import Leaves


def scaled_to_fit(leaves: Leaves, direction: Small) -> Small:
    """The multiple of each output's `direction` that minimises the loss."""
    return leaves.line(direction, leaves_together=True).minimum() * direction


def _solve(leaves: Leaves) -> tuple[Small, Small]:
    """The leaves' mean pseudo-residuals, times one line-searched step size for the tree."""
    means = -ratio(leaves.gradient, leaves.curvature)
    return scaled_to_fit(leaves, means) * leaves.shrinkage, leaves.site.geometry.radius


SHARED_STEP = Solver(_solve, unit_curvature)
