"""Where a run of rounds begins: at the loss's start, or at a model that is being continued."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxboost.boosting.config import Config
from jaxboost.boosting.driving import drive
from jaxboost.boosting.plan import with_changes
from jaxboost.boosting.setup import Setup, precision_of, set_up, started
from jaxboost.boosting.state import Carry, begin, later_start
from jaxboost.data.added import AddedColumns
from jaxboost.data.dataset import Dataset
from jaxboost.data.table import binned_rows
from jaxboost.loss import LossLike
from jaxboost.metrics.names import AnyMetric
from jaxboost.model.model import Model, joined
from jaxboost.objective.start.find import Start
from jaxboost.parallel.placement import from_own_share
from jaxboost.parallel.sharded import split_along
from jaxboost.trees.domain import no_edges


def _sums_of(model: Model, data: Dataset) -> Array:
    """A model's start plus its trees for every row, (outputs, rows), on the rows' devices."""
    sums = model.forest.sums(model.with_added(binned_rows(data.rows.table))).astype(data.layout.dtype)
    if (mesh := data.layout.mesh) is None:
        return jax.device_put(sums)
    return from_own_share(np.asarray(sums), NamedSharding(mesh, split_along(1)), (len(sums), len(data.rows.weight)))


class Origin(NamedTuple):
    data: Dataset  # in float64, if the loss turned out to need that
    setup: Setup
    start: Start
    earlier: Model | None = None
    sums: Array | None = None  # the earlier model's
    added: AddedColumns | None = None  # what the table has after the binner's columns

    @classmethod
    def of(
        cls,
        data: Dataset,
        loss: LossLike,
        config: Config,
        metrics: Mapping[str, AnyMetric],
        earlier: Model | None = None,
    ) -> "Origin":
        """Check and trace the loss and the settings, and look at the loss where boosting is to begin."""
        if earlier is None:
            return cls(*started(data, loss, config, metrics))
        with precision_of(data):
            setup = set_up(data, loss, config, metrics)
            if setup.n_outputs != earlier.n_outputs:
                raise ValueError(f"init_model has {earlier.n_outputs} outputs, but this fit has {setup.n_outputs}.")
            sums, domain = _sums_of(earlier, data), earlier.forest.domain
            domain = no_edges(setup.n_outputs) if domain is None else domain
            start = drive(later_start, setup.on(data), sums, np.asarray(domain, data.layout.dtype))
        if data.layout.dtype != np.float64 and np.asarray(start.needs_precision):
            return cls.of(data.widened(), loss, config, metrics, earlier)
        return cls(data, setup.suited_to(start, config), start, earlier, sums)

    @property
    def first_round(self) -> int:
        return 0 if self.earlier is None else self.earlier.n_rounds

    def grown_with(self, changes: Mapping[str, float]) -> "Origin":
        """With other settings for the trees."""
        setup, n_columns = self.setup, self.data.rows.table.bins.shape[1]
        plan = with_changes(setup.plan, changes, setup.objective.kernels, n_columns)
        return self._replace(setup=dataclasses.replace(setup, plan=plan))

    def after_earlier(self, model: Model) -> Model:
        """A model of new rounds, joined to any that it continues."""
        if self.earlier is None:
            return joined([model])
        return joined([self.earlier, model]).replace(bounds=self.earlier.bounds)

    def carry(self) -> Carry:
        """The state before the first round."""
        return drive(begin, self.setup.on(self.data), self.start, self.sums, np.int32(self.first_round))
