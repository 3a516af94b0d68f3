import io

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxboost as jb
from jaxboost import plot
from tests.forests import random_model, table

TEX = r"_$\frac$"  # fails to draw if it is parsed, and is left out of legends by default


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def drawn(ax):
    """The picture's text, once it has been rendered."""
    with plt.rc_context({"svg.fonttype": "none"}):
        np.ravel(ax)[0].figure.savefig(picture := io.StringIO(), format="svg")
    return picture.getvalue()


def test_users_text_stays_text():
    model = random_model(pd.DataFrame({TEX: np.resize([TEX + "a", TEX + "b", "c"], 60), "x": np.arange(60)}))
    model = model.replace(history=model.history | {f"train_{TEX}": np.ones(6)})
    assert TEX in drawn(plot.importances(model))
    assert TEX in drawn(plot.learning_curves(model, TEX))
    assert TEX + "a" in drawn(plot.partial_dependence(model, ("x", TEX)))
    assert TEX in drawn(plot.tree(model, max_depth=None))
    assert TEX in drawn(plot.loss({TEX: jb.losses.Squared()}))


def test_learning_curves_show_one_metric_on_every_part():
    names = "train", "valid", "valid_2", "held_out", "train_mae", "valid_mae", "valid_2_mae"
    history = {name: index + np.array([3, 2, 1, 2, 3, 4.0]) for index, name in enumerate(names)}
    model = random_model(table()).replace(history=history)
    for metric, expected in ((None, names[:4]), ("mae", names[4:])):
        lines = plot.learning_curves(model, metric).lines
        np.testing.assert_array_equal(
            [x.get_ydata() for x in lines if len(x.get_ydata()) > 1], [history[n] for n in expected]
        )
        assert lines[-1].get_xdata() == [3]
    with pytest.raises(ValueError, match="mae"):
        plot.learning_curves(model, "rmse")


@pytest.mark.parametrize("metric", ["auc", "own"])
def test_the_dot_is_on_the_peak_of_a_metric_that_should_rise(metric):
    history = {f"train_{metric}": np.arange(6.0), f"valid_{metric}": np.array([1, 2, 4, 3, 2, 0.0])}
    assert plot.learning_curves(random_model(table()).replace(history=history), metric).lines[-1].get_xdata() == [3]


def test_importances_are_the_greatest_in_order():
    model = random_model(table())
    ax = plot.importances(model, "gain", top=3)
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], np.sort(model.importances("gain"))[:2:-1])
    assert ax.get_yticklabels()[0].get_text() == model.feature_names[model.importances("gain").argmax()]
    with pytest.raises(TypeError, match="fitted estimator"):
        plot.importances(table())


def test_partial_dependence_puts_each_value_at_its_label():
    model = random_model(table(), 3, 1)
    ax = plot.partial_dependence(model, "colour", output=1)
    levels = [None if label.get_text() == "missing" else label.get_text() for label in ax.get_xticklabels()]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), model.partial_dependence("colour", grid=levels).values[:, 1])
    mesh = plot.partial_dependence(model, ("real", "when"), output=2).collections[0]
    np.testing.assert_allclose(mesh.get_array(), model.partial_dependence(("real", "when")).values[..., 2].T)
    assert len(plot.partial_dependence(model, "real", grid=[1, np.nan, 0]).lines) == 3
    with pytest.raises(ValueError, match="output="):
        plot.partial_dependence(model, (0, 1))


def test_named_outputs_are_chosen_and_shown_by_name():
    class Named(jb.Loss):
        output_names = "first", TEX

        def __call__(self, raw, y):
            return jnp.sum((raw - y) ** 2)

        def predict(self, raw):
            return {"sum": raw.sum(), "both": raw}

    model = random_model(X := table(), 2, 2, loss=Named())
    by_name, by_position = (plot.partial_dependence(model, "real", output=output) for output in (TEX, 1))
    np.testing.assert_array_equal(by_name.lines[0].get_ydata(), by_position.lines[0].get_ydata())
    assert f"score of {TEX}" in drawn(by_name) and TEX in drawn(plot.partial_dependence(model, "real"))
    assert TEX in drawn(plot.tree(model, output=TEX)) and TEX in drawn(plot.importances(model, output=TEX))
    assert TEX in drawn(plot.loss(model, output=TEX, between=(0, 1)))
    linked = plot.partial_dependence(model, "real", X[:5], link=True, resolution=3)
    assert [text.get_text() for text in linked.get_legend().get_texts()] == ["both[0]", "both[1]", "sum"]


@pytest.mark.parametrize("n_outputs", [3, 40])
def test_a_legend_covers_no_curve_and_tells_them_apart(n_outputs):
    ax = plot.partial_dependence(random_model(table(), n_outputs, 1), "real")
    ax.figure.draw_without_rendering()
    legend, handles = ax.get_legend().get_window_extent(), ax.get_legend().legend_handles
    assert not legend.overlaps(ax.bbox) and all(ax.figure.bbox.contains(*corner) for corner in legend.corners())
    assert len({(line.get_color(), line.get_linestyle()) for line in handles}) == len(handles) == min(n_outputs, 31)


def test_a_tree_shows_every_leaf_or_sums_them_up():
    model = random_model(table(), 3, 3)
    frame = model.trees_to_dataframe().query("round == 2 and output == 1 and leaf >= 0")
    texts = [text.get_text() for text in plot.tree(model, 2, output=1, max_depth=None).texts]
    assert sorted(text.split("\n")[0] for text in texts if " row" in text) == sorted(
        f"{v:+.3g}" for v in frame["value"]
    )
    assert f"1,500 rows in {len(frame)} leaves" in plot.tree(model, 2, output=1, max_depth=0).texts[0].get_text()
    assert len(plot.tree(model, 1).texts) == 1
    with pytest.raises(ValueError, match="round must be"):
        plot.tree(model, 6)


def test_a_loss_and_its_derivatives():
    axes = plot.loss(lambda raw, y: y["weight"] * jnp.exp(raw[1]) - raw[1], {"weight": 1e-3}, raw=[0, 0], output=1)
    raw = axes[0].lines[0].get_xdata()
    assert raw[0] < np.log(1e3) < raw[-1]
    for ax, expected in zip(axes, [np.exp(raw) / 1e3 - raw, np.exp(raw) / 1e3 - 1, np.exp(raw) / 1e3], strict=True):
        np.testing.assert_allclose(ax.lines[0].get_ydata(), expected)
    with pytest.raises(TypeError, match="many rows"):
        plot.loss(jb.losses.Cox())
