"""Working out the metrics that are plain Python, between one round and the next."""

from typing import Any

import numpy as np

from jaxboost.boosting.driving import drive
from jaxboost.boosting.state import Carry, Problem
from jaxboost.metrics.scorers import HostScorer
from jaxboost.parallel.sharded import laid_out


def host_scorers(problem: Problem) -> dict[int, HostScorer]:
    """By their places in a round's losses. With any, rounds must be run one at a time."""
    return {1 + index: each for index, each in enumerate(problem.metrics) if isinstance(each, HostScorer)}


def fill_host_metrics(problem: Problem, carry: Carry, losses: np.ndarray) -> None:
    """Write their values into the `losses`, (1 + metrics, parts), of the round that made `carry`."""
    if scorers := host_scorers(problem):
        for (place, scorer), predicted in zip(scorers.items(), drive(_predictions, problem, carry), strict=True):
            losses[place] = scorer.on_host(predicted, problem.rows, problem.plan.n_parts)


def _predictions(problem: Problem, carry: Carry) -> list[Any]:
    loss = carry.applied_to(problem.objective, carry.parameters)
    predicted = [scorer.predictions.of(loss, carry.reading.scores) for scorer in host_scorers(problem).values()]
    return laid_out(loss.kernels, predicted)
