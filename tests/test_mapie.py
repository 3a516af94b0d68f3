"""MAPIE's conformal intervals and sets take our estimators, and cover what they promise."""

import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from mapie.regression import CrossConformalRegressor

import jaxboost as jb

random = np.random.default_rng(0)
X = random.uniform(size=(3000, 2))
y = X[:, 0] + random.normal(0, 0.2, 3000)
TRAIN, SPARE, TEST = slice(1000), slice(1000, 2000), slice(2000, None)


def test_intervals_from_clones_on_folds():
    conformal = CrossConformalRegressor(jb.Regressor(n_estimators=20), confidence_level=0.9, cv=3)
    low, high = conformal.fit_conformalize(X[TRAIN], y[TRAIN]).predict_interval(X[TEST])[1][..., 0].T
    assert np.mean((low < y[TEST]) & (y[TEST] < high)) == pytest.approx(0.9, abs=0.05)


def test_sets_from_a_fitted_classifier():
    codes = np.digitize(y, [0.3, 0.7])
    labels = np.array(["a", "b", "c"])[codes]
    conformal = SplitConformalClassifier(jb.Classifier(n_estimators=20).fit(X[TRAIN], labels[TRAIN]), 0.9)
    sets = conformal.conformalize(X[SPARE], labels[SPARE]).predict_set(X[TEST])[1]
    assert sets[np.arange(1000), codes[TEST], 0].mean() == pytest.approx(0.9, abs=0.05)
