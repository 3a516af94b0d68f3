"""The scikit-learn regressor."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from jaxboost.boosting.signatures import passes_on
from jaxboost.estimators.base import PARAMETERS, Booster, summed
from jaxboost.loss import LossLike
from jaxboost.losses import Likelihood, Masked
from jaxboost.model.model import Model
from jaxboost.objective.outputs import output_count
from jaxboost.training.fit import default_loss, fit


@passes_on(fit, PARAMETERS)
class Regressor(RegressorMixin, Booster):
    """Boosted trees for regression, under squared error or any other `loss`.

    A 2-D `y` gets one output for each column unless `n_outputs` says otherwise; an elementwise loss is summed.

    Attributes:
        model_: The fitted `Model`.
        n_estimators_: The number of rounds that it has.

    Args:
        random_state: The seed for sampling, or a NumPy `RandomState`. None is seed 0, so fits always repeat.
    """

    def __init__(self, loss: LossLike | None = None, **settings: Any) -> None:
        super().__init__(loss, settings)

    def _fit(self, X: Any, y: Any, sample_weight: Any, arguments: dict[str, Any]) -> Model:
        inherits_loss = arguments["loss"] is None and arguments["init_model"] is not None
        loss = arguments["loss"] = default_loss(arguments["loss"], arguments["init_model"])
        outputs_are_known = inherits_loss or arguments["n_outputs"] or output_count(loss)
        if not outputs_are_known and not isinstance(loss, Likelihood | Masked) and not isinstance(y, dict | tuple):
            shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
            if len(shape) == 2:
                arguments.update(loss=summed(loss), n_outputs=shape[1])
        return fit(X, y, sample_weight=sample_weight, **arguments)

    def predict(self, X: Any, offset: Any = None) -> Any:
        """The scores, through the loss's inverse link."""
        return self._model_for(X).predict(X, offset=offset)

    def staged_predict(self, X: Any, offset: Any = None) -> Iterator[Any]:
        """The predictions after each round in turn."""
        return self._model_for(X).staged_predict(X, offset=offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """The coefficient of determination, R², of the predictions."""
        predicted = self.predict(X) if offset is None else self.predict(X, offset=offset)  # a subclass may take none
        return r2_score(y, predicted, sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
