"""Class labels and their integer codes."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxboost.data.columns import as_narwhals, as_numpy, is_missing


@dataclass(frozen=True, eq=False)
class Classes:
    labels: np.ndarray  # in the order of their codes
    multilabel: bool = False  # then the labels are column numbers

    @classmethod
    def fit(cls, y: Any, weight: np.ndarray | None, keep_declared_order: bool) -> tuple["Classes", np.ndarray]:
        """The classes in `y`, and its codes. They are sorted, unless an ordered categorical's order is to be kept."""
        values = _read(y)
        if values.ndim == 2:
            classes = cls(np.arange(values.shape[1]), multilabel=True)
            return classes, classes.encode(values)
        _require_one_each(values, weight)
        counted = slice(None) if weight is None else weight > 0
        try:
            labels = np.unique(values[counted])
        except TypeError:
            _refuse_missing(values, weight)
            raise ValueError("Unknown label type: y mixes text with other values. Give all labels one type.") from None
        if any(map(is_missing, labels.tolist())):
            _refuse_missing(values, weight)
        if labels.dtype == object and len(labels) and not isinstance(labels[0], str):
            labels = np.array(labels.tolist())
        if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == np.round(labels))).all():
            raise ValueError("Unknown label type: y is continuous or infinite, not class labels. Use Regressor.")
        if len(labels) == 1:
            raise ValueError(f"y has only one class, {labels.tolist()[0]!r}. A classifier needs at least two.")
        if keep_declared_order and len(labels) > 2 and (declared := _declared_order(y)):
            labels = labels[np.argsort([declared.index(label) for label in labels.tolist()])]
        classes = cls(labels)
        return classes, classes._codes(values, counted)

    @property
    def look_like_other_codes(self) -> bool:
        """Whether some label is the code of another class, as with the labels 1, 2 and 3."""
        codes = set(range(len(self.labels)))
        return any(label in codes and label != code for code, label in enumerate(self.labels.tolist()))

    def encode(self, y: Any, weight: np.ndarray | None = None, name: str = "y") -> np.ndarray:
        """Each label's code. A row of weight zero may hold anything, and gets code 0."""
        values = _read(y)
        if self.multilabel:
            if not np.isin(values, (0, 1)).all():
                raise ValueError(
                    "A 2-D y must hold only 0 and 1, one label for each column. For several multi-class targets, "
                    "use sklearn.multioutput.MultiOutputClassifier."
                )
            return values.astype(np.int32)
        if values.ndim != 1:
            raise ValueError(f"{name} has shape {values.shape}, but the model takes one label for each row.")
        _require_one_each(values, weight)
        counted = slice(None) if weight is None else weight > 0
        found = values[counted] if values.dtype == object else np.unique(values[counted])
        if unknown := set(found.tolist()) - set(self.labels.tolist()):
            _refuse_missing(values, weight, name)
            raise ValueError(
                f"{name} has the label {min(unknown, key=repr)!r}, which is not among the model's classes, "
                f"{self.labels[:20].tolist()}. A model's classes are those of its first training rows."
            )
        return self._codes(values, counted)

    def _codes(self, values: np.ndarray, counted: np.ndarray | slice) -> np.ndarray:
        order, codes = np.argsort(self.labels), np.zeros(len(values), np.int32)
        codes[counted] = order[np.searchsorted(self.labels[order], values[counted])]
        return codes

    def weights(self, class_weight: object, codes: np.ndarray, weight: np.ndarray | None) -> np.ndarray | None:
        """Each class's weight, by code."""
        if class_weight is None:
            return None
        if self.multilabel:
            raise ValueError("class_weight needs one label for each row. Use sample_weight, or weigh in the loss.")
        if isinstance(class_weight, str) and class_weight == "balanced":
            totals = np.bincount(codes, weight, minlength=len(self.labels))
            return 1 / np.maximum(totals, totals[totals > 0].min())  # an absent class counts as the rarest
        labels = self.labels.tolist()
        if not isinstance(class_weight, dict) or (
            class_weight.keys() - set(labels) and set(labels) - class_weight.keys()
        ):
            raise ValueError(f'class_weight must be "balanced" or a dict with keys in {labels}, not {class_weight!r}.')
        weights = np.array([class_weight.get(label, 1) for label in labels], float)
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(f"class_weight must be finite and not negative, not {class_weight!r}.")
        return weights


def _read(y: Any) -> np.ndarray:
    if y is None:
        raise ValueError("A classifier requires y to be passed, but the target y is None.")
    values = as_numpy(y)
    if values.dtype.kind == "U" and isinstance(y, list) and any(map(is_missing, np.array(y, object).ravel())):
        values = np.array(y, object)  # or else NaN would become the class "nan"
    if values.ndim == 2 and values.shape[1] == 1:
        from sklearn.exceptions import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected. It is read as one label for each row."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
        return values[:, 0]
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported: y must hold class labels.")
    if values.ndim not in (1, 2):
        raise ValueError(f"Unknown label type: y must be an array of class labels, not {y!r:.60}.")
    return values


def _require_one_each(values: np.ndarray, weight: np.ndarray | None) -> None:
    if weight is not None and len(weight) != len(values):
        raise ValueError(f"y has {len(values):,} rows, but X has {len(weight):,}. Give one label for each row.")


def _refuse_missing(values: np.ndarray, weight: np.ndarray | None, name: str = "y") -> None:
    for row, label in enumerate(values.tolist()):
        if is_missing(label) and (weight is None or weight[row] > 0):
            raise ValueError(f"{name} is missing (NaN) in row {row}. Drop such rows or give them weight 0.") from None


def _declared_order(y: Any) -> list[Any]:
    if (series := as_narwhals(y, "series")) is None:
        return list(y.categories) if getattr(y, "ordered", False) else []
    import narwhals as nw

    return list(series.dtype.categories) if series.dtype == nw.Enum else []
