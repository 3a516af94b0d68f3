"""Trees as a data frame."""

from collections.abc import Callable
from typing import Any

import narwhals as nw
import numpy as np

from jaxboost.inspection.names import names_of_outputs
from jaxboost.inspection.splits import Splits
from jaxboost.prediction.predictor import Predictor

BACKENDS = "pandas", "polars", "pyarrow"


def trees_to_dataframe(model: Predictor, backend: str) -> Any:
    """See `Model.trees_to_dataframe`. docs/interpretation.md describes the columns."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}.")
    nodes, splits, names = model.nodes, Splits.of(model), model.feature_names
    root, is_split = nodes.roots[nodes.tree], nodes.is_split

    def link(target: np.ndarray) -> np.ndarray:
        return np.where(is_split, target - root, -1)

    def of_splits(describe: Callable[[int], object], chosen: np.ndarray = is_split) -> list[object]:
        return [describe(node) if wanted else None for node, wanted in enumerate(chosen)]

    columns = {
        "round": nodes.round,
        **({"output": nodes.place_in_round} if nodes.trees_per_round > 1 else {}),
        "node": np.arange(len(nodes)) - root,
        "depth": nodes.depth,
        "parent": np.where(nodes.parent < 0, -1, nodes.parent - root),
        "leaf": nodes.leaf,
        "feature": of_splits(lambda node: names[splits.feature[node]]),
        "condition": of_splits(splits.condition),
        "threshold": np.where(is_split & ~splits.categorical, splits.threshold, np.nan),
        "categories": of_splits(lambda node: list(map(str, splits.levels(node))), is_split & splits.categorical),
        "yes": link(splits.yes),
        "no": link(splits.no),
        "missing": link(np.where(splits.missing_passes, splits.yes, splits.no)),
        "gain": np.where(is_split, nodes.gain, np.nan),
        "count": nodes.count,
        **({} if model.forest.weight is None else {"weight": nodes.weight}),
    }
    if "output" in columns and (output_names := names_of_outputs(model)):
        columns["output_name"] = [output_names[output] for output in nodes.place_in_round]
    values = {"value": nodes.own_value[:, 0]} if nodes.own_value.shape[1] == 1 else {}
    if nodes.outputs_per_tree > 1:
        values |= {f"value_{output}": each for output, each in enumerate(nodes.value.T)}
    return nw.from_dict(columns | values, backend=backend).to_native()  # type: ignore[arg-type]
