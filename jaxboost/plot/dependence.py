"""Partial dependence, as curves for one feature and a map for two."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.lines import Line2D

from jaxboost.data.features import CategoryFeature
from jaxboost.inspection.dependence import PartialDependence, feature_positions
from jaxboost.inspection.splits import shortened
from jaxboost.objective.outputs import output_position
from jaxboost.plot.style import LEGEND_ROWS, PLAIN, as_model, legend, new_axes, output_label

_LEVELS_SHOWN = 25
_COLOURS, _STYLES = 10, (("-", "o"), ("--", "s"), (":", "^"))  # of a curve, and of a level's marker
_CURVES_NAMED = _COLOURS * len(_STYLES)
_UNITS = {"D": "days", "h": "hours", "m": "minutes", "s": "seconds"}


def partial_dependence(
    model: Any,
    features: Any,
    X: Any = None,
    *,
    output: int | str | None = None,
    grid: Any = None,
    resolution: int | None = None,
    link: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw `Model.partial_dependence`, whose arguments it takes. Ticks inside a numeric axis mark the deciles.

    With several outputs, one feature gets a curve for each unless `output` picks one by name or position, and a
    pair needs `output`. Of more than 30 curves, those that vary least are grey.
    """
    model = as_model(model)
    positions = feature_positions(model, features)
    categorical = [isinstance(model.binner.features[position], CategoryFeature) for position in positions]
    if resolution is None and any(categorical):
        resolution = _LEVELS_SHOWN
    result = model.partial_dependence(positions, X, grid=grid, resolution=resolution, link=link)
    shape = tuple(map(len, result.grid))
    values = np.concatenate([each.reshape(*shape, -1) for each in jax.tree.leaves(result.values)], axis=-1)
    count, names = values.shape[-1], _names_of_curves(result)
    outputs = list(range(count)) if output is None else [output_position(output, names, count)]
    if len(shape) == 2 and len(outputs) > 1:
        raise ValueError(f"A map shows one output, and there are {len(outputs)}. Choose one with output=.")
    labels = [output_label(names, index) for index in outputs]
    label = ("mean prediction" if link else "mean raw score") + f" of {labels[0]}" * (output is not None)

    grids = list(result.grid)
    for axis in np.flatnonzero(categorical) if grid is None else ():  # levels have no order but their effect's
        order = np.argsort(
            np.moveaxis(values[..., outputs[0]], axis, 0).reshape(shape[axis], -1).mean(1), kind="stable"
        )
        grids[axis], values = grids[axis][order], values.take(order, axis)

    ax = ax or new_axes(6 + _legend_width(labels), 3.8 if len(shape) == 1 else 4.6)
    axes = ax.xaxis, ax.yaxis
    places = [_lay_out(*each) for each in zip(axes, grids, result.feature_names, categorical, strict=False)]
    orders = [np.argsort(each)[: np.isfinite(each).sum()] for each in places]
    places, values = [each[order] for each, order in zip(places, orders, strict=True)], values[np.ix_(*orders)]
    if len(shape) == 2:
        mesh = ax.pcolormesh(*map(_cell_edges, places, categorical), values[..., outputs[0]].T, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax).set_label(label, **PLAIN)
        return ax

    style: dict[str, Any] = {"linestyle": "", "marker": "o"} if categorical[0] else {"drawstyle": "steps-mid"}
    lines = ax.plot(places[0], values[:, outputs], **style)
    if not categorical[0] and grid is None and len(places[0]) >= 50:
        deciles = places[0][np.linspace(0, len(places[0]) - 1, 11).round().astype(int)[1:-1]]
        ax.vlines(deciles, 0, 0.03, "grey", transform=ax.get_xaxis_transform(), linewidth=1)
    if len(outputs) > 1:
        _tell_apart(ax, lines, labels, np.ptp(values, axis=0) if len(values) else np.zeros(count), categorical[0])
    ax.set_ylabel(label, **PLAIN)
    ax.grid(alpha=0.25)
    return ax


def _names_of_curves(result: PartialDependence) -> list[str] | None:
    """The outputs' names, or the keys of a link that returns a dict."""
    if not isinstance(result.values, dict):
        return result.output_names
    names = []
    for path, values in jax.tree.leaves_with_path(result.values):
        name, shape = jax.tree_util.keystr(path, simple=True, separator="."), values.shape[len(result.grid) :]
        names += [f"{name}[{index}]" for index in range(np.prod(shape))] if shape else [name]
    return names


def _legend_width(labels: list[str]) -> float:
    """In inches, roughly."""
    if len(labels) == 1:
        return 0
    return (1 + (len(labels) > LEGEND_ROWS)) * (0.6 + 0.07 * max(map(len, labels)))


def _tell_apart(ax: Axes, lines: list[Line2D], labels: list[str], ranges: np.ndarray, categorical: bool) -> None:
    """Give each curve a look of its own, and a legend beside the axes, where it covers none of them."""
    by_range = np.argsort(-ranges, kind="stable")
    named, others = np.sort(by_range[:_CURVES_NAMED]), by_range[_CURVES_NAMED:]
    for place, index in enumerate(named):
        dashes, marker = _STYLES[place // _COLOURS]
        lines[index].set(color=f"C{place % _COLOURS}", **({"marker": marker} if categorical else {"linestyle": dashes}))
    for index in others:
        lines[index].set(color="0.8", zorder=1)
    shown = [labels[index] for index in named] + [f"{len(others):,} more"] * bool(len(others))
    legend(ax, [lines[index] for index in [*named, *others[:1]]], shown, outside=True)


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
