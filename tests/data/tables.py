"""A frame with every kind of column. The version 1 model files beside it were fitted on it, so it must not change."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd

N_ROWS, N_VALUES = 240, 4


def _objects(values):
    return pd.Series(list(values), dtype=object)


def every_kind():
    """Each column has four values, in a random order of its own, and missing values in its last rows."""
    days = pd.date_range("2024-01-01", periods=N_VALUES, freq="40D")
    clock = [datetime.time(5 * i, 30, 0, 250 * i) for i in range(N_VALUES)]
    distinct = {
        "float": [-np.inf, 0.5, 1.5, 7.0],
        "nullable": pd.array([1, 2, 3, 5], "Int64"),
        "boolean": pd.array([True, False, True, False], "boolean"),
        "decimal": _objects(Decimal(i) / 10 for i in range(N_VALUES)),
        "text": ["Ayr", "Bath", "Cork", "Évry"],
        "text of booleans": ["True", "False", "Unknown", "True"],
        "text of digits": ["00", "01", "10", "A2"],
        "mixed": _objects([1, "a", 2.5, "b"]),
        "whole categories": pd.Categorical([3, 7, 40, 9]),
        "boolean categories": pd.Categorical([True, False, True, False]),
        "cut": pd.cut([1, 2, 3, 4], [0, 1, 2, 3, 4]),
        "qcut": pd.qcut([0.1, 0.2, 0.3, 0.4], 4),
        "intervals": pd.IntervalIndex.from_breaks([0.0, 1, 2, 3, 4]),
        "datetime": days,
        "zoned": days.tz_localize("Asia/Tokyo"),
        "date": _objects(days.date),
        "duration": days - days[0],
        "period": days.to_period("M"),
        "period objects": _objects(days.to_period("W")),
        "datetime64 objects": _objects(days.to_numpy("datetime64[D]")),
        "time of day": _objects(clock),
        "categorical datetimes": pd.Categorical(days),
        "categorical zoned": pd.Categorical(days.tz_localize("Asia/Tokyo")),
        "categorical dates": pd.Categorical(days.date),
        "categorical periods": pd.Categorical(days.to_period("M")),
        "categorical times": pd.Categorical(clock),
        "coded integers": [3, 7, 40, 9],
        "coded booleans": pd.array([True, False, True, False], "boolean"),
        "coded periods": days.to_period("M"),
        "coded times": _objects(clock),
        "coded decimals": _objects(Decimal(2**60 + 1001 * i + 1) for i in range(N_VALUES)),
    }
    random = np.random.RandomState(0)  # whose stream NumPy never changes
    columns = {}
    for name, values in distinct.items():
        rows = random.permutation(N_ROWS - 8) % N_VALUES
        columns[name] = pd.Series(values).take(rows).reset_index(drop=True).reindex(range(N_ROWS))
    return pd.DataFrame(columns)


def coded(frame):
    """The columns to name in `categorical_features`."""
    return [name for name in frame if name.startswith("coded")]


def retyped(frame):
    """Rows of `every_kind` that version 1 took for unseen levels, and that a new model matches or refuses."""
    changes = {"text": frame["text"].str.upper(), "text of booleans": False, "text of digits": 0}
    return frame.assign(**changes)


def numbered():
    """A frame whose column labels are integers, not in order."""
    return pd.DataFrame(np.random.RandomState(0).rand(60, 3), columns=[2, 0, 1])
