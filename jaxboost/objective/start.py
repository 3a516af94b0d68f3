"""The constant that boosting starts from, found for any loss in any units.

The search looks around on a sample of rows, then polishes on all of them. With several outputs it moves one at a
time, keeps each where the loss still responds to it, and parts outputs that the loss treats alike.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.objective.derivatives import Objective, RowObjective
from jaxboost.objective.implicit import implicit, narrowest_window
from jaxboost.objective.newton import descend, learned_vector
from jaxboost.objective.search import finest_tolerance, line_search

_SAMPLE_ROWS = 2048
_SWEPT_OUTPUTS = 32
_SWEEPS = 4
_NEWTON_STEPS = 3
_LADDER = 2.0 ** np.arange(-8, 28)


class _Probe(NamedTuple):
    value: Array
    slope: Array
    sensitivity: Array  # the sum of the rows' absolute slopes
    spread: Array  # how much the rows' losses differ
    responding: Array  # the share of rows that have a slope


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Fitted:
    free: Array  # the outputs that may move
    learned: tuple[bool, ...] = field(metadata={"static": True})


class _Landscape(NamedTuple):
    """The loss as a function of the constant."""

    objective: Objective
    offset: Array  # (K, rows)

    def gradient(self, constant: Array) -> Array:
        return self.objective.gradient(self.offset + constant[:, None])

    def slopes(self, constant: Array) -> Array:
        return self.objective.kernels.row_sums(self.gradient(constant))

    def total(self, constant: Array) -> Array:
        return self.objective.total(self.offset + constant[:, None])

    def probe(self, constant: Array, moving: Array) -> _Probe:
        terms, weight = self.objective.terms(self.offset + constant[:, None]), self.objective.weight
        slopes = jnp.where(moving[:, None], self.gradient(constant), 0).sum(0)
        deviations = jnp.abs(terms - weight * terms.sum() / weight.sum()).sum()
        spread = weight.sum() if self.objective.couples_rows else deviations
        return _Probe(
            terms.sum(), slopes.sum(), jnp.abs(slopes).sum(), spread, (slopes != 0).sum() / (weight > 0).sum()
        )

    def probe_each(self, constant: Array, moving: Array, values: Array) -> _Probe:
        return jax.lax.map(lambda value: self.probe(jnp.where(moving, value, constant), moving), values)


def _sampled(whole: _Landscape, n_train: Array) -> _Landscape:
    if not isinstance(whole.objective, RowObjective) or whole.offset.shape[1] <= _SAMPLE_ROWS:
        return whole
    rows = _spread_rows(_SAMPLE_ROWS, n_train)
    return _Landscape(whole.objective.take(rows), whole.offset[:, rows])


def _spread_rows(count: int, n_rows: Array) -> Array:
    golden = np.arange(count) * (np.sqrt(5) - 1) / 2 % 1  # even, yet in step with no period in the data
    return jnp.minimum((golden.astype(np.float32) * n_rows).astype(jnp.int32), n_rows - 1)


def _jump(land: _Landscape, constant: Array, moving: Array, n_train: Array) -> Array:
    """Move the `moving` outputs to the best of some targets, their logarithms, and powers of two."""
    rows = _spread_rows(32, jnp.minimum(n_train, land.offset.shape[1]))
    offset = land.offset[jnp.argmax(moving), rows]
    targets = jnp.stack([y[rows].reshape(len(rows), -1)[:, 0] for y in jax.tree.leaves(land.objective.y)[:4]])
    targets = targets.astype(offset.dtype)
    from_data = (jnp.concatenate([targets, jnp.log(targets)]) - offset[None]).ravel()
    here = constant[jnp.argmax(moving)]
    values = jnp.concatenate([here[None], from_data, *np.outer([1, -1], _LADDER[::2]).astype(offset.dtype)])
    found = land.probe_each(constant, moving, values)
    score = jnp.where(jnp.isfinite(found.value + found.slope + values), found.value, jnp.inf)
    # A plateau is no place to start, unless it is the floor that the targets themselves lie on.
    score = jnp.where((found.sensitivity > 0) | (jnp.arange(len(values)) <= len(from_data)), score, jnp.inf)
    best = jnp.argmin(score)
    return jnp.where(moving & (score[best] + 1e-5 * jnp.abs(score[best]) < score[0]), values[best], constant)


def _walk(land: _Landscape, constant: Array, moving: Array, slope: Array) -> tuple[Array, Array]:
    """Move downhill to the first minimum. If the loss stops responding first, stop while it still does.

    Also returns whether the response fades along the way.
    """
    direction, ladder = -jnp.sign(slope), jnp.asarray(_LADDER, constant.dtype)
    values = constant[jnp.argmax(moving)] + direction * ladder
    found = land.probe_each(constant, moving, values)
    descending = jnp.cumprod(found.slope * direction < 0).astype(bool)
    along, last = jnp.where(moving, direction, 0), jnp.minimum(descending.sum(), len(ladder) - 1)
    step = line_search(lambda t: land.slopes(constant + t * along) @ along, -jnp.abs(slope), ladder[last], 1e-4).step

    # How much the rows' losses change if the output changes by its own size. Where that fades, a minimum is real only
    # if it has not died away there, nor come back as rounding noise, as when degrees of freedom run off to infinity.
    response = jnp.where(descending, jnp.maximum(jnp.abs(values), ladder) * found.sensitivity / found.spread, 0)
    peak = jax.lax.cummax(response)
    weak = jnp.argmax(response < 0.2 * peak)
    end = land.probe(constant + step * along, moving)
    final = jnp.maximum(jnp.abs(constant[jnp.argmax(moving)] + direction * step), step) * end.sensitivity / end.spread
    fades = descending[weak] & (weak > 0)
    saturates = (final < 0.1 * peak[weak]) | (fades & ~(final < response[weak]))
    responsive = ladder[jnp.maximum(jnp.argmax(response < 0.5 * peak) - 1, 0)]
    return constant + jnp.where(saturates, responsive, step) * along, fades | saturates


def _twins(gradient: Array, k: Array) -> Array:
    """The outputs whose gradient is that of output k in every row."""
    gap = jnp.abs(gradient - gradient[k][None]).sum(1)
    return ~(gap > 1e-4 * jnp.abs(gradient[k]).sum())


def _sweep(land: _Landscape, constant: Array, faded: Array, n_train: Array) -> tuple[Array, Array]:
    """Minimise over each output in turn, moving twins together. Also returns those whose effect fades."""
    n_outputs = len(constant)

    def move(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (constant, faded), k = state, i % n_outputs
        moving = _twins(land.gradient(constant), k)
        constant = jnp.where(moving & faded, 0, constant)  # or each sweep would take it further out
        here = land.probe(constant, moving)
        stuck = ~jnp.isfinite(here.value + here.slope) | (here.responding < 0.5)
        constant = jax.lax.cond(stuck, lambda: _jump(land, constant, moving, n_train), lambda: constant)
        here = land.probe(constant, moving)
        settled = ~(jnp.abs(here.slope) > 0.01 * here.sensitivity)
        constant, fades = jax.lax.cond(
            settled, lambda: (constant, jnp.array(False)), lambda: _walk(land, constant, moving, here.slope)
        )
        return constant, jnp.where(moving, fades, faded)

    return jax.lax.fori_loop(0, _SWEEPS * n_outputs, move, (constant, faded))


def _parting(land: _Landscape, constant: Array) -> Array:
    """A shift that parts twins, such as a mixture's components, by about the distance over which the loss bends."""
    gradient, index = land.gradient(constant), jnp.arange(len(constant))
    twins = jax.lax.map(lambda k: _twins(gradient, k), index)
    rank, size = (twins & (index[None] < index[:, None])).sum(1), twins.sum(1)
    bend = jnp.abs(land.objective.curvature(land.offset + constant[:, None], jnp.uint32(0))).sum(1)
    shift = (rank - (size - 1) / 2) / size * 2 * jnp.abs(gradient).sum(1) / bend
    return jnp.where(jnp.isfinite(shift), shift, 0).astype(constant.dtype)


def _polish(land: _Landscape, constant: Array, free: Array) -> Array:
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


def _mean(land: _Landscape, fitted: _Fitted, point: Array) -> Array:
    """The mean loss at a `point`: the constant, then the learned fields."""
    n_outputs = len(land.offset)
    restore = learned_vector(land.objective.parameters, fitted.learned)[1]
    objective = land.objective.replace(parameters=restore(point[n_outputs:]))
    constant = jnp.where(fitted.free, point[:n_outputs], jax.lax.stop_gradient(point[:n_outputs]))
    return land._replace(objective=objective).total(constant) / objective.kernels.row_sums(objective.weight)


def _correction(point: Array, problem: tuple[_Landscape, _Fitted]) -> Array:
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
    whole = _Landscape(*jax.lax.stop_gradient((objective, offset)))
    sample, n_outputs = _sampled(whole, n_train), len(offset)
    constant, free = jnp.zeros(n_outputs, offset.dtype), jnp.ones(n_outputs, bool)
    if n_outputs == 1 and not objective.couples_rows:
        constant = _jump(sample, constant, free, n_train)
    elif n_outputs <= _SWEPT_OUTPUTS:

        def sweep_and_part(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            constant, faded = _sweep(sample, state[0], state[1], n_train)
            shift = _parting(sample, constant)
            return constant + shift, faded, state[2] | shift.any()

        constant, faded, parted = jax.lax.fori_loop(0, 2, sweep_and_part, (constant, ~free, jnp.array(False)))
        free = ~faded & ~parted  # a mixture's best constant may be a spike on one value

    by_newton = 1 < n_outputs <= _SWEPT_OUTPUTS and not objective.straight
    if not by_newton:
        constant = _polish(whole, constant, free)
    vector, restore = learned_vector(objective.parameters, learned)
    point, fitted = (
        jnp.concatenate([constant, jax.lax.stop_gradient(vector).astype(constant.dtype)]),
        _Fitted(free, learned),
    )
    if by_newton or any(learned):

        def improve(_: Array, point: Array) -> Array:
            return point + descend(partial(_mean, whole, fitted), point, partial(_mean, sample, fitted))

        point = jax.lax.fori_loop(0, _NEWTON_STEPS * (3 if any(learned) else 1), improve, point)
    point = implicit(_correction, point, (_Landscape(objective, offset), fitted))
    # Autodiff is often wrong at exactly 0, where max(x, 0) and |x| meet, and balanced classes start there.
    constant = point[:n_outputs]
    return constant + jnp.where(constant == 0, 2.0**-60, 0).astype(constant.dtype), restore(point[n_outputs:])
