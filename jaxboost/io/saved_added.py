"""A model's added columns as plain values, in its file. docs/model-format.md describes them."""

import dataclasses
from typing import Any

import numpy as np

from jaxboost.data.added import AddedColumns, Crosses, Formula, Projections, Similarities, Statistics
from jaxboost.data.features import NumberFeature
from jaxboost.io.saved_features import restore_feature
from jaxboost.kernels.interface import N_BINS

_KINDS = {kind.__name__.lower(): kind for kind in (Crosses, Projections, Similarities, Statistics)}
_FLOATS = "shares", "unit", "entries"


def describe_added(added: AddedColumns | None) -> tuple[dict[str, Any] | None, dict[str, np.ndarray]]:
    """The entry in a model file's header, and the arrays."""
    if added is None:
        return None, {}
    arrays = {f"added/edges/{index}": feature.edges for index, feature in enumerate(added.features)}
    for index, formula in enumerate(added.formulas):
        arrays |= {f"added/{index}/{name}": array for name, array in vars(formula).items()}
    return {"names": added.names, "formulas": [type(each).__name__.lower() for each in added.formulas]}, arrays


def restore_added(entry: dict[str, Any] | None, arrays: dict[str, np.ndarray], n_columns: int) -> AddedColumns | None:
    """The inverse, for a binner of `n_columns` binned columns."""
    if entry is None:
        return None
    formulas = []
    for index, kind in enumerate(_KINDS[name] for name in entry["formulas"]):
        formulas.append(kind(**{each.name: arrays[f"added/{index}/{each.name}"] for each in dataclasses.fields(kind)}))
    edges = [arrays[f"added/edges/{index}"] for index in range(len(entry["names"]))]
    features = tuple(NumberFeature(restore_feature({"kind": "number"}, each).edges) for each in edges)  # type: ignore[union-attr]
    is_whole = sum(len(formula.shares) for formula in formulas) == len(features) > 0
    if not (is_whole and all(_is_sound(formula, n_columns) for formula in formulas)):
        raise ValueError("the added columns cannot be right")
    return AddedColumns(tuple(formulas), tuple(map(str, entry["names"])), features)


def _is_sound(formula: Formula, n_columns: int) -> bool:
    """Arrays that do not suit each other raise an error in the trial on one row."""
    floats = (*_FLOATS, "table") if isinstance(formula, Crosses) else _FLOATS
    if any(array.dtype != (np.float32 if name in floats else np.int32) for name, array in vars(formula).items()):
        return False
    n_added, n_inputs = formula.shares.shape
    if formula.columns.shape != (n_inputs,) or formula.table.shape != (n_inputs, N_BINS):
        return False
    if isinstance(formula, Crosses) and 2 * n_added != 3 * n_inputs * (n_inputs - 1):
        return False
    in_range = ((formula.columns >= 0) & (formula.columns < n_columns)).all()
    return bool(in_range) and formula.values(np.zeros((1, n_inputs), np.uint8)).shape == (1, n_added)
