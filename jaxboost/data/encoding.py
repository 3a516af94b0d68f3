"""A table as one float matrix: the form that transformed functions and exported models take.

A number is itself and a time is its count of ticks. A category is its level's code, or `UNSEEN`. Missing is NaN.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.binner import Binner, Encoded, LevelReport, naming
from jaxboost.data.columns import as_floats, missing_rows
from jaxboost.data.features import LEVELS_PER_COLUMN, CategoryFeature, Feature, TimeFeature, bin_counts
from jaxboost.data.levels import UNSEEN
from jaxboost.data.opening import open_table
from jaxboost.kernels import host

_EXACT_IN_FLOAT32 = 2**24
_FEATURES_KEPT = 256


@functools.lru_cache(_FEATURES_KEPT)
def encodes_as_itself(feature: Feature) -> bool:
    """Whether a feature's values are already what `encode` would give."""
    if not isinstance(feature, CategoryFeature):
        return not isinstance(feature, TimeFeature)
    levels = (level for level in feature.levels if level is not None)
    return all(not isinstance(level, str) and 0 <= level < _EXACT_IN_FLOAT32 and level % 1 == 0 for level in levels)


@functools.lru_cache(_FEATURES_KEPT)
def level_codes(feature: CategoryFeature) -> np.ndarray:
    """Each level's code: itself if all are whole numbers that float32 holds, else its position. NaN for missing."""
    codes = feature.levels if encodes_as_itself(feature) else range(len(feature.levels))
    return np.array(
        [np.nan if level is None else code for level, code in zip(feature.levels, codes, strict=True)], float
    )


def encode(binner: Binner, X: Any) -> Encoded:
    """A table as one float64 matrix."""
    table, report = open_table(X), LevelReport()
    if table.stored is not None and table.keys is None and binner.all_floats:
        binner.check_width(table.n_columns)
        return Encoded(table.stored().astype(np.float64).toarray())
    out = np.empty((table.n_rows, len(binner.features)))
    for index, (feature, place) in enumerate(zip(binner.features, binner.match(table), strict=True)):
        with naming(table, place):
            column = table.read(place)
            if not isinstance(feature, CategoryFeature):
                out[:, index] = as_floats(feature.values(column))
                continue
            codes = feature.codes(column)
            report.add(table.name(place), feature, column, codes)
            out[:, index] = np.where(missing_rows(column), np.nan, np.append(level_codes(feature), UNSEEN)[codes])
    report.warn()
    return Encoded(out)


def decode(feature: Feature, values: np.ndarray) -> np.ndarray:
    """One encoded column for the eye: numbers stay, and categories and times become text."""
    if isinstance(feature, TimeFeature):
        ticks = np.nan_to_num(values).astype(np.int64)
        return np.array([time_text(feature, t) if v == v else "missing" for t, v in zip(ticks, values, strict=True)])
    if not isinstance(feature, CategoryFeature):
        return values
    texts = np.array([*map(str, feature.levels), "unseen"], object)
    return np.where(np.isnan(values), "missing", texts[_positions(np, feature, values)])


def time_text(feature: TimeFeature, ticks: Any) -> str:
    """A count of ticks as a date or a duration."""
    time = np.int64(ticks).view(feature.dtype)
    if time.dtype.kind == "m":
        return str(time.astype("timedelta64[us]").item())
    return str(np.datetime_as_string(time, "auto")).replace("T", " ") + " UTC" * feature.zoned


def float_matrix(binner: Binner, X: Any, xp: Any) -> Any:
    """An `Encoded` table, or an array that needs no encoding, as a checked matrix of NumPy's or `jax.numpy`'s."""
    if not isinstance(X, Encoded) and not all(map(encodes_as_itself, binner.features)):
        raise ValueError(
            "This model has categories or times, which a JAX array cannot hold. "
            "Call model.encode(X) outside the transformed function, and pass its result in."
        )
    values = xp.asarray(X.values if isinstance(X, Encoded) else X)
    if values.ndim != 2:
        raise ValueError(f"X must be 2-D, rows by features, but has shape {values.shape}. For one row, use x[None].")
    binner.check_width(values.shape[1])
    return values.astype(xp.promote_types(values.dtype, xp.float32))


def rounded_down(edges: np.ndarray, dtype: Any) -> np.ndarray:
    """Edges in `dtype`, such that each of its values is on the same side of them as before."""
    with np.errstate(over="ignore"):
        narrow = edges.astype(dtype)
        return np.where(narrow > edges, np.nextafter(narrow, np.array(-np.inf, dtype)), narrow)


def functions_for(values: Any) -> Any:
    """NumPy for its own arrays, and else `jax.numpy`."""
    return np if isinstance(values, np.ndarray) else jnp


def bin_matrix(binner: Binner, values: Any) -> Any:
    """Bin a `float_matrix`, on the host if it is NumPy's, and else in JAX."""
    xp = functions_for(values)
    if xp is np:
        bins: Any = np.empty(values.shape, np.uint8)
        host.bin_values(values, binner.edges, bins)
    else:
        values = jax.lax.stop_gradient(values)
        below = count_below(rounded_down(binner.edges, values.dtype), values)
        bins = jnp.where(jnp.isnan(values), 0, below + 1).astype(jnp.uint8)
    pieces, done = [], 0
    for index in np.unique(binner.source[binner.categorical]).tolist():
        feature = binner.features[index]
        position = _positions(xp, feature, values[:, index])[:, None]  # type: ignore[arg-type]
        own = position - LEVELS_PER_COLUMN * np.arange(len(bin_counts(feature)), dtype=np.int32)[None]
        pieces += [bins[:, done:index], xp.where((own >= 0) & (own < LEVELS_PER_COLUMN), own + 1, 0).astype(np.uint8)]
        done = index + 1
    bins = xp.concatenate([*pieces, bins[:, done:]], axis=1)
    return np.ascontiguousarray(bins) if xp is np else bins


def count_below(ordered: np.ndarray, values: Any) -> Any:
    """`searchsorted`. In JAX it is a few lookups with no loop, and each column of `values` may have its own row."""
    if isinstance(values, np.ndarray):
        return np.searchsorted(ordered, values)
    size, count = ordered.shape[-1], jnp.zeros(values.shape, np.int32)
    before_first = (size * np.arange(ordered.size // size, dtype=np.int32) - 1).reshape(1, *ordered.shape[:-1])
    for power in reversed(range(size.bit_length())):
        tried = jnp.minimum(count + 2**power, size)
        count = jnp.where(jnp.take(ordered.ravel(), before_first + tried, mode="clip") < values, tried, count)
    return count


def _positions(xp: Any, feature: CategoryFeature, values: Any) -> Any:
    """The position among the levels of each code in `values`, or -1."""
    codes = np.append(level_codes(feature), np.nan)  # NaN sorts last and equals nothing
    order = np.argsort(codes).astype(np.int32)
    ordered = codes[order].astype(values.dtype)
    found = xp.minimum(count_below(ordered, values), len(order) - 1)
    known = xp.where(xp.take(ordered, found, mode="clip") == values, xp.take(order, found, mode="clip"), -1)
    return xp.where(xp.isnan(values), feature.levels.index(None) if None in feature.levels else -1, known)
