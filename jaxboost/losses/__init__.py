"""Ready-made losses, written on the public `Loss` API alone."""

from jaxboost.losses.classification import Logistic, Softmax
from jaxboost.losses.regression import Absolute, Huber, Squared

__all__ = ["Absolute", "Huber", "Logistic", "Softmax", "Squared"]
