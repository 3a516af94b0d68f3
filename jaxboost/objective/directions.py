"""The directions that trees move the outputs along.

If outputs are strongly coupled, as an intercept and a slope are, the loss is a narrow valley that no one output can
move along. Tree t then adds a multiple of `directions[:, t]` to the scores: it moves output t, and makes up for that
in the outputs before it. This is Gram-Schmidt under the mean Hessian, and for an intercept and a slope it is the same
as centring the covariate. Directions are (K, K), and None stands for the outputs' own axes.
"""

import jax.numpy as jnp
from jax import Array

from jaxboost.compiler.programs import Small, xp

MOST_MIXED_OUTPUTS = 32  # measuring the Hessian takes a pass for each
_RIDGE = 1e-3  # of a unit diagonal: one refinement trusts the Hessian this far, and the next measures it better
_NARROW_VALLEY = 0.5  # the least eigenvalue at a unit diagonal; for two outputs, one less their correlation


def along(directions: Array | None, gradient: Array) -> Array:
    """From slopes by the outputs, (K, ...), the slopes along the directions."""
    return gradient if directions is None else moves(directions.T, gradient)


def moves(directions: Array | None, steps: Array) -> Array:
    """From steps along the directions, (K, rows), the changes in the outputs."""
    if directions is None:
        return steps
    return sum((directions[:, t, None] * steps[t, None] for t in range(len(steps))), jnp.zeros((), steps.dtype))


def _unit_diagonal(hessian: Small) -> tuple[Small, Small]:
    """The symmetric part of a matrix, scaled to a unit diagonal, and the scale. A row with no curvature is left out."""
    diagonal = xp.diagonal(hessian)
    curved = (diagonal > 0) & xp.isfinite(hessian).all()
    scale = xp.where(curved, diagonal, 1) ** -0.5
    scaled = (hessian + hessian.T) / 2 * scale[:, None] * scale[None]
    identity = xp.eye(len(hessian), dtype=hessian.dtype)
    return xp.where(curved[:, None] & curved[None], scaled, identity), scale


def mixing_pattern(free: Small, redundant: Small) -> Small:
    """Whether tree t may move output k, as [t, k].

    Args:
        free: The outputs that other outputs' trees may move. One that is not, as it has a constraint, comes last.
        redundant: Outputs that do nothing that the others cannot, like the last of a softmax's. They keep their axes.
    """
    index = xp.arange(len(free))
    comes_before = (index[None] < index[:, None]) | ~free[:, None]
    return (free & ~redundant)[None] & ~redundant[:, None] & comes_before


def refined(directions: Small, hessian: Small, mixing: Small, share: float = 1.0) -> Small:
    """Directions that are less coupled, given the `hessian` along the present ones. `share` damps the change."""
    scaled, scale = _unit_diagonal(hessian)
    identity = xp.eye(len(scaled), dtype=scaled.dtype)
    systems = xp.where(mixing[:, :, None] & mixing[:, None], (scaled + _RIDGE * identity)[None], identity[None])
    couplings = xp.where(mixing, scaled, 0)
    corrections = xp.linalg.solve(systems, couplings[..., None])[..., 0]
    explained = (corrections * couplings).sum(1)
    is_valley = (explained >= 0) & (explained < 1.05)  # past 1 the loss curves down, or the Hessian is noise
    corrections = xp.where(is_valley[:, None], corrections * scale[None] / scale[:, None], 0)
    return directions - share * directions @ corrections.T


def are_coupled(directions: Small, hessian: Small, redundant: Small) -> Small:
    """Whether the outputs' own axes would be slow. The flat direction that a redundant output makes is no valley."""
    inverse = xp.linalg.inv(directions)
    scaled, _ = _unit_diagonal(inverse.T @ hessian @ inverse)
    return xp.linalg.eigvalsh(scaled)[xp.minimum(redundant.sum(), len(redundant) - 1)] < _NARROW_VALLEY
