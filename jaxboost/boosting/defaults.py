"""What "auto" means: settings chosen from the data's size and shape. docs/settings.md gives the reasons."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxboost.boosting.config import AUTO, Config, is_number
from jaxboost.compiler.programs import Small, xp
from jaxboost.data.dataset import Dataset
from jaxboost.kernels.interface import GrowSettings
from jaxboost.objective.search import power_of_two

PILOT_HASTE = 2  # the run that chooses the number of rounds takes this many times the default rate
# The pilot's multiples of its rate, round by round. One that is still improving after 1,000 goes on in larger steps.
PILOT_PACES = np.repeat([1, 2, 4], [1000, 300, 300])
# A network takes hundreds of steps, one in each round. Trees first take most of their own part, which the network would
# otherwise memorise, and then go slowly enough not to overfit while it learns.
PACES_BESIDE_NETWORK = PILOT_PACES * np.maximum(1 - np.arange(len(PILOT_PACES)) / 50, 0.15)
_FINAL_ROUNDS = 800  # that the final run may be stretched to, by lowering its rate
_MOST_STRETCH = 5
_NORMAL_CONCENTRATION = 1.5  # about that of squared error on Normal noise
_EXTRA_ROUNDS = 1.15  # smaller steps, and the rows that were held out, both support a longer path
_SHORT_PILOT = 200  # rounds
_ROWS_TO_AUDITION = 5000  # fewer need many folds, and even those tell styles apart poorly

Style = Callable[[GrowSettings], dict[str, float]]  # from the usual settings for trees, some others


def complete(config: Config, n_rows: int, n_features: int, n_outputs: int) -> Config:
    """`config` with every "auto" but the round count and the leaf solver replaced.

    A given round count gets plain boosting, as in other libraries. When the count is free, so is the extra rounds'
    cost of randomness, which makes the model smoother.
    """
    free, root = not is_number(config.n_estimators), math.sqrt(n_rows)
    many_outputs = n_outputs > (10 if free else 32) and config.monotone_constraints is None
    strategy = "multi_output_tree" if many_outputs else "one_output_per_tree"
    shared = (
        n_outputs > 1 and (strategy if is_auto(config.multi_strategy) else config.multi_strategy) == "multi_output_tree"
    )
    if is_number(config.max_depth) or config.max_leaves is None:
        size = {"max_leaves": None, "max_depth": 6}
    else:
        size = {
            "max_leaves": _nearest_power_of_two(_clip(root / 2.5, 8, 128)) * (4 if shared else 1),
            "max_depth": None,
        }
    chosen = {
        **size,
        "learning_rate": 0.05 if free else _clip(10 / max(int(config.n_estimators), 1), 0.02, 0.3),
        "min_samples_leaf": round(_clip(root / (60 if shared else 20), 1, 20)),
        "reg_lambda": float(round(_clip(root / 8, 1, 20))) if free else 1.0,
        "subsample": 0.9 if free else 1.0,
        "colsample_bytree": 1.0,
        "colsample_bynode": (0.5 if n_features <= 50 else 0.3) if free else 1.0,
        "category_penalty": 1.0,
        "max_cuts": (int(_clip(n_rows // 1000, 1, 16)) if n_outputs > 2 else 16) if free else 256,
        "multi_strategy": strategy,
    }
    return config.replace(**{name: value for name, value in chosen.items() if is_auto(getattr(config, name))})


def beside_network(config: Config) -> Config:
    """Random cuts need extra rounds to find an exact threshold, and with a network those are not free."""
    return config.replace(max_cuts=256) if is_auto(config.max_cuts) else config


def for_concentration(config: Config, max_leaves: Small, concentration: Small) -> dict[str, Small]:
    """Changes to the "auto" settings of a given round count, which no held-out rows protect from overfitting.

    Where a few rows have most of the gradient, as with claims or rare events, the data holds that many times fewer
    rows in effect. Trees are then smaller and shrunk more.
    """
    if not is_number(config.n_estimators):
        return {}
    fewer = power_of_two(xp.clip(xp.nan_to_num(concentration) / _NORMAL_CONCENTRATION, 1, 1024)).astype(np.float32)
    chosen = {
        "max_leaves": xp.maximum(max_leaves / power_of_two(xp.sqrt(fewer)), xp.minimum(max_leaves, 8)),
        "reg_lambda": 1 + 32 * (fewer - 1),
    }
    return {name: value for name, value in chosen.items() if is_auto(getattr(config, name))}


def keen_on_categories(usual: GrowSettings) -> dict[str, float]:
    """The usual penalty keeps noisy levels out of the trees, but also stops small nodes from using good ones."""
    return {"category_penalty": 0.25}


def large_and_random(usual: GrowSettings) -> dict[str, float]:
    """Where exact cuts soon separate the training rows, random ones leave more to learn, and a smoother boundary."""
    leaves = int(usual.max_leaves)  # 0 in trees that grow level by level
    size = {"max_leaves": max(min(4 * leaves, 256), leaves)} if leaves else {}
    return size | {"max_cuts": 1, "min_samples_leaf": 1, "reg_lambda": 1.0}


def small(usual: GrowSettings) -> dict[str, float]:
    return {"max_leaves": max(int(usual.max_leaves) // 4, 4)} if usual.max_leaves else {}


class Audition(NamedTuple):
    """A style that the pilot may try, and from the best rounds so far, the outputs and the data, whether that pays."""

    style: Style
    is_promising: Callable[[int, int, Dataset], bool]


def _has_many_levels(pilot_rounds: int, n_outputs: int, data: Dataset) -> bool:
    return data.n_rows >= _ROWS_TO_AUDITION and bool((data.binner.n_bins[data.binner.categorical] > 3).any())


def _separates_classes_soon(pilot_rounds: int, n_outputs: int, data: Dataset) -> bool:
    """Random trees have only been seen to win with several classes, and a long pilot shows detail that they'd miss."""
    return data.n_rows >= _ROWS_TO_AUDITION and n_outputs > 2 and pilot_rounds <= _SHORT_PILOT


AUDITIONS = Audition(keen_on_categories, _has_many_levels), Audition(large_and_random, _separates_classes_soon)


def final_steps(pilot_rounds: int) -> np.ndarray:
    """Each final round's step, as a multiple of the pilot's first. Together they go a little further than it did.

    They are as small as a budget of rounds allows. A pilot that ran past its own budget shows data with little noise,
    where the early steps must be small all the same, so there they begin small and grow.
    """
    if PILOT_PACES[pilot_rounds - 1] > 1:
        steps = np.geomspace(1 / _MOST_STRETCH, PILOT_PACES[-1], len(PILOT_PACES))
        return steps[steps.cumsum() <= _EXTRA_ROUNDS * PILOT_PACES[:pilot_rounds].sum()]
    stretch = int(_clip(_FINAL_ROUNDS // pilot_rounds, 1, _MOST_STRETCH))
    return np.full(round(pilot_rounds * stretch * _EXTRA_ROUNDS), 1 / stretch)


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == AUTO


def _clip(value: float, least: float, greatest: float) -> float:
    return min(max(value, least), greatest)


def _nearest_power_of_two(value: float) -> int:  # so that data of about one size shares compiled code
    return 2 ** round(math.log2(value))
