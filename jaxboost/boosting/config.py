"""The settings of a fit, as the user gives them."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxboost import limits
from jaxboost.kernels import KERNEL_NAMES
from jaxboost.objective.solvers import SOLVERS

AUTO = "auto"

# name: (least, greatest, whether the least itself is allowed)
_REAL = {
    "learning_rate": (0, 2, False),
    "reg_lambda": (0, 1e9, True),
    "subsample": (0, 1, False),
    "colsample_bytree": (0, 1, False),
    "colsample_bynode": (0, 1, False),
    "category_penalty": (0, 1e9, True),
}
# name: (least, greatest, what else it may be)
_WHOLE: dict[str, tuple[int, int, tuple[Any, ...]]] = {
    "n_estimators": (0, 10**7, (AUTO,)),
    "max_depth": (1, limits.MAX_LEAVES, (AUTO, None)),
    "max_leaves": (2, limits.MAX_LEAVES, (AUTO, None)),
    "min_samples_leaf": (1, limits.MAX_ROWS, (AUTO,)),
    "max_cuts": (1, limits.MAX_BIN, (AUTO,)),
    "max_bin": (2, limits.MAX_BIN, (None,)),
    "n_outputs": (1, limits.MAX_OUTPUTS, (None,)),
    "leaf_steps": (1, 10**6, ()),
    "random_state": (0, 2**32 - 1, (None,)),
}
_CHOICES = {"multi_strategy": (AUTO, "one_output_per_tree", "multi_output_tree"), "kernels": KERNEL_NAMES}
_TRACEABLE = (*_REAL, "min_samples_leaf", "max_cuts", "random_state")

# What other boosters call a setting.
_ELSEWHERE = {
    "learning_rate": ("eta", "shrinkage_rate", "lr"),
    "n_estimators": ("num_boost_round", "num_iterations", "iterations", "max_iter", "n_rounds"),
    "max_leaves": ("num_leaves", "max_leaf_nodes", "grow_policy"),
    "min_samples_leaf": ("min_child_samples", "min_data_in_leaf", "min_child_weight"),
    "reg_lambda": ("lambda_l2", "l2_leaf_reg", "l2_regularization"),
    "subsample": ("bagging_fraction",),
    "colsample_bytree": ("feature_fraction",),
    "colsample_bynode": ("feature_fraction_bynode", "max_features"),
    "random_state": ("seed", "random_seed"),
    "loss": ("objective", "loss_function"),
    "metrics": ("eval_metric", "metric"),
    "n_outputs": ("num_class",),
    "offset": ("base_margin", "init_score"),
    "categorical_features": ("categorical_feature", "cat_features"),
}


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False)
class Config:
    """How trees are grown. "auto" chooses from the data's size and shape; no setting is in the loss's units.

    A pytree: the rate, penalties, sampling shares, `min_samples_leaf` and `random_state` may be traced.

    Attributes:
        n_estimators: The number of rounds. "auto" chooses it on held-out rows, which only `fit` can do.
        learning_rate: A number, one number for each output, or a schedule from the round's number to either.
        max_depth: The greatest depth, or None for no limit if `max_leaves` is set.
        max_leaves: With a number the best leaf splits first. With None, trees grow level by level to `max_depth`.
        min_samples_leaf: The fewest training rows in a leaf.
        reg_lambda: Shrinks a leaf as if it had this many more rows, of mean curvature, that want no change.
        subsample: The share of rows, or of groups, that each round trains on.
        colsample_bytree: The share of columns that a tree may use.
        colsample_bynode: The share of those that a node may use.
        category_penalty: What a categorical split pays for each level that it places, in units of noise.
        max_cuts: A node tries only about this many of a column's thresholds (up to twice as many), evenly spaced from
            a random first one, which smooths the model. 256 tries them all.
        max_bin: The most bins for a numeric feature. Bins belong to the `Dataset`; None takes its own.
        monotone_constraints: -1, 0 or 1 for each feature, as a list or a dict by name or position. An entry may be
            a list with one sign for each output.
        interaction_constraints: Lists of features that may share a path. Unlisted features form one more list.
        leaf_solver: "auto", "newton", "line_search", "shared_step" or an optax optimizer.
        leaf_steps: The steps that an optax optimizer takes in a round.
        n_outputs: The number of scores for each row, if the loss does not say.
        multi_strategy: "one_output_per_tree", or "multi_output_tree" for one tree with vector leaves.
        random_state: The seed for sampling. None is seed 0, so fits always repeat.
        kernels: "xla" for plain XLA on any device, or a device's own kernels by name.
    """

    n_estimators: int | str = AUTO
    learning_rate: Any = AUTO
    max_depth: int | str | None = AUTO
    max_leaves: int | str | None = AUTO
    min_samples_leaf: Any = AUTO
    reg_lambda: Any = AUTO
    subsample: Any = AUTO
    colsample_bytree: Any = AUTO
    colsample_bynode: Any = AUTO
    category_penalty: Any = AUTO
    max_cuts: Any = AUTO
    max_bin: int | None = None
    monotone_constraints: Any = None
    interaction_constraints: Any = None
    leaf_solver: Any = AUTO
    leaf_steps: int = 20
    n_outputs: int | None = None
    multi_strategy: str = AUTO
    random_state: Any = None
    kernels: str = AUTO

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, jax.core.Tracer):
                if name not in _TRACEABLE:
                    raise TypeError(
                        f"{name} fixes the shape of the model, so it cannot be traced. Loop over its values in Python; "
                        f"these can be traced: {', '.join(_TRACEABLE)}."
                    )
            elif name in _REAL:
                _check_real(name, value)
            elif name in _WHOLE:
                _check_whole(name, value)
            elif name in _CHOICES and not (isinstance(value, str) and value in _CHOICES[name]):
                raise ValueError(f"{name} must be one of {_CHOICES[name]}, not {value!r}.")
        solver = self.leaf_solver
        if not (
            solver in SOLVERS if isinstance(solver, str) else hasattr(solver, "init") and hasattr(solver, "update")
        ):
            raise ValueError(f"leaf_solver must be one of {tuple(SOLVERS)} or an optax optimizer, not {solver!r}.")
        if self.max_leaves is None and self.max_depth is None:
            raise ValueError("max_depth and max_leaves are both None. Set one, so that trees have a size.")
        if not is_number(self.max_leaves) and is_number(self.max_depth):
            advice = "For deeper trees, set max_leaves."
            limits.require("max_depth", int(self.max_depth), limits.MAX_LEVELWISE_DEPTH, advice)  # type: ignore[arg-type]

    def replace(self, **changes: Any) -> "Config":
        """A copy with some settings changed."""
        return dataclasses.replace(self, **changes)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        def is_leaf(name: str, value: Any) -> bool:
            return name in _TRACEABLE and not isinstance(value, str) and not callable(value)

        values = vars(self)
        children = [(jax.tree_util.GetAttrKey(name), v if is_leaf(name, v) else None) for name, v in values.items()]
        return children, tuple(None if is_leaf(name, v) else _hashable(v) for name, v in values.items())

    @classmethod
    def tree_unflatten(cls, fixed: tuple[Any, ...], children: Iterable[Any]) -> "Config":
        config = object.__new__(cls)
        for field, value, child in zip(dataclasses.fields(cls), fixed, children, strict=True):
            vars(config)[field.name] = child if value is None else dict(value) if isinstance(value, _Items) else value
        return config


SETTINGS = tuple(field.name for field in dataclasses.fields(Config))


class _Items(tuple[Any, ...]):
    """A dict, made hashable."""


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return _Items((key, _hashable(item)) for key, item in value.items())
    plain = isinstance(value, list | set | np.ndarray) or type(value) is tuple
    return tuple(map(_hashable, value)) if plain else value


def is_number(value: Any) -> bool:
    """Whether a setting was given a value, rather than left to "auto" or switched off."""
    return value is not None and not isinstance(value, str)


def refuse_unknown(names: Iterable[str], known: Iterable[str]) -> None:
    """Raise a TypeError for the first name that is not known, with the one that was probably meant."""
    known = list(known)
    for name in names:
        if name not in known:
            meant = [ours for ours, theirs in _ELSEWHERE.items() if name in theirs]
            meant = meant or difflib.get_close_matches(name, known, 1, 0.75)
            advice = f"Did you mean {meant[0]!r}?" if meant else "docs/migrating.md maps other boosters' names to ours."
            raise TypeError(f"Unknown setting {name!r}. {advice}")


def _check_real(name: str, value: Any) -> None:
    least, greatest, closed = _REAL[name]
    rate = name == "learning_rate"
    if (isinstance(value, str) and value == AUTO) or (rate and callable(value)):
        return
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return
    array = np.asarray(value)
    values = array if array.dtype.kind in "fiu" and array.size else np.array(math.nan)
    if not ((values >= least if closed else values > least) & (values <= greatest)).all():
        bound = f"{'at least' if closed else 'above'} {least} and at most {greatest:g}"
        raise ValueError(f'{name} must be a number {bound}, or "auto", not {value!r}.')


def _check_whole(name: str, value: Any) -> None:
    least, greatest, others = _WHOLE[name]
    if not is_number(value) and value in others:
        return
    batch = name in _TRACEABLE and hasattr(value, "dtype") and np.issubdtype(value.dtype, np.integer)
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not ((whole or batch) and np.all((least <= np.asarray(value)) & (np.asarray(value) <= greatest))):
        options = "".join(f", or {other!r}" for other in others)
        advice = " For no limit, set max_leaves and leave max_depth out." if name == "max_depth" else ""
        raise ValueError(f"{name} must be an integer from {least} to {greatest:,}{options}, not {value!r}.{advice}")
