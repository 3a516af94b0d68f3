"""How much the trees rely on each feature."""

import numpy as np

from jaxboost.model.model import Model

KINDS = "influence", "gain", "splits"


def importances(model: Model, kind: str, output: int | None) -> np.ndarray:
    """See `Model.importances`."""
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, not {kind!r}.")
    nodes = model.nodes
    splits = np.flatnonzero(nodes.is_split)
    totals = np.zeros((nodes.trees_per_round, model.n_features))
    cells = nodes.first_output[splits], model.binner.source[nodes.column[splits]]
    np.add.at(totals, cells, 1 if kind == "splits" else nodes.gain[splits].clip(0, np.finfo(np.float32).max))
    if output is not None:
        if nodes.outputs_per_tree > 1:
            raise ValueError("This model's outputs share their trees, so importances are for all of them together.")
        totals = totals[[checked_index(output, model.n_outputs, "output")]]
    if kind == "splits":
        return totals.sum(0).astype(np.int64)
    if kind == "gain":
        return totals.sum(0) / (totals.sum() or 1)
    influence = np.sqrt(totals).mean(0)
    return influence / (influence.max() or 1) * 100


def checked_index(index: int, size: int, argument: str) -> int:
    """`index` as a position among `size` things. Negative ones count from the end."""
    if not isinstance(index, int | np.integer) or not -size <= index < size:
        raise ValueError(f"{argument} must be an integer below {size}, the model's number of them, not {index!r}.")
    return int(index) % size
