"""How time and memory follow the rows, the sampling shares, and differentiation. Run it on an idle machine."""

import argparse

import jax
import jax.numpy as jnp
import measure
import numpy as np
import workloads

import jaxboost as jb


def by_rows(n_rows):
    X, y = workloads.synthetic("binary", n_rows, 28)

    def fit(n_rounds):
        return jb.fit(X, y, workloads.plain_loss("binary"), n_estimators=n_rounds, max_depth=6)

    memory = measure.peak_mebibytes(lambda: fit(10))
    return (
        f"{n_rows:,} rows: {measure.seconds(lambda: fit(50)):.2f} s, peak {memory:.0f} MiB over {X.nbytes / 2**20:.0f}"
    )


def by_share():
    data, loss = jb.Dataset(*workloads.synthetic("squared", 200_000, 200)), workloads.plain_loss("squared")

    def time(**shares):
        return measure.seconds(lambda: jb.fit(data, loss=loss, n_estimators=40, max_depth=6, **shares), 2)

    whole = time()
    shares = [(name, share) for name in ("subsample", "colsample_bytree") for share in (0.5, 0.25)]
    return ", ".join(f"{name}={share}: {time(**{name: share}) / whole:.2f} of the time" for name, share in shares)


def by_gradient(solver):
    X, y = workloads.synthetic("squared", 110_000, 28)
    data = jb.Dataset(X[10_000:], y[10_000:], eval_set=(X[:10_000], y[:10_000]))

    def validation_loss(data, rate, weight):
        config = jb.Config(n_estimators=200, max_depth=6, learning_rate=rate, leaf_solver=solver)
        model = jb.boost(data.replace(sample_weight=weight), lambda raw, y: jnp.hypot(raw - y, 1), config)
        return model.history["valid"][-1]

    plain, gradient = (jax.jit(f) for f in (validation_loss, jax.grad(validation_loss, (1, 2))))
    arguments = data, 0.1, np.ones(100_000, np.float32)
    memory = measure.peak_mebibytes(lambda: jax.block_until_ready(gradient(*arguments)))
    times = [measure.seconds(lambda f=f: jax.block_until_ready(f(*arguments)), 2) for f in (plain, gradient)]
    return f"gradient with {solver}: {times[1] / times[0]:.1f} times a fit of {times[0]:.2f} s, peak {memory:.0f} MiB"


STUDIES = {
    "rows": [(by_rows, 1_000_000), (by_rows, 10_000_000)],
    "sampling": [(by_share,)],
    "gradient": [(by_gradient, "auto"), (by_gradient, "line_search")],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(STUDIES), help=f"some of {', '.join(STUDIES)}")
    for name in parser.parse_args().names:
        for call in STUDIES[name]:
            print(measure.in_new_process(*call), flush=True)
