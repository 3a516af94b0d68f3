"""A forest as one flat, checked table of nodes on the host, which explanation, display and export all read."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxboost.kernels.interface import Structure


class Nodes:
    """Every node that a row can reach, tree after tree, and level by level within a tree.

    The arrays are private copies, and a model whose links do not form trees is refused, so code that reads them may
    trust every index.

    Attributes:
        roots: Each tree's first node, and last the number of nodes. Tree t is from round t // trees_per_round.
        tree, depth: Where each node is.
        parent: -1 for a root.
        left: -1 for a leaf. The right child is the next node after the left.
        leaf: A leaf's number, as `Model.apply` gives it, and -1 for a split.
        column, left_bins, gain: A split's, as in `Structure`. Zero for a leaf.
        count: The training rows that reached the node.
        share: The node's share of its parent's rows.
        value: (nodes, outputs of a tree). A leaf's value, or the mean of the leaves below a split.
    """

    def __init__(self, trees: Structure, values: Any, n_columns: int) -> None:
        values = np.asarray(values, np.float64)
        children, column, left_bins, gain, count = _one_axis_of_trees(trees, values)
        self.n_outputs, self.trees_per_round = values.shape[1], np.shape(trees.column)[1]
        self.outputs_per_tree, self.n_trees = self.n_outputs // self.trees_per_round, len(children)

        by_level = list(_levels(children))
        tree, link, parent = map(np.concatenate, zip(*by_level, strict=True))
        order = np.argsort(tree, kind="stable")
        place = np.append(np.argsort(order), -1)
        sizes = [len(level[0]) for level in by_level]
        self.levels = np.split(place[:-1], np.cumsum(sizes)[:-1])  # the nodes at each depth
        self.tree, link, self.parent = tree[order], link[order], place[parent[order]]
        self.depth = np.repeat(np.arange(len(sizes)), sizes)[order]
        self.roots = np.append(self.levels[0], len(order))
        self.is_split = link >= 0
        self.leaf, self.left = np.where(self.is_split, -1, ~link), np.full(len(order), -1)
        lefts = np.flatnonzero(self.parent >= 0)[::2]
        self.left[self.parent[lefts]] = lefts

        split, leaf = (self.tree, np.maximum(link, 0)), np.maximum(self.leaf, 0)
        self.column = np.where(self.is_split, column[split], 0).astype(np.int64)
        self.left_bins = np.where(self.is_split[:, None], left_bins[split], 0).astype(np.uint8)
        self.gain = np.where(self.is_split, gain[split], 0).astype(np.float64)
        self.count = count[self.tree, leaf].astype(np.int64)
        _require(((self.column >= 0) & (self.column < n_columns)).all(), "a split is on a column that it lacks")
        _require((self.count >= 0).all(), "a leaf has a negative row count")
        self.value = values.reshape(self.n_trees, self.outputs_per_tree, values.shape[2])[self.tree, :, leaf]
        self.share = np.ones(len(order))
        for level in self.levels[:0:-1]:
            self._summarise(level[::2], level[1::2])

    def __len__(self) -> int:
        return len(self.tree)

    def _summarise(self, left: np.ndarray, right: np.ndarray) -> None:
        parent = self.parent[left]
        total = self.count[parent] = self.count[left] + self.count[right]
        for side in (left, right):
            self.share[side] = np.where(total > 0, self.count[side] / np.maximum(total, 1), 0.5)
        self.value[parent] = self.share[left, None] * self.value[left] + self.share[right, None] * self.value[right]

    @functools.cached_property
    def first_output(self) -> np.ndarray:
        """The output that each node's first value adds to."""
        return self.tree % self.trees_per_round

    def goes_left(self, nodes: Any, bins: Any) -> np.ndarray:
        """Whether each of `bins` goes left at its one of `nodes`; the two broadcast."""
        return (self.left_bins[nodes, bins >> 3] >> (bins & 7) & 1).astype(bool)

    def sum_by_output(self, nodes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The sum of these nodes' values under each row of `weights` (n, nodes), as (n, outputs)."""
        own = (self.first_output[nodes] == output for output in range(self.trees_per_round))
        return np.concatenate([weights[:, mine] @ self.value[nodes[mine]] for mine in own], axis=1)


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise ValueError(f"The model is damaged: {fault}.")


def _one_axis_of_trees(trees: Structure, values: np.ndarray) -> list[np.ndarray]:
    if values.ndim != 3:
        raise ValueError("This Model holds a batch of models. Take one: jax.tree.map(lambda a: a[0], model).")
    n_rounds, n_outputs, n_leaves = values.shape
    n_trees = 1 if np.shape(trees.column)[1:2] == (1,) else n_outputs
    shapes = (n_leaves - 1, 2), (n_leaves - 1,), (n_leaves - 1, 32), (n_leaves - 1,), (n_leaves,)
    matching = all(np.shape(a) == (n_rounds, n_trees, *shape) for a, shape in zip(trees, shapes, strict=True))
    _require(matching and n_leaves > 1 and n_outputs > 0, "its arrays do not have matching shapes")
    return [
        np.reshape(np.asarray(array), (n_rounds * n_trees, *shape)) for array, shape in zip(trees, shapes, strict=True)
    ]


def _levels(children: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each depth: each node's tree, its link as in `Structure.children`, and its parent's place in this order."""
    n_trees, n_splits, _ = children.shape
    tree, parent, n_before = np.arange(n_trees), np.full(n_trees, -1), 0
    link = np.where(children[:, 0, 0] == children[:, 0, 1], children[:, 0, 0], 0).astype(np.int64)
    visits = np.zeros((n_trees, 2 * n_splits + 1), np.int32)
    while True:
        _require(((link >= ~n_splits) & (link < n_splits)).all(), "a tree links to a node that it lacks")
        np.add.at(visits, (tree, link), 1)
        _require((visits[tree, link] == 1).all(), "a tree links to one node twice")
        yield tree, link, parent
        splits = np.flatnonzero(link >= 0)
        if not len(splits):
            return
        parent, n_before = np.repeat(n_before + splits, 2), n_before + len(tree)
        tree, link = np.repeat(tree[splits], 2), children[tree[splits], link[splits]].ravel().astype(np.int64)
