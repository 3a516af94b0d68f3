"""The settings of a fit. Each is declared once, here; signatures, help and checks are derived from that."""

# ruff: noqa: RUF009 (`_setting` returns a dataclasses.field)

import dataclasses
import difflib
import numbers
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboost import limits
from jaxboost.kernels import KERNEL_NAMES
from jaxboost.objective.solvers import SOLVERS

AUTO = "auto"

Check = Callable[[str, Any], None]  # from a setting's name and value; raises if the value will not do
Signs = int | Sequence[int] | Mapping[Any, int]  # one for all outputs, one for each, or some outputs' by name


class Setting(NamedTuple):
    """All that is known of a setting beside its name, type and default."""

    description: str
    check: Check | None  # None where only the data can tell
    traceable: bool
    elsewhere: tuple[str, ...]  # what other boosters call it


def _setting(
    default: Any, description: str, check: Check | None = None, *, traceable: bool = False, elsewhere: str = ""
) -> Any:
    setting = Setting(description, check, traceable, tuple(elsewhere.split()))
    return dataclasses.field(default=default, metadata={"setting": setting})


def _real(greatest: float, *, zero: bool = False, schedule: bool = False) -> Check:
    """Allow "auto" and positive numbers up to `greatest`; and if asked, `zero` or a `schedule`."""

    def check(name: str, value: Any) -> None:
        if (isinstance(value, str) and value == AUTO) or (schedule and callable(value)):
            return
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            return
        values = np.asarray(list(value.values()) if schedule and isinstance(value, Mapping) else value)
        numeric = values.dtype.kind in "fiu" and values.size
        if not (numeric and np.all(values >= 0 if zero else values > 0) and np.all(values <= greatest)):
            bound = f"{'at least' if zero else 'above'} 0 and at most {greatest:g}"
            raise ValueError(f'{name} must be a number {bound}, or "auto", not {value!r}.')

    return check


def _whole(least: int, greatest: int, *others: str | None, advice: str = "") -> Check:
    """Allow the integers from `least` to `greatest`, and the `others`."""

    def check(name: str, value: Any) -> None:
        if not is_number(value) and value in others:
            return
        single = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        batch = SETTINGS[name].traceable and hasattr(value, "dtype") and np.issubdtype(value.dtype, np.integer)
        if not ((single or batch) and np.all((least <= np.asarray(value)) & (np.asarray(value) <= greatest))):
            options = "".join(f", or {other!r}" for other in others)
            raise ValueError(
                f"{name} must be an integer from {least} to {greatest:,}{options}, not {value!r}. {advice}".strip()
            )

    return check


def _one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> None:
        if not (isinstance(value, str) and value in choices):
            raise ValueError(f"{name} must be one of {choices}, not {value!r}.")

    return check


def _check_solver(name: str, value: Any) -> None:
    known = value in SOLVERS if isinstance(value, str) else hasattr(value, "init") and hasattr(value, "update")
    if not known:
        raise ValueError(f"{name} must be one of {tuple(SOLVERS)} or an optax optimizer, not {value!r}.")


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False)
class Config:
    """How trees are grown. "auto" chooses from the data's size and shape; no setting is in the loss's units."""

    n_estimators: int | str = _setting(
        AUTO,
        'The number of rounds. "auto" chooses it on `eval_set` or held-out rows, which `boost` cannot do. When '
        "stopping early or cross-validating, an integer is the most rounds.",
        _whole(0, 10**7, AUTO),
        elsewhere="num_boost_round num_iterations iterations max_iter n_rounds",
    )
    learning_rate: float | jax.Array | Sequence[float] | Mapping[Any, float] | Callable[..., Any] | str = _setting(
        AUTO,
        "A number; one for each output, as a list or a dict by name; or a schedule from the round's number to either.",
        _real(2, schedule=True),
        traceable=True,
        elsewhere="eta shrinkage_rate lr",
    )
    max_depth: int | str | None = _setting(
        AUTO,
        "The greatest depth, or None for no limit if `max_leaves` is set.",
        _whole(1, limits.MAX_LEAVES, AUTO, None, advice="For no limit, set max_leaves and leave max_depth out."),
    )
    max_leaves: int | str | None = _setting(
        AUTO,
        "The most leaves in a tree, whose best leaf splits first. With None, trees grow level by level to `max_depth`.",
        _whole(2, limits.MAX_LEAVES, AUTO, None),
        elsewhere="num_leaves max_leaf_nodes grow_policy",
    )
    min_samples_leaf: int | jax.Array | str = _setting(
        AUTO,
        "The fewest training rows in a leaf.",
        _whole(1, limits.MAX_ROWS, AUTO),
        traceable=True,
        elsewhere="min_child_samples min_data_in_leaf min_child_weight",
    )
    reg_lambda: float | jax.Array | str = _setting(
        AUTO,
        "The L2 penalty on leaf values, in rows: it is multiplied by the mean Hessian, then added to a leaf's sum of "
        "Hessians.",
        _real(1e9, zero=True),
        traceable=True,
        elsewhere="lambda_l2 l2_leaf_reg l2_regularization",
    )
    subsample: float | jax.Array | str = _setting(
        AUTO,
        "The share of rows, or of groups, that each round trains on.",
        _real(1),
        traceable=True,
        elsewhere="bagging_fraction",
    )
    colsample_bytree: float | jax.Array | str = _setting(
        AUTO, "The share of columns that a tree may use.", _real(1), traceable=True, elsewhere="feature_fraction"
    )
    colsample_bynode: float | jax.Array | str = _setting(
        AUTO,
        "The share of the tree's columns that a node may use.",
        _real(1),
        traceable=True,
        elsewhere="feature_fraction_bynode max_features",
    )
    category_penalty: float | jax.Array | str = _setting(
        AUTO,
        "A penalty on a categorical split's gain for each level that it assigns. At 1, it is about the gain that "
        "noise alone would give.",
        _real(1e9, zero=True),
        traceable=True,
    )
    max_cuts: int | jax.Array | str = _setting(
        AUTO,
        "A node tries only about this many of a column's thresholds (up to twice as many), evenly spaced from a "
        "random first one, which smooths the model. 256 tries them all.",
        _whole(1, limits.MAX_BIN, AUTO),
        traceable=True,
    )
    max_bin: int | None = _setting(
        None,
        "The most bins for a numeric feature. None is 255, or what the `Dataset` or `init_model` was binned with.",
        _whole(2, limits.MAX_BIN, None),
    )
    monotone_constraints: Sequence[Signs] | Mapping[Any, Signs] | None = _setting(
        None,
        "-1, 0 or 1 for each feature, as a list or a dict by name or position. An entry may be a list with one sign "
        "for each output, or a dict by output name, which leaves the others free.",
    )
    interaction_constraints: Sequence[Sequence[int | str]] | None = _setting(
        None, "Lists of features that may share a path. Unlisted features form one more list."
    )
    leaf_solver: Any = _setting(
        AUTO,
        'How leaf values are found: "auto", "newton", "line_search", "shared_step" or an optax optimizer.',
        _check_solver,
    )
    leaf_steps: int = _setting(20, "The steps that an optax optimizer takes in a round.", _whole(1, 10**6))
    n_outputs: int | None = _setting(
        None,
        "The number of scores for each row, if the loss does not say.",
        _whole(1, limits.MAX_OUTPUTS, None),
        elsewhere="num_class",
    )
    multi_strategy: str = _setting(
        AUTO,
        '"one_output_per_tree", or "multi_output_tree" for one tree with vector leaves.',
        _one_of(AUTO, "one_output_per_tree", "multi_output_tree"),
    )
    random_state: int | jax.Array | None = _setting(
        None,
        "The seed for sampling. None is seed 0, so fits always repeat.",
        _whole(0, 2**32 - 1, None),
        traceable=True,
        elsewhere="seed random_seed",
    )
    kernels: str = _setting(
        AUTO, '"xla" for plain XLA on any device, or a device\'s own kernels by name.', _one_of(*KERNEL_NAMES)
    )

    def __post_init__(self) -> None:
        for name, setting in SETTINGS.items():
            value = getattr(self, name)
            if isinstance(value, jax.core.Tracer):
                if not setting.traceable:
                    raise TypeError(
                        f"{name} fixes the shape of the model, so it cannot be traced. Loop over its values in Python; "
                        f"these can be traced: {', '.join(_TRACEABLE)}."
                    )
            elif setting.check is not None:
                setting.check(name, value)
        if self.max_leaves is None and self.max_depth is None:
            raise ValueError("max_depth and max_leaves are both None. Set one, so that trees have a size.")
        if not is_number(self.max_leaves) and is_number(self.max_depth):
            advice = "For deeper trees, set max_leaves."
            limits.require("max_depth", int(self.max_depth), limits.MAX_LEVELWISE_DEPTH, advice)  # type: ignore[arg-type]

    def replace(self, **changes: Any) -> "Config":
        """A copy with some settings changed."""
        refuse_unknown(changes, SETTINGS)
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
        for name, value, child in zip(SETTINGS, fixed, children, strict=True):
            vars(config)[name] = child if value is None else _with_dicts(value)
        return config


SETTINGS: dict[str, Setting] = {field.name: field.metadata["setting"] for field in dataclasses.fields(Config)}
_TRACEABLE = tuple(name for name, setting in SETTINGS.items() if setting.traceable)

# What other boosters call each setting, and the arguments of `fit` that are not settings.
_ELSEWHERE = {name: setting.elsewhere for name, setting in SETTINGS.items()} | {
    "loss": ("objective", "loss_function"),
    "metrics": ("eval_metric", "metric"),
    "offset": ("base_margin", "init_score"),
    "categorical_features": ("categorical_feature", "cat_features"),
    "init_model": ("xgb_model",),
    "folds": ("cv", "nfold"),
}


def arguments_section(descriptions: Mapping[str, str]) -> str:
    """The section of a docstring that describes these arguments."""
    entries = (
        textwrap.fill(f"{name}: {text}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False)
        for name, text in descriptions.items()
    )
    return "\n".join(["Args:", *entries])


Config.__doc__ = "\n\n".join(
    [
        Config.__doc__ or "",
        textwrap.fill(f"A pytree, in which these may be traced: `{'`, `'.join(_TRACEABLE)}`.", 100),
        arguments_section({name: setting.description for name, setting in SETTINGS.items()}),
    ]
)


class _Items(tuple[Any, ...]):
    """A dict, made hashable."""


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return _Items((key, _hashable(item)) for key, item in value.items())
    plain = isinstance(value, list | set | np.ndarray) or type(value) is tuple
    return tuple(map(_hashable, value)) if plain else value


def _with_dicts(value: Any) -> Any:
    """Undoes `_hashable` for dicts."""
    if isinstance(value, _Items):
        return {key: _with_dicts(item) for key, item in value}
    return tuple(map(_with_dicts, value)) if type(value) is tuple else value


def is_number(value: object) -> bool:
    """Whether a setting was given a value, rather than left to "auto" or switched off."""
    return value is not None and not isinstance(value, str)


def refuse_unknown(names: Iterable[str], known: Iterable[str]) -> None:
    """Raise a TypeError for the first name that is not known, with the one that was probably meant."""
    known = list(known)
    for name in names:
        if name not in known:
            meant = [ours for ours, theirs in _ELSEWHERE.items() if name in theirs and ours in known]
            meant = meant or difflib.get_close_matches(name, known, 1, 0.75)
            advice = f"Did you mean {meant[0]!r}?" if meant else "docs/migrating.md maps other boosters' names to ours."
            raise TypeError(f"Unknown setting {name!r}. {advice}")
