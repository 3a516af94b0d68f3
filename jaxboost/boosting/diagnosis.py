"""Saying why training failed, or learned nothing."""

import jax
import numpy as np

from jaxboost.boosting.rounds import Carry, Problem, training_objective
from jaxboost.compiler.tracing import run
from jaxboost.data.dataset import Dataset
from jaxboost.parallel.placement import to_host


def _values_and_gradients(problem: Problem, carry: Carry) -> tuple[jax.Array, jax.Array]:
    objective = training_objective(problem, carry.parameters)
    return objective.terms(carry.raw), objective.gradient(carry.raw)


def _row_name(row: int, data: Dataset) -> str:
    ends = np.cumsum(data.layout.sizes)
    if (part := int(np.searchsorted(ends[:-1], row, "right"))) > 0:
        return f"row {row - ends[part - 1]} of eval_set[{part - 1}]"
    return f"row {data.row_number(row)}"


def explain_failure(problem: Problem, carry: Carry, data: Dataset) -> ValueError:
    """The error for a round that was not healthy, given the `carry` that it left."""
    terms, gradient = map(to_host, run(_values_and_gradients, problem, carry))
    bad = ~np.isfinite(terms)
    if bad.any():
        what, advice = "loss", "Keep the score in the loss's domain with a link, such as exp or softplus."
    else:
        what, bad = "gradient of the loss", ~np.isfinite(gradient).all(0)
        advice = "Both branches of a jnp.where need finite gradients, and sqrt, log and powers have none at 0."
    where = f"in round {int(carry.round)}"
    if not bad.any():
        return ValueError(
            f"The loss or its gradient overflowed {where}. A loss must have a minimum, so negate a likelihood or a "
            "score. If it has one, scale it down or lower learning_rate."
        )
    row = int(bad.argmax())
    y = jax.tree.map(lambda values: to_host(values)[row].tolist(), problem.rows.y)
    score = to_host(carry.raw)[:, row].squeeze().tolist()
    return ValueError(
        f"The {what} is not finite {where}, in {bad.sum():,} rows such as {_row_name(row, data)}, where "
        f"raw={score} and y={y}. {advice} jaxboost.check_loss(loss, y) can tell you more."
    )


def why_nothing_was_learned(problem: Problem, carry: Carry, data: Dataset) -> str:
    """The likeliest reason that no tree changed any score."""
    gradient = to_host(run(_values_and_gradients, problem, carry)[1])[:, : data.n_rows]
    if not gradient.any():
        return "the loss's gradient is zero in every row at the start: the targets are all alike, or the loss is flat"
    if not (np.asarray(problem.rows.table.n_bins) > 1).any():
        return "every feature is constant, or is text that never repeats"
    if data.n_rows * float(problem.plan.subsample) < 2 * float(problem.plan.grow.min_samples_leaf):
        return f"{data.n_rows} rows cannot fill two leaves of min_samples_leaf={problem.plan.grow.min_samples_leaf:g}"
    if (np.ptp(gradient, axis=1) == 0).all():
        return "every row has the same gradient, so no split can tell them apart"
    return "no split that the settings and constraints allow lowers the loss"
