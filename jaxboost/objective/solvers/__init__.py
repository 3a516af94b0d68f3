"""Leaf solvers: functions from a round's `Leaves` to their values, (K, L). One file each."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxboost.objective.solvers.auto import auto
from jaxboost.objective.solvers.leaves import Leaves
from jaxboost.objective.solvers.line_search import line_search
from jaxboost.objective.solvers.newton import newton
from jaxboost.objective.solvers.optimizer import Optimizer
from jaxboost.objective.solvers.shared_step import shared_step

Solver = Callable[[Leaves], Array]
SOLVERS: dict[str, Solver] = {"auto": auto, "newton": newton, "line_search": line_search, "shared_step": shared_step}


def get_solver(choice: Any, steps: int) -> Solver:
    """The solver with this name, or one that runs an optax optimizer for `steps` steps."""
    return SOLVERS[choice] if isinstance(choice, str) else Optimizer(choice, steps)
