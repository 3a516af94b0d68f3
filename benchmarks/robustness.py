"""Friedman's study of least squares, least absolute deviation and M-regression on random smooth targets.

Usage: python benchmarks/robustness.py [--targets N] [--defaults]

Each target is a sum of 20 Gaussian bumps in 10 features. The noise is as large as the signal, in mean absolute size.
Trees of 11 leaves are fitted to 5,000 rows at a rate of 0.1, and 2,500 more rows choose the round count. A method's
error is its mean distance from the noiseless target on 5,000 new rows, as a share of the best constant's.
"""

import argparse

import numpy as np
from real_tables import mean_and_error

import jaxboost

N_FEATURES, N_TRAIN, N_NOISY, N_ROWS = 10, 5000, 7500, 12_500
LOSSES = {"LS": jaxboost.losses.Squared(), "LAD": jaxboost.losses.Absolute(), "M": jaxboost.losses.Huber()}
NOISES = {
    "normal": lambda random: random.normal(size=N_NOISY),
    "slash": lambda random: random.normal(size=N_NOISY) / random.random(N_NOISY),
}
SETTINGS = {
    "n_estimators": 2000,
    "early_stopping_rounds": 100,
    "learning_rate": 0.1,
    "max_leaves": 11,
    "max_depth": None,
    "subsample": 1.0,
    "colsample_bynode": 1.0,
}


def random_target(X, random):
    target = np.zeros(len(X))
    for _ in range(20):
        size = min(int(1.5 + random.exponential(2)), N_FEATURES)
        centred = X[:, random.permutation(N_FEATURES)[:size]] - random.normal(size=size)
        axes = np.linalg.qr(random.normal(size=(size, size)))[0] * random.uniform(0.1, 2, size)
        target += random.uniform(-1, 1) * np.exp(-((centred @ axes) ** 2).sum(1) / 2)
    return target


def errors(seed, noise, defaults):
    """Each loss's error on one target."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(N_ROWS, N_FEATURES))
    target, noise = random_target(X, random), noise(random)
    signal = np.abs(target - np.median(target)).mean()
    y = target[:N_NOISY] + noise * signal / np.abs(noise).mean()

    def fit(loss):
        if defaults:
            return jaxboost.fit(X[:N_NOISY], y, loss=loss)
        return jaxboost.fit(X[:N_TRAIN], y[:N_TRAIN], loss=loss, eval_set=(X[N_TRAIN:N_NOISY], y[N_TRAIN:]), **SETTINGS)

    return [np.abs(fit(loss).predict(X[N_NOISY:]) - target[N_NOISY:]).mean() / signal for loss in LOSSES.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", type=int, default=100)
    parser.add_argument("--defaults", action="store_true", help="use default settings on all 7,500 rows")
    arguments = parser.parse_args()
    print("| Noise | Method | Error | Excess over the best, % | Times best |\n|---|---|---|---|---|")
    for name, noise in NOISES.items():
        found = np.array([errors(seed, noise, arguments.defaults) for seed in range(arguments.targets)])
        excess = 100 * (found / found.min(1, keepdims=True) - 1)
        for method, error, over in zip(LOSSES, found.T, excess.T, strict=True):
            print(
                f"| {name} | {method} | {error.mean():.3f} | {mean_and_error(over, 1)} | {sum(over == 0)} |", flush=True
            )


if __name__ == "__main__":
    main()
