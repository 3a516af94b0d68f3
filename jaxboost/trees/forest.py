"""An ensemble of trees: its arrays, their validation, joining and slicing, and the scores of binned rows."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost import limits
from jaxboost.compiler.fork import refuse_if_forked
from jaxboost.compiler.scopes import standard_promotion, unshared
from jaxboost.data.dataset import is_traced
from jaxboost.kernels import host, routing
from jaxboost.kernels.interface import N_BINS, Structure
from jaxboost.kernels.sparse import Bins
from jaxboost.trees.domain import into_domain, out_of_domain

AnyArray = np.ndarray | jax.Array
_UNUSED = ~0  # both children of a split that a tree has room for and does not use


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Forest:
    """R rounds of T trees with room for L leaves, which add up to K scores. T is K, or 1 if the outputs share trees.

    It is a pytree. Concrete arrays are scored on the host in float64, and traced ones in JAX.

    Attributes:
        trees: The splits, indexed (R, T).
        values: (R, K, L). The leaf values, learning rate included.
        start: (K,). The constant that the trees are added to, before the link into the `domain`.
        directions: (R, K, K), only if T is K. Tree t of round r adds `directions[r, :, t] * values[r, t, leaf]` to
            the K sums. None is the identity.
        weight: (R, T, L). The sum of the sample weights in each leaf. None means that `trees.count` serves.
        domain: (2, K). Each output's low and high edge, between which `into_domain` takes the sums. None is no edge.
    """

    trees: Structure
    values: AnyArray
    start: AnyArray
    directions: AnyArray | None = None
    weight: AnyArray | None = None
    domain: AnyArray | None = None

    @classmethod
    def empty(cls, start: np.ndarray, domain: np.ndarray | None, n_trees: int) -> "Forest":
        """A forest of no rounds."""
        splits = 0, n_trees, 1
        trees = Structure._make(
            [
                np.zeros((*splits, 2), np.int32),
                np.zeros(splits, np.int32),
                np.zeros((*splits, N_BINS // 8), np.uint8),
                np.zeros(splits, np.float32),
                np.zeros((0, n_trees, 2), np.int32),
            ]
        )
        return cls(trees, np.zeros((0, len(start), 2), start.dtype), start, domain=domain)

    @property
    def n_rounds(self) -> int:
        return self.values.shape[-3]

    @property
    def n_outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def trees_per_round(self) -> int:
        return self.trees.column.shape[-2]

    @property
    def leaf_weight(self) -> AnyArray:
        """What each leaf counts for in a mean over the training rows, (R, T, L)."""
        return self.trees.count if self.weight is None else self.weight

    @functools.cached_property
    def is_traced(self) -> bool:
        return is_traced(self)

    @functools.cached_property
    def depth(self) -> int | None:
        """The most splits on the way to a leaf, and at least 1. None if the trees are traced."""
        return None if is_traced(self.trees) else _depth(np.asarray(self.trees.children))

    def known_to_have(self, depth: int | None) -> "Forest":
        """A copy of traced trees that knows their `depth`."""
        forest = self.replace()
        vars(forest)["depth"] = depth
        return forest

    def replace(self, **changes: Any) -> "Forest":
        """A copy with some arrays changed."""
        return dataclasses.replace(self, **changes)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def scores(self, bins: Bins | jax.Array) -> AnyArray:
        """The scores that the loss takes, without any offset, for `bins` (rows, columns), as (K, rows)."""
        return self.link(self.sums(bins))

    def sums(self, bins: Bins | jax.Array) -> AnyArray:
        """The start plus each row's leaf values, (K, rows): the scores before the link into the domain."""
        if self.is_traced or isinstance(bins, jax.core.Tracer):
            refuse_if_forked("Prediction under jit, vmap or grad")
            with standard_promotion():
                forest = unshared(self).expanded()
                return routing.sum_trees(bins, *forest.trees[:3], forest.values, self.depth) + forest.start[:, None]
        self.validate(bins.shape[1])
        sums = self._on_host.sums(bins)
        sums += np.asarray(self.start)[:, None]
        return sums

    def leaves(self, bins: Bins | jax.Array) -> AnyArray:
        """Each row's leaf in each tree, (R, T, rows)."""
        if self.is_traced or isinstance(bins, jax.core.Tracer):
            refuse_if_forked("Prediction under jit, vmap or grad")
            with standard_promotion():
                return routing.find_leaves(bins, *self.trees[:3], self.depth)
        self.validate(bins.shape[1])
        leaves = self._on_host.leaves(bins)
        return leaves.reshape(self.n_rounds, self.trees_per_round, len(bins))

    def link(self, sums: AnyArray) -> AnyArray:
        """The scores, from `sums` (K, ...)."""
        if self.domain is None:
            return sums
        if is_traced((self.domain, sums)):
            with standard_promotion():
                return into_domain(unshared(self.domain), unshared(sums))
        return into_domain(np.asarray(self.domain), np.asarray(sums))

    @property
    def linked_start(self) -> AnyArray:
        """The score of a forest with no rounds. In a batch of forests, that of each."""
        if self.domain is None:
            return self.start
        xp = jnp if self.is_traced else np
        edges = xp.moveaxis(xp.asarray(self.domain), -2, 0).reshape(2, -1)
        return into_domain(edges, xp.asarray(self.start).ravel()).reshape(self.start.shape)

    def with_linked_start(self, score: AnyArray) -> "Forest":
        """A copy whose `linked_start` is `score`."""
        if self.domain is None:
            return self.replace(start=score)
        if is_traced((self.domain, score)):
            return self.replace(start=out_of_domain(jnp.asarray(self.domain), jnp.asarray(score)))
        domain, score = np.asarray(self.domain), np.asarray(score, np.float64)
        if not ((domain[0] < score) & (score < domain[1])).all():
            raise ValueError(f"start must be inside the loss's domain, from {domain[0]} to {domain[1]}, not {score}.")
        return self.replace(start=out_of_domain(domain, score))

    def rounds(self, chosen: slice | np.ndarray) -> "Forest":
        """Some of the rounds, with the same start and domain."""
        by_round = self.trees, self.values, self.directions, self.weight
        trees, values, directions, weight = jax.tree.map(lambda a: on_host_if_concrete(a)[chosen], by_round)
        return self.replace(trees=trees, values=values, directions=directions, weight=weight)

    def scaled(self, factor: float) -> "Forest":
        """With every leaf's value, and every split's gain, multiplied by `factor`."""
        gain, values = (each * each.dtype.type(factor) for each in (self.trees.gain, self.values))
        return self.replace(trees=self.trees._replace(gain=gain), values=values)

    def with_columns_moved(self, first: int, distance: int) -> "Forest":
        """With the splits on columns from `first` on now that much further along."""
        column = self.trees.column
        return self.replace(trees=self.trees._replace(column=column + np.int32(distance) * (column >= first)))

    def expanded(self) -> "Forest":
        """The same scores without `directions`: each tree becomes a round of its own, whose leaves hold K values."""
        if self.directions is None:
            return self
        n_trees, n_leaves = self.n_rounds * self.n_outputs, self.values.shape[2]
        moves = self.directions.swapaxes(1, 2)[..., None] * self.values[:, :, None]
        trees, weight = jax.tree.map(lambda a: a.reshape(n_trees, 1, *a.shape[2:]), (self.trees, self.weight))
        return Forest(trees, moves.reshape(n_trees, self.n_outputs, n_leaves), self.start, None, weight, self.domain)

    def trimmed(self) -> "Forest":
        """A NumPy copy without spare room for leaves, identity directions or an edgeless domain. Traced, itself."""
        if self.is_traced:
            return self
        forest = jax.tree.map(np.asarray, self)
        most_leaves = -int(forest.trees.children.min(initial=~1))
        forest = forest._with_room(most_leaves)
        if forest.directions is not None and (forest.directions == np.eye(self.n_outputs)).all():
            forest = forest.replace(directions=None)
        if forest.domain is not None and not np.isfinite(forest.domain).any():
            forest = forest.replace(domain=None)
        return forest

    @staticmethod
    def join(forests: Sequence["Forest"]) -> "Forest":
        """The forests' rounds end to end, trimmed, with the start and the domain of the first."""
        forests = [forest.trimmed() for forest in forests]
        xp = jnp if any(forest.is_traced for forest in forests) else np
        n_outputs, n_leaves = forests[0].n_outputs, max(forest.values.shape[2] for forest in forests)
        n_trees = max(forest.trees_per_round for forest in forests)
        directed = any(forest.directions is not None for forest in forests)
        weighted = any(forest.weight is not None for forest in forests)

        def by_round(forest: Forest) -> tuple[Structure, AnyArray, AnyArray | None, AnyArray | None]:
            forest = forest._with_room(n_leaves)
            directions = forest.directions
            if directed and directions is None:
                directions = xp.tile(xp.eye(n_outputs, dtype=forest.values.dtype), (forest.n_rounds, 1, 1))
            weight = forest.weight
            if weighted and weight is None:
                weight = forest.trees.count.astype(np.float32)
            # Beside rounds with a tree for each output, a shared tree is repeated for each.
            trees, weight = jax.tree.map(
                lambda a: xp.broadcast_to(a, (len(a), n_trees, *a.shape[2:])), (forest.trees, weight)
            )
            return trees, forest.values, directions, weight

        with standard_promotion():
            trees, values, directions, weight = jax.tree.map(lambda *a: xp.concatenate(a), *map(by_round, forests))
        return Forest(trees, values, forests[0].start, directions, weight, forests[0].domain)

    def validate(self, n_columns: int) -> None:
        """Raise a ValueError unless the concrete arrays are one forest, on a table of `n_columns` binned columns."""
        _require(self._columns_needed <= n_columns, "a split is on a column that it lacks")

    @functools.cached_property
    def _columns_needed(self) -> int:
        """One more than the last column that is split on. Finding it runs, once, the checks that need no table."""
        forest = jax.tree.map(np.asarray, self)
        _check_shapes(forest)
        _check_links(forest.trees.children)
        _require((forest.trees.column >= 0).all(), "a split is on a column that it lacks")
        _require((forest.trees.count >= 0).all(), "a leaf has a negative row count")
        _require(not (forest.leaf_weight < 0).any(), "a leaf has a negative weight")
        _require(forest.domain is None or (forest.domain[0] < forest.domain[1]).all(), "its domain is empty")
        return int(forest.trees.column.max(initial=0)) + 1

    @functools.cached_property
    def _on_host(self) -> host.PackedTrees:
        forest = unshared(jax.tree.map(np.asarray, self)).expanded()
        return host.PackedTrees(forest.trees, forest.values)

    def _with_room(self, n_leaves: int) -> "Forest":
        """Cut or padded to room for `n_leaves` leaves in a tree."""
        xp = jnp if self.is_traced else np

        def resized(array: AnyArray, size: int, fill: int = 0) -> AnyArray:
            if size <= array.shape[2]:
                return array[:, :, :size].copy()
            spare = xp.full((*array.shape[:2], size - array.shape[2], *array.shape[3:]), fill, array.dtype)
            return xp.concatenate([array, spare], 2)

        children, *of_splits, count = self.trees
        splits = resized(children, n_leaves - 1, _UNUSED), *(resized(array, n_leaves - 1) for array in of_splits)
        return self.replace(
            trees=Structure._make([*splits, resized(count, n_leaves)]),
            values=resized(self.values, n_leaves),
            weight=None if self.weight is None else resized(self.weight, n_leaves),
        )


def on_host_if_concrete(array: AnyArray) -> AnyArray:
    """The array as NumPy's, unless it is traced. Slicing a JAX array would compile a program for each size."""
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def _depth(children: np.ndarray) -> int:
    children = children.reshape(-1, *children.shape[-2:])
    tree, node = np.arange(len(children)), np.zeros(len(children), int)
    for depth in range(1, children.shape[1]):
        below = children[tree, node]
        # Damaged links may meet, and the paths would then double at each level.
        tree, node = np.divmod(np.unique((tree[:, None] * children.shape[1] + below)[below >= 0]), children.shape[1])
        if not len(node):
            return depth
    return children.shape[1]


def _require(holds: bool | np.bool_, fault: str) -> None:
    if not holds:
        raise ValueError(f"The model is damaged: {fault}.")


def _check_shapes(forest: Forest) -> None:
    if forest.values.ndim > 3:
        raise ValueError(
            "This Model holds a batch of models. Use it under jax.vmap, or take one: "
            "jax.tree.map(lambda a: a[0], model)."
        )
    _require(forest.values.ndim == 3 and forest.trees.column.ndim == 3, "its arrays do not have matching shapes")
    n_rounds, n_outputs, n_leaves = forest.values.shape
    _require(2 <= n_leaves <= limits.MAX_LEAVES, f"its trees have room for {n_leaves:,} leaves")
    _require(1 <= n_outputs <= limits.MAX_OUTPUTS, f"it has {n_outputs:,} outputs")
    shared = forest.trees_per_round == 1 and forest.directions is None
    n_trees = 1 if shared else n_outputs
    splits, leaves = (n_rounds, n_trees, n_leaves - 1), (n_rounds, n_trees, n_leaves)
    shapes = {
        "children": (*splits, 2),
        "column": splits,
        "left_bins": (*splits, N_BINS // 8),
        "gain": splits,
        "count": leaves,
        "start": (n_outputs,),
        "directions": (n_rounds, n_outputs, n_outputs),
        "weight": leaves,
        "domain": (2, n_outputs),
    }
    arrays = forest.trees._asdict() | vars(forest)
    for name, shape in shapes.items():
        matching = arrays[name] is None or arrays[name].shape == shape
        _require(matching, f"{name} and values do not have matching shapes")


def _check_links(children: np.ndarray) -> None:
    """A tree of m splits uses the first m, and links to splits 1 to m - 1 and leaves 0 to m once each, downwards."""
    room = children.shape[2]
    children, split = children.reshape(-1, room, 2), np.arange(room)
    n_splits = (children[..., 0] != children[..., 1]).sum(1, keepdims=True)
    used = np.broadcast_to((split < n_splits)[..., None], children.shape)
    downwards = (children < 0) | (children > split[:, None])
    _require((children[~used] == _UNUSED).all() and downwards.all(), "a tree's links do not lead from root to leaves")

    # In rising order, the links are ~m to ~0, then 1 to m - 1, and then `last`, which stands for each unused one.
    last, place = room + 1, np.arange(2 * room)
    links = np.sort(np.where(used, children, last).reshape(len(children), 2 * room))
    expected = np.where(place <= n_splits, place - n_splits - 1, place - n_splits)
    expected = np.where(place < 2 * n_splits, expected, last)
    _require((links == expected).all(), "a tree's links do not reach each of its nodes once")
