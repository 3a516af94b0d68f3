"""Maximising a correlation: Lin's concordance (1989) between predicted and actual progression of diabetes.

Squared error shrinks predictions toward the mean. Concordance also asks them to vary as much as the targets do. Unlike
Pearson's correlation it is defined when all scores are equal, as they are at the start.
"""

import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes

import jaxboost


class Discordance(jaxboost.BatchLoss):
    def __call__(self, raw, y, weight):
        def mean(values):
            return jnp.average(values, weights=weight)

        return mean((raw - y) ** 2) / (mean((raw - mean(y)) ** 2) + mean((y - mean(y)) ** 2))

    def start(self, y, weight):
        return jnp.average(y, weights=weight)  # every constant has a concordance of 0, so none is best


def main():
    X, y = load_diabetes(return_X_y=True)
    results = {}
    for name, loss in {"concordance": Discordance(), "squared error": jaxboost.losses.Squared()}.items():
        predicted = jaxboost.fit(X[:300], y[:300], loss=loss).predict(X[300:])
        results[f"test concordance, trained on {name}"] = 1 - Discordance()(predicted, y[300:], np.ones(len(y) - 300))
        results[f"spread over the targets', trained on {name}"] = predicted.std() / y[300:].std()
    return results


if __name__ == "__main__":
    for name, value in main().items():
        print(f"{name}: {value:.3f}")
