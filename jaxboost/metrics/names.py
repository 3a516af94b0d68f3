"""Reading the argument `metrics`."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Mapping, Sequence

from jaxboost.loss import Loss, LossLike, as_loss, loss_name
from jaxboost.metrics.base import Link, ReadyMade
from jaxboost.metrics.classification import AUC, Accuracy, AveragePrecision, LogLoss
from jaxboost.metrics.concordance import Concordance
from jaxboost.metrics.ranking import NDCG
from jaxboost.metrics.regression import MAE, RMSE
from jaxboost.metrics.wrappers import Metric, OnHost

AnyMetric = ReadyMade | Metric | OnHost | Loss  # a bare `Loss` need not say which way is better
MetricLike = str | AnyMetric | LossLike
Metrics = MetricLike | Sequence[MetricLike] | Mapping[str, MetricLike]

_BY_NAME = {each.name: each for each in (AUC, AveragePrecision, Accuracy, LogLoss, RMSE, MAE, NDCG, Concordance)}
_ELSEWHERE = {  # XGBoost's, LightGBM's and scikit-learn's names for these, or for what orders models alike
    "auc": ("roc_auc", "roc_auc_ovr"),
    "average_precision": ("aucpr", "pr_auc", "ap"),
    "accuracy": ("error", "merror", "binary_error", "multi_error"),
    "log_loss": ("logloss", "mlogloss", "binary_logloss", "multi_logloss", "neg_log_loss", "cross_entropy"),
    "rmse": ("mse", "l2", "l2_root", "mean_squared_error", "root_mean_squared_error", "neg_root_mean_squared_error"),
    "mae": ("l1", "mean_absolute_error", "neg_mean_absolute_error"),
    "concordance": ("c_index", "cindex"),
}


def named_metrics(
    metrics: Metrics | None, stop_on: str | None = None, link: Link | None = None
) -> dict[str, AnyMetric]:
    """The metrics by name.

    Args:
        metrics: What the user gave.
        stop_on: A ready-made metric that this names is added, if it is not among them.
        link: The model's inverse link, if that is not its loss's.
    """
    if isinstance(metrics, Mapping):
        if others := [name for name in metrics if not isinstance(name, str) or not name]:
            raise TypeError(f"The keys of metrics must be names, not {others[0]!r}.")
        named = {name: _as_metric(metric) for name, metric in metrics.items()}
    else:
        listed = () if metrics is None else metrics if isinstance(metrics, list | tuple) else [metrics]
        named = {_title(metric): metric for metric in map(_as_metric, listed)}
        if len(named) < len(listed):
            raise ValueError("Two metrics have the same name. Pass a dict from names to metrics.")
    if stop_on is not None and (not isinstance(stop_on, str) or stop_on not in named):
        if not isinstance(stop_on, str) or (ready := ready_made(stop_on)) is None:
            raise ValueError(
                f"stop_on must name one of the metrics, {list(named)}, or a ready-made one, not {stop_on!r}."
                + _suggestion(str(stop_on))
            )
        named[stop_on] = ready
    return {name: _with_link(metric, link) for name, metric in named.items()}


def ready_made(name: str) -> ReadyMade | None:
    """The metric that has this name, if any has."""
    if cut := re.fullmatch(r"ndcg@(\d+)", name):
        return NDCG(int(cut[1]))
    return _BY_NAME[name]() if name in _BY_NAME else None


def _suggestion(name: str) -> str:
    ours = {other: own for own, others in _ELSEWHERE.items() for other in others} | {own: own for own in _BY_NAME}
    close = difflib.get_close_matches(name.lower(), ours, 1, 0.8)
    return f" Did you mean {ours[close[0]]!r}?" if close else ""


def _as_metric(metric: object) -> AnyMetric:
    if isinstance(metric, ReadyMade | OnHost):
        return metric
    if isinstance(metric, Metric):
        return dataclasses.replace(metric, function=_as_function(metric.function))
    if not isinstance(metric, str):
        function = _as_function(metric)
        direction = getattr(metric, "higher_is_better", None)
        return function if direction is None else Metric(function, higher_is_better=direction)
    if (ready := ready_made(metric)) is None:
        raise ValueError(
            f"There is no metric {metric!r}.{_suggestion(metric)} The names are {', '.join(_BY_NAME)} and ndcg@k. For "
            "another, pass a JAX function of one row's (raw, y), or wrap a Python one in jaxboost.metrics.OnHost."
        )
    return ready


def _as_function(metric: object) -> Loss:
    if (getattr(_unwrapped(metric), "__module__", None) or "").startswith("sklearn."):
        raise TypeError(
            f"The metric {_function_name(metric)} is scikit-learn's, which JAX cannot run. "
            "Wrap a function of (y, predicted) in jaxboost.metrics.OnHost(function, higher_is_better=...)."
        )
    try:
        return as_loss(metric, "metric")
    except TypeError as error:
        if callable(metric) and not isinstance(metric, type):
            raise TypeError(f"{error} For a Python function of (y, predicted), use jaxboost.metrics.OnHost.") from None
        raise


def _unwrapped(function: object) -> object:
    return function.func if isinstance(function, functools.partial) else function


def _function_name(function: object) -> str:
    return getattr(_unwrapped(function), "__name__", type(function).__name__)


def _title(metric: AnyMetric) -> str:
    if isinstance(metric, ReadyMade):
        return metric.title
    function = metric.function if isinstance(metric, Metric | OnHost) else metric
    return (loss_name(function) if isinstance(function, Loss) else _function_name(function)).strip("<>").lower()


def _with_link(metric: AnyMetric, link: Link | None) -> AnyMetric:
    if link is None or not isinstance(metric, ReadyMade | OnHost) or metric.link is not None:
        return metric
    return dataclasses.replace(metric, link=link)
