"""From data and a loss to a model, in one call."""

import inspect
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxboost import limits
from jaxboost.boosting import defaults
from jaxboost.boosting.config import SETTINGS, Config, is_number, refuse_unknown
from jaxboost.boosting.setup import Setup, precision_of
from jaxboost.boosting.signatures import passes_on
from jaxboost.data.dataset import Dataset, is_traced
from jaxboost.data.opening import open_table
from jaxboost.data.parts import eval_sets
from jaxboost.data.targets import read_weight
from jaxboost.loss import Loss, LossLike, as_loss
from jaxboost.losses import Squared
from jaxboost.metrics.names import Metrics, named_metrics
from jaxboost.model.model import Model
from jaxboost.parallel.placement import row_mesh
from jaxboost.parallel.processes import Processes
from jaxboost.prediction.predictor import LINKS
from jaxboost.training.continuing import class_codes, continued_config, continued_loss, refuse_labels
from jaxboost.training.direction import higher_is_better
from jaxboost.training.ensemble import fit_ensemble
from jaxboost.training.folds import Folds, read_folds
from jaxboost.training.monitor import Callback
from jaxboost.training.origin import Origin
from jaxboost.training.schedule import Schedule
from jaxboost.training.stages import Stages
from jaxboost.training.stopping import MOST_ROUNDS


@passes_on(Config, SETTINGS)
def fit(
    X: Any,
    y: Any = None,
    loss: LossLike | None = None,
    *,
    effort: str = "normal",
    sample_weight: Any = None,
    offset: Any = None,
    group: Any = None,
    eval_set: tuple[Any, ...] | Sequence[tuple[Any, ...]] | None = None,
    folds: Folds | None = None,
    categorical_features: Sequence[int | str] = (),
    metrics: Metrics | None = None,
    early_stopping_rounds: int | None = None,
    stop_on: str | None = None,
    callbacks: Sequence[Callback] = (),
    init_model: Model | None = None,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    verbose: bool | int | None = None,
    **settings: Any,
) -> Model:
    """Fit boosted trees that minimise `loss`.

    By default the number of rounds is chosen on `eval_set`, or else on held-out rows, after which the model is fitted
    again on all rows.

    Args:
        X: A NumPy or JAX array, a pandas, polars or Arrow frame, a SciPy sparse matrix, or a `Dataset`.
        y: An array or any pytree of arrays, each with one entry for each row.
        loss: A JAX function from one row's `(raw, y)` to a number, or a `Loss`. The default is squared error.
        effort: "high" takes a few times as long, for a more accurate model: it averages up to five fits, some with
            columns added to yours. An integer `n_estimators` is then the most rounds of each.
        sample_weight: Relative weights. A row of weight zero is a row left out.
        offset: Added to the scores, (rows,) or (rows, outputs).
        group: Each row's group label. A `GroupLoss` needs it; held-out splits and sampling keep groups whole.
        eval_set: `(X, y)`, an `EvalSet`, or a list of them. Early stopping follows the last.
        folds: The held-out rows that choose the number of rounds, in place of random ones: a scikit-learn splitter,
            such as `TimeSeriesSplit(3)`; a list of pairs (training rows, held-out rows), as positions or masks; each
            row's fold label; or a number of random folds.
        categorical_features: Names or positions of numeric columns that hold category codes.
        metrics: What else to record in `Model.history`: names such as "auc", objects from `jaxboost.metrics`, or
            functions written like losses. One, a list, or a dict that names them.
        early_stopping_rounds: Stop after this many rounds without improvement, and keep the best round. With an
            integer `n_estimators`, that is then the most rounds.
        stop_on: The name of a metric to stop on, in place of the loss: one of `metrics`, or a ready-made one.
        callbacks: Functions that are given a `Progress` after each round of the final model.
        init_model: A model to add rounds to. It keeps its bins and its classes, and its loss and constraints
            unless others are given. An empty list of constraints lifts them.
        mesh: A `jax.sharding.Mesh` to split the rows over. If it spans several processes, each makes this call with
            its own rows, and all get the same model.
        checkpoint: A file to keep the fit's progress in. If it is there already, the same call goes on from it.
        verbose: Whether to show a progress bar. By default, long fits do in a terminal or a notebook.

    Raises:
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` whose `model` holds the trees so far.

    Examples:
        >>> X = np.linspace(0, 1, 200)[:, None]
        >>> model = fit(X, 10 * X[:, 0], loss=lambda raw, y: abs(raw - y))
        >>> model.predict(np.array([[0.3], [0.8]])).round()
        array([3., 8.])
    """
    if is_traced((X, y, sample_weight, offset, *(v for v in settings.values() if not isinstance(v, Mapping)))):
        raise TypeError(
            "fit bins on the host and stops early, so it cannot run under jit, vmap or grad. "
            "Build a jaxboost.Dataset outside, and call jaxboost.boost inside."
        )
    processes = X.processes if isinstance(X, Dataset) else Processes.of(row_mesh(mesh))
    with processes.together():
        refuse_unknown(settings, inspect.signature(fit).parameters)
        check_options(early_stopping_rounds, verbose, init_model, checkpoint)
        config, loss = continued_config(Config(**settings), init_model), default_loss(loss, init_model)
        link = LINKS[init_model.link] if init_model and init_model.link else None
        named, callbacks = named_metrics(metrics, stop_on, link), _listed_callbacks(callbacks)
        _check_effort(effort, callbacks, checkpoint, X.layout.mesh if isinstance(X, Dataset) else mesh)
        if effort == "high" and is_number(config.n_estimators):
            early_stopping_rounds = early_stopping_rounds or int(config.n_estimators) or None
        if folds is not None:
            _refuse_idle_folds(X, eval_set, config, early_stopping_rounds)
        refuse_oversized_trees(X, sample_weight, config, init_model)
        y = class_codes(init_model, y, sample_weight)
        if eval_set is not None:
            eval_set = [
                rows._replace(y=class_codes(init_model, rows.y, rows.sample_weight, "eval_set"))
                for rows in eval_sets(eval_set)
            ] or None
    about_rows = {"sample_weight": sample_weight, "offset": offset, "group": group, "eval_set": eval_set, "mesh": mesh}
    data = as_dataset(X, y, config, categorical_features, init_model, about_rows, drop_weightless=True)

    with processes.holding_interrupts():
        origin = Origin.of(data, loss, config, named, init_model)
        data, setup = origin.data, origin.setup
        with precision_of(data):
            rises = higher_is_better(origin, stop_on)
            with processes.together():
                schedule = _schedule(setup, config, early_stopping_rounds, stop_on, rises)
            pilot_folds = None if folds is None else read_folds(folds, data, int(setup.plan.seed))
            stages = Stages(origin, config, schedule, callbacks, verbose, checkpoint, pilot_folds)
            with stages.under_way():
                if effort == "high" and schedule.patience is not None:
                    given = {name: value for name, value in vars(config).items() if not defaults.is_auto(value)}
                    return fit_ensemble(stages).replace(settings=given | {"effort": effort})
                model = stages.fit()
    return model.replace(settings=settings_used(config.replace(**stages.chosen), setup, model))


def settings_used(config: Config, setup: Setup, model: Model) -> dict[str, Any]:
    """The settings with "auto" resolved, such that `fit` with them would grow as many trees of the same kind."""
    grow = setup.plan.grow
    suited = {"max_leaves": int(grow.max_leaves) or None, "reg_lambda": float(grow.reg_lambda)}
    suited["max_cuts"] = int(grow.max_cuts)
    config = config.replace(
        **{name: value for name, value in suited.items() if defaults.is_auto(getattr(config, name)) and value}
    )
    config = defaults.complete(config, setup.layout.sizes[0], model.n_features, model.n_outputs)
    return vars(config) | {"n_estimators": model.n_rounds, "max_bin": model.binner.max_bin}


def default_loss(loss: LossLike | None, init_model: Model | None = None) -> Loss:
    """The loss that was given, or else that of the model to continue, or else squared error."""
    if init_model is None:
        return Squared() if loss is None else as_loss(loss)
    return init_model.loss if loss is None else continued_loss(as_loss(loss), init_model)


def refuse_oversized_trees(X: Any, sample_weight: Any, config: Config, init_model: Model | None = None) -> None:
    """Apply the limit on leaves times columns before the work of binning, which can only add columns."""
    if isinstance(X, Dataset) or hasattr(X, "nnz"):  # the limit is on dense columns
        return
    match getattr(X, "shape", None):  # opening a frame may copy it
        case (int(n_rows), int(n_columns)):
            pass
        case _:
            table = open_table(X)
            n_rows, n_columns = table.n_rows, table.n_columns
    if init_model is not None:
        n_columns = len(init_model.binner.source)
    n_cells = n_rows * n_columns
    if not limits.MAX_HISTOGRAM_CELLS < n_cells <= limits.MAX_CELLS:
        return  # a tree has no more leaves than rows, and Dataset refuses what has too many cells
    if (weight := read_weight(sample_weight, n_rows)) is not None:
        n_rows = int(np.count_nonzero(weight))
    config = defaults.complete(config, n_rows, n_columns, config.n_outputs or 1)
    limits.leaves_in_a_tree(config.max_leaves, config.max_depth, n_rows, n_columns)  # type: ignore[arg-type]


def as_dataset(
    X: Any,
    y: Any,
    config: Config,
    categorical: Sequence[int | str],
    init_model: Model | None,
    about_rows: Mapping[str, Any],
    *,
    drop_weightless: bool,
) -> Dataset:
    """`X` if it is a Dataset that suits the other arguments, or else a new one that is also given `about_rows`."""
    if not isinstance(X, Dataset):
        return Dataset(
            X,
            y,
            **about_rows,
            max_bin=config.max_bin or 255,
            categorical_features=categorical,
            binner=init_model.binner if init_model else None,
            drop_weightless=drop_weightless,
        )
    with X.processes.together():
        if row_mesh(about_rows.get("mesh")) not in (None, X.layout.mesh):
            raise ValueError("X is a Dataset, whose rows are on their devices already. Give the mesh to it.")
        per_row = [y, *(value for name, value in about_rows.items() if name != "mesh")]
        if len(categorical) or any(value is not None for value in per_row):
            raise ValueError(
                "X is a Dataset, which already holds y and everything else about the rows. Give them to it, "
                "and pass the loss by name, as loss=."
            )
        if init_model and init_model.binner != X.binner:
            raise ValueError("To continue init_model, build the Dataset with binner=init_model.binner.")
    refuse_labels(init_model, X)
    return X


def patience(setup: Setup) -> int:
    """Rounds to wait for an improvement: more, the smaller the steps."""
    rate = max(float(np.max(setup.plan.rate_at(np.int32(round)))) for round in (0, 100))  # type: ignore[arg-type]
    return min(max(math.ceil(3 / max(rate, 1e-3)), 20), 300)


def _schedule(
    setup: Setup, config: Config, early_stopping_rounds: int | None, stop_on: str | None, rises: bool
) -> Schedule:
    if not is_number(config.n_estimators):
        free_rate = defaults.is_auto(config.learning_rate) and early_stopping_rounds is None
        return Schedule(MOST_ROUNDS, int(early_stopping_rounds or patience(setup)), stop_on, rises, free_rate)
    if stop_on is not None and early_stopping_rounds is None:
        raise ValueError("With an integer n_estimators, stop_on has no effect unless early_stopping_rounds is set.")
    return Schedule(int(config.n_estimators), early_stopping_rounds and int(early_stopping_rounds), stop_on, rises)


def _check_effort(effort: object, callbacks: Sequence[Callback], checkpoint: object, mesh: Mesh | None) -> None:
    if not isinstance(effort, str) or effort not in ("normal", "high"):
        raise ValueError(f'effort must be "normal" or "high", not {effort!r}.')
    given = {"callbacks": bool(callbacks), "a checkpoint": checkpoint is not None, "a mesh": mesh is not None}
    if effort == "high" and (refused := [name for name, is_given in given.items() if is_given]):
        raise ValueError(
            f'effort="high" makes several fits on one device, and cannot take {" or ".join(refused)}. '
            "Leave out one or the other. Its model can be continued with them, through init_model."
        )


def _refuse_idle_folds(X: Any, eval_set: Any, config: Config, early_stopping_rounds: int | None) -> None:
    if eval_sets(eval_set) or (isinstance(X, Dataset) and len(X.layout.sizes) > 1):
        raise ValueError("folds has no effect with an eval_set, which chooses the number of rounds. Give only one.")
    if is_number(config.n_estimators) and early_stopping_rounds is None:
        raise ValueError("With an integer n_estimators, folds has no effect unless early_stopping_rounds is set.")


def check_options(
    early_stopping_rounds: object, verbose: object, init_model: object = None, checkpoint: object = None
) -> None:
    """Refuse values of the wrong kind."""
    rounds = early_stopping_rounds
    if rounds is not None and (isinstance(rounds, bool) or not isinstance(rounds, numbers.Integral) or rounds < 1):
        raise ValueError(f"early_stopping_rounds must be a positive integer or None, not {rounds!r}.")
    if not isinstance(init_model, Model | None):
        raise TypeError(f"init_model must be a Model, such as an estimator's model_, not {init_model!r}.")
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be the path of a file, not {checkpoint!r}.")
    if not isinstance(verbose, numbers.Integral | np.bool_ | None):
        raise TypeError(f"verbose must be True, False or None, not {verbose!r}.")


def _listed_callbacks(callbacks: Any) -> tuple[Callback, ...]:
    listed = () if callbacks is None else tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
    if not all(map(callable, listed)):
        raise TypeError(f"callbacks must be a list of functions that take a jaxboost.Progress, not {callbacks!r}.")
    return listed
