"""The classes that a loss can be written as."""

import dataclasses
import inspect
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.compiler.pytrees import arrays_only, is_real, plain, with_settings

_STATIC_ANNOTATION = re.compile(
    r"(<class ')?(typing\.|collections\.abc\.|Optional\[)*(int|bool|str|Literal|Callable)\b"
)
_TARGET_WORDS = {"ytrue", "true", "truth", "target", "targets", "label", "labels", "actual", "observed", "teacher"}
_SCORE_WORDS = {"raw", "ypred", "yhat", "pred", "preds", "prediction", "predictions"}

AnyLoss = TypeVar("AnyLoss", bound="Loss")


def learned(default: Any = dataclasses.MISSING, *, optimizer: Any = None, steps: int = 1) -> Any:
    """Declare a field of a `Loss` that is fitted along with the trees, by minimising the loss.

    Args:
        default: Its first value.
        optimizer: An optax optimizer, for a field with many numbers, such as a network. It trains the float arrays of
            any pytree on the mean loss of all training rows. Without one, the field is fitted by Newton's method.
        steps: The optimizer's steps in each round.
    """
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax optimizer, such as optax.adam(0.01), not {optimizer!r}.")
    if not isinstance(steps, numbers.Integral) or steps < 1 or (steps > 1 and optimizer is None):
        raise ValueError(f"steps must be a positive integer, and needs an optimizer. It is {steps!r}.")
    metadata = {"learned": True, "optimizer": optimizer, "steps": int(steps)}
    if default is dataclasses.MISSING:
        return dataclasses.field(metadata=metadata)
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a `Loss` that stays a Python value. Fields annotated int, bool, str or Callable do anyway."""
    return dataclasses.field(default=default, metadata={"static": True})


def _is_static(field: dataclasses.Field[Any]) -> bool:
    annotation = str(field.type)
    by_type = _STATIC_ANNOTATION.match(annotation) and not re.search(r"\| *(float|\S*Array)", annotation)
    return bool(field.metadata.get("static") or (by_type and not field.metadata.get("learned")))


def _is_loss(node: object) -> bool:
    return isinstance(node, Loss)


def _children(loss: "Loss", name: str) -> Any:
    """A field as it is in the loss's pytree, where the functions and settings inside a module are not leaves."""
    return arrays_only(getattr(loss, name), _is_loss)


def _asks_for_key(function: Callable[..., Any]) -> bool:
    """A `key` that has a value of its own, such as a column's name or a key that `partial` bound, keeps it."""
    try:
        key = inspect.signature(function).parameters.get("key")
    except ValueError:  # a built-in with no signature
        return False
    return key is not None and (key.default is key.empty or key.default is None)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(learned, static))
class Loss:
    """A loss on one row. Subclasses are frozen dataclasses and pytrees, and only `__call__` is required.

    A loss with several outputs says how many in an attribute `n_outputs`, or names them in `output_names`.

    Examples:
        >>> class Power(Loss):
        ...     exponent: float = 1.5
        ...     def __call__(self, raw, y):
        ...         return abs(raw - y) ** self.exponent
        >>> Power(exponent=2.0)(1.0, 4.0)
        9.0
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)

        def names(static: bool) -> list[str]:  # looked up late: cloudpickle makes a class first and fills it after
            return [field.name for field in loss_fields(cls) if _is_static(field) == static]

        def flatten(loss: Loss) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            children = [(jax.tree_util.GetAttrKey(name), _children(loss, name)) for name in names(False)]
            return children, tuple(getattr(loss, name) for name in names(True))

        def unflatten(values: tuple[Any, ...], children: Iterable[Any]) -> Loss:
            loss = object.__new__(cls)  # __post_init__ checks what users write, and could not check tracers
            whole = [with_settings(child, _is_loss) for child in children]
            vars(loss).update(zip(names(True) + names(False), [*values, *whole], strict=True))
            return loss

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def __call__(self, raw: Array, y: Any) -> Array:
        """One number, from a row's score (a scalar, or `(K,)` for K outputs) and that row of `y`.

        An override may also take `key`, a random key that is new for each row and round.
        """
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")

    def predict(self, raw: Array) -> Any:
        """The inverse link: what `Model.predict` returns for one row's score."""
        return raw

    def adapt(self, raw: Array, y: Any, weight: Array) -> Self:
        """Return an updated copy, once a round, from all rows. Rows of weight zero must not count.

        An override may also take `round` (the round's number) and `key` (a random key).
        """
        return self

    def start(self, y: Any, weight: Array) -> Any:
        """The score to start from, given all rows. By default, or with an offset, the loss is minimised for it."""
        raise NotImplementedError

    def curvature(self, raw: Array, y: Any) -> Array:
        """A stand-in for the second derivative, such as the Fisher information.

        It takes what `__call__` takes and has the shape of `raw`; a loss on one row may also return `(K, K)`.
        """
        raise NotImplementedError

    def check(self, y: Any) -> None:
        """Raise a ValueError if the targets, as NumPy arrays, are outside the loss's domain."""

    def prepare(self, y: Any) -> Self:
        """Return a copy with whatever depends on the training targets (NumPy arrays), such as a class count."""
        return self

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, which `__post_init__` checks as it does the constructor's arguments.

        Traced values, such as those in `adapt`, cannot be checked and are taken as they are.
        """
        if _holds_tracers(self):
            return with_fields(self, changes)
        changes = self._implied_by(changes) | changes
        changed = with_fields(self, changes)
        if not hasattr(self, "__post_init__") or _holds_tracers(changes):
            return changed
        try:
            checked = _initialised(changed)
        except Exception:
            if _passes_its_own_checks(self):
                raise
            return changed
        # The other fields have been through __post_init__ once, and a second time might convert them again.
        derived = [field.name for field in loss_fields(self) if not field.init]
        return with_fields(self, {name: getattr(checked, name) for name in [*changes, *derived]})

    def _implied_by(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """New values for the fields that the constructor would have derived from the changed ones."""
        return {}

    def _overrides(self, method: str) -> bool:
        """Whether it has its own version of an optional method. A loss that wraps another answers for that one."""
        return getattr(type(self), method) is not getattr(Loss, method)

    def _takes_key(self, method: str = "__call__") -> bool:
        """Whether a method is to be given a random key. A loss that wraps another answers for that one."""
        return _asks_for_key(getattr(self, method))


LossLike = Loss | Callable[..., Any]  # what users may give as a loss or a metric


class GroupLoss(Loss):
    """A loss on one group of rows, such as a query's documents. Fit it with `group=`."""

    def __call__(self, raw: Array, y: Any, mask: Array) -> Array:  # type: ignore[override]
        """One number, from a padded group's scores and targets. `mask` is False on the padding."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")


class BatchLoss(Loss):
    """A loss on all rows at once, such as Cox's partial likelihood."""

    def __call__(self, raw: Array, y: Any, weight: Array) -> Array:  # type: ignore[override]
        """One number, best a weighted mean. Rows of weight zero are held out or padding, and must not count."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")


class FunctionLoss(Loss):
    """A plain function of `(raw, y)`, as a `Loss`."""

    function: Callable[..., Any]

    def __call__(self, raw: Array, y: Any, **key: Array) -> Array:
        return self.function(raw, y, **key)

    def _takes_key(self, method: str = "__call__") -> bool:
        return method == "__call__" and _asks_for_key(self.function)


def loss_fields(loss: Loss | type[Loss]) -> tuple[dataclasses.Field[Any], ...]:
    """The fields of a loss, in the order of their declaration."""
    return dataclasses.fields(loss)  # type: ignore[arg-type]


def with_fields(loss: AnyLoss, values: Mapping[str, Any]) -> AnyLoss:
    """A copy that holds these values, unchecked."""
    names = [field.name for field in loss_fields(loss)]
    if unknown := values.keys() - names:
        raise TypeError(f"{type(loss).__name__} has no field {min(unknown)!r}. Its fields are {names}.")
    changed = object.__new__(type(loss))
    vars(changed).update(vars(loss), **values)
    return changed


def _holds_tracers(tree: object) -> bool:
    values = vars(tree) if isinstance(tree, Loss) else tree
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _initialised(loss: AnyLoss) -> AnyLoss:
    copy = with_fields(loss, {})
    copy.__post_init__()  # type: ignore[attr-defined]
    return copy


def _passes_its_own_checks(loss: Loss) -> bool:
    """It may not, if `__post_init__` converts its arguments or if fitting has moved a field out of their range."""
    try:
        _initialised(loss)
    except Exception:
        return False
    return True


def as_loss(loss: Any, role: str = "loss") -> Loss:
    """Wrap a plain function, and refuse what cannot be a loss, or a metric."""
    if isinstance(loss, type):
        raise TypeError(f"A {role} must be an instance, not a class: write {loss.__name__}().")
    if not callable(loss):
        raise TypeError(
            f"A {role} must be a JAX function of one row's (raw, y), or a Loss, not {loss!r}. "
            "jaxboost.losses has ready-made ones, such as Absolute(), Huber(), Quantile(0.9) and Logistic()."
        )
    _refuse_swapped_arguments(loss.function if isinstance(loss, FunctionLoss) else loss, role)
    return loss if isinstance(loss, Loss) else FunctionLoss(loss)


def _refuse_swapped_arguments(function: Callable[..., Any], role: str) -> None:
    try:
        first, second = (name.lower() for name in [*inspect.signature(function).parameters, "", ""][:2])
    except ValueError:  # a built-in with no signature
        return
    if _are_swapped(first, second):
        raise TypeError(
            f"The {role} is declared ({first}, {second}), in the (y_true, y_pred) order. jaxboost passes the score "
            "first, as optax does: write a JAX function of one row's (raw, y)."
        )


def _are_swapped(first: str, second: str) -> bool:
    """Whether two arguments' names say that the target comes first.

    A target may be another model's output, as in distillation, so a score's name in second place does not settle it.
    """
    first_words, second_words = set(first.split("_")), set(second.split("_"))
    if first_words & (_SCORE_WORDS | {"hat", "logit", "logits", "score", "scores", "output", "outputs", "student"}):
        return False
    if second in ("y", "t") or second_words & _TARGET_WORDS:
        return False
    if first == "y" or first.removeprefix("y_") in _TARGET_WORDS:
        return True
    if second == "logits":
        return bool(first_words & _TARGET_WORDS)
    return second.replace("_", "") in _SCORE_WORDS


def overrides(loss: Loss, method: str) -> bool:
    """Whether a loss has its own version of an optional method."""
    return loss._overrides(method)


def loss_name(loss: Loss) -> str:
    """What to call a loss in a message."""
    named = loss.function if isinstance(loss, FunctionLoss) else type(loss)
    return getattr(named, "__name__", type(named).__name__)


def is_ready_made(loss: Loss) -> bool:
    """Whether all of a loss's code is jaxboost's own, so that no edit can change it."""

    def is_fixed(value: object) -> bool:
        if isinstance(value, tuple):
            return all(map(is_fixed, value))
        is_data = value is None or isinstance(value, str | numbers.Number | np.ndarray | Array)
        return is_ready_made(value) if isinstance(value, Loss) else is_data

    is_ours = type(loss).__module__.startswith("jaxboost.losses.")
    return is_ours and all(is_fixed(getattr(loss, field.name)) for field in loss_fields(loss))


def key_argument(loss: Loss, make_key: Callable[[], Array], method: str = "__call__") -> dict[str, Array]:
    """The keyword that gives a method its random key, if it takes one."""
    return {"key": make_key()} if loss._takes_key(method) else {}


def is_random(loss: Loss) -> bool:
    """Whether the loss takes a random key."""
    return loss._takes_key() or loss._takes_key("curvature")


def leaf_fields(loss: Loss) -> Iterator[tuple[Loss, dataclasses.Field[Any]]]:
    """For each of the loss's leaves, the field that it is in and that field's loss, which may be a nested one."""
    for field in loss_fields(loss):
        if not _is_static(field):
            for node in jax.tree.leaves(_children(loss, field.name), is_leaf=_is_loss):
                yield from leaf_fields(node) if _is_loss(node) else [(loss, field)]


def learned_mask(loss: Loss, *, by_optimizer: bool = False) -> tuple[bool, ...]:
    """Whether each of the loss's leaves is learned: by Newton's method, or `by_optimizer` of its own."""
    pairs = zip(jax.tree.leaves(loss), leaf_fields(loss), strict=True)
    return tuple(
        is_real(leaf) and "learned" in field.metadata and (field.metadata["optimizer"] is not None) == by_optimizer
        for leaf, (_, field) in pairs
    )


def loss_parameters(loss: Loss, dtype: Any) -> tuple[Array, ...]:
    """The loss's leaves as plain arrays. Python numbers become floats, so that 1 and 1.0 share compiled code."""
    parameters = []
    for path, leaf in jax.tree.leaves_with_path(loss):
        if not isinstance(leaf, int | float) and not hasattr(leaf, "dtype"):
            raise TypeError(
                f"The field {loss_name(loss)}{jax.tree_util.keystr(path)} holds {leaf!r}, which is not a number or "
                "an array. Declare it with jaxboost.static()."
            )
        parameters.append(jnp.asarray(plain(leaf), dtype if is_real(leaf) else None))
    return tuple(parameters)
