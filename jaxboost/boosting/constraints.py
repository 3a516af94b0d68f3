"""The constraints that a model remembers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxboost.boosting.config import Config
from jaxboost.data.binner import Binner


class Constraints(NamedTuple):
    """Constraints by the features' positions, which hold whatever a later table calls its columns. Hashable."""

    monotone: tuple[int | tuple[int, ...], ...]  # for each feature, a sign or one for each output; empty for none
    interaction: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, config: Config, binner: Binner) -> "Constraints":
        """Those of a `config` that has been checked against the data."""
        monotone = () if config.monotone_constraints is None else config.monotone_constraints
        signs: list[int | tuple[int, ...]] = [0] * len(binner.features)
        for key, sign in monotone.items() if isinstance(monotone, Mapping) else enumerate(monotone):
            whole = np.asarray(sign, int)
            signs[binner.position(key, "monotone_constraints")] = tuple(whole.tolist()) if whole.ndim else int(whole)
        groups = () if config.interaction_constraints is None else config.interaction_constraints
        interaction = tuple(tuple(binner.position(key, "interaction_constraints") for key in each) for each in groups)
        return cls(tuple(signs) if any(map(np.any, set(signs))) else (), interaction)

    def as_settings(self) -> dict[str, Any]:
        """The form in which `Model.constraints` has them."""
        settings = {
            "monotone_constraints": [list(sign) if isinstance(sign, tuple) else sign for sign in self.monotone],
            "interaction_constraints": [list(group) for group in self.interaction],
        }
        return {name: value for name, value in settings.items() if value}
