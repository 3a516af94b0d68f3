"""Prediction and a cold start, beside XGBoost. Run it on an idle machine."""

import subprocess
import sys

import measure
import pandas as pd
import workloads

COLD = {
    "jaxboost": "jaxboost.fit(X, y, lambda raw, y: abs(raw - y) ** 1.5, n_estimators=100, max_depth=6)",
    "xgboost": "xgboost.XGBRegressor(n_estimators=100, max_depth=6).fit(X, y)",
}


def cold(library):
    data = "import numpy as np; X = np.random.default_rng(0).normal(size=(20_000, 28)); y = np.cos(X).sum(1)"
    command = [sys.executable, "-c", f"{data}; import {library}; {COLD[library]}"]
    return measure.seconds(lambda: subprocess.run(command, check=True), 3)


def times(library, X, y):
    frame = pd.DataFrame(X[:50_000]).add_prefix("x")
    by_array, by_frame = (
        workloads.estimator(library, workloads.Workload("squared", 0), X).fit(rows, y[:50_000])
        for rows in (X[:50_000], frame)
    )
    return {
        "Predict 1,000,000 rows": measure.seconds(lambda: by_array.predict(X), 3),
        "Predict one row of an array": measure.seconds(lambda: by_array.predict(X[:1]), 200),
        "Predict one row of a pandas frame": measure.seconds(lambda row=frame[:1]: by_frame.predict(row), 100),
        "Start Python, import, compile and fit 20,000 rows": cold(library),
    }


if __name__ == "__main__":
    table = workloads.synthetic("squared", 1_000_000, 28)
    ours, theirs = (times(library, *table) for library in COLD)
    print("| Task | jaxboost, ms | XGBoost, ms | XGBoost's over ours |\n|---|---|---|---|")
    for task, time in ours.items():
        print(f"| {task} | {time * 1e3:.4g} | {theirs[task] * 1e3:.4g} | {theirs[task] / time:.2f} |")
