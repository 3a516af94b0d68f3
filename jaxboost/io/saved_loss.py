"""A loss in a file: a shipped one whole, and of a user's only its name and its fields' values."""

from typing import Any

import jax
import numpy as np

from jaxboost import losses
from jaxboost.compiler.pytrees import Form, is_key, plain
from jaxboost.loss import Loss, as_loss, loss_name, overrides, with_fields
from jaxboost.prediction.detached_loss import DetachedLinkLoss, DetachedLoss


class _Frozen(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self["name"])


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def _from_json(value: Any) -> Any:
    return tuple(map(_from_json, value)) if isinstance(value, list) else value


def _leaves(loss: Loss) -> dict[str, Any]:
    return {jax.tree_util.keystr(path).removeprefix("."): leaf for path, leaf in jax.tree.leaves_with_path(loss)}


def describe_loss(loss: Loss) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The header's entry for a loss, and its leaves."""
    if isinstance(loss, DetachedLoss):
        return dict(loss.saved), [np.asarray(loss.fields[name]) for name in loss.saved["leaves"]]
    # Only a field's shape is kept here; its numbers are in the leaves.
    outline = vars(jax.tree.map(lambda leaf: leaf if is_key(leaf) else 0.0, loss))
    fields = {name: value.item() if isinstance(value, np.generic) else value for name, value in outline.items()}
    entry = {
        "name": loss_name(loss),
        "shipped": getattr(losses, type(loss).__name__, None) is type(loss),
        "link": overrides(loss, "predict"),
        "fields": {name: value for name, value in fields.items() if _is_plain(value)},
        "leaves": list(_leaves(loss)),
    }
    return entry, [np.asarray(plain(leaf)) for leaf in _leaves(loss).values()]


def restore_loss(entry: dict[str, Any], arrays: list[np.ndarray], given: Any) -> Loss:
    """The saved loss, with the code of `given` if that is not None."""
    values = {name: array if array.ndim else array.item() for name, array in zip(entry["leaves"], arrays, strict=True)}
    if given is not None:
        loss = as_loss(given)
    elif entry["shipped"]:
        if entry["name"] not in losses.__all__:
            raise ValueError(f"it names the loss {entry['name']!r}, which this jaxboost does not ship")
        loss = getattr(losses, entry["name"])()
    else:
        return (DetachedLinkLoss if entry["link"] else DetachedLoss)(str(entry["name"]), _Frozen(entry), values)

    if isinstance(loss, losses.Cox):  # in jaxboost 0.1 it kept its training rows' times, which it no longer needs
        values.pop("event_times", None)
        entry = entry | {"fields": {name: value for name, value in entry["fields"].items() if name != "event_times"}}
    mismatch = f"The model was fitted with the loss {entry['name']}, and {loss_name(loss)}"
    if entry["link"] and not overrides(loss, "predict"):
        raise TypeError(f"{mismatch} lacks its predict method, the inverse link.")
    if absent := entry["fields"].keys() - vars(loss).keys():
        raise TypeError(f"{mismatch} lacks its fields {sorted(absent)}.")
    loss = with_fields(loss, {name: _from_json(value) for name, value in entry["fields"].items()})
    if list(_leaves(loss)) != list(values):
        raise TypeError(f"{mismatch} has the values {list(_leaves(loss))} in place of its {list(values)}.")
    return Form.of(loss).holding_concrete([arrays[entry["leaves"].index(name)] for name in values])
