"""Harrell's concordance index, in time that grows as n log n."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.data.rows import TRAIN
from jaxboost.losses import AFT
from jaxboost.losses.events import pair
from jaxboost.losses.ordering import ascending, tied_spans, totals_before
from jaxboost.metrics.base import Link, ReadyMade, Sample, Setting

_EVENTS, _BOUNDS = ("time", "event"), ("lower", "upper")


@dataclass(frozen=True, kw_only=True)
class Concordance(ReadyMade):
    """Harrell's C, `"concordance"`: of the pairs of rows whose order in time is known, the share predicted rightly.

    `y` is `(time, event)`, what `AFT` takes, or times alone. A pair's weight is the product of its rows', and tied
    predictions count half. A higher prediction may mean sooner, as a hazard does, or later, as a time does: it is read
    in the way that suits the training rows.
    """

    form: tuple[str, str] | None = field(default=None, repr=False)  # the parts of y; set by `prepared`

    name = "concordance"
    higher_is_better = True

    def prepared(self, setting: Setting) -> Self:
        y = self.chosen_targets(setting)
        if not isinstance(y, dict | tuple) and y.ndim == 1:
            return dataclasses.replace(self, form=None)
        if isinstance(y, dict):
            form = next((form for form in (_EVENTS, _BOUNDS) if set(form) <= y.keys()), None)
        else:
            is_pair = len(y) == 2 if isinstance(y, tuple) else y.shape[1:] == (2,)
            form = None if not is_pair else _BOUNDS if isinstance(setting.loss, AFT) else _EVENTS
        if form is None or any(part.ndim != 1 for part in pair(y, form)):
            raise ValueError(
                "The metric concordance needs y to be times, or (time, event): a tuple of two arrays, a dict with "
                "those keys, or an array of two columns."
            )
        if form == _EVENTS:
            event = pair(y, form)[1]
            self.require(event, (event == 0) | (event == 1), "events that are 1 (seen) or 0 (censored)")  # type: ignore[arg-type]
        return dataclasses.replace(self, form=form)

    def read(self, link: Link, raw: Array) -> Array:
        return self.ranking_score(link, raw)

    def by_part(self, read: Array, sample: Sample) -> Array:
        time, event = self._times(self.targets(sample.y))
        # The latest come first, and at one time the censored. So each event is comparable with a run of first rows.
        order, keys = ascending(_ranks(-time.astype(read.dtype)) * 2 + event)
        n_later, event = tied_spans(keys)[0], event[order]
        ranks = _ranks(jax.lax.stop_gradient(self.one_number(read)))[order]

        def of_part(weight: Array) -> Array:
            lower, equal = _weight_below(ranks, weight, n_later)
            terms = jnp.where(event, weight, 0) * jnp.stack([lower + equal / 2, totals_before(weight)[n_later]])
            concordant, comparable = sample.kernels.row_sums(terms)
            return concordant / comparable

        as_risks = sample.each_part(of_part, order)
        return jnp.where(as_risks[TRAIN] < 0.5, 1 - as_risks, as_risks)

    def _times(self, y: Any) -> tuple[Array, Array]:
        """Each row's time, and whether it was seen. A time in an interval counts as censored at the lower end."""
        if self.form is None:
            return y, jnp.ones(len(y), bool)
        time, second = pair(y, self.form)
        return time, second > 0 if self.form == _EVENTS else second == time


def _ranks(values: Array) -> Array:
    """The number of values below each."""
    order, keys = ascending(values)
    return jnp.zeros_like(order).at[order].set(tied_spans(keys)[0], unique_indices=True)


def _weight_below(ranks: Array, weight: Array, n_first: Array) -> tuple[Array, Array]:
    """For each row, the weight among the `n_first` rows that is on ranks below its own, and on its own.

    This is a wavelet matrix. For each bit from the top, the rows that lack it move to the front, keeping their order.
    The first rows whose ranks agree with a row's so far are then always one span.
    """
    n_bits, places = len(ranks).bit_length(), jnp.arange(len(ranks), dtype=ranks.dtype)

    def by_bit(level: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        moved_ranks, moved_weight, low, high, below = state
        bit = (1 << (n_bits - 1 - level)).astype(ranks.dtype)
        lacks, asker_has = moved_ranks & bit == 0, ranks & bit != 0
        n_lacking = totals_before(lacks.astype(ranks.dtype))
        lacking_weight = totals_before(jnp.where(lacks, moved_weight, 0))

        def moved(place: Array, has_bit: Array) -> Array:
            return jnp.where(has_bit, n_lacking[-1] + place - n_lacking[place], n_lacking[place])

        source = jnp.zeros_like(places).at[moved(places, ~lacks)].set(places, unique_indices=True)
        below += jnp.where(asker_has, lacking_weight[high] - lacking_weight[low], 0)
        return moved_ranks[source], moved_weight[source], moved(low, asker_has), moved(high, asker_has), below

    first = ranks, weight, jnp.zeros_like(n_first), n_first, jnp.zeros_like(weight)
    _, moved_weight, low, high, below = jax.lax.fori_loop(0, n_bits, by_bit, first)
    before = totals_before(moved_weight)
    return below, before[high] - before[low]
