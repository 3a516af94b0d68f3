"""Time SHAP values against XGBoost, on models of the same size.

python benchmarks/explain.py [--rows 2000] [--rounds 100]
"""

import argparse

import measure
import numpy as np
import xgboost

import jaxboost as jb

# name: (classes, depth)
CASES = {"binary, depth 6": (2, 6), "binary, depth 10": (2, 10), "5 classes, depth 6": (5, 6)}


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
    ours = measure.seconds(lambda: model.replace().explain(rows), 2)  # a copy, so that preparing the trees is timed too
    theirs = measure.seconds(lambda: booster.predict(xgboost.DMatrix(rows), pred_contribs=True), 2)
    print(f"| {name}, {sizes} nodes | {1e3 * ours:.0f} | {1e3 * theirs:.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000, help="rows to explain")
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    print(f"| | jaxboost, ms | XGBoost {xgboost.__version__}, ms | ratio |\n|---|---|---|---|")
    for name, case in CASES.items():
        compare(name, *case, arguments.rows, arguments.rounds)
