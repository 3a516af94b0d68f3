"""Choosing rows to hold out at random, such that they are an honest test."""

import jax
import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.data.repeats import log_chances, row_hashes
from jaxboost.data.table import binned_rows

_FOLDS, _MOST_FOLDS = 5, 10
_ENOUGH_HELD_OUT = 2000  # rows; smaller data uses more of its folds
_ENOUGH_RARE = 100  # held-out rows with an outcome other than the usual one
_MOST_HELD_OUT = 100_000
_MOST_CLASSES = 32
_UNLIKELY = 0.05  # the expected number of rows with some features, below which a repeat of them is no chance


def assign_folds(
    n_rows: int, n_folds: int, seed: int, group: np.ndarray | None, strata: np.ndarray | None
) -> np.ndarray:
    """A random fold for each row. Groups, numbered from 0, stay whole, and strata are spread evenly."""
    if group is not None:
        first_rows = np.unique(group, return_index=True)[1]
        return assign_folds(len(first_rows), n_folds, seed, None, None if strata is None else strata[first_rows])[group]
    order = np.arange(n_rows, dtype=np.int32)
    np.random.default_rng(seed).shuffle(order)
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    folds = np.empty(n_rows, np.int32)
    for fold in range(n_folds):
        folds[order[fold::n_folds]] = fold
    return folds


def _target_columns(data: Dataset) -> list[np.ndarray]:
    fields = [np.asarray(field)[: data.n_rows].reshape(data.n_rows, -1) for field in jax.tree.leaves(data.rows.y)]
    return [column for field in fields for column in field.T]


def class_labels(data: Dataset) -> np.ndarray | None:
    """The targets, if they are one column with so few distinct values that they may be classes."""
    y = data.rows.y
    if not hasattr(y, "ndim") or y.ndim != 1:
        return None
    y = np.asarray(y)[: data.n_rows]
    return y if y.dtype.kind != "f" or len(np.unique(y[:10_000])) <= _MOST_CLASSES else None


def _rare_outcomes(data: Dataset) -> np.ndarray | None:
    """If some column of the targets nearly always has one value, as events and claims do, the rows where it has not."""
    for column in _target_columns(data)[:_MOST_CLASSES]:
        some = np.sort(column[:: 1 + len(column) // 1000])
        unusual = column != some[len(some) // 2]
        if 0 < unusual.mean() < 0.1:
            return unusual
    return None


def _mixed_rows(group: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Whether each row is in a group whose outcomes differ."""
    example = np.empty(group.max() + 1, outcome.dtype)
    example[group] = outcome
    return np.bincount(group, outcome != example[group])[group] > 0


def _copies(data: Dataset) -> np.ndarray | None:
    """A number for each row that it shares with its copies, as from oversampling or a join. None if there are none.

    Rows of a few discrete features repeat by chance, and keeping those together would hide whole cells from training.
    A copy differs in two ways: its features are too particular to repeat by chance, and its target repeats as well.
    """
    rows, processes = data.rows, data.processes
    bins = binned_rows(rows.table)
    hashes = np.concatenate(processes.share(row_hashes(bins)))[: data.n_rows]
    if len(np.unique(hashes)) == len(hashes):
        return None
    _, first_row, cell, size = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)

    first_own = sum(processes.share(len(bins))[: processes.rank])
    training = bins[: max(data.n_rows - first_own, 0)]
    log_chance = np.concatenate(processes.share(log_chances(training, data.n_rows, processes)))
    suspect = (size[cell] > 1) & (log_chance < np.log(_UNLIKELY / data.n_rows))
    if not suspect.any():
        return None

    outcome = row_hashes(np.stack(_target_columns(data), 1))
    mixed = _mixed_rows(cell, outcome)
    mixed_by_chance = _mixed_rows(cell, np.random.default_rng(0).permutation(outcome))
    if 2 * mixed[suspect].sum() >= mixed_by_chance[suspect].sum():
        return None
    return np.where(suspect & ~mixed, first_row[cell], np.arange(data.n_rows))


def inseparable_rows(data: Dataset) -> np.ndarray | None:
    """Numbers from 0 for the sets of rows that must be in one fold: the user's groups, or else copies."""
    labels = _copies(data) if data.rows.group is None else np.asarray(data.rows.group)[: data.n_rows]
    return None if labels is None else np.unique(labels, return_inverse=True)[1]


def held_out_rows(data: Dataset, seed: int) -> list[np.ndarray]:
    """Masks of rows to hold out: one fold of large data, and up to every fold where rows or rare outcomes are few."""
    n_rows, weight = data.n_rows, np.asarray(data.rows.weight)[: data.n_rows]
    n_folds = max(_FOLDS, min(_MOST_FOLDS, n_rows // (2 * _ENOUGH_HELD_OUT)), n_rows // _MOST_HELD_OUT)
    share_needed, strata = _ENOUGH_HELD_OUT / n_rows, class_labels(data)
    if (rare := _rare_outcomes(data)) is not None:
        strata = rare if strata is None else strata
        if _ENOUGH_RARE / rare.sum() > max(share_needed, 1 / n_folds):
            n_folds, share_needed = _FOLDS, _ENOUGH_RARE / rare.sum()
    folds = assign_folds(n_rows, n_folds, seed, inseparable_rows(data), strata)
    masks = [folds == fold for fold in range(min(n_folds, int(np.ceil(share_needed * n_folds))))]
    return [mask for mask in masks if weight[mask].any() and weight[~mask].any()]
