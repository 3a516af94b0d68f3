"""What group and batch losses cost beside their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.boosting.setup import set_up
from jaxboost.compiler.jaxprs import equations
from jaxboost.objective.seam import Objective

random = np.random.default_rng(0)
X = random.normal(size=(200, 2))
Y = X[:, 0] + random.normal(size=200) / 3


class InOrder(jb.BatchLoss):
    """The squared running total of the errors, in the order of the targets."""

    def __call__(self, raw, y, weight):
        order = jnp.argsort(y)
        errors = ((raw - y) * weight)[order]
        pairs = (y[:, None] < y) * errors[jnp.argsort(order)][:, None]
        return (
            weight[order] * (jnp.cumsum(errors) ** 2 + 50 * errors**2) + weight * pairs.sum(0) ** 2
        ).sum() / weight.sum() ** 2


def test_what_follows_from_the_targets_is_worked_out_once():
    data = jb.Dataset(X, Y)
    once, always = (set_up(data, InOrder(), jb.Config(), {}, keeps_y=each).on(data).objective for each in (True, False))
    names = [{equation.primitive.name for equation in equations(each.slopes.code.jaxpr)} for each in (once, always)]
    assert "sort" in names[1] - names[0]
    assert max(each.size for each in once.slopes.constants) == len(once.weight)  # the mask of pairs is not kept
    scores = jnp.asarray(np.resize(X[:, 1], (1, len(once.weight))), np.float32)
    read = jax.jit(Objective.read)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), read(once, scores), read(always, scores))


def test_a_step_sorts_the_targets_that_it_is_given():
    data, config = jb.Dataset(X, Y), jb.Config(leaf_solver="newton")
    state, info = jb.step(jb.init(data, InOrder(), config), data.replace(y=-Y))
    assert float(info.loss) == pytest.approx(float(jax.jit(InOrder())(state.raw, -Y, np.ones(200))), rel=1e-4)


@pytest.mark.parametrize(
    ("loss", "y"), [(jb.losses.Cox(), (np.exp(Y), Y < 1)), (jb.losses.ListNet(), Y.clip(0))], ids=["batch", "group"]
)
def test_a_round_makes_one_pass_over_a_loss_that_gives_its_curvature(loss, y, monkeypatch):
    passes, by_round, apply = [], [], Objective._apply
    monkeypatch.setattr(Objective, "_apply", lambda *arguments: passes.append(1) or apply(*arguments))
    callbacks = [lambda _: by_round.append(len(passes))]
    jb.fit(X, y, loss, group=np.arange(200) // 10, n_estimators=10, learning_rate=0.1, callbacks=callbacks)
    assert np.median(np.diff(by_round)) == 1


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="It rewrites a scan that is in a derivative's rule.")
def test_the_curvature_shares_the_gradient_s_loop():
    data = jb.Dataset(X, Y.clip(0), group=np.arange(200) // 10)
    slopes = set_up(data, jb.losses.LambdaRank(), jb.Config(), {}).objective.slopes
    assert [equation.primitive.name for equation in equations(slopes.code.jaxpr)].count("scan") == 1
