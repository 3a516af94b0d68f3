"""Where the descent to the start begins. A bounded loss has no gradient far from the data, and may have many minima."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.compiler.jaxprs import equations, literal_numbers
from jaxboost.compiler.programs import Small, fetched, fold, on_host, stacked, when, xp
from jaxboost.objective.directions import MOST_MIXED_OUTPUTS
from jaxboost.objective.seam import Reading
from jaxboost.objective.search import power_of_two
from jaxboost.objective.start.landscape import Landscape

NEAR_ZERO = 2.0**-60  # autodiff is often wrong at exactly 0, where max(x, 0) and |x| meet
N_GUESSES = 3
_JITTER = 2.0**-8
_POWERS = 2.0 ** np.r_[-20:28:2, 32:121:8, -24:-121:-8]  # the last are for constants of nature in SI units
_TARGETS_TRIED = 16
_FIELDS_TRIED = 4
_NUMBERS_TRIED = 16
_CLEARLY = 1e-5  # of the loss


def _from_targets(land: Landscape, output: Small | int) -> Small:
    """Values for one output: some targets and their logarithms, a half and ±1."""
    targets, rows = land.objective.targets, land.spread_rows(_TARGETS_TRIED)
    fields = fetched(jax.tree.leaves(targets.y)[:_FIELDS_TRIED])
    known = xp.stack([field[rows].reshape(len(rows), -1)[:, 0].astype(land.dtype) for field in fields])
    known = xp.concatenate([known, xp.log(known)])
    if targets.offset is not None:
        offset = fetched(targets.offset)
        known = known - offset[xp.minimum(output, len(offset) - 1), rows][None]
    known = known * (1 + 2.0**-18)  # an exact fit is where a root or a norm has no gradient
    return xp.concatenate([known.ravel(), np.array([0.5, 1, -1], land.dtype)])


def _from_the_loss(land: Landscape) -> Small:
    """Values between the numbers that the loss is written with, among which are the ends of any domain that it has."""
    slopes = land.objective.slopes
    written = sorted(literal_numbers(slopes.code.jaxpr), key=abs)[-_NUMBERS_TRIED:]
    held = fetched([each for each in (*land.objective.parameters, *slopes.constants) if _is_a_few_numbers(each)])
    numbers = [np.array([0, *written], land.dtype), *(each.ravel().astype(land.dtype) for each in held[:_FIELDS_TRIED])]
    ends = xp.sort(xp.concatenate(numbers))
    return ends[:-1] / 2 + ends[1:] / 2


def _is_a_few_numbers(values: Small) -> bool:
    return values.size <= _NUMBERS_TRIED and jnp.issubdtype(values.dtype, jnp.number)


def _is_finite(reading: Reading) -> Small:
    return xp.isfinite(reading.values).all()


def _best(land: Landscape, present: Small, candidates: Small) -> tuple[Small, Small]:
    """The candidate, (n, K), with the least loss, if that is clearly less than the `present` constant's.

    One at which the loss is finite in more rows comes first, so that an error can name the rows that are to blame.
    Also returns whether the loss is finite there, is not flat, and tells the candidates apart.
    """
    constants = xp.concatenate([present[None], xp.where(xp.isfinite(candidates), candidates, present[None])])

    if on_host():  # tied targets repeat, and each costs a pass
        constants = constants[np.sort(np.unique(constants, axis=0, return_index=True)[1])]

    def judge(index: Small) -> tuple[Small, Small]:
        _, values, gradient, _ = land.at(constants[index])
        # A lone output goes where the values are best, so that a gradient that is wrongly NaN there is reported.
        finite = xp.isfinite(values) if len(gradient) == 1 else xp.isfinite(gradient).all(0)
        return (~finite).sum(), xp.where(gradient.any(), land.total(xp.where(finite, values, 0)), np.inf)

    faults, totals = stacked(judge, len(constants))
    totals = xp.where(faults == faults.min(), totals, np.inf)
    are_worse = totals > totals.min() + _CLEARLY * abs(totals.min())
    best = xp.where(are_worse[0], totals.argmin(), 0)
    tells_apart = (are_worse & xp.isfinite(totals)).any()
    return constants[best], (faults[best] == 0) & xp.isfinite(totals[best]) & tells_apart


def is_among_poles(land: Landscape, constant: Small) -> Small:
    """Whether the loss is undefined at the whole numbers around a constant, yet defined between them.

    That is the gamma function of a negative number, where a likelihood is finite and low but means nothing. Of several
    outputs, only the negative ones are moved.
    """
    if not any(equation.primitive.name == "lgamma" for equation in equations(land.objective.slopes.code.jaxpr)):
        return np.False_
    whole, is_moved = xp.floor(constant), (constant < 0) | (len(constant) == 1)
    points = xp.where(is_moved[None], xp.stack([whole - 0.5, whole - 1, whole, whole + 1]), constant[None])
    is_defined = stacked(lambda k: _is_finite(land.at(points[k])), len(points))
    return ~is_defined[1:].any() & (is_defined[0] | (is_moved & (whole - 0.5 == whole)).any())


def _look_around(land: Landscape, present: Small, output: Small | int, place: Callable[[Small], Small]) -> Small:
    """The best constant that `place` makes from a list of values.

    Far-flung values are a last resort, since in a periodic loss one of them is as likely to be lowest as any.
    """
    constant, is_usable = _best(land, present, place(_from_targets(land, output)))
    is_lost = is_among_poles(land, constant) if len(constant) == 1 else np.False_

    def look_far(constant: Small) -> Small:
        values = xp.concatenate([np.array([*_POWERS, *-_POWERS], land.dtype), _from_the_loss(land)])
        # Whole numbers are either at a pole or clear of them all.
        constant, values = (xp.where(is_lost, xp.floor(each), each) for each in (constant, values))
        return _best(land, constant, place(values))[0]

    return when(~is_usable | is_lost, look_far, constant)


def _look_from_zero(land: Landscape, place: Callable[[Small], Small]) -> Small:
    """`_look_around` from 0. A loss that is undefined there has an edge or a pole, and past a pole it may mean nothing.

    So the targets' side of 0 then comes first, and the other only if the loss is undefined on that one.
    """
    zeros = xp.zeros(len(land.base), land.dtype)
    is_split = ~_is_finite(land.at(zeros))
    all_negative = (_from_targets(land, 0)[:_TARGETS_TRIED] < 0).all()
    side = xp.where(all_negative & (len(zeros) == 1), -1, 1).astype(land.dtype)

    def look(attempt: Small, constant: Small) -> Small:
        def place_on_side(values: Small) -> Small:
            return place(xp.where(is_split & (attempt == 0), side * abs(values), values))

        is_needed = (attempt == 0) | ~_is_finite(land.at(constant))
        return when(is_needed, lambda constant: _look_around(land, constant, 0, place_on_side), constant)

    return fold(look, 2, xp.where(is_split, zeros, zeros + NEAR_ZERO))


def _wants_the_targets_units(land: Landscape) -> Small:
    """Whether the loss is less if the scores are the targets than if they are some multiple of those."""
    land = land.replace(targets=land.objective.targets._replace(offset=None))
    field = fetched(jax.tree.leaves(land.objective.targets.y)[0])
    exact = xp.broadcast_to(field.reshape(len(field), -1)[:, 0].astype(land.dtype), land.base.shape)
    multiples = xp.asarray([1 / 4, 1, 4], land.dtype)
    totals = stacked(lambda k: land.total(fetched(land.objective.values(multiples[k] * exact))), len(multiples))
    return totals[::2].min() > totals[1] + 10 * _CLEARLY * abs(totals[1])


def jitter_needed(land: Landscape) -> Small | None:
    """The `Targets.jitter` that a loss needs: some if it is undefined for equal scores and only then.

    It sets the size of the first trees, and a correlation's slope would drown any other term's if they were too small.
    """
    zeros, narrow = np.zeros(len(land.base), land.dtype), np.asarray(_JITTER, land.dtype)
    if not land.objective.couples_rows:
        return None

    def is_defined(jitter: Small) -> Small:
        jittered = land.replace(targets=land.objective.targets._replace(jitter=jitter))
        return xp.isfinite(jittered.at(zeros).gradient).all()

    def chosen(none: Small) -> Small:
        spread = xp.ptp(_from_targets(land, 0)[:_TARGETS_TRIED])
        jitter = xp.where(_wants_the_targets_units(land) & (spread > 0), power_of_two(spread), narrow)
        return xp.where(is_defined(jitter), jitter, none)

    needed = when(~is_defined(0 * narrow), chosen, 0 * narrow)
    return None if on_host() and not needed else needed


def is_wide(jitter: Small) -> Small:
    """Whether `jitter_needed` took its answer from the targets."""
    return (jitter > 0) & (jitter != _JITTER)


def is_degenerate(land: Landscape) -> Small:
    """Whether zeros say little: the loss is undefined there, or an output does nothing, as a factor of a product."""
    gradient = land.at(xp.zeros(len(land.base), land.dtype)).gradient
    return ~xp.isfinite(gradient).all() | ~gradient.any(1).all()


def past_a_pole(land: Landscape, output: Small) -> tuple[Small, Small]:
    """Ones with one output negated, and whether that is past a pole at 0, which no descent from the ones can cross."""

    def with_output_at(value: Small) -> Small:
        return xp.where(xp.arange(len(land.base)) == output, value, 1).astype(land.dtype)

    is_defined = stacked(lambda k: _is_finite(land.at(with_output_at(-k))), 2)
    return with_output_at(-1), ~is_defined[0] & is_defined[1]


def guess(land: Landscape, number: Small) -> Small:
    """One of `N_GUESSES` constants: zeros, ones, or each output in turn at the best of the targets' values.

    Any of them looks further if the loss is undefined or flat there. A lone output always does, as that is cheap.
    """
    n_outputs = len(land.base)
    if n_outputs == 1 and not land.objective.couples_rows:
        return _look_from_zero(land, lambda values: values[:, None])

    def move_all(_: Small) -> Small:
        rising = np.linspace(1 / n_outputs, 1, n_outputs)  # for outputs that must be in order
        shapes = np.stack([np.ones(n_outputs), rising, rising[::-1]]).astype(land.dtype)
        return _look_from_zero(land, lambda values: (values[:, None, None] * shapes).reshape(-1, n_outputs))

    def move_one(output: Small, constant: Small) -> Small:
        def move(constant: Small) -> Small:
            is_own = xp.arange(n_outputs)[None] == output
            return _look_around(land, constant, output, lambda values: xp.where(is_own, values[:, None], constant))

        responding = (land.at(constant).gradient[output] != 0).sum()
        is_stuck = 2 * responding < (fetched(land.objective.weight) > 0).sum()
        return when(is_stuck | (number == 2), move, constant)

    constant = xp.full(n_outputs, xp.minimum(number, 1), land.dtype)
    constant = when(~_is_finite(land.at(constant)), move_all, constant + NEAR_ZERO)
    if n_outputs > MOST_MIXED_OUTPUTS or land.objective.couples_rows:
        return constant
    return fold(move_one, n_outputs, constant)
