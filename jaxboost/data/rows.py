"""The arrays that a round reads, and how they are put together on the devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import DTypeLike

from jaxboost.data.parts import Values
from jaxboost.kernels import host
from jaxboost.kernels.interface import Table
from jaxboost.parallel.placement import place

TRAIN, HELD_OUT, FIRST_EVAL = 0, 1, 2  # the parts that a row can be in


class Rows(NamedTuple):
    """The training rows, then each evaluation set's, then padding of weight zero.

    Rows that are not trained on go down each tree as it grows, so scoring them costs no prediction. The order is the
    same on any number of devices and processes, and so is every random choice that is made by a row's number.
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


def assemble(table: Table, parts: Sequence[Values], sizes: Sequence[int], dtype: np.dtype, mesh: Mesh | None) -> Rows:
    """Put the parts' values beside their binned features."""
    size = len(table.bins)

    def stack_target(*pieces: np.ndarray) -> Array:
        by_kind = {"f": dtype, "b": np.dtype(bool)}
        stored = by_kind.get(np.result_type(*pieces).kind, np.dtype(f"i{dtype.itemsize}"))
        return place(_stack(pieces, size, stored), mesh)

    y = jax.tree.map(stack_target, *(part.y for part in parts))
    weight = _stack(
        [relative_weight(part.sample_weight, n) for part, n in zip(parts, sizes, strict=True)], size, dtype, 0
    )
    labels = [TRAIN, *range(FIRST_EVAL, FIRST_EVAL + len(parts) - 1)]
    part_of = _stack(list(map(np.broadcast_to, labels, sizes)), size, np.uint16, TRAIN)
    rows = Rows(
        table,
        y,
        place(weight, mesh),
        place(part_of, mesh),
        place(np.array(sizes[0], np.int32), mesh, None),
        None,
        None,
        (),
    )
    if parts[0].offset is not None:
        rows = rows._replace(offset=place(_stack([part.offset for part in parts], size, dtype).T, mesh, 1))
    if parts[0].group is not None:
        firsts = np.cumsum([0, *(part.group.max() + 1 for part in parts[:-1])])
        group = _stack([part.group + first for part, first in zip(parts, firsts, strict=True)], size, np.int32)
        members = _members(group[: sum(sizes)], 1 if mesh is None else mesh.size)
        rows = rows._replace(group=place(group, mesh), members=tuple(place(each, mesh) for each in members))
    return rows


def relative_weight(weight: np.ndarray | None, n_rows: int) -> np.ndarray:
    """Weights with a mean of 1."""
    if weight is None:
        return np.broadcast_to(1, n_rows)
    weight = weight / weight.max()
    weight /= weight.mean()
    return weight


def _stack(pieces: Sequence[np.ndarray], size: int, dtype: DTypeLike, fill: int | None = None) -> np.ndarray:
    """The pieces end to end, padded to `size` with `fill` or else with the first row."""
    out = host.aligned_empty((size, *pieces[0].shape[1:]), dtype)
    end = sum(map(len, pieces))
    np.concatenate(pieces, out=out[:end], casting="unsafe")
    out[end:] = out[0] if fill is None else fill
    return out


def _members(group: np.ndarray, n_devices: int) -> list[np.ndarray]:
    """Each group's rows, with one array for all the sizes up to each power of two, padded to fit its longest.

    Some groups are listed twice, so that the devices have as many each. Both listings give their rows the same values.
    """
    order, counts = np.argsort(group, kind="stable"), np.bincount(group)
    firsts = np.cumsum(counts) - counts
    widths = np.where(counts > 0, 2 ** np.ceil(np.log2(np.maximum(counts, 8))).astype(int), 0)
    members = []
    for width in np.unique(widths[widths > 0]):
        chosen, step = np.flatnonzero(widths == width), max(width // 8, 16)  # whole vectors, in one of a few widths
        places = np.arange(min(-(-counts[chosen].max() // step) * step, width))
        chosen = np.resize(chosen, len(chosen) + -len(chosen) % n_devices)
        rows = order[np.minimum(firsts[chosen, None] + places, len(order) - 1)]
        members.append(np.where(places < counts[chosen, None], rows, -1).astype(np.int32))
    return members
