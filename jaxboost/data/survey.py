"""Learning bins from rows that are never all in one place. They are the bins that the whole table would get."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxboost.data.binner import Binner, naming, position, sample_rows, value_bins
from jaxboost.data.columns import Column, Labels, Level, Numbers, Times, missing_rows
from jaxboost.data.features import Feature, fit_categories, fit_feature, for_fitting
from jaxboost.data.opening import Columns, open_table
from jaxboost.data.parts import Part
from jaxboost.parallel.processes import Processes

_TEXT = "text or categories"


class _Tally:
    """What is kept of one column: a sample of its numbers or times, or the count of each of its levels."""

    def __init__(self) -> None:
        self.samples: list[Numbers | Times] = []
        self.counts: collections.Counter[Level] = collections.Counter()
        self.kinds: set[str] = set()
        self.declared = False

    def add(self, column: Column, categorical: bool, counted: np.ndarray | slice, sample: np.ndarray) -> None:
        """Count a batch's levels in the rows `counted`, or keep its `sample` of rows."""
        missing = missing_rows(column)
        if not missing.all():  # a reader gives a batch without values any type
            self.kinds.add(_kind(column, categorical))
        column = for_fitting(column, categorical)
        if isinstance(column, Labels):
            self.declared |= column.declared
            counts = np.bincount(column.codes[counted], minlength=len(column.levels)).tolist()
            for level, count in zip(column.levels, counts, strict=True):
                if count:
                    self.counts[level] += count
        elif missing.all():
            self.counts[None] += len(missing[counted])
            if isinstance(column, Times):
                self.samples.append(Times(column.values[:0], column.zoned))
        elif isinstance(column, Times):
            self.samples.append(Times(column.values[sample], column.zoned))
        else:
            present = sample[~missing[sample]]
            self.samples.append(Numbers(column.values[present], time_of_day=column.time_of_day))

    def absorb(self, other: "_Tally") -> None:
        self.samples += other.samples
        self.counts.update(other.counts)
        self.kinds |= other.kinds
        self.declared |= other.declared

    def feature(self, max_bin: int) -> Feature:
        if len(self.kinds) > 1:
            one, other = sorted(self.kinds)[:2]
            raise ValueError(f"It holds {one} in one batch or process and {other} in another. Give it one type.")
        if self.declared or _TEXT in self.kinds:
            return fit_categories(+self.counts, self.declared)  # the plus drops levels that no row has
        samples = [sample for sample in self.samples if _kind(sample, False) in self.kinds]
        samples = samples or self.samples[:1] or [Numbers(np.empty(0))]
        column = dataclasses.replace(samples[0], values=np.concatenate([sample.values for sample in samples]))
        return fit_feature(column, slice(None), slice(None), value_bins(max_bin))


def _kind(column: Column, categorical: bool) -> str:
    """What must be the same in all batches, in a message's words."""
    if isinstance(column, Labels):
        numeric_codes = categorical and not any(isinstance(level, str) for level in column.levels)
        return "numbers" if numeric_codes else _TEXT
    if isinstance(column, Numbers):
        return "times of day" if column.time_of_day else "numbers"
    if column.values.dtype.kind == "m":
        return "durations"
    return "times in a zone" if column.zoned else "times"


class _Survey(NamedTuple):
    """A tally for each column of the first table that was seen."""

    header: Columns  # names, but no rows
    tallies: list[_Tally]

    @classmethod
    def of(cls, table: Columns) -> "_Survey":
        header = Columns(0, table.n_columns, [].__getitem__, table.names, numbering=table.numbering)
        return cls(header, [_Tally() for _ in range(table.n_columns)])

    def places(self, table: Columns) -> Sequence[int]:
        """Where each column is in another table: by name or integer label if both have them, else by position."""
        ours, theirs = self.header.keys, table.keys
        if ours and theirs:
            if odd := sorted(set(ours) ^ set(theirs)):
                raise ValueError(f"X must have the same columns in every batch and process, but some lack {odd[:10]}.")
            found = {name: index for index, name in enumerate(theirs)}
            return [found[name] for name in ours]
        _require_same_width(self.header, table)
        return range(table.n_columns)


def _require_same_width(one: Columns, other: Columns) -> None:
    if one.n_columns != other.n_columns:
        raise ValueError(f"X has {one.n_columns} features in one batch or process and {other.n_columns} in another.")


def stacked(tables: Sequence[Columns]) -> Columns:
    """Sparse batches as one table. They need no survey, as their entries take no more room than they will binned."""
    from scipy.sparse import vstack

    for table in tables:
        _require_same_width(tables[0], table)
    return open_table(vstack([table.stored() for table in tables if table.stored], "csr"))


def survey(
    part: Part, processes: Processes, rows: np.ndarray | None, max_bin: int, categorical: Sequence[int | str]
) -> Binner:
    """Learn edges and categories from `rows` (None for all), numbered through all batches of all processes."""
    with processes.together():
        own = _survey_own(part, sum(part.counts[: processes.rank]), rows, categorical)
    whole, *others = (each for each in processes.share(own) if each is not None)
    for other in others:
        for tally, place in zip(whole.tallies, whole.places(other.header), strict=True):
            tally.absorb(other.tallies[place])
    features = []
    for index, tally in enumerate(whole.tallies):
        with naming(whole.header, index):
            features.append(tally.feature(max_bin))
    return Binner.of_table(whole.header, features, max_bin)


def _survey_own(part: Part, first: int, rows: np.ndarray | None, categorical: Sequence[int | str]) -> _Survey | None:
    sample, found = sample_rows(sum(part.counts), rows), None
    sample = np.arange(sum(part.counts)) if sample is None else sample
    for table in part.tables():
        found = found or _Survey.of(table)
        coded = {position(key, found.header.keys, len(found.tallies), "categorical_features") for key in categorical}
        counted = slice(None) if rows is None else within(rows, first, table.n_rows)
        sampled = within(sample, first, table.n_rows)
        for index, place in enumerate(found.places(table)):
            with naming(table, place):
                found.tallies[index].add(table.read(place), index in coded, counted, sampled)
        first += table.n_rows
    return found


def within(rows: np.ndarray, first: int, count: int) -> np.ndarray:
    """Those of the sorted `rows` that are among the `count` from `first`, numbered from there."""
    return rows[slice(*np.searchsorted(rows, [first, first + count]))] - first
