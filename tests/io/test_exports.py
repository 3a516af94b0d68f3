import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx.reference
import onnxruntime
import pandas as pd
import pytest
import treelite

import jaxboost as jb
from tests import links
from tests.forests import KINDS, WRAPPERS, Linked, odd_rows, random_model, reloaded, table, with_domain


def run_onnx(proto, **inputs):
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


def through_onnx(model, matrix, **options):
    return next(iter(run_onnx(model.to_onnx(dtype=matrix.dtype, **options), X=matrix).values()))


def through_treelite(model, matrix, **options):
    exported = treelite.Model.deserialize_bytes(model.to_treelite(dtype=matrix.dtype, **options).serialize_bytes())
    return treelite.gtil.predict(exported, matrix, nthread=1).squeeze()


both = pytest.mark.parametrize("through", [through_treelite, through_onnx])
dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
assert_close = functools.partial(np.testing.assert_allclose, strict=False)
TOLERANCE = {np.float32: 2e-5, np.float64: 1e-12}
# Older runtimes copy a subtree for each level in its split's set, so large sets would exhaust the memory.
TAKES_LARGE_SETS = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 23)
NUMBERS = np.random.default_rng(0).normal(size=(200, 3))


@both
@dtypes
@pytest.mark.parametrize("kind", KINDS)
def test_missing_infinite_and_unseen_values(through, dtype, kind):
    X = table(times=dtype is np.float64)
    X = X if TAKES_LARGE_SETS else X.assign(town=X["town"].str[:6])
    model, rows = random_model(X, *KINDS[kind], n_rounds=12), pd.concat([odd_rows(X), X])
    assert_close(
        through(model, model.encode(rows).values.astype(dtype)), model.predict_raw(rows), atol=TOLERANCE[dtype]
    )


@both
@dtypes
def test_one_float_step_from_every_threshold(through, dtype):
    X = np.c_[NUMBERS[:, :2] * [1, 1e20], np.resize([-1.0, 1.0], 200), np.resize([-np.inf, 0, np.inf], 200)]
    X = X.astype(dtype)
    model = random_model(X, n_rounds=40)
    with np.errstate(over="ignore"):
        edges = np.stack([np.resize(feature.edges, 200) for feature in model.binner.features], 1).astype(dtype)
    rows = np.concatenate([np.nextafter(edges, dtype(-np.inf)), edges, np.nextafter(edges, dtype(np.inf)), X])
    assert (model.predict_raw(rows[:200]) != model.predict_raw(rows[400:600])).any()
    assert_close(through(model, rows), model.predict_raw(rows), atol=TOLERANCE[dtype])


@both
def test_integer_categories_go_in_as_they_are(through):
    X = np.c_[NUMBERS[:, 0], np.resize([9, 2, 0, 500, np.nan], 200)]
    model, rows = random_model(X, categorical=[1]), np.r_[X, [[0, 3], [0, 1], [0, -1], [0, 1e6]]]
    assert_close(through(model, rows), model.predict_raw(rows), atol=1e-12)
    with pytest.warns(UserWarning, match="takes their codes"):
        through(random_model(X - 5, categorical=[1]), rows)


@both
@pytest.mark.skipif(not TAKES_LARGE_SETS, reason="needs ONNX Runtime 1.23")
def test_deep_trees_of_large_sets(through):
    X = table()[["town"]]
    model = random_model(X, n_rounds=3, n_leaves=64)
    assert_close(through(model, model.encode(X).values), model.predict_raw(X), atol=1e-12)


@both
@pytest.mark.parametrize("kind", KINDS)
def test_no_rounds(through, kind):
    model = random_model(NUMBERS, *KINDS[kind]).first_rounds(0)
    assert_close(through(model, NUMBERS), model.predict_raw(NUMBERS))


def test_the_record_of_features_is_enough_to_encode():
    model, rows = random_model(table()), odd_rows(table())
    features = json.loads({entry.key: entry.value for entry in model.to_onnx().metadata_props}["features"])
    assert model.to_treelite().attributes["features"] == features
    for feature, expected in zip(features, model.encode(rows).values.T, strict=True):
        column = rows[feature["name"]]
        if feature["kind"] == "category":
            values = column.map(dict(zip(feature["levels"], feature["codes"], strict=True))).fillna(-1)
        else:
            values = column.to_numpy(feature["dtype"]).view(np.int64) if feature["kind"] == "time" else column
        np.testing.assert_array_equal(np.where(column.isna(), np.nan, values), expected)


@both
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("one output", {"link": "sigmoid"}),
        ("one output", {"loss": jb.losses.Exponential()}),
        ("one output", {"loss": jb.losses.Hinge()}),
        ("one output", {"loss": Linked(lambda raw: 1 / (1 + jnp.exp(-raw)))}),
        ("one output", {"loss": Linked(jax.nn.softplus)}),
        ("a tree each", {"loss": jb.losses.Softmax(3)}),
        ("shared trees", {"link": "softmax"}),
        ("a tree each", {"loss": Linked(jax.nn.sigmoid)}),
        ("shared trees", {"loss": Linked(jnp.exp)}),
    ],
)
def test_common_links(through, kind, changes):
    model = random_model(NUMBERS, *KINDS[kind]).replace(**changes)
    assert_close(through(model, NUMBERS), model.predict(NUMBERS), rtol=1e-6)
    assert_close(through(model, NUMBERS, link=False), model.predict_raw(NUMBERS), atol=1e-12)


@pytest.mark.parametrize("name", sorted(set(jb.losses.__all__) - WRAPPERS))
def test_every_shipped_link(name):
    loss = getattr(jb.losses, name)()
    loss = loss.prepare(np.arange(4)) if name in ("Softmax", "Ordinal") else loss
    model = random_model(NUMBERS, getattr(loss, "n_outputs", None) or 1, n_rounds=2, loss=loss)
    expected = model.predict(NUMBERS)
    in_float32 = any(np.asarray(leaf).dtype == np.float32 for leaf in jax.tree.leaves(loss))
    assert_close(through_onnx(model, NUMBERS), expected, rtol=1e-6 if in_float32 else 1e-9)
    try:
        assert_close(through_treelite(model, NUMBERS), expected, rtol=1e-6)
    except ValueError as error:
        assert "Treelite cannot express" in str(error) and model.inverse_link is not None


@dtypes
def test_onnx_links_the_sums_into_a_domain_before_the_offset(dtype):
    model = with_domain(random_model(NUMBERS, 3, 3, directed=True, loss=Linked(jnp.tanh)))
    rows, offset = NUMBERS.astype(dtype), np.resize([0.5, -1], (200, 3)).astype(dtype)
    found = run_onnx(model.to_onnx(dtype=dtype, offset=True), X=rows, offset=offset)
    close = functools.partial(assert_close, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])
    close(found["raw"], model.predict_raw(rows, offset=offset))
    close(found["prediction"], model.predict(rows, offset=offset))


@both
@pytest.mark.parametrize("edges", [(0, np.inf), (0, 1)])
@pytest.mark.parametrize("link", [True, False])
def test_domains_that_both_can_express(through, edges, link):
    model = with_domain(random_model(NUMBERS), np.c_[list(edges)])
    assert_close(through(model, NUMBERS, link=link), model.predict_raw(NUMBERS), rtol=1e-6)


def test_the_bounds_of_an_older_model_are_exported_or_refused(tmp_path):
    model = reloaded(random_model(NUMBERS).replace(bounds=np.array([[-1], [np.inf]])), tmp_path)
    raw = model.predict_raw(NUMBERS)
    assert raw.min() < -1
    assert_close(through_onnx(model, NUMBERS), np.maximum(raw, -1), atol=1e-12)
    assert_close(jax.jit(model.predict)(NUMBERS), np.maximum(raw, -1), atol=1e-5)
    with pytest.raises(ValueError, match=r"model\.bounds.*link=False"):
        model.to_treelite()


def test_treelite_refuses_other_domains():
    for link in (True, False):
        with pytest.raises(ValueError, match=r"Treelite cannot express.*domain of the loss Squared.*to_onnx"):
            with_domain(random_model(NUMBERS), [[-1], [np.inf]]).to_treelite(link=link)


@dtypes
def test_onnx_translates_a_link_of_many_parts(dtype):
    model, rows = random_model(NUMBERS, 3, 3, loss=Linked(links.many_parts)), NUMBERS.astype(dtype)
    offset = np.resize([0.5, -1], (200, 3)).astype(dtype)
    found = run_onnx(model.to_onnx(dtype=dtype, offset=True), X=rows, offset=offset)
    expected = model.predict(rows, offset=offset)
    expected["pair_0"], expected["pair_1"] = expected.pop("pair")
    assert set(found) == {"raw", *(f"prediction_{name}" for name in expected)}
    for name, values in expected.items():
        assert found[f"prediction_{name}"].shape == values.shape
        assert_close(found[f"prediction_{name}"], values, rtol=100 * TOLERANCE[dtype], atol=TOLERANCE[dtype])


@dtypes
@pytest.mark.parametrize("link", links.IN_ONNX[1:])
def test_onnx_translates_booleans_integers_and_rounding(link, dtype):
    model, rows = random_model(NUMBERS, 3, 3, loss=Linked(link)), NUMBERS.astype(dtype)
    found = run_onnx(model.to_onnx(dtype=dtype), X=rows)
    for index, values in enumerate(model.apply_link(found["raw"])):
        assert_close(found[f"prediction_{index}"], values, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])
        assert values.dtype.kind == "f" or found[f"prediction_{index}"].dtype == values.dtype


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_rounds", [0, 4])
def test_onnx_s_reference_evaluator_agrees(kind, n_rounds):
    model, rows = random_model(table(), *KINDS[kind]).first_rounds(n_rounds), odd_rows(table())
    model = model.replace(link="sigmoid")
    found = onnx.reference.ReferenceEvaluator(model.to_onnx()).run(None, {"X": model.encode(rows).values})
    assert_close(found, [model.predict(rows), model.predict_raw(rows)], atol=1e-12)


@dtypes
def test_treelite_s_json_has_no_infinite_thresholds(dtype):
    X = np.random.default_rng(0).choice([-np.inf, np.finfo(dtype).min, 0, 1, np.inf, np.nan], (200, 2)).astype(dtype)
    model = random_model(X, n_rounds=20)
    assert "is not missing" in set(model.trees_to_dataframe()["condition"])
    assert len(json.loads(model.to_treelite(dtype=dtype).dump_as_json())["trees"]) == 20
    assert_close(through_treelite(model, X), model.predict_raw(X), atol=TOLERANCE[dtype])


def test_links_that_cannot_be_expressed_are_refused():
    for link in (lambda raw: jnp.exp(jnp.minimum(raw, 5)), lambda raw: 2 * raw, lambda raw: {"mean": raw}):
        with pytest.raises(ValueError, match=r"Treelite cannot express.*link=False"):
            random_model(NUMBERS, loss=Linked(link)).to_treelite()
    with pytest.raises(ValueError, match=r"'lgamma'.*link=False"):
        random_model(NUMBERS, loss=Linked(jax.lax.lgamma)).to_onnx()


@both
def test_a_loaded_model_without_its_loss(through, tmp_path):
    model = random_model(NUMBERS, loss=Linked(jnp.exp))
    with pytest.raises(ValueError, match=r"jaxboost\.load.*link=False"):
        through(reloaded(model, tmp_path), NUMBERS)
    assert_close(through(reloaded(model, tmp_path), NUMBERS, link=False), model.predict_raw(NUMBERS), atol=1e-12)
    classifier = model.replace(loss=jb.loss.as_loss(lambda raw, y: raw * y), link="sigmoid")
    assert_close(through(reloaded(classifier, tmp_path), NUMBERS), classifier.predict(NUMBERS), rtol=1e-6)


@pytest.mark.parametrize("method", ["to_treelite", "to_onnx"])
@pytest.mark.parametrize(
    ("column", "dtype", "message"),
    [
        (2**60 + np.arange(50), "float64", "'it' holds integers past"),
        (
            np.datetime64("2020-01-01", "ns") + np.arange(50).astype("m8[ns]"),
            "float64",
            "'it' holds times in nanoseconds",
        ),
        (np.arange("2020-01", "2020-03", dtype="M8[D]"), "float32", "'it' has values that float32 cannot"),
        (20240100 + np.arange(50), "float32", "'it' has values that float32 cannot"),
        (np.arange(50), "float16", "dtype must be"),
    ],
)
def test_precision_that_would_be_lost_is_refused(method, column, dtype, message):
    with pytest.raises(ValueError, match=message):
        getattr(random_model(pd.DataFrame({"it": column})), method)(dtype=dtype)
