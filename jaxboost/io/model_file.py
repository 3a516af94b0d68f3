"""Saving and loading models. docs/model-format.md describes the file."""

import os
from typing import Any

import numpy as np

from jaxboost import limits
from jaxboost.data.binner import Binner
from jaxboost.data.features import MAX_LEVELS, CategoryFeature, Feature, NumberFeature, TimeFeature
from jaxboost.io.archive import read_archive, write_archive
from jaxboost.io.saved_loss import describe_loss, restore_loss
from jaxboost.kernels.interface import N_BINS, Structure
from jaxboost.model.model import LINKS, Model

FORMAT, VERSION = "jaxboost model", 1
_TIME_TYPES = [f"{kind}64[{unit}]" for kind in ("datetime", "timedelta") for unit in ("us", "ns")]
_TREE_TYPES = Structure(np.int32, np.int32, np.uint8, np.float32, np.int32)  # type: ignore[arg-type]


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path`."""
    arrays = {name: np.asarray(a) for name, a in (model.trees._asdict() | {"values": model.values}).items()}
    arrays["start"] = np.asarray(model.start)
    arrays |= {} if model.bounds is None else {"bounds": np.asarray(model.bounds, np.float64)}
    _check_trees(arrays, len(model.binner.source))
    loss, leaves = describe_loss(model.loss)
    features: list[dict[str, Any]] = []
    for index, feature in enumerate(model.binner.features):
        if isinstance(feature, CategoryFeature):
            features.append({"kind": "category", "levels": feature.levels})
            continue
        arrays[f"edges/{index}"] = feature.edges
        time = (
            {"kind": "time", "dtype": feature.dtype, "zoned": feature.zoned} if isinstance(feature, TimeFeature) else {}
        )
        features.append(time or {"kind": "number"})
    arrays |= {f"loss/{index}": leaf for index, leaf in enumerate(leaves)}
    arrays |= {f"history/{index}": np.asarray(curve) for index, curve in enumerate(model.history.values())}
    header = {"format": FORMAT, "version": VERSION, "names": model.binner.names, "max_bin": model.binner.max_bin}
    write_archive(
        path,
        header
        | {
            "features": features,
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
        binner = _read_binner(header, arrays)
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


def _read_feature(entry: dict[str, Any], edges: Any) -> Feature:
    if entry["kind"] == "category":
        levels = tuple(entry["levels"])
        plain = all(level is None or isinstance(level, str | int | float) for level in levels)
        _require(plain and len(set(levels)) == len(levels) <= MAX_LEVELS, "a feature's categories")
        return CategoryFeature(levels)
    ordered = edges.ndim == 1 and len(edges) <= N_BINS - 2 and (edges == edges).all() and (edges[1:] > edges[:-1]).all()
    _require(ordered and edges.dtype in (np.float64, np.int64, np.uint64), "a feature's edges")
    if entry["kind"] == "number":
        return NumberFeature(edges)
    _require(entry["kind"] == "time" and entry["dtype"] in _TIME_TYPES and edges.dtype == np.int64, "a feature's type")
    return TimeFeature(edges, entry["dtype"], bool(entry["zoned"]))


def _read_binner(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Binner:
    features = tuple(_read_feature(entry, arrays.get(f"edges/{i}")) for i, entry in enumerate(header["features"]))
    names = None if header["names"] is None else tuple(map(str, header["names"]))
    _require(0 < len(features) <= limits.MAX_COLUMNS, "the number of features")
    _require(names is None or len(set(names)) == len(names) == len(features), "the features' names")
    return Binner(features, names, int(header["max_bin"]))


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
