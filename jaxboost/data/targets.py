"""Checking what comes with each row: targets, weights, offsets and groups."""

from typing import Any

import jax
import numpy as np

from jaxboost.data.columns import (
    Labels,
    Numbers,
    Times,
    as_floats,
    as_labels,
    as_narwhals,
    as_numpy,
    missing_rows,
    read_array,
    read_series,
)

_WHOLE_IN_FLOAT32 = 2**24
_LEAST_FLOATS = 4096  # across the targets' spread. With fewer, rounding the scores shows in a fit's error
_MEANINGFUL_BITS = 42  # float64 values that agree this far differ by arithmetic's rounding, as 0.1 + 0.2 and 0.3 do


def read_numbers(data: Any, name: str, n_rows: int) -> np.ndarray:
    """A numeric array with one entry, or one row, for each row of X."""
    if (frame := as_narwhals(data, "frame")) is not None:
        columns = [read_numbers(column.to_native(), name, n_rows) for column in frame.iter_columns()]
        return np.stack(columns, axis=1)
    series = as_narwhals(data, "series")
    array = as_numpy(data)
    if np.ma.is_masked(data):
        array = data.astype(float).filled(np.nan)
    if array.ndim == 0 or len(array) != n_rows:
        found = f"{len(array):,} rows" if array.ndim else f"no rows ({data!r:.50})"
        raise ValueError(f"{name} has {found}, but X has {n_rows:,}. Give one entry for each row.")
    if array.dtype.kind in "fiub":
        return array
    column = read_array(array.ravel()) if series is None else read_series(series)
    if isinstance(column, Times):
        raise ValueError(f"{name} holds times. Convert them to numbers in a unit of your choice.")
    if isinstance(column, Labels):
        text = next((level for level in column.levels if isinstance(level, str)), None)
        if text is not None:
            raise ValueError(f"{name} must be numeric, but holds {text!r}. For class labels, use jaxboost.Classifier.")
        column = Numbers(np.array(column.levels, float)[column.codes])
    whole = column.missing is None or not column.missing.any()
    return (column.values if whole else as_floats(column)).reshape(array.shape)


def _is_array(node: Any) -> bool:
    """Whether a list, or a tuple of numbers, should be read as one array rather than as a pytree."""
    if isinstance(node, list):
        return not any(isinstance(item, dict) for item in node[:1])
    return isinstance(node, tuple) and bool(node) and all(np.isscalar(item) or item is None for item in node)


def read_target(y: Any, n_rows: int, weight: np.ndarray | None, name: str = "y") -> Any:
    """`y` as a pytree of NumPy arrays. A plain array must be finite wherever its weight is not zero.

    Whether one with several columns may have NaN entries is for the loss to say.
    """
    if isinstance(y, list) and len(y) != n_rows and all(np.shape(item)[:1] == (n_rows,) for item in y):
        y = tuple(y)
    y = jax.tree.map_with_path(
        lambda path, leaf: read_numbers(leaf, name + jax.tree_util.keystr(path), n_rows), y, is_leaf=_is_array
    )
    if not jax.tree.leaves(y):
        raise ValueError(f"Fitting requires {name} to be passed, but the target {name} is None or empty.")
    if isinstance(y, np.ndarray):
        required = np.where(np.isnan(y), 0, y) if y.ndim == 2 else y
        _require_finite(required, name, weight, "Drop such rows or give them weight 0")
        if y.ndim == 1 and y.dtype.kind in "iu" and _size(y) >= _WHOLE_IN_FLOAT32:
            return y.astype(np.float64)  # amounts, since no label or index is so large
    return y


def _require_finite(values: np.ndarray, name: str, weight: np.ndarray | None, advice: str) -> None:
    bad = ~np.isfinite(values).all(tuple(range(1, values.ndim)))
    if weight is not None:
        bad &= weight > 0
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(
            f"{name} is missing (NaN) or infinite in {bad.sum():,} rows, such as row {row}: {values[row]}. {advice}."
        )


def read_weight(weight: Any, n_rows: int, name: str = "sample_weight") -> np.ndarray | None:
    """Weights that are finite, not negative and not all zero."""
    if weight is None:
        return None
    weight = read_numbers(weight, name, n_rows).astype(np.float64)
    if weight.ndim != 1:
        raise ValueError(f"{name} must have one number for each row, but has shape {weight.shape}.")
    if (bad := ~(np.isfinite(weight) & (weight >= 0))).any():
        row = int(bad.argmax())
        raise ValueError(f"{name} must be finite and not negative, but row {row} has {weight[row]}.")
    if not weight.any():
        raise ValueError(f"{name} is zero in every row. At least one weight must be positive.")
    return weight


def read_offset(offset: Any, n_rows: int, weight: np.ndarray | None, name: str = "offset") -> np.ndarray | None:
    """Finite offsets, as (rows, 1) or (rows, outputs)."""
    if offset is None:
        return None
    offset = read_numbers(offset, name, n_rows).astype(np.float64)
    if offset.ndim > 2:
        raise ValueError(f"{name} must have shape (rows,) or (rows, outputs), not {offset.shape}.")
    _require_finite(offset, name, weight, "Use 0 for no offset")
    return offset.reshape(n_rows, 1) if offset.ndim == 1 else offset


def read_group(group: Any, n_rows: int, name: str = "group") -> np.ndarray | None:
    """Each row's group, numbered from 0 in order of first appearance."""
    if group is None:
        return None
    series = as_narwhals(group, "series")
    shape = np.shape(group) if series is None else series.shape
    if shape != (n_rows,):
        raise ValueError(
            f"{name} has shape {shape}, but X has {n_rows:,} rows. Give each row's group label; "
            "if you have group sizes, use np.repeat(np.arange(len(sizes)), sizes)."
        )
    column = read_array(np.asarray(group)) if series is None else read_series(series)
    if isinstance(column, Times):
        column = Numbers(column.values.view(np.int64), np.isnat(column.values))
    labels = as_labels(column)
    if (missing := missing_rows(labels)).any():
        raise ValueError(f"{name} is missing in row {int(missing.argmax())}. Every row needs a group.")
    _, first, codes = np.unique(labels.codes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes].astype(np.int32)


def _size(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return max(abs(float(finite.max(initial=0))), abs(float(finite.min(initial=0))))


def needs_float64(values: np.ndarray) -> bool:
    """Whether float32 would blur these values, or scores of their size, or overflow on their squares."""
    if values.dtype.kind == "b" or not values.size:
        return False
    by_column = values.reshape(len(values), -1)
    if by_column.shape[1] > 1:
        return any(needs_float64(column) for column in by_column.T)
    size = _size(values)
    if size >= (1e12 if values.dtype.kind == "f" else _WHOLE_IN_FLOAT32) or 0 < size < 1e-12:
        return True
    sample = values[:: max(1, len(values) // 1000)].astype(np.float64)
    fraction, exponent = np.frexp(sample[np.isfinite(sample)])
    sample = np.unique(np.ldexp(np.round(np.ldexp(fraction, _MEANINGFUL_BITS)), exponent - _MEANINGFUL_BITS))
    if len(sample) < 2:
        return bool(len(sample)) and size > 2**10
    # The spread is judged where values lie thickest, so that neither outliers nor gaps between clusters count.
    steps = np.diff(sample) / np.spacing(np.abs(sample[1:]).astype(np.float32)).astype(np.float64)
    return bool(np.quantile(steps, 0.25) * len(sample) < _LEAST_FLOATS)
