"""The loss as a function of one constant that is added to every row's scores."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxboost.compiler.programs import Small, fetched, on_host, placed, xp
from jaxboost.objective.seam import Objective, Reading, shifted

_SCORES_WORTH_COMPILING = 2**19  # for fewer, NumPy's sums and their copies take less time than compiling `shifted`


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
        if self.base.size >= _SCORES_WORTH_COMPILING:
            return shifted(self.base, constant)
        return placed(fetched(self.base) + constant[:, None])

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

    def sampled(self, n_rows: int) -> "Landscape":
        """The same on `n_rows` of the rows; or itself, if it has few more or its loss couples them."""
        if self.objective.couples_rows or self.base.shape[1] <= 2 * n_rows:
            return self
        rows, targets = xp.sort(self.spread_rows(n_rows)), self.objective.targets
        y, weight = jax.tree.map(lambda values: values[rows], fetched((targets.y, targets.weight)))
        base, offset = jax.tree.map(lambda values: values[:, rows], fetched((self.base, targets.offset)))
        taken = targets._replace(y=y, weight=weight, offset=offset, members=()), base
        targets, base = jax.device_put(taken) if on_host() else taken
        return Landscape(self.objective.replace(targets=targets), base, xp.asarray(n_rows, np.int32))
