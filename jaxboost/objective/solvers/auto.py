"""The default: Newton's step where it is safe, and a quick line search where it is not."""

import jax.numpy as jnp
from jax import Array

from jaxboost.objective.search import MOST_PASSES
from jaxboost.objective.solvers.leaves import Leaves

_TOLERANCE = 0.05  # the value is about to be multiplied by the learning rate, so it need not be exact
_SLACK = 0.03
_ROUGH_SLACK = 0.5  # for a search that only guards a Newton step, or whose minimum shifts as other outputs move
_PASSES_AT_ONCE = 5
_SHORT_BY = 0.25


def auto(leaves: Leaves) -> Array:
    """Keep a Newton step if the loss is still falling a third of the way along it, or as far as it will be taken."""
    direction, coupled = leaves.newton_step()
    trusted, opening = leaves.trusted[:, None], (leaves.reach == 0).all()
    first = jnp.where(trusted, jnp.clip(leaves.rate.max(), 1 / 3, 1), leaves.first_step(direction))
    alone = len(direction) == 1
    # The first round has no earlier one to give it a scale. Solving it closely keeps the loss's units out of the model.
    # So is every round of one smooth output in float64, where a derivative of training is expected to be exact.
    closely = opening | (alone and direction.dtype == jnp.float64 and not leaves.objective.straight)
    found = leaves.search(
        direction,
        first,
        jnp.where(closely, 1e-5, _TOLERANCE),
        slack=jnp.where(closely, 0, jnp.where(trusted | (not alone), _ROUGH_SLACK, _SLACK)),
        capped=trusted,
        passes=jnp.where(closely | alone, MOST_PASSES, _PASSES_AT_ONCE),
        outputs_together=coupled,
        at_once=True,
        # A smooth loss may fall forever, ever more slowly. Chasing that would saturate the output.
        short_by=jnp.where(trusted | leaves.objective.straight, 0, _SHORT_BY),
    )
    return jnp.where(trusted & jnp.isinf(found.high), direction, found.step * direction * leaves.shrinkage)
