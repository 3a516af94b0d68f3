"""Measuring the loss around a constant, over distances that suit it, whatever its units."""

from typing import NamedTuple

import numpy as np

from jaxboost.compiler.programs import Small, computed, fetched, while_loop, xp
from jaxboost.objective.curvature import Nudges, evidence_of_curvature, read_hessian
from jaxboost.objective.directions import MOST_MIXED_OUTPUTS
from jaxboost.objective.seam import Reading
from jaxboost.objective.search import power_of_two, ratio
from jaxboost.objective.start.landscape import Landscape

BEND = 0.25  # over an output's width, the rows' slopes change by about this share
_MOST_TRIES = 56
_WIDTH_LIMITS = {np.float32: (2.0**-60, 2.0**60), np.float64: (2.0**-92, 2.0**400)}


class Survey(NamedTuple):
    """Sums over rows. Arrays are (K,), along the directions."""

    width: Small  # a power of two
    slope: Small
    pull: Small  # of the slopes' sizes
    peak: Small  # the greatest slope in any row, for a unit of weight
    bend: Small  # of the curvatures' sizes, measured over the width
    hessian: Small  # (K, K), or only its diagonal where there are no directions
    trusted: Small

    @classmethod
    def blank(cls, n_outputs: int, dtype: np.dtype, *, whole: bool) -> "Survey":
        ones = xp.ones(n_outputs, dtype)
        return cls(ones, 0 * ones, ones, ones, ones, xp.diag(ones) if whole else ones, ones < 0)

    @property
    def spread(self) -> Small:
        """About how far a typical row is from its own minimum."""
        spread = xp.clip(self.pull / self.bend, self.width, 16 * self.width)
        return xp.where(xp.isfinite(spread), spread, self.width / BEND)


class _Tries(NamedTuple):
    count: Small
    survey: Survey
    width: Small  # to try next
    too_short: Small  # the longest width that was
    too_long: Small  # the shortest that was
    done: Small


def _along(directions: Small | None, gradient: Small) -> Small:
    """Not by `@`, after which the threads of NumPy's BLAS would spin through the first rounds."""
    return gradient if directions is None else xp.einsum("kt,kn->tn", directions, gradient)


def _sloped(land: Landscape, gradient: Small, last: Survey) -> Survey:
    weight = fetched(land.objective.weight)
    peak = (abs(gradient) / xp.where(weight > 0, weight, 1)[None]).max(1)
    return last._replace(slope=land.total(gradient), pull=land.total(abs(gradient)), peak=peak)


def carried_over(land: Landscape, here: Reading, directions: Small | None, last: Survey) -> Survey:
    """A survey of other rows or a nearby constant, with the slopes of `here` and its curvature in proportion."""
    found = _sloped(land, _along(directions, here.gradient), last)
    factor = ratio(found.pull, last.pull)
    factors = factor if directions is None else xp.sqrt(factor[:, None] * factor[None])
    return found._replace(bend=last.bend * factor, hessian=last.hessian * factors)


def survey(land: Landscape, here: Reading, directions: Small | None, last: Survey) -> Survey:
    """Search for each direction's width, beginning at the `last` ones, and measure the Hessian over them."""
    gradient = _along(directions, here.gradient)
    _, slope, pull, peak, *_ = _sloped(land, gradient, last)

    def measure(width: Small) -> Survey:
        nudges, apart = Nudges(directions, width, np.uint32(0)), 1 < len(width) <= MOST_MIXED_OUTPUTS
        probes = fetched(
            computed(read_hessian(land.objective, here, nudges, apart=apart, whole=directions is not None))
        )
        diagonal = xp.concatenate([probe.diagonal for probe in probes])
        hessian = land.total(diagonal) if directions is None else xp.stack([land.total(each.column) for each in probes])
        trusted = land.total(evidence_of_curvature(gradient, diagonal)) > 0
        return Survey(width, slope, pull, peak, land.total(abs(diagonal)), hessian, trusted)

    def advance(tries: _Tries) -> _Tries:
        width, found = tries.width, measure(tries.width)
        change = found.bend * width / pull
        is_short, is_long = change < BEND / 2, ~(change <= 2 * BEND)
        too_short, too_long = xp.where(is_short, width, tries.too_short), xp.where(is_long, width, tries.too_long)
        factor = xp.where(xp.isfinite(change), xp.clip(1.4 * BEND / change, 1 / 16, 256), 1 / 16)
        guess, middle = width * power_of_two(factor), power_of_two(xp.sqrt(too_short) * xp.sqrt(too_long))
        wanted = xp.where((guess > too_short) & (guess < too_long), guess, middle)
        settled = ~(is_short | is_long) | ~((pull > 0) & (pull < np.inf))
        cornered = too_long <= 2 * too_short
        must_return = cornered & ~xp.isfinite(change) & (width > too_short)
        wanted = xp.where(settled, width, xp.where(cornered, xp.where(must_return, too_short, width), wanted))
        return _Tries(tries.count + 1, found, wanted, too_short, too_long, (wanted == width).all())

    least, most = (xp.full_like(last.width, limit) for limit in _WIDTH_LIMITS[land.dtype.type])
    if (jitter := land.objective.targets.jitter) is not None:  # such a loss bends alike over any nudge, however short
        least = xp.maximum(least, jitter / 4)
    first = _Tries(np.int32(0), last, xp.maximum(last.width, least), least, most, np.False_)
    tries = while_loop(lambda tries: ~tries.done & (tries.count < _MOST_TRIES), advance, first)
    still_widening = ~tries.done & (tries.too_long == most)
    never_bends = still_widening | (tries.survey.width >= most / 2)
    return tries.survey._replace(width=xp.where(never_bends, last.width, tries.survey.width))
