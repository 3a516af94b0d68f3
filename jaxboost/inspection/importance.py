"""How much the trees rely on each feature."""

import numpy as np

from jaxboost.inspection.names import position_of_output
from jaxboost.prediction.predictor import Predictor
from jaxboost.trees.nodes import Nodes

KINDS = "influence", "gain", "splits"


def importances(model: Predictor, kind: str, output: int | str | None) -> np.ndarray:
    """See `Model.importances`."""
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, not {kind!r}.")
    nodes = model.nodes
    splits = np.flatnonzero(nodes.is_split)
    tree, feature = nodes.tree[splits], model.widened.binner.source[nodes.column[splits]]
    shares = _shares_of_outputs(nodes)
    if output is not None:
        if shares.shape[1] < model.n_outputs:
            raise ValueError("This model's outputs share their trees, so importances are for all of them together.")
        shares = shares[:, [position_of_output(model, output)]]
    n_own, n_all = model.n_features, model.widened.n_features
    owed = np.zeros((0, n_own)) if model.added is None else model.added.shares(model.binner)
    if kind == "splits":
        counts = np.bincount(feature[shares.any(1)[tree]], minlength=n_all).astype(np.int64)
        return counts[:n_own] + counts[n_own:] @ (owed > 0)
    gains = nodes.gain[splits].clip(0, np.finfo(np.float32).max)
    totals = np.stack([np.bincount(feature, gains * share[tree], n_all) for share in shares.T])
    totals = totals[:, :n_own] + totals[:, n_own:] @ owed
    if kind == "gain":
        return totals.sum(0) / (totals.sum() or 1)
    influence = np.sqrt(totals).mean(0)
    return influence / (influence.max() or 1) * 100


def _shares_of_outputs(nodes: Nodes) -> np.ndarray:
    """How each tree's gain is divided among the outputs, (trees, outputs); (trees, 1) if they share their trees.

    A tree that moves several outputs along a direction is divided by its squared move in each. That is taken as a
    share of all the trees' squared moves in the same output, so that the outputs' units do not matter.
    """
    places = nodes.place_in_round[nodes.roots[:-1]]
    own = np.eye(nodes.trees_per_round)[places]
    if nodes.trees_per_round == 1 or nodes.outputs_per_tree == 1:
        return own
    leaves, moves = np.flatnonzero(~nodes.is_split), np.zeros(own.shape)
    roots = nodes.roots[nodes.tree[leaves]]
    chance = nodes.weight[leaves] / np.maximum(nodes.weight[roots], np.finfo(float).tiny)
    np.add.at(moves, nodes.tree[leaves], chance[:, None] * nodes.value[leaves] ** 2)
    moves /= np.where(moves.any(0), moves.sum(0), 1)
    return np.divide(moves, moves.sum(1, keepdims=True), out=own, where=moves.any(1, keepdims=True))
