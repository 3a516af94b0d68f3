"""The loss as a function of the constant that all scores start from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.kernels.hashing import hash_uniform
from jaxboost.objective.derivatives import Objective, RowObjective

_SAMPLE_ROWS = 2048
_POWERS = 2.0 ** np.arange(-8, 28, 2)


class Probe(NamedTuple):
    """What is known of the loss at one constant."""

    value: Array
    spread: Array  # how much the rows' losses differ
    slope: Array  # (K,)
    sensitivity: Array  # (K,) the sum of the rows' absolute slopes
    responding: Array  # (K,) the share of rows that have a slope
    signature: Array  # (K,) equal for outputs whose slopes are equal in every row


class Landscape(NamedTuple):
    objective: Objective
    offset: Array  # (K, rows)
    n_train: Array

    def gradient(self, constant: Array) -> Array:
        return self.objective.gradient(self.offset + constant[:, None])

    def slopes(self, constant: Array) -> Array:
        return self.objective.kernels.row_sums(self.gradient(constant))

    def total(self, constant: Array) -> Array:
        return self.objective.total(self.offset + constant[:, None])

    def probe(self, constant: Array) -> Probe:
        terms, gradient = self.objective.terms(self.offset + constant[:, None]), self.gradient(constant)
        weight, marks = self.objective.weight, hash_uniform(0, jnp.arange(len(terms))).astype(terms.dtype)
        deviations = jnp.abs(terms - weight * terms.sum() / weight.sum()).sum()
        return Probe(
            terms.sum(),
            weight.sum() if self.objective.couples_rows else deviations,
            gradient.sum(1),
            jnp.abs(gradient).sum(1),
            ((gradient != 0).sum(1) / (weight > 0).sum()).astype(terms.dtype),
            (gradient * marks[None]).sum(1),
        )

    def sampled(self) -> "Landscape":
        """The same on a few rows, if the loss can be taken row by row."""
        if not isinstance(self.objective, RowObjective) or self.offset.shape[1] <= _SAMPLE_ROWS:
            return self
        rows = spread_rows(_SAMPLE_ROWS, self.n_train)
        return Landscape(self.objective.take(rows), self.offset[:, rows], jnp.int32(_SAMPLE_ROWS))

    def guesses(self, output: Array | int) -> Array:
        """Values to try far and wide for one output: some targets, their logarithms, and last some powers of two."""
        rows = spread_rows(32, self.n_train)
        targets = [y[rows].reshape(len(rows), -1)[:, 0] for y in jax.tree.leaves(self.objective.y)[:4]]
        known = jnp.stack(targets, dtype=self.offset.dtype)
        from_data = jnp.concatenate([known, jnp.log(known)]) - self.offset[output, rows][None]
        return jnp.concatenate([from_data.ravel(), *np.outer([1, -1], _POWERS).astype(known.dtype)])


def best_guess(values: Array, found: Probe, output: Array | int) -> Array:
    """The place of the best of `values`, which are the present one and then the `guesses`."""
    usable = jnp.isfinite(found.value + found.slope[:, output] + values)
    # A plateau is no place to start, unless it is the floor that the targets themselves lie on.
    usable &= (found.sensitivity[:, output] > 0) | (jnp.arange(len(values)) < len(values) - 2 * len(_POWERS))
    score = jnp.where(usable, found.value, jnp.inf)
    best = jnp.argmin(score)
    return jnp.where(score[best] + 1e-5 * jnp.abs(score[best]) < score[0], best, 0)


def spread_rows(count: int, n_rows: Array) -> Array:
    golden = np.arange(count) * (np.sqrt(5) - 1) / 2 % 1  # even, yet in step with no period in the data
    return jnp.minimum((golden.astype(np.float32) * n_rows).astype(jnp.int32), n_rows - 1)
