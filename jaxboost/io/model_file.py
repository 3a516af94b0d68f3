"""Saving and loading models. docs/model-format.md describes the file."""

import os
from typing import Any

import numpy as np

from jaxboost import limits
from jaxboost.io.archive import read_archive, write_archive
from jaxboost.io.saved_features import describe_binner, restore_binner
from jaxboost.io.saved_loss import describe_loss, restore_loss
from jaxboost.kernels.interface import Structure
from jaxboost.model.model import LINKS, Model

FORMAT, VERSION = "jaxboost model", 1
_TREE_TYPES = Structure(np.int32, np.int32, np.uint8, np.float32, np.int32)  # type: ignore[arg-type]


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path`."""
    arrays = {name: np.asarray(a) for name, a in (model.trees._asdict() | {"values": model.values}).items()}
    arrays["start"] = np.asarray(model.start)
    arrays |= {} if model.bounds is None else {"bounds": np.asarray(model.bounds, np.float64)}
    _check_trees(arrays, len(model.binner.source))
    loss, leaves = describe_loss(model.loss)
    features, edges = describe_binner(model.binner)
    arrays |= edges
    arrays |= {f"loss/{index}": leaf for index, leaf in enumerate(leaves)}
    arrays |= {f"history/{index}": np.asarray(curve) for index, curve in enumerate(model.history.values())}
    header = {"format": FORMAT, "version": VERSION} | features
    write_archive(
        path,
        header
        | {
            "loss": loss,
            "link": model.link,
            "settings": _plain_settings(model),
            "history": list(model.history),
        },
        arrays,
    )


def load(path: str | os.PathLike[str], loss: Any = None) -> Model:
    """Read a model that `Model.save` wrote. No code in the file is run.

    Args:
        path: The file.
        loss: The loss that the model was fitted with, if that was your own. Its fields get their saved values.
            Without it `predict_raw` works, and `predict` refuses if the loss had an inverse link.
    """
    header, arrays = read_archive(path, FORMAT, VERSION)
    try:
        binner = restore_binner(header, arrays)
        _check_trees(arrays, len(binner.source))
        history = {str(name): arrays[f"history/{index}"] for index, name in enumerate(header["history"])}
        _require(all(curve.shape == arrays["values"].shape[:1] for curve in history.values()), "the history's length")
        _require(header["link"] in (None, *LINKS), "the link")
        settings = dict(header["settings"])
        leaves = [arrays[f"loss/{index}"] for index in range(len(header["loss"]["leaves"]))]
        saved = restore_loss(header["loss"], leaves, None)
        _require(getattr(saved, "n_outputs", None) in (None, len(arrays["start"])), "the loss's number of outputs")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{os.fspath(path)} is an inconsistent model file: {error}") from error
    trees = Structure._make(arrays[name] for name in Structure._fields)
    attached = saved if loss is None else restore_loss(header["loss"], leaves, loss)
    values, start, bounds = arrays["values"], arrays["start"], arrays.get("bounds")
    return Model(trees, values, start, attached, history, binner, header["link"], settings, bounds)


def _plain_settings(model: Model) -> dict[str, Any]:
    return {name: v for name, v in model.settings.items() if v is None or isinstance(v, str | int | float)}


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} cannot be right")


def _check_trees(arrays: dict[str, np.ndarray], n_columns: int) -> None:
    """Check that the arrays are one model's, and that every tree is a tree."""
    values, start, children = arrays["values"], arrays["start"], arrays["children"]
    _require(values.ndim == 3 and children.ndim == 4, "the number of axes (a batch of models?)")
    (n_rounds, n_outputs, n_leaves), n_trees = values.shape, children.shape[1]
    _require(
        2 <= n_leaves <= limits.MAX_LEAVES and 1 <= n_outputs <= limits.MAX_OUTPUTS, "the number of leaves or outputs"
    )
    splits = n_rounds, n_trees, n_leaves - 1
    shapes = (*splits, 2), splits, (*splits, 32), splits, (n_rounds, n_trees, n_leaves)
    for name, shape, dtype in zip(Structure._fields, shapes, _TREE_TYPES, strict=True):
        _require(arrays[name].shape == shape and arrays[name].dtype == dtype, f"the shape or type of {name}")
    _require(n_trees in (1, n_outputs) and start.shape == (n_outputs,), "the number of outputs")
    for each in (values, start):
        _require(each.dtype in (np.float32, np.float64) and np.isfinite(each).all(), "a leaf value or the start")
    if (bounds := arrays.get("bounds")) is not None:
        _require(bounds.shape == (2, n_outputs) and bounds.dtype == np.float64, "the shape or type of bounds")
        _require((bounds[0] <= bounds[1]).all(), "the order of the bounds")
    _require(((arrays["column"] >= 0) & (arrays["column"] < n_columns)).all(), "a split's column")
    _require((arrays["count"] >= 0).all(), "a leaf's row count")

    # With m splits, the links are to nodes 1 to m - 1 and leaves 0 to m, once each, and lead away from the root.
    children = children.reshape(-1, n_leaves - 1, 2)
    node, n_splits = np.arange(n_leaves - 1), (children[..., 0] != children[..., 1]).sum(1, keepdims=True)
    used = np.broadcast_to((node < n_splits)[..., None], children.shape)
    _require((children[~used] == ~0).all() and ((children < 0) | (children > node[:, None])).all(), "a tree's links")
    links = np.sort(np.where(used, children, 2 * n_leaves).reshape(len(children), 2 * len(node)))
    expected = np.arange(links.shape[1]) - n_splits - 1
    expected = np.where(expected < n_splits - 1, expected + (expected >= 0), 2 * n_leaves)
    _require((links == np.where(n_splits > 0, expected, 2 * n_leaves)).all(), "a tree's links")
