"""scikit-learn estimators: thin shells around `fit`."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from jaxboost import losses
from jaxboost.objective.loss import as_loss, overrides
from jaxboost.training.fit import fit


class _Booster(BaseEstimator):
    def __init__(
        self,
        loss: Any = None,
        *,
        n_estimators: Any = "auto",
        learning_rate: Any = "auto",
        max_depth: Any = "auto",
        max_leaves: Any = "auto",
        min_samples_leaf: Any = "auto",
        reg_lambda: Any = "auto",
        subsample: Any = "auto",
        colsample_bytree: Any = "auto",
        colsample_bynode: Any = "auto",
        category_penalty: Any = "auto",
        max_bin: int | None = None,
        categorical_features: Any = (),
        monotone_constraints: Any = None,
        interaction_constraints: Any = None,
        leaf_solver: Any = "auto",
        leaf_steps: int = 20,
        n_outputs: int | None = None,
        multi_strategy: str = "auto",
        early_stopping_rounds: int | None = None,
        random_state: Any = None,
        kernels: str = "auto",
        verbose: Any = None,
    ) -> None:
        vars(self).update({name: value for name, value in locals().items() if name != "self"})


class Regressor(RegressorMixin, _Booster):
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **options: Any) -> Self:
        self.model_ = fit(X, y, sample_weight=sample_weight, **self.get_params(deep=False), **options)
        return self

    def predict(self, X: Any) -> Any:
        check_is_fitted(self)
        return self.model_.predict(X)


class Classifier(ClassifierMixin, _Booster):
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **options: Any) -> Self:
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        n_classes = len(self.classes_)
        if n_classes < 2:
            raise ValueError("y has one class.")
        loss = as_loss(self.loss or (losses.Logistic() if n_classes == 2 else losses.Softmax()))
        settings = self.get_params(deep=False) | {"loss": loss, "n_outputs": 1 if n_classes == 2 else n_classes}
        self.model_ = fit(X, codes, sample_weight=sample_weight, **settings, **options)
        if not overrides(loss, "predict"):
            self.model_ = self.model_.replace(link="sigmoid" if n_classes == 2 else "softmax")
        return self

    def predict_proba(self, X: Any) -> Any:
        p = self.model_.predict(X)
        return np.stack([1 - p, p], 1) if p.ndim == 1 else p

    def predict(self, X: Any) -> Any:
        return self.classes_[self.predict_proba(X).argmax(1)]
