"""Timing each stage of a round, and a full fit beside XGBoost's. Times are in seconds."""

import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxboost.boosting.config import Config
from jaxboost.data.dataset import Dataset
from jaxboost.devices.checks import growth_for
from jaxboost.kernels import Kernels
from jaxboost.kernels.interface import N_BINS
from jaxboost.losses import Logistic
from jaxboost.training.fit import fit
from jaxboost.trees.grow import grow
from jaxboost.trees.statistics import quantize

T = TypeVar("T")
_RATE = 0.1
_SAMPLES = 5
_SAMPLE_SECONDS = 0.02  # quick calls are queued until they take about this long, so that waiting is not what is timed


class Task(NamedTuple):
    """A two-class problem, and the trees to fit to it."""

    X: np.ndarray
    y: np.ndarray
    depth: int
    n_trees: int


class Fit(NamedTuple):
    binning: float
    first: float  # boosting, with whatever must be compiled or loaded
    second: float  # boosting again
    loss: float
    repeats: bool  # whether the two models are the same, bit for bit


def make_task(n_rows: int, n_columns: int, depth: int, n_trees: int) -> Task:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns), np.float32)
    score = X @ rng.standard_normal(n_columns, np.float32) / n_columns**0.5 + np.sin(2 * X[:, 0]) * X[:, -1]
    return Task(X, (score + rng.logistic(size=n_rows) > 0).astype(np.float32), depth, n_trees)


def _timed(call: Callable[[], T]) -> tuple[float, T]:
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - began, result


def _median_time(function: Callable[..., object], *arguments: object) -> float:
    call = functools.partial(jax.jit(function), *jax.device_put(arguments))
    _timed(call)
    count = int(np.clip(_SAMPLE_SECONDS / _timed(call)[0], 1, 20))
    return float(np.median([_timed(lambda: [call() for _ in range(count)])[0] for _ in range(_SAMPLES)])) / count


def time_stages(kernels: Kernels, task: Task) -> dict[str, float]:
    """Each kernel on its own, sized as for a tree's deepest level, then one whole tree."""
    data, rng = Dataset(task.X, task.y), np.random.default_rng(0)
    growth, shape = growth_for(kernels, data, 0.5 - task.y, Config(max_depth=task.depth, max_leaves=None))
    table, n_leaves, n_rows = data.rows.table, shape.n_leaves, len(growth.active)
    table = table._replace(columns=table.by_column)
    leaf = rng.integers(0, n_leaves, (1, n_rows), np.uint16)
    stages = {}
    if jax.eval_shape(kernels.grow, table, growth, shape) is None:  # else these stages are not used
        rounding = kernels, growth.gradient[0], growth.curvature[0], growth.active, growth.seeds[0]
        statistics, n_slots = jax.jit(quantize)(*rounding).rows, int(np.clip(n_leaves // 4, 1, 128))
        slot = np.minimum(rng.integers(0, 2 * n_slots, n_rows, np.int32), n_slots)
        column = rng.integers(0, len(table.n_bins), n_leaves, np.int32)
        splits = (
            column,
            rng.integers(0, 256, (n_leaves, N_BINS // 8), np.uint8),
            np.arange(n_leaves, dtype=np.int32) | 1,
        )
        stages["fixed point"] = _median_time(quantize, *rounding)
        for name, slots, size in ("root histogram", 0 * slot, 1), ("level histogram", slot, n_slots):
            stages[name] = _median_time(functools.partial(kernels.histogram, n_slots=size), table, statistics, slots)
        stages["partition"] = _median_time(kernels.partition, table, leaf[0] // 2 * 2, *splits)
    stages["leaf sums"] = _median_time(functools.partial(kernels.leaf_sums, n_leaves=n_leaves), growth.curvature, leaf)
    stages["leaf values"] = _median_time(kernels.leaf_values, rng.random((1, n_leaves), np.float32), leaf)
    stages["growing a tree"] = _median_time(grow, kernels, table, growth, shape)
    return stages


def time_fit(kernels: str, task: Task) -> Fit:
    """`jaxboost.fit` with the kernels of this name, set to do the same work as XGBoost."""
    binning, data = _timed(lambda: Dataset(task.X, task.y))
    size: dict[str, Any] = {"n_estimators": task.n_trees, "max_depth": task.depth, "max_leaves": None}
    size |= {"min_samples_leaf": 1, "subsample": 1, "colsample_bytree": 1, "colsample_bynode": 1}
    boost = functools.partial(fit, data, loss=Logistic(), learning_rate=_RATE, kernels=kernels, verbose=False, **size)
    (first, model), (second, again) = _timed(boost), _timed(boost)
    pairs = zip(*(jax.tree.leaves((each.trees, each.values)) for each in (model, again)), strict=True)
    return Fit(binning, first, second, float(model.history["train"][-1]), all(np.array_equal(*pair) for pair in pairs))


def time_xgboost(task: Task, on_gpu: bool) -> tuple[str, Fit] | None:
    """XGBoost's name and timings, on the GPU if it was built for one. None if it is not installed."""
    if importlib.util.find_spec("xgboost") is None:
        return None
    import xgboost

    device = "cuda" if on_gpu and xgboost.build_info()["USE_CUDA"] else "cpu"
    binning, data = _timed(lambda: xgboost.QuantileDMatrix(task.X, task.y, max_bin=255))
    settings = {"objective": "binary:logistic", "max_depth": task.depth, "eta": _RATE, "max_bin": 255, "device": device}
    boost = functools.partial(xgboost.train, settings, data, task.n_trees)
    (first, model), (second, again) = _timed(boost), _timed(boost)
    raw = model.predict(data, output_margin=True).astype(np.float64)
    loss = float(np.mean(np.logaddexp(0, raw) - task.y * raw))
    return f"XGBoost {xgboost.__version__} {device}", Fit(
        binning, first, second, loss, model.save_raw() == again.save_raw()
    )
