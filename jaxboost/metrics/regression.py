"""Metrics on the size of the errors."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxboost.metrics.base import ReadyMade, Sample, Setting, as_columns


@dataclass(frozen=True, kw_only=True)
class _OfErrors(ReadyMade):
    """With several columns of targets, the mean of the columns' values. Missing targets are left out."""

    higher_is_better = False

    def prepared(self, setting: Setting) -> Self:
        self.checked_targets(setting)
        return self

    def mean_power(self, read: Array, sample: Sample, power: int) -> Array:
        """The mean of the absolute errors to this `power`, (columns, parts)."""
        y = as_columns(self.targets(sample.y), read.dtype)
        if len(y) != read.shape[1]:
            raise self.mismatch(read.shape[1], f"a prediction for each of y's {len(y)} columns")
        known = ~jnp.isnan(y)
        errors = jnp.where(known, abs(read.T - jnp.where(known, y, 0)), 0)
        return sample.means(errors**power) / sample.means(known.astype(y.dtype))


@dataclass(frozen=True, kw_only=True)
class RMSE(_OfErrors):
    """The root of the mean squared error, `"rmse"`. For several columns of targets, the mean of theirs."""

    name = "rmse"

    def by_part(self, read: Array, sample: Sample) -> Array:
        return jnp.nanmean(jnp.sqrt(self.mean_power(read, sample, 2)), 0)


@dataclass(frozen=True, kw_only=True)
class MAE(_OfErrors):
    """The mean absolute error, `"mae"`. For several columns of targets, the mean of theirs."""

    name = "mae"

    def by_part(self, read: Array, sample: Sample) -> Array:
        return jnp.nanmean(self.mean_power(read, sample, 1), 0)
