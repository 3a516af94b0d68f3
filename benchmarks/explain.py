"""Time SHAP values and single-row prediction against XGBoost, on models of the same size.

python benchmarks/explain.py [--rows 2000] [--rounds 100]
"""

import argparse
import time

import numpy as np
import xgboost

import jaxboost as jb

# name: (classes, depth)
CASES = {"binary, depth 6": (2, 6), "binary, depth 10": (2, 10), "5 classes, depth 6": (5, 6)}


def seconds(function, repeats):
    """The least wall-clock time and the least CPU time of a call, after a first one that is not counted."""
    function()
    times = []
    for _ in range(repeats):
        began = time.perf_counter(), time.process_time()
        function()
        times.append((time.perf_counter() - began[0], time.process_time() - began[1]))
    return np.min(times, axis=0)


def report(name, ours, theirs, repeats):
    (wall, cpu), (their_wall, their_cpu) = seconds(ours, repeats), seconds(theirs, repeats)
    print(f"| {name} | {1e3 * wall:.3g} | {1e3 * their_wall:.4g} | {wall / their_wall:.2f} | {cpu / their_cpu:.2f} |")


def compare(name, n_classes, depth, n_rows, n_rounds):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 28)).astype(np.float32)
    score = np.sin(2 * X[:, :14]).sum(1) + (X[:, 14:21] * X[:, 21:]).sum(1) + rng.normal(size=len(X))
    y = np.searchsorted(np.quantile(score, np.arange(1, n_classes) / n_classes), score)
    shared = {"n_estimators": n_rounds, "max_depth": depth, "learning_rate": 0.1}
    loss = jb.losses.Logistic() if n_classes == 2 else jb.losses.Softmax()
    model = jb.fit(X, y, loss, **shared, min_samples_leaf=5, multi_strategy="one_output_per_tree")
    booster = xgboost.XGBClassifier(**shared).fit(X, y).get_booster()
    sizes = len(model.nodes), sum(tree.count("\n") for tree in booster.get_dump())
    rows = X[:n_rows]
    report(
        f"explain: {name} ({sizes[0]:,} and {sizes[1]:,} nodes)",
        lambda: model.replace().explain(rows),  # a copy, so that preparing the trees is timed too
        lambda: booster.predict(xgboost.DMatrix(rows), pred_contribs=True),
        repeats=2,
    )
    report(f"predict one row: {name}", lambda: model.predict(X[:1]), lambda: booster.inplace_predict(X[:1]), 300)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000, help="rows to explain")
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    print(f"| | jaxboost, ms | XGBoost {xgboost.__version__}, ms | ratio | ratio of CPU time |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        compare(name, *case, arguments.rows, arguments.rounds)
