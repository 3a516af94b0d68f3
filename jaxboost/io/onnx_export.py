"""Export to ONNX: one `TreeEnsemble` operator, then the start, any offset and the inverse link."""

import json
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxboost import limits
from jaxboost.io.exporting import Export
from jaxboost.io.onnx_graph import Graph
from jaxboost.io.saved_features import describe_encoding
from jaxboost.prediction.predictor import Predictor

_OPSETS, _IR_VERSION = {"": 21, "ai.onnx.ml": 5}, 10
_AT_MOST, _MEMBER = 0, 6  # TreeEnsemble's modes
MAX_NODES = 2**25  # keeps a file within Protocol Buffers' 2 GiB


def to_onnx(model: Predictor, dtype: Any, link: bool, offset: bool) -> onnx.ModelProto:
    """See `Model.to_onnx`."""
    export = Export(model, dtype)
    graph, row_shape = Graph(export.dtype), (model.n_outputs,) * (model.n_outputs > 1)
    inputs = [graph.describe("X", (model.n_features,))]
    sums = graph.add("TreeEnsemble", "X", domain="ai.onnx.ml", **_ensemble(export))
    raw = graph.add("Add", sums, export.start)
    if model.forest.domain is not None:
        raw = graph.translate(model.forest.link, raw, (model.n_outputs,), "raw")["raw"][0]
    raw = graph.reshape(raw, row_shape)
    if offset:
        inputs.append(graph.describe("offset", row_shape))
        raw = graph.add("Add", raw, "offset")
    results = {"raw": (raw, row_shape, export.dtype)}
    if link:
        results = graph.translate(export.inverse_link() or (lambda raw: raw), raw, row_shape, "prediction") | results
    for name, (value, _, _) in results.items():
        graph.nodes.append(helper.make_node("Identity", [value], [name]))
    outputs = [graph.describe(name, *kind) for name, (_, *kind) in results.items()]
    proto = helper.make_model(
        helper.make_graph(graph.nodes, "jaxboost", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="jaxboost",
    )
    helper.set_model_props(proto, {"features": json.dumps(describe_encoding(model.binner, model.feature_names))})
    return proto


def _ensemble(export: Export) -> dict[str, Any]:
    """The operator's attributes. Its leaves add to one output each, so a tree of vector leaves is repeated."""
    nodes, splits, n_copies = export.nodes, export.splits, export.nodes.outputs_per_tree
    inner, leaves = np.flatnonzero(nodes.is_split), np.flatnonzero(~nodes.is_split)
    members = {node: export.codes(node) for node in inner[splits.categorical[inner]].tolist()}
    limits.require("Nodes and listed levels", n_copies * (len(nodes) + sum(map(len, members.values()))), MAX_NODES)

    # A set cannot be empty. No code is at most -inf, so that test stands in for one.
    modes = np.array([_MEMBER if len(members.get(node, ())) else _AT_MOST for node in inner.tolist()], np.uint8)
    thresholds = np.where(splits.categorical, -np.inf, export.threshold)[inner]
    sets = [np.append(codes, np.nan) for codes in members.values() if len(codes)]

    # Splits and leaves are numbered apart. A last tree, whose split leads to one last leaf either way, holds the
    # values of all the trees that have no split; it also gives a model with no rounds its one required tree.
    number = np.where(nodes.is_split, np.cumsum(nodes.is_split), np.cumsum(~nodes.is_split)) - 1
    roots, n_outputs = nodes.roots[:-1], nodes.n_outputs
    stumps = roots[~nodes.is_split[roots]]
    constant = nodes.sum_by_output(stumps, np.ones((1, len(stumps))))[0]
    copies, extra = np.arange(n_copies)[:, None], np.arange(n_outputs)

    def repeated(own: np.ndarray, last: Any) -> np.ndarray:
        return np.append(np.broadcast_to(own, (n_copies, own.shape[-1])), np.broadcast_to(last, n_outputs))

    def links(side: str, child: np.ndarray) -> dict[str, Any]:
        is_leaf = ~nodes.is_split[child]
        numbers = number[child] + copies * np.where(is_leaf, len(leaves), len(inner))
        return {
            f"nodes_{side}nodeids": repeated(numbers, n_copies * len(leaves) + extra).tolist(),
            f"nodes_{side}leafs": repeated(is_leaf, 1).astype(int).tolist(),
        }

    def tensor(values: np.ndarray, dtype: Any = export.dtype) -> onnx.TensorProto:
        return numpy_helper.from_array(values.astype(dtype))

    firsts = number[roots[nodes.is_split[roots]]] + copies * len(inner)
    return {
        "n_targets": n_outputs,
        "tree_roots": repeated(firsts, n_copies * len(inner) + extra).tolist(),
        "nodes_featureids": repeated(splits.feature[inner], 0).tolist(),
        "nodes_modes": tensor(repeated(modes, _AT_MOST), np.uint8),
        "nodes_splits": tensor(repeated(thresholds, 0)),
        "nodes_missing_value_tracks_true": repeated(splits.missing_passes[inner], 0).astype(int).tolist(),
        **links("true", splits.yes[inner]),
        **links("false", splits.no[inner]),
        "leaf_targetids": repeated(nodes.first_output[leaves] + copies, extra).tolist(),
        "leaf_weights": tensor(repeated(export.value[leaves].T, constant)),
        **({"membership_values": tensor(np.concatenate(sets * n_copies))} if sets else {}),
    }
