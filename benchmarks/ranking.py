"""The ranking losses with default settings against LightGBM's LambdaRank, cross-validated over queries.

Usage: python benchmarks/ranking.py DATA_FOLDER [--repeats N]
       python benchmarks/ranking.py --speed

LightGBM is run as it comes, and tuned: a rate of 0.03, rows and columns sampled, the round count chosen by NDCG@10 on
a fifth of the training queries, then a fit on all of them.

--speed times 50 rounds at equal settings on generated queries, and needs an idle machine.
"""

import argparse
import functools

import lightgbm
import numpy as np
from measure import seconds
from real_tables import load, mean_and_error
from sklearn.metrics import ndcg_score
from workloads import synthetic

import jaxboost

PLACES = (1, 5, 10)
SHAPES = [(1000, 100, 100), (10_000, 5, 40), (300, 100, 1000)]  # queries, and the least and most rows in one


def ours(loss, X, y, query, X_test):
    return jaxboost.fit(X, y, loss=loss, group=query).predict(X_test)


def lightgbm_data(X, y, query):
    return lightgbm.Dataset(X, y, group=np.unique(query, return_counts=True)[1])


def lightgbm_default(X, y, query, X_test):
    return lightgbm.train({"objective": "lambdarank", "verbose": -1}, lightgbm_data(X, y, query)).predict(X_test)


def lightgbm_tuned(X, y, query, X_test):
    settings = {"objective": "lambdarank", "eval_at": 10, "learning_rate": 0.03, "verbose": -1}
    settings |= {"bagging_fraction": 0.8, "bagging_freq": 1, "feature_fraction_bynode": 0.5}
    held = np.isin(query, np.unique(query)[::5])
    train, valid = (lightgbm_data(X[rows], y[rows], query[rows]) for rows in (~held, held))
    search = lightgbm.train(settings, train, 2000, [valid], callbacks=[lightgbm.early_stopping(100, verbose=False)])
    return lightgbm.train(settings, lightgbm_data(X, y, query), search.best_iteration).predict(X_test)


METHODS = {
    "jaxboost LambdaRank": functools.partial(ours, jaxboost.losses.LambdaRank()),
    "jaxboost ListNet": functools.partial(ours, jaxboost.losses.ListNet()),
    "LightGBM, default": lightgbm_default,
    "LightGBM, tuned": lightgbm_tuned,
}


def ndcg_by_query(method, X, y, query, seed):
    """Each query's NDCG from a model that did not see it, (queries, places). Queries with one grade are left out."""
    fold, scores = (np.random.default_rng(seed).permutation(query.max() + 1) % 5)[query], np.zeros(len(y))
    for test in (fold == index for index in range(5)):
        scores[test] = method(X[~test], y[~test], query[~test], X[test])
    queries = [rows for rows in (query == label for label in np.unique(query)) if np.ptp(y[rows])]
    return [[ndcg_score([2.0 ** y[rows] - 1], [scores[rows]], k=k) for k in PLACES] for rows in queries]


def read(folder):
    X, table = load(folder, "lambdarank")
    query = table.groupby(["is_test", "query"]).ngroup().to_numpy()
    order = np.argsort(query, kind="stable")
    return X.to_numpy()[order], table["relevance"].to_numpy(int)[order], query[order]


def speed(n_queries, least, most):
    """A row of the table. As many queries again are held out."""
    sizes = np.tile(np.random.default_rng(0).integers(least, most + 1, n_queries), 2)
    X, relevance = synthetic("squared", sizes.sum(), 40)
    y, query = (
        np.digitize(relevance, np.quantile(relevance, [0.5, 0.8, 0.95, 0.99])),
        np.arange(len(sizes)).repeat(sizes),
    )
    n, shared = len(y) // 2, {"n_estimators": 50, "learning_rate": 0.1}
    fits = [
        lambda: jaxboost.fit(
            X[:n], y[:n], jaxboost.losses.LambdaRank(), group=query[:n], max_leaves=31, min_samples_leaf=20, **shared
        ),
        lambda: lightgbm.LGBMRanker(verbose=-1, **shared).fit(X[:n], y[:n], group=sizes[:n_queries]),
    ]

    def ndcg(model):
        gains, scores = (
            np.split(each, sizes[: n_queries - 1].cumsum()) for each in (2.0 ** y[n:] - 1, model.predict(X[n:]))
        )
        return np.mean([ndcg_score([g], [s], k=10) for g, s in zip(gains[:2000], scores, strict=False) if g.any()])

    quality, (own, peer) = [f"{ndcg(fit()):.4f}" for fit in fits], [seconds(fit, 2) for fit in fits]
    rows = least if least == most else f"{least} to {most:,}"
    return f"| {n_queries:,} of {rows} | {own:.2f} | {peer:.2f} | {peer / own:.1f} | {' | '.join(quality)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("folder", nargs="?")
    task.add_argument("--speed", action="store_true")
    parser.add_argument("--repeats", type=int, default=1, help="how many times to draw the five folds")
    arguments = parser.parse_args()
    if arguments.speed:
        print("| Queries, and the rows in each | jaxboost, s | LightGBM, s | Ratio | NDCG@10 | LightGBM's |")
        print("|---" * 6 + "|")
        for shape in SHAPES:
            print(speed(*shape), flush=True)
        return
    data, first = read(arguments.folder), None
    print("| Method | NDCG@1 | NDCG@5 | NDCG@10 | NDCG@10 less the first row's |\n|---|---|---|---|---|")
    for name, method in METHODS.items():
        ndcg = np.mean([ndcg_by_query(method, *data, seed) for seed in range(arguments.repeats)], 0)
        first = ndcg if first is None else first
        means = " | ".join(f"{mean:.4f}" for mean in ndcg.mean(0))
        print(f"| {name} | {means} | {mean_and_error((ndcg - first)[:, -1], 4)} |", flush=True)


if __name__ == "__main__":
    main()
