"""Friedman's TreeBoost."""

from jaxboost.compiler.programs import Small
from jaxboost.objective.curvature import exact_curvature
from jaxboost.objective.solvers.interface import Solver
from jaxboost.objective.solvers.leaves import Leaves


def _solve(leaves: Leaves) -> tuple[Small, Small]:
    """The value that minimises the true loss over each leaf's rows: for absolute error, their median residual."""
    direction = leaves.newton_step()
    step = leaves.line(direction, outputs_together=leaves.hessian is not None).minimum()
    return step * direction * leaves.shrinkage, leaves.site.geometry.radius


LINE_SEARCH = Solver(_solve, exact_curvature, needs_hessian=True)
