"""From data and a loss to a model, in one call."""

import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxboost.boosting import Setup, precision_of, set_up
from jaxboost.config import SETTINGS, Config, is_number, refuse_unknown
from jaxboost.data.dataset import Dataset, is_traced
from jaxboost.diagnosis import why_nothing_was_learned
from jaxboost.kernels import host
from jaxboost.model import Model
from jaxboost.objective.loss import as_loss, loss_name
from jaxboost.training.loop import train
from jaxboost.training.monitor import Callback, ProgressBar
from jaxboost.training.run import Run
from jaxboost.training.stopping import MOST_ROUNDS, EarlyStopping, held_out_rows

_ROUNDS_WITHOUT_HOLDOUT = 100  # for data with one row, or one group


def fit(
    X: Any,
    y: Any = None,
    loss: Any = None,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    group: Any = None,
    eval_set: Any = None,
    categorical_features: Sequence[int | str] = (),
    metrics: Mapping[str, Any] | Sequence[Any] | None = None,
    early_stopping_rounds: int | None = None,
    stop_on: str | None = None,
    callbacks: Sequence[Callback] = (),
    init_model: Model | None = None,
    verbose: bool | int | None = None,
    **settings: Any,
) -> Model:
    """Fit boosted trees that minimise `loss`.

    Args:
        X: A NumPy or JAX array, a pandas, polars or Arrow frame, a SciPy sparse matrix, or a `Dataset`.
        y: An array or any pytree of arrays, each with one entry for each row.
        loss: A JAX function from one row's `(raw, y)` to a number, or a `Loss`. The default is squared error.
        sample_weight: Relative weights. A row of weight zero is a row left out.
        offset: Added to the scores, (rows,) or (rows, outputs).
        group: Each row's group label. A `GroupLoss` needs it; held-out splits and sampling keep groups whole.
        eval_set: `(X, y)`, an `EvalSet`, or a list of them. Early stopping follows the last.
        categorical_features: Names or positions of numeric columns that hold category codes.
        metrics: More functions or `Loss` objects to record in `Model.history`, as a list or by name.
        early_stopping_rounds: Stop after this many rounds without improvement, and keep the best round. With an
            integer `n_estimators`, that is then the most rounds.
        stop_on: The name of a metric to stop on, in place of the loss. Lower must be better.
        callbacks: Functions that are given a `Progress` after each round of the final model.
        init_model: A model to add rounds to. Its bins, and by default its loss, are used.
        verbose: Whether to show a progress bar. By default, long fits do in a terminal or a notebook.
        **settings: Any of `Config`'s. With `n_estimators="auto"`, the default, the count is chosen on `eval_set`
            or else on held-out rows, after which the model is fitted again on all rows.

    Example:
        >>> X = np.linspace(0, 1, 200)[:, None]
        >>> model = fit(X, 10 * X[:, 0], loss=lambda raw, y: abs(raw - y))
        >>> model.predict(np.array([[0.3], [0.8]])).round()
        array([3., 8.])
    """
    refuse_unknown(settings, [*SETTINGS, *fit.__kwdefaults__])  # type: ignore[misc]
    if is_traced((X, y, sample_weight, offset, settings)):
        raise TypeError(
            "fit bins on the host and stops early, so it cannot run under jit, vmap or grad. "
            "Build a jaxboost.Dataset outside, and call jaxboost.boost inside."
        )
    config, loss = Config(**settings), default_loss(loss, init_model)
    if early_stopping_rounds is not None and not (
        isinstance(early_stopping_rounds, numbers.Integral) and early_stopping_rounds > 0
    ):
        raise ValueError(f"early_stopping_rounds must be a positive integer or None, not {early_stopping_rounds!r}.")
    per_row = {"sample_weight": sample_weight, "offset": offset, "group": group, "eval_set": eval_set}
    data = as_dataset(X, y, config, categorical_features, init_model, **per_row)
    if init_model is not None and config.n_outputs is None:
        config = config.replace(n_outputs=init_model.n_outputs)

    with precision_of(data):
        setup = set_up(data, loss, config, named_metrics(metrics))
        suffix = metric_suffix(setup, stop_on)
        start_run = _starter(setup, data, init_model)
        counted = is_number(config.n_estimators)
        n_rounds = int(config.n_estimators) if counted else MOST_ROUNDS
        stopping = (
            EarlyStopping(early_stopping_rounds or patience(setup)) if early_stopping_rounds or not counted else None
        )
        held_out: dict[str, np.ndarray] = {}

        if stopping and len(data.layout.sizes) == 1:
            folds = [start_run(data.hold_out(mask)) for mask in held_out_rows(data, int(setup.plan.seed))]
            if folds:
                train(folds, n_rounds, ProgressBar(verbose, "choosing rounds", None), stopping, "held_out" + suffix)
                n_rounds, held_out = _best_rounds(stopping), {"held_out" + suffix: np.array(stopping.curve)}
            stopping, n_rounds = None, n_rounds if folds else min(n_rounds, _ROUNDS_WITHOUT_HOLDOUT)
            del folds

        run = start_run(data)
        watched = [*setup.parts][-1]
        bar = ProgressBar(verbose, "boosting", None if stopping else n_rounds)
        train([run], n_rounds, bar, stopping, watched + suffix, callbacks)
        model = run.model(_best_rounds(stopping) if stopping else None)
        _warn_if_idle(model, run)
    earlier = np.full(init_model.n_rounds if init_model else 0, np.nan)
    curves = {name: np.concatenate([earlier, curve])[: model.n_rounds] for name, curve in held_out.items()}
    return model.replace(history=model.history | curves)


def default_loss(loss: Any, init_model: Model | None = None) -> Any:
    from jaxboost.losses import Squared

    return as_loss(loss) if loss is not None else init_model.loss if init_model else Squared()


def as_dataset(
    X: Any, y: Any, config: Config, categorical: Sequence[int | str], init_model: Model | None, **per_row: Any
) -> Dataset:
    if not isinstance(X, Dataset):
        binner = init_model.binner if init_model else None
        binning = {"max_bin": config.max_bin or 255, "categorical_features": categorical, "binner": binner}
        return Dataset(X, y, **per_row, **binning, drop_weightless=True)  # type: ignore[arg-type]
    if y is not None or len(categorical) or any(value is not None for value in per_row.values()):
        raise ValueError("X is a Dataset, which already holds y and everything else about the rows. Give them to it.")
    if init_model and init_model.binner != X.binner:
        raise ValueError("To continue init_model, build the Dataset with binner=init_model.binner.")
    return X


def named_metrics(metrics: Any) -> Mapping[str, Any]:
    if metrics is None or isinstance(metrics, Mapping):
        return metrics or {}
    listed = metrics if isinstance(metrics, list | tuple) else [metrics]
    named = {loss_name(as_loss(metric)).strip("<>").lower(): metric for metric in listed}
    if len(named) < len(listed):
        raise ValueError("Two metrics have the same name. Pass a dict from names to metrics.")
    return named


def metric_suffix(setup: Setup, stop_on: str | None) -> str:
    if stop_on is not None and stop_on not in setup.metric_names:
        raise ValueError(f"stop_on must name one of the metrics, {list(setup.metric_names)}, not {stop_on!r}.")
    return f"_{stop_on}" if stop_on else ""


def patience(setup: Setup) -> int:
    """Rounds to wait for an improvement: more, the smaller the steps."""
    rate = max(float(np.max(setup.plan.rate_at(np.int32(round)))) for round in (0, 100))  # type: ignore[arg-type]
    return min(max(math.ceil(3 / max(rate, 1e-3)), 20), 300)


def _best_rounds(stopping: EarlyStopping) -> int:
    if stopping.curve and not stopping.best_rounds:
        raise ValueError(
            "The loss on the held-out rows or eval_set was not finite in any round, so it cannot choose the number "
            "of rounds. Look for targets outside the loss's domain; jaxboost.check_loss(loss, y) finds them."
        )
    return stopping.best_rounds


def _starter(setup: Setup, data: Dataset, earlier: Model | None) -> Callable[[Dataset], Run]:
    """A function that starts a run on `data` or on one of its folds."""
    if earlier is None:
        return lambda data: Run(setup, data)
    rows = data.rows
    raw = host.Forest(earlier.trees, earlier.values).scores(np.asarray(rows.table.bins))
    raw += np.asarray(earlier.start)[:, None] + (0 if rows.offset is None else np.asarray(rows.offset))
    return lambda data: Run(setup, data, earlier, jax.device_put(raw.astype(rows.weight.dtype)))


def _warn_if_idle(model: Model, run: Run) -> None:
    splits = model.trees.children[..., 0, 0] != model.trees.children[..., 0, 1]
    if model.n_rounds and not (splits.any() and model.values.any()):
        cause = why_nothing_was_learned(run.problem, run.carry, run.data)
        warnings.warn(f"The model learned nothing and predicts a constant: {cause}.", stacklevel=3)
