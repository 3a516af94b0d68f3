"""A model's features as plain values: in its file (docs/model-format.md) and in exports (docs/deployment.md)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxboost import limits
from jaxboost.data import encoding
from jaxboost.data.binner import Binner
from jaxboost.data.features import MAX_LEVELS, CategoryFeature, Feature, NumberFeature, TimeFeature
from jaxboost.kernels.interface import N_BINS

_TIME_TYPES = [f"{kind}64[{unit}]" for kind in ("datetime", "timedelta") for unit in ("us", "ns")]


def describe_binner(binner: Binner) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The entries of a model file's header, and its arrays, that hold `binner`."""
    features = [_describe(feature) for feature in binner.features]
    edges = {f"edges/{i}": f.edges for i, f in enumerate(binner.features) if not isinstance(f, CategoryFeature)}
    return {"names": binner.names, "max_bin": binner.max_bin, "features": features}, edges


def restore_binner(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Binner:
    """The binner in a model file of any version, which `header["version"]` gives."""
    features = tuple(_restore(entry, arrays.get(f"edges/{i}")) for i, entry in enumerate(header["features"]))
    names = None if header["names"] is None else tuple(map(str, header["names"]))
    _require(0 < len(features) <= limits.MAX_COLUMNS, "the number of features")
    _require(names is None or len(set(names)) == len(names) == len(features), "the features' names")
    return Binner(features, names, int(header["max_bin"]))


def describe_encoding(binner: Binner, names: Sequence[str]) -> list[dict[str, Any]]:
    """How to encode each column of an exported model's input."""
    entries = [{"name": name} | _describe(feature) for name, feature in zip(names, binner.features, strict=True)]
    for entry, feature in zip(entries, binner.features, strict=True):
        if isinstance(feature, CategoryFeature):
            codes = encoding.level_codes(feature)
            entry["levels"] = [level for level in feature.levels if level is not None]
            entry["codes"] = codes[~np.isnan(codes)].astype(int).tolist()
    return entries


def _describe(feature: Feature) -> dict[str, Any]:
    if isinstance(feature, CategoryFeature):
        return {"kind": "category", "levels": feature.levels}
    if isinstance(feature, TimeFeature):
        return {"kind": "time", "dtype": feature.dtype, "zoned": feature.zoned}
    return {"kind": "number"}


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} cannot be right")


def _restore(entry: dict[str, Any], edges: Any) -> Feature:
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
