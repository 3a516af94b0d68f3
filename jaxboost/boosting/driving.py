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

# One program for the rounds takes most of a second longer to compile. It saves half a millisecond in each round, and
# passes over the rows. These are where that pays.
_MANY_SCORES = 2**19  # rows times outputs
_SCORES_IN_A_ROUND = 2**17  # the passes that are saved on so many take as long as driving a round does
_MANY_ROUNDS = 1500
_FITS_UNEDITED = 5  # a ready-made loss's program serves fit after fit, and is to pay by the end of a cross-validation
_LONG_TRACE = 150  # operations; the program holds several copies of the loss, and a long one takes many seconds


def host_can_drive(problem: Problem) -> bool:
    """Whether the rows are on one CPU device, where a call and a read-back cost microseconds, and are not traced."""
    return problem.plan.on_one_cpu and not is_transformed()


def inlining_pays(problem: Problem, n_rounds: int, *, may_be_edited: bool) -> bool:
    """Whether about `n_rounds` rounds, which the host could drive, are better off as one program.

    The two ways round differently and fits must repeat, so the answer depends on neither a clock nor earlier fits.
    """
    n_scores = problem.plan.n_outputs * len(problem.rows.weight)
    if n_scores >= _MANY_SCORES:
        return True
    rounds_saved = n_rounds * (1 + n_scores / _SCORES_IN_A_ROUND) * (1 if may_be_edited else _FITS_UNEDITED)
    is_short = sum(1 for _ in equations(problem.objective.slopes.code.jaxpr)) <= _LONG_TRACE
    return is_short and rounds_saved >= _MANY_ROUNDS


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
