"""Export to Treelite, which its own predictor, TL2cgen and FIL run."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

from jaxboost.io.exporting import WITHOUT_LINK, Export
from jaxboost.io.saved_features import describe_encoding
from jaxboost.model.model import Model

# Treelite's inverse links. All but softmax act on each output alone.
_POSTPROCESSORS: list[tuple[PostProcessorFunc, Callable[[Any], Any]]] = [
    (PostProcessorFunc("identity"), lambda raw: raw),
    (PostProcessorFunc("sigmoid"), jax.nn.sigmoid),
    (PostProcessorFunc("sigmoid", sigmoid_alpha=2.0), lambda raw: jax.nn.sigmoid(2 * raw)),
    (PostProcessorFunc("softmax"), jax.nn.softmax),
    (PostProcessorFunc("exponential"), jnp.exp),
    (PostProcessorFunc("logarithm_one_plus_exp"), jax.nn.softplus),
    (PostProcessorFunc("hinge"), lambda raw: jnp.where(raw > 0, 1.0, 0.0)),
]
_N_PROBES = 2048


def to_treelite(model: Model, dtype: Any, link: bool) -> Any:
    """See `Model.to_treelite`."""
    export = Export(model, dtype)
    nodes, splits, n_outputs = export.nodes, export.splits, model.n_outputs
    postprocessor = _postprocessor(export) if link else PostProcessorFunc("identity")
    shared = nodes.outputs_per_tree > 1
    own = [-1] * nodes.n_trees if shared else nodes.first_output[nodes.roots[:-1]].tolist()
    if postprocessor.name == "softmax":  # it acts across classes; other outputs are targets of one class each
        task, classes, leaf_shape = "kMultiClf", [n_outputs], (1, nodes.outputs_per_tree)
        annotation = TreeAnnotation(nodes.n_trees, [0] * nodes.n_trees, own)
    else:
        task = "kBinaryClf" if postprocessor.name == "sigmoid" else "kRegressor"
        classes, leaf_shape = [1] * n_outputs, (nodes.outputs_per_tree, 1)
        annotation = TreeAnnotation(nodes.n_trees, own, [0] * nodes.n_trees)
    builder = ModelBuilder(
        threshold_type=export.dtype.name,
        leaf_output_type=export.dtype.name,
        metadata=Metadata(model.n_features, task, False, len(classes), classes, leaf_shape),
        tree_annotation=annotation,
        postprocessor=postprocessor,
        base_scores=export.start.tolist(),
        attributes={"features": describe_encoding(model.binner, model.feature_names)},
    )
    for root, end in zip(nodes.roots[:-1].tolist(), nodes.roots[1:].tolist(), strict=True):
        builder.start_tree()
        for node in range(root, end):
            builder.start_node(node - root)
            if nodes.is_split[node]:
                feature = int(splits.feature[node])
                links = {
                    "default_left": bool(splits.missing_passes[node]),
                    "left_child_key": int(splits.yes[node]) - root,
                    "right_child_key": int(splits.no[node]) - root,
                }
                if splits.categorical[node]:
                    codes = export.codes(node).tolist()
                    builder.categorical_test(feature, category_list=codes, category_list_right_child=False, **links)
                else:
                    builder.numerical_test(feature, float(export.threshold[node]), opname="<=", **links)
                builder.gain(float(nodes.gain[node]))
            else:
                builder.leaf(export.value[node].tolist() if shared else float(export.value[node, 0]))
            builder.data_count(int(nodes.count[node]))
            builder.end_node()
        builder.end_tree()
    return builder.commit()


def _postprocessor(export: Export) -> PostProcessorFunc:
    """The postprocessor that agrees with the inverse link across all the scores that the trees can add up to."""
    model = export.model
    if export.inverse_link() is None:
        return PostProcessorFunc("identity")
    values, start = np.asarray(model.values, np.float64), np.asarray(model.start, np.float64)
    low, high = values.min(2).sum(0) - 1, values.max(2).sum(0) + 1
    random = np.random.default_rng(0)
    spread = random.uniform(low, high, (_N_PROBES, model.n_outputs))
    near = spread * np.geomspace(1e-4, 1, _N_PROBES)[:, None]
    raw = start + np.concatenate([[low, high], spread, near])
    wanted = model.apply_link(raw[:, 0] if model.n_outputs == 1 else raw)
    if isinstance(wanted, np.ndarray) and wanted.size == raw.size:
        for postprocessor, function in _POSTPROCESSORS:
            with jax.enable_x64():
                found = np.asarray(function(raw))
            if np.allclose(wanted.reshape(raw.shape), found, rtol=1e-10, atol=1e-15 * min(1, np.abs(found).max())):
                return postprocessor
    what = "inverse link of" if model.bounds is None else "model.bounds that keep predictions in the domain of"
    raise ValueError(
        f"Treelite cannot express the {what} the loss {model.loss_name}: it has only the sigmoid, softmax, "
        f"exp, softplus and a step. {WITHOUT_LINK} Or use to_onnx, which translates most links."
    )
