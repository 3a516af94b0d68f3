"""Turning the argument `folds` into the rows that each fold trains on and holds out."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from jaxboost.data.dataset import Dataset
from jaxboost.data.targets import read_group
from jaxboost.parallel.placement import outside_any_mesh, place, to_host
from jaxboost.training.holdout import assign_folds, class_labels, inseparable_rows

_FORMS = "folds must be a number, a splitter, a list of (training rows, held-out rows), or a label for each row"


@runtime_checkable
class Splitter(Protocol):
    """A scikit-learn cross-validator."""

    def split(self, X: Any, y: Any, groups: Any, /) -> Iterable[Sequence[ArrayLike]]: ...

    def get_n_splits(self) -> int: ...


Folds = int | Splitter | Iterable[Any]


class Fold(NamedTuple):
    """Two masks over a Dataset's training rows. A row that is in neither is left out."""

    training: np.ndarray
    held_out: np.ndarray

    def of(self, data: Dataset) -> Dataset:
        """`data` as this fold sees it."""
        if not (used := self.training | self.held_out).all():
            weight = to_host(data.rows.weight).copy()
            weight[: data.n_rows] *= used
            with outside_any_mesh():
                data = data.with_rows(data.rows._replace(weight=place(weight, data.layout.mesh)))
        return data.hold_out(self.held_out)


def read_folds(folds: Folds, data: Dataset, seed: int, stratify: ArrayLike | None = "auto") -> list[Fold]:
    """The folds that the user asked for, by the row numbers of their X, from which `data` may have dropped some.

    All processes must call this together.
    """
    data = data.on_host()
    group = None if data.rows.group is None else np.asarray(data.rows.group)[: data.n_rows]
    strata = _strata(stratify, data)
    if isinstance(folds, numbers.Integral):
        masks = _random_folds(int(folds), data.n_rows, seed, inseparable_rows(data), strata)
    elif isinstance(folds, Splitter):
        pairs = folds.split(
            np.empty((n_given_rows(data), 0)), _for_given_rows(strata, data), _for_given_rows(group, data)
        )
        masks = _from_pairs(list(pairs), data)
    else:
        with data.processes.together():
            masks = _listed_folds(folds, data)

    counted = np.asarray(data.rows.weight)[: data.n_rows] > 0
    for index, (training, held_out) in enumerate(masks):
        if (training & held_out).any() or not (training & counted).any() or not (held_out & counted).any():
            raise ValueError(
                f"Fold {index} must have some training rows and some other, held-out rows, of weight above zero."
            )
        if group is not None and np.isin(group[held_out], group[training]).any():
            raise ValueError(f"Fold {index} has rows of one group on both sides. Use a grouped splitter, or a number.")
    return masks


def n_given_rows(data: Dataset) -> int:
    """The number of rows in the user's X, with any of weight zero that `data` dropped."""
    return sum(data.layout.counts)


def kept_rows(data: Dataset) -> np.ndarray | slice:
    """Where the training rows of `data` are in the user's X."""
    return slice(None) if data.layout.kept is None else data.layout.kept


def _for_given_rows(labels: np.ndarray | None, data: Dataset) -> np.ndarray | None:
    """A label for each row of the user's X. A dropped row takes a neighbour's, so that it adds no class or group."""
    if labels is None or data.layout.kept is None:
        return labels
    neighbour = np.searchsorted(data.layout.kept, np.arange(n_given_rows(data)))
    return labels[np.minimum(neighbour, data.n_rows - 1)]


def _strata(stratify: ArrayLike | None, data: Dataset) -> np.ndarray | None:
    if isinstance(stratify, str) and stratify == "auto":
        return class_labels(data)
    if stratify is False or stratify is None:
        return None
    if stratify is True:
        if getattr(data.rows.y, "ndim", None) != 1:
            raise ValueError("stratify=True needs y to be one column. Give stratify a label for each row.")
        return np.asarray(data.rows.y)[: data.n_rows]
    if np.shape(stratify) != (n_rows := n_given_rows(data),):
        raise ValueError(f'stratify must be "auto", True, False, or one label for each of the {n_rows:,} rows.')
    return np.asarray(stratify)[kept_rows(data)]


def _random_folds(
    count: int, n_rows: int, seed: int, group: np.ndarray | None, strata: np.ndarray | None
) -> list[Fold]:
    most = n_rows if group is None else group.max() + 1
    if not 2 <= count <= most:
        raise ValueError(f"folds must be from 2 to {most:,}, the number of rows or groups, not {count}.")
    return _from_labels(assign_folds(n_rows, count, seed, group, strata))


def _listed_folds(folds: object, data: Dataset) -> list[Fold]:
    if data.processes.size > 1:
        raise ValueError("With several processes, folds must be a number or a splitter: each has its own row numbers.")
    if isinstance(folds, str) or not isinstance(folds, Iterable):
        raise ValueError(f"{_FORMS}, not {folds!r}.")
    listed = np.asarray(folds) if hasattr(folds, "__array__") else list(folds)
    if not len(listed) or isinstance(listed[0], tuple | list | np.ndarray):
        return _from_pairs(list(listed), data)
    if len(listed) != (n_rows := n_given_rows(data)):
        raise ValueError(f"{_FORMS}. It has {len(listed):,} labels, but X has {n_rows:,} rows.")
    read_group(folds if hasattr(folds, "__array__") else np.array(listed, object), n_rows, "folds")  # none is missing
    return _from_labels(np.asarray(listed)[kept_rows(data)])


def _from_labels(labels: np.ndarray) -> list[Fold]:
    distinct, codes = np.unique(labels, return_inverse=True)
    return [Fold(codes != code, codes == code) for code in range(len(distinct))]


def _from_pairs(pairs: Sequence[Any], data: Dataset) -> list[Fold]:
    if not pairs or not all(len(pair) == 2 and np.ndim(pair[0]) == np.ndim(pair[1]) == 1 for pair in pairs):
        raise ValueError(f"{_FORMS}. For one split, write folds=[(training_rows, held_out_rows)].")
    return [Fold(*(_mask(rows, index, data) for rows in pair)) for index, pair in enumerate(pairs)]


def _mask(rows: ArrayLike, fold: int, data: Dataset) -> np.ndarray:
    """One side of a fold, given as positions in the user's X or as a mask over it."""
    rows, mask = np.asarray(rows), np.zeros(n_given_rows(data), bool)
    try:
        if rows.size:
            mask[rows] = True
    except IndexError as error:
        raise ValueError(
            f"Fold {fold} of folds must give positions among the {len(mask):,} rows of X, or a mask of them: {error}."
        ) from None
    return mask[kept_rows(data)]
