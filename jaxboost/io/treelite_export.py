"""Export to Treelite, which its own predictor runs and TL2cgen compiles."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import treelite
from numpy.typing import DTypeLike
from scipy import special
from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

from jaxboost.io.exporting import WITHOUT_LINK, Export
from jaxboost.io.saved_features import describe_encoding
from jaxboost.prediction.predictor import Predictor

# Treelite's inverse links. All but softmax act on each output alone.
_POSTPROCESSORS: list[tuple[PostProcessorFunc, Callable[[np.ndarray], np.ndarray]]] = [
    (PostProcessorFunc("identity"), lambda raw: raw),
    (PostProcessorFunc("sigmoid"), special.expit),
    (PostProcessorFunc("sigmoid", sigmoid_alpha=2.0), lambda raw: special.expit(2 * raw)),
    (PostProcessorFunc("softmax"), lambda raw: special.softmax(raw, axis=1)),
    (PostProcessorFunc("exponential"), np.exp),
    (PostProcessorFunc("logarithm_one_plus_exp"), lambda raw: np.logaddexp(raw, 0)),
    (PostProcessorFunc("hinge"), lambda raw: np.where(raw > 0, 1.0, 0.0)),
]
# No inequality with a finite number holds for both infinities, so a split on missingness is an equality with this.
_NO_VALUE = -2.718281828459045e38
_N_PROBES = 2048
_FURTHEST = 700  # a little further, exp overflows, and the link into a domain levels off


def to_treelite(model: Predictor, dtype: DTypeLike, link: bool) -> treelite.Model:
    """See `Model.to_treelite`."""
    export = Export(model, dtype)
    nodes, n_outputs = export.nodes, model.n_outputs
    postprocessor = _postprocessor(export, link)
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
    gains = np.nan_to_num(nodes.gain).tolist()
    for root, end in zip(nodes.roots[:-1].tolist(), nodes.roots[1:].tolist(), strict=True):
        builder.start_tree()
        for node in range(root, end):
            builder.start_node(node - root)
            if nodes.is_split[node]:
                _add_split(builder, export, node, root)
                builder.gain(gains[node])
            else:
                builder.leaf(export.value[node].tolist() if shared else float(export.value[node, 0]))
            builder.data_count(int(nodes.count[node]))
            if model.forest.weight is not None:
                builder.sum_hess(float(nodes.weight[node]))
            builder.end_node()
        builder.end_tree()
    return builder.commit()


def _add_split(builder: ModelBuilder, export: Export, node: int, root: int) -> None:
    """Treelite writes broken JSON for an infinite threshold, and TL2cgen misreads an empty set, so neither is used."""
    splits, threshold = export.splits, float(export.threshold[node])
    feature, categorical = int(splits.feature[node]), splits.categorical[node]
    codes = export.codes(node).tolist() if categorical else []
    yes, no, missing_passes = int(splits.yes[node]) - root, int(splits.no[node]) - root, splits.missing_passes[node]
    links = {"left_child_key": yes, "right_child_key": no, "default_left": bool(missing_passes)}
    swapped = {"left_child_key": no, "right_child_key": yes, "default_left": not missing_passes}
    if codes:
        builder.categorical_test(feature, category_list=codes, category_list_right_child=False, **links)
    elif categorical:  # no level passes
        builder.numerical_test(feature, _NO_VALUE, opname="==", **links)
    elif threshold == np.inf:  # every number passes
        builder.numerical_test(feature, _NO_VALUE, opname="==", **swapped)
    elif threshold == -np.inf:
        builder.numerical_test(feature, float(np.finfo(export.dtype).min), opname="<", **links)
    else:
        builder.numerical_test(feature, threshold, opname="<=", **links)


def _postprocessor(export: Export, link: bool) -> PostProcessorFunc:
    """The postprocessor that takes the trees' sums into any domain and, if `link`, on through the inverse link."""
    model = export.model
    link = link and export.inverse_link() is not None
    if not link and model.forest.domain is None:
        return PostProcessorFunc("identity")
    sums = _probes(export)
    raw = np.asarray(model.with_offset(model.forest.link(sums.T).T, None))
    if found := _matching(sums, model.apply_link(raw) if link else raw):
        return found
    known = "it has only the sigmoid, softmax, exp, softplus and a step."
    if not _matching(sums, raw):
        raise ValueError(
            f"Treelite cannot express the link that keeps the scores in the domain of the loss {model.loss_name}: "
            f"{known} Use to_onnx, which can."
        )
    what = "inverse link of" if model.bounds is None else "model.bounds that keep predictions in the domain of"
    raise ValueError(
        f"Treelite cannot express the {what} the loss {model.loss_name}: {known} {WITHOUT_LINK} "
        "Or use to_onnx, which translates most links."
    )


def _probes(export: Export) -> np.ndarray:
    """Sums, (probes, outputs), across all that the trees can add up to, and densely near the start."""
    forest = jax.tree.map(np.asarray, export.model.forest).expanded()
    low, high = forest.values.min(2).sum(0) - 1, forest.values.max(2).sum(0) + 1
    spread = np.random.default_rng(0).uniform(low, high, (_N_PROBES, forest.n_outputs))
    near = spread * np.geomspace(1e-4, 1, _N_PROBES)[:, None]
    sums = forest.start + np.concatenate([[low, high], spread, near])
    if forest.domain is None:
        return sums
    return np.where(np.isfinite(forest.domain).any(0), sums.clip(-_FURTHEST, _FURTHEST), sums)


def _matching(sums: np.ndarray, wanted: Any) -> PostProcessorFunc | None:
    if not isinstance(wanted, np.ndarray) or wanted.size != sums.size:
        return None
    for postprocessor, function in _POSTPROCESSORS:
        with np.errstate(over="ignore"):
            found = function(sums)
        if np.allclose(wanted.reshape(sums.shape), found, rtol=1e-10, atol=1e-15 * min(1, np.abs(found).max())):
            return postprocessor
    return None
