"""The loss as a function of one constant that is added to every row's scores."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxboost.compiler.programs import Small, fetched, on_host, piece, xp
from jaxboost.objective.seam import Objective, Reading

_SAMPLE_ROWS = 16384
_SAMPLE_SCORES, _LEAST_SAMPLE_ROWS = 2**17, 4096  # each output takes passes of its own, and makes all passes dearer


@piece
def _shifted(base: Array, constant: Array) -> Array:
    return base + constant[:, None]


class Landscape(NamedTuple):
    """An objective under the training rows' weights."""

    objective: Objective
    base: Array  # (K, rows) zeros, or the scores of a model that is being continued
    n_train: Small

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    def replace(self, **changes: Any) -> "Landscape":
        """The same with some of the objective's fields changed."""
        return self._replace(objective=self.objective.replace(**changes))

    def within(self, domain: Small) -> "Landscape":
        """The same through the link into a domain."""
        return self.replace(domain=None if on_host() and np.isinf(domain).all() else domain)

    def scores(self, constant: Small) -> Array:
        return _shifted(self.base, constant)

    def at(self, constant: Small) -> Reading:
        """One pass over the rows."""
        return fetched(self.objective.read(self.scores(constant)))

    def total(self, per_row: Small) -> Small:
        """The sum over rows, which rounds alike on any number of threads."""
        return per_row.sum(-1) if on_host() else self.objective.kernels.row_sums(per_row)

    def spread_rows(self, count: int) -> Small:
        """Training rows that are evenly spaced, yet in step with no period in the data."""
        golden = (np.arange(count) * (np.sqrt(5) - 1) / 2 % 1).astype(np.float32)
        return xp.minimum((golden * self.n_train.astype(np.float32)).astype(np.int32), self.n_train - 1)

    @property
    def _sample_size(self) -> int:
        return int(np.clip(_SAMPLE_SCORES // len(self.base), _LEAST_SAMPLE_ROWS, _SAMPLE_ROWS))

    @property
    def can_be_sampled(self) -> bool:
        return not self.objective.couples_rows and self.base.shape[1] > 2 * self._sample_size

    def sampled(self) -> "Landscape":
        """The same on some of the rows."""
        rows, targets = xp.sort(self.spread_rows(self._sample_size)), self.objective.targets
        y, weight = jax.tree.map(lambda values: values[rows], fetched((targets.y, targets.weight)))
        base, offset = jax.tree.map(lambda values: values[:, rows], fetched((self.base, targets.offset)))
        taken = targets._replace(y=y, weight=weight, offset=offset, members=()), base
        targets, base = jax.device_put(taken) if on_host() else taken
        return Landscape(self.objective.replace(targets=targets), base, xp.asarray(len(rows), np.int32))
