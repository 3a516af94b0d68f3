"""A loss's fields as JSON, with a placeholder for each number. A shipped loss may also hold dicts and other losses."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxboost import losses
from jaxboost.compiler.pytrees import is_key
from jaxboost.loss import Loss, loss_fields, loss_name, with_fields


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def _is_shipped(loss: Loss) -> bool:
    return getattr(losses, type(loss).__name__, None) is type(loss)


def _holds_losses(value: Any) -> bool:
    return isinstance(value, tuple) and bool(value) and all(isinstance(each, Loss) for each in value)


def is_saved_whole(loss: Loss) -> bool:
    """Whether the loss is a shipped one that holds none of a user's code."""

    def is_whole(value: Any) -> bool:
        return all(map(is_saved_whole, value)) if _holds_losses(value) else not callable(value)

    return _is_shipped(loss) and all(map(is_whole, vars(loss).values()))


def describe_fields(loss: Loss) -> dict[str, Any]:
    """The fields that a file can hold."""
    fields = {}
    for name, value in vars(jax.tree.map(lambda leaf: leaf if is_key(leaf) else 0.0, loss)).items():
        if _is_plain(value := value.item() if isinstance(value, np.generic) else value):
            fields[name] = value
        elif _is_shipped(loss) and isinstance(value, dict):
            fields[name] = {"keys": list(value)}
        elif _is_shipped(loss) and _holds_losses(value):
            fields[name] = {"losses": [{"name": loss_name(each), "fields": describe_fields(each)} for each in value]}
    return fields


def shipped_loss(name: str, fields: Mapping[str, Any]) -> Loss:
    """A shipped loss, to be given its saved `fields`. Those that an older file lacks have their defaults."""
    if name not in losses.__all__:
        raise ValueError(f"it names the loss {name!r}, which this jaxboost does not ship")
    kind = getattr(losses, name)
    if all(field.default is not field.default_factory for field in loss_fields(kind)):  # or both are MISSING
        return kind()  # type: ignore[no-any-return]
    blank = object.__new__(kind)  # its constructor needs arguments, and might import a library
    vars(blank).update({field.name: None for field in loss_fields(kind)})
    if absent := vars(blank).keys() - fields.keys():
        raise ValueError(f"the loss {name} lacks its fields {sorted(absent)}")
    return blank  # type: ignore[no-any-return]


def with_saved_fields(loss: Loss, fields: Mapping[str, Any]) -> Loss:
    """The loss with the fields that `describe_fields` gave, and the code of any losses that it holds."""
    return with_fields(loss, {name: _restored(value, getattr(loss, name, None)) for name, value in fields.items()})


def _restored(saved: Any, given: Any) -> Any:
    if isinstance(saved, list):
        return tuple(_restored(each, None) for each in saved)
    if not isinstance(saved, dict):
        return saved
    if "keys" in saved:
        return dict.fromkeys(saved["keys"], 0.0)
    entries = saved["losses"]
    if given is None:
        given = tuple(shipped_loss(entry["name"], entry["fields"]) for entry in entries)
    given = given if isinstance(given, tuple) else (given,) * len(entries)
    if len(given) != len(entries):
        raise TypeError(f"The model was fitted with {len(entries)} losses in one, and the one given has {len(given)}.")
    return tuple(with_saved_fields(each, entry["fields"]) for each, entry in zip(given, entries, strict=True))
