"""Choosing the number of rounds on rows that are not trained on."""

import numpy as np

from jaxboost.data.dataset import Dataset

MOST_ROUNDS = 3000
_FOLDS = 5
_ENOUGH_HELD_OUT = 2000  # rows; smaller data uses more of its folds
_MOST_HELD_OUT = 100_000
_NEGLIGIBLE = 1e-6  # of the improvement so far


class EarlyStopping:
    """Follows a loss from round to round, and says when it has stopped falling."""

    def __init__(self, patience: int) -> None:
        self.patience = patience
        self.curve: list[float] = []
        self.best_rounds = 0
        self._last_real_gain = 0
        self._level = np.inf

    @property
    def stopped(self) -> bool:
        return len(self.curve) - self._last_real_gain >= self.patience

    def chosen_rounds(self) -> int:
        """The number of rounds with the least loss."""
        if self.curve and not self.best_rounds:
            raise ValueError(
                "The loss on the held-out rows or eval_set was not finite in any round, so it cannot choose the number "
                "of rounds. Look for targets outside the loss's domain; jaxboost.check_loss(loss, y) finds them."
            )
        return self.best_rounds

    def update(self, loss: float) -> None:
        self.curve.append(loss)
        if self.best_rounds == 0 or loss < self.curve[self.best_rounds - 1]:
            self.best_rounds = len(self.curve) if np.isfinite(loss) else 0
        if loss < self._level:
            self._last_real_gain = len(self.curve)
            self._level = loss - _NEGLIGIBLE * abs(np.nan_to_num(self.curve[0] - loss, posinf=0))


def assign_folds(
    n_rows: int, n_folds: int, seed: int, group: np.ndarray | None, strata: np.ndarray | None
) -> np.ndarray:
    """A random fold for each row, with groups kept whole, or else strata spread evenly."""
    random = np.random.default_rng(seed)
    if group is not None:
        return (random.permutation(group.max() + 1) % n_folds)[group]
    order = np.arange(n_rows, dtype=np.int32)
    random.shuffle(order)
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    folds = np.empty(n_rows, np.int32)
    for fold in range(n_folds):
        folds[order[fold::n_folds]] = fold
    return folds


def class_labels(data: Dataset) -> np.ndarray | None:
    """The targets, if they are one column with so few distinct values that they may be classes."""
    y = data.rows.y
    if not hasattr(y, "ndim") or y.ndim != 1:
        return None
    y = np.asarray(y)[: data.n_rows]
    return y if y.dtype.kind != "f" or len(np.unique(y[:10_000])) <= 32 else None


def held_out_rows(data: Dataset, seed: int) -> list[np.ndarray]:
    """Masks of rows to hold out: one fold of large data, and up to every fold of small data."""
    n_rows, weight = data.n_rows, np.asarray(data.rows.weight)[: data.n_rows]
    group = None if data.rows.group is None else np.asarray(data.rows.group)[:n_rows]
    n_folds = max(_FOLDS, min(10, n_rows // (2 * _ENOUGH_HELD_OUT)), n_rows // _MOST_HELD_OUT)
    folds = assign_folds(n_rows, n_folds, seed, group, class_labels(data))
    masks = [folds == fold for fold in range(min(n_folds, -(-_ENOUGH_HELD_OUT * n_folds // n_rows)))]
    return [mask for mask in masks if weight[mask].any() and weight[~mask].any()]
