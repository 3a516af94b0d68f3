"""Exact SHAP values of trees, in time linear in their depth.

A set of known features is worth the mean score when unknown features follow the training rows' shares at each split
(Lundberg, Erion and Lee, 2018). On the way to a leaf of value v, let c[j] be the product of the shares at the splits
on feature j, its cover, and let f[j] be 1 if the row follows all those splits, else 0. Shapley's weights are Beta
integrals, so the leaf gives feature i

    v (f[i] - c[i]) ∫ ∏ (t f[j] + (1 - t) c[j]) dt,  over t from 0 to 1 and j other than i.

That integrates a polynomial, which Gauss-Legendre quadrature does exactly with half as many points as the path has
features. At each point, the product over all features is carried down the tree, and its sum over leaves is carried
back up. Each split credits its feature with that sum, less what the feature's earlier split credits for it.
"""

import ctypes
import functools

import numpy as np

from jaxboost import limits
from jaxboost.kernels.native import library
from jaxboost.kernels.sparse import Bins, dense_columns
from jaxboost.kernels.threads import thread_map
from jaxboost.trees.nodes import Nodes

MAX_PATH_CELLS = 2**17  # depth x quadrature points; each takes 512 bytes for each thread
_TILE = 32  # as in csrc/shap.cc
_WORK_PER_TASK = 2**22
_CELLS_AT_ONCE = 2**22

_ARRAYS = "roots", "n_points", "left", "column", "feature", "earlier", "left_bins", "cover", "value", "rules"
_SIZES = "n_trees", "outputs_per_tree", "n_outputs", "n_features", "max_depth", "max_points"


class _NativeForest(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in _ARRAYS] + [(name, ctypes.c_int64) for name in _SIZES]


@functools.cache
def _rule(n_points: int) -> np.ndarray:
    """Gauss-Legendre points in (0, 1) and their weights, (points, 2)."""
    points, weights = np.polynomial.legendre.leggauss(n_points)
    return np.stack([(points + 1) / 2, weights / 2], axis=1)


class TreeShap:
    """A forest, ready to explain binned rows. `source` gives the feature of each binned column.

    Only the features that are split on, `used_features`, can have a part in a score, so all work is on those.
    """

    def __init__(self, nodes: Nodes, source: np.ndarray) -> None:
        self.nodes, self.n_columns = nodes, len(source)
        splits_column = nodes.column[nodes.is_split]
        column = np.where(nodes.is_split, nodes.column, splits_column[0] if len(splits_column) else 0)
        self.used_columns, self.column = np.unique(column, return_inverse=True)
        self.used_features, self.feature = np.unique(source[column], return_inverse=True)
        self.n_features = len(self.used_features)
        self.earlier = _earlier_turn(nodes, self.feature)
        self.cover, n_distinct = np.ones(len(nodes)), np.zeros(len(nodes), np.int64)
        for level in nodes.levels[1:]:
            earlier = self.earlier[level]
            self.cover[level] = self.cover[earlier] * nodes.share[level]
            n_distinct[level] = n_distinct[nodes.parent[level]] + (nodes.depth[earlier] == 0)
        self.n_points = np.ones(nodes.n_trees, np.int64)
        np.maximum.at(self.n_points, nodes.tree, (n_distinct + 1) // 2)
        self.max_points = int(self.n_points.max(initial=1))
        cells = len(nodes.levels) * self.max_points
        limits.require("Tree depth x half the features on a path", cells, MAX_PATH_CELLS, "Fit with a max_depth.")
        self.expected = nodes.sum_by_output(nodes.roots[:-1], np.ones((1, nodes.n_trees)))[0]

    def values(self, binned: Bins) -> np.ndarray:
        """The SHAP values of `binned` (rows, columns), as (rows, used features, outputs)."""
        assert binned.shape[1] == self.n_columns
        bins = dense_columns(binned, self.used_columns)
        assert bins.dtype == np.uint8 and bins.flags.c_contiguous
        out, native = np.zeros((len(bins), self.n_features, self.nodes.n_outputs)), library()
        if native is None:
            for tree in range(self.nodes.n_trees):
                self._add_tree(tree, bins, out)
            return out
        nodes = self.nodes
        forest = _NativeForest(
            *(array.ctypes.data for array in self._native_arrays), nodes.n_trees, nodes.outputs_per_tree,
            nodes.n_outputs, self.n_features, len(nodes.levels) - 1, self.max_points,
        )  # fmt: skip
        size = _TILE * max(1, _WORK_PER_TASK // (_TILE * (nodes.value.size * self.max_points + self.n_features + 1)))

        def explain_slice(first: int) -> None:
            rows = bins[first : first + size]
            native.jaxboost_shap(ctypes.addressof(forest), rows.ctypes.data, *rows.shape, out[first:].ctypes.data)

        thread_map(explain_slice, range(0, len(bins), size))
        return out

    @functools.cached_property
    def _native_arrays(self) -> list[np.ndarray]:
        nodes, rules = self.nodes, np.concatenate([_rule(n) for n in range(1, self.max_points + 1)])
        integers = nodes.roots, self.n_points, nodes.left, self.column, self.feature, nodes.depth[self.earlier]
        others = nodes.left_bins, self.cover, nodes.value, rules
        return [np.ascontiguousarray(array, np.int64) for array in integers] + list(map(np.ascontiguousarray, others))

    def _add_tree(self, tree: int, bins: np.ndarray, out: np.ndarray) -> None:
        """The native kernel's twin, a level at a time, on arrays of (nodes, rows, points)."""
        nodes, (root, end) = self.nodes, self.nodes.roots[tree : tree + 2]
        levels = np.split(np.arange(root, end), np.flatnonzero(np.diff(nodes.depth[root:end])) + 1)[1:]
        t, weights = _rule(int(self.n_points[tree])).T
        outputs = slice(nodes.first_output[root], nodes.first_output[root] + nodes.outputs_per_tree)
        cover, earlier = self.cover[root:end, None, None], self.earlier[root:end] - root
        leaf_value = np.where(nodes.is_split[root:end, None], 0, nodes.value[root:end])
        size = max(1, _CELLS_AT_ONCE // (leaf_value.size * len(t)))
        for first in range(0, len(bins), size):
            rows = bins[first : first + size]
            follows, product = np.ones((end - root, len(rows), 1), bool), np.ones((end - root, len(rows), len(t)))
            for level in levels:
                at, parent = level - root, nodes.parent[level]
                turns = nodes.goes_left(parent[:, None], rows.T[self.column[parent]])
                followed, before = follows[earlier[at]], cover[earlier[at]]
                follows[at] = followed & (turns == (nodes.left[parent] == level)[:, None])[..., None]
                change = (t * follows[at] + (1 - t) * cover[at]) / (t + (1 - t) * before)
                product[at] = product[parent - root] * np.where(followed, change, nodes.share[level, None, None])
            sums = product[..., None] * leaf_value[:, None, None]
            part = np.where(follows, (1 - cover) / (t + (1 - t) * cover), -1 / (1 - t))  # (f - c) over its factor
            for level in levels[::-1]:
                at, parent = level - root, nodes.parent[level]
                credit = np.einsum("nrq,nrqk->nrk", weights * (part[at] - part[earlier[at]]), sums[at])
                np.add.at(out[first : first + size, :, outputs].swapaxes(0, 1), self.feature[parent], credit)
                sums[parent[::2] - root] = sums[at[::2]] + sums[at[1::2]]


def _earlier_turn(nodes: Nodes, feature: np.ndarray) -> np.ndarray:
    """For each node, the nearest ancestor whose parent split on the same feature as its own did; else the root."""
    earlier = np.where(nodes.parent < 0, np.arange(len(nodes)), nodes.parent)
    searching = np.flatnonzero(nodes.depth > 1)
    while len(searching):
        above = nodes.parent[earlier[searching]]
        differs = feature[above] != feature[nodes.parent[searching]]
        searching = searching[(above >= 0) & differs]
        earlier[searching] = nodes.parent[earlier[searching]]
    return earlier
