"""Refusing targets and fields that a loss cannot work with."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxboost.loss import Loss
from jaxboost.objective.targets import RefusedTargets


def target_array(loss: Loss, y: Any, *, columns: bool = False) -> np.ndarray:
    """`y` as one finite array: a number for each row, or with `columns` perhaps several."""
    name = type(loss).__name__
    if isinstance(y, dict | tuple):
        raise ValueError(f"{name} needs y to be one array, not a {type(y).__name__} of arrays.")
    y = np.asarray(y)
    if y.ndim != 1 and not (columns and y.ndim == 2):
        shapes = "(rows,) or (rows, columns)" if columns else "(rows,)"
        raise ValueError(f"{name} needs y of shape {shapes}, not {y.shape}.")
    require_targets(loss, y, np.isfinite(y), "finite targets")
    return y


def require_targets(loss: Loss, y: np.ndarray, allowed: np.ndarray, wanted: str, advice: str = "") -> None:
    """Raise a ValueError that quotes the first target that is not `allowed`."""
    if not allowed.all():
        raise RefusedTargets(
            f"{type(loss).__name__} needs {wanted}, but y holds {y[~allowed][0].tolist()} "
            f"({(~allowed).sum():,} of {allowed.size:,} are outside that). {advice}".strip(),
            int(allowed.reshape(len(allowed), -1).all(1).argmin()),
        )


def require_codes(loss: Loss, y: np.ndarray, count: int | None) -> None:
    """Require class numbers from 0, and under `count` if that is known."""
    allowed = (y >= 0) & (y % 1 == 0) & (y < (count or math.inf))
    wanted = f"whole class numbers from 0 to {count - 1}" if count else "whole class numbers from 0 up"
    require_targets(loss, y, allowed, wanted, "For other labels, use jaxboost.Classifier.")


def unprepared(loss: Loss, field: str) -> ValueError:
    """The error for a loss that has not seen its targets, and so does not know their number of columns or classes."""
    name = type(loss).__name__
    return ValueError(f"{name} reads {field} from the targets, which it cannot do if they are traced. Pass {field}=.")


def require_columns(loss: Loss, raw: Any, y: Any) -> None:
    if np.size(y) > np.size(raw):
        raise unprepared(loss, "n_outputs")


def require_field(loss: Loss, name: str, allowed: Callable[[Any], Any], wanted: str, *, optional: bool = False) -> None:
    """Require a field to hold finite numbers that are `allowed`. A traced value cannot be checked, and passes."""
    value = getattr(loss, name)
    if isinstance(value, jax.core.Tracer) or (optional and value is None):
        return
    array = np.asarray(value)
    if array.dtype.kind not in "fiu" or not (np.isfinite(array).all() and np.all(allowed(array))):
        raise ValueError(f"{type(loss).__name__}'s {name} must be {wanted}, not {value!r}.")


def require_positive(loss: Loss, name: str) -> None:
    require_field(loss, name, lambda value: value > 0, "a positive number, or None", optional=True)


def require_share(loss: Loss, name: str, *, optional: bool = False) -> None:
    require_field(loss, name, lambda value: (value > 0) & (value < 1), "between 0 and 1", optional=optional)


def require_count(loss: Loss, name: str, least: int, *, optional: bool = False) -> None:
    def whole(value: np.ndarray) -> bool:
        return value.dtype.kind in "iu" and value.ndim == 0 and bool(value >= least)

    require_field(loss, name, whole, f"an integer of at least {least}", optional=optional)
