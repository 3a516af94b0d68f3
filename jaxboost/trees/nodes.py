"""A forest as one flat table of nodes on the host, which explanation, display and export all read."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from jaxboost.trees.forest import Forest


class Nodes:
    """Every node that a row can reach, tree after tree, and level by level within a tree.

    The forest is validated and the arrays are private copies, so code that reads them may trust every index.

    Attributes:
        roots: Each tree's first node, and last the number of nodes.
        tree, depth: Where each node is.
        parent: -1 for a root.
        left: -1 for a leaf. The right child is the next node after the left.
        leaf: A leaf's number, as `Model.apply` gives it, and -1 for a split.
        column, left_bins, gain: A split's, as in `Structure`. Zero for a leaf.
        count, weight: The training rows that reached the node, and the sum of their sample weights.
        share: The node's share of its parent's weight.
        own_value: (nodes, 1), or (nodes, outputs) if they share trees. A leaf's entry in `Forest.values`, or the
            weighted mean of the leaves below a split.
        value: (nodes, outputs_per_tree). What that adds to the sums: `own_value` times the tree's direction, if any.
    """

    def __init__(self, forest: Forest, n_columns: int) -> None:
        forest = jax.tree.map(np.asarray, forest)
        forest.validate(n_columns)
        self.n_outputs, self.trees_per_round = forest.n_outputs, forest.trees_per_round
        self.n_trees = forest.n_rounds * self.trees_per_round
        children, column, left_bins, gain, count, weight = (
            array.reshape(self.n_trees, *array.shape[2:]) for array in (*forest.trees, forest.leaf_weight)
        )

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
        self.weight = weight[self.tree, leaf].astype(np.float64)
        values = forest.values.reshape(self.n_trees, self.n_outputs // self.trees_per_round, forest.values.shape[2])
        self.own_value = values[self.tree, :, leaf].astype(np.float64)
        self.share = np.ones(len(order))
        for level in self.levels[:0:-1]:
            self._summarise(level[::2], level[1::2])
        self.value = self.own_value
        if forest.directions is not None:
            self.value = self.own_value * forest.directions[self.round, :, self.place_in_round]
        self.outputs_per_tree = self.value.shape[1]

    def __len__(self) -> int:
        return len(self.tree)

    def _summarise(self, left: np.ndarray, right: np.ndarray) -> None:
        parent, value = self.parent[left], self.own_value
        self.count[parent] = self.count[left] + self.count[right]
        total = self.weight[parent] = self.weight[left] + self.weight[right]
        for side in (left, right):
            self.share[side] = np.divide(self.weight[side], total, out=np.full(len(total), 0.5), where=total > 0)
        value[parent] = self.share[left, None] * value[left] + self.share[right, None] * value[right]

    @property
    def round(self) -> np.ndarray:
        """Each node's round."""
        return self.tree // self.trees_per_round

    @property
    def place_in_round(self) -> np.ndarray:
        """Which of its round's trees each node is in."""
        return self.tree % self.trees_per_round

    @functools.cached_property
    def first_output(self) -> np.ndarray:
        """The output that each node's first value adds to."""
        return self.tree % (self.n_outputs // self.outputs_per_tree)

    def goes_left(self, nodes: np.ndarray, bins: np.ndarray | int) -> np.ndarray:
        """Whether each of `bins` goes left at its one of `nodes`; the two broadcast."""
        return (self.left_bins[nodes, bins >> 3] >> (bins & 7) & 1).astype(bool)

    def sum_by_output(self, nodes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The sum of these nodes' values under each row of `weights` (n, nodes), as (n, outputs)."""
        own = (self.first_output[nodes] == output for output in range(0, self.n_outputs, self.outputs_per_tree))
        return np.concatenate([weights[:, mine] @ self.value[nodes[mine]] for mine in own], axis=1)


def _levels(children: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each depth: each node's tree, its link as in `Structure.children`, and its parent's place in this order."""
    n_trees = len(children)
    tree, parent, n_before = np.arange(n_trees), np.full(n_trees, -1), 0
    link = np.where(children[:, 0, 0] == children[:, 0, 1], children[:, 0, 0], 0).astype(np.int64)
    while True:
        yield tree, link, parent
        splits = np.flatnonzero(link >= 0)
        if not len(splits):
            return
        parent, n_before = np.repeat(n_before + splits, 2), n_before + len(tree)
        tree, link = np.repeat(tree[splits], 2), children[tree[splits], link[splits]].ravel().astype(np.int64)
