"""A fit that is killed or interrupted loses nothing."""

import os
import signal
import threading

import numpy as np
import optax
import pytest

import jaxboost as jb
from jaxboost.parallel.processes import Processes
from jaxboost.training import checkpoint, loop
from jaxboost.training.monitor import Interrupted
from jaxboost.training.run import Run
from tests.training import cases, cluster
from tests.training.cases import fit_robust

VALID = slice(cases.N_TRAIN, None)


@pytest.fixture
def saves(monkeypatch, tmp_path):
    """Save after every other round, and keep each file, which is what a kill before the next save would leave."""
    files, write = [], checkpoint.write_archive

    def write_and_keep(path, header, arrays):
        write(path, header, arrays)
        files.append((header["choice"] is not None, header["round"], path.read_bytes()))

    monkeypatch.setattr(checkpoint, "write_archive", write_and_keep)
    monkeypatch.setattr(checkpoint.Checkpoint, "due", True)
    monkeypatch.setattr(loop, "_rounds_at_once", lambda *_: 2)
    return files


@pytest.mark.parametrize("valid", [None, VALID], ids=["held out", "eval_set"])
def test_a_fit_resumes_to_the_same_model_from_any_save(valid, saves, tmp_path):
    path = tmp_path / "new folder" / "fit"
    expected = cases.summary(fit_robust(valid=valid))
    cases.assert_same_model(cases.summary(fit_robust(valid=valid, checkpoint=path)), expected)
    all_saves, choosing = list(saves), sum(not final for final, *_ in saves)
    assert choosing > 2 and (len(all_saves) > choosing + 2) == (valid is None)
    for index in {0, choosing - 1, choosing, choosing + 1, len(all_saves) - 1} & {*range(len(all_saves))}:
        path.write_bytes(all_saves[index][2])
        saves.clear()
        cases.assert_same_model(cases.summary(fit_robust(valid=valid, checkpoint=path)), expected)
        assert [save[:2] for save in saves[:1]] not in ([save[:2]] for save in all_saves[: index + 1])


LONG_NAME = "fit[" + "o" * 200 + "]"


def killed_while_writing(folder):
    replace, saves = os.replace, []

    def replace_or_die(*paths):
        saves.append(paths)
        if len(saves) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*paths)

    os.replace, checkpoint.Checkpoint.due, loop.MOST_ROUNDS_AT_ONCE = replace_or_die, True, 1
    yield "started", True
    fit_robust(valid=VALID, checkpoint=folder / "saved" / LONG_NAME)


def test_another_process_resumes_a_fit_that_was_killed_while_writing(tmp_path):
    cluster.launch(killed_while_writing, tmp_path, devices=[1], killed=0)
    path, seen = tmp_path / "saved" / LONG_NAME, []
    model = fit_robust(valid=VALID, checkpoint=path, callbacks=[lambda progress: seen.append(progress.round)])
    assert seen[0] == 3
    cases.assert_same_model(cases.summary(model), cases.summary(fit_robust(valid=VALID)), 1e-4)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("stem", ["fit", LONG_NAME])
def test_only_a_file_s_own_unfinished_writes_are_removed(stem, tmp_path, monkeypatch):
    ours, theirs, link = tmp_path / f"{stem}.a", tmp_path / f"{stem}.b", tmp_path / "link"
    link.symlink_to(ours)
    with monkeypatch.context() as killed:
        killed.setattr(os, "replace", lambda *paths: None)
        killed.setattr(type(ours), "unlink", lambda *path, **options: None)
        checkpoint.write_archive(theirs, {}, {})
        others = set(tmp_path.iterdir())
        checkpoint.write_archive(link, {}, {})
    assert set(tmp_path.iterdir()) > others
    checkpoint.Checkpoint(link, {}, Processes.of(None))
    assert set(tmp_path.iterdir()) == others


class Steeper(cases.Centred):
    def __call__(self, raw, y):
        return super().__call__(raw, y) * (1 + (raw > y))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"train": slice(1, cases.N_TRAIN + 1)}, "data"),
        ({"valid": slice(cases.N_TRAIN + 1, None)}, "data"),
        ({"loss": Steeper()}, "loss or metrics"),
        ({"loss": cases.Centred(width=2.0)}, "loss or metrics"),
        ({"metrics": [jb.losses.Squared()]}, "loss or metrics"),
        ({"learning_rate": 0.41}, "settings"),
        ({"random_state": 1}, "settings"),
        ({"n_estimators": 4}, "settings"),
        ({"leaf_solver": "newton"}, "settings"),
    ],
)
def test_another_fit_s_checkpoint_is_refused(change, named, tmp_path):
    options = {"valid": VALID, "n_estimators": 3, "checkpoint": tmp_path / "fit"}
    fit_robust(**options)
    before = options["checkpoint"].read_bytes()
    with pytest.raises(ValueError, match=f"differs from this one in its {named}"):
        fit_robust(**options | change)
    assert options["checkpoint"].read_bytes() == before


def test_optimizers_and_schedules_are_told_apart_by_their_numbers():
    from jaxboost.boosting.setup import set_up
    from jaxboost.training.fingerprint import of_setup

    data = jb.Dataset(*cases.table(50)[:2])

    def digest(rate, end):
        config = jb.Config(leaf_solver=optax.adam(rate), learning_rate=optax.linear_schedule(0.5, end, 10))
        return of_setup(set_up(data, lambda raw, y: (raw - y) ** 2, config, {}))

    assert digest(0.1, 0.1) == digest(0.1, 0.1)
    assert digest(0.2, 0.1) != digest(0.1, 0.1) != digest(0.1, 0.2)


def test_a_file_that_is_no_checkpoint_is_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("precious")
    with pytest.raises(ValueError, match="is not a jaxboost checkpoint"):
        fit_robust(valid=VALID, checkpoint=path)
    assert path.read_text() == "precious"


def test_saving_takes_a_bounded_share_of_the_time(monkeypatch, tmp_path):
    """On a clock where a round takes 10 s and a save 1 s for each round so far."""
    clock, advance = {"rounds": 0.0, "saves": 0.0}, Run.advance

    def timed_advance(run, count):
        clock["rounds"] += 10 * count
        return advance(run, count)

    monkeypatch.setattr(Run, "advance", timed_advance)
    monkeypatch.setattr(loop, "_rounds_at_once", lambda *_: 1)
    monkeypatch.setattr(checkpoint, "time", type("Clock", (), {"monotonic": lambda: sum(clock.values())}))
    monkeypatch.setattr(checkpoint, "write_archive", lambda _, h, __: clock.update(saves=clock["saves"] + h["round"]))
    fit_robust(valid=VALID, n_estimators=200, early_stopping_rounds=None, checkpoint=tmp_path / "fit")
    assert 200 < clock["saves"] < 200 + clock["rounds"] / 10


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals reach the main thread")
@pytest.mark.parametrize("valid", [None, VALID], ids=["choosing rounds", "boosting"])
def test_ctrl_c_hands_over_the_trees_so_far(valid, monkeypatch, tmp_path):
    expected, advance = fit_robust(valid=valid), Run.advance

    def interrupted_advance(run, count):
        if run.n_rounds == 3:
            signal.raise_signal(signal.SIGINT)
        return advance(run, count)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(Interrupted, match="after 3 rounds") as caught:
            patch.setattr(Run, "advance", interrupted_advance)
            patch.setattr(loop, "_rounds_at_once", lambda *_: 1)
            fit_robust(valid=valid, checkpoint=tmp_path / "fit")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert isinstance(caught.value, KeyboardInterrupt)
    X, y, _ = cases.table()
    model = caught.value.model
    assert np.corrcoef(model.predict(X), y)[0, 1] > 0.5
    if valid is not None:
        np.testing.assert_array_equal(model.predict(X), expected.first_rounds(3).predict(X))
    resumed = fit_robust(valid=valid, checkpoint=tmp_path / "fit")
    cases.assert_same_model(cases.summary(resumed), cases.summary(expected))


def test_a_fit_resumes_from_each_style_that_the_pilot_tries(saves, tmp_path):
    random = np.random.default_rng(0)
    X = random.integers(12, size=(5000, 3))
    y = random.normal(size=(12, 12))[X[:, 0], X[:, 1]] + 3 * random.normal(size=5000)
    expected = jb.fit(X, y, categorical_features=[0, 1], checkpoint=tmp_path / "fit")
    firsts = [content for _, round, content in saves if round == 1]
    assert len(firsts) == 3  # the usual trees, one other style, and the final run
    for content in firsts[1:]:
        (tmp_path / "fit").write_bytes(content)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checkpoint.Checkpoint, "due", False)
            resumed = jb.fit(X, y, categorical_features=[0, 1], checkpoint=tmp_path / "fit")
        np.testing.assert_array_equal(resumed.predict(X), expected.predict(X))
        assert resumed.settings == expected.settings
