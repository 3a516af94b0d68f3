"""Export to ONNX: any added columns, one `TreeEnsemble`, then the start, any domain or offset, and the inverse link."""

import json
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from jaxboost import limits
from jaxboost.data import encoding
from jaxboost.data.added import AddedColumns
from jaxboost.data.binner import Binner
from jaxboost.io.exporting import Export, check_feature
from jaxboost.io.onnx_graph import Graph
from jaxboost.io.saved_features import describe_encoding
from jaxboost.prediction.predictor import Predictor

_OPSETS, _IR_VERSION = {"": 21, "ai.onnx.ml": 5}, 10
_AT_MOST, _MEMBER = 0, 6  # TreeEnsemble's modes
_IN_PLACE_OF_ZERO = -1
MAX_NODES = 2**25  # keeps a file within Protocol Buffers' 2 GiB


def to_onnx(model: Predictor, dtype: DTypeLike, link: bool, offset: bool) -> onnx.ModelProto:
    """See `Model.to_onnx`."""
    export = Export(model.widened, dtype)
    graph, row_shape = Graph(export.dtype), (model.n_outputs,) * (model.n_outputs > 1)
    inputs = [graph.describe("X", (model.n_features,))]
    tested = _tested_input(graph, export, "X" if model.added is None else _widened(graph, model.added, model.binner))
    sums = graph.add("TreeEnsemble", tested, domain="ai.onnx.ml", **_ensemble(export))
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
    outputs = [graph.describe(name, shape, kind) for name, (_, shape, kind) in results.items()]
    proto = helper.make_model(
        helper.make_graph(graph.nodes, "jaxboost", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="jaxboost",
    )
    helper.set_model_props(proto, {"features": json.dumps(describe_encoding(model.binner, model.feature_names))})
    return proto


def _widened(graph: Graph, added: AddedColumns, binner: Binner) -> str:
    """X and then the added columns, which are worked out in float32 whatever the graph's type."""
    features = np.unique(binner.source[added.inputs])
    for index in features.tolist():
        check_feature(binner.features[index], binner.feature_names[index], graph.dtype)
    read = Binner(tuple(binner.features[index] for index in features.tolist()), None, binner.max_bin)
    places = np.searchsorted(np.flatnonzero(np.isin(binner.source, features)), added.inputs)

    def bins_of(row: Any) -> Any:
        return encoding.bin_matrix(read, row.astype(graph.dtype)[None])[0, places].astype(np.int32)

    def values_of(bins: Any) -> Any:
        return added.values_from_inputs(bins.astype(np.int32)[None])[0]

    bins = graph.translate(bins_of, graph.add("Gather", "X", features, axis=1), features.shape, "bins")["bins"][0]
    with graph.in_float32():
        values = graph.translate(values_of, bins, places.shape, "values")["values"][0]
    return graph.add("Concat", "X", graph.cast(values, graph.dtype), axis=1)


def _tested_input(graph: Graph, export: Export, rows: str) -> str:
    """`rows`, with code 0 and another swapped in categorical columns: onnx's reference evaluator ends a set at a 0."""
    splits = export.splits
    in_sets = np.isin(np.arange(export.model.n_features), splits.feature[splits.categorical & export.nodes.is_split])
    tested = rows
    if in_sets.any():
        for old, new in np.array([(0, _IN_PLACE_OF_ZERO), (_IN_PLACE_OF_ZERO, 0)], float):
            is_old = graph.add("Equal", rows, np.where(in_sets, old, np.nan))
            tested = graph.add("Where", is_old, new, tested)
    return tested


def _numbers(export: Export) -> np.ndarray:
    """Each node's number among the splits, or among the leaves.

    Splits go depth first, with the side that passes first. ONNX Runtime gives sets to splits in the order of their
    numbers and the reference evaluator in the order that it visits them, so only this order suits both.
    """
    nodes, yes, no = export.nodes, export.splits.yes, export.splits.no
    levels = [level[nodes.is_split[level]] for level in nodes.levels]
    n_splits = nodes.is_split.astype(np.int64)  # in each node's subtree
    for level in levels[::-1]:
        n_splits[level] += n_splits[yes[level]] + n_splits[no[level]]
    number = np.cumsum(nodes.is_split) - 1  # already right for the roots
    for level in levels:
        number[yes[level]] = number[level] + 1
        number[no[level]] = number[level] + 1 + n_splits[yes[level]]
    return np.where(nodes.is_split, number, np.cumsum(~nodes.is_split) - 1)


def _ensemble(export: Export) -> dict[str, Any]:
    """The operator's attributes. Its leaves add to one output each, so a tree of vector leaves is repeated."""
    nodes, splits, n_copies = export.nodes, export.splits, export.nodes.outputs_per_tree
    number = _numbers(export)
    inner, leaves = np.flatnonzero(nodes.is_split), np.flatnonzero(~nodes.is_split)
    inner = inner[np.argsort(number[inner])]
    members = {node: export.codes(node) for node in inner[splits.categorical[inner]].tolist()}
    limits.require("Nodes and listed levels", n_copies * (len(nodes) + sum(map(len, members.values()))), MAX_NODES)

    # A set cannot be empty. No code is at most -inf, so that test stands in for one.
    modes = np.array([_MEMBER if len(members.get(node, ())) else _AT_MOST for node in inner.tolist()], np.uint8)
    thresholds = np.where(splits.categorical, -np.inf, export.threshold)[inner]
    sets = [
        np.append(np.where(codes == 0, _IN_PLACE_OF_ZERO, codes), np.nan) for codes in members.values() if len(codes)
    ]

    # A tree must have a split, so each output gets one last tree, whose two leaves both hold the sum of the trees
    # that have none. It is also the one tree of a model with no rounds.
    # The two leaves are distinct, because runtimes disagree on a root that has one leaf on both sides.
    roots, outputs = nodes.roots[:-1], np.arange(nodes.n_outputs)
    unsplit = roots[~nodes.is_split[roots]]
    constant = nodes.sum_by_output(unsplit, np.ones((1, len(unsplit))))[0]
    copies = np.arange(n_copies)[:, None]
    last_roots, last_leaves = n_copies * len(inner) + outputs, n_copies * len(leaves) + 2 * outputs

    def of_splits(own: np.ndarray, last: np.ndarray | int) -> np.ndarray:
        return np.append(np.broadcast_to(own, (n_copies, own.shape[-1])), np.broadcast_to(last, len(outputs)))

    def of_leaves(own: np.ndarray, last: np.ndarray) -> np.ndarray:
        return np.append(own, last.repeat(2))

    def links(side: str, child: np.ndarray, last: np.ndarray) -> dict[str, list[int]]:
        is_leaf = ~nodes.is_split[child]
        numbers = number[child] + copies * np.where(is_leaf, len(leaves), len(inner))
        return {
            f"nodes_{side}nodeids": of_splits(numbers, last).tolist(),
            f"nodes_{side}leafs": of_splits(is_leaf, 1).astype(int).tolist(),
        }

    def tensor(values: np.ndarray, dtype: DTypeLike = export.dtype) -> onnx.TensorProto:
        return numpy_helper.from_array(values.astype(dtype))

    split_roots = roots[nodes.is_split[roots]]
    firsts = number[split_roots] + copies * len(inner)
    return {
        "n_targets": len(outputs),
        "tree_roots": of_splits(firsts, last_roots).tolist(),
        "nodes_featureids": of_splits(splits.feature[inner], 0).tolist(),
        "nodes_modes": tensor(of_splits(modes, _AT_MOST), np.uint8),
        "nodes_splits": tensor(of_splits(thresholds, 0)),
        "nodes_missing_value_tracks_true": of_splits(splits.missing_passes[inner], 0).astype(int).tolist(),
        **links("true", splits.yes[inner], last_leaves),
        **links("false", splits.no[inner], last_leaves + 1),
        "leaf_targetids": of_leaves(nodes.first_output[leaves] + copies, outputs).tolist(),
        "leaf_weights": tensor(of_leaves(export.value[leaves].T, constant)),
        **({"membership_values": tensor(np.concatenate(sets * n_copies))} if sets else {}),
    }
