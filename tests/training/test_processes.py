"""Two processes, each with its own rows, give the model that one process with all the rows gives."""

import os
import signal
import time
import warnings

import jax
import numpy as np
import pytest

import jaxboost as jb
from jaxboost import kernels
from jaxboost.boosting.choice import choose_kernels
from jaxboost.data import binner
from jaxboost.kernels import CudaKernels, GpuKernels
from jaxboost.kernels.cuda.launcher import Gpu
from jaxboost.parallel import processes as processes
from jaxboost.parallel.placement import to_host
from jaxboost.training import checkpoint, loop
from jaxboost.training.monitor import Interrupted
from tests.training import cases, cluster

TRAIN = slice(0, 1100), slice(1100, cases.N_TRAIN)
VALID = slice(cases.N_TRAIN, cases.N_TRAIN), slice(cases.N_TRAIN, None)  # the first process has none
SHORT = {"n_estimators": 4, "leaf_solver": "newton"}  # every collective crosses a socket
EVERYONE = slice(cases.N_TRAIN), slice(cases.N_TRAIN, None)


def datasets(train, valid, mesh=None):
    """Datasets with everything that processes must agree on, as plain arrays."""
    X, y, weight = cases.table()
    late = np.arange(len(y)) >= TRAIN[1].start
    y = {"value": y + 1e9 * late, "count": np.arange(len(y))}  # only late rows need float64
    X["code"], X["note"] = np.arange(len(X)) % 7, np.where(late, X["town"], None)
    X["gappy"] = X["noise"].where(late)
    group = np.array([f"query {number}" for number in np.arange(len(X)) // 13 % 50])

    def rows(chosen):
        return X[chosen], *jax.tree.map(lambda values: values[chosen], (y, weight, weight / 3, group))

    options = {"eval_set": [rows(valid), rows(train)], "categorical_features": ["code"], "mesh": mesh}
    own = dict(zip(jb.EvalSet._fields, rows(train), strict=True))
    whole = jb.Dataset(**own, **options, drop_weightless=True)
    starts = range(train.start or 0, train.stop, 200)
    batched = jb.Dataset.from_batches((rows(slice(a, min(a + 200, train.stop))) for a in starts), **options)
    replaced = batched.replace(sample_weight=weight[train] + 1)
    return [arrays_of(each) for each in (whole, batched, replaced)]


def arrays_of(data):
    rows, n = data.rows, sum(data.layout.sizes)
    per_row = jax.tree.map(lambda a: to_host(a)[:n], (rows.table.bins, rows.y, rows.weight, rows.part, rows.group))
    columns = to_host(rows.table.bins).T if rows.table.columns is None else to_host(rows.table.columns)
    members = [np.unique(to_host(each), axis=0) for each in rows.members]
    return data.binner.edges, per_row, columns[:, :n], to_host(rows.offset)[:, :n], to_host(rows.table.n_bins), members


def own_fit(**options):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]), ("rows",))
    return cases.fit_robust(TRAIN[jax.process_index()], mesh=mesh, **(SHORT | options))


def short_fit(callback):
    return own_fit(early_stopping_rounds=None, callbacks=[callback])


def only_in(rank, action):
    return lambda progress: action() if jax.process_index() == rank and progress.round == 2 else None


def first_launch(folder):
    rank, mesh = jax.process_index(), jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(binner, "SAMPLE_ROWS", 500)
        patch.setattr(processes, "_LONG", 8000)  # so that messages take several pieces
        yield "datasets", datasets(TRAIN[rank], VALID[rank], mesh)

    X, y, _ = cases.table(100)
    yield "short y", cases.failure(jb.fit, X, y[rank:], mesh=mesh)
    yield "NaN in y", cases.failure(jb.fit, X, np.where(np.arange(100) == 7 + 1000 * (1 - rank), np.nan, y), mesh=mesh)
    yield "columns", cases.failure(jb.fit, X.iloc[:, rank:], y, mesh=mesh)
    yield "types", cases.failure(jb.fit, X.assign(town=1.0) if rank else X, y, mesh=mesh)
    yield "weights", cases.failure(jb.fit, X, y, sample_weight=np.ones(100) if rank else None, mesh=mesh)
    yield "bad setting", cases.failure(jb.fit, X, y, max_depth=-rank or 3, mesh=mesh)
    yield "other setting", cases.failure(own_fit, learning_rate=0.1 + rank)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True, action="always") as warned:
        patch.setattr(kernels, "select", lambda *_: GpuKernels() if rank else CudaKernels(Gpu()))
        chosen = choose_kernels(jb.Config(), jb.Dataset(X, y, mesh=mesh), 1)
    yield "kernels", (chosen.inner, " ".join(str(each.message) for each in warned))

    model = own_fit()
    yield "model", cases.summary(model)
    yield "continued", cases.summary(own_fit(init_model=model, early_stopping_rounds=None))
    yield "callback fails", cases.failure(short_fit, only_in(1, lambda: 1 / 0))
    yield "callback stops", short_fit(only_in(0, lambda: True)).n_rounds
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        short_fit(only_in(1, lambda: signal.raise_signal(signal.SIGINT)))
    except Interrupted as stop:
        yield "interrupted", stop.model.n_rounds

    # The second process dies in the middle of a save that the first completes.
    write = checkpoint.write_archive

    def write_or_die(path, header, arrays):
        if rank == 1 and header["choice"] and header["round"] == 3:
            while latest_round(folder, 0) != (True, 3):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        write(path, header, arrays)

    checkpoint.write_archive, checkpoint.Checkpoint.due, loop.MOST_ROUNDS_AT_ONCE = write_or_die, True, 1
    own_fit(checkpoint=folder / "fit")


def latest_round(folder, rank):
    headers = [checkpoint.read_archive(path, checkpoint.FORMAT, 1)[0] for path in folder.glob(f"fit.{rank}-of-2.?")]
    return max((header["choice"] is not None, header["round"]) for header in headers)


def second_launch(folder):
    rounds = []
    model = own_fit(checkpoint=folder / "fit", callbacks=[lambda progress: rounds.append(progress.round)])
    yield "model", cases.summary(model)
    yield "rounds", rounds


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("processes")


@pytest.fixture(scope="module")
def results(folder):
    return cluster.launch(first_launch, folder, devices=[1, 2], killed=1)


def test_processes_build_the_dataset_of_all_their_rows(results, monkeypatch):
    monkeypatch.setattr(binner, "SAMPLE_ROWS", 500)
    alone = datasets(*EVERYONE)
    for own in results:
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), own["datasets"], alone)


def test_if_one_process_falls_back_to_plain_xla_both_do(results):
    (first, warning), (second, _) = (own["kernels"] for own in results)
    assert first == second == GpuKernels() and "Process 1 cannot use them" in warning


def test_the_model_is_that_of_one_device(results):
    cases.assert_same_model(results[0]["model"], results[1]["model"])
    alone = cases.fit_robust(**SHORT)
    cases.assert_same_model(results[0]["model"], cases.summary(alone), 1e-4)
    continued = cases.fit_robust(**SHORT, init_model=alone, early_stopping_rounds=None)
    cases.assert_same_model(results[1]["continued"], cases.summary(continued), 1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("short y", "y has 99 rows, but X has 100"),
        ("NaN in y", "such as row 107"),
        ("columns", "some lack ['sorted']"),
        ("types", "Column 'town' of X cannot be used. It holds numbers in one batch or process and text"),
        ("weights", "All processes must have the same kind of sample_weight"),
        ("bad setting", "max_depth must be an integer"),
        ("other setting", "Processes 0 and 1 differ in their settings"),
        ("callback fails", "ZeroDivisionError"),
    ],
)
def test_a_fault_in_one_process_is_raised_in_both(results, name, message):
    for own in results:
        assert message in own[name]


@pytest.mark.parametrize("cause", ["callback stops", "interrupted"])
def test_stopping_one_process_stops_both_in_the_same_round(results, cause):
    assert [own[cause] for own in results] == [2, 2]


def test_a_process_killed_between_saves_resumes_to_the_same_model(results, folder):
    assert [latest_round(folder, rank) for rank in (0, 1)] == [(True, 3), (True, 2)]
    for own in cluster.launch(second_launch, folder, devices=[1, 2]):
        assert own["rounds"][0] == 3
        cases.assert_same_model(own["model"], results[0]["model"])
