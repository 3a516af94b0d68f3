"""Partial dependence: the mean score as one or two features are varied."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxboost import limits
from jaxboost.data.binner import Binner
from jaxboost.data.columns import Times, as_narwhals, read_array, read_series
from jaxboost.data.features import CategoryFeature, Feature, TimeFeature, bin_middles
from jaxboost.data.opening import Columns
from jaxboost.inspection.names import names_of_outputs
from jaxboost.kernels.sparse import SparseBins
from jaxboost.prediction.predictor import Predictor

MAX_GRID_POINTS = 2**20
_CELLS_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class PartialDependence:
    """The mean score on a grid.

    Attributes:
        values: One axis for each feature, then one for the outputs if there are several.
        grid: Each feature's values.
        feature_names: Each feature's name.
        output_names: `Model.output_names`, or None if a link gave something other than a value for each output.
    """

    values: Any
    grid: tuple[np.ndarray, ...]
    feature_names: tuple[str, ...]
    output_names: list[str] | None = None


def feature_positions(model: Predictor, features: Any) -> list[int]:
    """The positions of one feature, or of a pair, given by name or position."""
    keys = features if isinstance(features, list | tuple | np.ndarray) else [features]
    positions = [model.binner.position(key, "features") for key in keys]
    if len(positions) not in (1, 2) or len(set(positions)) < len(positions):
        raise ValueError(f"features must be one feature or a pair of different ones, not {features!r}.")
    return positions


def partial_dependence(
    model: Predictor, features: Any, X: Any, grid: Any, resolution: int | None, link: bool
) -> PartialDependence:
    """See `Model.partial_dependence`."""
    positions, binner = feature_positions(model, features), model.binner
    if link and X is None:
        raise ValueError("link=True averages the predictions of rows, so it needs X.")
    resolution = (100 if len(positions) == 1 else 25) if resolution is None else resolution
    if not isinstance(resolution, int | np.integer) or resolution < 2:
        raise ValueError(f"resolution must be an integer of at least 2, not {resolution!r}.")
    given = [None] * len(positions) if grid is None else [grid] if len(positions) == 1 else list(grid)
    if len(given) != len(positions):
        raise ValueError("For a pair of features, grid must be a pair: each one's values, or None for its default.")
    grids = [
        _default_grid(binner.features[position], resolution) if values is None else values
        for position, values in zip(positions, given, strict=True)
    ]
    binned = [_bin_grid(model, position, values) for position, values in zip(positions, grids, strict=True)]
    shape = tuple(map(len, binned))
    limits.require("Points in the grid", math.prod(shape), MAX_GRID_POINTS)

    columns = np.concatenate([np.flatnonzero(binner.source == position) for position in positions])
    if X is None and model.added is not None and np.isin(columns, model.added.inputs).any():
        model.refuse_added("Partial dependence without X", "Pass the rows to average over, as X.")
    points = np.hstack([bins[index.ravel()] for bins, index in zip(binned, np.indices(shape), strict=True)])
    means = _over_leaves(model, columns, points) if X is None else _over_rows(model, columns, points, X, link)
    return PartialDependence(
        jax.tree.map(lambda values: values.reshape(*shape, *values.shape[1:]), means),
        tuple(map(_as_array, grids)),
        tuple(model.feature_names[position] for position in positions),
        names_of_outputs(model) if not link or _has_an_axis_of(means, model.n_outputs) else None,
    )


def _has_an_axis_of(means: Any, n_outputs: int) -> bool:
    return isinstance(means, np.ndarray) and means.shape[1:] == (n_outputs,)


def _default_grid(feature: Feature, resolution: int) -> np.ndarray:
    """The most frequent levels, or the middles of evenly spaced bins, which are about the training quantiles."""
    if isinstance(feature, CategoryFeature):
        return np.array(feature.levels[:resolution] or [None], object)
    edges = feature.edges
    if edges.dtype.kind == "f":
        middles = bin_middles(edges[np.abs(edges) < 1e307])  # an edge beside an infinite value gives no point
    else:
        gaps = np.diff(edges) if len(edges) > 1 else np.ones_like(edges)
        middles = np.concatenate([edges[:1], edges[1:] - np.diff(edges) // 2, edges[-1:] + (gaps[-1:] + 1) // 2])
    middles = middles if len(middles) else np.zeros(1, edges.dtype)
    middles = middles[np.unique(np.linspace(0, len(middles) - 1, min(resolution, len(middles))).round().astype(int))]
    return middles.view(feature.dtype) if isinstance(feature, TimeFeature) else middles


def _as_array(values: Any) -> np.ndarray:
    array = np.asarray(values)
    return np.array(values, object) if array.dtype.kind == "U" else array  # keeps a number beside text a number


def _bin_grid(model: Predictor, position: int, values: Any) -> np.ndarray:
    feature, name = model.binner.features[position], model.feature_names[position]
    array, series = _as_array(values), as_narwhals(values, "series")
    if array.ndim != 1 or not len(array):
        raise ValueError(f"The grid of {name!r} must be a list of its values, but has shape {array.shape}.")
    column = read_array(array) if series is None else read_series(series)
    if isinstance(column, Times) and isinstance(feature, TimeFeature) and feature.zoned:
        column = dataclasses.replace(column, zoned=True)  # NumPy's times have no zone, and stand for UTC
    return Binner((feature,), (name,), model.binner.max_bin).transform(
        Columns(len(array), 1, lambda _: column, (name,))
    )


def _over_leaves(model: Predictor, columns: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Friedman's traversal: a split on any other feature is taken both ways, by the weight of its training rows."""
    nodes = model.nodes
    slot = np.full(len(model.widened.binner.source), -1)
    slot[columns] = np.arange(len(columns))
    leaves, means = np.flatnonzero(~nodes.is_split), []
    size = max(1, _CELLS_AT_ONCE // max(len(nodes), 1))
    for first in range(0, len(points), size):
        bins = points[first : first + size].T
        weight = np.repeat(nodes.share[:, None], bins.shape[1], axis=1)
        fixed = np.flatnonzero(nodes.is_split & (slot[nodes.column] >= 0))
        split_on = nodes.column[fixed]
        turns = nodes.goes_left(fixed[:, None], bins[slot[split_on]])
        weight[nodes.left[fixed]], weight[nodes.left[fixed] + 1] = turns, ~turns
        for level in nodes.levels[2:]:
            weight[level] *= weight[nodes.parent[level]]
        means.append(nodes.sum_by_output(leaves, weight[leaves].T))
    sums = np.concatenate(means) + np.asarray(model.forest.start)
    return np.asarray(model.with_offset(model.forest.link(sums.T).T, None))


def _over_rows(model: Predictor, columns: np.ndarray, points: np.ndarray, X: Any, link: bool) -> Any:
    """The definition: set the features in every row, predict, and average."""
    bins, means = model.replace(added=None).bin_compactly(X), []
    if not len(bins):
        raise ValueError("X has no rows to average over.")
    if isinstance(bins, SparseBins):
        bins = bins.without(columns)
    settable = bins.usual if isinstance(bins, SparseBins) else bins
    for point in points:
        settable[..., columns] = point
        raw = model.with_offset(model.forest.scores(model.with_added(bins)).T, None)
        means.append(jax.tree.map(lambda values: values.mean(0), model.apply_link(raw) if link else raw))
    return jax.tree.map(lambda *each: np.stack(each), *means)
