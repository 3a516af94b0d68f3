"""A model's features as plain values: in its file (docs/model-format.md) and in exports (docs/deployment.md)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxboost import limits
from jaxboost.data import encoding
from jaxboost.data.binner import Binner
from jaxboost.data.features import MAX_LEVELS, CategoryFeature, Feature, NumberFeature, TimeFeature
from jaxboost.data.levels import UNSEEN, LevelFinder, fold, with_whole_ends
from jaxboost.kernels.interface import N_BINS

_TIME_TYPES = [f"{kind}64[{unit}]" for kind in ("datetime", "timedelta") for unit in ("us", "ns")]
_MOST_ARRAYS = 2000  # of edges; a member of a zip takes 50 microseconds to write or read, so more are packed in one


def describe_binner(binner: Binner) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The entries of a model file's header, and its arrays, that hold `binner`."""
    features = [_describe(feature) | _flags(feature) for feature in binner.features]
    edges = {f"edges/{i}": f.edges for i, f in enumerate(binner.features) if not isinstance(f, CategoryFeature)}
    if len(edges) > _MOST_ARRAYS:
        floats = {name: values for name, values in edges.items() if values.dtype == np.float64}
        counts = [len(floats.get(f"edges/{index}", ())) for index in range(len(features))]
        edges = {name: values for name, values in edges.items() if name not in floats}
        edges |= {"edges": np.concatenate([np.empty(0), *floats.values()]), "edge_counts": np.array(counts, np.uint8)}
    header = {"names": binner.names, "numbering": binner.numbering, "max_bin": binner.max_bin, "features": features}
    return header, edges


def restore_binner(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Binner:
    """The binner in a model file of any version, which `header["version"]` gives."""
    entries = header["features"]
    if header["version"] == 1:
        entries = [entry | {"legacy": True} for entry in entries]
    packed: list[Any] = [None] * len(entries)
    if "edges" in arrays:
        counts = arrays["edge_counts"]
        _require(counts.shape == (len(entries),) and counts.sum() == len(arrays["edges"]), "the counts of edges")
        packed = np.split(arrays["edges"], counts.cumsum(dtype=np.int64)[:-1])
    features = tuple(restore_feature(entry, arrays.get(f"edges/{i}", packed[i])) for i, entry in enumerate(entries))
    _require(0 < len(features) <= limits.MAX_COLUMNS, "the number of features")
    names, numbering = (_restore_keys(keys, len(features)) for keys in (header["names"], header.get("numbering")))
    return Binner(features, names, int(header["max_bin"]), numbering)


def describe_encoding(binner: Binner, names: Sequence[str]) -> list[dict[str, Any]]:
    """How to encode each column of an exported model's input."""
    entries = []
    for name, feature in zip(binner.keys or names, binner.features, strict=True):
        codes = _describe_codes(feature) if isinstance(feature, CategoryFeature) else {}
        entries.append({"name": name} | _describe(feature) | codes)
    return entries


def _describe_codes(feature: CategoryFeature) -> dict[str, Any]:
    pairs = zip(feature.levels, encoding.level_codes(feature).tolist(), strict=True)
    codes = {level: int(code) for level, code in pairs if level is not None}
    texts = {level: code for level, code in codes.items() if isinstance(level, str)}
    folded = {with_whole_ends(text): code for text, code in texts.items() if with_whole_ends(text) != text}
    if isinstance(finder := feature.finder, LevelFinder):
        folded |= {fold(text): code for text, code in texts.items() if finder.find_alike(text) != UNSEEN}
    return {"levels": list(codes), "codes": list(codes.values()), "folded": folded}


def _describe(feature: Feature) -> dict[str, Any]:
    if isinstance(feature, CategoryFeature):
        return {"kind": "category", "levels": feature.levels}
    if isinstance(feature, TimeFeature):
        return {"kind": "time", "dtype": feature.dtype, "zoned": feature.zoned}
    return {"kind": "time_of_day" if feature.time_of_day else "number"}


def _flags(feature: Feature) -> dict[str, bool]:
    return {flag: True for flag in ("identifiers", "legacy") if getattr(feature, flag, False)}


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} cannot be right")


def _restore_keys(saved: list[str] | None, n_features: int) -> tuple[str, ...] | None:
    if saved is None:
        return None
    keys = tuple(map(str, saved))
    _require(len(set(keys)) == len(keys) == n_features, "the features' names")
    return keys


def restore_feature(entry: dict[str, Any], edges: Any) -> Feature:
    legacy = bool(entry.get("legacy"))
    if entry["kind"] == "category":
        levels = tuple(entry["levels"])
        plain = all(level is None or isinstance(level, str | int | float) for level in levels)
        _require(plain and len(set(levels)) == len(levels) <= MAX_LEVELS, "a feature's categories")
        return CategoryFeature(levels, bool(entry.get("identifiers")), legacy)
    ordered = edges.ndim == 1 and len(edges) <= N_BINS - 2 and (edges == edges).all() and (edges[1:] > edges[:-1]).all()
    _require(ordered and edges.dtype in (np.float64, np.int64, np.uint64), "a feature's edges")
    if entry["kind"] in ("number", "time_of_day"):
        return NumberFeature(edges, entry["kind"] == "time_of_day", legacy)
    _require(entry["kind"] == "time" and entry["dtype"] in _TIME_TYPES and edges.dtype == np.int64, "a feature's type")
    return TimeFeature(edges, entry["dtype"], bool(entry["zoned"]))
