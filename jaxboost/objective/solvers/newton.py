"""Newton boosting."""

import jax.numpy as jnp
from jax import Array

from jaxboost.objective.solvers.leaves import Leaves
from jaxboost.objective.solvers.shared_step import scaled_to_fit


def newton(leaves: Leaves) -> Array:
    """One Newton step. An output with no usable curvature gets one line-searched step size for its tree."""
    step, trusted = leaves.newton_step()[0], leaves.trusted[:, None]
    return jnp.where(trusted, step, scaled_to_fit(leaves, jnp.where(trusted, 0, step)))
