"""Training data: checked and binned once on the host, then kept on the devices."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxboost import limits
from jaxboost.compiler.fork import refuse_if_forked
from jaxboost.data.batches import in_batches
from jaxboost.data.binner import Binner
from jaxboost.data.parts import EvalSet, Part, Source, Values, eval_sets, from_all, in_memory, read_parts
from jaxboost.data.rows import FIRST_EVAL, HELD_OUT, TRAIN, Rows, assemble, relative_weight
from jaxboost.data.survey import stacked, survey
from jaxboost.data.table import cpu_table, dense_table, require_room_for_zeros
from jaxboost.data.targets import needs_float64, read_offset, read_target, read_weight
from jaxboost.kernels import cpu
from jaxboost.kernels.memory import explain_exhaustion
from jaxboost.parallel.placement import outside_any_mesh, padded_size, place, row_mesh, to_host
from jaxboost.parallel.processes import Processes
from jaxboost.parallel.sharded import split_along

__all__ = ["FIRST_EVAL", "HELD_OUT", "TRAIN", "Dataset", "EvalSet", "Layout", "Rows", "is_traced"]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """What the host knows of a Dataset."""

    binner: Binner
    sizes: tuple[int, ...]  # of the training rows and each evaluation set, over all processes
    dtype: np.dtype
    platform: str
    kept: np.ndarray | None = dataclasses.field(default=None, compare=False)  # the rows' numbers in the user's X
    mesh: Mesh | None = None  # from `row_mesh`
    counts: tuple[int, ...] = dataclasses.field(default=(), compare=False)  # the rows of X in each process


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
        mesh: A `jax.sharding.Mesh`, over all of whose devices the rows are split. If it spans several processes, each
            passes its own rows, and the Dataset holds them all in the order of the processes' numbers.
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
        mesh: Mesh | None = None,
    ) -> None:
        if is_traced((X, y, sample_weight, offset, group)):
            raise TypeError(
                "Binning runs on the host and cannot be traced. Build the Dataset outside jit, vmap or grad, "
                "and use data.replace(y=..., sample_weight=..., offset=...) and jaxboost.boost inside."
            )
        recipe = _Recipe(max_bin, categorical_features, binner, drop_weightless, row_mesh(mesh), batched=False)
        self.rows, self.layout = recipe.build(
            lambda: in_memory(EvalSet(X, y, sample_weight, offset, group), ""), eval_set
        )

    @classmethod
    def from_batches(
        cls,
        batches: Iterable[Any] | Callable[[], Iterable[Any]],
        y: Any = None,
        *,
        sample_weight: Any = None,
        offset: Any = None,
        group: Any = None,
        eval_set: Any = None,
        max_bin: int = 255,
        categorical_features: Sequence[int | str] = (),
        binner: Binner | None = None,
        drop_weightless: bool = False,
        mesh: Mesh | None = None,
    ) -> "Dataset":
        """Bin data that is larger than memory, keeping one byte a cell. The result is that of the whole table.

        Args:
            batches: An iterable, or a function that returns one, of frames or arrays `X` or else of tuples
                `(X, y, sample_weight, offset, group)`, whose last three items are optional. It is read three times.
                An iterator, such as a generator, is read once and its features are kept in a temporary file.
            y: If the batches do not give it, the name of their column that holds it, a list of such names, or the
                targets of all the rows. Named columns are not features.
            sample_weight: Likewise, as are `offset` and `group`. The other arguments are those of `Dataset`.

        Examples:
            >>> X, y = np.arange(12.0).reshape(6, 2), np.arange(6.0)
            >>> Dataset.from_batches((X[i : i + 2], y[i : i + 2]) for i in (0, 2, 4))
            Dataset(6 rows, 2 features)
        """
        recipe = _Recipe(max_bin, categorical_features, binner, drop_weightless, row_mesh(mesh), batched=True)
        given = Values(y, sample_weight, offset, group)
        with contextlib.ExitStack() as cleanup:
            rows, layout = recipe.build(lambda: in_batches(batches, given, cleanup), eval_set)
        return cls.tree_unflatten(layout, [rows])

    @property
    def n_rows(self) -> int:
        """The number of training rows, over all processes."""
        return self.layout.sizes[0]

    @property
    def binner(self) -> Binner:
        return self.layout.binner

    @property
    def processes(self) -> Processes:
        """The processes that hold the rows."""
        return Processes.of(self.layout.mesh)

    def replace(self, *, y: Any = None, sample_weight: Any = None, offset: Any = None) -> "Dataset":
        """A Dataset with the same bins and other values for the training rows, which may be traced.

        With several processes, each passes concrete values for its own rows, and traced values for all rows.
        """
        y, weight, offset, _ = self._checked(Values(y, sample_weight, offset))
        rows = self.rows
        with outside_any_mesh(), jax.enable_x64(self.layout.dtype == np.float64 or jax.enable_x64.value):
            if weight is not None:
                weight = weight / weight.mean() if is_traced(weight) else relative_weight(weight, self.n_rows)
                rows = rows._replace(weight=self._overwritten(rows.weight, weight, "sample_weight"))
            if y is not None:
                if (new := jax.tree.structure(y)) != (old := jax.tree.structure(rows.y)):  # type: ignore[operator]
                    raise ValueError(f"y must have the structure of the Dataset's, {old}, not {new}.")
                rows = rows._replace(y=jax.tree.map(lambda old, new: self._overwritten(old, new, "y"), rows.y, y))
            if offset is not None:
                before = jnp.zeros_like(rows.weight)[:, None] if rows.offset is None else rows.offset.T
                pair = before, offset.reshape(len(offset), -1)
                width = max(each.shape[1] for each in pair)
                before, offset = (each.repeat(width, 1) if each.shape[1] == 1 else each for each in pair)
                rows = rows._replace(offset=self._overwritten(before, offset, "offset").T)
        return self.with_rows(rows)

    def _checked(self, given: Values) -> Values:
        """New values for all training rows, checked as far as they are concrete."""
        concrete = Values(*(None if is_traced(each) else each for each in given))
        if self.processes.size > 1 and any(each is not None for each in concrete):
            if self.layout.kept is not None:
                raise ValueError("With several processes, replace needs a Dataset built without drop_weightless.")
            concrete = from_all(concrete, self.layout.counts[self.processes.rank], self.processes, "")[1]
        weight = counted = read_weight(concrete.sample_weight, self.n_rows)
        if weight is None and not is_traced(self.rows.weight):
            counted = to_host(self.rows.weight)[: self.n_rows]
        y = None if concrete.y is None else read_target(concrete.y, self.n_rows, counted)
        offset = read_offset(concrete.offset, self.n_rows, counted)
        if self.layout.dtype != np.float64 and any(map(needs_float64, jax.tree.leaves((y, offset)))):
            raise ValueError("The new y or offset needs float64, which this Dataset does not hold. Build a new one.")
        return Values(*(old if new is None else new for old, new in zip(given, Values(y, weight, offset), strict=True)))

    def _overwritten(self, old: Array, new: Any, name: str) -> Array:
        """`old` with `new` in the training rows, in a type that holds both."""
        if new.shape != (shape := (self.n_rows, *old.shape[1:])):
            raise ValueError(f"{name} must have shape {shape}, not {new.shape}.")
        if any(jnp.issubdtype(each.dtype, jnp.floating) for each in (old, new)):
            dtype = self.layout.dtype
        else:
            dtype = np.dtype(bool if old.dtype == new.dtype == bool else f"i{self.layout.dtype.itemsize}")
        both, mesh = jnp.concatenate([new.astype(dtype), old[self.n_rows :].astype(dtype)]), self.layout.mesh
        return both if mesh is None else jax.lax.with_sharding_constraint(both, NamedSharding(mesh, split_along(0)))

    def with_rows(self, rows: Rows) -> "Dataset":
        changed = copy.copy(self)
        changed.rows = rows
        return changed

    def widened(self) -> "Dataset":
        """The same rows in float64."""

        def widen(values: Array) -> Array:
            return values.astype(np.float64) if jnp.issubdtype(values.dtype, jnp.floating) else values

        with outside_any_mesh(), jax.enable_x64():
            rows = jax.tree.map(widen, self.rows)
        return self.tree_unflatten(dataclasses.replace(self.layout, dtype=np.dtype(np.float64)), [rows])

    def hold_out(self, held: np.ndarray) -> "Dataset":
        """A Dataset in which the training rows marked in `held`, which covers all processes, are only scored."""
        part = to_host(self.rows.part).copy()
        part[: self.n_rows] = TRAIN
        part[: self.n_rows][np.asarray(held, bool)] = HELD_OUT
        with outside_any_mesh():
            return self.with_rows(self.rows._replace(part=place(part, self.layout.mesh)))

    def on_host(self) -> "Dataset":
        """A Dataset whose `y`, `weight`, `part` and `group` NumPy can read. All processes must call it together."""
        if self.processes.size == 1:
            return self
        wanted = {name: getattr(self.rows, name) for name in ("y", "weight", "part", "group")}
        fetched = jax.tree.map(lambda values: values if is_traced(values) else to_host(values), wanted)
        return self.with_rows(self.rows._replace(**fetched))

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


@dataclass(frozen=True)
class _Recipe:
    """How to make a Dataset, wherever its rows come from."""

    max_bin: int
    categorical: Sequence[int | str]
    binner: Binner | None
    drop_weightless: bool
    mesh: Mesh | None
    batched: bool

    def build(self, read_training_rows: Callable[[], Source], eval_set: Any) -> tuple[Rows, Layout]:
        refuse_if_forked("Training")
        processes, mesh = Processes.of(self.mesh), self.mesh
        devices = [self._device()] if mesh is None else list(mesh.local_devices)
        platform = devices[0].platform
        on_one_cpu = mesh is None and platform == "cpu"
        keeps_sparse = on_one_cpu and cpu.register()
        with processes.together():
            self._check()
            sources = [read_training_rows()]
            sources += [in_memory(each, f"eval_set[{i}].") for i, each in enumerate(eval_sets(eval_set))]
            mostly_zeros = sources[0].mostly_zeros
            if not (keeps_sparse and mostly_zeros):
                require_room_for_zeros(sum(source.n_sparse_cells for source in sources), devices)
        binning = self.max_bin, set(self.categorical), self.binner, self.drop_weightless
        processes.agree({"number of evaluation sets": len(sources), "way of binning": binning})
        parts = read_parts(sources, processes)

        values, sizes = [part.values for part in parts], [sum(part.counts) for part in parts]
        weight = values[0].sample_weight
        weighted = None if weight is None or weight.all() else np.flatnonzero(weight)
        binner = self.binner or self._learn_bins(parts[0], weighted, processes, mostly_zeros)
        kept = weighted if self.drop_weightless else None
        if kept is not None:
            values[0], sizes[0] = jax.tree.map(lambda each: each[kept], values[0]), len(kept)
        n_cells = sum(sizes) * len(binner.source)
        limits.require("Rows", sum(sizes), limits.MAX_ROWS)
        if not (keeps_sparse and mostly_zeros):
            limits.require("Cells in X for each process", n_cells // processes.size, limits.MAX_CELLS)

        wide = jax.enable_x64.value or any(map(needs_float64, jax.tree.leaves((values[0].y, values[0].offset))))
        dtype = np.dtype(np.float64 if wide else np.float32)
        lean = on_one_cpu and self.batched
        size = padded_size(sum(sizes), mesh)
        row_bytes = len(binner.source) * (1 if lean else 2) + 2 * dtype.itemsize + 2  # bins, a target, weight and part
        needed = jax.ShapeDtypeStruct((size // (1 if mesh is None else mesh.size), row_bytes), np.uint8)
        with jax.core.eval_context(), outside_any_mesh(), jax.enable_x64(wide), explain_exhaustion("A Dataset", needed):
            if keeps_sparse:
                table = cpu_table(parts, binner, kept, size, mostly_zeros, lean)
            else:
                table = dense_table(parts, binner, kept, size, mesh, by_column=not on_one_cpu)
            rows = jax.block_until_ready(assemble(table, values, sizes, dtype, mesh))
        return rows, Layout(binner, tuple(sizes), dtype, platform, kept, mesh, parts[0].counts)

    def _check(self) -> None:
        max_bin = self.max_bin
        if isinstance(max_bin, bool) or not isinstance(max_bin, int | np.integer) or not 2 <= max_bin <= limits.MAX_BIN:
            raise ValueError(f"max_bin must be an integer from 2 to {limits.MAX_BIN}, not {max_bin!r}.")
        if isinstance(self.categorical, str) or not isinstance(self.categorical, Iterable):
            raise TypeError(f"categorical_features must be a list of names or positions, not {self.categorical!r}.")
        if not isinstance(self.binner, Binner | None):
            raise TypeError(f"binner must be a fitted model's or a Dataset's binner, not {self.binner!r}.")

    def _learn_bins(self, train: Part, rows: np.ndarray | None, processes: Processes, mostly_zeros: bool) -> Binner:
        if processes.size > 1 or (self.batched and not mostly_zeros):
            return survey(train, processes, rows, int(self.max_bin), self.categorical)
        tables = list(train.tables())  # one column at a time takes less memory than a survey
        return Binner.fit(stacked(tables) if self.batched else tables[0], rows, int(self.max_bin), self.categorical)

    def _device(self) -> jax.Device:
        device = jax.default_device.value
        return jax.local_devices(backend=device)[0] if device is None or isinstance(device, str) else device
