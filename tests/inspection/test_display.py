"""Importances, the frame of trees and the HTML summary."""

from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from tests.forests import KINDS, Linked, odd_rows, random_model, reloaded, table


def test_importances_follow_friedman():
    model = random_model(table(), 3, 3)
    gain, splits, trees = np.zeros((3, 6)), np.zeros(6), model.trees
    for at in np.ndindex(trees.column.shape):
        if trees.children[at][0] != trees.children[at][1]:
            gain[at[1], model.binner.source[trees.column[at]]] += trees.gain[at]
            splits[model.binner.source[trees.column[at]]] += 1
    influence = np.sqrt(gain / model.n_rounds)
    np.testing.assert_allclose(model.importances(), 100 * influence.mean(0) / influence.mean(0).max())
    np.testing.assert_allclose(model.importances(output=2), 100 * influence[2] / influence[2].max())
    np.testing.assert_allclose(model.importances("gain"), gain.sum(0) / gain.sum())
    np.testing.assert_array_equal(model.importances("splits"), splits)
    assert not model.first_rounds(0).importances().any()
    with pytest.raises(ValueError, match="kind"):
        model.importances("weight")
    with pytest.raises(ValueError, match="share their trees"):
        random_model(table(), 3, 1).importances(output=0)


def test_a_directed_tree_counts_for_the_outputs_that_it_moves_in_any_units():
    model = random_model(table(), 3, 3)

    def directed(matrix):
        return model.replace(forest=model.forest.replace(directions=np.tile(matrix, (model.n_rounds, 1, 1))))

    swapped = directed(np.eye(3)[[2, 0, 1]] * -4)
    for kind in ("influence", "gain", "splits"):
        np.testing.assert_allclose(swapped.importances(kind, output=0), model.importances(kind, output=2))
    mixing = np.tril(np.ones((3, 3)))
    mixed, rescaled = directed(mixing), directed(mixing * [[1e6], [1], [1e-3]])
    np.testing.assert_allclose(mixed.importances(output=1), rescaled.importances(output=1))
    np.testing.assert_allclose(mixed.importances("gain"), model.importances("gain"))
    np.testing.assert_array_equal(mixed.importances("splits"), model.importances("splits"))


@pytest.mark.parametrize("kind", KINDS)
def test_the_frame_alone_is_enough_to_predict(kind):
    model, rows = random_model(table(False), *KINDS[kind]), odd_rows(table(False)).iloc[:36]
    frame = model.trees_to_dataframe()
    raw = np.tile(model.start, (len(rows), 1))
    for _, tree in frame.groupby([name for name in ("round", "output") if name in frame]):
        tree = tree.to_dict("records")
        assert tree[0]["count"] == len(table())
        for index, row in enumerate(rows.to_dict("records")):
            node = tree[0]
            while node["leaf"] < 0:
                value = row[node["feature"]]
                if pd.isna(value):
                    way = "missing"
                elif node["categories"] is None:
                    way = "yes" if value <= node["threshold"] else "no"
                else:
                    way = "yes" if str(value).removesuffix(".0") in node["categories"] else "no"
                node = tree[node[way]]
            if "value_0" in node:
                raw[index] += [node[f"value_{output}"] for output in range(3)]
            else:
                raw[index, node.get("output", 0)] += node["value"]
    np.testing.assert_allclose(raw.squeeze(), model.predict_raw(rows), atol=1e-12)


@pytest.mark.parametrize("backend", ["polars", "pyarrow"])
def test_other_frames(backend):
    pytest.importorskip(backend)
    model = random_model(table())
    assert model.trees_to_dataframe(backend).shape == model.trees_to_dataframe().shape
    assert len(model.first_rounds(0).trees_to_dataframe(backend)) == 0


def test_conditions_keep_the_digits_that_matter():
    model = random_model(20240100.0 + np.arange(30)[:, None])
    conditions = [text for text in model.trees_to_dataframe()["condition"].dropna() if "≤" in text]
    assert conditions and all(text.startswith("≤ 202401") and ".5" in text for text in conditions)


def parsed(html):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(html)
    return tags, texts


def test_summary_keeps_text_as_text():
    names = ["<script>alert(1)</script>", "$x$ & 'y'"]
    model = random_model(pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=names))
    tags, texts = parsed(model.replace(history={"<img src=x>": model.history["train"]})._repr_html_())
    assert not tags & {"script", "img"} and all(text.count("$") < 2 for text in texts)
    assert all(name in "".join(texts) for name in [*names, "<img src=x>"])


def test_summary_of_unusual_models(tmp_path):
    model = random_model(table(), 3, 1, loss=Linked(jnp.exp))
    detached = reloaded(model, tmp_path)
    assert "Linked" in repr(detached) and "code not loaded" in detached._repr_html_()
    assert "softmax" in model.replace(link="softmax")._repr_html_()
    assert "influence" not in model.first_rounds(0)._repr_html_()
    assert jax.tree.map(lambda a: np.stack([a, a]), model)._repr_html_() is None
