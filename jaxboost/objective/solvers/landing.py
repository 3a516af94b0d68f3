"""Taking a round's step. The pass that checks it also gives the history and the next round's gradient."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxboost.compiler.batching import computed_once
from jaxboost.compiler.implicit import saved, with_derivative_of
from jaxboost.compiler.programs import Small, fetched, held_fixed, on_host, piece, when, while_loop, xp
from jaxboost.kernels import Kernels
from jaxboost.objective.seam import Reading, rises
from jaxboost.objective.search import RETREAT, finite_or_zero
from jaxboost.objective.solvers.leaves import Leaves, counted

_RETREATS = 3  # after these, a step that still fails is not taken
# XLA copies a reading that a loop both begins from and compares with. From this many scores, that costs more than
# compiling the first attempt apart.
_COPIES_COST = 2**19


class Parts(NamedTuple):
    """Which part each row is in: the training rows, the held-out rows or an evaluation set."""

    label: Array  # (rows,)
    sizes: Small  # (parts,) what a sum over each is divided by


class Landing(NamedTuple):
    """The loss after a step."""

    reading: Reading
    leaf_rises: Small  # (1, L) in the first tree's leaves
    totals: Small  # (parts,) the sums of the rows' values
    changes: Small  # (parts,) the sums of their finite changes


def sum_by_part(kernels: Kernels, values: Array, finite_changes: Array, part: Array, n_parts: int) -> list[Array]:
    """The `totals` and `changes` of a `Landing`."""
    return [sums[0] for sums in kernels.leaf_sums_of_each([values[None], finite_changes[None]], part[None], n_parts)]


@piece
def _sums(
    kernels: Kernels,
    before: Reading,
    there: Reading,
    roles: Array,
    leaf: Array,
    part: Array,
    jumps: Array | None,
    *,
    n_leaves: int,
    n_parts: int,
    reads: bool,
) -> tuple[Reading | None, list[Array]]:
    """If it `reads`, the loop that makes the sums' terms also makes `there`, which is then returned."""
    changes = rises(before, there)
    judged = counted((changes if jumps is None else rises(before, there, jumps))[None], roles)
    stored, judged, changes = kernels.stored_together((there if reads else None, judged, finite_or_zero(changes)))
    by_part = sum_by_part(kernels, (stored or there).values, changes, part, n_parts)
    return stored, [kernels.leaf_sums(judged, leaf[:1], n_leaves), *by_part]


def land(leaves: Leaves, values: Small, parts: Parts) -> Landing:
    """Add `values`, learning rate included, to the scores."""
    site, there = leaves.site, leaves.read(values)
    arguments = site.objective.kernels, site.here, there, site.roles, leaves.leaf, parts.label, site.geometry.jumps
    is_elementwise = len(values) == 1 and not site.objective.couples_rows and not on_host()
    stored, sums = _sums(*arguments, n_leaves=values.shape[1], n_parts=len(parts.sizes), reads=is_elementwise)
    return Landing(stored or there, *fetched(sums))


def _failures(leaves: Leaves, landing: Landing, whole_trees: bool) -> Small:
    """Which values to shorten: those of leaves in which the loss rose or is not finite, as far as that can be told."""
    shape, rise = leaves.gradient.shape, landing.leaf_rises.sum()
    if whole_trees or leaves.site.objective.couples_rows:
        return xp.full(shape, ~(rise <= 0))
    if leaves.share_a_tree:
        return ~(landing.leaf_rises <= 0)

    def undefined_leaves(_: Small) -> Small:
        return ~xp.isfinite(leaves.changes(landing.reading, with_rise=False)[1])

    return when(~xp.isfinite(rise), undefined_leaves, xp.full(shape, rise > 0))


class _Attempt(NamedTuple):
    count: Small
    shares: Small  # (K, L) of each value, to take next
    landing: Landing
    failed: Small


def land_safely(leaves: Leaves, values: Small, parts: Parts, *, whole_trees: bool) -> tuple[Small, Landing]:
    """`land`, with the values shortened wherever they would raise the loss or leave its domain.

    With `whole_trees`, all of a tree's leaves are shortened alike, which keeps their order. Also returns the values.
    """
    first_apart = leaves.site.here.scores.size >= _COPIES_COST and not on_host()
    values = computed_once(values) if first_apart else values  # else XLA works out a leaf's value for each of its rows
    fixed, fixed_values, fixed_parts = held_fixed((leaves, values, parts))

    def attempt(last: _Attempt) -> _Attempt:
        tried = last.shares * fixed_values
        landing = land(fixed, tried, fixed_parts)
        failed = _failures(fixed, landing, whole_trees) & (tried != 0)
        shortened = last.shares * xp.where(last.count < _RETREATS, 1 / RETREAT, 0).astype(values.dtype)
        return _Attempt(last.count + 1, xp.where(failed, shortened, last.shares), landing, failed.any())

    nowhere = Landing(fixed.site.here, fixed_values[:1], fixed_parts.sizes, fixed_parts.sizes)
    first = _Attempt(np.int32(0), xp.ones_like(values), nowhere, np.True_)
    last = while_loop(lambda last: last.failed, attempt, attempt(first) if first_apart else first)
    values = saved(last.shares) * values
    return values, with_derivative_of(lambda problem: land(*problem), (leaves, values, parts), last.landing)
