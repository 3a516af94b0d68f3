"""Sizing and launching the kernels of grow.cu."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxboost.kernels.cuda.launcher import Gpu
from jaxboost.kernels.interface import N_BINS, Structure, Table, TreeShape
from jaxboost.kernels.problem import WIDEST_STEP, TreeProblem, size_and_width

_SET_WORDS = N_BINS // 32


def defines(gpu: Gpu, n_planes: int, n_columns: int) -> dict[str, int]:
    """What grow.cu is compiled with. It checks the sizes of its structures against these."""
    widest_strip = 2 ** ((gpu.shared_words // (n_planes * N_BINS)).bit_length() - 1)
    split_words = 2 + n_planes + _SET_WORDS
    return {
        "PLANES": n_planes,
        "STRIP": min(32, 2 ** (n_columns - 1).bit_length(), widest_strip),
        "WIDEST": WIDEST_STEP,
        "TREE_WORDS": 10 + n_planes,
        "SPLIT_WORDS": split_words,
        "NODE_WORDS": 9 + n_planes + split_words,
        "PASS_WORDS": 4 + WIDEST_STEP * (6 + _SET_WORDS),
        "RECORD_WORDS": -(-n_planes // 4) * 4,
        "SPACE_WORDS": (8 + 4 * n_planes) * N_BINS,
    }


class _Draft(NamedTuple):
    """The arrays that the kernels update. The first five are those of `choose`."""

    pass_: Array
    nodes: Array
    open_groups: Array
    listed: Array
    pair_of_leaf: Array
    counted: Array
    leaf: Array
    histograms: Array
    goes_on: Array


def _words(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.int32)


def _packed_tree(problem: TreeProblem) -> Array:
    """The `Tree` of draft.cuh."""
    rules = problem.rules
    floats = rules.ridge, rules.category_smoothing, rules.level_cost, problem.column_share, problem.gain_unit
    integers = rules.min_rows, problem.max_splits, problem.max_depth, np.int32(rules.monotone is not None), problem.seed
    words = [jax.lax.bitcast_convert_type(each, jnp.int32)[None] for each in (*floats, *integers)]
    return jnp.concatenate([*words, problem.total])


def _packed_columns(problem: TreeProblem) -> Array:
    """Each `Column` of draft.cuh."""
    rules, absent = problem.rules, np.zeros(len(problem.columns), np.int32)
    fields = problem.columns, rules.cut_spacing, rules.monotone, rules.categorical
    return jnp.stack([absent if field is None else field.astype(jnp.int32) for field in fields], axis=1)


class Grower:
    """Grows one tree on this device's rows. If they are a share of a mesh's, `axis` names it."""

    def __init__(self, gpu: Gpu, table: Table, problem: TreeProblem, shape: TreeShape, axis: str | None) -> None:
        self.gpu, self.table, self.problem, self.shape, self.axis = gpu, table, problem, shape, axis
        (self.n_rows, self.n_columns), self.n_groups = table.bins.shape, len(problem.groups)
        self.size, self.width = size_and_width(shape)
        self.sizes = defines(gpu, len(problem.total), self.n_columns)
        self.launch = gpu.module("grow.cu", **self.sizes).launch
        self.tree, self.columns = _packed_tree(problem), _packed_columns(problem)
        self.groups = problem.groups if self.n_groups else jnp.zeros(1, bool)
        self.by_column, self.statistics = table.by_column, problem.statistics[:-1]  # an active row counts as 1

    def grow(self) -> tuple[Structure, Array]:
        """Levels that fit in one pass are counted out in advance, so that the GPU need not report to the host."""
        draft, levels = self._plant(), self.shape.levels
        n_counted_out = 0 if levels is None else min(levels, WIDEST_STEP.bit_length())
        for level in range(n_counted_out):
            draft = self._pass(draft, min(2 ** max(level - 1, 0), self.width))
        if levels == n_counted_out:
            draft, _ = self._route("move_rows", draft)
        else:
            draft = jax.lax.while_loop(lambda draft: draft.goes_on, lambda draft: self._pass(draft, self.width), draft)
        return self._finish(draft)

    def _plant(self) -> _Draft:
        n_nodes, n_planes = 2 * self.size - 1, self.sizes["PLANES"]
        shapes = [
            _words(self.sizes["PASS_WORDS"]),
            _words(n_nodes, self.sizes["NODE_WORDS"]),
            ShapeDtypeStruct((n_nodes, max(self.n_groups, 1)), bool),
            _words(n_nodes),
            _words(self.size),
            _words(self.width, n_planes, N_BINS, self.n_columns),
            ShapeDtypeStruct((self.n_rows,), jnp.uint16),
            _words(self.size, self.n_columns, n_planes, N_BINS),
            ShapeDtypeStruct((), bool),
        ]
        integers = self.n_rows, self.n_columns, self.n_groups, self.size, self.width, self.axis is None
        blocks = 4 * self.gpu.multiprocessors
        return _Draft(*self.launch("plant", [self.tree], shapes, integers, blocks=blocks, shared_words=0))

    def _pass(self, draft: _Draft, most_pairs: int) -> _Draft:
        if self.axis is None:
            draft, records = self._route("route", draft)
        else:
            draft, records = self._route("group_rows", self._route("move_rows", draft)[0])
        return self._choose(*self._search(self._count(draft, records, most_pairs), most_pairs))

    def _route(self, kernel: str, draft: _Draft) -> tuple[_Draft, Array]:
        records = _words(1 if kernel == "move_rows" else self.n_rows, self.sizes["RECORD_WORDS"])
        pass_, leaf, written = self.launch(
            kernel,
            [self.by_column, self.problem.active, self.statistics, draft.pair_of_leaf],
            [draft.pass_, draft.leaf, records],
            [self.n_rows],
            blocks=self.gpu.tiles(self.n_rows),
            shared_words=self.sizes["SPACE_WORDS"],
        )
        return draft._replace(pass_=pass_, leaf=leaf), written

    def _count(self, draft: _Draft, records: Array, most_pairs: int) -> _Draft:
        strip = self.sizes["STRIP"]
        n_strips = -(-self.n_columns // strip)
        (counted,) = self.launch(
            "histogram",
            [self.table.bins, records, draft.pass_],
            [draft.counted],
            [self.n_columns, self.gpu.least_share],
            blocks=max(2 * self.gpu.multiprocessors // n_strips, 1) * n_strips,
            shared_words=self.sizes["PLANES"] * N_BINS * strip,
        )
        if self.axis is not None:
            counted = jax.lax.dynamic_update_slice_in_dim(counted, jax.lax.psum(counted[:most_pairs], self.axis), 0, 0)
        return draft._replace(counted=counted)

    def _search(self, draft: _Draft, most_pairs: int) -> tuple[_Draft, Array]:
        counted, histograms, found = self.launch(
            "search",
            [self.tree, self.columns, self.groups, draft.open_groups, draft.nodes, draft.pass_],
            [draft.counted, draft.histograms, _words(2 * most_pairs, self.n_columns, self.sizes["SPLIT_WORDS"])],
            [self.n_columns, self.n_groups],
            blocks=most_pairs * self.n_columns,
            shared_words=self.sizes["SPACE_WORDS"],
        )
        return draft._replace(counted=counted, histograms=histograms), found

    def _choose(self, draft: _Draft, found: Array) -> _Draft:
        *updated, goes_on = self.launch(
            "choose",
            [self.tree, self.columns, self.groups, found],
            [*draft[:5], ShapeDtypeStruct((), bool)],
            [self.n_columns, self.n_groups, self.size, self.width, self.shape.levels is None, self.axis is None],
            blocks=1,
            shared_words=self.sizes["SPACE_WORDS"],
        )
        return _Draft._make([*updated, draft.counted, draft.leaf, draft.histograms, goes_on])

    def _finish(self, draft: _Draft) -> tuple[Structure, Array]:
        n_splits = self.shape.n_leaves - 1
        shapes = [
            _words(n_splits, 2),
            _words(n_splits),
            ShapeDtypeStruct((n_splits, N_BINS // 8), jnp.uint8),
            ShapeDtypeStruct((n_splits,), jnp.float32),
            _words(n_splits + 1),
            ShapeDtypeStruct((self.size,), jnp.uint16),
        ]
        read = [self.tree, draft.pass_, draft.nodes]
        *tree, final_leaf = self.launch("finish", read, shapes, [n_splits + 1], blocks=1, shared_words=0)
        if self.shape.levels is not None:  # no split was dropped
            return Structure(*tree), draft.leaf
        return Structure(*tree), final_leaf.at[draft.leaf].get(mode="promise_in_bounds")
