"""Saying why training failed, or learned nothing."""

import jax
import numpy as np

from jaxboost.boosting.driving import drive
from jaxboost.boosting.state import Carry, Problem
from jaxboost.data.dataset import TRAIN, Dataset
from jaxboost.objective.seam import Reading
from jaxboost.objective.targets import row_name
from jaxboost.parallel.placement import to_host

NO_MINIMUM = "A loss must have a minimum, so negate a likelihood or a score, and check how the labels are coded."


def _as_the_loss_sees_it(problem: Problem, carry: Carry) -> Reading:
    objective = problem.on_part(carry.applied_to(problem.objective), TRAIN).replace(parameters=carry.parameters)
    reading = objective.read(carry.reading.scores)
    return reading._replace(scores=objective.linked(reading.scores))


def _read(problem: Problem, carry: Carry) -> Reading:
    raw, values, gradient = map(to_host, drive(_as_the_loss_sees_it, problem, carry)[:3])
    return Reading(raw if problem.rows.offset is None else raw + to_host(problem.rows.offset), values, gradient)


def explain_failure(problem: Problem, carry: Carry, data: Dataset) -> ValueError:
    """The error for a round that was not healthy, given the `carry` that it left."""
    raw, values, gradient, _ = _read(problem, carry)
    bad = ~np.isfinite(values)
    if bad.any():
        what, advice = "loss", "Look for a target outside its domain, or keep the score in it with exp or softplus."
    else:
        what, bad = "gradient of the loss", ~np.isfinite(gradient).all(0)
        advice = "Both branches of a jnp.where need finite gradients, and sqrt, log and powers have none at 0."
    where = f"in round {int(carry.round)}"
    if not bad.any():
        return ValueError(f"The loss or its gradient overflowed {where}. {NO_MINIMUM} If it has one, scale it down.")
    row = int(bad.argmax())
    y = jax.tree.map(lambda values: to_host(values)[row].tolist(), problem.rows.y)
    return ValueError(
        f"The {what} is not finite {where}, in {bad.sum():,} rows such as {row_name(row, data)}, where "
        f"raw={raw[:, row].squeeze().tolist()} and y={y}. {advice} jaxboost.check_loss(loss, y) can tell you more."
    )


def why_nothing_was_learned(problem: Problem, carry: Carry, data: Dataset) -> str:
    """The likeliest reason that no tree changed any score."""
    gradient = _read(problem, carry).gradient[:, : data.n_rows]
    if not gradient.any():
        return "the loss's gradient is zero in every row at the start: the targets are all alike, or the loss is flat"
    if not (np.asarray(problem.rows.table.n_bins) > 1).any():
        return "every feature is constant, or is text that never repeats"
    if data.n_rows * float(problem.plan.subsample) < 2 * float(problem.plan.grow.min_samples_leaf):
        return f"{data.n_rows} rows cannot fill two leaves of min_samples_leaf={problem.plan.grow.min_samples_leaf:g}"
    if (np.ptp(gradient, axis=1) == 0).all():
        return "every row has the same gradient, so no split can tell them apart"
    return "no split that the settings and constraints allow lowers the loss"
