"""Models with random trees, which cover more kinds of split than a fit does and need no compiling."""

import functools

import numpy as np
import pandas as pd

import jaxboost as jb
from jaxboost.data.binner import Binner
from jaxboost.data.opening import open_table
from jaxboost.kernels.interface import Structure
from jaxboost.trees.forest import Forest

KINDS = {"one output": (1, 1), "a tree each": (3, 3), "shared trees": (3, 1), "directed and weighted": (3, 3, True)}
DOMAIN = np.array([[-1.0, -np.inf, 2.0], [np.inf, 5.0, 7.0]])  # above an edge, below one, and between two

WRAPPERS = {"Likelihood", "Masked"}  # the shipped losses that need an argument


@functools.cache
def table(times=True):
    """Numbers with gaps, small integers, few and many levels, integer levels, and times."""
    rng, n = np.random.default_rng(0), 1500
    frame = pd.DataFrame(
        {
            "real": np.where(rng.random(n) < 0.1, np.nan, rng.normal(size=n)),
            "whole": rng.integers(6, size=n),
            "colour": rng.choice(np.array(["red", "green", "blue", None]), n),
            "town": np.array([f"town {i % 300}" for i in range(n - 2)] + [None, None], object),
            "code": pd.Categorical(rng.choice([3, 7, 40, 100_000], n)),
            "when": np.datetime64("2020-01-01", "us") + rng.integers(10**13, size=n).astype("m8[us]"),
        }
    )
    return frame if times else frame.drop(columns="when")


def odd_rows(frame):
    """Rows of `table` with missing, infinite and unseen values."""
    rows = frame.iloc[:120].astype({"code": float, "whole": float, "colour": object, "town": object})
    for offset, (name, value) in enumerate(
        [("real", np.inf), ("real", -np.inf), ("whole", np.nan), ("colour", "pink"), ("town", "nowhere"),
         ("town", None), ("town", "town 99"), ("code", 5), ("code", np.nan), ("when", pd.NaT)]
    ):  # fmt: skip
        if name in rows:
            rows.loc[offset::12, name] = value
    return rows


def random_model(
    X, n_outputs=1, n_trees=1, directed=False, *, n_rounds=6, n_leaves=12, loss=None, seed=0, categorical=()
):
    """Random splits with true row counts. The second round has no split, and some leaves have no rows.

    A `directed` model has random directions, and its rows have the weights `row_weights`.
    """
    rng, binner = np.random.default_rng(seed), Binner.fit(open_table(X), None, 255, categorical)
    bins, shape = binner.transform(X), (n_rounds, n_trees, n_leaves - 1)
    trees = Structure(
        np.full((*shape, 2), ~0, np.int32),
        np.zeros(shape, np.int32),
        np.zeros((*shape, 32), np.uint8),
        np.zeros(shape, np.float32),
        np.zeros((n_rounds, n_trees, n_leaves), np.int32),
    )
    weight = np.zeros(trees.count.shape)
    for tree in np.ndindex(shape[:2]):
        children, leaf = trees.children[tree], np.zeros(len(bins), int)
        for node in range(0 if tree[0] == 1 else rng.integers(n_leaves // 2, n_leaves)):
            chosen, column = rng.integers(node + 1), rng.integers(bins.shape[1])
            left = rng.random(256) < 0.5
            if not binner.categorical[column]:
                size = binner.n_bins[column]
                left[1:] = np.arange(1, 256) <= (
                    rng.choice([0, size - 1]) if rng.random() < 0.15 else rng.integers(size)
                )
            children[:node][children[:node] == ~chosen] = node
            children[node] = ~chosen, ~(node + 1)
            trees.column[tree][node], trees.gain[tree][node] = column, rng.random()
            trees.left_bins[tree][node] = np.packbits(left, bitorder="little")
            leaf[(leaf == chosen) & ~left[bins[:, column]]] = node + 1
        trees.count[tree] = np.bincount(leaf, minlength=n_leaves)
        weight[tree] = np.bincount(leaf, row_weights(len(bins)), n_leaves)
    values, start = rng.normal(size=(n_rounds, n_outputs, n_leaves)), rng.normal(size=n_outputs)
    history = {"train": 1 / np.arange(1.0, n_rounds + 1)}
    forest = Forest(trees, values, start)
    if directed:
        forest = forest.replace(directions=rng.normal(size=(n_rounds, n_outputs, n_outputs)) / 2, weight=weight)
    return jb.Model(forest, loss or jb.losses.Squared(), history, binner)


def row_weights(n_rows):
    return np.random.default_rng(1).exponential(size=n_rows) ** 2 / n_rows


def with_domain(model, domain=DOMAIN):
    return model.replace(forest=model.forest.replace(domain=np.array(domain, float)))


def into_domain_by_hand(sums):
    """`DOMAIN`'s link, for sums whose last axis is the outputs."""
    above, below, between = np.moveaxis(sums, -1, 0)
    return np.stack([np.exp(above) - 1, 5 - np.exp(-below), 2 + 5 / (1 + np.exp(-between))], -1)


def mean_score(model, bins, known):
    """One binned row's sum of trees when only the `known` features are, by the definition."""
    forest, trees, total = model.forest, model.trees, np.array(model.forest.start)
    weight = trees.count if forest.weight is None else forest.weight
    n_rounds, n_trees, _ = trees.column.shape
    for r, t in np.ndindex(n_rounds, n_trees):
        outputs = slice(None) if n_trees == 1 else slice(t, t + 1)

        def visit(link, r=r, t=t, outputs=outputs):
            if link < 0:
                return model.values[r, outputs, ~link], weight[r, t, ~link]
            (left, n_left), (right, n_right) = map(visit, trees.children[r, t, link])
            column, n = trees.column[r, t, link], n_left + n_right
            share = n_left / n if n else 0.5
            if model.binner.source[column] in known:
                share = float(np.unpackbits(trees.left_bins[r, t, link], bitorder="little")[bins[column]])
            return share * left + (1 - share) * right, n

        if forest.directions is None:
            total[outputs] += visit(0)[0]
        else:
            total += forest.directions[r, :, t] * visit(0)[0]
    return total


class Linked(jb.Loss):
    """Squared error with any inverse link."""

    link: object = jb.static(None)

    def __call__(self, raw, y):
        return ((raw - y) ** 2).sum()

    def predict(self, raw):
        return self.link(raw)


def reloaded(model, folder):
    """The model as `load` gives it without its loss's code."""
    model.save(folder / "model.jb")
    return jb.load(folder / "model.jb")
