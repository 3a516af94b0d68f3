"""What a model hands on when it is continued or refitted: its loss, outputs, constraints and classes."""

from collections.abc import Sized
from typing import Any

import numpy as np

from jaxboost.boosting.config import Config
from jaxboost.data.dataset import Dataset
from jaxboost.data.labels import Classes
from jaxboost.data.targets import read_weight
from jaxboost.loss import Loss
from jaxboost.losses import Ordinal, Softmax
from jaxboost.model.model import Model

_CONSTRAINTS = "monotone_constraints", "interaction_constraints"
_TO_GIVE_CODES = "To give other targets, such as class codes, use the model's replace(classes=None)."


def continued_config(config: Config, earlier: Model | None) -> Config:
    """The settings, with the model's number of outputs and constraints where they give none. Empty ones lift them."""
    changes: dict[str, Any] = {}
    if earlier is not None:
        remembered = {"n_outputs": earlier.n_outputs, **earlier.constraints}
        changes = {name: value for name, value in remembered.items() if getattr(config, name) is None}
    for name in _CONSTRAINTS:
        if isinstance(given := getattr(config, name), Sized) and not isinstance(given, str) and not len(given):
            changes[name] = None
    return config.replace(**changes)


def continued_loss(loss: Loss, earlier: Model) -> Loss:
    """A loss that would count the classes in the new rows, which may lack some, takes them from the model."""
    if isinstance(loss, Softmax) and loss.n_outputs is None and earlier.n_outputs > 1:
        return loss.replace(n_outputs=earlier.n_outputs)
    if isinstance(loss, Ordinal) and loss.n_classes is None and isinstance(earlier.loss, Ordinal):
        return loss.replace(spacing=earlier.loss.spacing)
    return loss


def class_codes(earlier: Model | None, y: Any, sample_weight: Any, name: str = "y") -> Any:
    """`y` as codes, if it holds labels of a classifier's model. Other targets, such as probabilities, are kept."""
    if earlier is None or earlier.classes is None or isinstance(y, dict | tuple) or np.ndim(y) != 1:
        return y
    classes, weight = Classes(earlier.classes), read_weight(sample_weight, len(y))
    counted = np.asarray(y) if weight is None else np.asarray(y)[weight > 0]
    if counted.dtype.kind in "biuf":
        probabilities = counted.dtype.kind == "f" and (counted != np.round(counted)).any()
        already_codes = np.isin(counted, np.arange(len(classes.labels))).all() and not classes.look_like_other_codes
        if probabilities or already_codes:
            return y
    try:
        return classes.encode(y, weight, name)
    except ValueError as error:
        raise ValueError(f"{error} {_TO_GIVE_CODES}") from None


def refuse_labels(earlier: Model | None, data: Dataset) -> None:
    """A Dataset's targets are given to the loss as they are, so they must not be labels that differ from the codes."""
    if earlier is None or earlier.classes is None:
        return
    rows = data.on_host().rows
    if getattr(rows.y, "ndim", None) == 1:
        y = np.asarray(rows.y)[np.asarray(rows.weight) > 0]
        if not np.array_equal(class_codes(earlier, y, None, "The Dataset's y"), y):
            raise ValueError(f"The Dataset's y holds the model's labels, where the loss takes codes. {_TO_GIVE_CODES}")
