"""A loss in a file: a shipped one whole, and of a user's only its name and its fields' values."""

from typing import Any

import jax
import numpy as np

from jaxboost import losses
from jaxboost.compiler.pytrees import Form, plain
from jaxboost.io.saved_fields import describe_fields, is_saved_whole, shipped_loss, with_saved_fields
from jaxboost.loss import Loss, as_loss, loss_name, overrides
from jaxboost.prediction.detached_loss import DetachedLinkLoss, DetachedLoss


class _Frozen(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self["name"])


def _leaves(loss: Loss) -> dict[str, Any]:
    return {jax.tree_util.keystr(path).removeprefix("."): leaf for path, leaf in jax.tree.leaves_with_path(loss)}


def describe_loss(loss: Loss) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The header's entry for a loss, and its leaves."""
    if isinstance(loss, DetachedLoss):
        return dict(loss.saved), [np.asarray(loss.fields[name]) for name in loss.saved["leaves"]]
    entry = {
        "name": loss_name(loss),
        "shipped": is_saved_whole(loss),
        "link": overrides(loss, "predict"),
        "fields": describe_fields(loss),
        "leaves": list(_leaves(loss)),
    }
    return entry, [np.asarray(plain(leaf)) for leaf in _leaves(loss).values()]


def restore_loss(entry: dict[str, Any], arrays: list[np.ndarray], given: Any) -> Loss:
    """The saved loss, with the code of `given` if that is not None."""
    values = {name: array if array.ndim else array.item() for name, array in zip(entry["leaves"], arrays, strict=True)}
    if given is not None:
        loss = as_loss(given)
    elif entry["shipped"]:
        loss = shipped_loss(entry["name"], entry["fields"])
    else:
        return (DetachedLinkLoss if entry["link"] else DetachedLoss)(str(entry["name"]), _Frozen(entry), values)

    if isinstance(loss, losses.Cox):  # in jaxboost 0.1 it kept its training rows' times, which it no longer needs
        values.pop("event_times", None)
        entry = entry | {"fields": {name: value for name, value in entry["fields"].items() if name != "event_times"}}
    mismatch = f"The model was fitted with the loss {entry['name']}, and {loss_name(loss)}"
    if given is not None and entry["link"] and not overrides(loss, "predict"):
        raise TypeError(f"{mismatch} lacks its predict method, the inverse link.")
    if absent := entry["fields"].keys() - vars(loss).keys():
        raise TypeError(f"{mismatch} lacks its fields {sorted(absent)}.")
    loss = with_saved_fields(loss, entry["fields"])
    if list(_leaves(loss)) != list(values):
        raise TypeError(f"{mismatch} has the values {list(_leaves(loss))} in place of its {list(values)}.")
    return Form.of(loss).holding_concrete([arrays[entry["leaves"].index(name)] for name in values])
