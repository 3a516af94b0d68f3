"""What "auto" means: settings chosen from the data's size and shape. docs/settings.md gives the reasons."""

import math

from jaxboost.config import AUTO, Config, is_number


def complete(config: Config, n_rows: int, n_features: int, n_outputs: int) -> Config:
    """`config` with every "auto" but the round count and the leaf solver replaced."""
    choosing_rounds = not is_number(config.n_estimators)
    leaves = round(min(max(n_rows**0.5 / 2, 4), 128))
    if is_number(config.max_depth) or config.max_leaves is None:
        size = {"max_leaves": None, "max_depth": 6}
    else:
        size = {"max_leaves": leaves, "max_depth": None}
    chosen = {
        **size,
        "learning_rate": 0.03 if choosing_rounds else min(0.3, max(0.02, 10 / max(int(config.n_estimators), 1))),
        "min_samples_leaf": round(min(max(math.sqrt(n_rows) / 8, 1), 20)),
        "reg_lambda": 1.0,
        "subsample": 0.8 if choosing_rounds else 1.0,
        "colsample_bytree": 1.0,
        "colsample_bynode": 0.5 if choosing_rounds else 1.0,
        "category_penalty": 1.0,
        "multi_strategy": "one_output_per_tree",
    }
    return config.replace(**{name: value for name, value in chosen.items() if _is_auto(getattr(config, name))})


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == AUTO
