"""Reading targets that have two parts, such as a time and whether its event was seen."""

from typing import Any

import numpy as np
from jax import Array

from jaxboost.loss import Loss
from jaxboost.losses.domain import require_targets


def pair(y: Any, names: tuple[str, str]) -> tuple[Array, Array]:
    """The two parts of a dict, a tuple or an array's last axis."""
    if isinstance(y, dict):
        return y[names[0]], y[names[1]]
    return (y[0], y[1]) if isinstance(y, tuple) else (y[..., 0], y[..., 1])


def checked_pair(loss: Loss, y: Any, names: tuple[str, str], other_forms: str = "") -> tuple[np.ndarray, np.ndarray]:
    if isinstance(y, dict | tuple):
        fits = (set(names) <= y.keys() if isinstance(y, dict) else len(y) == 2) and all(
            np.ndim(part) == 1 for part in pair(y, names)
        )
    else:
        fits = np.shape(y)[1:] == (2,)
    if not fits:
        raise ValueError(
            f"{type(loss).__name__} needs y to be ({names[0]}, {names[1]}): a tuple of two arrays, a dict with those "
            f"keys, or an array of two columns. {other_forms}".strip()
        )
    first, second = pair(y, names)
    return np.asarray(first, float), np.asarray(second, float)


def checked_events(loss: Loss, y: Any) -> tuple[np.ndarray, np.ndarray]:
    time, event = checked_pair(loss, y, ("time", "event"))
    require_targets(loss, event, (event == 0) | (event == 1), "events that are 1 (seen) or 0 (censored)")
    allowed = (time >= 0) & (time < np.inf)
    require_targets(loss, time, allowed, "finite times of at least 0", "Mark a censored row with an event of 0.")
    return time, event
