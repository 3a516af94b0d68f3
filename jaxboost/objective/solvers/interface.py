"""What a leaf solver is."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxboost.compiler.programs import Small
from jaxboost.objective.curvature import Curvature, Site
from jaxboost.objective.solvers.leaves import Leaves


@dataclass(frozen=True)
class Solver:
    """A way to set a round's leaves, and what it needs.

    Attributes:
        solve: From the leaves, their values before the learning rate, and the next round's trust radius.
        curvature: What its trees are grown on: one of the recipes in `objective.curvature`.
        needs_hessian: Whether the loss's second derivative must be traced.
        mixes_outputs: Whether a tree may move several outputs, where they are coupled.
        backtracks: Whether a step that raises the loss is shortened.
    """

    solve: Callable[[Leaves], tuple[Small, Small]]
    curvature: Callable[[Site, bool], Curvature]
    needs_hessian: bool = False
    mixes_outputs: bool = False
    backtracks: bool = False
