"""Learning the edges of columns that are mostly zeros, from their other cells alone."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from jaxboost.data.features import NumberFeature, edges_between, edges_of_counts

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def fit_numbers(matrix: "csr_array", max_bin: int) -> list[NumberFeature]:
    """For each column of a float matrix, the feature that `fit_feature` would learn from its dense copy."""
    distinct, counts, starts = _distinct_values(matrix)
    between = edges_between(distinct[:-1], distinct[1:])  # those that span two columns are never read
    constant = NumberFeature(np.empty(0))
    features = [constant] * matrix.shape[1]
    varying = np.flatnonzero(np.diff(starts) > 1)
    for index, first, end in zip(varying.tolist(), starts[varying].tolist(), starts[varying + 1].tolist(), strict=True):
        if end - first <= max_bin:
            features[index] = NumberFeature(between[first : end - 1].copy())
        else:
            features[index] = NumberFeature(edges_of_counts(distinct[first:end], counts[first:end], max_bin))
    return features


def _distinct_values(matrix: "csr_array") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's values in rising order, with zero and without NaN; their counts; and where each column's start."""
    by_column = matrix.tocsc()
    by_column.eliminate_zeros()
    values, starts = by_column.data, by_column.indptr
    for first, end in itertools.pairwise(np.unique(starts).tolist()):
        values[first:end].sort()
    is_first = np.ones(len(values) + 1, bool)
    is_first[1:-1] = values[1:] != values[:-1]
    is_first[starts] = True
    firsts = np.flatnonzero(is_first)
    distinct, counts = values[firsts[:-1]], np.diff(firsts)

    def running(marked: np.ndarray, places: np.ndarray) -> np.ndarray:
        """How many are marked before each of `places`."""
        return np.searchsorted(np.flatnonzero(marked), places)

    n_zeros, starts = matrix.shape[0] - np.diff(starts), np.searchsorted(firsts, starts)
    place_of_zero = starts[:-1] + np.diff(running(distinct < 0, starts))
    distinct, counts = np.insert(distinct, place_of_zero, 0), np.insert(counts, place_of_zero, n_zeros)
    starts += np.arange(len(starts))
    absent = (counts == 0) | np.isnan(distinct)
    return distinct[~absent], counts[~absent], starts - running(absent, starts)
