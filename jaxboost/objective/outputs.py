"""The names of a loss's outputs."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from jaxboost.loss import Loss, loss_name

T = TypeVar("T")


def output_names(loss: Loss) -> tuple[str, ...] | None:
    """The names that a loss gives its outputs, if it does."""
    names = getattr(loss, "output_names", None)
    if names is None:
        return None
    listed = isinstance(names, Sequence) and not isinstance(names, str) and all(isinstance(n, str) for n in names)
    if not listed or not names or len(set(names)) < len(names):
        raise ValueError(f"The output_names of the loss {loss_name(loss)} must be different strings, not {names!r}.")
    if (count := getattr(loss, "n_outputs", None)) and count != len(names):
        raise ValueError(f"The loss {loss_name(loss)} has {count} outputs, but {len(names)} output_names: {names!r}.")
    return tuple(names)


def output_count(loss: Loss) -> int | None:
    """The number of outputs, if the loss says or names them."""
    names = output_names(loss)
    return len(names) if names else getattr(loss, "n_outputs", None)


def output_position(output: int | str, names: Sequence[str] | None, count: int, argument: str = "output") -> int:
    """An output's position, from its name or its position. Negative ones count from the end."""
    if isinstance(output, str) and output in (names or ()):
        return list(names or ()).index(output)
    if isinstance(output, int | np.integer) and -count <= output < count:
        return int(output) % count
    named = f", or one of {list(names)}" if names else ". The loss has no output_names"
    raise ValueError(f"{argument} must be an integer below {count}, the number of outputs{named}; got {output!r}.")


def in_order(values: Mapping[int | str, T], names: Sequence[str] | None, count: int, argument: str) -> list[T | None]:
    """From a dict by output, a value for each output, or None for those that it leaves out."""
    ordered: list[T | None] = [None] * count
    for output, value in values.items():
        position = output_position(output, names, count, f"A key of {argument}")
        if ordered[position] is not None:
            raise ValueError(f"{argument} has two entries for output {output!r}.")
        ordered[position] = value
    return ordered
