"""What "auto" means: settings chosen from the data's size and shape. docs/settings.md gives the reasons."""

import math

from jaxboost.boosting.config import AUTO, Config, is_number

PILOT_HASTE = 2  # the run that chooses the number of rounds takes this many times the default rate
PILOT_ROUNDS = 1000  # at most
_FINAL_ROUNDS = 800  # that the final run may be stretched to, by lowering its rate
_MOST_STRETCH = 5
_EXTRA_ROUNDS = 1.15  # smaller steps, and the rows that were held out, both support a longer path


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


def final_pace(pilot_rounds: int) -> tuple[int, int]:
    """How many times smaller than the pilot's the final steps should be, and how many of them to take."""
    stretch = int(_clip(_FINAL_ROUNDS // max(pilot_rounds, 1), 1, _MOST_STRETCH))
    return stretch, round(pilot_rounds * stretch * _EXTRA_ROUNDS)


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == AUTO


def _clip(value: float, least: float, greatest: float) -> float:
    return min(max(value, least), greatest)


def _nearest_power_of_two(value: float) -> int:  # so that data of about one size shares compiled code
    return 2 ** round(math.log2(value))
