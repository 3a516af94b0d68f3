"""The scikit-learn classifier."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags

from jaxboost import losses
from jaxboost.boosting.signatures import passes_on
from jaxboost.data.dataset import EvalSet
from jaxboost.data.labels import Classes
from jaxboost.data.opening import open_table
from jaxboost.data.targets import read_weight
from jaxboost.estimators.base import PARAMETERS, Booster, summed
from jaxboost.loss import Loss, LossLike, overrides
from jaxboost.metrics.names import named_metrics
from jaxboost.model.model import Model
from jaxboost.objective.outputs import output_count
from jaxboost.prediction.predictor import LINKS
from jaxboost.training.fit import default_loss, fit
from jaxboost.training.monitor import Interrupted


@passes_on(fit, PARAMETERS)
class Classifier(ClassifierMixin, Booster):
    """Boosted trees for classification, under the log loss or any other `loss`.

    A 2-D `y` of zeros and ones is one yes-or-no label for each column.

    Attributes:
        classes_: The labels, sorted.
        model_: The fitted `Model`.
        n_estimators_: The number of rounds that it has.

    Args:
        loss: A JAX function from one row's `(raw, y)` to a number, or a `Loss`. Its `y` is the label's position in
            `classes_`. It has one output and a sigmoid for two classes, and else an output for each class and a
            softmax, unless it is a `Loss` that says otherwise. The default is the log loss.
        class_weight: "balanced", or a dict from labels to weights. It multiplies `sample_weight`.
        random_state: The seed for sampling, or a NumPy `RandomState`. None is seed 0, so fits always repeat.
    """

    def __init__(
        self, loss: LossLike | None = None, *, class_weight: str | Mapping[Any, float] | None = None, **settings: Any
    ) -> None:
        super().__init__(loss, settings)
        self.class_weight = class_weight

    def _fit(self, X: Any, y: Any, sample_weight: Any, arguments: dict[str, Any]) -> Model:
        earlier: Model | None = arguments["init_model"]
        given = None if arguments["loss"] is None and earlier is None else default_loss(arguments["loss"], earlier)
        n_outputs = arguments["n_outputs"] or (None if given is None else output_count(given))
        weight = read_weight(sample_weight, open_table(X).n_rows)
        if earlier is not None and earlier.classes is not None:
            classes = Classes(earlier.classes)
            codes = classes.encode(y, weight)
        else:
            classes, codes = Classes.fit(y, weight, keep_declared_order=n_outputs == 1)
            _refuse_unmatched(classes, earlier)
        if earlier is not None:
            n_outputs = n_outputs or earlier.n_outputs
        loss, n_outputs = _loss_for(classes, given, n_outputs)
        by_class = classes.weights(arguments.pop("class_weight", self.class_weight), codes, weight)

        def weighed(codes: np.ndarray, weight: np.ndarray | None) -> np.ndarray | None:
            return weight if by_class is None else by_class[codes] * (1 if weight is None else weight)

        def coded(rows: EvalSet) -> EvalSet:
            weight = read_weight(rows.sample_weight, len(rows.y), "eval_set's sample_weight")
            codes = classes.encode(rows.y, weight, "eval_set")
            return rows._replace(y=codes, sample_weight=weighed(codes, weight))

        link = None if overrides(loss, "predict") else "sigmoid" if n_outputs == 1 or classes.multilabel else "softmax"

        def labelled(model: Model) -> Model:
            model = model if link is None else model.replace(link=link, bounds=None)
            return model.replace(classes=None if classes.multilabel else classes.labels)

        arguments["eval_set"] = [coded(rows) for rows in arguments["eval_set"]]
        arguments["metrics"] = named_metrics(arguments.get("metrics"), arguments.get("stop_on"), LINKS.get(link or ""))
        arguments |= {"loss": loss, "n_outputs": n_outputs, "init_model": earlier and earlier.replace(classes=None)}
        try:
            model = fit(X, codes, sample_weight=weighed(codes, weight), **arguments)
        except Interrupted as interruption:
            raise Interrupted(labelled(interruption.model)) from None
        self._classes, self.classes_ = classes, np.sort(classes.labels)
        return labelled(model)

    def decision_function(self, X: Any, offset: Any = None) -> Any:
        """The raw scores: (rows,) for two classes, where a positive score favours the second."""
        raw = self._model_for(X).predict_raw(X, offset=offset)
        return raw[:, 1] - raw[:, 0] if raw.shape[1:] == (2,) and not self._classes.multilabel else raw

    def predict_proba(self, X: Any, offset: Any = None) -> Any:
        """The probability of each of `classes_`, (rows, classes)."""
        return self._by_class(self._model_for(X).predict(X, offset=offset))

    def staged_predict_proba(self, X: Any, offset: Any = None) -> Iterator[np.ndarray]:
        """The probabilities after each round in turn."""
        return map(self._by_class, self._model_for(X).staged_predict(X, offset=offset))

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The likeliest label."""
        return self._likeliest(self.predict_proba(X, offset))

    def staged_predict(self, X: Any, offset: Any = None) -> Iterator[np.ndarray]:
        """The likeliest labels after each round in turn."""
        return map(self._likeliest, self.staged_predict_proba(X, offset))

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """The accuracy of the predictions."""
        predicted = self.predict(X) if offset is None else self.predict(X, offset=offset)  # a subclass may take none
        return accuracy_score(y, predicted, sample_weight=sample_weight)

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


def _loss_for(classes: Classes, loss: Loss | None, n_outputs: int | None) -> tuple[Loss, int]:
    """The loss and its number of outputs, where the user left either open."""
    n_classes = len(classes.labels)
    if isinstance(loss, losses.Softmax) and not n_outputs:
        return loss.replace(n_outputs=n_classes), n_classes
    n_outputs = n_outputs or (1 if n_classes == 2 and not classes.multilabel else n_classes)
    if loss is None:
        loss = losses.Multilabel() if classes.multilabel else losses.Logistic() if n_outputs == 1 else losses.Softmax()
    has_usual_link = n_outputs == n_classes or (n_outputs, n_classes) == (1, 2)
    if not (has_usual_link or overrides(loss, "predict")):
        raise ValueError(
            f"y has {n_classes} classes but the loss has {n_outputs} outputs, so it must be a Loss whose "
            "predict method returns each class's probability."
        )
    return summed(loss) if classes.multilabel else loss, n_outputs


def _refuse_unmatched(classes: Classes, earlier: Model | None) -> None:
    """A model that does not name its classes can only be matched with as many, in order."""
    if earlier is None or classes.multilabel:
        return
    scores = np.zeros((1, earlier.n_outputs) if earlier.n_outputs > 1 else 1)
    n_classes = max(np.size(earlier.apply_link(scores)), 2)
    if n_classes != len(classes.labels):
        raise ValueError(
            f"init_model predicts {n_classes} classes and does not name them, and y has {len(classes.labels)}. "
            "Give its labels, in the order of its outputs, with init_model.replace(classes=np.array([...]))."
        )
