"""The constant that boosting starts from, found for any loss in any units.

The search looks around on a sample of rows, then polishes on all of them.
"""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.objective.derivatives import Objective
from jaxboost.objective.implicit import implicit, narrowest_window
from jaxboost.objective.landscape import Landscape, best_guess
from jaxboost.objective.newton import descend, learned_vector, newton_direction
from jaxboost.objective.search import finest_tolerance, line_search
from jaxboost.objective.sweep import sweep

_SWEPT_OUTPUTS = 32
_NEWTON_STEPS = 9


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Fitted:
    free: Array  # the outputs that may move
    learned: tuple[bool, ...] = field(metadata={"static": True})


def _jump(land: Landscape) -> tuple[Array, Array]:
    """The best of some guesses for a single output, since the nearest minimum of a bounded loss may be a poor one.

    If the rows' losses differ there but have stopped responding, the output is saturated, as a sigmoid loss is at its
    best constant. The start is then 0, and is not free to move.
    """
    values = jnp.pad(land.guesses(0), (1, 0))[:, None]
    found = jax.lax.map(land.probe, values)
    best = best_guess(values[:, 0], found, 0)
    faint = found.sensitivity[best] < 0.05 * found.sensitivity[0]
    saturated = faint & (jnp.abs(values[best]) * found.sensitivity[best] < 0.01 * found.spread[best])
    return jnp.where(saturated, 0, values[best]), ~saturated


def _polish(land: Landscape, constant: Array, free: Array) -> Array:
    """Search for every free output's minimum at once."""
    gradient, sums = land.gradient(constant), land.objective.kernels.row_sums
    slopes, tolerance = sums(gradient), finest_tolerance(constant.dtype)
    direction = jnp.where(free & (jnp.abs(slopes) > tolerance * sums(jnp.abs(gradient))), -jnp.sign(slopes), 0)
    first = jnp.where(constant == 0, 1, jnp.abs(constant) / 16)
    found = line_search(
        lambda t: land.slopes(constant + t * direction) * direction, slopes * direction, first, tolerance
    )
    polished = constant + found.step * direction
    return (
        polished if len(constant) == 1 else jnp.where(land.total(polished) <= land.total(constant), polished, constant)
    )


def _polish_together(land: Landscape, constant: Array, free: Array, hessian: Array) -> Array:
    """Take Newton steps with a fixed `hessian`, for as long as they shrink."""
    hessian = jnp.where(free[:, None] & free[None], (hessian + hessian.T) / 2, 0)
    free &= jnp.diagonal(hessian) > 0

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, best, least, trial = state
        slopes = land.slopes(trial)
        step = jnp.where(free, newton_direction(jnp.where(free, slopes, 0), hessian, 0.1), 0)
        left = -step @ slopes  # about twice what there still is to gain
        better = left < least
        count = jnp.where(better & (left > 0), count + 1, limit)
        return count, jnp.where(better, trial, best), left, trial + step

    limit = _NEWTON_STEPS // 2 if constant.dtype == jnp.float32 else 4 * _NEWTON_STEPS
    first: tuple[Array, ...] = jnp.int32(0), constant, jnp.array(jnp.inf, constant.dtype), constant
    return jax.lax.while_loop(lambda state: state[0] < limit, advance, first)[1]


def _mean(land: Landscape, fitted: _Fitted, point: Array) -> Array:
    """The mean loss at a `point`: the constant, then the learned fields."""
    n_outputs = len(land.offset)
    restore = learned_vector(land.objective.parameters, fitted.learned)[1]
    objective = land.objective.replace(parameters=restore(point[n_outputs:]))
    constant = jnp.where(fitted.free, point[:n_outputs], jax.lax.stop_gradient(point[:n_outputs]))
    return land._replace(objective=objective).total(constant) / objective.kernels.row_sums(objective.weight)


def _correction(point: Array, problem: tuple[Landscape, _Fitted]) -> Array:
    """The Newton step from `point`. A piecewise linear loss is first averaged over a window that holds its kink."""
    function, fixed = partial(_mean, *problem), partial(_mean, *jax.lax.stop_gradient(problem))
    if problem[0].objective.straight:
        moves = jnp.diag((jnp.abs(point) + 1e-20) * narrowest_window(point.dtype))
        slopes = jax.lax.map(lambda move: function(point + move) - function(point - move), moves) / moves.diagonal()
        hessian = jax.lax.map(lambda move: jax.grad(fixed)(point + move) - jax.grad(fixed)(point - move), moves)
        hessian /= moves.diagonal()[:, None]
    else:
        slopes, hessian = jax.grad(function)(point), jax.jacrev(jax.grad(fixed))(point)
    hessian = jax.lax.stop_gradient(hessian)
    scale = jnp.where(jnp.diagonal(hessian) > 0, jax.lax.rsqrt(jnp.diagonal(hessian)), 0)
    inverse = jnp.linalg.pinv(hessian * scale[:, None] * scale[None], rtol=1e-5)  # a softmax has a flat direction
    return -scale * (inverse @ (scale * slopes))


def best_constant(
    objective: Objective, offset: Array, n_train: Array, learned: tuple[bool, ...]
) -> tuple[Array, tuple]:
    """The (K,) constant that minimises the loss when added to `offset`, and the loss's parameters there."""
    land = Landscape(objective, offset, n_train)
    whole, n_outputs = jax.lax.stop_gradient(land), len(offset)
    sample, free = whole.sampled(), jnp.ones(n_outputs, bool)
    if n_outputs == 1 and not objective.couples_rows:
        constant, free = _jump(sample)
        constant = _polish(whole, constant, free)
    elif n_outputs > _SWEPT_OUTPUTS:
        constant = _polish(whole, jnp.zeros(n_outputs, offset.dtype), free)
    else:
        found = sweep(sample)
        free = ~found.faded & ~found.parted  # a mixture's best constant may be a spike on one value
        if objective.couples_rows:  # where a shift changes nothing, the slope and the Hessian are both rounding noise
            gradient = whole.gradient(found.constant)
            free &= jnp.abs(gradient.sum(1)) > 1e-4 * jnp.abs(gradient).sum(1)
        if objective.straight:
            constant = _polish(whole, found.constant, free)
        else:
            growth = whole.objective.kernels.row_sums(whole.objective.weight) / sample.objective.weight.sum()
            constant = _polish_together(whole, found.constant, free, found.hessian * growth)

    vector, restore = learned_vector(objective.parameters, learned)
    point = jnp.concatenate([constant, jax.lax.stop_gradient(vector).astype(constant.dtype)])
    fitted = _Fitted(free, learned)
    if any(learned):

        def improve(_: Array, point: Array) -> Array:
            return point + descend(partial(_mean, whole, fitted), point)

        point = jax.lax.fori_loop(0, _NEWTON_STEPS, improve, point)
    point = implicit(_correction, point, (land, fitted))
    # Autodiff is often wrong at exactly 0, where max(x, 0) and |x| meet, and balanced classes start there.
    constant = point[:n_outputs]
    return constant + jnp.where(constant == 0, 2.0**-60, 0).astype(constant.dtype), restore(point[n_outputs:])
