"""A researcher's waits, beside LightGBM's: refitting after an edit to the loss, and a search over settings.

Run it on an idle machine. Each library has a process of its own.
"""

import time

import jax
import jax.numpy as jnp
import lightgbm
import measure
import numpy as np
import optuna
from jax.scipy import stats

import jaxboost as jb

ROUNDS, RATE, LEAVES, TRIALS = 200, 0.05, 31, 30
LOSSES = {
    "expectile": (lambda raw, y: jnp.where(y > raw, 0.8, 0.2) * (y - raw) ** 2, 1),
    "quantile": (lambda raw, y: jnp.maximum(0.7 * (y - raw), 0.3 * (raw - y)), 1),
    "Laplace": (lambda raw, y: abs(y - raw[0]) * jnp.exp(-raw[1]) + raw[1], 2),
    "Gamma": (lambda raw, y: -stats.gamma.logpdf(y, jnp.exp(raw[0]), scale=jnp.exp(raw[1] - raw[0])), 2),
    "Student": (lambda raw, y: -stats.t.logpdf(y, 1 + jnp.exp(raw[2]), raw[0], jnp.exp(raw[1])), 3),
}


def table(n_rows, seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 12)).astype(np.float32)
    return X, random.gamma(6, np.exp(np.sin(X[:, 0]) + 0.3 * X[:, 1] * X[:, 2]) / 6).astype(np.float32)


def fit_jaxboost(X, y, loss, n_outputs):
    jb.fit(X, y, loss, n_outputs=n_outputs, n_estimators=ROUNDS, learning_rate=RATE, max_leaves=LEAVES)


def fit_lightgbm(X, y, loss, n_outputs):
    def by_row(raw, y):
        curvature = jnp.diagonal(jnp.atleast_2d(jax.hessian(loss)(raw, y))).reshape(raw.shape)
        return jax.grad(loss)(raw, y), jnp.maximum(abs(curvature), 0.1)

    derivatives = jax.jit(jax.vmap(by_row))
    settings = {"num_class": n_outputs, "learning_rate": RATE, "num_leaves": LEAVES, "verbose": -1}
    settings["objective"] = lambda raw, _: tuple(map(np.asarray, derivatives(raw, y)))
    lightgbm.train(settings, lightgbm.Dataset(X, y), ROUNDS)


def waits_after_edits(fit):
    """For each loss, the least of three waits. An edit scales the loss by a number that it has not had before."""
    X, y = table(5000, 0)

    def wait(loss, n_outputs, scale):
        return measure.seconds(lambda: fit(X, y, lambda raw, y: scale * loss(raw, y), n_outputs))

    waits = {}
    for name, (loss, n_outputs) in LOSSES.items():
        wait(lambda raw, y: jnp.sum((raw - y) ** 2), n_outputs, 1.0)
        waits[f"Refit after an edit: {name}"] = min(wait(loss, n_outputs, scale) for scale in (1.1, 1.2, 1.3))
    return waits


def trial_jaxboost(train, valid, report, *, leaves, rate, rows, columns):
    settings = {"max_leaves": leaves, "learning_rate": rate, "min_samples_leaf": rows, "colsample_bytree": columns}
    callbacks = [lambda progress: report(progress.round, progress.losses["valid"])]
    model = jb.fit(
        *train, lambda raw, y: (raw - y) ** 2, n_estimators=ROUNDS, eval_set=valid, callbacks=callbacks, **settings
    )
    return float(model.history["valid"][-1])


def trial_lightgbm(train, valid, report, *, leaves, rate, rows, columns):
    settings = {"num_leaves": leaves, "learning_rate": rate, "min_data_in_leaf": rows, "feature_fraction": columns}
    callbacks = [lambda state: report(state.iteration + 1, state.evaluation_result_list[0][2])]
    data, held_out = lightgbm.Dataset(*train), [lightgbm.Dataset(*valid)]
    model = lightgbm.train(settings | {"verbose": -1}, data, ROUNDS, held_out, callbacks=callbacks)
    return model.best_score["valid_0"]["l2"]


def search(run_trial):
    """The time of a whole search, compiling included. The sampler is random, so both try the same settings."""
    train, valid = table(5000, 0), table(1000, 1)

    def objective(trial):
        def report(round, loss):
            if round % 10 == 0:
                trial.report(loss, round)
                if trial.should_prune():
                    raise optuna.TrialPruned

        leaves, rate = trial.suggest_int("leaves", 8, 128), trial.suggest_float("rate", 0.02, 0.3, log=True)
        rows, columns = trial.suggest_int("rows", 5, 50), trial.suggest_float("columns", 0.5, 1)
        return run_trial(train, valid, report, leaves=leaves, rate=rate, rows=rows, columns=columns)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0), pruner=optuna.pruners.MedianPruner())
    began = time.perf_counter()
    study.optimize(objective, TRIALS)
    return {f"{TRIALS} Optuna trials": time.perf_counter() - began}


if __name__ == "__main__":
    ours, theirs = (
        measure.in_new_process(waits_after_edits, fit) | measure.in_new_process(search, run_trial)
        for fit, run_trial in [(fit_jaxboost, trial_jaxboost), (fit_lightgbm, trial_lightgbm)]
    )
    print("| Task | jaxboost, s | LightGBM, s | LightGBM's over ours |\n|---|---|---|---|")
    for task, seconds in ours.items():
        print(f"| {task} | {seconds:.2f} | {theirs[task]:.2f} | {theirs[task] / seconds:.2f} |")
