import numpy as np
import pytest
from sklearn.model_selection import KFold, TimeSeriesSplit

import jaxboost as jb
from jaxboost.training.holdout import held_out_rows

random = np.random.default_rng(0)
X = random.integers(0, 6, (400, 3)).astype(float)  # every fold sees every value, so the bins are the same
Y = {"y": X[:, 0] * X[:, 1] + random.normal(0, 6, 400), "cost": random.uniform(1, 3, 400)}
GROUP = random.integers(0, 30, 400)
SETTINGS = dict(n_estimators=40, max_depth=3, learning_rate=0.3, min_samples_leaf=5, reg_lambda=1.0)


def loss(raw, y):
    return y["cost"] * (raw - y["y"]) ** 2


@pytest.mark.parametrize("splitter", [KFold(3, shuffle=True, random_state=0), TimeSeriesSplit(2)])
def test_each_fold_is_a_fit_on_its_own_rows(splitter):
    result = jb.cross_validate(X, Y, loss, folds=splitter, offset=X[:, 2], **SETTINGS)
    assert 2 < result.n_rounds == result.history["held_out"].mean(0).argmin() + 1 < 40
    never_held = np.ones(400, bool)
    for fold, (train, held) in enumerate(splitter.split(X)):
        own = jb.fit(X[train], {k: v[train] for k, v in Y.items()}, loss, offset=X[train, 2], **result.settings)
        raw = own.predict_raw(X[held], offset=X[held, 2])
        np.testing.assert_allclose(result.raw[held], raw, atol=1e-3)
        expected = loss(raw, {k: v[held] for k, v in Y.items()}).mean()
        assert result.scores["held_out"][fold] == pytest.approx(expected, rel=1e-4)
        never_held[held] = False
    np.testing.assert_array_equal(np.isnan(result.raw), never_held)


def test_random_folds_spread_rare_classes():
    y = np.arange(400) % 40 == 0
    result = jb.cross_validate(X, y, jb.losses.Logistic(), **SETTINGS)
    np.testing.assert_allclose([model.start[0] for model in result.models], np.log(1 / 39), rtol=1e-4)


def test_held_out_rows_and_samples_keep_groups_whole():
    masks = held_out_rows(jb.Dataset(X, Y, group=GROUP), 0)
    assert np.sum(masks, axis=0).tolist() == [1] * 400
    assert not any(np.isin(GROUP[mask], GROUP[~mask]).any() for mask in masks)
    model = jb.fit(X, Y, loss, group=np.arange(400) // 50, subsample=0.5, **SETTINGS)
    sampled = model.trees.count.sum(2)
    assert not (sampled % 50).any() and len(np.unique(sampled)) > 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "folds must be from 2"),
        ({"folds": [([0, 1], [1, 2])]}, "Fold 0"),
        ({"folds": KFold(2), "group": GROUP}, "one group on both sides"),
        ({"stratify": [0, 1]}, "stratify"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jb.cross_validate(X, Y, loss, **options)
