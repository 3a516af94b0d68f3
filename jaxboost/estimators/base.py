"""What `Regressor` and `Classifier` share."""

import functools
import inspect
import itertools
from typing import Any, ClassVar, Self

import cloudpickle
import jax.numpy as jnp
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxboost.boosting.config import SETTINGS, refuse_unknown
from jaxboost.boosting.signatures import passes_on
from jaxboost.data.dataset import EvalSet, is_traced
from jaxboost.data.opening import open_table
from jaxboost.data.parts import eval_sets
from jaxboost.estimators.loss_params import get_loss_params, with_loss_params
from jaxboost.loss import FunctionLoss, Loss, LossLike
from jaxboost.model.model import Model
from jaxboost.training.fit import fit

# The arguments of `jaxboost.fit` that a constructor takes by keyword, and those that the method `fit` does.
PARAMETERS = (*SETTINGS, "effort", "categorical_features", "early_stopping_rounds", "folds", "verbose")
_OPTIONS = "offset", "group", "eval_set", "folds", "metrics", "stop_on", "callbacks", "init_model", "mesh", "checkpoint"
_DEFAULTS = {name: inspect.signature(fit).parameters[name].default for name in PARAMETERS}


class Booster(BaseEstimator):
    """Holds the settings, and turns a call of the method `fit` into one of `jaxboost.fit`."""

    # A model that was fitted with an offset would be scored wrongly without it.
    __metadata_request__score: ClassVar[dict[str, bool]] = {"offset": True}

    def __init__(self, loss: LossLike | None, settings: dict[str, Any]) -> None:
        for_fit = inspect.signature(Booster.fit).parameters.keys() - PARAMETERS
        if misplaced := settings.keys() & for_fit:
            raise TypeError(f"{min(misplaced)!r} is an argument of the estimator's fit, not of its constructor.")
        refuse_unknown(settings, [*inspect.signature(type(self)).parameters, *PARAMETERS, *for_fit])
        self.loss = loss
        for name, value in (_DEFAULTS | settings).items():
            setattr(self, name, value)

    @passes_on(fit, _OPTIONS)
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
        group_val: Any = None,
        **options: Any,
    ) -> Self:
        """Fit the model. Any of the constructor's settings may also be given here, for this fit alone.

        Args:
            X: A NumPy or JAX array, a pandas, polars or Arrow frame, or a SciPy sparse matrix.
            y: The targets, or a classifier's labels.
            X_val: The features of an evaluation set, apart from the rest of it, so that
                `Pipeline(transform_input=["X_val"])` can transform them. It comes after any in `eval_set`.
            y_val: Its targets.
            sample_weight_val: Its weights.
            offset_val: Its offsets.
            group_val: Its group labels.
        """
        if options.get("folds") is None:  # the default that the signature shows, which leaves the constructor's
            options.pop("folds", None)
        arguments = {name: getattr(self, name) for name in ("loss", *PARAMETERS)} | options
        if isinstance(seed := arguments["random_state"], np.random.RandomState):
            arguments["random_state"] = seed.randint(2**31)
        validation = EvalSet(X_val, y_val, sample_weight_val, offset_val, group_val)
        arguments["eval_set"] = eval_sets(arguments.get("eval_set")) + _validation_sets(validation)
        arguments["init_model"] = _model_of(arguments.get("init_model"))

        model = self._fit(X, y, sample_weight, arguments)
        self.model_, self.n_features_in_, self.n_estimators_ = model, model.n_features, model.n_rounds
        self.__dict__.pop("feature_names_in_", None)
        if model.binner.names:
            self.feature_names_in_ = np.array(model.binner.names, object)
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any, arguments: dict[str, Any]) -> Model:
        """The model, given the other arguments for `jaxboost.fit`."""
        raise NotImplementedError

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, and if `deep` the loss's fields too, as `loss__field`."""
        params = super().get_params(deep)
        for child, parent in itertools.pairwise(cls for cls in type(self).__mro__ if "__init__" in vars(cls)):
            parameters = inspect.signature(vars(child)["__init__"]).parameters.values()
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                break
            params |= {name: getattr(self, name) for name in _named_arguments(parent)}  # its **kwargs go there
        if deep:
            params |= {f"loss__{name}": value for name, value in get_loss_params(self.loss).items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Change the constructor's arguments. A `loss__field` changes a copy of the loss, by its `replace`."""
        of_loss = {name.removeprefix("loss__"): params.pop(name) for name in list(params) if name.startswith("loss__")}
        super().set_params(**params)
        if of_loss:
            self.loss = with_loss_params(self.loss, of_loss)
        return self

    def apply(self, X: Any) -> Any:
        """Each row's leaf in each tree."""
        return self._model_for(X).apply(X)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of the gain of all splits."""
        check_is_fitted(self)
        return self.model_.importances("gain")

    def _model_for(self, X: Any) -> Model:
        """The fitted model. It is refused in scikit-learn's words if there is none, or if `X` has the wrong width."""
        check_is_fitted(self)
        if not is_traced(X):
            table, width = open_table(X), self.n_features_in_
            if table.n_columns != width and not (table.keys and self.model_.binner.keys):
                name = type(self).__name__
                raise ValueError(
                    f"X has {table.n_columns} features, but {name} is expecting {width} features as input."
                )
        return self.model_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {"state": cloudpickle.dumps(super().__getstate__())}  # a loss is often a lambda

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(cloudpickle.loads(state["state"]))


def _named_arguments(cls: type) -> list[str]:
    parameters = list(inspect.signature(vars(cls)["__init__"]).parameters.values())[1:]
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def _validation_sets(given: EvalSet) -> list[EvalSet]:
    if all(part is None for part in given):
        return []
    if given.X is None or given.y is None:
        raise ValueError("An evaluation set needs both X_val and y_val.")
    if not isinstance(given.X, tuple):
        return [given]
    n_sets = len(given.X)  # a Pipeline transforms each table in a tuple
    parts = [(None,) * n_sets if part is None else part for part in given]
    if not all(isinstance(part, tuple) and len(part) == n_sets for part in parts):
        raise ValueError(f"X_val is a tuple of {n_sets} tables, so y_val and the like must be tuples of {n_sets} too.")
    return [EvalSet(*each) for each in zip(*parts, strict=True)]


def _model_of(init_model: object) -> Model | None:
    if isinstance(init_model, Booster):
        check_is_fitted(init_model)
        return init_model.model_
    if not isinstance(init_model, Model | None):
        raise TypeError(f"init_model must be a Model, or a fitted Regressor or Classifier, not {init_model!r}.")
    return init_model


def summed(loss: Loss) -> Loss:
    """A plain function's values added up over a row's outputs."""
    if not isinstance(loss, FunctionLoss):
        return loss
    return FunctionLoss(functools.wraps(loss.function)(lambda raw, y, **key: jnp.sum(loss(raw, y, **key))))
