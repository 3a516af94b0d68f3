"""Held-out loss and time at default settings, beside XGBoost, LightGBM and CatBoost at theirs.

The loss is the root mean squared error or the log loss, on a random quarter of the rows. Times include compiling.
"""

import argparse
import time

import catboost
import lightgbm
import numpy as np
import real_tables
import xgboost
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

import jaxboost as jb

TABLES = {  # name: (target, whether it is a class)
    "california": ("median_house_value", False),
    "diamonds": ("price", False),
    "ames": ("SalePrice", False),
    "bike_hourly": ("count", False),
    "uci_protein": ("y", False),
    "uci_power": ("y", False),
    "uci_concrete": ("y", False),
    "adult": ("income_gt_50k", True),
    "magic": ("gamma", True),
    "letter": ("lettr", True),
    "covertype_sample": ("Cover_Type", True),
}


def estimators(kind, named):
    return {
        "jaxboost": getattr(jb, kind)(verbose=False),
        "XGBoost": getattr(xgboost, f"XGB{kind}")(enable_categorical=True),
        "LightGBM": getattr(lightgbm, f"LGBM{kind}")(verbose=-1),
        "CatBoost": getattr(catboost, f"CatBoost{kind}")(cat_features=named, verbose=0, allow_writing_files=False),
    }


def compare(folder, name):
    (X, table), (target, classes) = real_tables.load(folder, name), TABLES[name]
    y = np.unique(table[target], return_inverse=True)[1] if classes else table[target].to_numpy(float)
    named = list(X.select_dtypes(exclude=["number", "bool"]))
    X = X.assign(**{column: X[column].astype(str).fillna("missing").astype("category") for column in named})
    X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=7)
    losses, times = {}, {}
    for library, estimator in estimators("Classifier" if classes else "Regressor", named).items():
        began = time.perf_counter()
        estimator.fit(X_train, y_train)
        times[library] = time.perf_counter() - began
        if classes:
            losses[library] = log_loss(y_test, estimator.predict_proba(X_test))
        else:
            losses[library] = root_mean_squared_error(y_test, estimator.predict(X_test))
    ours, best = losses.pop("jaxboost"), min(losses, key=losses.get)
    print(f"| {name} | {len(X):,} | {ours:.4g} | {best} | {ours / losses[best]:.3f} | ", end="")
    print(f"{times['jaxboost']:.1f} | {times['CatBoost']:.1f} |", flush=True)
    return ours / losses[best], times["jaxboost"] / times["CatBoost"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="Parquet tables with a manifest.json")
    parser.add_argument("names", nargs="*", default=list(TABLES))
    arguments = parser.parse_args()
    print("| Table | Rows | Our loss | Best peer | Ours over theirs | Our seconds | CatBoost's |\n" + "|---" * 7 + "|")
    loss, duration = np.exp(np.log([compare(arguments.folder, name) for name in arguments.names]).mean(0))
    print(f"\nGeometric means: {loss:.3f} of the best peer's loss, in {duration:.2f} of CatBoost's time.")
