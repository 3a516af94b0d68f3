"""Finding rows that are alike, and how likely that is by chance."""

import numpy as np

from jaxboost.kernels.interface import N_BINS
from jaxboost.kernels.sparse import Bins, SparseBins
from jaxboost.parallel.processes import Processes

_CELLS_AT_ONCE = 2**22


def row_hashes(matrix: np.ndarray | SparseBins) -> np.ndarray:
    """64 bits for each row of a matrix, equal for equal rows."""
    if isinstance(matrix, SparseBins):
        return matrix.stored @ _odd_numbers(matrix.shape[1])
    cells = np.ascontiguousarray(matrix).view(np.uint8).reshape(len(matrix), -1)
    cells = cells.view(np.uint32) if cells.shape[1] % 4 == 0 else cells
    odd, step = _odd_numbers(cells.shape[1]), max(_CELLS_AT_ONCE // cells.shape[1], 1)
    return np.concatenate([cells[first : first + step] @ odd for first in range(0, len(cells), step)])


def _odd_numbers(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**63, size=count, dtype=np.uint64) * 2 + 1


def log_chances(bins: Bins, n_rows: int, processes: Processes) -> np.ndarray:
    """The log of each row's probability if the columns were independent, among the `n_rows` of all processes."""

    def log_share(counts: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(counts, 1) / n_rows)

    if not isinstance(bins, SparseBins):
        counts = np.sum(processes.share(np.stack([np.bincount(column, minlength=N_BINS) for column in bins.T])), 0)
        return np.asarray(sum(shares[column] for shares, column in zip(log_share(counts), bins.T, strict=True)))
    stored = bins.stored  # in one process
    of_usual = log_share(n_rows - np.bincount(stored.indices, minlength=bins.shape[1]))
    cells = stored.indices.astype(np.int64) * N_BINS + stored.data
    _, cell, counts = np.unique(cells, return_inverse=True, return_counts=True)
    rows = np.repeat(np.arange(len(bins)), np.diff(stored.indptr))
    return of_usual.sum() + np.bincount(rows, log_share(counts)[cell] - of_usual[stored.indices], len(bins))
