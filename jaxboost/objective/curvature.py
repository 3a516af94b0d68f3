"""From a loss's gradient and curvature to what trees are grown on.

A solver chooses one of the three recipes here. Their results are `deferred`, so the call that grows the trees finishes
them.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.compiler.programs import Small, deferred, each, held_fixed, piece, when, xp
from jaxboost.kernels import Kernels
from jaxboost.kernels.hashing import hash_bits
from jaxboost.objective.directions import MOST_MIXED_OUTPUTS, along, moves
from jaxboost.objective.seam import Objective, Reading
from jaxboost.objective.search import finite_or_zero, power_of_two, ratio

IGNORED, GUARDED, COUNTED = range(3)  # a row's role in a round; a guarded row is not sampled, but must stay finite
FEW_OUTPUTS = 8  # up to here, a round measures the whole Hessian, at a pass for each output
NEGLIGIBLE_WEIGHT = 1e-6  # of the mean; so light a row cannot help to fill a leaf

_LACKING = 0.02  # the share of the slope that may come from rows with no positive curvature
_NUDGE = 1 / 64  # of the trust radius
_FLOOR = 0.1  # of the mean curvature, for a row whose own is not trusted
_SIGNS = 100  # the first of the streams of random numbers that signs are taken from


class Geometry(NamedTuple):
    """What is known of the loss's shape from earlier rounds. Sizes are (K,), along the directions."""

    typical_step: Small  # the size of recent leaves, before the learning rate
    radius: Small  # the trust radius: Newton steps up to this size have been sound
    trusted: Small  # whether Newton's step meant anything
    directions: Small | None
    mixing: Small | None  # (K, K) from `mixing_pattern`
    jumps: Small | None  # from `value_jumps`
    centring: Small | None  # (K, learned numbers) how far the scores move with each


class Site(NamedTuple):
    """Where a round stands."""

    objective: Objective
    here: Reading
    roles: Array  # (rows,) uint8
    geometry: Geometry
    seed: Small  # the round's own


class Curvature(NamedTuple):
    """Per-row arrays are (K, rows), along the directions, and zero on rows that are not counted."""

    gradient: Array
    tree_gradient: Array | None  # what trees are fitted to, if not that
    diagonal: Array  # never negative
    trusted: Small  # (K,) whether `diagonal` is the loss's own, so that Newton's step means something
    hessian: Array | None  # (K, K, rows) if it was asked for and is known
    coupling: Small | None  # (K, K) the sum of the rows' Hessians, where there are directions to refine


class Probe(NamedTuple):
    """The Hessian as one nudge of the scores showed it."""

    diagonal: Array  # (outputs nudged, rows)
    column: Array | None  # (K, rows) where one output was nudged


def _signs(seed: Array, first: Array | int, n_outputs: int, like: Array) -> Array:
    """A random sign for some outputs in each row, (n_outputs, rows).

    Where rows or outputs are nudged together, their effects on each other then cancel on average.
    """
    seeds = hash_bits(seed, _SIGNS + first + jnp.arange(n_outputs, dtype=jnp.int32))
    bits = hash_bits(seeds[:, None], jnp.arange(like.shape[-1], dtype=jnp.int32)[None])
    return jnp.where(bits >> 31 == 0, 1, -1).astype(like.dtype)


class Nudges(NamedTuple):
    """Small moves of the scores along the directions, with a random sign in each row."""

    directions: Small | None
    sizes: Small  # (K,)
    seed: Small


@piece
def _nudged(scores: Array, nudges: Nudges, output: Array | None, *, added: bool) -> Array:
    """The nudge of one `output`, or of all at once."""
    directions, sizes, seed = nudges
    if output is None:
        nudge = moves(directions, sizes[:, None] * _signs(seed, 0, len(scores), scores))
    else:
        line = (jnp.eye(len(scores), dtype=scores.dtype) if directions is None else directions)[:, output]
        nudge = (line * sizes[output])[:, None] * _signs(seed, output, 1, scores)
    return scores + nudge if added else nudge


class _Response(NamedTuple):
    """The gradient's change under a nudge, as a difference that is yet to be taken."""

    after: Array
    before: Array | None


def _response(objective: Objective, here: Reading, nudges: Nudges, output: Small | None, unchecked: bool) -> _Response:
    """An objective that has its exact Hessian uses that. Any other needs only its gradient, which also sees kinks."""
    if objective.hessian_product is not None:
        return _Response(objective.times_hessian(here.scores, _nudged(here.scores, nudges, output, added=False)), None)
    there = objective.read(_nudged(here.scores, nudges, output, added=True), unchecked=unchecked)
    return _Response(there.gradient, here.gradient)


@deferred
def _probe(response: _Response, nudges: Nudges, output: Array | None, *, whole: bool) -> Probe:
    directions, sizes, seed = nudges
    change = along(directions, response.after if response.before is None else response.after - response.before)
    if output is None:
        return Probe(change * _signs(seed, 0, len(change), change) / sizes[:, None], None)
    column = change * _signs(seed, output, 1, change) / sizes[output]
    return Probe(column[output][None], column if whole else None)


@deferred
def _given(curvature: Array, directions: Array | None, *, whole: bool) -> list[Probe]:
    if curvature.ndim == 2 and directions is None:
        return [Probe(curvature, None)]
    n_outputs = len(curvature)
    if curvature.ndim == 2:
        curvature = jnp.eye(n_outputs, dtype=curvature.dtype)[..., None] * curvature[None]
    if directions is not None:
        curvature = jnp.einsum("ki,kln,lj->ijn", directions, curvature, directions)
    return [Probe(curvature[k, k][None], curvature[k] if whole else None) for k in range(n_outputs)]


def read_hessian(
    objective: Objective, here: Reading, nudges: Nudges, *, apart: bool, whole: bool, unchecked: bool = False
) -> list[Probe]:
    """The loss's own `curvature` if it has one, and else the response to nudging the outputs `apart` or together.

    The result is `deferred`.
    """
    if objective.own_curvature is not None:
        return _given(objective.given_curvature(here), nudges.directions, whole=whole)
    if not apart:
        return [_probe(_response(objective, here, nudges, None, unchecked), nudges, None, whole=False)]
    return each(
        lambda k: _probe(_response(objective, here, nudges, k, unchecked), nudges, k, whole=whole), len(nudges.sizes)
    )


def evidence_of_curvature(gradient: Small, diagonal: Small) -> Small:
    """Terms whose sum over rows is positive if nearly all of an output's slope is in rows with positive curvature."""
    return xp.where(diagonal > 0, _LACKING * abs(gradient), (_LACKING - 1) * abs(gradient))


def _counted(values: Array, roles: Array, weight: Array) -> Array:
    """`values`, with zeros on rows that are not counted. One that is only too light keeps its derivative."""
    shape = values.shape
    values = values - held_fixed(jnp.where(jnp.broadcast_to(weight < NEGLIGIBLE_WEIGHT, shape), values, 0))
    return jnp.where(jnp.broadcast_to(roles == COUNTED, shape), values, 0)


def _blended(kernels: Kernels, found: Curvature, secants: Array, unit: Array, nudges: Nudges) -> Curvature:
    """Stand-ins for the outputs whose curvature is not trusted.

    A row's curvature is drawn toward the mean, the more so the more rows have none. Trees are fitted to the gradient
    halfway along the nudge: shrunk steps approach a kink without ever crossing it, so where many rows share one, as
    tied targets do, they would otherwise all keep the same gradient and no split could tell them apart.
    """
    gradient, trusted = found.gradient, found.trusted[:, None]

    def measured(_: tuple[Array, Array]) -> tuple[Array, Array]:
        terms = kernels.stored_together((abs(gradient), abs(secants), jnp.where(secants == 0, abs(gradient), 0)))
        pull, bend, flat_pull = map(kernels.row_sums, terms)
        flat_share = held_fixed(ratio(flat_pull, pull))
        mean = ratio(jnp.maximum(bend, _NUDGE * pull / nudges.sizes), kernels.row_sums(unit))
        return 1 - flat_share, mean * jnp.maximum(flat_share, _FLOOR)

    unused = jnp.zeros(len(gradient), gradient.dtype)
    own_share, common = when(~trusted.all() if kernels.branches_freely else True, measured, (unused, unused))
    diagonal = abs(secants) * own_share[:, None] + unit * common[:, None]
    halfway = secants * _signs(nudges.seed, 0, len(secants), secants) * nudges.sizes[:, None] / 2
    tree_gradient = gradient + jnp.where(trusted, 0, halfway)
    tree_gradient, diagonal = kernels.stored_together((tree_gradient, jnp.where(trusted, found.diagonal, diagonal)))
    return found._replace(tree_gradient=tree_gradient, diagonal=diagonal)


@deferred
def _summarised(
    kernels: Kernels,
    gradient: Array,
    probes: list[Probe],
    roles: Array,
    weight: Array,
    nudges: Nudges,
    *,
    blend: bool,
    whole: bool,
) -> Curvature:
    def counted(values: Array) -> Array:
        return _counted(finite_or_zero(values), roles, weight)

    gradient, unit = _counted(along(nudges.directions, gradient), roles, weight), counted(weight[None])
    secants = counted(jnp.concatenate([probe.diagonal for probe in probes]))
    evidence = evidence_of_curvature(held_fixed(gradient), secants)
    gradient, secants, evidence = kernels.stored_together((gradient, secants, evidence))
    trusted = kernels.row_sums(evidence) > 0
    columns = [probe.column for probe in probes if probe.column is not None]
    hessian = counted(jnp.stack(columns)) if columns else None
    coupling = None if hessian is None or nudges.directions is None else kernels.row_sums(hessian)
    diagonal = jnp.where(trusted[:, None], secants.clip(0), unit)
    found = Curvature(gradient, None, diagonal, trusted, hessian if whole else None, coupling)
    return _blended(kernels, found, secants, unit, nudges) if blend else found


def _curvature(site: Site, sizes: Small, *, apart: bool, blend: bool, whole: bool) -> Curvature:
    objective, here, roles, geometry, seed = site
    nudges = Nudges(geometry.directions, sizes, seed)
    with_columns = whole or geometry.directions is not None
    probes = read_hessian(objective, here, nudges, apart=apart, whole=with_columns, unchecked=True)
    weight = objective.weight
    return _summarised(objective.kernels, here.gradient, probes, roles, weight, nudges, blend=blend, whole=whole)


def measured_curvature(site: Site, whole: bool) -> Curvature:
    """Curvature from differences of gradients: over a short step where it has been trusted, and else a typical one."""
    geometry = site.geometry
    sizes = xp.where(geometry.trusted, geometry.radius * _NUDGE, geometry.typical_step)
    if len(sizes) > FEW_OUTPUTS:  # they are nudged together, and in a softmax a longer nudge would drown a shorter
        usual = xp.median(sizes)
        sizes = xp.where((sizes < 16 * usual) & (sizes > usual / 16), usual, sizes)
    apart, blend = 1 < len(sizes) <= FEW_OUTPUTS, site.objective.own_curvature is None
    return _curvature(site, power_of_two(sizes), apart=apart, blend=blend, whole=whole)


def exact_curvature(site: Site, whole: bool) -> Curvature:
    """The second derivative, or a short difference of gradients if the loss has none.

    An output in which many rows have a slope but no curvature gets unit curvature.
    """
    radius = site.geometry.radius
    sizes = power_of_two(radius * _NUDGE) if site.objective.hessian_product is None else xp.ones_like(radius)
    return _curvature(site, sizes, apart=1 < len(sizes) <= MOST_MIXED_OUTPUTS, blend=False, whole=whole)


@deferred
def _least_squares(gradient: Array, roles: Array, weight: Array) -> Curvature:
    diagonal = _counted(jnp.broadcast_to(weight, gradient.shape), roles, weight)
    return Curvature(_counted(gradient, roles, weight), None, diagonal, np.zeros(len(gradient), bool), None, None)


def unit_curvature(site: Site, whole: bool) -> Curvature:
    """Each row's weight as its curvature, which makes a tree a least-squares fit to the pseudo-residuals."""
    return _least_squares(site.here.gradient, site.roles, site.objective.weight)
