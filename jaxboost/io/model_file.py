"""Writing and reading a model's file. docs/model-format.md describes it."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxboost.io.archive import read_archive, write_archive
from jaxboost.io.saved_added import describe_added, restore_added
from jaxboost.io.saved_classes import describe_classes, restore_classes
from jaxboost.io.saved_features import describe_binner, restore_binner
from jaxboost.io.saved_loss import describe_loss, restore_loss
from jaxboost.kernels.interface import Structure
from jaxboost.objective.outputs import output_count, output_names
from jaxboost.prediction.predictor import LINKS, Predictor, refuse_traced
from jaxboost.trees.forest import Forest

FORMAT, VERSION = "jaxboost model", 2
_TREE_TYPES = {"children": np.int32, "column": np.int32, "left_bins": np.uint8, "gain": np.float32, "count": np.int32}
_FLOAT_ARRAYS = "values", "start", "directions", "weight", "domain"
_MONOTONE, _INTERACTION = "monotone_constraints", "interaction_constraints"


def write_model(model: Predictor, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path`, unless `read_model` would refuse it."""
    refuse_traced("save", model.forest.is_traced)
    forest = model.forest
    named = forest.trees._asdict() | {name: getattr(forest, name) for name in _FLOAT_ARRAYS}
    arrays = {name: np.asarray(array) for name, array in named.items() if array is not None}
    if model.bounds is not None:
        arrays["bounds"] = np.asarray(model.bounds, np.float64)
    _read_forest(arrays, len(model.widened.binner.source))
    _read_bounds(arrays, model.n_outputs)
    binner, edges = describe_binner(model.binner)
    loss, leaves = describe_loss(model.loss)
    added, formulas = describe_added(model.added)
    arrays |= edges | formulas
    arrays |= {f"loss/{index}": leaf for index, leaf in enumerate(leaves)}
    arrays |= {f"history/{index}": np.asarray(curve) for index, curve in enumerate(model.history.values())}
    header = {
        "format": FORMAT,
        "version": VERSION,
        **binner,
        "added": added,
        "loss": loss | {"output_names": output_names(model.loss)},
        "link": model.link,
        "classes": describe_classes(model.classes),
        "constraints": _plain_constraints(model.constraints, model.n_features, model.n_outputs),
        "settings": {name: v for name, v in model.settings.items() if v is None or isinstance(v, str | int | float)},
        "history": list(model.history),
    }
    write_archive(path, header, arrays)


def read_model(path: str | os.PathLike[str], loss: Any) -> dict[str, Any]:
    """The fields of the model in a file of any version, with the code of `loss` if that is not None."""
    header, arrays = read_archive(path, FORMAT, VERSION)
    try:
        binner = restore_binner(header, arrays)
        added = restore_added(header.get("added"), arrays, len(binner.source))
        forest = _read_forest(arrays, len(binner.source) + len(added or ()))
        history = {str(name): arrays[f"history/{index}"] for index, name in enumerate(header["history"])}
        _require(all(curve.shape == (forest.n_rounds,) for curve in history.values()), "the history's length")
        _require(header["link"] in (None, *LINKS), "the link")
        leaves = [arrays[f"loss/{index}"] for index in range(len(header["loss"]["leaves"]))]
        saved_loss = restore_loss(header["loss"], leaves, None)
        _require(output_count(saved_loss) in (None, forest.n_outputs), "the loss's number of outputs")
        fields = {
            "forest": forest,
            "history": history,
            "binner": binner,
            "added": added,
            "link": header["link"],
            "settings": dict(header["settings"]),
            "bounds": _read_bounds(arrays, forest.n_outputs),
            "classes": restore_classes(header.get("classes")),
            "constraints": _plain_constraints(header.get("constraints", {}), len(binner.features), forest.n_outputs),
        }
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{os.fspath(path)} is an inconsistent model file: {error}") from error
    if loss is None:
        return fields | {"loss": saved_loss}
    loss = restore_loss(header["loss"], leaves, loss)
    if output_count(loss) not in (None, forest.n_outputs):
        raise TypeError(f"The model has {forest.n_outputs} outputs, and the loss given has {output_count(loss)}.")
    return fields | {"loss": loss}


def _require(holds: bool | np.bool_, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} cannot be right")


def _read_forest(arrays: dict[str, np.ndarray], n_columns: int) -> Forest:
    """The forest, which in a file must also have the documented types and finite values."""
    floats = {name: arrays[name] for name in _FLOAT_ARRAYS if name in arrays}
    forest = Forest(Structure._make(arrays[name] for name in Structure._fields), **floats)
    for name, dtype in _TREE_TYPES.items():
        _require(arrays[name].dtype == dtype, f"the type of {name}")
    for name, array in floats.items():
        _require(array.dtype in (np.float32, np.float64), f"the type of {name}")
    forest.validate(n_columns)
    finite = all(np.isfinite(array).all() for name, array in floats.items() if name != "domain")
    _require(finite, "a leaf value, weight or direction, or the start,")
    return forest


def _read_bounds(arrays: dict[str, np.ndarray], n_outputs: int) -> np.ndarray | None:
    if (bounds := arrays.get("bounds")) is not None:
        _require(bounds.shape == (2, n_outputs) and bounds.dtype == np.float64, "the shape or type of bounds")
        _require((bounds[0] <= bounds[1]).all(), "the order of the bounds")
    return bounds


def _plain_constraints(constraints: Mapping[str, Any], n_features: int, n_outputs: int) -> dict[str, Any]:
    """`Model.constraints`, checked, as lists of Python integers."""
    _require(constraints.keys() <= {_MONOTONE, _INTERACTION}, "a name in the constraints")
    plain: dict[str, Any] = dict.fromkeys(constraints)
    if (signs := constraints.get(_MONOTONE)) is not None:
        if isinstance(signs, Mapping):
            _require(all(position in range(n_features) for position in signs), "a monotone constraint's position")
            signs = [signs.get(position, 0) for position in range(n_features)]
        fitting = all(np.shape(sign) in ((), (n_outputs,)) and set(np.ravel(sign)) <= {-1, 0, 1} for sign in signs)
        _require(fitting and len(signs) == n_features, "the monotone constraints")
        plain[_MONOTONE] = [np.asarray(sign, int).tolist() for sign in signs]
    if (groups := constraints.get(_INTERACTION)) is not None:
        fitting = all(position in range(n_features) for group in groups for position in group)
        _require(fitting, "the interaction constraints")
        plain[_INTERACTION] = [[int(position) for position in group] for group in groups]
    return plain
