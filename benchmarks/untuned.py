"""Held-out loss and time at default settings and with effort="high", beside four peers at their defaults.

The loss is the root mean squared error or the log loss, on a random quarter of the rows. The manifest must give each
table's `target` and `task`. By default every other table is used, from the first: the rest chose jaxboost's rules.
"""

import argparse
import json
import time
from pathlib import Path

import catboost
import chimeraboost
import lightgbm
import numpy as np
import pandas as pd
import real_tables
import xgboost
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

import jaxboost as jb


def estimators(kind, named):
    """Each with its options for `fit`."""
    return {
        "jaxboost": (getattr(jb, kind)(verbose=False), {}),
        "jaxboost, high": (getattr(jb, kind)(effort="high", verbose=False), {}),
        "CatBoost": (
            getattr(catboost, f"CatBoost{kind}")(cat_features=named, verbose=0, allow_writing_files=False),
            {},
        ),
        "ChimeraBoost": (getattr(chimeraboost, f"ChimeraBoost{kind}")(), {"cat_features": named} if named else {}),
        "LightGBM": (getattr(lightgbm, f"LGBM{kind}")(verbose=-1), {}),
        "XGBoost": (getattr(xgboost, f"XGB{kind}")(enable_categorical=True), {}),
    }


def compare(folder, name, about, split):
    (X, table), classes = real_tables.load(folder, name), about["task"] != "regression"
    y = pd.factorize(table[about["target"]], sort=True)[0] if classes else table[about["target"]].to_numpy(float)
    X = X.set_axis([f"x{index}" for index in range(X.shape[1])], axis=1)  # some peers refuse punctuation
    named = list(X.select_dtypes(exclude=["number", "bool"]))
    X = X.assign(**{column: X[column].astype(str).fillna("missing").astype("category") for column in named})
    X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=split)
    for library, (estimator, options) in estimators("Classifier" if classes else "Regressor", named).items():
        began = time.perf_counter()
        estimator.fit(X_train, y_train, **options)
        seconds = time.perf_counter() - began
        if classes:
            loss = log_loss(y_test, estimator.predict_proba(X_test))
        else:
            loss = root_mean_squared_error(y_test, estimator.predict(X_test))
        yield {"table": name, "split": split, "library": library, "loss": loss, "seconds": seconds}


def report(results, splits):
    losses = results.pivot(index=["table", "split"], columns="library", values="loss")[results["library"].unique()]
    ratios, seconds = losses.div(losses["CatBoost"], axis=0), results.groupby(["library", "split"])["seconds"].sum()
    print(
        "| Library | Geometric mean | Median | Worst | Ahead of CatBoost | Seconds on each split |\n" + "|---" * 6 + "|"
    )
    for library, each in ratios.items():
        summary = f"{np.exp(np.log(each).mean()):.3f} | {each.median():.3f} | {each.max():.3f}"
        times = ", ".join(f"{seconds[library, split]:.0f}" for split in splits)
        print(f"| {library} | {summary} | {(each < 1).sum()} of {len(each)} | {times} |")
    by_table = np.exp(np.log(ratios.drop(columns="CatBoost")).groupby("table").mean())
    print(f"\n| Table | {' | '.join(by_table)} |\n" + "|---" * (1 + by_table.shape[1]) + "|")
    for name, row in by_table.iterrows():
        print(f"| {name} | {' | '.join(f'{ratio:.3f}' for ratio in row)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="Parquet tables with a manifest.json")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--splits", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--csv", help="a file for every loss and time")
    arguments = parser.parse_args()
    manifest = json.loads((Path(arguments.folder) / "manifest.json").read_text())
    results = pd.DataFrame(
        result
        for name in arguments.names or list(manifest)[::2]
        for split in arguments.splits
        for result in compare(arguments.folder, name, manifest[name], split)
    )
    if arguments.csv:
        results.to_csv(arguments.csv, index=False)
    report(results, arguments.splits)
