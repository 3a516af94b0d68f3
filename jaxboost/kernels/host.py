"""Binning and prediction on NumPy arrays.

These call the native library directly: they read the caller's array in place, in its own precision and at any
size, with nothing to compile. Without the library, their NumPy and XLA twins serve.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxboost.compiler.fork import refuse_if_forked
from jaxboost.compiler.scopes import standard_promotion
from jaxboost.kernels import routing
from jaxboost.kernels.interface import N_BINS, Structure
from jaxboost.kernels.native import library

T = TypeVar("T")
_WORK_PER_TASK = 2**20


def thread_map(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Apply a function that releases the GIL, on the cores that this process may use."""
    if len(items) <= 1:
        return [function(item) for item in items]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(cores) as pool:
        return list(pool.map(function, items))


def _in_slices(function: Callable[[slice], None], n_rows: int, work_per_row: int) -> None:
    size = max(1, _WORK_PER_TASK // max(work_per_row, 1) // 1024) * 1024
    thread_map(function, [slice(first, first + size) for first in range(0, n_rows, size)])


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that JAX's CPU backend can adopt without a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 64, np.uint8)
    skip = -buffer.ctypes.data % 64
    return buffer[skip : skip + size].view(dtype).reshape(shape)


def padded_size(n: int) -> int:
    """`n` rounded up to one of a few sizes, so that similar sizes share compiled code."""
    step = 2 ** max(n.bit_length() - (2 if n < 16384 else 4), 8)
    return -(-n // step) * step


def edge_table(edges: Sequence[np.ndarray]) -> np.ndarray:
    """Columns' edges as one (columns, N_BINS) array, padded with infinity."""
    table = np.full((len(edges), N_BINS), np.inf)
    for row, values in zip(table, edges, strict=True):
        row[: len(values)] = values
    return table


def bin_values(values: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """Write to `out` one more than the number of `edges` below each float value, or 0 for NaN."""
    native = library()
    if native is None:
        for c, column in enumerate(values.T):
            out[:, c] = np.where(np.isnan(column), 0, 1 + np.searchsorted(edges[c], column))
        return
    assert values.dtype in (np.float32, np.float64) and values.shape == out.shape
    assert edges.shape == (values.shape[1], N_BINS) and edges.dtype == np.float64 and edges.flags.c_contiguous

    def bin_slice(rows: slice) -> None:
        source, target = values[rows], out[rows]
        native.jaxboost_bin(
            source.ctypes.data, source.itemsize, *source.shape, *source.strides,
            edges.ctypes.data, target.ctypes.data, out.strides[0],
        )  # fmt: skip

    _in_slices(bin_slice, *values.shape)


def transposed(bins: np.ndarray) -> np.ndarray:
    """A column-major copy of contiguous `bins`."""
    out, native = aligned_empty(bins.shape[::-1], np.uint8), library()
    if native is None:
        out[:] = bins.T
        return out

    def copy_slice(rows: slice) -> None:
        native.jaxboost_transpose(bins[rows].ctypes.data, *bins[rows].shape, out[:, rows].ctypes.data, len(bins))

    _in_slices(copy_slice, *bins.shape)
    return out


class PackedTrees:
    """Trees indexed (rounds, T) and their leaf values (rounds, K, L), laid out as the prediction kernels read them.

    The caller vouches for the arrays' shapes, as `Forest.validate` does.
    """

    def __init__(self, trees: Structure, values: np.ndarray) -> None:
        children = np.ascontiguousarray(trees.children, np.int32)
        column = np.ascontiguousarray(trees.column, np.int32)
        left_bins = np.ascontiguousarray(trees.left_bins, np.uint8)
        self._arrays = children, column, left_bins
        self._values, self._dtype = np.ascontiguousarray(values, np.float64), values.dtype

    def _arguments(self, bins: np.ndarray) -> tuple[int, ...]:
        assert bins.dtype == np.uint8 and bins.flags.c_contiguous and bins.shape[1] > 0
        n_rounds, n_trees, n_splits = self._arrays[1].shape
        return bins.ctypes.data, *bins.shape, *(a.ctypes.data for a in self._arrays), n_rounds * n_trees, n_splits

    def _on_device(self, kernel: Callable[..., Any], bins: np.ndarray, *extra: np.ndarray) -> np.ndarray:
        refuse_if_forked("Prediction without the native kernels")
        padded = np.pad(bins, ((0, padded_size(max(len(bins), 1)) - len(bins)), (0, 0)))
        with jax.enable_x64(self._dtype == np.float64), jax.core.eval_context(), standard_promotion():
            return np.asarray(kernel(padded, *self._arrays, *extra))[..., : len(bins)]

    def sums(self, bins: np.ndarray) -> np.ndarray:
        """The sum of each row's leaf values, (K, rows) float64."""
        native, values = library(), self._values
        if native is None:
            return self._on_device(routing.sum_trees, bins, values).astype(np.float64)
        n_outputs = values.shape[1]
        out = np.zeros((n_outputs, len(bins)))

        def predict_slice(rows: slice) -> None:
            native.jaxboost_predict(
                *self._arguments(bins[rows]), values.ctypes.data, n_outputs,
                n_outputs // self._arrays[1].shape[1], out[:, rows].ctypes.data, len(bins),
            )  # fmt: skip

        _in_slices(predict_slice, len(bins), len(values) * n_outputs)
        return out

    def leaves(self, bins: np.ndarray) -> np.ndarray:
        """Each row's leaf in each tree, (rounds, T, rows) uint16."""
        native = library()
        if native is None:
            return self._on_device(routing.find_leaves, bins).astype(np.uint16)
        out = np.empty((*self._arrays[1].shape[:2], len(bins)), np.uint16)

        def route_slice(rows: slice) -> None:
            native.jaxboost_leaves(*self._arguments(bins[rows]), out[..., rows].ctypes.data, len(bins))

        _in_slices(route_slice, len(bins), len(out))
        return out
