"""scikit-learn estimators: thin shells around `fit`."""

import functools
import inspect
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxboost import losses
from jaxboost.boosting.config import refuse_unknown
from jaxboost.data.columns import open_table
from jaxboost.data.dataset import EvalSet, is_traced
from jaxboost.data.labels import Classes
from jaxboost.data.parts import eval_sets
from jaxboost.data.targets import read_weight
from jaxboost.loss import FunctionLoss, Loss, as_loss, overrides
from jaxboost.model.model import Model
from jaxboost.training.fit import fit


@dataclass(eq=False, repr=False)
class _Booster(BaseEstimator):
    loss: Any = None
    _: KW_ONLY
    n_estimators: int | str = "auto"
    learning_rate: Any = "auto"
    max_depth: int | str | None = "auto"
    max_leaves: int | str | None = "auto"
    min_samples_leaf: int | str = "auto"
    reg_lambda: float | str = "auto"
    subsample: float | str = "auto"
    colsample_bytree: float | str = "auto"
    colsample_bynode: float | str = "auto"
    category_penalty: float | str = "auto"
    max_cuts: int | str = "auto"
    max_bin: int | None = None
    categorical_features: Any = ()
    monotone_constraints: Any = None
    interaction_constraints: Any = None
    leaf_solver: Any = "auto"
    leaf_steps: int = 20
    n_outputs: int | None = None
    multi_strategy: str = "auto"
    early_stopping_rounds: int | None = None
    random_state: Any = None
    kernels: str = "auto"
    verbose: bool | int | None = None

    def __new__(cls, *_: Any, **settings: Any) -> Self:
        if inspect.getfullargspec(cls.__init__).varkw is None:  # Python's own refusal would not say what was meant
            refuse_unknown(settings, inspect.signature(cls.__init__).parameters)
        return super().__new__(cls)

    def _fit(self, X: Any, y: Any, **options: Any) -> Model:
        settings = {name: value for name, value in self.get_params(deep=False).items() if name != "class_weight"}
        if isinstance(self.random_state, np.random.RandomState):
            settings["random_state"] = self.random_state.randint(2**31)
        if isinstance(options.get("init_model"), _Booster):
            options["init_model"] = options["init_model"].model_
        return fit(X, y, **settings | options)

    def _keep(self, model: Model) -> Self:
        self.model_, self.n_features_in_, self.n_estimators_ = model, model.n_features, model.n_rounds
        self.__dict__.pop("feature_names_in_", None)
        if model.binner.names:
            self.feature_names_in_ = np.array(model.binner.names, object)
        return self

    def _table(self, X: Any) -> Any:
        """`X`, refused in scikit-learn's words if it has the wrong width."""
        check_is_fitted(self)
        if is_traced(X):
            return X
        table, width = open_table(X), self.n_features_in_
        if table.n_columns != width and not (table.names and self.model_.binner.names):
            name = type(self).__name__
            raise ValueError(f"X has {table.n_columns} features, but {name} is expecting {width} features as input.")
        return X

    def apply(self, X: Any) -> Any:
        """Each row's leaf in each tree."""
        table = self._table(X)
        return self.model_.apply(table)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of the gain of all splits."""
        check_is_fitted(self)
        return self.model_.importances("gain")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {"state": cloudpickle.dumps(super().__getstate__())}  # a loss is often a lambda

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(cloudpickle.loads(state["state"]))


@dataclass(eq=False, repr=False)
class Regressor(RegressorMixin, _Booster):
    """Boosted trees for regression, under squared error or any other `loss`. The settings are `Config`'s and `fit`'s.

    A 2-D `y` gets one output for each column unless `n_outputs` says otherwise; an elementwise loss is summed.

    Attributes:
        model_: The fitted `Model`.
        n_estimators_: The number of rounds that it has.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **options: Any) -> Self:
        """Fit the model. `options` are `jaxboost.fit`'s, such as `eval_set`, `offset`, `group` and `callbacks`."""
        loss = as_loss(losses.Squared() if self.loss is None else self.loss)
        shape = () if isinstance(y, dict | tuple) else y.shape if hasattr(y, "shape") else np.asarray(y).shape
        if len(shape) == 2 and self.n_outputs is None and getattr(loss, "n_outputs", None) is None:
            loss, options = _summed(loss), options | {"n_outputs": shape[1]}
        return self._keep(self._fit(X, y, loss=loss, sample_weight=sample_weight, **options))

    def predict(self, X: Any, offset: Any = None) -> Any:
        """The scores, through the loss's inverse link."""
        table = self._table(X)
        return self.model_.predict(table, offset=offset)

    def staged_predict(self, X: Any) -> Any:
        """The predictions after each round in turn."""
        table = self._table(X)
        return self.model_.staged_predict(table)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@dataclass(eq=False, repr=False)
class Classifier(ClassifierMixin, _Booster):
    """Boosted trees for classification, under the log loss or any other `loss`. Settings are `Config`'s and `fit`'s.

    The loss is given each label's position in `classes_`. It has one output and a sigmoid for two classes, and else
    an output for each class and a softmax, unless it is a `Loss` that says otherwise. A 2-D `y` of zeros and ones is
    one yes-or-no label for each column.

    Attributes:
        class_weight: "balanced", or a dict from labels to weights. It multiplies `sample_weight`.
        classes_: The labels, sorted.
        model_: The fitted `Model`.
        n_estimators_: The number of rounds that it has.
    """

    _: KW_ONLY
    class_weight: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **options: Any) -> Self:
        """Fit the model. `options` are `jaxboost.fit`'s, such as `eval_set`, `offset`, `group` and `callbacks`."""
        weight = read_weight(sample_weight, open_table(X).n_rows)
        own_outputs = self.n_outputs or getattr(self.loss, "n_outputs", None)
        classes, codes = Classes.fit(y, weight, keep_declared_order=own_outputs == 1)
        n_outputs = own_outputs or (1 if len(classes.labels) == 2 and not classes.multilabel else len(classes.labels))
        one_each = n_outputs == 1 or classes.multilabel
        default = losses.Multilabel() if classes.multilabel else losses.Logistic() if one_each else losses.Softmax()
        loss = as_loss(default if self.loss is None else self.loss)
        if isinstance(loss, losses.Softmax) and not own_outputs:
            n_outputs = len(classes.labels)
            loss = loss.replace(n_outputs=n_outputs)
        if (
            not overrides(loss, "predict")
            and n_outputs != len(classes.labels)
            and (n_outputs, len(classes.labels)) != (1, 2)
        ):
            raise ValueError(
                f"y has {len(classes.labels)} classes but the loss has {n_outputs} outputs, so it must be a Loss whose "
                "predict method returns each class's probability."
            )

        by_class = classes.weights(self.class_weight, codes, weight)

        def coded(rows: EvalSet) -> EvalSet:
            codes = classes.encode(rows.y)
            if by_class is None:
                return rows._replace(y=codes)
            own = read_weight(rows.sample_weight, len(codes))
            return rows._replace(y=codes, sample_weight=by_class[codes] * (1 if own is None else own))

        if (sets := options.get("eval_set")) is not None:
            options["eval_set"] = [coded(each) for each in eval_sets(sets)]
        if by_class is not None:
            weight = by_class[codes] * (1 if weight is None else weight)
        loss = _summed(loss) if classes.multilabel else loss
        model = self._fit(X, codes, loss=loss, n_outputs=n_outputs, sample_weight=weight, **options)
        self._classes, self.classes_ = classes, np.sort(classes.labels)
        if not overrides(loss, "predict"):
            model = model.replace(link="sigmoid" if one_each else "softmax", bounds=None)
        return self._keep(model)

    def decision_function(self, X: Any, offset: Any = None) -> Any:
        """The raw scores: (rows,) for two classes, where a positive score favours the second."""
        table = self._table(X)
        raw = self.model_.predict_raw(table, offset=offset)
        return raw[:, 1] - raw[:, 0] if raw.shape[1:] == (2,) and not self._classes.multilabel else raw

    def predict_proba(self, X: Any, offset: Any = None) -> Any:
        """The probability of each of `classes_`, (rows, classes)."""
        table = self._table(X)
        return self._by_class(self.model_.predict(table, offset=offset))

    def staged_predict_proba(self, X: Any) -> Any:
        """The probabilities after each round in turn."""
        table = self._table(X)
        return map(self._by_class, self.model_.staged_predict(table))

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The likeliest label."""
        return self._likeliest(self.predict_proba(X, offset))

    def staged_predict(self, X: Any) -> Any:
        """The likeliest labels after each round in turn."""
        return map(self._likeliest, self.staged_predict_proba(X))

    def _by_class(self, predicted: Any) -> Any:
        if predicted.ndim == 1:
            predicted = (jnp if isinstance(predicted, jax.Array) else np).stack([1 - predicted, predicted], axis=1)
        if predicted.shape[1:] != self.classes_.shape:
            raise ValueError(
                f"The loss's predict must give {len(self.classes_)} probabilities, not {predicted.shape[1:]}."
            )
        return predicted[:, np.argsort(self._classes.labels)]

    def _likeliest(self, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities > 0.5).astype(int) if self._classes.multilabel else self.classes_[probabilities.argmax(1)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _summed(loss: Loss) -> Loss:
    if not isinstance(loss, FunctionLoss):
        return loss
    return FunctionLoss(functools.wraps(loss.function)(lambda raw, y: jnp.sum(loss(raw, y))))
