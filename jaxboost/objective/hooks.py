"""A loss's optional methods that see all the rows."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from jaxboost.compiler.programs import Small, apply_traced, fetched
from jaxboost.compiler.tracing import Traced
from jaxboost.kernels.hashing import hash_bits
from jaxboost.objective.kinds import Targets
from jaxboost.objective.learned import Mask
from jaxboost.objective.seam import Objective, Parameters


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hooks:
    """A loss's optional methods over all rows, traced."""

    adapt: Traced | None  # (parameters, scores, y, round, key, weight) -> parameters
    start: Traced | None  # (parameters, y, weight) -> (K,)
    learned: Mask = field(metadata={"static": True})

    def adapted(self, objective: Objective, scores: Array, round: Small, seed: Small) -> Objective:
        """The objective after its loss has adapted to these scores."""
        if self.adapt is None:
            return objective
        arguments = objective.parameters, objective.linked(scores), objective.targets, round, seed
        return objective.replace(parameters=apply_traced(_adapt, self.adapt, *arguments))

    def with_learned(self, old: Parameters, new: Parameters) -> Parameters:
        """The `old` parameters, but for the learned ones."""
        return tuple(b if learned else a for a, b, learned in zip(old, new, self.learned, strict=True))

    def own_start(self, objective: Objective) -> Small | None:
        """The loss's own start, (K,), if it has one that applies."""
        y, weight, offset, *_ = objective.targets
        if self.start is None or offset is not None:
            return None
        return fetched(apply_traced(Traced.__call__, self.start, objective.parameters, y, weight))


def _adapt(adapt: Traced, parameters: Parameters, scores: Array, targets: Targets, round: Array, seed: Array) -> Any:
    raw = scores if targets.offset is None else scores + targets.offset
    return adapt(parameters, raw, targets.y, round, hash_bits(seed, round), targets.weight)
