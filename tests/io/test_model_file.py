import datetime
import decimal
import io
import json
import os
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxboost as jb
from tests.forests import random_model, reloaded, with_domain

ROWS = np.arange(120)
X = pd.DataFrame(
    {
        "größe <m>": np.where(ROWS % 7 == 0, np.nan, ROWS % 11),
        "kind": pd.Categorical(np.array(["a", "b", None], object)[ROWS % 3]),
        "when": pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(ROWS % 5, "D"),
        "id": 2**60 + ROWS % 2,
    }
)
Y = 1.0 + ROWS % 11 + ROWS % 3 + ROWS % 5 + ROWS % 2


class Scaled(jb.Loss):
    scale: float = jb.learned(1.0)
    power: int = 2

    def __call__(self, raw, y):
        return (raw - jnp.log(y)) ** self.power + (self.scale - 3) ** 2

    def predict(self, raw):
        return self.scale * jnp.exp(raw)


@pytest.fixture(scope="module")
def model():
    return jb.fit(X, Y, Scaled(), n_estimators=6, max_depth=3, eval_set=(X, Y))


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model"


def rewrite(path, header=None, **arrays):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["header.json"] = json.dumps(json.loads(members["header.json"]) | (header or {}))
    for name, change in arrays.items():
        np.save(stream := io.BytesIO(), change(np.load(io.BytesIO(members[f"{name}.npy"]))))
        members[f"{name}.npy"] = stream.getvalue()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_a_user_s_loss_is_detached_until_it_is_given(model, path):
    bare = jb.load(path)
    np.testing.assert_array_equal(bare.predict_raw(X), model.predict_raw(X))
    np.testing.assert_equal(bare.history, model.history)
    with pytest.raises(ValueError, match=r"inverse link of the loss Scaled.*loss=\.\.\."):
        bare.predict(X)
    bare.save(path)
    whole = jb.load(path, loss=Scaled(power=4))
    assert (whole.loss.scale, whole.loss.power) == (model.loss.scale, 2) and model.loss.scale == pytest.approx(3)
    np.testing.assert_array_equal(whole.predict(X), model.predict(X))
    with pytest.raises(TypeError, match="lacks its predict"):
        jb.load(path, loss=lambda raw, y: raw)


def test_format_version_1_still_opens():
    model = jb.load(Path(__file__).with_name("version_1.jaxboost"))
    assert isinstance(model.loss, jb.losses.Huber) and model.feature_names == list(X)
    assert np.abs(model.predict(X) - Y).mean() < 0.5
    assert 0.1 < model.loss.delta < 1 and model.settings["max_depth"] == 3 and len(model.history["train"]) == 25
    assert model.classes is None and model.constraints == {} and model.forest.weight is None


def test_directions_weights_domain_and_bounds_are_saved(tmp_path):
    model = with_domain(random_model(X, 3, 3, directed=True)).replace(bounds=np.array([[0, 0, 3], [2, np.inf, 4]]))
    loaded = reloaded(model, tmp_path)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_array_equal(loaded.explain(X).values, model.explain(X).values)
    assert loaded.predict(X)[:, 0].max() == 2 < loaded.predict_raw(X)[:, 0].max()


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "größe <b>"]),
        np.array(["1", "x\0"], object),
        np.array([b"\xff", b"ab"]),
        np.array([False, True]),
        np.array([7, 2**64 - 1], np.uint64),
        np.array([-1, 3], np.float32),
        np.array(["2020-01-01", "2021-02-03T00:00:00.000000001"], "M8[ns]"),
        np.array([1, 2], "m8[D]"),
        np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
        np.array([datetime.time(1, 2), datetime.time(3, 4)]),
        np.array([datetime.timedelta(-1, 2, 3), pd.Timedelta("1h")]),
        np.array(pd.date_range("2020", periods=2, tz="Asia/Tokyo").tolist()),
        np.array([decimal.Decimal("0.10"), 2**70]),
    ],
    ids=str,
)
def test_classes_are_saved_and_pass_through_jit(labels, tmp_path):
    model = random_model(X[["id"]], n_rounds=1).replace(classes=labels)
    loaded = reloaded(model, tmp_path)
    assert loaded.classes.dtype == labels.dtype and loaded.classes.tolist() == labels.tolist()
    assert jax.eval_shape(lambda model: model, model).classes.tolist() == labels.tolist()


def test_labels_of_other_types_are_saved_as_text(tmp_path):
    model = random_model(X[["id"]], n_rounds=1).replace(classes=np.array([pd.Interval(0, 1), pd.Interval(1, 2)]))
    assert reloaded(model, tmp_path).classes.tolist() == ["(0, 1]", "(1, 2]"]


@pytest.mark.parametrize("signs", [[1, 0, [0, -1, 1], 0], {0: np.int32(1), 2: np.array([0, -1, 1])}])
def test_constraints_are_saved_and_pass_through_jit(signs, tmp_path):
    constraints = {"monotone_constraints": signs, "interaction_constraints": ((0, 3), (1,))}
    model = jax.jit(lambda model: model)(random_model(X, 3, 3).replace(constraints=constraints))
    expected = {"monotone_constraints": [1, 0, [0, -1, 1], 0], "interaction_constraints": [[0, 3], [1]]}
    assert reloaded(model, tmp_path).constraints == expected
    assert jax.tree.structure(model) != jax.tree.structure(model.replace(constraints={}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"header": {"version": 3}}, "newer"),
        ({"header": {"format": "other"}}, "not a jaxboost model"),
        ({"header": {"names": ["a"]}}, "names"),
        ({"header": {"link": "eval"}}, "link"),
        ({"header": {"features": [{"kind": "number"}] * 4}}, "inconsistent"),
        ({"header": {"classes": {"dtype": "U999999999", "labels": ["a"]}}}, "inconsistent"),
        ({"header": {"classes": {"dtype": "O", "labels": [{"decimal": "x"}]}}}, "inconsistent"),
        ({"header": {"constraints": {"monotone_constraints": [2, 0, 0, 0]}}}, "monotone"),
        ({"header": {"constraints": {"interaction_constraints": [[4]]}}}, "interaction"),
        ({"header": {"constraints": {"n_estimators": 1}}}, "constraints"),
        ({"column": lambda a: a + 1000}, "column"),
        ({"children": lambda a: np.minimum(a, 0)}, "links"),
        ({"children": lambda a: a * 1000}, "links"),
        ({"children": lambda a: np.where(a == 2, 1, a)}, "links"),
        ({"left_bins": lambda a: a[..., :8]}, "left_bins"),
        ({"values": lambda a: a * np.nan}, "leaf value"),
        ({"start": lambda a: a.astype(object)}, "not plain numbers"),
        ({"edges/0": lambda a: a[::-1]}, "edges"),
    ],
)
def test_wrong_files_are_refused(path, changes, message):
    rewrite(path, **changes)
    with pytest.raises(ValueError, match=message):
        jb.load(path)


def test_damage_is_refused_or_harmless(model, path):
    content, random = path.read_bytes(), np.random.default_rng(0)
    for size in [0, *random.integers(1, len(content), 30)]:
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated"):
            jb.load(path)
    for place in random.integers(0, len(content), 400):
        path.write_bytes(content[:place] + bytes([content[place] ^ random.integers(1, 256)]) + content[place + 1 :])
        try:
            loaded = jb.load(path)
        except ValueError:
            continue
        np.testing.assert_array_equal(loaded.predict_raw(X), model.predict_raw(X))


def test_a_failed_save_leaves_the_old_file(model, path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        model.first_rounds(1).save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_model_with_no_rounds_is_saved(model, path):
    model.first_rounds(0).save(path)
    np.testing.assert_array_equal(jb.load(path).predict_raw(X), np.full(120, model.start[0]))


def test_a_wide_model_s_edges_are_packed(tmp_path):
    X = np.random.default_rng(0).integers(4, size=(40, 2100))
    X[:, 1], X[:, 2] = X[:, 1] + 2**60, 0  # integer edges, and none
    model = jb.fit(X, X[:, 0] + X[:, 1] % 4, categorical_features=[3], n_estimators=3)
    model.save(tmp_path / "wide")
    with np.load(tmp_path / "wide") as arrays:
        assert [name for name in arrays if name.startswith("edge")] == ["edges/1", "edges", "edge_counts"]
    assert jb.load(tmp_path / "wide").binner == model.binner
