"""Metrics to record and to stop on. `fit` takes these, their names, and functions written like losses."""

from jaxboost.metrics.classification import AUC, Accuracy, AveragePrecision, LogLoss
from jaxboost.metrics.concordance import Concordance
from jaxboost.metrics.ranking import NDCG
from jaxboost.metrics.regression import MAE, RMSE
from jaxboost.metrics.wrappers import Metric, OnHost

__all__ = [
    "AUC",
    "MAE",
    "NDCG",
    "RMSE",
    "Accuracy",
    "AveragePrecision",
    "Concordance",
    "LogLoss",
    "Metric",
    "OnHost",
]
