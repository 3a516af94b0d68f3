"""The argument `folds`, in `fit` and in `cross_validate`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import GroupKFold, PredefinedSplit, TimeSeriesSplit

import jaxboost as jb
from jaxboost.training.folds import read_folds

random = np.random.default_rng(0)
X = random.integers(0, 6, (400, 3)).astype(float)  # every fold sees every value, so the bins are the same
Y = X[:, 0] * X[:, 1] + random.normal(0, 6, 400)
WEIGHT = random.integers(0, 3, 400).astype(float)
LABELS = random.integers(0, 3, 400)
ROWS = np.arange(400)
SETTINGS = dict(n_estimators=40, early_stopping_rounds=40, max_depth=3, learning_rate=0.3, min_samples_leaf=5)


def test_a_fold_chooses_the_rounds_as_an_evaluation_set_of_its_rows_would():
    train, held = ROWS[:200], ROWS[300:]  # the rows between are in neither
    model = jb.fit(X, Y, sample_weight=WEIGHT, folds=[(train, held)], **SETTINGS)
    valid = X[held], Y[held], WEIGHT[held]
    stopped = jb.fit(X[train], Y[train], sample_weight=WEIGHT[train], eval_set=valid, **SETTINGS)
    assert 2 < model.n_rounds == stopped.n_rounds < 40
    np.testing.assert_allclose(model.history["held_out"], stopped.history["valid"], rtol=1e-4)
    assert model.start[0] == pytest.approx(np.average(Y, weights=WEIGHT), rel=1e-4)  # the final fit has all rows


def test_folds_in_time_order_do_not_reward_memorising_a_drift():
    drift = np.cumsum(np.random.default_rng(1).normal(size=400))
    time = np.c_[ROWS, X[:, 1:]]
    shuffled = jb.fit(time, drift, **SETTINGS).history["held_out"]
    ordered = jb.fit(time, drift, folds=TimeSeriesSplit(3), **SETTINGS).history["held_out"]
    assert ordered.min() > 5 * shuffled.min()


@pytest.mark.parametrize(
    "folds",
    [
        LABELS,
        LABELS.tolist(),
        pd.Series(np.array(["a", "b", "c"])[LABELS], index=ROWS[::-1]),
        pl.Series(np.array(["a", "b", "c"])[LABELS]),
        pd.Series(pd.period_range("2020", periods=3, freq="Y")[LABELS]),
        pd.to_datetime(LABELS, unit="D"),
        PredefinedSplit(LABELS),
        [(fold != LABELS, fold == LABELS) for fold in range(3)],
        [[ROWS[fold != LABELS].tolist(), ROWS[fold == LABELS].tolist()] for fold in range(3)],
    ],
    ids=lambda folds: type(folds).__name__,
)
def test_every_form_counts_the_user_s_rows(folds):
    data = jb.Dataset(X, Y, sample_weight=WEIGHT, drop_weightless=True)
    training, held_out = np.swapaxes(read_folds(folds, data, 0), 0, 1)
    np.testing.assert_array_equal(held_out, np.arange(3)[:, None] == LABELS[WEIGHT > 0])
    np.testing.assert_array_equal(training, ~held_out)


@pytest.mark.parametrize("folds", [4, GroupKFold(4)])
def test_dropped_groups_leave_no_fold_empty(folds):
    group = ROWS // 20
    weight = WEIGHT * (group % 5 == 0)
    data = jb.Dataset(X, Y, sample_weight=weight, group=group, drop_weightless=True)
    held = [set(group[weight > 0][fold.held_out]) for fold in read_folds(folds, data, 0)]
    assert sorted(held, key=min) == [{0}, {5}, {10}, {15}]


def test_cross_validate_takes_a_dataset():
    expected = jb.cross_validate(X, Y, sample_weight=WEIGHT, folds=LABELS, **SETTINGS)
    whole = jb.cross_validate(jb.Dataset(X, Y, sample_weight=WEIGHT), folds=LABELS, **SETTINGS)
    np.testing.assert_array_equal(whole.raw, expected.raw)
    data = jb.Dataset(X, Y, sample_weight=WEIGHT, drop_weightless=True, eval_set=(X[:50], Y[:50]))
    dropped = jb.cross_validate(data, folds=LABELS, **SETTINGS)
    np.testing.assert_allclose(dropped.raw, np.where(WEIGHT > 0, expected.raw, np.nan), atol=1e-3)
    with pytest.raises(ValueError, match="already holds y"):
        jb.cross_validate(data, Y)


def test_a_checkpoint_belongs_to_its_folds(tmp_path):
    jb.fit(X, Y, folds=LABELS, checkpoint=tmp_path / "fit", **SETTINGS)
    with pytest.raises(ValueError, match="differs from this one in its settings"):
        jb.fit(X, Y, folds=LABELS[::-1], checkpoint=tmp_path / "fit", **SETTINGS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 3, "eval_set": (X, Y)}, "folds has no effect with an eval_set"),
        ({"folds": 3, "early_stopping_rounds": None}, "folds has no effect unless"),
        ({"folds": (ROWS[:300], ROWS[300:])}, r"For one split, write folds=\["),
        ({"folds": []}, "folds must be"),
        ({"folds": 0.2}, "folds must be"),
        ({"folds": "time"}, "folds must be"),
        ({"folds": LABELS[1:]}, "399 labels"),
        ({"folds": np.where(ROWS == 7, np.nan, LABELS)}, "folds is missing in row 7"),
        ({"folds": [(ROWS[:300], [400])]}, "Fold 0 .* positions among the 400 rows"),
        ({"folds": [(ROWS[:300], [350.0])]}, "Fold 0 .* positions"),
        ({"folds": [(ROWS[:300], [])]}, "Fold 0 must have"),
        ({"folds": [(ROWS[:300], ROWS[300:])], "sample_weight": ROWS < 300}, "Fold 0 .* weight above zero"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(X, Y, **SETTINGS | options)
