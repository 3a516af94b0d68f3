"""Giving memory back, and saying how much was needed when a device runs out."""

import contextlib
import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxboost.kernels.native import library

_ADVICE = (
    "Shard the rows over more devices with mesh=, or use fewer rows, features, outputs or leaves. On a GPU, JAX takes "
    "75% of the memory unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise."
)


def release_scratch() -> int:
    """Free the memory that the native grower keeps from one tree to the next. Returns its size in bytes."""
    native = library()
    return native.jaxboost_release_scratch() if native else 0


def return_freed_memory() -> None:
    """Give the system what glibc keeps of freed memory, for each thread that once used it. Other allocators do so."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def capacity(device: jax.Device | None) -> int | None:
    """The bytes that JAX may use on an accelerator, or this process on the host (None), if the system says."""
    if device is not None:
        return (device.memory_stats() or {}).get("bytes_limit")
    sizes = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(ValueError, OSError):  # a container's limit, or "max"
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(sizes, default=None)


def readable(n_bytes: float) -> str:
    """A size such as "1.5 GiB"."""
    power = min(max(int(n_bytes).bit_length() - 1, 0) // 10, 5)
    return f"{n_bytes / 1024**power:.{1 if power else 0}f} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def array_bytes(arrays: object) -> int:
    """What a pytree of arrays takes on one device."""

    def one(array: Any) -> int:
        sharding = getattr(array, "sharding", None)
        shape = np.shape(array) if sharding is None else sharding.shard_shape(array.shape)
        return math.prod(shape) * np.dtype(getattr(array, "dtype", np.float32)).itemsize

    return sum(map(one, jax.tree.leaves(arrays)))


def program_bytes(compiled: jax.stages.Compiled) -> int:
    """What a compiled program takes on one device: its arguments, results and temporaries."""
    use: Any = compiled.memory_analysis()
    return use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes + use.temp_size_in_bytes


def _is_exhaustion(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


def _need(arrays: Any, program: Any) -> str:
    if program is not None:
        # A TPU refuses to compile what will not fit. Its own message, which is quoted, then has the size.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            compiled = program.lower(*arrays).compile()
            unread = max(array_bytes(arrays) - compiled.memory_analysis().argument_size_in_bytes, 0)
            return f"about {readable(program_bytes(compiled) + unread)}"
    return f"at least {readable(array_bytes(arrays))}"


@contextlib.contextmanager
def explain_exhaustion(task: str, arrays: Any, program: Any = None) -> Iterator[None]:
    """Turn running out of device memory into a MemoryError that gives the size needed.

    JAX reports a failure when a result is read, so the block must wait for its results.

    Args:
        task: The subject of the message, such as "Training".
        arrays: What the block puts on the device, or the tuple of `program`'s arguments.
        program: The jitted function that the block calls, whose temporaries then count too.
    """
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not _is_exhaustion(error):
            raise
        limit = capacity(jax.local_devices()[0])
        available = f", and JAX may use {readable(limit)}" if limit else ""
        raise MemoryError(
            f"Out of device memory. {task} needs {_need(arrays, program)} on each device{available}. {_ADVICE}\n"
            f"XLA said: {str(error).splitlines()[0]}"
        ) from error
