"""The step that a loss's own fields take after a round's trees."""

from jaxboost.boosting.state import Carry, Problem
from jaxboost.compiler.programs import Small, fetched, xp
from jaxboost.objective.learned import as_vector, improvement, lone_numbers, with_vector
from jaxboost.objective.seam import Objective, shifted


def with_learned_fields(problem: Problem, whole: Objective, carry: Carry, rate: Small) -> tuple[Carry, Small | None]:
    """The carry with the round's adapted parameters, and the learned ones moved toward their best values.

    Also returns any constant that the scores moved by with them.
    """
    learned, scores, centring = problem.hooks.learned, carry.reading.scores, carry.geometry.centring
    if not any(learned):
        return carry._replace(parameters=whole.parameters), None
    step, shift = rate.mean() * improvement(whole, learned, scores, centring=centring), None
    if centring is not None:
        shift = centring @ step
        carry = carry._replace(reading=carry.reading._replace(scores=shifted(scores, shift)))
    vector = as_vector(fetched(whole.parameters), learned) + step
    reference = with_vector(carry.reference, learned, _reported_vector(problem, carry, vector))
    return carry._replace(parameters=with_vector(whole.parameters, learned, vector), reference=reference), shift


def _reported_vector(problem: Problem, carry: Carry, vector: Small) -> Small:
    """The learned values that losses are reported under, given those that suit the training rows.

    A scale that fits the training residuals is too small for new rows. So where some rows decide the stopping, each
    lone number is fitted to those rows, and the final fit then keeps it where they put it. A number that the scores
    move with means nothing apart from them, and stays as it is.
    """
    learned, plan, reference, centring = problem.hooks.learned, problem.plan, carry.reference, carry.geometry.centring
    lone = lone_numbers(reference, learned)
    if plan.validation_part is None or not lone.any():
        return vector if plan.pinned is None else xp.where(xp.isnan(plan.pinned), vector, plan.pinned)
    is_free = lone if centring is None else lone & ~centring.any(0)
    reported = xp.where(is_free, as_vector(fetched(reference), learned), vector)
    judge = carry.applied_to(problem.objective, with_vector(reference, learned, reported))
    step = improvement(problem.on_part(judge, plan.validation_part), learned, carry.reading.scores, movable=lone)
    return reported + xp.where(is_free, step, 0)


def with_trained_fields(problem: Problem, whole: Objective, carry: Carry) -> Carry:
    """The carry after a round of the optimizers that some fields have."""
    hooks = problem.hooks
    if not hooks.trains_network:
        return carry
    objective = whole.replace(parameters=carry.parameters)
    values, state = hooks.train(objective, carry.reading.scores, carry.optimizer_state)
    parameters, reference = (hooks.with_trained(old, values) for old in (carry.parameters, carry.reference))
    return carry._replace(parameters=parameters, reference=reference, optimizer_state=state)
