import itertools
import math

import jax
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.inspection import tree_shap
from tests.forests import KINDS, mean_score, odd_rows, random_model, row_weights, table, with_domain


@pytest.fixture(params=["native", "numpy"])
def kernel(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(tree_shap, "library", lambda: None)
    elif tree_shap.library() is None:
        pytest.skip("needs the compiled library")


def shapley(model, bins):
    n = model.n_features
    subsets = [frozenset(s) for size in range(n + 1) for s in itertools.combinations(range(n), size)]
    worth = {subset: mean_score(model, bins, subset) for subset in subsets}
    gains = [
        [(worth[s | {i}] - worth[s]) / (n * math.comb(n - 1, len(s))) for s in subsets if i not in s] for i in range(n)
    ]
    return np.sum(gains, axis=1), worth[frozenset()]


@pytest.mark.parametrize("kind", KINDS)
def test_matches_brute_force(kind, kernel):
    model, rows = random_model(table(), *KINDS[kind], n_rounds=3, n_leaves=24), odd_rows(table())
    assert len(model.binner.source) > model.n_features
    explanation = model.explain(rows)
    assert explanation.values.shape == (len(rows), 6, 3)[: 2 + (model.n_outputs > 1)]
    np.testing.assert_allclose(explanation.values.sum(1) + explanation.base_values, model.predict_raw(rows), atol=1e-12)
    for row in (0, 4, 6, 119):
        values, base = shapley(model, model.bin(rows)[row])
        np.testing.assert_allclose(explanation.values[row].reshape(values.shape), values, atol=1e-12)
        np.testing.assert_allclose(explanation.base_values[row], base, atol=1e-12)
    np.testing.assert_allclose(model.explain(rows.iloc[4:5]).values, explanation.values[4:5], atol=1e-13)


def test_the_base_value_is_the_weighted_mean_score():
    model = random_model(table(), 3, 3, directed=True)
    mean = np.average(model.predict_raw(table()), axis=0, weights=row_weights(len(table())))
    np.testing.assert_allclose(model.explain(table().iloc[:1]).base_values[0], mean, atol=1e-12)


@pytest.mark.parametrize("scale", [1, 1e-7, 0])
def test_values_in_a_domain_keep_their_proportions_and_add_up(scale):
    plain, rows = random_model(table(), 3, 3), odd_rows(table())
    plain = plain.replace(values=plain.values * scale)
    model, offset = with_domain(plain), np.arange(len(rows))
    found, unlinked = model.explain(rows, offset=offset), plain.explain(rows).values
    expected = model.predict_raw(rows, offset=offset)
    np.testing.assert_allclose(found.base_values + found.values.sum(1), expected, rtol=1e-12, atol=1e-12)
    np.testing.assert_array_equal(np.sign(found.values), np.sign(unlinked))
    np.testing.assert_allclose(found.values[:, 0] * unlinked[:, 3], found.values[:, 3] * unlinked[:, 0], rtol=1e-12)


def chain(X, depth):
    model = random_model(X, n_rounds=1, n_leaves=2)
    splits, rng = np.arange(depth, dtype=np.int32), np.random.default_rng(0)
    children = np.stack([np.where(splits < depth - 1, splits + 1, ~depth), ~splits], axis=1)
    left_bins = np.packbits(np.arange(256) < rng.integers(250, 256, (depth, 1)), axis=1, bitorder="little")
    arrays = children, splits % X.shape[1], left_bins, np.ones(depth, np.float32), np.ones(depth + 1, np.int32)
    return model.replace(
        trees=type(model.trees)(*(a[None, None] for a in arrays)), values=rng.normal(size=(1, 1, depth + 1))
    )


def test_very_deep_trees_stay_accurate(kernel):
    X = np.random.default_rng(0).normal(size=(300, 80))
    model = chain(X, 400)
    explanation = model.explain(X[:40])
    np.testing.assert_allclose(
        explanation.values.sum(1) + explanation.base_values, model.predict_raw(X[:40]), atol=1e-10
    )


def test_paths_past_the_limit_are_refused():
    X = np.random.default_rng(0).normal(size=(10, 600))
    with pytest.raises(ValueError, match="max_depth"):
        chain(X, 600).explain(X)


def test_slices_of_rows_agree(monkeypatch):
    model = random_model(table(), 3, 3)
    whole = model.explain(table()).values
    monkeypatch.setattr(tree_shap, "_WORK_PER_TASK", 1)
    np.testing.assert_array_equal(model.explain(table()).values, whole)


def test_no_rounds_no_rows_and_offsets(kernel):
    model, rows = random_model(table()), table().iloc[:5]
    assert model.explain(rows.iloc[:0]).values.shape == (0, 6)
    empty = model.first_rounds(0).explain(rows, offset=np.arange(5))
    assert not empty.values.any()
    np.testing.assert_allclose(empty.base_values, model.start + np.arange(5))


def test_damaged_trees_are_refused_or_harmless():
    model, rng, refused = random_model(table()), np.random.default_rng(0), 0
    for _ in range(150):
        name = rng.choice(["children", "column", "count"])
        array = getattr(model.trees, name).copy()
        array.flat[rng.integers(array.size)] = rng.choice([-(2**31), -13, -1, 0, 1, 5, 11, 2**31 - 1])
        try:
            values = model.replace(trees=model.trees._replace(**{name: array})).explain(table().iloc[:3]).values
        except ValueError as error:
            assert "damaged" in str(error)
            refused += 1
        else:
            assert np.isfinite(values).all()
    assert refused > 30
    with pytest.raises(ValueError, match="matching shapes"):
        model.replace(values=model.values[..., :-1]).explain(table())


def test_transforms_and_batches_are_refused():
    X = np.random.default_rng(0).normal(size=(50, 2))
    model = random_model(X)
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(model.explain)(X)
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda model: model.importances())(model)
    with pytest.raises(ValueError, match="batch of models"):
        jax.tree.map(lambda a: np.stack([a, a]), model).explain(X)


def test_a_fitted_model_credits_the_features_that_matter():
    X = table()
    y = 3 * X["real"].fillna(0) + (X["colour"] == "red")
    model = jb.fit(X, y, n_estimators=30, max_depth=3, learning_rate=0.3, subsample=1.0, colsample_bynode=1.0)
    explanation = model.explain(X)
    np.testing.assert_allclose(explanation.base_values, model.predict_raw(X).mean(), atol=1e-6)
    assert np.corrcoef(explanation.values[:, 0], X["real"].fillna(0))[0, 1] > 0.99
    assert list(np.argsort(-model.importances())[:2]) == [0, 2]
    assert np.ptp(model.partial_dependence("colour").values) == pytest.approx(1, abs=0.1)


def test_shap_plots_it():
    shap, plt = pytest.importorskip("shap"), pytest.importorskip("matplotlib.pyplot")
    plt.switch_backend("agg")
    rows = odd_rows(table())
    explanation = random_model(table()).explain(rows).to_shap()
    assert list(explanation.display_data[3:6, 2:4].ravel()[[0, 3, 5]]) == ["unseen", "unseen", "missing"]
    shap.plots.waterfall(explanation[11], show=False)
    labels = [label.get_text() for ax in plt.gcf().axes for label in ax.get_yticklabels()]
    assert any("town 11" in label for label in labels)
    plt.close("all")
