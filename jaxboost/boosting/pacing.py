"""Multiples of the learning rate, for each round and output, that the pilot chooses and the final fit repeats.

An output that overfits early need not stop the rest. A distribution's scale is the usual case: training residuals
shrink faster than held-out ones, so the scale is soon too small, while the mean has hundreds of rounds still to gain
from. The pilot therefore slows an output for as long as its trees keep raising the held-out loss. Trees
beside a network are slowed likewise, or they would fit what the network has yet to learn as if it were noise.
"""

from typing import NamedTuple

import numpy as np

from jaxboost.compiler.programs import Small, xp
from jaxboost.objective.search import finite_or_zero

_ROUNDS_LISTED = 1600
_MEMORY = 0.8
_SLOWEST = 0.02


class Pacing(NamedTuple):
    steered: Small  # whether some rows may slow an output below its entry in `table`
    part: Small  # those rows
    table: Small  # (rounds, K)
    first_round: Small

    @classmethod
    def listed(cls, paces: np.ndarray, first_round: int) -> "Pacing":
        """From `paces`, (rounds, K), whose last row goes on."""
        table = paces[np.minimum(np.arange(_ROUNDS_LISTED), len(paces) - 1)]
        return cls(np.False_, np.uint16(0), table.astype(np.float32), np.int32(first_round))

    @classmethod
    def steered_by(cls, part: int, paces: np.ndarray, first_round: int) -> "Pacing":
        """The same, as the most that this `part` of the rows allows."""
        return cls.listed(paces, first_round)._replace(steered=np.True_, part=np.uint16(part))

    def pace(self, round: Small, trend: Small) -> Small:
        """Each output's multiple of the learning rate."""
        mean, size = trend
        slowed = xp.clip(1 + 2 * mean / xp.where(size > 0, size, 1), _SLOWEST, 1)
        return self.table[xp.minimum(round - self.first_round, _ROUNDS_LISTED - 1)] * xp.where(self.steered, slowed, 1)


def updated_trend(trend: Small, gain: Small) -> Small:
    """The recent mean, and mean size, (2, K), of what each output's trees `gain` on held-out rows."""
    gain = finite_or_zero(gain)
    return _MEMORY * trend + (1 - _MEMORY) * xp.stack([gain, abs(gain)])
