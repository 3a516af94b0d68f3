"""Opening an array, a frame or a sparse matrix as a table whose columns can be read."""

import dataclasses
import functools
import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxboost.data.columns import FEW_ROWS, Column, as_narwhals, read_array, read_series
from jaxboost.data.zeros import frame_cells, is_frame_mostly_zeros, is_mostly_zeros
from jaxboost.kernels.sparse import by_rows, nonzero_cells

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class Columns:
    """A table of any kind."""

    n_rows: int
    n_columns: int
    read: Callable[[int], Column]
    names: tuple[str, ...] | None = None
    matrix: np.ndarray | None = None  # the whole table as one array of numbers, where that is to hand
    numbering: tuple[str, ...] | None = None  # a frame's column labels as text, if they are integers and so not names
    stored: "Callable[[], csr_array] | None" = None  # if it is mostly zeros, its other cells, once each and in order

    @property
    def is_sparse(self) -> bool:
        """Whether it is a SciPy matrix."""
        return self.stored is not None and self.matrix is None and self.keys is None

    @property
    def keys(self) -> tuple[str, ...] | None:
        """What tells the columns apart, other than their order."""
        return self.names or self.numbering

    def name(self, index: int) -> str:
        """How a message refers to a column."""
        if self.names:
            return repr(self.names[index])
        return self.numbering[index] if self.numbering else str(index)


def open_table(X: Any) -> Columns:
    """Wrap a 2-D array, a pandas, polars or Arrow frame, or a SciPy sparse matrix."""
    if not isinstance(X, np.ndarray):
        if (frame := as_narwhals(X, "frame")) is not None:
            return _open_frame(frame)
        sparse = sys.modules.get("scipy.sparse")
        if sparse is not None and sparse.issparse(X) and X.ndim == 2:
            return _open_sparse(X)
    array = _as_array(X)
    if array.ndim != 2:
        raise ValueError(
            f"X must be a data frame or a 2-D array of rows by features, but this {type(X).__name__} has shape "
            f"{array.shape}.{_how_to_make_a_table(X, array.ndim)}"
        )
    matrix = array if array.dtype.kind in "biu" or array.dtype in (np.float32, np.float64) else None
    stored = functools.cache(lambda: nonzero_cells(array)) if matrix is not None and is_mostly_zeros(array) else None
    return Columns(len(array), array.shape[1], lambda index: read_array(array[:, index]), matrix=matrix, stored=stored)


def _open_sparse(X: Any) -> Columns:
    @functools.cache
    def stored() -> "csr_array":
        given = X.tocsr()
        try:
            matrix = by_rows(given.data, given.indices, given.indptr, X.shape[1])
            matrix.check_format(full_check=True)  # native code follows the indices
        except ValueError as error:
            raise ValueError(f"X is not a valid sparse matrix: {error}.") from None
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return matrix

    by_column = functools.cache(lambda: stored().tocsc())

    def read(index: int) -> Column:
        entries, values = slice(*by_column().indptr[index : index + 2]), np.zeros(X.shape[0], X.dtype)
        values[by_column().indices[entries]] = by_column().data[entries]
        return read_array(values)

    return Columns(X.shape[0], X.shape[1], read, stored=stored if X.dtype.kind in "biuf" else None)


def _how_to_make_a_table(X: Any, ndim: int) -> str:
    if isinstance(X, dict):
        return " Make a frame of it, as in pandas.DataFrame(X) for columns or pandas.DataFrame([X]) for one row."
    if hasattr(X, "to_frame"):
        return " Use X.to_frame() for one feature, or take one row as a frame, as in frame[i : i + 1]."
    return " Reshape your data with X.reshape(-1, 1) for one feature or X.reshape(1, -1) for one row." * (ndim == 1)


def _as_array(X: Any) -> np.ndarray:
    if np.ma.isMaskedArray(X):
        return X.filled(np.nan) if X.dtype.kind == "f" else np.where(np.ma.getmaskarray(X), np.array(None), X.data)
    array = np.asarray(X)
    # NumPy turns a list's numbers into text when text stands beside them.
    return np.array(X, dtype=object) if isinstance(X, list | tuple) and array.dtype.kind == "U" else array


def _open_frame(frame: Any) -> Columns:
    keys = frame.columns
    names = tuple(map(str, keys))
    if len(set(names)) < len(names):
        raise ValueError(f"X has several columns called {max(names, key=names.count)!r}. Give each its own name.")
    matrix = None
    if frame.implementation.is_pandas() and len(frame) <= FEW_ROWS:  # pandas is slow to hand over a column
        native = frame.to_native()
        if all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in native.dtypes):
            matrix = native.to_numpy(np.float64)
    table = Columns(len(frame), len(names), lambda index: read_series(frame.get_column(keys[index])), names, matrix)
    if is_frame_mostly_zeros(frame):
        table = dataclasses.replace(table, stored=functools.cache(lambda: frame_cells(frame)))
    if keys and all(isinstance(key, numbers.Integral) for key in keys):
        return dataclasses.replace(table, names=None, numbering=names)
    return table
