"""Skill on losses from other fields with nothing tuned, beside LightGBM given the usual repairs.

Skill is measured on new rows: 0 is the best constant, and 1 the scores that made the data. LightGBM starts from
jaxboost's start, uses autodiff's absolute Hessian floored at a tenth of its mean, and stops early on a fifth of the
rows.

Usage: python any_loss.py [--alone] [--seed N] [CASE...]
"""

import argparse
import time

import awkward_losses  # noqa: F401  (it adds to CASES)
import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
from field_losses import CASES
from scipy.optimize import minimize

import jaxboost as jb

N_TRAIN, N_NEW = 4000, 8000


def drawn(case, seed):
    random = np.random.default_rng(seed)
    X = random.uniform(size=(N_TRAIN + N_NEW, 7))
    hidden = (X[:, 0] + X[:, 1] * (X[:, 2] > 0.4)) / 2, 4 * (X[:, 3] - 0.5) ** 2, np.sqrt(X[:, 4])
    with jax.enable_x64():
        loss, y, truth = case(random, *hidden)
    return X, loss, y, np.stack(truth, 1) if isinstance(truth, tuple) else truth


def rows(y, chosen):
    return jax.tree.map(lambda field: field[chosen], y)


def repaired_lightgbm(X, y, loss, start, mean_loss):
    """Returns the fitted model's `predict`."""
    fit, check, shape = slice(N_TRAIN * 4 // 5), slice(N_TRAIN * 4 // 5, N_TRAIN), np.shape(start)

    @jax.jit
    def derivatives(raw):
        def one(raw, y):
            return jax.grad(loss)(raw, y), jax.hessian(loss)(raw, y).reshape(raw.size, -1).diagonal().reshape(shape)

        gradient, curvature = map(jnp.nan_to_num, jax.vmap(one)(raw + start, rows(y, fit)))
        mean = abs(curvature).mean(0)
        mean = jnp.where(mean > 0, mean, abs(gradient).mean(0))
        return gradient / mean, jnp.maximum(abs(curvature) / mean, 0.1)

    settings = {"num_class": np.size(start), "learning_rate": 0.05, "early_stopping_rounds": 50, "verbose": -1}
    settings["objective"] = lambda raw, _: tuple(map(np.asarray, derivatives(raw)))
    booster = lightgbm.train(
        settings,
        lightgbm.Dataset(X[fit]),
        1000,
        [lightgbm.Dataset(X[check])],
        feval=lambda raw, _: ("loss", mean_loss(raw + start, check), False),
    )
    return lambda X: booster.predict(X) + start


def skills(case, seed, alone):
    X, loss, y, truth = drawn(case, seed)
    train, new, values = slice(N_TRAIN), slice(N_TRAIN, None), jax.jit(jax.vmap(loss))
    began = time.perf_counter()
    model = jb.fit(X[train], rows(y, train), loss, n_outputs=truth[0].size)
    seconds, start = time.perf_counter() - began, np.reshape(model.start, truth.shape[1:]).astype(float)

    def mean_loss(raw, chosen=new):
        targets = rows(y, chosen)
        raw = np.broadcast_to(raw, truth[chosen].shape)
        return np.nan_to_num(float(values(raw, targets).mean()), nan=np.inf)

    with jax.enable_x64():
        first = min([start, truth.mean(0), np.median(truth, 0)], key=mean_loss)
        constant = minimize(lambda c: mean_loss(c.reshape(start.shape)), np.ravel(first), method="Nelder-Mead").fun
        predictors = [model.predict] + ([] if alone else [repaired_lightgbm(X, y, loss, start, mean_loss)])
        return [
            (constant - mean_loss(each(X[new]))) / (constant - mean_loss(truth[new])) for each in predictors
        ], seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--alone", action="store_true", help="leave LightGBM out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("names", nargs="*", default=list(CASES))
    arguments, table = parser.parse_args(), []
    print("| Loss | jaxboost | LightGBM | jaxboost's seconds |\n|---|---|---|---|")
    for name in arguments.names:
        found, seconds = skills(CASES[name], arguments.seed, arguments.alone)
        table.append(found)
        print(f"| {name} | {' | '.join(f'{skill:.3f}' for skill in found)} | {seconds:.1f} |", flush=True)
    print("Mean skill, counting from 0 to 1:", np.clip(table, 0, 1).mean(0).round(3))
    print("Median:", np.median(table, 0).round(3), " Under 0.85:", (np.array(table) < 0.85).sum(0))
