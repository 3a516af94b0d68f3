"""Training data: checked and binned once on the host, then kept on the device."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost import limits
from jaxboost.data.binner import Binner
from jaxboost.data.columns import Columns, open_table
from jaxboost.data.targets import needs_float64, read_group, read_offset, read_target, read_weight
from jaxboost.kernels import host
from jaxboost.kernels.interface import Table

TRAIN, HELD_OUT, FIRST_EVAL = 0, 1, 2  # the parts that a row can be in


class EvalSet(NamedTuple):
    """Rows whose loss is reported each round and which are never trained on. A plain tuple will do."""

    X: Any
    y: Any
    sample_weight: Any = None
    offset: Any = None
    group: Any = None


class Rows(NamedTuple):
    """The training rows, then each evaluation set's, then padding of weight zero.

    Rows that are not trained on go down each tree as it grows, so scoring them costs no prediction.
    """

    table: Table
    y: Any
    weight: Array  # (rows,)
    part: Array  # (rows,) uint16
    n_train: Array
    offset: Array | None  # (K or 1, rows)
    group: Array | None  # (rows,) int32
    members: tuple[Array, ...]  # for groups of about one size, (groups, size) row numbers padded with -1

    @property
    def training_weight(self) -> Array:
        return jnp.where(self.part == TRAIN, self.weight, 0)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """What the host knows of a Dataset."""

    binner: Binner
    sizes: tuple[int, ...]  # of the training rows and each evaluation set
    dtype: np.dtype
    platform: str
    kept: np.ndarray | None = dataclasses.field(default=None, compare=False)  # the rows' numbers in the user's X


class _Part(NamedTuple):
    table: Columns
    y: Any
    weight: np.ndarray | None
    offset: np.ndarray | None
    group: np.ndarray | None


@jax.tree_util.register_pytree_node_class
class Dataset:
    """Features, targets and weights, ready to boost. A pytree, so it can be passed to transformed functions.

    Args:
        X: A NumPy or JAX array, a pandas, polars or Arrow frame, or a SciPy sparse matrix.
        y: An array or any pytree of arrays, each with one entry for each row.
        sample_weight: Relative weights. A row of weight zero is left out.
        offset: Added to the scores, (rows,) or (rows, outputs).
        group: Each row's group label. Held-out splits and row sampling keep groups whole.
        eval_set: An `EvalSet` or a tuple such as `(X, y)`, or a list of them.
        max_bin: The most bins for a numeric feature, from 2 to 256.
        categorical_features: Names or positions of numeric columns that hold category codes.
        binner: A fitted model's `binner`, to bin as it does.
        drop_weightless: Remove rows of weight zero, so that `replace` cannot bring them back.
    """

    rows: Rows
    layout: Layout

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        offset: Any = None,
        group: Any = None,
        eval_set: Any = None,
        max_bin: int = 255,
        categorical_features: Sequence[int | str] = (),
        binner: Binner | None = None,
        drop_weightless: bool = False,
    ) -> None:
        if is_traced((X, y, sample_weight, offset, group)):
            raise TypeError(
                "Binning runs on the host and cannot be traced. Build the Dataset outside jit, vmap or grad, "
                "and use data.replace(y=..., sample_weight=..., offset=...) and jaxboost.boost inside."
            )
        if isinstance(max_bin, bool) or not isinstance(max_bin, int | np.integer) or not 2 <= max_bin <= limits.MAX_BIN:
            raise ValueError(f"max_bin must be an integer from 2 to {limits.MAX_BIN}, not {max_bin!r}.")
        train = _read_part(EvalSet(X, y, sample_weight, offset, group), "")
        others = [_read_part(each, f"eval_set[{i}].") for i, each in enumerate(_eval_sets(eval_set))]
        for i, other in enumerate(others):
            _check_alike(train, other, f"eval_set[{i}]")

        weighted = None if train.weight is None or train.weight.all() else np.flatnonzero(train.weight)
        binner = binner or Binner.fit(train.table, weighted, int(max_bin), categorical_features)
        kept = weighted if drop_weightless else None
        if kept is not None:
            train = _Part(train.table, *jax.tree.map(lambda values: values[kept], train[1:]))
        sizes = (train.table.n_rows if kept is None else len(kept), *(other.table.n_rows for other in others))
        limits.require("Rows", sum(sizes), limits.MAX_ROWS)
        limits.require("Cells in X", sum(sizes) * len(binner.source), limits.MAX_CELLS)

        wide = jax.config.jax_enable_x64 or any(map(needs_float64, jax.tree.leaves((train.y, train.offset))))
        dtype = np.dtype(np.float64 if wide else np.float32)
        with jax.enable_x64(wide):
            self.rows = jax.device_put(_assemble([train, *others], sizes, binner, kept, dtype))
        device = jax.config.jax_default_device or jax.default_backend()
        self.layout = Layout(binner, sizes, dtype, getattr(device, "platform", device), kept)

    @property
    def n_rows(self) -> int:
        """The number of training rows."""
        return self.layout.sizes[0]

    @property
    def binner(self) -> Binner:
        return self.layout.binner

    def replace(self, *, y: Any = None, sample_weight: Any = None, offset: Any = None) -> "Dataset":
        """A Dataset with the same bins and other per-row values, which may be traced."""
        n, rows = self.n_rows, self.rows
        wide = self.layout.dtype == np.float64 or jax.config.jax_enable_x64

        def with_new(old: Array, new: Any, name: str) -> Array:
            if jnp.shape(new) != (n, *old.shape[1:]):
                raise ValueError(f"{name} must have shape {(n, *old.shape[1:])}, not {jnp.shape(new)}.")
            floating = jnp.issubdtype(jnp.result_type(new), jnp.floating)
            return old.astype(rows.weight.dtype if floating else old.dtype).at[:n].set(new)

        with jax.enable_x64(wide):
            if sample_weight is not None:
                weight = sample_weight if is_traced(sample_weight) else read_weight(sample_weight, n)
                rows = rows._replace(weight=with_new(rows.weight, weight / weight.mean(), "sample_weight"))
            if y is not None:
                y = y if is_traced(y) else read_target(y, n, None)
                if not wide and not is_traced(y) and any(map(needs_float64, jax.tree.leaves(y))):
                    raise ValueError("The new y needs float64, which this Dataset does not hold. Build a new Dataset.")
                rows = rows._replace(y=jax.tree.map(lambda old, new: with_new(old, new, "y"), rows.y, y))
            if offset is not None:
                offset = offset.reshape(n, -1) if is_traced(offset) else read_offset(offset, n, None)
                shape = (len(rows.weight), offset.shape[1])
                old = jnp.zeros(shape, rows.weight.dtype) if rows.offset is None else rows.offset.T
                rows = rows._replace(offset=with_new(jnp.broadcast_to(old, shape), offset, "offset").T)
        return self.with_rows(rows)

    def with_rows(self, rows: Rows) -> "Dataset":
        changed = copy.copy(self)
        changed.rows = rows
        return changed

    def hold_out(self, held: np.ndarray) -> "Dataset":
        """A Dataset in which the training rows marked in `held` are only scored."""
        part = np.array(self.rows.part)
        part[: self.n_rows] = np.where(held, HELD_OUT, TRAIN)
        return self.with_rows(self.rows._replace(part=jax.device_put(part, self.rows.part.sharding)))

    def row_number(self, row: int) -> int:
        """The number that a training row had in the user's X."""
        return row if self.layout.kept is None else int(self.layout.kept[row])

    def __repr__(self) -> str:
        return f"Dataset({self.n_rows:,} rows, {len(self.binner.features):,} features)"

    def tree_flatten(self) -> tuple[tuple[Rows], Layout]:
        return (self.rows,), self.layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, children: Sequence[Rows]) -> "Dataset":
        data = object.__new__(cls)
        data.rows, data.layout = children[0], layout
        return data


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def is_traced(tree: Any) -> bool:
    """Whether any part of a pytree is a JAX tracer. Lists, which may be long, count as concrete data."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree, is_leaf=_is_list))


def _eval_sets(eval_set: Any) -> list[EvalSet]:
    if eval_set is None:
        return []
    sets = eval_set if isinstance(eval_set, list) else [eval_set]
    if not all(isinstance(each, tuple) and 2 <= len(each) <= len(EvalSet._fields) for each in sets):
        raise TypeError("eval_set must be a tuple (X, y), a jaxboost.EvalSet, or a list of those.")
    return [EvalSet(*each) for each in sets]


def _read_part(given: EvalSet, prefix: str) -> _Part:
    table = open_table(given.X)
    n, shape = table.n_rows, (table.n_rows, table.n_columns)
    if 0 in shape:
        what = "feature(s)" if n else "rows"
        raise ValueError(f"{prefix}X is empty: it has 0 {what} (shape={shape}) while a minimum of 1 is required.")
    limits.require("Features in X", table.n_columns, limits.MAX_COLUMNS)
    limits.require("Rows", n, limits.MAX_ROWS)
    limits.require("Cells in X", n * table.n_columns, limits.MAX_CELLS)
    weight = read_weight(given.sample_weight, n, prefix + "sample_weight")
    y = read_target(given.y, n, weight, prefix + "y")
    offset = read_offset(given.offset, n, weight, prefix + "offset")
    return _Part(table, y, weight, offset, read_group(given.group, n, prefix + "group"))


def _check_alike(train: _Part, other: _Part, name: str) -> None:
    for field in ("y", "offset", "group"):
        ours, theirs = (jax.tree.map(lambda a: ("rows", *a.shape[1:]), getattr(part, field)) for part in (train, other))
        if ours != theirs:
            raise ValueError(
                f"{name} must have the same kind of {field} as the training rows: {ours}, not {theirs}. "
                "Pass it as jaxboost.EvalSet(X, y, sample_weight, offset, group)."
            )


def _stack(pieces: Sequence[np.ndarray], size: int, dtype: Any, fill: Any = None) -> np.ndarray:
    """The pieces end to end, padded to `size` with `fill` or else with the first row."""
    out = host.aligned_empty((size, *pieces[0].shape[1:]), dtype)
    end = sum(map(len, pieces))
    np.concatenate(pieces, out=out[:end], casting="unsafe")
    out[end:] = out[0] if fill is None else fill
    return out


def _assemble(
    parts: list[_Part], sizes: tuple[int, ...], binner: Binner, kept: np.ndarray | None, dtype: np.dtype
) -> Rows:
    size, ends = host.padded_size(sum(sizes)), np.cumsum(sizes)
    bins = host.aligned_empty((size, len(binner.source)), np.uint8)
    for index, (part, end) in enumerate(zip(parts, ends, strict=True)):
        if index == 0 and kept is not None:
            bins[:end] = binner.transform(part.table)[kept]
        else:
            binner.transform(part.table, bins[end - sizes[index] : end])
    bins[ends[-1] :] = 0
    columns = host.transposed(bins)
    varies = columns[:, : sizes[0]].min(1) < columns[:, : sizes[0]].max(1)
    categorical = binner.categorical if binner.categorical.any() else None
    table = Table(bins, columns, np.where(varies, binner.n_bins, 1).astype(np.int32), categorical)

    def stack_target(*pieces: np.ndarray) -> np.ndarray:
        kind = np.result_type(*pieces).kind
        return _stack(pieces, size, {"f": dtype, "b": bool}.get(kind, f"i{dtype.itemsize}"))

    def relative(part: _Part, n: int) -> np.ndarray:
        if part.weight is None:
            return np.broadcast_to(1, n)
        weight = part.weight / part.weight.max()
        return weight / weight.mean()

    weight = _stack([relative(part, n) for part, n in zip(parts, sizes, strict=True)], size, dtype, 0)
    labels = [TRAIN, *range(FIRST_EVAL, FIRST_EVAL + len(parts) - 1)]
    part_of = _stack(
        [np.broadcast_to(label, n) for label, n in zip(labels, sizes, strict=True)], size, np.uint16, TRAIN
    )
    offsets = [part.offset for part in parts if part.offset is not None]
    offset = _stack(offsets, size, dtype).T if offsets else None
    groups = [part.group for part in parts if part.group is not None]
    group, members = None, ()
    if groups:
        firsts = np.cumsum([0, *(each.max() + 1 for each in groups[:-1])])
        group = _stack([each + first for each, first in zip(groups, firsts, strict=True)], size, np.int32)
        members = _members(group[: ends[-1]])
    y = jax.tree.map(stack_target, *(part.y for part in parts))
    return Rows(table, y, weight, part_of, np.int32(sizes[0]), offset, group, members)


def _members(group: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each group's rows, padded only to the next power of two, with one array for each such size."""
    order, counts = np.argsort(group, kind="stable"), np.bincount(group)
    firsts = np.cumsum(counts) - counts
    widths = np.where(counts > 0, 2 ** np.ceil(np.log2(np.maximum(counts, 8))).astype(int), 0)
    members = []
    for width in np.unique(widths[widths > 0]):
        chosen, places = np.flatnonzero(widths == width), np.arange(width)
        rows = order[np.minimum(firsts[chosen, None] + places, len(order) - 1)]
        members.append(np.where(places < counts[chosen, None], rows, -1).astype(np.int32))
    return tuple(members)
