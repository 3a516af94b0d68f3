"""Rows are predicted where they are. The CPU stands in for an accelerator, and programs are lowered for a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.kernels import native, routing
from jaxboost.prediction import predictor
from tests.compilations import compilations
from tests.forests import random_model, table, with_domain

X = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)


def in_float32(model):
    return model.replace(values=model.values.astype(np.float32))


@pytest.fixture
def accelerator(monkeypatch):
    def is_on_accelerator(values):
        return isinstance(values, jax.Array) and not isinstance(values, jax.core.Tracer)

    monkeypatch.setattr(predictor, "is_on_accelerator", is_on_accelerator)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.mark.skipif(native.library() is None, reason="needs the compiled library")
def test_host_rows_never_reach_the_device(accelerator):
    model = random_model(X, n_rounds=7, loss=jb.losses.Logistic())
    with compilations() as compiled:
        assert isinstance(model.predict(X), np.ndarray) and isinstance(model.apply(X), np.ndarray)
    assert not compiled


def test_device_rows_give_device_results(accelerator):
    frame, offset = table(times=False), np.float32([1, 2, 3])
    model = in_float32(with_domain(random_model(frame, 3, 3, directed=True, loss=jb.losses.Softmax(3))))
    rows = jb.Encoded(model.encode(frame).values.astype(np.float32))
    offset = np.tile(offset, (len(frame), 1))
    for call in (
        lambda rows: model.predict(rows, offset=offset.tolist()),
        lambda rows: model.predict_raw(rows, smooth=0.1),
        model.apply,
    ):
        found = call(jax.device_put(rows))
        assert isinstance(found, jax.Array)
        np.testing.assert_allclose(found, call(rows), rtol=1e-3, atol=1e-3)


def test_what_float32_would_blur_is_predicted_on_the_host(accelerator):
    precise, whole = random_model(X), jnp.asarray(X * 9, jnp.int32)
    assert precise.values.dtype == np.float64
    np.testing.assert_array_equal(precise.predict(jnp.asarray(X)), precise.predict(X), strict=True)
    assert isinstance(in_float32(precise).predict(whole), np.ndarray)


def test_bad_device_input_is_refused(accelerator):
    model, rows = in_float32(random_model(X)), jnp.asarray(X)
    for arguments, message in ({"smooth": 2}, "smooth must be"), ({"offset": [1]}, "offset has 1 rows"):
        with pytest.raises(ValueError, match=message):
            model.predict(rows, **arguments)
    with pytest.raises(ValueError, match="features"):
        model.predict(rows[:, :2])


def loops_that_ask(traced):
    """How many loops, lowered for a GPU, have a condition that reads every row's place."""
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return sum("stablehlo.reduce" in condition for condition in re.findall(r"(?s)cond \{(.*?)\} do \{", text))


def test_a_gpu_is_not_asked_whether_rows_have_reached_their_leaves():
    model = in_float32(random_model(X, n_rounds=100))
    on_device = predictor._compiled.trace(model, X, {}, method="predict", depth=model.forest.depth)
    assert loops_that_ask(on_device) == loops_that_ask(jax.jit(model.predict).trace(X)) == 0
    assert loops_that_ask(jax.jit(jb.Model.predict).trace(model, X)) == 1  # the trees' depth is not known


@pytest.mark.parametrize("knows_depth", [True, False])
def test_an_accelerators_loops_give_the_same_leaves_and_sums(monkeypatch, knows_depth):
    model = in_float32(random_model(X, n_rounds=35, n_leaves=150))
    forest, bins = model.forest, model.bin(X)
    assert forest.depth == model.nodes.depth.max() > routing._LEVELS_AT_ONCE
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, cpu, default: default(*arguments))
    depth = forest.depth if knows_depth else None
    leaves = jax.jit(lambda bins: routing.find_leaves.__wrapped__(bins, *forest.trees[:3], depth))(bins)
    np.testing.assert_array_equal(leaves, forest.leaves(bins))
    sums = jax.jit(lambda bins: routing.sum_trees.__wrapped__(bins, *forest.trees[:3], forest.values, depth))(bins)
    np.testing.assert_allclose(sums + forest.start[:, None], forest.sums(bins), atol=1e-5)
