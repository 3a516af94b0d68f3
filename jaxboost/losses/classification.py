"""Losses on class labels."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.loss import Loss, learned
from jaxboost.losses.domain import (
    require_codes,
    require_columns,
    require_count,
    require_field,
    require_share,
    require_targets,
    target_array,
    unprepared,
)
from jaxboost.losses.statistics import weighted_mean

_OTHER_LABELS = "For other labels, use jaxboost.Classifier."
_MOST_GRADES = 256
_LEAST_SHARE = 1e-12  # a class with no rows would start at minus infinity
_LEAST_GAP = 1e-6  # between cut points; a grade that no training row has would close its gap altogether


def _log_loss(raw: Array, y: Array) -> Array:
    # Either side's formula holds everywhere, so derivatives are right at 0, and neither cancels in its own tail.
    positive = raw >= 0
    return jnp.log1p(jnp.exp(jnp.where(positive, -raw, raw))) + (jnp.where(positive, 1.0, 0.0) - y) * raw


def _bernoulli_variance(raw: Array) -> Array:
    odds = jnp.exp(jnp.where(raw >= 0, -raw, raw))
    return odds / (1 + odds) ** 2


def _log_share(y: Array, weight: Array) -> Array:
    return jnp.log(jnp.maximum(weighted_mean(y, weight), _LEAST_SHARE))


def _log_odds(y: Array, weight: Array) -> Array:
    return _log_share(y, weight) - _log_share(1 - y.astype(weight.dtype), weight)


def _require_probabilities(loss: Loss, y: np.ndarray) -> None:
    require_targets(loss, y, (y >= 0) & (y <= 1), "labels 0 and 1, or probabilities", _OTHER_LABELS)


class Logistic(Loss):
    """The two-class log loss, for labels 0 and 1 or probabilities. Predicts the probability of 1."""

    n_outputs = 1

    def __call__(self, raw: Array, y: Array) -> Array:
        return _log_loss(raw, y)

    def predict(self, raw: Array) -> Array:
        return jax.nn.sigmoid(raw)

    def start(self, y: Array, weight: Array) -> Array:
        return _log_odds(y, weight)

    def curvature(self, raw: Array, y: Array) -> Array:
        return _bernoulli_variance(raw)

    def check(self, y: Any) -> None:
        _require_probabilities(self, target_array(self, y))


class Multilabel(Loss):
    """The log loss summed over columns of labels 0 and 1, or probabilities. Predicts each label's probability."""

    n_outputs: int | None = None

    def __post_init__(self) -> None:
        require_count(self, "n_outputs", 1, optional=True)

    def __call__(self, raw: Array, y: Array) -> Array:
        require_columns(self, raw, y)
        return jnp.sum(_log_loss(raw, y))

    def predict(self, raw: Array) -> Array:
        return jax.nn.sigmoid(raw)

    def start(self, y: Array, weight: Array) -> Array:
        return _log_odds(y, weight)

    def curvature(self, raw: Array, y: Array) -> Array:
        return _bernoulli_variance(raw)

    def check(self, y: Any) -> None:
        _require_probabilities(self, target_array(self, y, columns=True))

    def prepare(self, y: Any) -> Self:
        return self.replace(n_outputs=target_array(self, y, columns=True)[0].size)


class Softmax(Loss):
    """The K-class log loss, for labels 0 to K - 1 or rows of K probabilities. Predicts each class's probability.

    Attributes:
        n_outputs: The number of classes. By default, one more than the greatest training label.
    """

    n_outputs: int | None = None

    def __post_init__(self) -> None:
        require_count(self, "n_outputs", 2, optional=True)

    def __call__(self, raw: Array, y: Array) -> Array:
        if not jnp.ndim(raw):
            raise unprepared(self, "n_outputs")
        chosen = raw * y if jnp.ndim(y) else jnp.where(jnp.arange(len(raw)) == y, raw, 0)
        return jax.nn.logsumexp(raw) - chosen.sum()

    def predict(self, raw: Array) -> Array:
        return jax.nn.softmax(raw)

    def start(self, y: Array, weight: Array) -> Array:
        if y.ndim > 1:
            logs = _log_share(y, weight)
        else:  # traced targets get no `prepare`: with no count of classes, all start alike
            logs = jax.lax.map(lambda k: _log_share(y == k, weight), jnp.arange(self.n_outputs or 1))
        return logs - logs.max()

    def curvature(self, raw: Array, y: Array) -> Array:
        p = jax.nn.softmax(raw)
        return p * (1 - p)

    def check(self, y: Any) -> None:
        y = target_array(self, y, columns=True)
        if y.ndim == 1:
            return require_codes(self, y, self.n_outputs)
        if y.shape[1] < 2 or y.shape[1] != (self.n_outputs or y.shape[1]):
            raise ValueError(f"Softmax needs y of shape (rows,), or with a column for each class, not {y.shape}.")
        allowed = (y >= 0).all(1) & (np.abs(y.sum(1) - 1) < 1e-4)
        require_targets(self, y, allowed, "rows of probabilities that sum to 1", "For several labels, use Multilabel.")

    def prepare(self, y: Any) -> Self:
        self.check(y)
        return self.replace(n_outputs=self.n_outputs or (y.shape[1] if y.ndim > 1 else max(int(y.max()) + 1, 2)))


class MarginLoss(Loss):
    """A loss on labels 0 and 1 that depends on the margin: the score, negated for label 0."""

    n_outputs = 1

    def check(self, y: Any) -> None:
        y = target_array(self, y)
        require_targets(self, y, (y == 0) | (y == 1), "labels 0 and 1", _OTHER_LABELS)


def _margin(raw: Array, y: Array) -> Array:
    return jnp.where(y > 0, raw, -raw)


class Exponential(MarginLoss):
    """AdaBoost's loss, `exp(-margin)`. The score is half the log odds. Predicts the probability of 1."""

    def __call__(self, raw: Array, y: Array) -> Array:
        return jnp.exp(-_margin(raw, y))

    def predict(self, raw: Array) -> Array:
        return jax.nn.sigmoid(2 * raw)

    def start(self, y: Array, weight: Array) -> Array:
        return _log_odds(y, weight) / 2


class Hinge(MarginLoss):
    """The support vector machine's loss, `max(0, 1 - margin)`. It estimates no probability, and predicts 0 or 1."""

    def __call__(self, raw: Array, y: Array) -> Array:
        return jnp.maximum(1 - _margin(raw, y), 0)

    def predict(self, raw: Array) -> Array:
        return jnp.where(raw > 0, 1.0, 0.0)


class Focal(MarginLoss):
    """The log loss with easy rows discounted (Lin et al., 2017). Predicts the probability of 1.

    The sigmoid of a focal score is too close to a half. `predict` undoes that: it returns the probability for which
    the score is the best one.

    Attributes:
        gamma: How strongly easy rows are discounted. At 0 this is `Logistic`.
        alpha: The weight of label 1, with `1 - alpha` for label 0. Like any class weight, it shifts the predictions.
    """

    gamma: float = 2.0
    alpha: float | None = None

    def __post_init__(self) -> None:
        require_field(self, "gamma", lambda gamma: gamma >= 0, "a number of at least 0")
        require_share(self, "alpha", optional=True)

    def __call__(self, raw: Array, y: Array) -> Array:
        margin = _margin(raw, y)
        weight = 1 if self.alpha is None else jnp.where(y > 0, self.alpha, 1 - self.alpha)
        return weight * jnp.exp(self.gamma * jax.nn.log_sigmoid(-margin)) * jax.nn.softplus(-margin)

    def predict(self, raw: Array) -> Array:
        def log_pull(margin: Array) -> Array:
            right, wrong = jax.nn.sigmoid(margin), jax.nn.sigmoid(-margin)
            rest = self.gamma * right * jax.nn.softplus(-margin) + wrong
            return self.gamma * jax.nn.log_sigmoid(-margin) + jnp.log(rest)

        return jax.nn.sigmoid(log_pull(-raw) - log_pull(raw))


class Ordinal(Loss):
    """The proportional-odds model for grades 0 to K - 1: one score, and K - 1 learned cut points.

    The probability of a grade of at most k is `sigmoid(cuts[k] - raw)`. Predicts each grade's probability.

    Attributes:
        n_classes: The number of grades. By default, one more than the greatest training label.
        spacing: The first cut point, then the logarithm of each gap, so that `cuts` always increase.
    """

    n_classes: int | None = None
    spacing: Any = learned(default=None)

    n_outputs = 1

    def __post_init__(self) -> None:
        require_count(self, "n_classes", 2, optional=True)
        count = self.n_classes
        if self.spacing is None:
            vars(self)["spacing"] = np.zeros((count or 2) - 1)
            return

        def fits(spacing: np.ndarray) -> bool:
            return spacing.ndim == 1 and 0 < len(spacing) == (count or len(spacing) + 1) - 1

        require_field(self, "spacing", fits, "one number for each cut point")
        vars(self).update(n_classes=len(self.spacing) + 1, spacing=jnp.asarray(self.spacing, float))

    def _implied_by(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        if "spacing" in changes and np.ndim(changes["spacing"]) == 1:
            return {"n_classes": len(changes["spacing"]) + 1}
        return {"spacing": None} if changes.get("n_classes", self.n_classes) != self.n_classes else {}

    @property
    def cuts(self) -> Array:
        """The scores at which one grade gives way to the next."""
        return jnp.cumsum(self._steps)

    @property
    def _steps(self) -> Array:
        spacing = jnp.asarray(self.spacing)
        return jnp.concatenate([spacing[:1], jnp.exp(spacing[1:]) + _LEAST_GAP])

    def __call__(self, raw: Array, y: Array) -> Array:
        if self.n_classes is None:
            raise unprepared(self, "n_classes")
        # A difference of two sigmoids is their product with a factor for the gap, in which nothing cancels.
        steps, index = self._steps, jnp.arange(len(self.spacing))
        lower, gap = jnp.where(index < y, steps, 0).sum(), jnp.where(index == y, steps, 0).sum()
        first, last = y == 0, y == len(index)
        above = jnp.where(first, 0, _log_loss(raw - lower, 1.0))  # type: ignore[arg-type]
        below = jnp.where(last, 0, _log_loss(raw - lower - gap, 0.0))  # type: ignore[arg-type]
        return above + below - jnp.where(first | last, 0, jnp.log(-jnp.expm1(-jnp.where(first | last, 1, gap))))

    def predict(self, raw: Array) -> Array:
        return jnp.exp(-jax.vmap(self, (None, 0))(raw, jnp.arange(len(self.spacing) + 1)))

    def check(self, y: Any) -> None:
        require_codes(self, target_array(self, y), self.n_classes or _MOST_GRADES)

    def prepare(self, y: Any) -> Self:
        self.check(y)
        if self.n_classes:
            return self
        counts = np.bincount(np.asarray(y, int), minlength=2) + 0.5
        cuts = np.log(np.cumsum(counts)[:-1] / np.cumsum(counts[::-1])[-2::-1])
        return self.replace(n_classes=len(counts), spacing=np.concatenate([cuts[:1], np.log(np.diff(cuts))]))
