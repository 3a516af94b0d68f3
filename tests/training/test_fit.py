"""What fit adds to the core: evaluation sets, metrics, stopping, callbacks, continuing and progress."""

import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.training import monitor
from tests.training import cases

X, Y, WEIGHT = cases.table(500)
TRAIN, FIRST, LAST = (np.arange(500) % 5 >= 2), (np.arange(500) % 5 == 0), (np.arange(500) % 5 == 1)
OFFSET = X["late"].to_numpy() / 2


def absolute(raw, y):
    return jnp.abs(raw - y)


def rows(chosen):
    return jb.EvalSet(X[chosen], Y[chosen], WEIGHT[chosen], OFFSET[chosen])


def fit(**options):
    """One shape of problem, so that it compiles once."""
    given = {"eval_set": [rows(FIRST), rows(LAST)], "metrics": [absolute], "loss": cases.Squared(), "n_estimators": 30}
    settings = {"learning_rate": 0.6, "max_depth": 3, "min_samples_leaf": 2, "subsample": 0.8, "leaf_solver": "newton"}
    return jb.fit(**rows(TRAIN)._asdict() | given | settings | options)


@pytest.fixture(scope="module")
def full():
    return fit()


def test_history_holds_each_set_s_weighted_loss_and_metrics(full):
    for name, chosen in {"train": TRAIN, "valid": FIRST, "valid_2": LAST}.items():
        errors = np.array(list(full.staged_predict_raw(X[chosen], offset=OFFSET[chosen]))) - Y[chosen]
        for suffix, values in {"": errors**2, "_absolute": abs(errors)}.items():
            np.testing.assert_allclose(full.history[name + suffix], np.average(values, 1, WEIGHT[chosen]), rtol=1e-4)


def test_evaluation_sets_are_never_trained_on(full):
    other = fit(eval_set=[rows(LAST), rows(FIRST)._replace(y=-Y[FIRST])])
    np.testing.assert_array_equal(other.predict(X), full.predict(X))


@pytest.mark.parametrize("stop_on", [None, "absolute"])
@pytest.mark.parametrize("patience", [1, 4])
def test_early_stopping_keeps_the_best_round_of_the_last_set(full, stop_on, patience):
    curve = full.history["valid_2" + (f"_{stop_on}" if stop_on else "")]
    best = next(i for i in range(30) if curve[i] == curve[: i + 1 + patience].min()) + 1
    model = fit(early_stopping_rounds=patience, stop_on=stop_on)
    assert model.n_rounds == best < 30 - patience
    np.testing.assert_array_equal(model.predict(X), full.first_rounds(best).predict(X))
    assert {len(values) for values in model.history.values()} == {best}


def test_without_an_evaluation_set_rounds_are_chosen_and_then_all_rows_are_used():
    model = fit(eval_set=None, early_stopping_rounds=3, stop_on="absolute")
    assert 1 < model.n_rounds == np.argmin(model.history["held_out_absolute"]) + 1 < 30
    np.testing.assert_array_equal(model.predict(X), fit(eval_set=None, n_estimators=model.n_rounds).predict(X))
    longer = fit(eval_set=None, early_stopping_rounds=3, stop_on="absolute", init_model=model)
    assert {len(values) for values in longer.history.values()} == {longer.n_rounds}
    np.testing.assert_array_equal(
        longer.history["held_out_absolute"][: model.n_rounds], model.history["held_out_absolute"]
    )


def test_callbacks_see_every_round_and_can_stop_the_fit(full):
    seen = []
    model = fit(callbacks=[lambda progress: progress.round == 5, seen.append])
    assert [progress.round for progress in seen] == [1, 2, 3, 4, 5] and model.n_rounds == 5
    assert seen[2].losses == {name: values[2] for name, values in full.history.items()}
    np.testing.assert_array_equal(seen[2].model().predict(X), full.first_rounds(3).predict(X))


def test_continuing_a_model_is_like_not_having_stopped(full):
    model = fit(init_model=fit(n_estimators=4), n_estimators=3, loss=None)
    np.testing.assert_allclose(model.predict(X), full.first_rounds(7).predict(X), atol=1e-4)
    np.testing.assert_allclose(model.history["valid"], full.history["valid"][:7], rtol=1e-4)


def test_continuing_keeps_the_link_and_an_empty_model_can_be_continued(full):
    model = fit(init_model=fit(n_estimators=0).replace(link="sigmoid"), n_estimators=2)
    np.testing.assert_allclose(model.predict(X), 1 / (1 + np.exp(-full.first_rounds(2).predict(X))), atol=1e-5)


def test_a_schedule_counts_rounds_from_the_start_of_the_model(full):
    def rate(round):
        return jnp.where(round < 2, 0.6, 0.15)

    model = fit(learning_rate=rate, n_estimators=3)
    np.testing.assert_allclose(model.values[:, 0], full.values[:3, 0] * [[1], [1], [0.25]], atol=1e-5)
    continued = fit(learning_rate=rate, n_estimators=1, init_model=model.first_rounds(2))
    np.testing.assert_allclose(continued.predict(X), model.predict(X), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stop_on": "gini", "early_stopping_rounds": 2}, ValueError, "must name one of the metrics"),
        ({"stop_on": "absolute"}, ValueError, "no effect unless early_stopping_rounds"),
        ({"early_stopping_rounds": True}, ValueError, "positive integer"),
        ({"metrics": [absolute, absolute]}, ValueError, "same name"),
        ({"callbacks": ["log"]}, TypeError, "list of functions"),
        ({"init_model": "model.zip"}, TypeError, "must be a Model"),
        ({"checkpoint": True}, TypeError, "path of a file"),
        ({"eval_set": (X, Y)}, ValueError, "same kind of offset"),
        ({"eval_set": [X, Y]}, TypeError, "must be a tuple"),
        ({"eval_set": rows(FIRST)._replace(X=X[FIRST].iloc[:, 1:])}, ValueError, "lacks columns"),
        ({"X": jb.Dataset(X, Y)}, ValueError, "already holds y"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        fit(**options)


def test_a_model_cannot_be_continued_with_other_outputs(full):
    with pytest.raises(ValueError, match="init_model has 1 outputs, but this fit has 2"):
        fit(init_model=full, n_outputs=2, loss=lambda raw, y: ((raw - y) ** 2).sum(), metrics=None)


def test_the_bar_shows_when_asked_for(capsys):
    fit(verbose=True)
    shown = capsys.readouterr()
    assert "30/30" in shown.err and "valid_2_absolute=" in shown.err and not shown.out


@pytest.mark.parametrize(
    ("notebook", "long", "verbose", "shown"),
    [(True, True, None, True), (True, False, None, False), (False, True, None, False), (True, True, False, False)],
)
def test_unasked_the_bar_shows_only_for_long_fits_that_someone_watches(
    notebook, long, verbose, shown, capsys, monkeypatch
):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    if notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", type(sys)("ipykernel"))
    monkeypatch.setattr(monitor, "_QUIET_SECONDS", 0 if long else 1e6)
    fit(verbose=verbose)
    output = capsys.readouterr()
    assert ("boosting" in output.out) == shown and not output.err


def test_an_evaluation_set_slows_an_output_that_overfits():
    random = np.random.default_rng(0)
    X = random.uniform(size=(1600, 5))
    y = 10 * np.sin(3 * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 5 * X[:, 3] + 0.3 * random.normal(size=1600)

    def normal(raw, y):
        return (raw[0] - y) ** 2 * jnp.exp(-2 * raw[1]) / 2 + raw[1]

    paced, unpaced = (
        jb.fit(X[:800], y[:800], normal, n_outputs=2, eval_set=(X[800:], y[800:]), learning_rate=rate).history["valid"]
        for rate in ("auto", 0.05)
    )
    assert paced[-1] < unpaced[-1] - 0.1


def test_the_pilot_lowers_the_penalty_on_categories_only_if_they_tell_something():
    random = np.random.default_rng(0)
    X = random.integers(40, size=(6000, 3))
    of_pairs, of_a_number = random.normal(size=(40, 40))[X[:, 0], X[:, 1]], np.sin(X[:, 2] / 4)
    chosen = [
        jb.fit(X, y + random.normal(size=6000), categorical_features=[0, 1]).settings["category_penalty"]
        for y in (of_pairs, of_a_number)
    ]
    assert chosen == [0.25, 1]
    assert jb.fit(X, of_pairs, categorical_features=[0, 1], category_penalty=2).settings["category_penalty"] == 2


def test_the_pilot_may_take_random_cuts_for_classes_that_are_cleanly_apart():
    def fitted(seed):
        random = np.random.default_rng(seed)
        cluster = random.integers(60, size=5000)
        X = random.normal(size=(60, 12))[cluster] + 0.3 * random.normal(size=(5000, 12))
        return jb.fit(X, cluster % 3, jb.losses.Softmax())

    assert any(fitted(seed).settings["max_cuts"] == 1 for seed in range(8))
