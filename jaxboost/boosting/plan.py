"""A `Config` made concrete for one Dataset: the arrays and shapes that a boosting round is compiled for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost import limits
from jaxboost.boosting.config import Config
from jaxboost.boosting.pacing import Pacing
from jaxboost.compiler.programs import Small, apply_traced, fetched
from jaxboost.compiler.tracing import Traced, trace
from jaxboost.data.binner import Binner
from jaxboost.data.dataset import FIRST_EVAL, HELD_OUT, Dataset, is_traced
from jaxboost.data.features import LEVELS_PER_COLUMN
from jaxboost.data.table import dense_width
from jaxboost.kernels import Kernels
from jaxboost.kernels.interface import GrowSettings, TreeShape
from jaxboost.objective.solvers import Solver, get_solver

_COLUMNS_AT_ONCE = 4


class Turns(NamedTuple):
    """A feature with many levels spans many columns. One tree can use only a few, so they take turns."""

    place: Any  # (columns,) among its feature's columns
    span: Any  # the number of those

    def due(self, round: Array) -> Array:
        at_once = jnp.maximum(self.span // 4, _COLUMNS_AT_ONCE)
        return (self.place - round * at_once) % self.span < at_once


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Plan:
    rate: Array | Traced  # (K,), or a function from the round's number to that
    reg_lambda: Array
    subsample: Array
    seed: Array
    grow: GrowSettings
    monotone: Array | None  # (K, columns)
    groups: Array  # (groups, columns)
    turns: Turns | None
    shape: TreeShape
    solver: Solver = field(metadata={"static": True})
    n_trees: int = field(metadata={"static": True})  # in a round
    n_parts: int = field(metadata={"static": True})
    n_outputs: int = field(metadata={"static": True})
    weighted: bool = field(metadata={"static": True})  # whether the training rows' weights may differ
    samples_rows: bool = field(metadata={"static": True})  # whether `subsample` may be under 1
    on_one_cpu: bool = field(metadata={"static": True})
    # The rest are set by `fit`.
    pacing: Pacing | None = None
    validation_part: int | None = field(default=None, metadata={"static": True})  # the rows that decide the stopping
    pinned: Small | None = None  # values for the learned parameters that held-out rows chose, and NaN for the others

    @property
    def reported_parts(self) -> list[int]:
        """The training rows, any that are held out, and each evaluation set."""
        return [part for part in range(self.n_parts) if part != HELD_OUT or self.validation_part == HELD_OUT]

    def rate_at(self, round: Small) -> Small:
        return fetched(apply_traced(Traced.__call__, self.rate, round) if isinstance(self.rate, Traced) else self.rate)


def make_plan(config: Config, data: Dataset, n_outputs: int, kernels: Kernels) -> Plan:
    """Check a completed `config` against the data."""
    binner, dtype = data.binner, data.rows.weight.dtype
    if config.max_bin not in (None, binner.max_bin):
        raise ValueError(
            f"max_bin is {config.max_bin}, but the data is binned with {binner.max_bin}. Give it to Dataset."
        )
    n_columns = len(data.rows.table.n_bins)
    monotone = _monotone(config.monotone_constraints, binner, n_outputs)
    shared = n_outputs > 1 and config.multi_strategy == "multi_output_tree"
    if shared and monotone is not None:
        raise ValueError('monotone_constraints need multi_strategy="one_output_per_tree".')

    def number(name: str, dtype: Any = np.float32) -> Array:
        value = getattr(config, name)
        if np.ndim(value):
            raise ValueError(f"{name} must be one number, not {value!r}. To try several, use jax.vmap or a loop.")
        return _array(0 if value is None else value, dtype)

    def per_output(rate: Any) -> Array:
        rate = _array(rate, dtype)
        if rate.shape not in ((), (n_outputs,)):
            raise ValueError(f"learning_rate has shape {rate.shape}, but the loss has {n_outputs} outputs.")
        return rate * np.ones(n_outputs, dtype)

    rate = config.learning_rate
    return Plan(
        rate=trace(lambda round: per_output(rate(round)), np.int32(0)) if callable(rate) else per_output(rate),
        reg_lambda=number("reg_lambda", dtype),
        subsample=number("subsample"),
        seed=number("random_state", np.uint32),
        grow=GrowSettings(*map(number, GrowSettings._fields)),
        monotone=None if monotone is None else jax.device_put(_padded(monotone, n_columns)),
        groups=jax.device_put(_padded(_interaction_groups(config.interaction_constraints, binner), n_columns)),
        turns=_turns(binner, n_columns),
        shape=_tree_shape(config, kernels, len(data.rows.weight), dense_width(data.rows.table, binner, kernels)),
        solver=get_solver(config.leaf_solver, config.leaf_steps),
        n_trees=1 if shared else n_outputs,
        n_parts=FIRST_EVAL + len(data.layout.sizes) - 1,
        n_outputs=n_outputs,
        weighted=is_traced(data.rows.weight) or bool(np.ptp(np.asarray(data.rows.weight)[: data.n_rows])),
        samples_rows=is_traced(config.subsample) or bool(number("subsample") < 1),
        on_one_cpu=data.layout.platform == "cpu" and data.layout.mesh is None,
    )


def with_changes(plan: Plan, changes: Mapping[str, float], kernels: Kernels, n_columns: int) -> Plan:
    """The plan with some of its `GrowSettings` changed. Trees grow no larger than memory allows."""
    grow = plan.grow._replace(**{name: _array(value, np.float32) for name, value in changes.items()})
    shape = plan.shape
    if (leaves := int(changes.get("max_leaves", 0))) > shape.n_leaves:
        larger = kernels.tree_shape(leaves, None)
        shape = larger if larger.n_leaves * n_columns <= limits.MAX_HISTOGRAM_CELLS else shape
    reg_lambda = _array(changes.get("reg_lambda", plan.reg_lambda), plan.reg_lambda.dtype)
    return replace(plan, grow=grow, shape=shape, reg_lambda=reg_lambda)


def for_added_columns(plan: Plan, n_own: int, n_columns: int, group: int | None) -> Plan:
    """The plan for a table that has added columns after its first `n_own`. They belong to one interaction `group`."""

    def widened(values: Array, fill: int = 0) -> np.ndarray:
        return _padded(np.asarray(values)[..., :n_own], n_columns, fill)

    groups = widened(plan.groups)
    if group is not None:
        groups[group, n_own:] = True
    return replace(
        plan,
        monotone=None if plan.monotone is None else jax.device_put(widened(plan.monotone)),
        groups=jax.device_put(groups),
        turns=plan.turns and Turns(widened(plan.turns.place), widened(plan.turns.span, 1)),
    )


def _array(value: Any, dtype: Any) -> Any:
    """Concrete values stay in NumPy, where converting them compiles nothing."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    return jnp.asarray(value).astype(dtype) if traced else np.asarray(value, dtype)


def _padded(values: np.ndarray, n_columns: int, fill: int = 0) -> np.ndarray:
    """Values for the binner's columns, along the last axis, with `fill` for the table's extra columns."""
    padded = np.full((*values.shape[:-1], n_columns), fill, values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded


def _tree_shape(config: Config, kernels: Kernels, n_rows: int, n_columns: int) -> TreeShape:
    depth = int(config.max_depth or limits.MAX_LEAVES)
    leaves = limits.leaves_in_a_tree(config.max_leaves, depth, n_rows, n_columns)  # type: ignore[arg-type]
    shape = kernels.tree_shape(leaves, levels=depth if config.max_leaves is None else None)
    if shape.n_leaves * n_columns > limits.MAX_HISTOGRAM_CELLS:  # no memory to spare for sharing code
        return TreeShape(leaves, shape.levels)
    return shape


def _turns(binner: Binner, n_columns: int) -> Turns | None:
    span = np.bincount(binner.source)[binner.source].astype(np.int32)
    place = (binner.first_level // LEVELS_PER_COLUMN).astype(np.int32)
    return Turns(_padded(place, n_columns), _padded(span, n_columns, 1)) if span.max() > _COLUMNS_AT_ONCE else None


def _monotone(given: Any, binner: Binner, n_outputs: int) -> np.ndarray | None:
    if given is None:
        return None
    n_features = len(binner.features)
    if not isinstance(given, Mapping) and (isinstance(given, str) or np.isscalar(given) or len(given) != n_features):
        raise ValueError(f"monotone_constraints must be a dict, or a list of {n_features} signs, not {given!r}.")
    signs = np.zeros((n_outputs, n_features), np.int32)
    for key, sign in given.items() if isinstance(given, Mapping) else enumerate(given):
        if np.shape(sign) not in ((), (n_outputs,)) or not np.isin(sign, (-1, 0, 1)).all():
            raise ValueError(
                f"monotone_constraints[{key!r}] must be -1, 0 or 1, or one such for each output: {sign!r}."
            )
        feature = binner.position(key, "monotone_constraints")
        if np.any(sign) and binner.categorical[binner.source == feature].any():
            raise ValueError(f"monotone_constraints[{key!r}] is on categories, which have no order. Make it numeric.")
        signs[:, feature] = sign
    return signs[:, binner.source] if signs.any() else None


def _interaction_groups(given: Any, binner: Binner) -> np.ndarray:
    if given is None:
        return np.zeros((0, len(binner.source)), bool)
    if isinstance(given, str) or any(isinstance(group, str) or np.isscalar(group) for group in given):
        raise ValueError(f"interaction_constraints must be a list of lists of features, not {given!r}.")
    groups = np.zeros((len(given) + 1, len(binner.features)), bool)
    for row, group in zip(groups, given, strict=False):
        row[[binner.position(key, "interaction_constraints") for key in group]] = True
    groups[-1] = ~groups.any(0)
    return groups[:, binner.source]
