"""Everyday jobs other than a plain fit, each beside the same job in LightGBM. Run it on an idle machine.

Both sides have run once before they are timed. Trees have 31 leaves, and a job has 100 rounds unless it says otherwise.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import jax
import lightgbm as lgb
import measure
import numpy as np
import pandas as pd
import workloads
from sklearn.inspection import partial_dependence

import jaxboost as jb

OURS = dict(n_estimators=100, learning_rate=0.1, max_leaves=31, min_samples_leaf=20)
THEIRS = dict(n_estimators=100, learning_rate=0.1, num_leaves=31, verbose=-1)
FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def table(n_rows, task="squared", seed=0):
    return workloads.synthetic(task, n_rows, 24, seed)


@functools.cache
def models(n_rows):
    return jb.fit(*table(n_rows), **OURS), lgb.LGBMRegressor(**THEIRS).fit(*table(n_rows))


def fits(X, y, ours=None, theirs=None, **arguments):
    return (
        lambda: jb.Regressor(**OURS | (ours or {})).fit(X, y, **arguments),
        lambda: lgb.LGBMRegressor(**THEIRS | (theirs or {})).fit(X, y, **arguments),
    )


def default_fit(n):
    """LightGBM finds its rounds on a fifth of the rows, at a rate of 0.05, and then fits them all."""
    X, y = table(n)

    def theirs():
        settings, stop = THEIRS | dict(learning_rate=0.05, n_estimators=5000), lgb.early_stopping(50, verbose=False)
        held_out = lgb.Dataset(X[: n // 5], y[: n // 5])
        pilot = lgb.train(settings, lgb.Dataset(X[n // 5 :], y[n // 5 :]), valid_sets=[held_out], callbacks=[stop])
        lgb.train(settings | dict(n_estimators=pilot.best_iteration), lgb.Dataset(X, y))

    return lambda: jb.fit(X, y), theirs


def cross_validation(n):
    X, y = table(n)
    return lambda: jb.cross_validate(X, y, **OURS), lambda: lgb.cv(THEIRS, lgb.Dataset(X, y), stratified=False)


def auc_on_an_eval_set(n):
    rows, held_out = table(n, "binary"), table(n // 4, "binary", 1)

    def theirs():
        lgb.train(
            THEIRS | dict(objective="binary", metric="auc"), lgb.Dataset(*rows), valid_sets=[lgb.Dataset(*held_out)]
        )

    return lambda: jb.fit(*rows, jb.losses.Logistic(), eval_set=held_out, metrics="auc", **OURS), theirs


def sampling(n):
    shares = dict(subsample=0.7, colsample_bytree=0.7)
    return fits(*table(n), shares, shares | dict(subsample_freq=1))


def weights_and_monotone(n):
    signs = dict(monotone_constraints=[1] * 3 + [0] * 21)
    return fits(*table(n), signs, signs, sample_weight=np.linspace(1, 3, n))


def strings(n):
    """LightGBM's time includes making the six columns of text categorical."""
    X, y = table(n)
    frame = pd.DataFrame(X).add_prefix("x")
    for name, n_levels in zip(frame.columns[:6], (3, 10, 30, 100, 200, 1000), strict=True):
        frame[name] = "level " + (frame[name].rank(pct=True) * n_levels).astype(int).astype(str)
    categories = dict.fromkeys(frame.columns[:6], "category")
    return fits(frame, y)[0], lambda: lgb.LGBMRegressor(**THEIRS).fit(frame.astype(categories), y)


def dummies(n):
    """A frame from `pandas.get_dummies`, of six categories with 5 to 100 levels."""
    X, y = table(n)
    levels = (pd.DataFrame(X[:, :6]).rank(pct=True) * [5, 8, 12, 30, 50, 100]).astype(int).astype(str)
    return fits(pd.get_dummies(levels), y)


def small_integers(n):
    """An array of bytes, with five values in each column."""
    X, y = table(n)
    return fits(np.digitize(X, [-1, -0.3, 0.3, 1]).astype(np.uint8), y)


def short_and_wide(n):
    """100 rows, with a tenth as many columns as the other jobs have rows."""
    return fits(*workloads.synthetic("squared", 100, n // 10))


def lambda_rank(n):
    X, score = table(n)
    y, query = np.searchsorted(np.quantile(score, [0.5, 0.8, 0.95]), score), np.arange(n) // 40
    return (
        lambda: jb.fit(X, y, jb.losses.LambdaRank(), group=query, **OURS),
        lambda: lgb.LGBMRanker(**THEIRS).fit(X, y, group=np.bincount(query)),
    )


def four_rates_under_vmap(n):
    X, y = table(n)
    data, rates = jb.Dataset(X, y), np.array([0.03, 0.05, 0.1, 0.2], np.float32)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0))
    def final_loss(data, rate):
        return jb.boost(data, jb.losses.Squared(), jb.Config(**OURS | dict(learning_rate=rate))).history["train"][-1]

    binned = lgb.Dataset(X, y)
    return (
        lambda: final_loss(data, rates).block_until_ready(),
        lambda: [lgb.train(THEIRS | dict(learning_rate=rate), binned) for rate in rates.tolist()],
    )


def refit(n):
    """jaxboost makes 50 steps of L-BFGS on all the leaves, and LightGBM one pass through the trees."""
    (ours, theirs), rows = models(n), table(n, seed=1)
    return lambda: jb.refit(ours, *rows), lambda: theirs.booster_.refit(*rows)


def staged_prediction(n):
    (ours, theirs), X = models(n), table(n)[0]
    return (
        lambda: sum(1 for _ in ours.staged_predict(X)),
        lambda: sum(theirs.predict(X, start_iteration=round, num_iteration=1) for round in range(100)),
    )


def leaves(n):
    (ours, theirs), X = models(n), table(n)[0]
    return lambda: ours.apply(X), lambda: theirs.predict(X, pred_leaf=True)


def dependence(n):
    """On a twentieth of the rows, beside scikit-learn's function on LightGBM's model."""
    (ours, theirs), X = models(n), table(n)[0][: n // 20]
    return lambda: ours.partial_dependence(0, X, resolution=30), lambda: partial_dependence(
        theirs, X, [0], grid_resolution=30
    )


def save_and_load(n):
    (ours, theirs), path = models(n), Path(FOLDER.name) / "model"
    return lambda: (ours.save(path), jb.load(path)), lambda: (
        theirs.booster_.save_model(path),
        lgb.Booster(model_file=path),
    )


def to_treelite(n):
    import treelite

    ours, theirs = models(n)
    return lambda: ours.replace().to_treelite(), lambda: treelite.frontend.from_lightgbm(theirs.booster_)


def to_dataframe(n):
    ours, theirs = models(n)
    return lambda: ours.replace().trees_to_dataframe(), theirs.booster_.trees_to_dataframe


JOBS = {
    job.__name__: job
    for job in (
        default_fit, cross_validation, auc_on_an_eval_set, sampling, weights_and_monotone, strings, dummies,
        small_integers, short_and_wide, lambda_rank, four_rates_under_vmap, refit, staged_prediction, leaves,
        dependence, save_and_load, to_treelite, to_dataframe,
    )
}  # fmt: skip


def compared(job, n_rows):
    calls = job(n_rows)
    for call in calls:
        call()
    ours, theirs = (measure.seconds(call, 2) for call in calls)
    return f"{ours:.3g} | {theirs / ours:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(JOBS), help=f"some of {', '.join(JOBS)}")
    parser.add_argument("--rows", type=int, nargs="*", default=[4000, 100_000])
    arguments = parser.parse_args()
    print("| Job |", *(f"Seconds at {n:,} rows | LightGBM's over ours |" for n in arguments.rows))
    print("|---|" + "---|---|" * len(arguments.rows))
    for name in arguments.names:
        print(f"| {name} |", *(f"{compared(JOBS[name], n)} |" for n in arguments.rows), flush=True)
