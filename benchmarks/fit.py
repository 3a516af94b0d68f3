"""Fit time, held-out loss and peak memory beside XGBoost, LightGBM, CatBoost and hessboost, on an idle machine.

Each fit has a process of its own, and includes binning. jaxboost is timed after a two-round fit has compiled it,
and that fit counts toward its memory.
"""

import argparse

import measure
import workloads
from workloads import LIBRARIES, WORKLOADS


def run(library, workload, repeats):
    X, y, X_test, y_test = workloads.tables(workload)
    estimator, times = workloads.estimator(library, workload, X), []

    def fit():
        if library == "jaxboost":
            estimator.set_params(n_estimators=2).fit(X, y).set_params(n_estimators=workload.rounds)
        times.append(measure.seconds(lambda: estimator.fit(X, y)))

    memory = measure.peak_mebibytes(fit)
    times += [measure.seconds(lambda: estimator.fit(X, y)) for _ in range(repeats - 1)]
    return min(times), workloads.held_out_loss(estimator, workload.task, X_test, y_test), memory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), help=f"some of {', '.join(WORKLOADS)}")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--peers", nargs="*", default=LIBRARIES[1:], choices=LIBRARIES[1:])
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"no workload is called {min(unknown)!r}: choose from {', '.join(WORKLOADS)}")
    print(
        "| Workload | Library | Seconds | Time over jaxboost's | Held-out loss | Peak MiB |\n|---|---|---|---|---|---|"
    )
    for name in arguments.names:
        for library in ("jaxboost", *arguments.peers):
            time, loss, memory = measure.in_new_process(run, library, WORKLOADS[name], arguments.repeats)
            if library == "jaxboost":
                ours = time
            label = name if library == "jaxboost" else ""
            print(f"| {label} | {library} | {time:.2f} | {time / ours:.2f} | {loss:.4f} | {memory:.0f} |", flush=True)
