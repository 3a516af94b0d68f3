"""Cox's loss with default settings against XGBoost's, by five-fold cross-validation on flchain and support2.

Usage: python benchmarks/survival.py DATA_FOLDER
       python benchmarks/survival.py --speed

XGBoost is run as it comes, and tuned: a rate of 0.03, rows and columns sampled, the depth and the round count chosen
on a fifth of the training rows, then a fit on all of them.

--speed times 100 rounds at equal settings on generated times that have no ties, and needs an idle machine.
"""

import argparse

import numpy as np
import xgboost
from measure import seconds
from real_tables import load, mean_and_error
from scipy.special import logsumexp
from sklearn.model_selection import KFold, train_test_split
from workloads import synthetic

import jaxboost

TABLES = {"flchain": "futime", "support2": "d_time"}
SIZES, N_TEST = (20_000, 200_000, 600_000), 5000


def partial_likelihood_loss(raw, time, event):
    """Breslow's negative log partial likelihood, for each event."""
    at_risk = time[None] >= time[event, None]
    return np.mean(logsumexp(np.where(at_risk, raw, -np.inf), axis=1) - raw[event])


def concordance(raw, time, event):
    """Harrell's C: how often, of two rows, the one known to fail first has the higher score."""
    comparable = time[None] > time[event, None]
    return np.mean(np.sign(raw[event, None] - raw[None])[comparable]) / 2 + 0.5


def ours(X, time, event, X_test):
    return jaxboost.fit(X, (time, event), loss=jaxboost.losses.Cox()).predict_raw(X_test)


def cox_regressor(**settings):
    return xgboost.XGBRegressor(objective="survival:cox", enable_categorical=True, **settings)


def signed(time, event):
    return np.where(event, 1, -1) * (time + 1)  # XGBoost marks censoring by the sign, so 0 will not do


def xgboost_default(X, time, event, X_test):
    return cox_regressor().fit(X, signed(time, event)).predict(X_test, output_margin=True)


def xgboost_tuned(X, time, event, X_test):
    y, settings = signed(time, event), {"learning_rate": 0.03, "subsample": 0.8, "colsample_bynode": 0.5}
    X_train, X_valid, y_train, y_valid = train_test_split(X, y, test_size=0.2, random_state=0)
    searches = [cox_regressor(max_depth=d, n_estimators=3000, early_stopping_rounds=100, **settings) for d in (2, 4, 6)]
    for search in searches:
        search.fit(X_train, y_train, eval_set=[(X_valid, y_valid)], verbose=False)
    best = min(searches, key=lambda search: search.best_score)
    final = cox_regressor(max_depth=best.max_depth, n_estimators=best.best_iteration + 1, **settings)
    return final.fit(X, y).predict(X_test, output_margin=True)


METHODS = {"jaxboost": ours, "XGBoost, default": xgboost_default, "XGBoost, tuned": xgboost_tuned}


def speed(n):
    """A row of the table."""
    (X, risk), random = synthetic("squared", n + N_TEST, 20), np.random.default_rng(0)
    time, event = random.exponential(np.exp(-risk / 2)), random.random(len(X)) < 0.6
    shared = {"n_estimators": 100, "learning_rate": 0.1, "max_leaves": 31}
    peer_model = cox_regressor(max_depth=0, grow_policy="lossguide", **shared)
    fits = [
        lambda: jaxboost.fit(X[:n], (time[:n], event[:n]), jaxboost.losses.Cox(), **shared),
        lambda: peer_model.fit(X[:n], np.where(event, time, -time)[:n]),
    ]
    quality = [f"{concordance(fit().predict(X[n:]), time[n:], event[n:]):.4f}" for fit in fits]
    own, peer = (seconds(fit, 2) for fit in fits)
    return f"| {n:,} | {own:.2f} | {peer:.2f} | {peer / own:.1f} | {' | '.join(quality)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("folder", nargs="?")
    task.add_argument("--speed", action="store_true")
    if (folder := parser.parse_args().folder) is None:
        print("| Rows | jaxboost, s | XGBoost, s | Ratio | Concordance | XGBoost's |\n|---|---|---|---|---|---|")
        for size in SIZES:
            print(speed(size), flush=True)
        return
    print("| Data | Method | Loss | Loss less jaxboost's | Concordance |\n|---|---|---|---|---|")
    for name, column in TABLES.items():
        X, table = load(folder, name)
        time, event = table[column].to_numpy(float), table["death"].to_numpy(bool)
        scores = {method: [] for method in METHODS}
        for train, test in KFold(5, shuffle=True, random_state=0).split(X):
            for method, predict in METHODS.items():
                raw = predict(X.iloc[train], time[train], event[train], X.iloc[test]).astype(float)
                scores[method].append([f(raw, time[test], event[test]) for f in (partial_likelihood_loss, concordance)])
        for method, folds in scores.items():
            (loss, index), gap = np.mean(folds, 0), np.subtract(folds, scores["jaxboost"])[:, 0]
            print(f"| {name} | {method} | {loss:.4f} | {mean_and_error(gap, 4)} | {index:.4f} |", flush=True)


if __name__ == "__main__":
    main()
