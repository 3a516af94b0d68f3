"""The losses that depend on the rows' order: Cox's and the ranking ones."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, logsumexp
from sklearn.metrics import ndcg_score

import jaxboost as jb
from jaxboost import losses
from jaxboost.boosting.setup import set_up
from jaxboost.compiler.jaxprs import equations
from jaxboost.losses import ordering

random = np.random.default_rng(0)
X = random.normal(size=(3000, 4))
SIGNAL = X[:, 0] * X[:, 1] + X[:, 2]
GRADES, QUERY = np.digitize(SIGNAL + random.normal(size=3000), [0.5, 2, 3]), np.arange(3000) // 60
TIME, EVENT = random.exponential(np.exp(-SIGNAL)).round(1), random.random(3000) < 0.7


def by_pairs(raw, y, places):
    """LambdaRank's value, gradient and curvature, by swapping each pair."""

    def dcg(order):
        return ((2.0 ** y[order[:places]] - 1) / np.log2(np.arange(len(order[:places])) + 2)).sum()

    order, ideal, gradient, curvature = np.lexsort((y, -raw)), dcg(np.argsort(-y)), 0 * raw, 0 * raw
    if not y.any() or not np.ptp(y):
        return 0, gradient, curvature
    for i, j in zip(*np.nonzero(y[:, None] > y), strict=True):
        stake = abs(dcg(order) - dcg(np.where(order == i, j, np.where(order == j, i, order)))) / ideal
        stake, doubt = stake / (0.01 + abs(raw[i] - raw[j]) if np.ptp(raw) else 1), expit(raw[j] - raw[i])
        gradient[[i, j]] += stake * doubt * np.array([-1, 1])
        curvature[[i, j]] += stake * doubt * (1 - doubt)
    damping = np.log2(1 + 2 * curvature.sum()) / (2 * curvature.sum())
    return 1 - dcg(order) / ideal, damping * gradient, damping * curvature


def test_lambdarank_is_a_sum_over_swaps():
    loss, random = losses.LambdaRank(4), np.random.default_rng(1)
    evaluate = jax.jit(lambda *group: (*jax.value_and_grad(loss)(*group), loss.curvature(*group)))
    for spread in [0, 0.1, 1, 1, 1, 5] * 4:
        raw, y = spread * random.integers(-3, 4, 16) + 3.0, random.integers(0, 4, 16) * (random.random() < 0.9)
        mask = (random.random(16) < random.choice([0.15, 0.8])) | (np.arange(16) == 5)
        value, *slopes = evaluate(np.where(mask, raw, np.nan), y, mask)
        expected, *expected_slopes = by_pairs(raw[mask], y[mask], 4)
        np.testing.assert_allclose(value, expected, atol=1e-6)
        np.testing.assert_allclose(np.array(slopes)[:, mask], expected_slopes, rtol=1e-4, atol=1e-6)
        assert not np.array(slopes)[:, ~mask].any()
    assert all(np.isfinite(each).all() for each in evaluate(500.0 * np.arange(16), y, mask | True))


def test_lambdarank_checks_its_input_and_comes_back_from_a_file(tmp_path):
    with pytest.raises(ValueError, match="LambdaRank's truncation must be"):
        losses.LambdaRank(0)
    with pytest.raises(ValueError, match="LambdaRank needs"):
        losses.LambdaRank().check(-GRADES)
    jb.fit(X, GRADES, n_estimators=0).replace(loss=losses.LambdaRank(4)).save(tmp_path / "model")
    assert jb.load(tmp_path / "model").loss.truncation == 4


class OwnRanking(jb.GroupLoss):
    """As a user would write it: pairs weighted by their ranks, so that the value jumps where rows change places."""

    def __call__(self, raw, y, mask):
        discount = 1 / jnp.log2(2.0 + jnp.argsort(jnp.argsort(jnp.where(mask, -raw, jnp.inf))))
        discount = jnp.where(discount > 0.25, discount, 0)
        stake = abs(discount[:, None] - discount) * jnp.maximum(2.0 ** y[:, None] - 2.0**y, 0) * mask[:, None] * mask
        return (stake * jax.nn.softplus(raw - raw[:, None])).sum()


@pytest.mark.parametrize("loss", [losses.LambdaRank(10), OwnRanking()], ids=["shipped", "own"])
def test_a_loss_whose_value_jumps_takes_every_step(loss):
    order = np.lexsort((GRADES, QUERY))  # the order of tied rows, and so the first value, is then far from typical
    model = jb.fit(X[order], GRADES[order], loss, group=QUERY, n_estimators=15, learning_rate=0.2)
    sizes = abs(model.values).max((1, 2))
    assert sizes.min() > sizes.max() / 8 > 0
    assert ndcg_score(GRADES.reshape(-1, 60), model.predict(X).reshape(-1, 60), k=10) > 0.8


def test_lambdarank_s_history_is_one_less_ndcg():
    model = jb.fit(
        X, GRADES, losses.LambdaRank(10), group=QUERY, offset=X[:, 3] / 100, n_estimators=3, metrics="ndcg@10"
    )
    np.testing.assert_allclose(model.history["train"], 1 - model.history["train_ndcg@10"], rtol=1e-5)


def test_refit_moves_a_ranker():
    model = jb.fit(X, SIGNAL + 3 * X[:, 3], n_estimators=5)
    refitted = jb.refit(model, X, GRADES, losses.LambdaRank(10), group=QUERY)
    before, after = (ndcg_score(GRADES.reshape(-1, 60), each.predict(X).reshape(-1, 60)) for each in (model, refitted))
    assert after > before + 0.02


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("version", [ordering._log_totals, ordering._log_totals_by_rows])
def test_running_totals_on_a_cpu_and_elsewhere(version, reverse):
    logs, step = np.random.default_rng(2).normal(size=384).cumsum() * 20, -1 if reverse else 1
    totals = jax.jit(version, static_argnames="reverse")(ordering.in_columns(logs), reverse=reverse)
    np.testing.assert_allclose(totals.T.ravel(), np.logaddexp.accumulate(logs[::step])[::step], atol=1e-4)


def breslow(raw, time, event, weight):
    share = weight / weight.sum()
    return (share * event) @ (logsumexp(raw + 0 * time[:, None], 1, share * (time >= time[:, None])) - raw)


def test_cox_s_derivatives_by_scores_and_weights():
    time, event, raw, weight = TIME[:300], EVENT[:300], SIGNAL[:300], np.exp(X[:300, 3])
    slopes = jax.jit(jax.grad(losses.Cox(), (0, 2)))(raw, (time, event), weight)
    nudge = 1e-5 * X[300:600, 0]
    by_scores = breslow(raw + nudge, time, event, weight) - breslow(raw - nudge, time, event, weight)
    by_weights = breslow(raw, time, event, weight + nudge) - breslow(raw, time, event, weight - nudge)
    np.testing.assert_allclose(2 * np.array(slopes) @ nudge, [by_scores, by_weights], rtol=1e-3)


@pytest.mark.parametrize("subsample", [1.0, 0.7])
def test_cox_s_history_is_each_set_s_own_likelihood(subsample):
    weight, sets = np.arange(3000) % 3.0, {"train": slice(400), "valid": slice(400, 700)}
    train, valid = (jb.EvalSet(X[rows], (TIME[rows], EVENT[rows]), weight[rows]) for rows in sets.values())
    model = jb.fit(
        *train[:2], losses.Cox(), sample_weight=weight[:400], eval_set=valid, n_estimators=4, subsample=subsample
    )
    for name, rows in sets.items():
        rows = np.arange(3000)[rows][weight[rows] > 0]
        expected = [breslow(raw, TIME[rows], EVENT[rows], weight[rows]) for raw in model.staged_predict_raw(X[rows])]
        np.testing.assert_allclose(model.history[name], expected, rtol=1e-5)


def test_a_cox_model_from_the_first_release_loads():
    model = jb.load(Path(__file__).parent / "version_1_cox.jaxboost")
    assert isinstance(model.loss, losses.Cox)
    np.testing.assert_allclose(model.predict(np.array([[0.1], [0.9]])), [0.7942918, 3.1777207], rtol=1e-6)


@pytest.mark.parametrize(
    ("loss", "y"),
    [(losses.Cox(), (TIME, EVENT)), (losses.LambdaRank(), GRADES), (losses.ListNet(), GRADES)],
    ids=["cox", "lambdarank", "listnet"],
)
def test_a_pass_has_nothing_that_a_gpu_rounds_differently(loss, y):
    """It adds scattered floats in any order, and multiplies matrices in less than float32 unless it is told not to."""
    data = jb.Dataset(X, y, group=QUERY)
    objective = set_up(data, loss, jb.Config(), {}, keeps_y=False).on(data).objective
    for equation in equations(jax.make_jaxpr(objective.read)(jnp.zeros((1, len(objective.weight))))):
        name = equation.primitive.name
        assert name != "dot_general"
        if name.startswith("scatter") and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating):
            assert name == "scatter" and equation.params["unique_indices"]
