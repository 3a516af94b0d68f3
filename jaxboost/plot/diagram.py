"""One tree, drawn from left to right so that long conditions have room."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from jaxboost import limits
from jaxboost.inspection.names import position_of_output
from jaxboost.inspection.splits import Splits, shortened
from jaxboost.plot.style import PLAIN, as_model, new_axes, output_label

MAX_ENDS = 512
_FONT_SIZE = 8
_INCHES_PER_CHARACTER, _INCHES_PER_END, _GAP = 0.068, 0.44, 0.62
_VALUES_SHOWN = 4


def tree(
    model: Any, round: int = 0, *, output: int | str | None = None, max_depth: int | None = 4, ax: Axes | None = None
) -> Axes:
    """The tests and leaf values of one tree. Leaves are red where they raise the score and blue where they lower it.

    Args:
        model: A model or a fitted estimator.
        round: Which round's tree, from 0.
        output: Which output's, by name or position. By default the first tree of the round, with all its values.
        max_depth: Deeper branches are summed up in one box each. None draws them all.
        ax: Where to draw.
    """
    model = as_model(model).widened
    if not isinstance(round, int | np.integer) or not -model.n_rounds <= round < model.n_rounds:
        raise ValueError(f"round must be an integer below {model.n_rounds}, the model's number of them, not {round!r}.")
    nodes, round = model.nodes, int(round) % model.n_rounds
    chosen = 0 if output is None else position_of_output(model, output)
    index = round * nodes.trees_per_round + chosen % nodes.trees_per_round
    root, end = nodes.roots[index : index + 2]
    splits, names = Splits.of(model), model.feature_names
    shared = nodes.trees_per_round == 1
    values = nodes.value[:, [chosen]] if shared and output is not None else nodes.value
    opened = nodes.is_split & (nodes.depth < (np.inf if max_depth is None else max_depth))

    order, waiting = [], [root]
    while waiting:
        order.append(node := waiting.pop())
        waiting += [splits.no[node], splits.yes[node]] if opened[node] else []
    ends = [node for node in order if not opened[node]]
    limits.require("Leaves to draw", len(ends), MAX_ENDS, "Pass a smaller max_depth.")
    height, n_leaves = dict(zip(ends, map(float, range(len(ends))), strict=True)), np.ones(end - root, int)
    for node in root + np.flatnonzero(nodes.is_split[root:end])[::-1]:
        n_leaves[node - root] = n_leaves[splits.yes[node] - root] + n_leaves[splits.no[node] - root]
        if opened[node]:
            height[node] = (height[splits.yes[node]] + height[splits.no[node]]) / 2

    def lines(node: int) -> list[str]:
        if opened[node]:
            return [shortened(names[splits.feature[node]], 30), splits.condition(node)]
        value = ", ".join(f"{v:+.3g}" for v in values[node, :_VALUES_SHOWN]) + ", …" * (values.shape[1] > _VALUES_SHOWN)
        rows = f"{nodes.count[node]:,} row{'s' * int(nodes.count[node] != 1)}"
        return [f"mean {value}", f"{rows} in {n_leaves[node - root]} leaves"] if nodes.is_split[node] else [value, rows]

    texts, widths = {node: lines(node) for node in order}, np.zeros(nodes.depth[order].max() + 1)
    np.maximum.at(widths, nodes.depth[order], [max(map(len, texts[node])) for node in order])
    lefts = np.append(0, np.cumsum(widths * _INCHES_PER_CHARACTER + _GAP))
    ax = ax or new_axes(max(lefts[-1], 2), 0.55 + _INCHES_PER_END * len(ends))
    greatest = np.abs(values[ends]).max() or 1
    for node in order:
        x, y = lefts[nodes.depth[node]], height[node]
        box: dict[str, Any] = {
            "boxstyle": "round,pad=0.35",
            "facecolor": "white",
            "edgecolor": "0.45",
            "linewidth": 0.8,
        }
        if opened[node]:
            _draw_branches(ax, x, y, lefts[nodes.depth[node] + 1], height[splits.yes[node]], height[splits.no[node]])
        else:
            box["facecolor"] = colormaps["RdBu_r"](0.5 + 0.27 * values[node, 0] / greatest * (values.shape[1] == 1))
            box["linestyle"] = "--" if nodes.is_split[node] else "-"
        ax.text(x, y, "\n".join(texts[node]), va="center", size=_FONT_SIZE, color="black", bbox=box, **PLAIN)
    ax.set(xlim=(-0.1, max(lefts[-1], 2) - 0.3), ylim=(len(ends) - 0.5, -0.5))
    own = output is not None or not shared
    title = f"Round {round}" + f", {output_label(model.output_names, chosen)}" * own
    ax.set_title(title, loc="left", size="medium", **PLAIN)
    ax.set_axis_off()
    return ax


def _draw_branches(ax: Axes, x: float, y: float, next_x: float, yes: float, no: float) -> None:
    fork = next_x - 0.38
    for word, to in (("yes", yes), ("no", no)):
        ax.plot([x, fork, fork, next_x], [y, y, to, to], color="0.55", linewidth=0.8)
        ax.text(fork + 0.04, to - 0.04, word, va="bottom", size=_FONT_SIZE - 1, color="0.45")
