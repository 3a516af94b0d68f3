"""Trying kernels against the plain-XLA ones, on skewed rows of a given size. A mismatch raises an AssertionError."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboost.kernels import Kernels
from jaxboost.kernels.interface import N_BINS, GrowSettings, Growth, Structure, Table, TreeShape
from jaxboost.trees.forest import Forest
from jaxboost.trees.grow import grow

_MOST_LEVELS = 10  # that a trial grows, however much room its tree has
_TELLING_COLUMNS = 12
_LEVELS = 12  # of a categorical column

_grow = jax.jit(grow)


class Trial(NamedTuple):
    """All that decides which code runs."""

    shape: TreeShape
    n_rows: int
    n_columns: int
    n_gradients: int = 1
    n_groups: int = 0
    monotone: bool = False
    categories: bool = False
    dtype: np.dtype = np.dtype(np.float32)


def trial_problem(trial: Trial, seed: int = 0) -> tuple[Table, Growth]:
    """Bins that crowd into the first few, one column nearly constant, heavy tails, and a tenth of the rows left out."""
    rng, (n_rows, n_columns) = np.random.default_rng(seed), (trial.n_rows, trial.n_columns)
    categorical = (np.arange(n_columns) % 4 == 1) & trial.categories
    n_bins = np.where(categorical, _LEVELS, N_BINS).astype(np.int32)
    columns = np.minimum(*rng.integers(0, N_BINS, (2, n_columns, n_rows), np.uint8))
    columns[categorical] %= _LEVELS
    columns[n_columns // 2, rng.random(n_rows) < 0.9] = 7

    gradient = rng.standard_t(4, (trial.n_gradients, n_rows))
    for column in np.unique(np.linspace(0, n_columns - 1, _TELLING_COLUMNS).astype(int)):
        steps = rng.normal(size=(trial.n_gradients, N_BINS))
        gradient += (steps if categorical[column] else steps.cumsum(1) / 8)[:, columns[column]]
    gradient -= gradient.mean(1, keepdims=True)
    active, shape = rng.random(n_rows) < 0.9, trial.shape
    settings = {
        "max_leaves": min(shape.n_leaves, 2**_MOST_LEVELS) if shape.levels is None else 0,
        "max_depth": min(shape.levels or 0, _MOST_LEVELS),
        "reg_lambda": 1,
        "min_samples_leaf": 5,
        "colsample_bytree": 0.9375,
        "colsample_bynode": 0.75,
        "category_penalty": 1,
        "max_cuts": 64,
    }
    signs = rng.integers(-1, 2, (1, n_columns), np.int32)
    signs[:, categorical] = 0
    curvature = rng.gamma(4, size=(1, n_rows))
    gradient[:, ~active] = curvature[:, ~active] = 0
    arrays: dict[str, Any] = {
        "gradient": gradient.astype(np.float32)[None],
        "curvature": curvature.astype(np.float32),
        "active": active,
        "monotone": signs if trial.monotone else None,
        "groups": rng.random((trial.n_groups, n_columns)) < 0.7,
        "seeds": np.full(1, seed, np.uint32),
    }
    growth = Growth(**arrays, settings=GrowSettings(**jax.tree.map(np.float32, settings)))
    table = Table(*jax.device_put((columns.T, columns, n_bins, categorical if trial.categories else None)))
    return table, growth


def _require(holds: bool | np.bool_, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def splits_in_common(found: Structure, twin: Structure) -> int:
    """How many splits two trees share before they part, which is allowed only where float32 sees a tie."""
    same = (found.column == twin.column) & (found.left_bins == twin.left_bins).all(1)
    n_same = len(same) if same.all() else int(np.argmin(same))
    agree = np.isclose(found.gain, twin.gain, 1e-3, 1e-7 * twin.gain.max())[: n_same + 1]
    at = agree.argmin()
    _require(agree.all(), f"split {at} gains {found.gain[at]:.6g}, and {twin.gain[at]:.6g} in plain XLA.")
    return n_same


def check_tree(kernels: Kernels, trial: Trial, seed: int = 0) -> None:
    """The kernels must grow the tree that plain XLA does, and send each row down it."""
    table, growth = trial_problem(trial, seed)
    grown = jax.device_get([_grow(each, table, growth, trial.shape) for each in (kernels, Kernels())])
    (tree, leaf), (twin, twin_leaf) = jax.tree.map(lambda array: array[0], grown)
    if splits_in_common(tree, twin) == len(twin.column):
        _require(np.array_equal(tree.children, twin.children), "the tree's nodes are wrongly linked.")
    else:
        trees = jax.tree.map(lambda array: array[None, None], tree)
        forest = Forest(trees, np.zeros((1, 1, len(tree.count))), np.zeros(1))
        twin_leaf = np.asarray(forest.leaves(np.asarray(table.bins))[0, 0])
    _require(np.array_equal(leaf, twin_leaf), f"{np.sum(leaf != twin_leaf):,} rows are in the wrong leaf.")
    counts = np.bincount(leaf[growth.active], minlength=len(tree.count))
    _require(np.array_equal(tree.count, counts), "the leaves' counts of rows are wrong.")


def check_leaf_sums(kernels: Kernels, trial: Trial, n_channels: int = 2, n_trees: int = 1) -> None:
    """Leaves of very different sizes, some not finite, must not disturb each other, and a rerun must agree exactly."""
    rng, n_leaves = np.random.default_rng(2), trial.shape.n_leaves
    leaf = (rng.random((n_trees, trial.n_rows)) ** 3 * n_leaves).astype(np.uint16)
    leaves = np.tile(leaf, (n_channels // n_trees, 1))
    sizes = 10.0 ** rng.uniform(-25, 25, n_leaves)[leaves] * rng.lognormal(0, 2, leaves.shape)
    values = (sizes * rng.normal(0.5, 1, leaves.shape)).astype(trial.dtype)
    values[0, :3] = [np.inf, -np.inf, np.nan][: trial.n_rows]
    with jax.enable_x64(trial.dtype == np.float64):
        sums = jax.jit(functools.partial(kernels.leaf_sums, n_leaves=n_leaves))
        found, again = (np.asarray(sums(values, leaf)) for _ in range(2))
    expected, size = (
        np.stack([np.bincount(index, terms, n_leaves) for index, terms in zip(leaves, each, strict=True)])
        for each in (values, np.abs(values))
    )
    size, tolerance = np.where(np.isfinite(size) & (size > 0), size, 1), 1e-5 if trial.dtype == np.float32 else 1e-11
    agree = np.isclose(found / size, expected / size, rtol=0, atol=tolerance, equal_nan=True)
    _require(agree.all(), f"{np.sum(~agree):,} of {agree.size:,} sums by leaf are wrong.")
    _require(np.array_equal(found, again, equal_nan=True), "the sums by leaf do not repeat.")
