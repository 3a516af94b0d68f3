"""Binning a Dataset's features into the `Table` that trees grow from, and reading that back."""

import weakref
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxboost.data.binner import Binner, LevelReport
from jaxboost.data.entries import ROW_COST, laid_out, sparse_columns, usual_bins
from jaxboost.data.messages import warn
from jaxboost.data.parts import Part
from jaxboost.data.survey import within
from jaxboost.kernels import CpuKernels, Kernels, host
from jaxboost.kernels.interface import Entries, Table
from jaxboost.kernels.memory import capacity, readable, release_scratch
from jaxboost.kernels.sparse import Bins, SparseBins, by_rows
from jaxboost.parallel.placement import deal_rows, own_share, place
from jaxboost.parallel.processes import Processes

_CELLS_AT_ONCE = 2**22
_MOST_CELLS_PADDED = 2**22  # past this, extra columns cost more than the compiling that they save
# On one CPU device, a table that is both larger and wider than these does without the column-major copy.
_MOST_CELLS_KEPT_TWICE, _MOST_COLUMNS_KEPT_TWICE = 2**27, 128
_BYTES_WORTH_A_WARNING = 2**30


def padded_width(n_rows: int, n_columns: int) -> int:
    """A small table's column count, rounded up to one of a few so that similar tables share compiled code."""
    step = max(8, 2 ** n_columns.bit_length() // 16)
    width = -(-n_columns // step) * step
    return width if n_rows * width <= _MOST_CELLS_PADDED else n_columns


def binned_rows(table: Table) -> Bins:
    """This process's rows of a table, padding included, as a `Forest` takes them."""
    bins = own_share(table.bins)
    if table.entries is None:
        return bins
    places, usual, starts, by_row = map(np.asarray, table.entries[:4])
    by_row = by_row[: starts[-1]]
    columns = by_row >> 8
    stored = by_rows(by_row.astype(np.uint8) ^ usual[columns], columns, starts, len(usual))
    return SparseBins(stored, usual).with_columns(np.flatnonzero(places >= 0), bins)


def with_added_columns(table: Table, n_own: int, bins: np.ndarray | None, room: int) -> Table:
    """A table on one device, with dense `bins` after its first `n_own` columns.

    A small one gets `room` for that many, so that it shares compiled code whichever columns are added.
    """
    entries, size = table.entries, len(table.bins)
    bins = np.zeros((size, 0), np.uint8) if bins is None else bins
    own = np.asarray(table.bins)[:, :n_own]
    n_added = room if size * (own.shape[1] + room) <= _MOST_CELLS_PADDED else bins.shape[1]
    if not n_added:
        return table
    n_added = n_added if entries else padded_width(size, n_own + n_added) - n_own
    bins = np.pad(bins, ((0, 0), (0, n_added - bins.shape[1])))
    whole = host.aligned_empty((size, own.shape[1] + n_added), np.uint8)
    np.concatenate([own, bins], axis=1, out=whole)

    def extended(old: jax.Array, new: ArrayLike) -> jax.Array:
        return place(np.append(np.asarray(old)[:n_own], np.broadcast_to(new, n_added).astype(old.dtype)), None)

    if entries is not None:
        entries = entries._replace(
            place=extended(entries.place, own.shape[1] + np.arange(n_added)),
            usual=extended(entries.usual, 0),
            column_starts=place(np.pad(np.asarray(entries.column_starts), (0, n_added), "edge"), None),
        )
    return Table(
        place(whole, None),
        None if table.columns is None else place(host.transposed(whole), None),
        extended(table.n_bins, 1 + bins.max(0).astype(int)),
        None if table.categorical is None else extended(table.categorical, False),
        entries,
    )


def require_room_for_zeros(n_cells: int, devices: Sequence[jax.Device]) -> None:
    """Before this many cells of a sparse matrix get two bytes each, refuse if they cannot fit, and warn if large."""
    if not n_cells:
        return
    on_cpu = devices[0].platform == "cpu"  # whose devices all share the host's memory
    needs = [("on the host", 2 * n_cells if on_cpu else n_cells, capacity(None))]
    if not on_cpu:
        needs.insert(0, ("on each device", 2 * n_cells // len(devices), capacity(devices[0])))
    cause = "Sparse X stays sparse only on one CPU device, with the native kernels and sparse training rows. Here"
    for where, n_bytes, available in needs:
        if available is not None and n_bytes > available:
            raise MemoryError(f"{cause} it would need {readable(n_bytes)} {where}, which has {readable(available)}.")
    where, n_bytes, _ = needs[0]
    if n_bytes >= _BYTES_WORTH_A_WARNING:
        warn(f"{cause} its {n_cells:,} cells will need {readable(n_bytes)} {where}.")


def dense_width(table: Table, binner: Binner, kernels: Kernels) -> int:
    """The number of columns for which `kernels` keep every bin of every leaf."""
    if table.entries is None:
        return len(binner.source)
    if isinstance(kernels, CpuKernels):
        return table.bins.shape[1]
    require_room_for_zeros(len(table.bins) * len(binner.source), jax.local_devices(backend="cpu"))
    return len(binner.source)


def dense_table(
    parts: Sequence[Part], binner: Binner, kept: np.ndarray | None, size: int, mesh: Mesh | None, by_column: bool
) -> Table:
    """Bin the parts' features, of the training rows only those `kept`, and pad them to `size` rows and `padded_width`.

    Without `by_column`, the table has no column-major copy.
    """
    own, counts = _bin_densely(parts, binner, kept, size, Processes.of(mesh))
    return _placed(own, counts, binner, size, mesh, by_column)


def cpu_table(
    parts: Sequence[Part], binner: Binner, kept: np.ndarray | None, size: int, mostly_zeros: bool, lean: bool
) -> Table:
    """The same for the native grower, which takes columns that are mostly in one bin as `Entries`.

    If the training rows are `mostly_zeros`, such columns never have a byte a cell. A `lean` table has no copy.
    """
    n_train, n_columns = sum(parts[0].counts) if kept is None else len(kept), len(binner.source)
    if mostly_zeros:
        bins = SparseBins.stack(list(_sparse_pieces(parts, binner, kept)))
        columns, n_training_entries = bins.stored.indices, bins.stored.indptr[n_train]
        in_training = np.bincount(columns[:n_training_entries], minlength=n_columns)
        in_all = in_training + np.bincount(columns[n_training_entries:], minlength=n_columns)
        is_sparse = sparse_columns(np.maximum(in_training / n_train, in_all / len(bins)), binner, size)
        bins = bins.padded(size)
        if is_sparse.any():
            dense = host.aligned_empty((size, int(np.count_nonzero(~is_sparse))), np.uint8)
            dense[:] = bins.usual[~is_sparse]
            return _with_entries(dense, laid_out(bins, in_all, is_sparse, binner.n_bins, dense), binner, n_train, lean)
        own = host.aligned_empty((size, padded_width(size, n_columns)), np.uint8)
        own[:, :n_columns], own[:, n_columns:] = bins.dense(), 0
    else:
        own = _bin_densely(parts, binner, kept, size, Processes.of(None))[0][:size]
        if n_columns > ROW_COST:
            usual, shares = usual_bins(own[:n_train, :n_columns])
            if (is_sparse := sparse_columns(shares, binner, size)).any():
                n_rows = n_train + sum(sum(part.counts) for part in parts[1:])
                rest = SparseBins.of(own[:n_rows, :n_columns], usual, is_sparse).padded(size)
                dense = own.take(np.flatnonzero(~is_sparse), 1)
                counts = np.bincount(rest.stored.indices, minlength=n_columns)
                entries = laid_out(rest, counts, is_sparse, binner.n_bins, dense)
                return _with_entries(dense, entries, binner, n_train, lean)
    return _placed(own, np.array([[n_train]]), binner, size, None, not lean and _is_worth_a_copy(own))


def _is_worth_a_copy(bins: np.ndarray) -> bool:
    """Without one, moving a row fetches a cache line of the table: as much as counting a narrow row does."""
    return bins.size <= _MOST_CELLS_KEPT_TWICE or bins.shape[1] <= _MOST_COLUMNS_KEPT_TWICE


def _with_entries(dense: np.ndarray, entries: Entries, binner: Binner, n_train: int, lean: bool) -> Table:
    """The table of the `dense` columns' bins and the others' `entries`."""
    starts, rows, places = map(np.asarray, (entries.column_starts, entries.rows, entries.place))
    varies = starts[1:] > starts[:-1]
    varies[varies] = rows[starts[:-1][varies]] < n_train  # its first entry is a training row's
    varies[places >= 0] = np.not_equal(*_extremes(dense[:n_train]))
    is_copied = not lean and _is_worth_a_copy(dense)
    table = Table(
        place(dense, None),
        place(host.transposed(dense), None) if is_copied else None,
        place(np.where(varies, binner.n_bins, 1).astype(np.int32), None),
        place(binner.categorical, None) if binner.categorical.any() else None,
        entries,
    )
    weakref.finalize(table.bins, release_scratch)
    return table


def _placed(
    own: np.ndarray, counts: np.ndarray, binner: Binner, size: int, mesh: Mesh | None, by_column: bool
) -> Table:
    """The table of this process's bins. `counts` has the rows of each part in each process."""
    processes = Processes.of(mesh)
    seen = np.concatenate(processes.share(_extremes(own[: counts[0, processes.rank]])))
    varies, extra = seen.min(0) < seen.max(0), (0, own.shape[1] - len(binner.source))
    n_bins = place(np.where(varies, np.pad(binner.n_bins, extra), 1).astype(np.int32), mesh, None)
    categorical = place(np.pad(binner.categorical, extra), mesh, None) if binner.categorical.any() else None

    bins = place(own[:size], mesh) if mesh is None or processes.size == 1 else deal_rows(own, counts, size, mesh)
    weakref.finalize(bins, release_scratch)  # what growth keeps between rounds is sized for this table
    columns = None
    if by_column:
        on_host = processes.size == 1 and all(device.platform == "cpu" for device in bins.devices())
        columns = place(host.transposed(own[:size]), mesh, 1) if on_host else bins.T
    return Table(bins, columns, n_bins, categorical)


def _sparse_pieces(parts: Sequence[Part], binner: Binner, kept: np.ndarray | None) -> Iterator[SparseBins]:
    for part in parts:
        first, report = 0, LevelReport()
        for table in part.tables():
            bins = binner.compactly(table, report)
            bins = bins if isinstance(bins, SparseBins) else SparseBins.of(bins, binner.zero_bins)
            yield bins if kept is None or part is not parts[0] else bins[within(kept, first, table.n_rows)]
            first += table.n_rows
        report.warn()


def _bin_densely(
    parts: Sequence[Part], binner: Binner, kept: np.ndarray | None, size: int, processes: Processes
) -> tuple[np.ndarray, np.ndarray]:
    """This process's bins, and the number of rows of each part in each process."""
    counts = np.array([part.counts for part in parts])
    room, first = int(counts[:, processes.rank].sum()), int(counts[0, : processes.rank].sum())
    if kept is not None:
        counts[0] = np.diff(np.searchsorted(kept, np.cumsum([0, *counts[0]])))
    n_columns = len(binner.source)
    with processes.together():
        own = host.aligned_empty(
            (max(room, size if processes.size == 1 else 0), padded_width(size, n_columns)), np.uint8
        )
        own[:, n_columns:] = 0
        end = _bin_part(parts[0], binner, own, kept, first)
        for part in parts[1:]:
            end += _bin_part(part, binner, own[end:])
    own[end:size] = 0
    return own, counts


def _bin_part(part: Part, binner: Binner, out: np.ndarray, kept: np.ndarray | None = None, first: int = 0) -> int:
    """Bin this process's rows, the `first` of all onward, into the start of `out`. Returns how many were kept."""
    end, report = 0, LevelReport()
    for table in part.tables():
        bins = out[end : end + table.n_rows]
        binner.transform(table, bins[:, : len(binner.source)], report)
        end += table.n_rows if kept is None else _move_up(bins, within(kept, first, table.n_rows))
        first += table.n_rows
    report.warn()
    return end


def _blocks(n_rows: int, n_columns: int) -> list[slice]:
    step = max(_CELLS_AT_ONCE // max(n_columns, 1), 1)
    return [slice(first, min(first + step, n_rows)) for first in range(0, n_rows, step)]


def _move_up(bins: np.ndarray, rows: np.ndarray) -> int:
    """Move the sorted `rows` to the top, with no copy of them all."""
    for block in _blocks(len(rows), bins.shape[1]):
        bins[block] = bins.take(rows[block], axis=0)
    return len(rows)


def _extremes(bins: np.ndarray) -> np.ndarray:
    """Two rows of bins that occur, and that differ in every column that varies. Most columns show it in a few rows."""
    if not len(bins):
        return bins
    some = bins[:: 1 + len(bins) // 1024]
    low, high = some.min(0), some.max(0)
    for rows in _blocks(*bins.shape):
        same = np.flatnonzero(low == high)
        block = bins[rows, same]
        low[same], high[same] = np.minimum(low[same], block.min(0)), np.maximum(high[same], block.max(0))
    return np.stack([low, high])
