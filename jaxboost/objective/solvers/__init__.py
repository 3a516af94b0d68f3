"""Leaf solvers. Each is one file, which makes a `Solver`."""

from typing import Any

from jaxboost.objective.solvers.auto import AUTO
from jaxboost.objective.solvers.interface import Solver
from jaxboost.objective.solvers.line_search import LINE_SEARCH
from jaxboost.objective.solvers.newton import NEWTON
from jaxboost.objective.solvers.optimizer import optimizer_solver
from jaxboost.objective.solvers.shared_step import SHARED_STEP

SOLVERS = {"auto": AUTO, "newton": NEWTON, "line_search": LINE_SEARCH, "shared_step": SHARED_STEP}


def get_solver(choice: Any, steps: int) -> Solver:
    """The solver with this name, or one that runs an optax optimizer for `steps` steps."""
    return SOLVERS[choice] if isinstance(choice, str) else optimizer_solver(choice, steps)
