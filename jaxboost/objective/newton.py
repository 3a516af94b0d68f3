"""Newton's step on a short vector: a leaf's outputs, the start, or a loss's learned fields."""

from jaxboost.compiler.programs import Small, held_fixed, xp
from jaxboost.objective.search import finite_or_zero


def newton_direction(gradient: Small, hessian: Small, floor: float) -> Small:
    """A descent direction (..., K) from any matrix (..., K, K).

    The matrix is made symmetric and scaled to a unit diagonal. Its eigenvalues are then made positive, and at least
    `floor`.
    """
    hessian = finite_or_zero(hessian)
    diagonal = abs(xp.diagonal(hessian, axis1=-2, axis2=-1))
    scale = xp.where(diagonal > 0, diagonal, 1) ** -0.5
    if gradient.shape[-1] == 1:
        return -gradient * scale * scale
    scaled = (hessian + hessian.mT) / 2 * scale[..., None] * scale[..., None, :]
    values, vectors = xp.linalg.eigh(held_fixed(scaled))
    # Adding a constant repair keeps the step differentiable where eigenvalues repeat.
    repair = (vectors * (xp.maximum(abs(values), floor) - values)[..., None, :]) @ vectors.mT
    return -scale * xp.linalg.solve(scaled + repair, (scale * gradient)[..., None])[..., 0]
