"""Settings that are given for each output by name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxboost.boosting.config import Config
from jaxboost.objective.outputs import in_order


def with_listed_outputs(config: Config, names: Sequence[str] | None, count: int) -> Config:
    """`config`, with a list in place of each dict by output."""

    def signs(feature: object, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return [sign or 0 for sign in in_order(given, names, count, f"monotone_constraints[{feature!r}]")]

    def rates(given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        listed = in_order(given, names, count, "learning_rate")
        if lacking := [names[k] if names else k for k, rate in enumerate(listed) if rate is None]:
            raise ValueError(f"learning_rate needs a number for every output, and has none for {lacking}.")
        return listed

    def scheduled(schedule: Callable[..., Any]) -> Callable[..., Any]:
        return lambda round: rates(schedule(round))

    monotone, rate = config.monotone_constraints, config.learning_rate
    if isinstance(monotone, Mapping):
        monotone = {feature: signs(feature, given) for feature, given in monotone.items()}
    elif isinstance(monotone, list | tuple):
        monotone = [signs(feature, given) for feature, given in enumerate(monotone)]
    return config.replace(
        monotone_constraints=monotone, learning_rate=scheduled(rate) if callable(rate) else rates(rate)
    )
