"""Choosing the number of rounds on rows that are not trained on."""

import numpy as np

MOST_ROUNDS = 3000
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
    def earliest_stop(self) -> int:
        """The number of rounds at which it will stop, unless the loss falls before."""
        return self._last_real_gain + self.patience

    @property
    def stopped(self) -> bool:
        return len(self.curve) >= self.earliest_stop

    def chosen_rounds(self) -> int:
        """The number of rounds with the least loss."""
        if self.curve and not self.best_rounds:
            raise ValueError(
                "The loss on the held-out rows or eval_set was not finite in any round, so it cannot choose the number "
                "of rounds. Look for targets outside the loss's domain; jaxboost.check_loss(loss, y) finds them."
            )
        return self.best_rounds

    def follow(self, losses: np.ndarray) -> None:
        """Take in the next rounds' losses."""
        for loss in losses.tolist():
            if not self.stopped:
                self._update(loss)

    def _update(self, loss: float) -> None:
        self.curve.append(loss)
        if self.best_rounds == 0 or loss < self.curve[self.best_rounds - 1]:
            self.best_rounds = len(self.curve) if np.isfinite(loss) else 0
        if loss < self._level:
            self._last_real_gain = len(self.curve)
            self._level = loss - _NEGLIGIBLE * abs(np.nan_to_num(self.curve[0] - loss, posinf=0))
