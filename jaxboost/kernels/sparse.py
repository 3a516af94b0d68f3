"""Binned rows on the host, of which only the cells outside their column's usual bin are stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from jaxboost.kernels.native import library
from jaxboost.kernels.threads import in_slices

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_CELLS_AT_ONCE = 2**24
_Found = tuple[np.ndarray, np.ndarray, np.ndarray]  # some rows' cells, their columns, and how many each row has


def by_rows(values: np.ndarray, columns: np.ndarray, starts: np.ndarray, n_columns: int) -> "csr_array":
    """A CSR array with the narrowest indices that hold it."""
    from scipy.sparse import csr_array  # here, to spare dense tables the import

    index = np.int32 if len(values) < 2**31 else np.int64
    arrays = values, columns.astype(index, copy=False), starts.astype(index, copy=False)
    return csr_array(arrays, shape=(len(starts) - 1, n_columns))


def unusual_cells(matrix: np.ndarray, usual: np.ndarray | int, wanted: np.ndarray | None = None) -> "csr_array":
    """The cells of `matrix` that differ from their column's `usual` value, in the `wanted` columns or else in all."""

    def of_slice(rows: slice) -> _Found:
        block = matrix[rows]
        unusual = block != usual
        if wanted is not None:
            unusual &= wanted
        cells = np.flatnonzero(unusual)
        counts = np.diff(np.searchsorted(cells, np.arange(len(block) + 1) * matrix.shape[1]))
        columns = cells - np.repeat(np.arange(len(block)) * matrix.shape[1], counts)
        return block.take(cells), columns.astype(np.int32), counts

    return _found_in_slices(of_slice, *matrix.shape)


def nonzero_cells(matrix: np.ndarray) -> "csr_array":
    """`unusual_cells` where that is zero. The native library takes half the time, over floats that lie in order."""
    native, lies_in_order = library(), matrix.flags.c_contiguous and matrix.flags.aligned
    if native is None or matrix.dtype not in (np.float32, np.float64) or not lies_in_order:
        return unusual_cells(matrix, 0)

    def of_slice(rows: slice) -> _Found:
        block = matrix[rows]
        found = np.empty(block.size, block.dtype), np.empty(block.size, np.int32), np.empty(len(block), np.int64)
        native.jaxboost_find_nonzeros(block.ctypes, block.itemsize, *block.shape, *(each.ctypes for each in found))
        values, columns, counts = found
        return values[: counts.sum()].copy(), columns[: counts.sum()].copy(), counts

    return _found_in_slices(of_slice, *matrix.shape)


def _found_in_slices(of_slice: Callable[[slice], _Found], n_rows: int, n_columns: int) -> "csr_array":
    values, columns, counts = map(np.concatenate, zip(*in_slices(of_slice, max(n_rows, 1), n_columns, 1), strict=True))
    return by_rows(values, columns, np.append(0, counts.cumsum()), n_columns)


@dataclass(frozen=True, eq=False)
class SparseBins:
    """What stands for a (rows, columns) uint8 array of bins.

    Attributes:
        stored: Each cell's bin XOR its column's usual bin, so that SciPy's zeros are the usual bins.
        usual: (columns,) uint8.
    """

    stored: "csr_array"
    usual: np.ndarray

    @classmethod
    def of(cls, bins: np.ndarray, usual: np.ndarray, wanted: np.ndarray | None = None) -> "SparseBins":
        """Dense `bins`. Columns that are not `wanted` are taken to be all usual."""
        stored = unusual_cells(bins, usual, wanted)
        stored.data ^= usual[stored.indices]
        return cls(stored, usual)

    @classmethod
    def stack(cls, pieces: Sequence["SparseBins"]) -> "SparseBins":
        """The rows of `pieces` that have the same usual bins, end to end."""
        from scipy.sparse import vstack

        return cls(vstack([piece.stored for piece in pieces], "csr"), pieces[0].usual) if len(pieces) > 1 else pieces[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> "SparseBins":
        return SparseBins(self.stored[rows], self.usual)

    def dense(self) -> np.ndarray:
        """A bin for every cell."""
        bins = self.stored.toarray()
        bins ^= self.usual
        return bins

    def dense_blocks(self) -> Iterator[np.ndarray]:
        """The same, a few rows at a time, in at least one block."""
        step = max(_CELLS_AT_ONCE // self.shape[1], 1)
        return (self[first : first + step].dense() for first in range(0, max(len(self), 1), step))

    def padded(self, n_rows: int) -> "SparseBins":
        """With rows of usual bins added, up to `n_rows`."""
        stored = self.stored
        starts = np.pad(stored.indptr, (0, n_rows - len(self)), "edge")
        return SparseBins(by_rows(stored.data, stored.indices, starts, self.shape[1]), self.usual)

    def columns(self, chosen: np.ndarray) -> "SparseBins":
        """Some of the columns."""
        return SparseBins(self.stored[:, chosen], self.usual[chosen])

    def without(self, columns: np.ndarray) -> "SparseBins":
        """A copy in which these `columns` are all usual."""
        is_kept = np.ones(self.shape[1], np.uint8)
        is_kept[columns] = 0
        stored = self.stored.copy()
        stored.data *= is_kept[stored.indices]
        stored.eliminate_zeros()
        return SparseBins(stored, self.usual.copy())

    def beside(self, bins: np.ndarray) -> "SparseBins":
        """With more columns, from dense `bins`."""
        from scipy.sparse import hstack

        new = SparseBins.of(bins, np.zeros(bins.shape[1], np.uint8))
        return SparseBins(hstack([self.stored, new.stored], "csr"), np.append(self.usual, new.usual))

    def with_columns(self, columns: np.ndarray, bins: np.ndarray) -> "SparseBins":
        """A copy in which these `columns` hold dense `bins`, (rows, len(columns))."""
        new = SparseBins.of(bins, self.usual[columns]).stored
        spread = by_rows(new.data, columns[new.indices], new.indptr, self.shape[1])
        return SparseBins(self.without(columns).stored + spread, self.usual)


Bins: TypeAlias = np.ndarray | SparseBins


def dense_columns(bins: Bins, chosen: np.ndarray) -> np.ndarray:
    """The `chosen` columns of either kind of bins, as a contiguous array."""
    return bins.columns(chosen).dense() if isinstance(bins, SparseBins) else bins.take(chosen, axis=1)
