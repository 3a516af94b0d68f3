"""A separate pace for each output, so that one which overfits early need not stop the rest.

A distribution's scale is the usual case. Training residuals shrink faster than held-out ones, so the scale is soon too
small, while the mean has hundreds of rounds still to gain from. The pilot therefore slows an output for as long as its
trees keep raising the held-out loss, and the final fit, which holds out no rows, repeats the pilot's paces.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

_ROUNDS_LISTED = 1200
_MEMORY = 0.8
_SLOWEST = 0.02


class Pacing(NamedTuple):
    steered: Any  # whether held-out rows set the paces; if not, `table` does
    table: Any  # (rounds, K) multiples of the learning rate
    first_round: Any

    @classmethod
    def by_held_out_rows(cls, n_outputs: int, first_round: int) -> "Pacing":
        return cls(np.bool_(True), np.ones((_ROUNDS_LISTED, n_outputs), np.float32), np.int32(first_round))

    def repeating(self, paces: np.ndarray, stretch: int) -> "Pacing":
        """Follow a pilot's `paces`, (rounds, K), taking `stretch` rounds for each of its."""
        table = paces[np.minimum(np.arange(_ROUNDS_LISTED) // stretch, len(paces) - 1)]
        return self._replace(steered=np.bool_(False), table=table.astype(np.float32))

    def pace(self, round: Array, trend: Array) -> Array:
        """Each output's multiple of the learning rate."""
        mean, size = trend
        steered = jnp.clip(1 + 2 * mean / jnp.where(size > 0, size, 1), _SLOWEST, 1)
        return jnp.where(self.steered, steered, self.table[jnp.minimum(round - self.first_round, _ROUNDS_LISTED - 1)])


def updated_trend(trend: Array, gain: Array) -> Array:
    """The recent mean, and mean size, (2, K), of what each output's trees `gain` on held-out rows."""
    gain = jnp.where(jnp.isfinite(gain), gain, 0)
    return _MEMORY * trend + (1 - _MEMORY) * jnp.stack([gain, jnp.abs(gain)])
