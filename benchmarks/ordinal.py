"""The ordinal loss against softmax on wine quality, both with default settings, by five-fold cross-validation.

Usage: python benchmarks/ordinal.py DATA_FOLDER

Many wines are listed more than once. Copies are dropped, or the test would reward remembering them.
"""

import argparse

import numpy as np
from real_tables import load, mean_and_error
from sklearn.model_selection import StratifiedKFold

import jaxboost

LOSSES = {"Ordinal": jaxboost.losses.Ordinal(), "Softmax": jaxboost.losses.Softmax()}


def scores(probabilities, y):
    """The log loss, the ranked probability score, the median grade's absolute error and the likeliest's error rate."""
    below = probabilities.cumsum(1)
    return [
        -np.log(probabilities[np.arange(len(y)), y]).mean(),
        ((below - (y[:, None] <= np.arange(below.shape[1]))) ** 2).sum(1).mean(),
        np.abs((below < 0.5).sum(1) - y).mean(),
        np.mean(probabilities.argmax(1) != y),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--keep-copies", action="store_true")
    arguments = parser.parse_args()
    X, table = load(arguments.folder, "wine_quality")
    kept = ~table.duplicated() | arguments.keep_copies
    X, y = X[kept], np.unique(table["quality"][kept], return_inverse=True)[1]
    folds, results = list(StratifiedKFold(5, shuffle=True, random_state=0).split(X, y)), []
    print("| Loss | Log loss | Ranked probability score | Absolute error | Error rate |\n|---|---|---|---|---|")
    for name, loss in LOSSES.items():
        results.append([scores(jaxboost.fit(X.iloc[a], y[a], loss=loss).predict(X.iloc[b]), y[b]) for a, b in folds])
        print(f"| {name} | {' | '.join(f'{mean:.4f}' for mean in np.mean(results[-1], 0))} |", flush=True)
    print(f"| Difference | {' | '.join(mean_and_error(gaps, 4) for gaps in np.subtract(*results).T)} |")


if __name__ == "__main__":
    main()
