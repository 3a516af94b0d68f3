"""Test negative log-likelihood of a Normal distribution on the standard UCI splits, beside NGBoost.

Usage: python benchmarks/normal_nll.py DATA_FOLDER [--splits N] [--cache FILE] [--tables NAME ...]

NGBoost (`pip install ngboost`) is run as in its paper: trees of depth 3, the round count chosen on a fifth of the
training rows, then a fit on all of them. Past 5,000 rows it takes 400 steps of 0.05 in place of 2,000 of 0.01.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from ngboost import NGBRegressor
from real_tables import load, mean_and_error
from scipy.stats import norm
from sklearn.model_selection import train_test_split

import jaxboost

TABLES = ["yacht", "energy", "concrete", "power", "kin8nm", "naval", "protein"]


def ours(X, y, X_test):
    model = jaxboost.fit(X, y, loss=jaxboost.losses.Normal())
    predicted = model.loss.parameters(model.predict_raw(X_test))
    return predicted["loc"], predicted["scale"]


def ngboost(X, y, X_test):
    rate = 0.01 if len(X) <= 5000 else 0.05
    settings = {"learning_rate": rate, "verbose": False, "random_state": 0}
    X_train, X_valid, y_train, y_valid = train_test_split(X, y, test_size=0.2, random_state=0)
    search = NGBRegressor(n_estimators=round(20 / rate), **settings)
    search.fit(X_train, y_train, X_valid, y_valid, early_stopping_rounds=round(2 / rate))
    predicted = NGBRegressor(n_estimators=search.best_val_loss_itr + 1, **settings).fit(X, y).pred_dist(X_test)
    return predicted.params["loc"], predicted.params["scale"]


def scores(method, X, table, split):
    """The test rows' mean negative log-likelihood and root mean squared error."""
    X, y, test = X.to_numpy(), table["y"].to_numpy(), (table["test_bits"].to_numpy() >> split) & 1 == 1
    mean, deviation = method(X[~test], y[~test], X[test])
    return float(-norm.logpdf(y[test], mean, deviation).mean()), float(np.sqrt(np.mean((mean - y[test]) ** 2)))


def cached_ngboost_scores(cache, name, X, table, split):
    known = json.loads(cache.read_text()) if cache and cache.exists() else {}
    if (key := f"{name}/{split}") not in known:
        known[key] = scores(ngboost, X, table, split)
        if cache:
            cache.write_text(json.dumps(known))
    return known[key]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--splits", type=int, default=20, help="how many of the standard splits to run")
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps NGBoost's results between runs")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    arguments = parser.parse_args()
    print("| Data | Splits | jaxboost NLL | NGBoost NLL | jaxboost RMSE | NGBoost RMSE |\n|---|---|---|---|---|---|")
    for name in arguments.tables:
        X, table = load(arguments.folder, f"uci_{name}")
        splits = range(min(arguments.splits, int(table["test_bits"].max()).bit_length()))
        mine = np.array([scores(ours, X, table, split) for split in splits])
        theirs = np.array([cached_ngboost_scores(arguments.cache, name, X, table, split) for split in splits])
        nll = " | ".join(mean_and_error(each[:, 0], 2) for each in (mine, theirs))
        print(f"| {name} | {len(splits)} | {nll} | {mine[:, 1].mean():.3g} | {theirs[:, 1].mean():.3g} |", flush=True)


if __name__ == "__main__":
    main()
