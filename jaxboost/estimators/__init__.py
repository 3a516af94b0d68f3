"""scikit-learn estimators: thin shells around `fit`."""

from jaxboost.estimators.classifier import Classifier
from jaxboost.estimators.regressor import Regressor

__all__ = ["Classifier", "Regressor"]
