"""effort="high": one model from several fits, some with added columns."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.sharding import Mesh

import jaxboost as jb
from jaxboost.data.table import binned_rows
from jaxboost.training import adding, ensemble

QUICK = {"effort": "high", "n_estimators": 30, "learning_rate": 0.3}


def table(n_rows, seed):
    """Each kind of added column has something to find, and the columns are as untidy as real ones."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(n_rows, 4)), columns=["a", "b", "c", "a - b"])
    frame["count"] = random.integers(4, size=n_rows) / 10
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(900, size=n_rows), "D")
    shop, kind = random.integers(300, size=n_rows), random.integers(5, size=n_rows)
    frame["shop"], frame["kind"] = pd.Categorical(shop), np.array(list("vwxyz"))[kind]
    y = frame["a"] * frame["b"] + np.sin(frame["a"] - frame["c"]) + frame["count"] * 3 + np.sin(shop) * (kind > 1)
    frame.loc[::17, "c"], frame.loc[::23, "kind"], frame.loc[5, "b"] = np.nan, None, np.inf
    return frame, y.to_numpy() + 0.3 * random.normal(size=n_rows)


(X, Y), (NEW_X, NEW_Y) = table(2500, 0), table(1000, 1)


def error(model):
    return np.mean((model.predict(NEW_X) - NEW_Y) ** 2)


@pytest.fixture(scope="module")
def model():
    """One that has every member, and so every kind of added column."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ensemble, "_weights", lambda trials, lead, part: np.full(len(trials), 1 / len(trials)))
        return jb.fit(X, Y, metrics="mae", **QUICK)


def test_it_is_more_accurate_and_repeats():
    high = jb.fit(X, Y, **QUICK)
    assert error(high) < 0.9 * error(jb.fit(X, Y, **QUICK | {"effort": "normal"}))
    np.testing.assert_array_equal(jb.Regressor(**QUICK).fit(X, Y).predict(NEW_X), high.predict(NEW_X))


def test_the_history_ends_at_the_model_s_own_loss(model):
    residuals = model.predict(X) - Y
    assert model.history["train"][-1] == pytest.approx(np.mean(residuals**2) / 2, rel=1e-4)
    assert model.history["train_mae"][-1] == pytest.approx(np.mean(abs(residuals)), rel=1e-4)
    assert error(model) < error(model.first_rounds(model.n_rounds // 4)) < error(model.first_rounds(1))


def test_numpy_and_jax_find_the_same_bins(model):
    assert {type(each).__name__ for each in model.added.formulas} == {
        "Crosses",
        "Projections",
        "Similarities",
        "Statistics",
    }
    rows = model.encode(NEW_X.assign(day=X["day"][:1000]))  # a new day may be on an edge, which float32 would blur
    np.testing.assert_array_equal(jax.jit(type(model).bin)(model, rows), model.bin(rows))
    np.testing.assert_allclose(jax.jit(model.predict)(rows), model.predict(rows), atol=1e-5)
    np.testing.assert_array_equal(model.predict(NEW_X[:1]), model.predict(NEW_X)[:1])
    assert model.predict(NEW_X[:0]).shape == (0,)


def test_saving_and_pickling_keep_it_whole(model, tmp_path):
    model.save(tmp_path / "model")
    for copy in jb.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert copy.added == model.added
        np.testing.assert_array_equal(copy.predict(NEW_X), model.predict(NEW_X))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_onnx_works_out_the_added_columns(model, dtype):
    onnxruntime = pytest.importorskip("onnxruntime")
    rows = NEW_X
    if dtype == "float32":  # which cannot hold times
        rows, model = NEW_X.drop(columns="day"), jb.fit(X.drop(columns="day"), Y, **QUICK)
    session = onnxruntime.InferenceSession(model.to_onnx(dtype=dtype).SerializeToString())
    values = model.encode(rows).values.astype(dtype)
    expected = model.predict(jb.Encoded(values))
    np.testing.assert_allclose(session.run(["raw"], {"X": values})[0], expected, atol=1e-5)


def test_explanations_name_the_added_columns_and_importances_credit_their_features(model):
    explanation = model.explain(NEW_X[:50])
    names = explanation.feature_names
    assert names[:8] == list(X) and len(set(names)) == len(names) == explanation.data.shape[1]
    assert {"effect of shop", "frequency of kind"} <= set(names) and {"a * b", "b * a"} & set(names)
    product = explanation.data[:, names.index("a * b" if "a * b" in names else "b * a")]
    assert np.median(abs(product - NEW_X["a"][:50] * NEW_X["b"][:50])) < 0.02
    np.testing.assert_allclose(
        explanation.base_values + explanation.values.sum(1), model.predict(NEW_X[:50]), atol=1e-6
    )
    gain = model.importances("gain")
    assert gain.shape == (8,) and gain.sum() == pytest.approx(1) and min(gain[:2]) > 2 * gain[3]
    assert set(model.first_rounds(10).trees_to_dataframe()["feature"].dropna()) <= set(names)
    assert "Relative influence" in model._repr_html_()


def test_partial_dependence_moves_the_added_columns_too(model):
    found = model.partial_dependence("a", NEW_X, grid=[-1.0, 1.0]).values
    np.testing.assert_allclose(found, [model.predict(NEW_X.assign(a=value)).mean() for value in (-1.0, 1.0)])


@pytest.mark.parametrize("effort", ["normal", "high"])
def test_it_can_be_continued(model, effort):
    more_x, more_y = table(2500, 2)
    continued = jb.fit(more_x, more_y + 1, init_model=model, **QUICK | {"effort": effort})
    np.testing.assert_allclose(continued.first_rounds(model.n_rounds).predict(NEW_X), model.predict(NEW_X))
    assert np.mean((continued.predict(NEW_X) - NEW_Y - 1) ** 2) < 1.3 * error(model)
    assert continued.history["train"][-1] == pytest.approx(
        np.mean((continued.predict(more_x) - more_y - 1) ** 2) / 2, 1e-3
    )


def test_constraints_hold():
    constraints = {"monotone_constraints": {"c": -1}, "interaction_constraints": [["a", "b", "c"]]}
    model = jb.fit(X, Y, **constraints, **QUICK)
    assert model.added is not None and model.constraints["interaction_constraints"] == [[0, 1, 2]]
    curves = np.stack([model.predict(NEW_X.assign(c=value)) for value in np.linspace(-2, 2, 9)])
    assert (np.diff(curves, axis=0) <= 1e-9).all()
    moved = model.predict(NEW_X.assign(a=1.0, b=1.0, c=1.0)) - model.predict(NEW_X.assign(a=0.0, b=0.0, c=0.0))
    assert np.ptp(moved) < 1e-6  # the same whatever the other features are


@pytest.mark.parametrize("kind", [adding.linear_scores, adding.similarity_scores, adding.category_statistics])
def test_no_row_s_added_values_depend_on_its_own_target(kind):
    data = jb.Dataset(X, Y)
    bins, fold = binned_rows(data.rows.table)[:2500], np.arange(2500) % adding.N_FOLDS
    weight = (np.arange(2500) < 2000) * 1.0
    lesson = adding.Lesson(data.binner, bins, np.ones(8), Y[:, None], weight, fold)
    order = np.r_[np.arange(2500)[:2000], np.arange(2000, 2500)[::-1]]
    order[1:2000:5] = order[1:2000:5][::-1]  # shuffles one fold's targets, and those that are not trained on
    before, after = (
        adding._honest_values(each, next(kind(each)))
        for each in (lesson, dataclasses.replace(lesson, residuals=Y[order, None]))
    )
    np.testing.assert_allclose(after[1:2000:5], before[1:2000:5], atol=1e-3)
    assert abs(after - before)[:2000:5].mean() > 0.01


def test_noise_is_not_learned_through_levels_with_few_rows():
    noise = np.random.default_rng(3).normal(size=2500)
    with pytest.warns(UserWarning, match="next to nothing"):
        model = jb.fit(X, noise, **QUICK)
    assert model.predict(NEW_X).std() < 0.15


def test_members_whose_mean_score_is_meaningless_are_not_averaged():
    truth = np.random.default_rng(0).normal(size=100)
    scores = np.stack([truth + 0.1, truth - 0.1 + 2 * np.pi, truth - 0.3])

    def weights(loss):
        return ensemble._forward_selection(lambda counts: loss(counts @ scores / counts.sum() - truth), np.eye(3), 0)

    np.testing.assert_allclose(weights(lambda miss: 1 - np.cos(miss)), [0.75, 0, 0.25])


def test_an_evaluation_set_does_the_weighing_for_a_loss_of_several_outputs():
    def normal(raw, y):
        return (raw[0] - y) ** 2 * jnp.exp(-raw[1]) + raw[1]

    model = jb.fit(X, Y, normal, n_outputs=2, eval_set=(NEW_X, NEW_Y), **QUICK)
    plain = jb.fit(X, Y, normal, n_outputs=2, eval_set=(NEW_X, NEW_Y), **QUICK | {"effort": "normal"})
    held_out = float(jax.vmap(normal)(model.predict_raw(NEW_X), NEW_Y).mean())
    assert model.history["valid"][-1] == pytest.approx(held_out, abs=1e-4)
    assert held_out < plain.history["valid"].min()


def test_a_learned_coefficient_is_averaged_with_the_scores(monkeypatch):
    class PartlyLinear(jb.Loss):
        slope: float = jb.learned(0.0)

        def __call__(self, raw, y):
            return (y[0] - raw - self.slope * y[1]) ** 2

    monkeypatch.setattr(ensemble, "_forward_selection", lambda values, singles, lead: singles.mean(0))
    year = 2000 + np.random.default_rng(0).normal(size=2500)
    model = jb.fit(X, np.stack([Y + year / 2, year], 1), PartlyLinear(), **QUICK)
    residuals = Y + year / 2 - model.predict(X) - model.loss.slope * year
    assert np.mean(residuals**2) == pytest.approx(model.history["train"][-1], rel=0.01)
    assert np.mean(residuals**2) < 0.15


def test_sparse_rows_give_the_model_of_their_dense_copy():
    rows = scipy.sparse.random_array((3000, 150), density=0.03, format="csr", rng=0)
    y = rows @ np.linspace(-1, 1, 150) + 0.05 * np.random.default_rng(0).normal(size=3000)
    model = jb.fit(rows, y, **QUICK)
    assert model.added is not None
    np.testing.assert_allclose(
        jb.fit(rows.toarray(), y, **QUICK).predict(rows), model.predict(rows.toarray()), atol=1e-5
    )
    explanation = model.explain(rows[:5])
    assert explanation.data.shape == explanation.values.shape == (5, 150 + len(model.added))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda model: model.to_treelite(), "Treelite"),
        (lambda model: model.predict(NEW_X, smooth=0.1), "Smooth prediction"),
        (lambda model: model.partial_dependence("a"), "Partial dependence without X"),
        (lambda _: jb.fit(X, Y, mesh=Mesh(np.array(jax.devices()[:1]), "rows"), **QUICK), "a mesh"),
        (lambda _: jb.fit(X, Y, callbacks=[print], checkpoint="unused", **QUICK), "callbacks or a checkpoint"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(model, call, name):
    with pytest.raises(ValueError, match='effort="high"') as refusal:
        call(model)
    assert name in str(refusal.value)
