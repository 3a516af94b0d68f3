"""Choosing the number of rounds on rows that are not trained on."""

import numpy as np

MOST_ROUNDS = 3000
_NEGLIGIBLE = 1e-6  # of the improvement so far
_MAY_BE_UNDEFINED = 0.002  # of the rows; at the edge of a bounded support, the best model loses a few new ones


class _Descent:
    """Tells real falls in a sequence from those that are too small to wait for."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._level = np.inf

    def falls_to(self, value: float) -> bool:
        self._first = value if self._first is None else self._first
        if not value < self._level:
            return False
        self._level = value - _NEGLIGIBLE * abs(np.nan_to_num(self._first - value, posinf=0))
        return True


class EarlyStopping:
    """Follows the loss or a metric from round to round, and says when it has stopped improving.

    Where a metric is as good as it has ever been, the loss decides. Accuracy, for one, stays level until the first
    score crosses a threshold, which may take longer than anyone's patience.

    Attributes:
        curve: The values so far, negated if higher is better.
    """

    def __init__(self, patience: int, metric: str | None = None, higher_is_better: bool = False) -> None:
        self.patience, self.metric, self._sign = patience, metric, -1 if higher_is_better else 1
        self.curve: list[float] = []
        self.best_rounds = 0
        self._best = np.inf, np.inf  # the value, and the loss beside it
        self._last_real_gain, self._most_undefined = 0, 1.0
        self._values, self._losses = _Descent(), _Descent()

    @property
    def best(self) -> float:
        """The least value in `curve`."""
        return self._best[0]

    @property
    def earliest_stop(self) -> int:
        """The number of rounds at which it will stop, unless there is an improvement before."""
        return self._last_real_gain + self.patience

    @property
    def stopped(self) -> bool:
        return len(self.curve) >= self.earliest_stop

    def curve_name(self, part: str) -> str:
        """The key of the history that is followed, if `part` names the rows that decide."""
        return part if self.metric is None else f"{part}_{self.metric}"

    def chosen_rounds(self) -> int:
        """The number of rounds with the best value."""
        if self.best_rounds or not self.curve:
            return self.best_rounds
        if self.metric is not None:
            raise ValueError(
                f"The metric {self.metric!r} on the held-out rows or eval_set was not finite in any round, so it "
                "cannot choose the number of rounds. AUC, for one, needs rows of both classes there."
            )
        raise ValueError(
            "The loss on the held-out rows or eval_set was not finite in any round, so it cannot choose the number "
            "of rounds. Look for targets outside the loss's domain; jaxboost.check_loss(loss, y) finds them."
        )

    def follow(self, values: np.ndarray, losses: np.ndarray, undefined: np.ndarray) -> None:
        """Take in the next rounds' values, their `losses`, and the shares of the rows whose loss was `undefined`.

        The losses leave those rows out. A model that makes more than a few of them is no good, whatever the rest gain.
        """
        for value, loss, share in zip(values.tolist(), losses.tolist(), undefined.tolist(), strict=True):
            if not self.curve:
                self._most_undefined = share + _MAY_BE_UNDEFINED
            if not self.stopped:
                is_ruled_out = self.metric is None and share > self._most_undefined
                self._update(np.inf if is_ruled_out else self._sign * value, loss)

    def _update(self, value: float, loss: float) -> None:
        self.curve.append(value)
        value_falls, loss_falls = self._values.falls_to(value), self._losses.falls_to(loss)
        if value_falls or (value == self._best[0] and loss_falls):
            self._last_real_gain = len(self.curve)
        if np.isfinite(value) and (value, loss) < self._best:
            self._best, self.best_rounds = (value, loss), len(self.curve)
