"""Growing a round's trees, on any device.

A step is one pass over the rows: it searches the newborn leaves for their best splits, then splits a batch of leaves.
"""

from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.kernels import Kernels
from jaxboost.kernels.hashing import hash_bits
from jaxboost.kernels.interface import N_BINS, Growth, Structure, Table, TreeShape
from jaxboost.kernels.problem import WIDEST_STEP, Rules, TreeProblem, size_and_width
from jaxboost.limits import MAX_LEAVES
from jaxboost.trees import best_first
from jaxboost.trees.split import CATEGORY_SMOOTHING, Split, best_split, bounded_value, cut_spacings
from jaxboost.trees.statistics import COUNT, CURVATURE, quantize

_NARROW_STEP = 16  # the first levels share this width, as each width is compiled separately

T = TypeVar("T")


class _Leaves(NamedTuple):
    """What each leaf of a growing tree knows."""

    total: Array  # (L, planes)
    depth: Array
    node: Array  # its number among all the tree's nodes, in order of birth
    seed: Array  # for sampling its columns; it depends on the path from the root alone
    bounds: Array  # (L, 2) limits on its value from monotone splits above
    groups: Array  # (L, groups) interaction groups that hold every column on its path


class _Progress(NamedTuple):
    structure: Structure
    n_leaves: Array
    leaves: _Leaves
    best: Split  # (L,)
    histograms: Array  # (L, columns, planes, bins)
    leaf: Array  # (rows,)
    # Newborn siblings still to be searched, (2, width); L where there is none. The first of a pair is counted from
    # its rows and the second gets the rest of their parent's histogram.
    newborn: Array
    queue: best_first.Queue | None


def grow(kernels: Kernels, table: Table, growth: Growth, shape: TreeShape) -> tuple[Structure, Array]:
    """Grow T trees. Returns their splits and each row's leaf, (T, rows) uint16, inactive rows included."""
    growth = jax.lax.stop_gradient(growth)
    if grown := kernels.grow(table, growth, shape):
        return grown

    def one_tree(own: tuple[Array, Array, Array | None, Array]) -> tuple[Structure, Array]:
        gradient, curvature, monotone, seed = own
        single = growth._replace(gradient=gradient, curvature=curvature, monotone=monotone, seeds=seed)
        problem = _problem(kernels, table, single, shape)
        return kernels.grow_tree(table, problem, shape) or _Grower(kernels, table, problem, shape).grow()

    return jax.lax.map(one_tree, (growth.gradient, growth.curvature, growth.monotone, growth.seeds))


def _problem(kernels: Kernels, table: Table, growth: Growth, shape: TreeShape) -> TreeProblem:
    """From a `Growth` without its tree axis."""
    statistics = quantize(kernels, growth.gradient, growth.curvature, growth.active, growth.seeds)
    total, settings = statistics.total.astype(jnp.float32), growth.settings
    mean_curvature = total[CURVATURE] / jnp.maximum(total[COUNT], 1)
    rules = Rules(
        ridge=settings.reg_lambda * mean_curvature,
        category_smoothing=CATEGORY_SMOOTHING * mean_curvature,
        level_cost=settings.category_penalty * statistics.noise,
        min_rows=jnp.maximum(settings.min_samples_leaf, 1).astype(jnp.int32),
        cut_spacing=cut_spacings(table.n_bins, settings.max_cuts),
        monotone=growth.monotone,
        categorical=table.categorical,
    )
    return TreeProblem(
        statistics=statistics.rows,
        active=growth.active,
        total=statistics.total,
        gain_unit=statistics.gain_unit,
        rules=rules,
        columns=_sample(table.n_bins > 1, settings.colsample_bytree, hash_bits(~growth.seeds, 0)),
        column_share=settings.colsample_bynode,
        groups=growth.groups,
        max_splits=_limit(settings.max_leaves, shape.n_leaves) - 1,
        max_depth=_limit(settings.max_depth, MAX_LEAVES),
        seed=hash_bits(~growth.seeds, 1),
    )


def _sample(candidates: Array, share: Array, seed: Array) -> Array:
    """Keep the share of `candidates` whose columns hash lowest, and at least one. No two hashes are equal."""
    hashes = jnp.where(candidates, hash_bits(seed, jnp.arange(len(candidates))), ~jnp.uint32(0))
    n_kept = jnp.maximum(1, jnp.floor(share * candidates.sum().astype(share.dtype) + 0.5))
    return candidates & (hashes <= jnp.sort(hashes).at[n_kept.astype(jnp.int32) - 1].get(mode="clip"))


def _limit(setting: Array, most: int) -> Array:
    """A setting for which 0 means no limit, as an integer up to `most`."""
    return jnp.where(setting >= 1, jnp.minimum(setting, most), most).astype(jnp.int32)


def _put(arrays: T, index: Array, values: T) -> T:
    return jax.tree.map(lambda array, value: array.at[index].set(value, mode="drop"), arrays, values)


def _take(arrays: T, index: Array) -> T:
    return jax.tree.map(lambda array: array.at[index].get(mode="clip"), arrays)


class _Grower:
    """Grows one tree from `Kernels.histogram` and `Kernels.partition`."""

    def __init__(self, kernels: Kernels, table: Table, problem: TreeProblem, shape: TreeShape) -> None:
        self.kernels, self.table, self.problem, self.rules, self.shape = kernels, table, problem, problem.rules, shape
        self.size, self.width = size_and_width(shape)

    def grow(self) -> tuple[Structure, Array]:
        progress = self._grow_best_first() if self.shape.levels is None else self._grow_levels(self.shape.levels)
        tree, leaf = progress.structure._replace(count=progress.leaves.total[:, COUNT]), progress.leaf
        if progress.queue is None:
            return tree, leaf
        tree, final = best_first.prune(progress.queue, tree, self.problem.max_splits, self.shape.n_leaves)
        return tree, self._look_up(final, leaf).astype(leaf.dtype)

    def _grow_best_first(self) -> _Progress:
        return jax.lax.while_loop(self._unfinished, partial(self._step, width=self.width), self._root())

    def _grow_levels(self, depth: int) -> _Progress:
        """Levels that fit in one step are counted out in advance, so that a GPU need not report to the host."""
        progress = self._root()

        def levels(progress: _Progress, first: int, end: int) -> _Progress:
            width = min(2 ** max(end - 2, 0), self.width)
            return jax.lax.fori_loop(first, end, lambda _, progress: self._step(progress, width), progress)

        n_narrow = min(depth, _NARROW_STEP.bit_length() + 1)
        progress = levels(progress, 0, n_narrow)
        if depth > WIDEST_STEP.bit_length():
            return jax.lax.while_loop(self._unfinished, partial(self._step, width=self.width), progress)
        return levels(progress, n_narrow, depth) if depth > n_narrow else progress

    def _step(self, progress: _Progress, width: int) -> _Progress:
        return self._split(self._search(progress, width))

    def _unfinished(self, progress: _Progress) -> Array:
        if progress.queue is not None:  # a newborn may displace a split even when the draft is full
            return (progress.newborn < self.size).any()
        waiting = (progress.newborn < self.size).any() | (progress.best.gain > 0).any()
        return waiting & (progress.n_leaves < self.size)

    def _look_up(self, numbers: Array, leaf: Array) -> Array:
        """Each row's entry of `numbers` (L,), which float32 holds exactly."""
        return self.kernels.leaf_values(numbers[None].astype(jnp.float32), leaf[None])[0].astype(jnp.int32)

    def _root(self) -> _Progress:
        size, total = self.size, self.problem.total
        integers = partial(jnp.zeros, dtype=jnp.int32)
        structure = Structure(
            children=jnp.full((size - 1, 2), ~0, jnp.int32),
            column=integers(size - 1),
            left_bins=jnp.zeros((size - 1, 32), jnp.uint8),
            gain=jnp.zeros(size - 1, jnp.float32),
            count=integers(size),
        )
        leaves = _Leaves(
            total=integers((size, len(total))).at[0].set(total),
            depth=integers(size),
            node=integers(size),
            seed=jnp.full(size, self.problem.seed),
            bounds=jnp.tile(jnp.array([-jnp.inf, jnp.inf], jnp.float32), (size, 1)),
            groups=jnp.ones((size, len(self.problem.groups)), bool),
        )
        best = Split(jnp.zeros(size, jnp.float32), integers(size), leaves.total, jnp.zeros((size, 32), jnp.uint8))
        histograms = integers((size, len(self.problem.columns), len(total), N_BINS))
        leaf = jnp.zeros_like(self.problem.active, jnp.uint16)
        newborn = jnp.full((2, self.width), size, jnp.int32).at[0, 0].set(0)
        queue = best_first.empty_queue(size) if self.shape.levels is None else None
        return _Progress(structure, jnp.int32(1), leaves, best, histograms, leaf, newborn, queue)

    def _can_split(self, leaves: _Leaves) -> Array:
        return (leaves.depth < self.problem.max_depth) & (leaves.total[..., COUNT] // 2 >= self.rules.min_rows)

    def _search(self, progress: _Progress, width: int) -> _Progress:
        """Find the best splits of the newborn leaves, of which there are at most `width` pairs."""
        newborn = progress.newborn[:, :width]
        slots = jnp.full(self.size, width, jnp.int32)
        slots = slots.at[newborn[0]].set(jnp.arange(width, dtype=jnp.int32), mode="drop")
        slot = jnp.where(self.problem.active, self._look_up(slots, progress.leaf), width)
        counted = self.kernels.histogram(self.table, self.problem.statistics, slot, width)
        parent = progress.histograms.at[newborn.min(0)].get(mode="clip")
        histograms, index = jnp.concatenate([counted, parent - counted]), newborn.ravel()

        def search_leaf(histogram: Array, leaf: _Leaves) -> Split:
            allowed, groups = self.problem.columns, self.problem.groups
            if len(groups):
                allowed &= (groups & leaf.groups[:, None]).any(0)
            allowed = _sample(allowed, self.problem.column_share, hash_bits(leaf.seed, 0))
            allowed &= self._can_split(leaf)
            return best_split(histogram, leaf.total, allowed, leaf.bounds, leaf.seed, self.rules)

        leaves, queue = _take(progress.leaves, index), progress.queue
        found = jax.vmap(search_leaf)(histograms, leaves)
        return progress._replace(
            best=_put(progress.best, index, found),
            histograms=progress.histograms.at[index].set(histograms, mode="drop"),
            queue=queue and best_first.enqueue(queue, leaves.node, found.gain, index < self.size),
        )

    def _choose(self, progress: _Progress) -> Array:
        """The leaves to split next, padded with L: the most promising, or those of the shallowest level."""
        size, ready = self.size, progress.best.gain > 0
        if progress.queue is not None:
            node = progress.leaves.node
            chosen, real = best_first.candidates(progress.queue, node, ready, self.problem.max_splits, self.width)
            return jnp.where(real, chosen, size)
        depth = progress.leaves.depth
        ready &= depth == jnp.where(ready, depth, size).min()
        chosen = jnp.flatnonzero(ready, size=self.width, fill_value=size).astype(jnp.int32)
        return jnp.where(jnp.arange(self.width) < size - progress.n_leaves, chosen, size)

    def _children(self, parent: _Leaves, split: Split, node: Array) -> tuple[_Leaves, _Leaves]:
        left_total, right_total = split.left, parent.total - split.left
        left_bounds = right_bounds = parent.bounds
        if self.rules.monotone is not None:  # the two sides meet halfway between their values
            middle = sum(bounded_value(side, self.rules, parent.bounds) for side in (left_total, right_total)) / 2
            direction = self.rules.monotone[split.column]
            rising, falling = direction > 0, direction < 0
            left_bounds = jnp.where(jnp.stack([falling, rising]), middle, parent.bounds)
            right_bounds = jnp.where(jnp.stack([rising, falling]), middle, parent.bounds)
        depth, groups = parent.depth + 1, parent.groups & self.problem.groups[:, split.column]
        left = _Leaves(left_total, depth, 2 * node + 1, hash_bits(parent.seed, 1), left_bounds, groups)
        right = _Leaves(right_total, depth, 2 * node + 2, hash_bits(parent.seed, 2), right_bounds, groups)
        return left, right

    def _recorded(self, tree: Structure, split: Split, link: Array, left: Array, right: Array) -> Structure:
        """`tree` with the splits that make these leaves. `link` is each one's place among the flattened children."""
        node = right - 1
        children = tree.children.ravel().at[link].set(node, mode="drop").reshape(-1, 2)
        return tree._replace(
            children=children.at[node].set(~jnp.stack([left, right], 1), mode="drop"),
            column=tree.column.at[node].set(split.column, mode="drop"),
            left_bins=tree.left_bins.at[node].set(split.left_bins, mode="drop"),
            gain=tree.gain.at[node].set(split.gain * self.problem.gain_unit, mode="drop"),
        )

    def _split(self, progress: _Progress) -> _Progress:
        """Split the chosen leaves. The left child keeps its parent's number. Indices out of range are padding."""
        size, best, queue = self.size, progress.best, progress.queue
        chosen = self._choose(progress)
        real = chosen < size
        born = jnp.where(real, progress.n_leaves + jnp.arange(self.width, dtype=jnp.int32), size)
        node, split, parents = born - 1, _take(best, chosen), _take(progress.leaves, chosen)
        left, right = jax.vmap(self._children)(parents, split, node)

        link = jnp.where(real & (parents.node > 0), parents.node - 1, 2 * size)  # nothing points at the root
        structure = self._recorded(progress.structure, split, link, chosen, born)
        right_leaf = jnp.arange(size, dtype=jnp.int32).at[chosen].set(born, mode="drop")
        leaf = self.kernels.partition(self.table, progress.leaf, best.column, best.left_bins, right_leaf)

        pairs = jnp.stack([chosen, born])
        left_is_smaller = left.total[:, COUNT] <= right.total[:, COUNT]
        newborn = jnp.where(left_is_smaller[None], pairs, pairs[::-1])
        if queue is None:
            either_can_split = self._can_split(left) | self._can_split(right)
            newborn = jnp.where(either_can_split[None], newborn, size)
        else:  # every node takes a place in the queue, even one that cannot split
            queue = queue._replace(split_node=queue.split_node.at[node].set(parents.node, mode="drop"))
        children = jax.tree.map(lambda *sides: jnp.concatenate(sides), left, right)
        return progress._replace(
            structure=structure,
            n_leaves=progress.n_leaves + real.sum(dtype=jnp.int32),
            leaves=_put(progress.leaves, pairs.ravel(), children),
            best=best._replace(gain=best.gain.at[chosen].set(0, mode="drop")),
            leaf=leaf,
            newborn=newborn,
            queue=queue,
        )
