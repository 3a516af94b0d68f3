"""Gradient-boosted trees in which the loss is any JAX function."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxboost import losses, metrics
from jaxboost.boosting.config import Config
from jaxboost.boosting.core import Info, State, boost, init, step
from jaxboost.data.binner import Encoded
from jaxboost.data.dataset import Dataset, EvalSet
from jaxboost.loss import BatchLoss, GroupLoss, Loss, learned, static
from jaxboost.model.model import Model, load
from jaxboost.objective.check.faults import check_loss
from jaxboost.training.cross_validate import CrossValidation, cross_validate
from jaxboost.training.fit import fit
from jaxboost.training.monitor import Interrupted, Progress
from jaxboost.training.refit import refit

if TYPE_CHECKING:
    from jaxboost import plot as plot
    from jaxboost.estimators import Classifier, Regressor

__version__ = "0.1.0"

__all__ = [
    "BatchLoss",
    "Classifier",
    "Config",
    "CrossValidation",
    "Dataset",
    "Encoded",
    "EvalSet",
    "GroupLoss",
    "Info",
    "Interrupted",
    "Loss",
    "Model",
    "Progress",
    "Regressor",
    "State",
    "boost",
    "check_loss",
    "cross_validate",
    "fit",
    "init",
    "learned",
    "load",
    "losses",
    "metrics",
    "refit",
    "static",
    "step",
]


def __dir__() -> list[str]:
    return [*__all__, "plot"]


def __getattr__(name: str) -> Any:
    """Import scikit-learn and matplotlib only for those who use them."""
    if name == "plot":
        return importlib.import_module("jaxboost.plot")
    if name in ("Classifier", "Regressor"):
        return getattr(importlib.import_module("jaxboost.estimators"), name)
    raise AttributeError(f"module 'jaxboost' has no attribute {name!r}")
