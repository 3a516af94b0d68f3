"""A model as HTML, for notebooks. It has no script and no style sheet, and takes its text colour from the page."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from jaxboost.data.features import CategoryFeature, Feature, TimeFeature
from jaxboost.inspection.importance import importances
from jaxboost.inspection.names import names_of_outputs
from jaxboost.inspection.splits import shortened
from jaxboost.prediction.detached_loss import DetachedLoss
from jaxboost.prediction.predictor import Predictor

_FEATURES_SHOWN, _FIELDS_SHOWN, _CURVE_POINTS = 10, 8, 120
_NOT_SHOWN = "n_outputs", "output_names", "stand_ins"
_BLUE = "#2a78b8"
_CELL = "padding:2px 14px 2px 0;border:0;text-align:left;white-space:nowrap;vertical-align:middle"


def summary_html(model: Predictor) -> str:
    """The model's loss and size, its learning curves, and its most influential features."""
    sections = _facts(model), _curves(model), _features(model)
    blocks = "".join(
        f'<div style="display:inline-block;vertical-align:top;margin:8px 24px 0 0">{s}</div>' for s in sections if s
    )
    return (
        '<div style="font:13px/1.4 sans-serif;display:inline-block;padding:10px 0 10px 14px;'
        'border:1px solid rgba(128,128,128,.4);border-radius:6px">'
        f'<div style="font-size:15px"><b>jaxboost.Model</b></div>{blocks}</div>'
    )


def _text(value: Any) -> str:
    """Users' text, safe from HTML and, each dollar sign being alone in an element, from a notebook's TeX."""
    return escape(shortened(value)).replace("$", "<span>$</span>")


def _faint(html: str) -> str:
    return f'<span style="opacity:.65">{html}</span>'


def _table(title: str, rows: Sequence[tuple[str, ...]]) -> str:
    cells = ("".join(f'<td style="{_CELL}">{cell}</td>' for cell in row) for row in rows)
    body = "".join(f'<tr style="background:none">{row}</tr>' for row in cells)
    return (
        f'<b>{title}</b><table style="border-collapse:collapse;margin:2px 0;font:inherit;color:inherit">{body}</table>'
    )


def _facts(model: Predictor) -> str:
    nodes, loss = model.nodes, model.loss
    detached = isinstance(loss, DetachedLoss)
    rows = [("Loss", _text(model.loss_name) + _faint(" (code not loaded)") * detached)]
    fields = loss.fields if isinstance(loss, DetachedLoss) else vars(loss)
    shown = [(name, value) for name, value in fields.items() if _is_plain(value) and name not in _NOT_SHOWN]
    rows += [(f"&emsp;{_text(name)}", _text(_number(value))) for name, value in shown[:_FIELDS_SHOWN]]
    if model.inverse_link is not None:
        own = "the loss's own" if model.bounds is None else "clipping, to stay in the loss's domain"
        rows.append(("Inverse link", _text(model.link or own)))
    if model.n_outputs > 1:
        trees = "a tree each" if nodes.trees_per_round > 1 else "sharing trees"
        rows.append(("Outputs", f"{model.n_outputs}, {trees}"))
    if model.forest.domain is not None:
        edges = np.asarray(model.forest.domain).T.tolist()
        rows.append(("Domain", _text(", ".join(f"({low:.4g}, {high:.4g})" for low, high in edges))))
    rows += [*_starts(model), ("Rounds", f"{model.n_rounds:,}")]
    if model.n_rounds:
        leaves = (np.diff(nodes.roots) + 1) // 2
        rows.append(("Leaves a tree", f"{leaves.mean():,.1f} on average, {leaves.max():,} at most"))
        rows.append(("Depth", f"{len(nodes.levels) - 1:,} at most"))
    n_used = np.count_nonzero(importances(model, "splits", None))
    rows.append(("Features", f"{model.n_features:,}, of which {n_used:,} used"))
    return _table("Summary", [(_faint(name), value) for name, value in rows])


def _starts(model: Predictor) -> list[tuple[str, str]]:
    if not (names := names_of_outputs(model)):
        return [("Start", _text(_number(model.start)))]
    starts = zip(names[:_FIELDS_SHOWN], np.asarray(model.start), strict=False)
    more = [(f"&emsp;and {len(names) - _FIELDS_SHOWN:,} more", "")] * (len(names) > _FIELDS_SHOWN)
    return [("Start", ""), *((f"&emsp;{_text(name)}", _number(start)) for name, start in starts), *more]


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return bool(value) and all(map(_is_plain, value))
    return isinstance(value, str | int | float) or hasattr(value, "dtype")


def _number(value: Any) -> str:
    if not isinstance(value, float) and not hasattr(value, "dtype"):
        return str(value)
    flat = np.ravel(value)
    return ", ".join(f"{entry:.4g}" for entry in flat[:4].tolist()) + ", …" * (len(flat) > 4)


def _curves(model: Predictor) -> str:
    rows = []
    for name, values in model.history.items():
        curve = np.asarray(values, np.float64)
        rounds = np.flatnonzero(np.isfinite(curve))
        if len(rounds):
            rows.append((_text(name), _sparkline(curve, rounds), f"{curve[rounds[-1]]:.5g}"))
    return _table("Learning curves", rows) if rows else ""


def _sparkline(curve: np.ndarray, rounds: np.ndarray) -> str:
    rounds = rounds[np.linspace(0, len(rounds) - 1, min(len(rounds), _CURVE_POINTS)).astype(int)]
    heights = curve[rounds] / 2 - curve[rounds].min() / 2
    xs, ys = 1 + 118 * rounds / max(len(curve) - 1, 1), 27 - 25 * heights / (heights.max() or 1)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    line = f'<polyline points="{points}" fill="none" stroke="{_BLUE}" stroke-width="1.5"/>'
    return f'<svg width="120" height="29" style="display:block">{line}</svg>'


def _features(model: Predictor) -> str:
    influence, names = importances(model, "influence", None), model.feature_names
    order = np.argsort(-influence, kind="stable")[: min(_FEATURES_SHOWN, np.count_nonzero(influence))]
    rows: list[tuple[str, ...]] = [
        (
            _text(names[index]),
            _faint(_kind(model.binner.features[index])),
            f'<div style="width:{influence[index]:.0f}px;height:10px;background:{_BLUE}"></div>',
            f"{influence[index]:.0f}",
        )
        for index in order
    ]
    if more := np.count_nonzero(influence) - len(rows):
        rows.append((_faint(f"and {more:,} more"),))
    return _table("Relative influence", rows) if rows else ""


def _kind(feature: Feature) -> str:
    if isinstance(feature, CategoryFeature):
        return f"{sum(level is not None for level in feature.levels):,} levels"
    return "time" if isinstance(feature, TimeFeature) else "number"
