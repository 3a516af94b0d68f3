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
from jaxboost.objective.trained import OptimizerState, Training


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hooks:
    """A loss's optional methods over all rows, traced."""

    adapt: Traced | None  # (parameters, scores, y, round, key, weight) -> parameters
    start: Traced | None  # (parameters, y, weight) -> (K,)
    training: Training | None
    learned: Mask = field(metadata={"static": True})  # by Newton's method
    trained: Mask = field(metadata={"static": True})  # by an optimizer

    @property
    def trains_network(self) -> bool:
        """Whether the loss has a field with an optimizer of its own."""
        return self.training is not None

    @property
    def change_parameters(self) -> bool:
        return self.adapt is not None or self.trains_network or any(self.learned)

    def adapted(self, objective: Objective, scores: Array, round: Small, seed: Small) -> Objective:
        """The objective after its loss has adapted to these scores."""
        if self.adapt is None:
            return objective
        arguments = objective.parameters, objective.linked(scores), objective.targets, round, seed
        return objective.replace(parameters=apply_traced(_adapt, self.adapt, *arguments))

    def with_learned(self, old: Parameters, new: Parameters) -> Parameters:
        """The `old` parameters, but for the learned ones."""
        return tuple(b if learned else a for a, b, learned in zip(old, new, self.learned, strict=True))

    def first_optimizer_state(self, parameters: Parameters) -> OptimizerState:
        return () if self.training is None else apply_traced(Traced.__call__, self.training.first_state, parameters)

    def train(self, objective: Objective, scores: Array, state: OptimizerState) -> tuple[Parameters, OptimizerState]:
        """One round of the optimizers. Gives the values for `with_trained`, and their next state."""
        assert self.training is not None
        arguments = objective.parameters, state, objective.linked(scores), objective.targets._replace(jitter=None)
        return apply_traced(Traced.__call__, self.training.round, *arguments)

    def with_trained(self, old: Parameters, values: Parameters) -> Parameters:
        """The `old` parameters, but for the trained ones."""
        new = iter(values)
        return tuple(next(new) if trained else each for each, trained in zip(old, self.trained, strict=True))

    def own_start(self, objective: Objective) -> Small | None:
        """The loss's own start, (K,), if it has one that applies."""
        y, weight, offset, *_ = objective.targets
        if self.start is None or offset is not None:
            return None
        return fetched(apply_traced(Traced.__call__, self.start, objective.parameters, y, weight))


def _adapt(adapt: Traced, parameters: Parameters, scores: Array, targets: Targets, round: Array, seed: Array) -> Any:
    raw = scores if targets.offset is None else scores + targets.offset
    return adapt(parameters, raw, targets.y, round, hash_bits(seed, round), targets.weight)
