"""Reading a data folder: one Parquet file for each table, and a manifest.json that lists each one's features."""

import json
from pathlib import Path

import numpy as np
import pandas as pd


def load(folder, name):
    """A table's feature columns, and the whole table."""
    table = pd.read_parquet(Path(folder) / f"{name}.parquet")
    return table[json.loads((Path(folder) / "manifest.json").read_text())[name]["features"]], table


def mean_and_error(values, digits=3):
    """The mean, with its standard error if there are several values."""
    error = f" ± {np.std(values, ddof=1) / np.sqrt(len(values)):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{error}"
