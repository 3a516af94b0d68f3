"""Data, losses and comparisons that the tests of meshes, processes and checkpoints share."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxboost as jb

N_TRAIN, N_VALID = 1403, 201


def table(n_rows=N_TRAIN + N_VALID):
    """Rows in which early and late ones differ, as different processes' or batches' would."""
    random = np.random.default_rng(0)
    late = np.arange(n_rows) > 0.4 * n_rows
    X = pd.DataFrame(
        {
            "sorted": np.sort(random.normal(size=n_rows)),
            "noise": random.normal(size=n_rows),
            "town": np.where(late, random.choice(list("rstu"), n_rows), random.choice(list("pqr"), n_rows)),
            "late": late.astype(int),
        }
    )
    y = X["sorted"] + X["noise"] ** 2 + 2 * X["town"].isin(["q", "t"]) + random.standard_t(4, n_rows)
    return X, y.to_numpy(), random.integers(0, 4, n_rows).astype(float)


class Squared(jb.Loss):
    """Starts at 0, so that no search for a start is compiled."""

    def __call__(self, raw, y):
        return (raw - y) ** 2

    def start(self, y, weight):
        return 0.0


class Centred(jb.Loss):
    """A Huber loss that adapts its width, on targets less a centre that it takes from all of them."""

    centre: float = 0.0
    width: float = 1.0

    def __call__(self, raw, y):
        size = jnp.abs(raw + self.centre - y)
        return jnp.where(size < self.width, size**2 / 2, self.width * (size - self.width / 2))

    def prepare(self, y):
        return self.replace(centre=float(np.median(y)))

    def start(self, y, weight):
        return 0.0

    def adapt(self, raw, y, weight):
        return self.replace(width=jnp.average(jnp.abs(raw + self.centre - y), weights=weight))


SETTINGS = {"learning_rate": 0.4, "max_depth": 3, "subsample": 0.7, "min_samples_leaf": 20, "n_estimators": 60}


def fit_robust(train=slice(N_TRAIN), valid=None, **options):
    """Weights, an adapting loss, line search, sampling and early stopping, all at once."""
    X, y, weight = table()
    eval_set = None if valid is None else (X[valid], y[valid])
    settings = SETTINGS | {"loss": Centred(), "leaf_solver": "line_search", "early_stopping_rounds": 3} | options
    return jb.fit(X[train], y[train], sample_weight=weight[train], eval_set=eval_set, **settings)


def summary(model):
    """A model as plain arrays."""
    return {
        "splits": (model.trees.column, model.trees.left_bins, model.trees.count),
        "numbers": (model.predict_raw(table()[0]), model.history, jax.tree.leaves(model.loss)),
    }


def assert_same_model(one, other, tolerance=0.0):
    """Compare two results of `summary`: the splits exactly, and the numbers within `tolerance`."""
    assert one["splits"][0].any()
    jax.tree.map(np.testing.assert_array_equal, one["splits"], other["splits"])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), one["numbers"], other["numbers"])


def failure(function, *arguments, **keywords):
    """What a call raises."""
    try:
        function(*arguments, **keywords)
    except (Exception, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"
    return "nothing"
