"""A classifier's labels as JSON values. docs/model-format.md describes them."""

import datetime
import decimal
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class _Kind(NamedTuple):
    """A type of label that JSON lacks, and its text."""

    type: type
    write: Callable[[Any], str]
    read: Callable[[str], Any]


_MICROSECOND = datetime.timedelta(microseconds=1)
_KINDS = {  # a datetime is also a date, so it comes first
    "datetime": _Kind(datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": _Kind(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": _Kind(datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": _Kind(datetime.timedelta, lambda t: str(t // _MICROSECOND), lambda text: int(text) * _MICROSECOND),
    "decimal": _Kind(decimal.Decimal, str, decimal.Decimal),
    "bytes": _Kind(bytes, bytes.hex, bytes.fromhex),
}


def describe_classes(classes: np.ndarray | None) -> dict[str, Any] | None:
    """The header's entry for `Model.classes`."""
    if classes is None:
        return None
    classes = np.asarray(classes)
    labels = classes.astype(np.int64) if classes.dtype.kind in "mM" else classes
    sized_by_content = classes.dtype.kind in "OSUT"
    dtype = classes.dtype.kind if sized_by_content else classes.dtype.name
    return {"dtype": dtype, "labels": [_describe_label(label) for label in labels.tolist()]}


def restore_classes(entry: dict[str, Any] | None) -> np.ndarray | None:
    """The inverse of `describe_classes`."""
    if entry is None:
        return None
    dtype = np.dtype(str(entry["dtype"]))
    if dtype.kind not in "biufmM" and entry["dtype"] not in ("O", "S", "U", "T"):
        raise ValueError("the type of the classes cannot be right")
    labels = [_restore_label(label) for label in entry["labels"]]
    return np.array(labels, np.int64).astype(dtype) if dtype.kind in "mM" else np.array(labels, dtype)


def _describe_label(label: object) -> Any:
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, str | int | float):
        return label
    for name, kind in _KINDS.items():
        if isinstance(label, kind.type):
            return {name: kind.write(label)}
    return str(label)


def _restore_label(entry: Any) -> object:
    if isinstance(entry, str | int | float):
        return entry
    ((name, text),) = entry.items()
    return _KINDS[name].read(text)
