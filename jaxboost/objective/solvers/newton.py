"""Newton boosting."""

from jaxboost.compiler.programs import Small, xp
from jaxboost.objective.curvature import exact_curvature
from jaxboost.objective.solvers.interface import Solver
from jaxboost.objective.solvers.leaves import Leaves
from jaxboost.objective.solvers.shared_step import scaled_to_fit


def _solve(leaves: Leaves) -> tuple[Small, Small]:
    """One Newton step. An output with no usable curvature gets one line-searched step size for its tree."""
    step, trusted = leaves.newton_step(), leaves.trusted[:, None]
    return xp.where(trusted, step, scaled_to_fit(leaves, xp.where(trusted, 0, step))), leaves.site.geometry.radius


NEWTON = Solver(_solve, exact_curvature, needs_hessian=True)
