"""Giving a learned field the value that suits new rows, where that is not the one that suits the training rows.

A scale is the usual case: trees fit their own rows too well, so it comes out too small.
"""

from collections.abc import Sequence

import numpy as np

from jaxboost.boosting.driving import drive
from jaxboost.boosting.state import Carry, Problem
from jaxboost.compiler.programs import Small, fetched, stacked, xp
from jaxboost.objective.learned import as_vector, lone_numbers, with_vector
from jaxboost.training.run import Run

_SIGNIFICANT = 1.5  # standard errors of the loss's rise; a value that is off by chance needs a three-sigma one for that


def _rises(problem: Problem, carry: Carry) -> Small:
    """For each lone number, the sum and the sum of squares of the validation rows' rises at its training value."""
    learned, part = problem.hooks.learned, problem.plan.validation_part
    assert part is not None
    judge, lone = problem.on_part(carry.applied_to(problem.objective), part), lone_numbers(carry.reference, learned)
    trained, validated = (as_vector(fetched(each), learned) for each in (carry.parameters, carry.reference))

    def values(vector: Small) -> Small:
        return fetched(
            judge.replace(parameters=with_vector(carry.reference, learned, vector)).values(carry.reading.scores)
        )

    def rise(index: Small) -> Small:
        is_own = xp.arange(len(lone)) == xp.asarray(np.flatnonzero(lone))[index]
        rises = values(xp.where(is_own, trained, validated)) - values(validated)
        return xp.stack([xp.nansum(rises), xp.nansum(rises**2)])

    return stacked(rise, lone.sum())


def pinned_fields(runs: Sequence[Run], n_rounds: int) -> np.ndarray | None:
    """What the runs' validation rows made the learned fields after `n_rounds`; NaN where that changes little."""
    problem = runs[0].problem
    learned = problem.hooks.learned
    if problem.plan.validation_part is None or not any(learned) or not n_rounds:
        return None
    lone = lone_numbers(problem.objective.parameters, learned)
    if not lone.any():
        return None
    total, squares = np.sum([np.asarray(drive(_rises, run.problem, run.carry)) for run in runs], 0).T
    differs = np.zeros(len(lone), bool)
    differs[lone] = total > _SIGNIFICANT * np.sqrt(squares)
    validated = np.mean([np.asarray(run.fields[n_rounds].validated) for run in runs], 0)
    return np.where(differs, validated, np.nan).astype(validated.dtype)
