"""From a loss's second derivative to a curvature that trees can be grown on."""

import jax.numpy as jnp
from jax import Array

from jaxboost.compiler.hints import computed_once
from jaxboost.objective.derivatives import Objective

_LACKING = 0.02  # the share of rows that may have a slope but no curvature


def unit_curvature(objective: Objective, raw: Array) -> tuple[Array, Array]:
    """Each row's weight as its curvature, which makes a tree a least-squares fit to the pseudo-residuals."""
    return jnp.broadcast_to(objective.weight[None], raw.shape), jnp.zeros(len(raw), bool)


def safe_curvature(objective: Objective, raw: Array, gradient: Array, seed: Array) -> tuple[Array, Array]:
    """A curvature that is never negative, and for each output whether it is the loss's own.

    Where many rows have a slope but no positive second derivative, as with kinked and non-convex losses, Newton's
    step means nothing. Such an output gets unit curvature instead.
    """
    if objective.straight and objective.own_curvature is None:
        return unit_curvature(objective, raw)
    curvature = computed_once(objective.curvature(raw, seed))
    curved = (curvature > 0) & (curvature < jnp.inf)
    trusted = jnp.where(curved, 1, jnp.where(gradient != 0, 1 - round(1 / _LACKING), 0)).astype(jnp.float32).sum(1) > 0
    return jnp.where(trusted[:, None], jnp.where(curved, curvature, 0), objective.weight[None]), trusted
