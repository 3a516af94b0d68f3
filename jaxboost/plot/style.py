"""What all the pictures share."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from jaxboost.inspection.splits import shortened
from jaxboost.model.model import Model

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # users' text is never TeX
LEGEND_ROWS = 16


def as_model(model: Any) -> Model:
    """A model, or a fitted estimator's."""
    found = getattr(model, "model_", model)
    if not isinstance(found, Model):
        raise TypeError(f"Pass a jaxboost.Model or a fitted estimator, not this {type(model).__name__}.")
    return found


def new_axes(width: float, height: float, count: int = 1) -> Any:
    """One set of axes, or a row of them, on a new figure of this size in inches."""
    axes = plt.subplots(1, count, figsize=(width, height), layout="constrained", squeeze=False)[1][0]
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return axes if count > 1 else axes[0]


def output_label(names: Sequence[str] | None, position: int) -> str:
    """What to call an output."""
    return shortened(names[position], 24) if names else f"output {position}"


def legend(ax: Axes, handles: list[Any], labels: list[str], *, outside: bool = False) -> None:
    """A legend whose labels are shown as they are, even with a leading underscore."""
    place: dict[str, Any] = {"ncols": 1 + len(handles) // 11}
    if outside:
        columns = 1 + (len(handles) - 1) // LEGEND_ROWS
        place = {"ncols": columns, "loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small"}
    texts = ax.legend(handles, ["-"] * len(handles), frameon=False, **place).get_texts()
    for text, label in zip(texts, labels, strict=True):
        text.set(text=label, **PLAIN)
