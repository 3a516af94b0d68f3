"""Learning bins from rows that are never all in one place. They are the bins that the whole table would get."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data.binner import Binner, naming, position, sample_rows, value_bins
from jaxboost.data.columns import Column, Columns, Labels, Numbers, Times, as_floats, as_labels
from jaxboost.data.features import Feature, fit_categories, fit_feature
from jaxboost.data.parts import Part
from jaxboost.parallel.processes import Processes


class _Tally:
    """What is kept of one column: a sample of its numbers or times, or the count of each of its levels."""

    def __init__(self) -> None:
        self.samples: list[Any] = []
        self.counts: collections.Counter[Any] = collections.Counter()
        self.kinds: set[str] = set()
        self.declared = False

    def add(self, column: Column, counted: np.ndarray | slice, sample: np.ndarray) -> None:
        if isinstance(column, Labels):
            self.kinds.add("text or categories")
            self.declared |= column.declared
            counts = np.bincount(column.codes[counted], minlength=len(column.levels)).tolist()
            for level, count in zip(column.levels, counts, strict=True):
                self.counts[level] += count
        elif isinstance(column, Times):
            self.kinds.add("durations" if column.values.dtype.kind == "m" else "times" + " in a zone" * column.zoned)
            self.samples.append(Times(column.values[sample], column.zoned))
        elif np.isnan(as_floats(column)).all():  # a reader gives such a batch any type
            self.counts[None] += len(column.values[counted])
        else:
            self.kinds.add("numbers")
            present = sample if column.missing is None else sample[~column.missing[sample]]
            self.samples.append(Numbers(column.values[present]))

    def absorb(self, other: "_Tally") -> None:
        self.samples += other.samples
        self.counts.update(other.counts)
        self.kinds |= other.kinds
        self.declared |= other.declared

    def feature(self, max_bin: int) -> Feature:
        if len(self.kinds) > 1:
            one, other = sorted(self.kinds)[:2]
            raise ValueError(f"It holds {one} in one batch or process and {other} in another. Give it one type.")
        if "text or categories" in self.kinds:
            return fit_categories(+self.counts, self.declared)  # the plus drops levels that no row has
        values = np.concatenate([sample.values for sample in self.samples] or [[]])
        column = Times(values, self.samples[0].zoned) if values.dtype.kind in "mM" else Numbers(values)
        return fit_feature(column, slice(None), slice(None), value_bins(max_bin))


class _Survey(NamedTuple):
    """A tally for each column of the first table that was seen."""

    header: Columns  # names, but no rows
    tallies: list[_Tally]

    @classmethod
    def of(cls, table: Columns) -> "_Survey":
        header = Columns(0, table.n_columns, [].__getitem__, table.names)
        return cls(header, [_Tally() for _ in range(table.n_columns)])

    def places(self, table: Columns) -> Sequence[int]:
        """Where each column is in another table: by name if both have names, else by position."""
        ours, theirs = self.header.names, table.names
        if ours and theirs:
            if odd := sorted(set(ours) ^ set(theirs)):
                raise ValueError(f"X must have the same columns in every batch and process, but some lack {odd[:10]}.")
            found = {name: index for index, name in enumerate(theirs)}
            return [found[name] for name in ours]
        if table.n_columns != len(self.tallies):
            raise ValueError(
                f"X has {len(self.tallies)} features in one batch or process and {table.n_columns} in another."
            )
        return range(table.n_columns)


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
    return Binner(tuple(features), whole.header.names, max_bin)


def _survey_own(part: Part, first: int, rows: np.ndarray | None, categorical: Sequence[int | str]) -> _Survey | None:
    sample, found = sample_rows(sum(part.counts), rows), None
    sample = np.arange(sum(part.counts)) if sample is None else sample
    for table in part.tables():
        found = found or _Survey.of(table)
        coded = {position(key, found.header.names, len(found.tallies), "categorical_features") for key in categorical}
        counted = slice(None) if rows is None else within(rows, first, table.n_rows)
        sampled = within(sample, first, table.n_rows)
        for index, place in enumerate(found.places(table)):
            with naming(table, place):
                column = table.read(place)
                column = as_labels(column) if index in coded and isinstance(column, Numbers) else column
                found.tallies[index].add(column, counted, sampled)
        first += table.n_rows
    return found


def within(rows: np.ndarray, first: int, count: int) -> np.ndarray:
    """Those of the sorted `rows` that are among the `count` from `first`, numbered from there."""
    return rows[slice(*np.searchsorted(rows, [first, first + count]))] - first
