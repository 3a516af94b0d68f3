"""Wrappers for users' own metrics."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from jax import Array

from jaxboost.loss import LossLike


def _require_direction(higher_is_better: object) -> None:
    if not isinstance(higher_is_better, bool):
        raise TypeError(f"higher_is_better must be True or False, not {higher_is_better!r}.")


@dataclass(frozen=True)
class Metric:
    """A metric that is written like a loss, on raw scores, and says which way is better.

    Attributes:
        function: A JAX function of one row's `(raw, y)`, or a `Loss`, `GroupLoss` or `BatchLoss`. It needs no gradient.
        higher_is_better: Whether early stopping keeps the round with the highest value.

    Examples:
        >>> X = np.linspace(0, 1, 200)[:, None]
        >>> close = Metric(lambda raw, y: abs(raw - y) < 0.1, higher_is_better=True)
        >>> model = jaxboost.fit(X, X[:, 0], metrics={"close": close}, n_estimators=30)
        >>> float(model.history["train_close"][-1])
        1.0
    """

    function: LossLike
    _: KW_ONLY
    higher_is_better: bool

    def __post_init__(self) -> None:
        _require_direction(self.higher_is_better)


@dataclass(frozen=True)
class OnHost:
    """A metric in plain Python, such as one of scikit-learn's. It is called after each round, on each set of rows.

    Attributes:
        function: A function of `(y, predicted)`, as NumPy arrays without the rows of weight zero. If the weights differ
            it is also given `sample_weight=`, and if it has an argument `group`, a number for each row's group.
        higher_is_better: Whether early stopping keeps the round with the highest value.
        link: What makes a prediction of one row's scores. By default, what the model's `predict` does.

    Examples:
        >>> X = np.linspace(0, 1, 200)[:, None]
        >>> worst = OnHost(lambda y, predicted: abs(y - predicted).max(), higher_is_better=False)
        >>> model = jaxboost.fit(X, X[:, 0], metrics={"worst": worst}, n_estimators=30)
        >>> bool(model.history["train_worst"][-1] < 0.1)
        True
    """

    function: Callable[..., float] = field(compare=False)  # neither function is in a compiled program's key
    _: KW_ONLY
    higher_is_better: bool
    link: Callable[[Array], Array] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"OnHost needs a function of (y, predicted), not {self.function!r}.")
        _require_direction(self.higher_is_better)
