"""Moving per-row arrays between the hosts and a mesh, on which each device has an equal run of the rows."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxboost.kernels import host
from jaxboost.parallel.processes import Processes
from jaxboost.parallel.sharded import ROWS, split_along

T = TypeVar("T")


def row_mesh(mesh: Mesh | None) -> Mesh | None:
    """The devices of the user's mesh, whatever its axes, along one Auto axis and in the order of their processes."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh((jax.device_count(),), ('rows',)), not {mesh!r}."
        )
    if not mesh.local_devices:
        raise ValueError(f"Process {jax.process_index()} has no device in the mesh, so it cannot take part.")
    devices = sorted(mesh.devices.flat, key=lambda device: device.process_index)
    return Mesh(np.array(devices), (ROWS,), axis_types=(AxisType.Auto,))


def outside_any_mesh() -> contextlib.AbstractContextManager[object]:
    """A scope that the caller's `jax.set_mesh` does not reach into."""
    if jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    try:
        return jax.set_mesh(None)
    except ValueError:  # under a transformation, where only the abstract mesh can change
        return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def padded_size(n_rows: int, mesh: Mesh | None) -> int:
    """The number of rows once they are padded."""
    n_devices = 1 if mesh is None else mesh.size
    return -(-host.padded_size(n_rows) // n_devices) * n_devices


def place(values: np.ndarray, mesh: Mesh | None, axis: int | None = 0) -> Array:
    """Put an array that every process holds whole on the devices, split along `axis` or else copied to each."""
    if mesh is None:
        return jax.device_put(values)
    sharding = NamedSharding(mesh, PartitionSpec() if axis is None else split_along(axis))
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def own_share(values: Array) -> np.ndarray:
    """What this process's devices hold of an array that is split along one axis at most."""
    if values.is_fully_addressable or values.is_fully_replicated:
        return np.asarray(values)
    axis = int(np.argmax(np.not_equal(values.shape, values.sharding.shard_shape(values.shape))))
    shards = sorted(values.addressable_shards, key=lambda shard: shard.index[axis].start)
    return np.concatenate([shard.data for shard in shards], axis)


def from_own_share(share: np.ndarray, sharding: jax.sharding.Sharding, shape: tuple[int, ...]) -> Array:
    """The inverse of `own_share`."""
    if len(sharding.device_set) == 1:
        return jax.device_put(share, sharding)
    return jax.make_array_from_process_local_data(sharding, share, shape)


def to_host(values: Any) -> np.ndarray:
    """A whole array in NumPy. If other processes hold parts of it, they must ask for it too."""
    if isinstance(values, Array) and not (values.is_fully_addressable or values.is_fully_replicated):
        with jax.core.eval_context(), outside_any_mesh(), jax.enable_x64(values.dtype.itemsize == 8):
            values = _copy_to_all(values.sharding.mesh)(values)  # type: ignore[attr-defined]
    return np.asarray(values)


def for_caller(tree: T, mesh: Mesh | None) -> T:
    """Results from `mesh` in a form that the caller can compute with, whatever mesh it has set."""
    if mesh is None:
        return tree
    theirs = jax.sharding.get_abstract_mesh()

    def handed_over(values: Any) -> Any:
        if not isinstance(values, jax.core.Tracer):
            return to_host(values)
        return values if theirs.empty else jax.sharding.reshard(values, NamedSharding(theirs, PartitionSpec()))

    return jax.tree.map(handed_over, tree)


@functools.cache
def _copy_to_all(mesh: Mesh) -> jax.stages.Wrapped:
    return jax.jit(lambda values: values, out_shardings=NamedSharding(mesh, PartitionSpec()))


def deal_rows(own: np.ndarray, counts: np.ndarray, size: int, mesh: Mesh) -> Array:
    """Spread the processes' binned rows evenly over the mesh, in the order that one process would have them in.

    Args:
        own: This process's rows of each part, end to end, as uint8.
        counts: (parts, processes) The number of rows that each process has of each part.
        size: The number of rows in the result, whose last ones are padding.
        mesh: From `row_mesh`, so that each process is to hold one run of the rows.
    """
    processes, width = Processes.of(mesh), own.shape[1]
    ranks = [processes.rank_of(device.process_index) for device in mesh.devices.flat]
    bounds = np.searchsorted(ranks, np.arange(processes.size + 1)) * (size // mesh.size)
    firsts, own_firsts = (np.cumsum(counts) - counts.ravel()).reshape(counts.shape), np.cumsum(counts, 0) - counts

    def overlaps(sender: int, receiver: int) -> Sequence[tuple[slice, slice]]:
        """For each part, the rows that go from one process to another, as each of the two numbers them."""
        first = firsts[:, sender]
        starts, ends = (np.clip(edge, *bounds[receiver : receiver + 2]) for edge in (first, first + counts[:, sender]))
        here, there = starts - first + own_firsts[:, sender], starts - bounds[receiver]
        return [(slice(a, a + n), slice(b, b + n)) for a, b, n in zip(here, there, ends - starts, strict=True)]

    held = host.aligned_empty((int(bounds[processes.rank + 1] - bounds[processes.rank]), width), np.uint8)
    held[:] = 0
    for source, target in overlaps(processes.rank, processes.rank):
        held[target] = own[source]
    for places in range(1, processes.size):
        leaving = np.concatenate(
            [own[source] for source, _ in overlaps(processes.rank, (processes.rank + places) % processes.size)]
        )
        arriving = processes.pass_on(leaving.ravel(), places).reshape(-1, width)
        for _, target in overlaps((processes.rank - places) % processes.size, processes.rank):
            held[target], arriving = np.split(arriving, [target.stop - target.start])
    return from_own_share(held, NamedSharding(mesh, split_along(0)), (size, width))
