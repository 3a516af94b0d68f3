"""Partial dependence, as curves for one feature and a map for two."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from jaxboost.data.features import CategoryFeature
from jaxboost.inspection.dependence import feature_positions
from jaxboost.inspection.importance import checked_index
from jaxboost.inspection.splits import shortened
from jaxboost.plot.style import PLAIN, as_model, legend, new_axes

_LEVELS_SHOWN = 25
_UNITS = {"D": "days", "h": "hours", "m": "minutes", "s": "seconds"}


def partial_dependence(
    model: Any,
    features: Any,
    X: Any = None,
    *,
    output: int | None = None,
    grid: Any = None,
    resolution: int | None = None,
    link: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw `Model.partial_dependence`, whose arguments it takes. Ticks inside a numeric axis mark the deciles.

    With several outputs, one feature gets a curve for each unless `output` picks one, and a pair needs `output`.
    """
    model = as_model(model)
    positions = feature_positions(model, features)
    categorical = [isinstance(model.binner.features[position], CategoryFeature) for position in positions]
    if resolution is None and any(categorical):
        resolution = _LEVELS_SHOWN
    result = model.partial_dependence(positions, X, grid=grid, resolution=resolution, link=link)
    shape = tuple(map(len, result.grid))
    values = np.concatenate([each.reshape(*shape, -1) for each in jax.tree.leaves(result.values)], axis=-1)
    outputs = list(range(values.shape[-1])) if output is None else [checked_index(output, values.shape[-1], "output")]
    if len(shape) == 2 and len(outputs) > 1:
        raise ValueError(f"A map shows one output, and there are {len(outputs)}. Choose one with output=.")
    label = ("mean prediction" if link else "mean raw score") + f" of output {output}" * (output is not None)

    grids = list(result.grid)
    for axis in np.flatnonzero(categorical) if grid is None else ():  # levels have no order but their effect's
        order = np.argsort(
            np.moveaxis(values[..., outputs[0]], axis, 0).reshape(shape[axis], -1).mean(1), kind="stable"
        )
        grids[axis], values = grids[axis][order], values.take(order, axis)

    ax = ax or new_axes(6, 3.8 if len(shape) == 1 else 4.6)
    axes = ax.xaxis, ax.yaxis
    places = [_lay_out(*each) for each in zip(axes, grids, result.feature_names, categorical, strict=False)]
    orders = [np.argsort(each)[: np.isfinite(each).sum()] for each in places]
    places, values = [each[order] for each, order in zip(places, orders, strict=True)], values[np.ix_(*orders)]
    if len(shape) == 2:
        mesh = ax.pcolormesh(*map(_cell_edges, places, categorical), values[..., outputs[0]].T, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label=label)
        return ax

    style: dict[str, Any] = {"linestyle": "", "marker": "o"} if categorical[0] else {"drawstyle": "steps-mid"}
    lines = ax.plot(places[0], values[:, outputs], **style)
    if not categorical[0] and grid is None and len(places[0]) >= 50:
        deciles = places[0][np.linspace(0, len(places[0]) - 1, 11).round().astype(int)[1:-1]]
        ax.vlines(deciles, 0, 0.03, "grey", transform=ax.get_xaxis_transform(), linewidth=1)
    if len(outputs) > 1:
        legend(ax, lines, [f"output {index}" for index in outputs])
    ax.set_ylabel(label)
    ax.grid(alpha=0.25)
    return ax


def _lay_out(axis: Axis, grid: np.ndarray, name: str, categorical: bool) -> np.ndarray:
    """Label an axis, and return where the grid's values are on it."""
    name = shortened(name)
    if categorical:
        places = np.arange(float(len(grid)))
        labels = [shortened("missing" if level is None else level, 20) for level in grid]
        crowded = axis.axis_name == "x" and len(labels) * max(map(len, labels)) > 50  # type: ignore[attr-defined]
        slant: Any = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
        axis.set_ticks(places, labels, **PLAIN, **slant)
    elif grid.dtype.kind == "m":
        unit = next((unit for unit in _UNITS if np.abs(grid).max() >= np.timedelta64(3, unit)), "s")  # type: ignore[call-overload]
        places, name = grid / np.timedelta64(1, unit), f"{name} ({_UNITS[unit]})"  # type: ignore[call-overload]
    elif grid.dtype.kind == "M" or hasattr(grid[0], "year"):
        axis.update_units(grid)
        axis.set_major_formatter(ConciseDateFormatter(locator := AutoDateLocator()))
        axis.set_major_locator(locator)
        places = axis.convert_units(grid)
    else:
        places = grid.astype(float)
    axis.set_label_text(name, **PLAIN)
    return places


def _cell_edges(places: np.ndarray, categorical: bool) -> np.ndarray:
    margin = np.diff(places).min() / 2 if len(places) > 1 and not categorical else 0.5
    return np.concatenate([places[:1] - margin, (places[:-1] + places[1:]) / 2, places[-1:] + margin])
