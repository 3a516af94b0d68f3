"""Choosing how the start and the rounds are driven: from the host, or inlined into one program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from jaxboost.boosting.state import Problem
from jaxboost.compiler.jaxprs import equations
from jaxboost.compiler.programs import from_host, is_transformed, run
from jaxboost.kernels.memory import explain_exhaustion
from jaxboost.parallel.sharded import laid_out

T = TypeVar("T")

# One program for the rounds takes about a second to compile. It saves half a millisecond or more in each round, and
# passes over the rows. These are where that pays.
_MANY_SCORES = 2**19  # rows times outputs
_MANY_ROUNDS = 1500
_MANY_ROUNDS_UNEDITED = 400  # for a ready-made loss, whose program serves fit after fit
_LONG_TRACE = 150  # operations; the program holds several copies of the loss, and a long one takes many seconds


def host_can_drive(problem: Problem) -> bool:
    """Whether the rows are on one CPU device, where a call and a read-back cost microseconds, and are not traced."""
    return problem.plan.on_one_cpu and not is_transformed()


def inlining_pays(problem: Problem, n_rounds: int, *, may_be_edited: bool) -> bool:
    """Whether about `n_rounds` rounds, which the host could drive, are better off as one program.

    The two ways round differently and fits must repeat, so the answer depends on neither a clock nor earlier fits.
    """
    if problem.plan.n_outputs * len(problem.rows.weight) >= _MANY_SCORES:
        return True
    is_short = sum(1 for _ in equations(problem.objective.slopes.code.jaxpr)) <= _LONG_TRACE
    return is_short and n_rounds >= (_MANY_ROUNDS if may_be_edited else _MANY_ROUNDS_UNEDITED)


def settled(problem: Problem, results: T) -> T:
    """A program's results, laid out on the mesh if there is one: by rows where they have rows, and else whole."""
    return laid_out(problem.objective.kernels, results, len(problem.rows.weight))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Inlined:
    function: Callable[..., Any]


def _inlined(inlined: _Inlined, problem: Problem, *arguments: Any) -> Any:
    return settled(problem, inlined.function(problem, *arguments))


def drive(function: Callable[..., T], problem: Problem, *arguments: Any) -> T:
    """`function(problem, *arguments)`, from the host where that can be, and else as one program."""
    with explain_exhaustion("Training", (problem, arguments)):
        if not host_can_drive(problem):
            return run(_inlined, _Inlined(function), problem, *arguments)
        with from_host():
            return function(problem, *arguments)
