"""Timing fits, compiling and prediction, for jaxboost and for XGBoost set to do the same work."""

import functools
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.boosting import defaults
from jaxboost.boosting.config import Config
from jaxboost.data.dataset import Dataset
from jaxboost.loss import LossLike
from jaxboost.losses import Logistic
from jaxboost.model.model import Model
from jaxboost.training.fit import fit

T = TypeVar("T")
FEW_ROWS = 100_000
_PREDICTED_ROWS = 1_000_000
_RATE, _QUANTILE, _SAMPLES = 0.1, 0.9, 5


class Task(NamedTuple):
    """A table, with a number to predict whose sign is the class, and the trees to fit."""

    X: np.ndarray
    y: np.ndarray
    depth: int
    n_trees: int


class Timing(NamedTuple):
    name: str
    seconds: float
    loss: float | None = None  # of a fit, on its own rows
    repeats: bool = True  # whether a second fit gave the same model, bit for bit


class _Case(NamedTuple):
    """One fit. With no `depth`, it grows the default tree."""

    name: str
    X: np.ndarray
    y: np.ndarray
    depth: int | None = None
    kinked: bool = False

    def loss_at(self, raw: np.ndarray) -> float:
        raw = raw.astype(np.float64)
        excess = self.y - raw
        losses = (
            np.maximum(_QUANTILE * excess, (_QUANTILE - 1) * excess)
            if self.kinked
            else np.logaddexp(0, raw) - self.y * raw
        )
        return float(losses.mean())


def make_task(n_rows: int, n_columns: int, depth: int, n_trees: int) -> Task:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns), np.float32)
    score = X @ rng.standard_normal(n_columns, np.float32) / n_columns**0.5 + np.sin(2 * X[:, 0]) * X[:, -1]
    return Task(X, (score + rng.logistic(size=n_rows)).astype(np.float32), depth, n_trees)


def _cases(task: Task) -> Iterator[_Case]:
    X, label = task.X, (task.y > 0).astype(np.float32)
    yield _Case("default tree", X, label)
    yield _Case(f"depth {task.depth}", X, label, task.depth)
    if len(X) > FEW_ROWS:
        yield _Case(f"{FEW_ROWS:,} rows", X[:FEW_ROWS], label[:FEW_ROWS])
    yield _Case("kinked loss", X, task.y, kinked=True)


def _pinball(raw: Array, y: Array) -> Array:
    return jnp.maximum(_QUANTILE * (y - raw), (_QUANTILE - 1) * (y - raw))


def _edited_pinball(raw: Array, y: Array) -> Array:
    return _QUANTILE * (y - raw) + jnp.maximum(raw - y, 0)


def _timed(call: Callable[[], T]) -> tuple[float, T]:
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - began, result


def _prediction(name: str, predict: Callable[[Any], object], X: np.ndarray | Array) -> Timing:
    _, *later = (_timed(lambda: predict(X))[0] for _ in range(1 + _SAMPLES))
    return Timing(f"predict {len(X):,} {name}", float(np.median(later)))


def _predictions(predict: Callable[[Any], object], X: np.ndarray, on_device: bool) -> Iterator[Timing]:
    for rows in X[:1], X[:_PREDICTED_ROWS]:
        yield _prediction("on the host", predict, rows)
        if on_device:
            yield _prediction("on the device", predict, jax.device_put(rows))


def _are_same(model: Model, again: Model) -> bool:
    pairs = zip(*(jax.tree.leaves((each.trees, each.values)) for each in (model, again)), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)


def _timed_fit(data: Dataset, loss: LossLike, depth: int | None, n_trees: int, kernels: str) -> tuple[float, Model]:
    settings: dict[str, Any] = {"n_estimators": n_trees, "learning_rate": _RATE, "kernels": kernels}
    if depth is not None:
        settings.update(max_depth=depth, min_samples_leaf=1)
    began = time.perf_counter()
    model = fit(data, loss=loss, verbose=False, **settings)
    return time.perf_counter() - began, model


def time_jaxboost(kernels: str, task: Task) -> Iterator[Timing]:
    """`jaxboost.fit` with the kernels of this name. Compiling is what a first fit takes beyond a second."""
    for index, case in enumerate(_cases(task)):
        binning, data = _timed(functools.partial(Dataset, case.X, case.y))
        loss: LossLike = _pinball if case.kinked else Logistic()
        first, model = _timed_fit(data, loss, case.depth, task.n_trees, kernels)
        second, again = _timed_fit(data, loss, case.depth, task.n_trees, kernels)
        yield Timing(
            f"a round, {case.name}", second / task.n_trees, model.history["train"][-1], _are_same(model, again)
        )
        if case.kinked:
            edited, _ = _timed_fit(data, _edited_pinball, case.depth, task.n_trees, kernels)
            yield Timing("compiling an edited loss", edited - second)
        if index == 0:
            yield Timing("binning", binning)
            yield Timing("compiling", first - second)
            yield from _predictions(model.predict, case.X, jax.default_backend() != "cpu")


def time_xgboost(xgboost: ModuleType, device: str, task: Task) -> Iterator[Timing]:
    """The same work, as far as XGBoost has it. Its kinked loss is its built-in one."""
    for index, case in enumerate(_cases(task)):
        binning, data = _timed(functools.partial(xgboost.QuantileDMatrix, case.X, case.y, max_bin=255))
        settings: dict[str, object] = {"eta": _RATE, "max_bin": 255, "device": device, "max_depth": case.depth or 0}
        if case.depth is None:
            ours = defaults.complete(Config(n_estimators=task.n_trees), len(case.X), case.X.shape[1], 1)
            settings |= {"grow_policy": "lossguide", "max_leaves": ours.max_leaves}
        kinked = {"objective": "reg:quantileerror", "quantile_alpha": _QUANTILE}
        settings |= kinked if case.kinked else {"objective": "binary:logistic"}
        boost = functools.partial(xgboost.train, settings, data, task.n_trees)
        (first, model), (second, again) = _timed(boost), _timed(boost)
        loss = case.loss_at(model.predict(data, output_margin=True))
        yield Timing(f"a round, {case.name}", second / task.n_trees, loss, model.save_raw() == again.save_raw())
        if index == 0:
            yield Timing("binning", binning)
            yield Timing("compiling", first - second)
            model.set_param({"device": "cpu"})
            yield from _predictions(model.inplace_predict, case.X, on_device=False)
