"""Sharing work on the host among its cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
Item = TypeVar("Item")
_WORK_PER_TASK = 2**20


def thread_map(function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """Apply a function that releases the GIL, on the cores that this process may use."""
    if len(items) <= 1:
        return [function(item) for item in items]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(cores) as pool:
        return list(pool.map(function, items))


def in_slices(function: Callable[[slice], T], n_rows: int, work_per_row: int, multiple: int = 1024) -> list[T]:
    """`thread_map` over runs of rows, each a `multiple` long."""
    size = max(1, _WORK_PER_TASK // max(work_per_row, 1) // multiple) * multiple
    return thread_map(function, [slice(first, first + size) for first in range(0, n_rows, size)])
