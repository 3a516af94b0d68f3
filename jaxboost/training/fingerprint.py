"""Digests that tell whether two fits are the same one: in two processes, or before and after a restart."""

import dataclasses
import hashlib
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxboost.boosting.setup import Setup
from jaxboost.compiler.pytrees import plain
from jaxboost.compiler.tracing import Traced
from jaxboost.data.dataset import Dataset
from jaxboost.kernels import Kernels
from jaxboost.parallel.placement import own_share

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_PLAIN = (str, bytes, int, float, type(None))


def of_setup(setup: Setup, *schedule: Any) -> dict[str, str]:
    """Digests of the loss and of the settings, which include whatever else in `schedule` decides the model."""
    losses = setup.objective, setup.hooks, setup.metrics, setup.metric_names
    return {"loss or metrics": _digest(losses), "settings": _digest((setup.plan, schedule))}


def of_data(data: Dataset) -> dict[str, str]:
    """A digest of this process's share of the rows, and the number of devices, which changes how sums round."""
    rows, layout = data.rows, data.layout
    arrays = jax.tree.leaves(
        (rows.table.bins, rows.table.entries, rows.y, rows.weight, rows.part, rows.offset, rows.group)
    )
    n_devices = 1 if layout.mesh is None else layout.mesh.size
    return {"number of devices": str(n_devices), "data": _digest((layout.binner, layout.sizes, arrays))}


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(value, ()):
        digest.update(piece.encode() + b"\0" if isinstance(piece, str) else piece)
    return digest.hexdigest()


def _pieces(value: Any, callers: tuple[Any, ...]) -> Iterator[Any]:
    """Text and buffers that describe `value`, with nothing that changes from one process to the next."""
    if isinstance(value, np.ndarray | jax.Array):
        value = plain(value)
        array = own_share(value) if isinstance(value, jax.Array) else value
        yield f"{array.dtype}{array.shape}"
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        return
    if isinstance(value, Kernels) or any(value is caller for caller in callers):
        return
    parts: Any
    if isinstance(value, Traced):
        parts = value.constants, value.code.key.description
    elif isinstance(value, types.FunctionType):  # such as an optimizer's, whose rate is in its closure
        parts, callers = (value.__module__, value.__qualname__, *_enclosed(value)), (*callers, value)
    elif isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, set | frozenset):
        parts = sorted(map(_digest, value))
    elif isinstance(value, tuple | list):
        parts = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [type(value).__name__, *(getattr(value, field.name) for field in dataclasses.fields(value))]
    else:
        yield repr(value) if isinstance(value, _PLAIN) else _ADDRESS.sub("", repr(value))
        return
    yield f"({len(parts)}"
    for part in parts:
        yield from _pieces(part, callers)


def _enclosed(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # a variable that was never assigned
            yield None
