"""What a split on bins means for the feature's own values."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxboost.data import encoding
from jaxboost.data.features import LEVELS_PER_COLUMN, CategoryFeature, TimeFeature
from jaxboost.kernels.interface import N_BINS
from jaxboost.prediction.predictor import Predictor

_LEVELS_SHOWN = 4
_LOWEST_BINS = np.packbits(
    (np.arange(N_BINS) > 0) & np.tri(N_BINS, dtype=bool), axis=1, bitorder="little"
)  # row n: bins 1 to n


@dataclass(frozen=True, eq=False)
class Splits:
    """Every node's test, as arrays over `Model.nodes`. Entries for leaves mean nothing.

    A row that passes goes to `yes`. On a number or a time, the test is `value <= edges[edge]`; an `edge` of -1 lets
    every value pass, so that only missing ones fail. On a category, it is being among `levels(node)`, and unseen
    levels always fail.
    """

    model: Predictor
    feature: np.ndarray
    categorical: np.ndarray
    edge: np.ndarray
    yes: np.ndarray
    no: np.ndarray
    missing_passes: np.ndarray

    @classmethod
    def of(cls, model: Predictor) -> "Splits":
        nodes, binner = model.nodes, model.binner
        feature, categorical = binner.source[nodes.column], binner.categorical[nodes.column]
        every, n_values = np.arange(len(nodes)), binner.n_bins[nodes.column] - 1
        values_left = nodes.left_bins & _LOWEST_BINS[n_values]
        n_left = np.bitwise_count(values_left).sum(1, dtype=np.intp)
        if (~categorical & (values_left != _LOWEST_BINS[n_left]).any(1)).any():
            raise ValueError("The model is damaged: a split on a number is not a threshold.")
        yes_is_right = np.where(categorical, nodes.goes_left(every, 0), n_left == 0)

        missing_bin = np.zeros(len(binner.source), np.intp)
        for index, each in enumerate(binner.features):
            if isinstance(each, CategoryFeature) and None in each.levels:
                extra, place = divmod(each.levels.index(None), LEVELS_PER_COLUMN)
                missing_bin[np.searchsorted(binner.source, index) + extra] = place + 1
        missing_passes = nodes.goes_left(every, missing_bin[nodes.column]) != yes_is_right
        edge = np.where(categorical | (n_left == n_values), -1, n_left - 1)
        return cls(
            model, feature, categorical, edge, nodes.left + yes_is_right, nodes.left + ~yes_is_right, missing_passes
        )

    @functools.cached_property
    def threshold(self) -> np.ndarray:
        """The greatest value that passes, in float64."""
        used, place = np.unique(self.feature, return_inverse=True)
        edges = self.model.binner.edges_of(used.tolist())
        return np.where(self.edge < 0, np.inf, edges[place, self.edge])

    def positions(self, node: int) -> np.ndarray:
        """Where the levels that pass a categorical test are among the feature's levels. Missing may be one."""
        binner, column = self.model.binner, self.model.nodes.column[node]
        bits = np.unpackbits(self.model.nodes.left_bins[node], bitorder="little")[: binner.n_bins[column]]
        positions = np.flatnonzero(bits[1:] != bits[0]) + binner.first_level[column]
        return positions[positions < len(self._feature(node).levels)]

    def levels(self, node: int) -> list[Any]:
        """The levels that pass a categorical test, the most frequent first."""
        levels = self._feature(node).levels
        return [levels[position] for position in self.positions(node) if levels[position] is not None]

    def condition(self, node: int) -> str:
        """The test in words, without the feature's name."""
        feature, missing = self._feature(node), " or missing" * bool(self.missing_passes[node])
        if self.categorical[node]:
            levels = [shortened(level, 24) for level in self.levels(node)]
            if missing and not levels:
                return "is missing"
            more = f", and {len(levels) - _LEVELS_SHOWN} more" * (len(levels) > _LEVELS_SHOWN)
            return f"in {{{', '.join(levels[:_LEVELS_SHOWN])}{more}}}{missing}"
        if self.edge[node] < 0:
            return "is anything" if missing else "is not missing"
        edge = feature.edges[self.edge[node]]
        if isinstance(feature, TimeFeature):
            return f"≤ {encoding.time_text(feature, edge)}{missing}"
        return f"≤ {_shortest(feature.edges, self.edge[node]) if isinstance(edge, float) else edge}{missing}"

    def _feature(self, node: int) -> Any:
        return self.model.binner.features[self.feature[node]]


def shortened(text: Any, length: int = 40) -> str:
    """Text on one line of at most `length` characters."""
    line = "".join(c if c.isprintable() else " " for c in str(text)[: length + 1])
    return line if len(line) <= length else line[: length - 1] + "…"


def _shortest(edges: np.ndarray, index: int) -> str:
    """An edge in five digits, or in as many more as tell it well from its neighbours."""
    edge, around = float(edges[index]), edges[max(index - 1, 0) : index + 2]
    slack = np.diff(around / 10).min(initial=np.inf)
    texts = (f"{edge:.{digits}g}" for digits in range(5, 18))
    return next((text for text in texts if abs(float(text) - edge) <= slack), str(edge))
