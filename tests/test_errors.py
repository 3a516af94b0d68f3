"""Bad input is named before training, and a failure during training names the round and a row."""

import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxboost as jb

X = np.random.default_rng(0).normal(size=(60, 2))
Y = X[:, 0] + 3
AT_ROW_7 = np.arange(60) == 7


class Unweighted(jb.BatchLoss):
    def __call__(self, raw, y, weight):
        return jnp.mean((raw - y) ** 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y[1:]}, "y has 59 rows, but X has 60"),
        ({"y": {"a": Y, "b": Y[1:]}}, r"y\['b'\] has 59 rows"),
        ({"y": None}, "y is None"),
        ({"y": np.where(AT_ROW_7, np.nan, Y)}, "y is missing .* row 7"),
        ({"y": pd.Series(Y, dtype="Float64").mask(AT_ROW_7)}, "y is missing .* row 7"),
        ({"y": ["a"] * 60}, "Classifier"),
        ({"X": X[:0], "y": Y[:0]}, "X is empty"),
        ({"X": X[:, 0]}, "Reshape"),
        ({"X": pd.Series(X[:, 0])}, "to_frame"),
        ({"X": {"a": X[:, 0]}}, "Make a frame"),
        ({"X": X * 1j}, "Complex"),
        ({"X": pd.DataFrame(X, columns=["a", "a"])}, "'a'"),
        ({"X": np.broadcast_to(0.0, (2**30, 100))}, "Cells in X.*past the limit"),
        ({"sample_weight": np.where(AT_ROW_7, -1, 1)}, "sample_weight .* row 7"),
        ({"sample_weight": np.zeros(60)}, "zero in every row"),
        ({"offset": np.where(AT_ROW_7, np.inf, 0)}, "offset .* row 7"),
        ({"offset": np.zeros((60, 3))}, "offset has 3 columns"),
        ({"group": [30, 30]}, "group sizes"),
        ({"eval_set": (X, {"y": Y})}, r"eval_set\[0\] .*must have the same kind of y"),
        ({"eval_set": (X[:, :1], Y)}, "1 features"),
        ({"lerning_rate": 0.1}, "Did you mean 'learning_rate'"),
        ({"num_leaves": 8}, "Did you mean 'max_leaves'"),
        ({"learning_rate": 0}, "learning_rate must be a number above 0"),
        ({"subsample": np.nan}, "subsample"),
        ({"n_estimators": 10.5}, "n_estimators must be an integer"),
        ({"max_depth": 40}, "max_depth: 40 is past the limit of 16"),
        ({"max_depth": None, "max_leaves": None}, "both None"),
        ({"max_bin": 1000}, "max_bin"),
        ({"n_outputs": 10**6}, "n_outputs"),
        ({"leaf_solver": "adam"}, "leaf_solver"),
        ({"loss": "mae"}, "loss must be a JAX function"),
        ({"loss": jb.losses.Huber}, r"write Huber\(\)"),
        ({"loss": lambda y_true, y_pred: y_pred - y_true}, "score first"),
        ({"metrics": [0.5]}, "metric must be a JAX function"),
        ({"y": pd.DataFrame({"a": Y, "b": Y}), "loss": lambda raw, y: raw - y["a"]}, "dict of columns"),
        ({"loss": lambda raw, y: np.abs(raw - y)}, "uses NumPy"),
        ({"loss": lambda raw, y: math.exp(raw)}, "needs a Python value"),
        ({"loss": lambda raw, y: raw if raw > y else y}, "jnp.where"),
        ({"loss": lambda raw, y: (raw - y, 1.0)}, "Do not return derivatives"),
        ({"loss": lambda raw, y: (raw - y) ** 2, "n_outputs": 2}, r"returned shape \(2,\)"),
        ({"loss": lambda raw, y: raw[0] - y}, "pass n_outputs"),
        ({"loss": jb.losses.LambdaRank(), "y": AT_ROW_7 * 1}, "needs group="),
        ({"loss": Unweighted()}, "ignores its weight"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.fit(**{"X": X, "y": Y} | changes)


@pytest.mark.parametrize("call", [jb.fit, jb.cross_validate])
def test_too_many_leaves_for_the_columns_are_refused_before_binning(call, monkeypatch):
    monkeypatch.setattr(jb.Dataset, "__init__", None)
    with pytest.raises(ValueError, match="Leaves times binned columns: 16,384,000"):
        call(np.broadcast_to(0.0, (5000, 4000)), np.zeros(5000), max_depth=12)


def test_a_loss_that_is_not_finite_names_the_round_and_the_user_s_row():
    y, weight = {"y": np.where(AT_ROW_7, np.nan, Y)}, np.arange(60) > 2
    with pytest.raises(ValueError, match=r"loss is not finite in round 1, in 1 rows such as row 7"):
        jb.fit(X, y, lambda raw, y: (raw - y["y"]) ** 2, sample_weight=weight, n_estimators=5)


def test_a_gradient_that_fails_later_names_that_round():
    def trap(raw, y):
        return (raw - y) ** 2 + jnp.where(raw < 9, 0, jnp.sqrt(4 - raw))

    first = next(
        i for i, raw in enumerate(jb.fit(X, Y, n_estimators=30, learning_rate=0.1).staged_predict(X)) if raw.max() > 4
    )
    with pytest.raises(
        ValueError, match=f"not finite in round {first + 1},|gradient .* not finite in round {first + 2},"
    ):
        jb.fit(X, Y, trap, n_estimators=30, learning_rate=0.1, leaf_solver="newton")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"X": X * 0}, "every feature is constant"),
        ({"y": Y * 0}, "gradient is zero"),
        ({"min_samples_leaf": 40}, "two leaves"),
    ],
)
def test_learning_nothing_is_a_warning_with_the_cause(changes, cause):
    with pytest.warns(UserWarning, match=f"learned nothing.*{cause}"):
        jb.fit(**{"X": X, "y": Y, "n_estimators": 30} | changes)


def test_features_that_cannot_predict_the_target_are_a_warning():
    alternating = np.arange(200.0)[:, None], np.arange(200) % 2 * 1.0  # a row's neighbours always mislead
    with pytest.warns(UserWarning, match="next to nothing.*held-out rows"):
        jb.fit(*alternating)
