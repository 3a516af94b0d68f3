"""Laying out the columns that are mostly in one bin as `Entries`, for the native grower."""

import numpy as np

from jaxboost import limits
from jaxboost.data.binner import Binner
from jaxboost.kernels import host
from jaxboost.kernels.interface import Entries
from jaxboost.kernels.native import library
from jaxboost.kernels.sparse import SparseBins
from jaxboost.parallel.placement import place

_ENTRY_COST = 6  # in dense cells: of counting a stored entry, and roughly of keeping it
ROW_COST = 24  # likewise, of visiting a row's entries at all
_LEAST_CELLS_SAVED = 2**18  # a table with entries needs its own compiled code
_SAMPLE_ROWS = 1024
_MOST_CODES = 2**16


def sparse_columns(shares: np.ndarray, binner: Binner, n_rows: int) -> np.ndarray:
    """Which columns to keep as entries, given the share of each that is outside its usual bin. Often none."""
    savings = np.where(binner.categorical, 0, np.maximum(1 - _ENTRY_COST * shares, 0))
    is_worthwhile = (savings.sum() - ROW_COST) * n_rows >= _LEAST_CELLS_SAVED
    return (savings > 0) & is_worthwhile


def usual_bins(bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median bin in a sample of the rows, and the share of those that are outside it."""
    n_chosen = min(len(bins), _SAMPLE_ROWS)
    sample = bins[np.random.default_rng(0).choice(len(bins), n_chosen, replace=False)]
    usual = np.sort(sample.T, kind="stable")[:, n_chosen // 2].copy()
    return usual, (sample != usual).mean(0)


def laid_out(
    bins: SparseBins, counts: np.ndarray, is_sparse: np.ndarray, n_bins: np.ndarray, dense: np.ndarray
) -> Entries:
    """The entries of the columns that are sparse. What `bins` store of the others goes into `dense`.

    `counts` has the number of cells that `bins` store in each column.
    """
    native, stored = library(), bins.stored
    assert native is not None and dense.flags.c_contiguous and dense.shape == (len(bins), np.count_nonzero(~is_sparse))
    column_starts = np.append(0, np.where(is_sparse, counts, 0).cumsum())
    n_entries = int(column_starts[-1])
    limits.require("Stored entries in X", n_entries, limits.MAX_ENTRIES)
    places = np.where(is_sparse, -1, np.cumsum(~is_sparse) - 1).astype(np.int32)
    row_starts = host.aligned_empty((len(bins) + 1,), np.uint32)
    by_row, rows, entry_bins = (_padded_room(n_entries, dtype) for dtype in (np.uint32, np.uint32, np.uint8))
    given = np.asarray(stored.indptr, np.int64), np.asarray(stored.indices, np.int32), stored.data
    filled = column_starts.astype(np.uint32), row_starts, by_row, rows, entry_bins
    native.jaxboost_lay_out_entries(
        *(each.ctypes for each in given), len(bins), places.ctypes, bins.usual.ctypes,
        dense.ctypes, dense.shape[1], *(each.ctypes for each in filled),
    )  # fmt: skip

    codes, coded, n_coded = _padded_room(n_entries, np.uint16), np.zeros(_MOST_CODES, np.uint32), np.zeros(1, np.int64)
    native.jaxboost_code_entries(
        by_row.ctypes, n_entries, n_bins.ctypes, len(n_bins), codes.ctypes, coded.ctypes, n_coded.ctypes
    )
    if n_coded[0] > _MOST_CODES:
        codes, coded = np.zeros(0, np.uint16), np.zeros(0, np.uint32)
    coded = coded[: host.padded_size(int(n_coded[0]))]
    arrays = places, bins.usual, row_starts, by_row, column_starts.astype(np.uint32), rows, entry_bins, codes, coded
    return Entries._make(place(array, None) for array in arrays)


def _padded_room(size: int, dtype: type) -> np.ndarray:
    out = host.aligned_empty((host.padded_size(max(size, 1)),), dtype)
    out[size:] = 0
    return out
