"""Learning curves and importances."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxboost.inspection.names import position_of_output
from jaxboost.inspection.splits import shortened
from jaxboost.metrics.names import ready_made
from jaxboost.plot.style import PLAIN, as_model, legend, new_axes, output_label

_TITLES = {"influence": "relative influence", "gain": "share of the gain", "splits": "splits"}


def learning_curves(model: Any, metric: str | None = None, *, ax: Axes | None = None) -> Axes:
    """The loss after each round, on the training rows and on any others. A dot marks those others' best.

    Args:
        model: A model or a fitted estimator.
        metric: The name of one of the fit's `metrics`, to draw in place of the loss.
        ax: Where to draw.
    """
    model = as_model(model)
    metrics = [name.removeprefix("train_") for name in model.history if name.startswith("train_")]
    if metric is not None and metric not in metrics:
        raise ValueError(f"metric must be one of those recorded, {metrics}, not {metric!r}.")
    curves = _curves_of(model.history, metric)
    ax = ax or new_axes(6, 3.8)
    lines: list[Any] = []
    rises = metric is not None and _should_rise(metric, curves["train"])
    for part, curve in curves.items():
        rounds = np.arange(1, len(curve) + 1)
        lines += ax.plot(rounds, curve, marker="o" if len(curve) == 1 else "")
        if part != "train" and np.isfinite(curve).any():
            best = np.nanargmax(curve) if rises else np.nanargmin(curve)
            ax.plot(rounds[best], curve[best], "o", color=lines[-1].get_color(), markersize=5)
    finite = np.concatenate([[], *(curve[np.isfinite(curve)] for curve in curves.values())])
    if not rises and len(finite) and 0 < 20 * finite.min() < finite.max():
        ax.set_yscale("log")  # or the first rounds would flatten all the rest
    ax.set_xlabel("round")
    ax.set_ylabel(shortened(metric or f"mean loss ({model.loss_name})"), **PLAIN)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.grid(alpha=0.25)
    legend(ax, lines, [part.replace("_", " ") for part in curves])
    return ax


def _should_rise(metric: str, on_training_rows: np.ndarray) -> bool:
    """A model keeps only a metric's name and values. One that is not ready-made is taken to improve in training."""
    if (known := ready_made(metric)) is not None:
        return known.higher_is_better
    finite = on_training_rows[np.isfinite(on_training_rows)]
    return len(finite) > 0 and bool(finite[-1] > finite[0])


def _curves_of(history: dict[str, Any], metric: str | None) -> dict[str, np.ndarray]:
    """One metric's curves by part. A curve's name is its part's, then "_" and the metric's unless it is the loss."""
    parts = "train", *(f"valid_{i}" if i > 1 else "valid" for i in range(1, len(history))), "held_out"
    names = {part: part if metric is None else f"{part}_{metric}" for part in parts}
    return {part: np.asarray(history[name], float) for part, name in names.items() if name in history}


def importances(
    model: Any, kind: str = "influence", *, output: int | str | None = None, top: int = 20, ax: Axes | None = None
) -> Axes:
    """A bar for each of the `top` most important features. `kind` and `output` are as in `Model.importances`."""
    model = as_model(model)
    if top < 1:
        raise ValueError(f"top must be at least 1, not {top}.")
    values, names = model.importances(kind, output=output), model.feature_names
    order = np.argsort(-values, kind="stable")[:top]
    ax = ax or new_axes(6, 0.9 + 0.27 * len(order))
    bars = ax.barh(range(len(order)), values[order], height=0.7)
    ax.bar_label(bars, fmt={"gain": "{:.1%}"}.get(kind, "{:,.0f}"), padding=3, fontsize="small")
    ax.set_yticks(range(len(order)), [shortened(names[index]) for index in order], **PLAIN)
    ax.set(xlim=(0, 1.12 * (values.max() or 1)), ylim=(len(order) - 0.4, -0.6))
    ax.tick_params(axis="y", length=0)
    title = _TITLES[kind]
    if output is not None:
        title += f" for {output_label(model.output_names, position_of_output(model, output))}"
    ax.set_xlabel(title + f" (top {top} of {len(values):,} features)" * (top < len(values)), **PLAIN)
    return ax
