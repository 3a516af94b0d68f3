"""Binning and prediction on NumPy arrays.

These call the native library directly: they read the caller's array in place, in its own precision and at any
size, with nothing to compile. Without the library, their NumPy and XLA twins serve.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxboost.compiler.fork import refuse_if_forked
from jaxboost.compiler.scopes import standard_promotion
from jaxboost.kernels import routing
from jaxboost.kernels.interface import N_BINS, Structure
from jaxboost.kernels.native import library
from jaxboost.kernels.sparse import Bins, SparseBins
from jaxboost.kernels.threads import in_slices

_LEAST_RADIX_SORTED = 2048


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


def sorted_copy(values: np.ndarray) -> np.ndarray:
    """`np.sort`, which on AMD's Zen 4 is five times slower than this and is most of a short fit's binning."""
    native = library()
    if native is None or values.dtype not in (np.float32, np.float64) or len(values) < _LEAST_RADIX_SORTED:
        return np.sort(values)
    values, spare = np.array(values), np.empty(len(values), values.dtype)
    native.jaxboost_sort(values.ctypes.data, values.itemsize, len(values), spare.ctypes.data)
    return values


def bin_values(values: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """Write to `out` one more than the number of `edges` below each value as a float, or 0 for NaN."""
    native = library()
    if native is None:
        for c, column in enumerate(values.T):
            out[:, c] = np.where(np.isnan(column), 0, 1 + np.searchsorted(edges[c], column))
        return
    assert values.shape == out.shape
    assert edges.shape == (values.shape[1], N_BINS) and edges.dtype == np.float64 and edges.flags.c_contiguous

    def bin_slice(rows: slice) -> None:
        source, target = values[rows], out[rows]
        source = source if source.dtype in (np.float32, np.float64) else source.astype(np.float64)
        native.jaxboost_bin(
            source.ctypes.data, source.itemsize, *source.shape, *source.strides,
            edges.ctypes.data, target.ctypes.data, out.strides[0],
        )  # fmt: skip

    in_slices(bin_slice, *values.shape)


def bin_entries(
    values: np.ndarray, columns: np.ndarray, edges: np.ndarray, starts: np.ndarray, usual: np.ndarray
) -> np.ndarray:
    """The bin of each of `values` in its one of `columns`, as `SparseBins` stores it.

    Column c has the `edges` from `starts[c]` to `starts[c + 1]`. The caller vouches that `columns` are in range.
    """
    values, columns = np.ascontiguousarray(values), np.ascontiguousarray(columns, np.int32)
    native, out = library(), np.empty(len(values), np.uint8)
    if native is None:
        order = np.argsort(columns, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(columns[order])) + 1) if len(order) else ():
            column = int(columns[own[0]])
            first, end = starts[column : column + 2].tolist()
            below = np.searchsorted(edges[first:end], values[own])
            out[own] = np.where(np.isnan(values[own]), 0, 1 + below)
        return out ^ usual[columns]
    assert values.dtype in (np.float32, np.float64) and edges.dtype == np.float64 and starts.dtype == np.int64

    def bin_slice(some: slice) -> None:
        arrays = columns[some], edges, starts, usual, out[some]
        native.jaxboost_bin_entries(
            values[some].ctypes.data, values.itemsize, len(out[some]), *(a.ctypes.data for a in arrays)
        )

    in_slices(bin_slice, len(values), 4)
    return out


def transposed(bins: np.ndarray) -> np.ndarray:
    """A column-major copy of contiguous `bins`."""
    out, native = aligned_empty(bins.shape[::-1], np.uint8), library()
    if native is None:
        out[:] = bins.T
        return out

    def copy_slice(rows: slice) -> None:
        native.jaxboost_transpose(bins[rows].ctypes.data, *bins[rows].shape, out[:, rows].ctypes.data, len(bins))

    in_slices(copy_slice, *bins.shape)
    return out


class PackedTrees:
    """Trees indexed (rounds, T) and their leaf values (rounds, K, L), laid out as the prediction kernels read them.

    The caller vouches for the arrays' shapes, as `Forest.validate` does.
    """

    def __init__(self, trees: Structure, values: np.ndarray) -> None:
        self._children = np.ascontiguousarray(trees.children, np.int32)
        self._column = np.ascontiguousarray(trees.column, np.int32)
        self._left_bins = np.ascontiguousarray(trees.left_bins, np.uint8)
        self._values, self._dtype = np.ascontiguousarray(values, np.float64), values.dtype

    def sums(self, bins: Bins | jax.Array) -> np.ndarray:
        """The sum of each row's leaf values, (K, rows) float64."""
        native, values = library(), self._values
        if native is None:
            return self._in_xla(routing.sum_trees, bins, values).astype(np.float64)
        n_outputs = values.shape[1]
        out, arguments = np.zeros((n_outputs, len(bins))), self._arguments(bins)

        def predict_slice(rows: slice) -> None:
            native.jaxboost_predict(
                *arguments(rows), values.ctypes.data, n_outputs,
                n_outputs // self._column.shape[1], out[:, rows].ctypes.data, out.shape[1],
            )  # fmt: skip

        in_slices(predict_slice, len(bins), len(values) * n_outputs)
        return out

    def leaves(self, bins: Bins | jax.Array) -> np.ndarray:
        """Each row's leaf in each tree, (rounds, T, rows) uint16."""
        native = library()
        if native is None:
            return self._in_xla(routing.find_leaves, bins).astype(np.uint16)
        out, arguments = np.empty((*self._column.shape[:2], len(bins)), np.uint16), self._arguments(bins)

        def route_slice(rows: slice) -> None:
            native.jaxboost_leaves(*arguments(rows), out[..., rows].ctypes.data, out.shape[2])

        in_slices(route_slice, len(bins), len(out))
        return out

    @functools.cached_property
    def _used_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns that are split on, at least one, and each split's place among them."""
        used = np.union1d(self._column, [0])
        return used, np.searchsorted(used, self._column).astype(np.int32)

    def _arguments(self, bins: Bins | jax.Array) -> Callable[[slice], tuple[int | None, ...]]:
        """A function from a run of the rows to the native kernels' first arguments. It keeps their arrays alive."""
        n_rounds, n_trees, n_splits = self._column.shape

        def trees(column: np.ndarray) -> tuple[int, ...]:
            return (
                self._children.ctypes.data,
                column.ctypes.data,
                self._left_bins.ctypes.data,
                n_rounds * n_trees,
                n_splits,
            )

        if not isinstance(bins, SparseBins):
            dense = np.ascontiguousarray(bins)
            assert dense.dtype == np.uint8 and dense.shape[1] > 0
            return lambda rows: (dense[rows].ctypes.data, *dense[rows].shape, None, None, None, *trees(self._column))
        used, column = self._used_columns
        sparse = bins.columns(used)
        starts, columns = sparse.stored.indptr.astype(np.int64), sparse.stored.indices.astype(np.int32, copy=False)
        return lambda rows: (
            sparse.stored.data.ctypes.data, len(starts[:-1][rows]), len(used),
            starts[rows].ctypes.data, columns.ctypes.data, sparse.usual.ctypes.data, *trees(column),
        )  # fmt: skip

    def _in_xla(self, kernel: Callable[..., Any], bins: Bins | jax.Array, *extra: np.ndarray) -> np.ndarray:
        refuse_if_forked("Prediction without the native kernels")

        def of_dense(bins: np.ndarray, column: np.ndarray) -> np.ndarray:
            padded = np.pad(bins, ((0, padded_size(max(len(bins), 1)) - len(bins)), (0, 0)))
            with jax.enable_x64(self._dtype == np.float64), jax.core.eval_context(), standard_promotion():
                return np.asarray(kernel(padded, self._children, column, self._left_bins, *extra))[..., : len(bins)]

        if not isinstance(bins, SparseBins):
            return of_dense(np.asarray(bins), self._column)
        used, column = self._used_columns
        return np.concatenate([of_dense(block, column) for block in bins.columns(used).dense_blocks()], axis=-1)
