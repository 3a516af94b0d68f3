import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxboost as jb

random = np.random.default_rng(0)
X = pd.DataFrame(random.uniform(-1, 1, (800, 4)), columns=list("abcd"))
Y = (X.a + np.sin(7 * X.a) * (1 + X.c) - X.b + np.cos(9 * X.b) + X.c * X.d + random.normal(0, 0.3, 800)).to_numpy()
X = X.mask(random.random(X.shape) < 0.15)


def pinball(raw, y):
    return jnp.maximum(0.8 * (y - raw), 0.2 * (raw - y))


def steps_along(model, name):
    probes = pd.concat([X.iloc[:60].assign(**{name: value}) for value in np.linspace(-1.1, 1.1, 60)])
    return np.diff(model.predict_raw(probes).reshape(60, 60, -1), axis=0)


@pytest.mark.parametrize("solver", ["auto", "newton", "line_search", "shared_step", optax.adam(0.2)])
def test_monotone_constraints_hold_for_every_solver(solver):
    signs = {"a": 1, 1: -1}
    model = jb.fit(X, Y, pinball, n_estimators=25, max_depth=4, leaf_solver=solver, monotone_constraints=signs)
    for name, sign in [("a", 1), ("b", -1)]:
        steps = sign * steps_along(model, name)
        assert steps.min() >= -1e-6 and steps.sum(0).mean() > 0.5
    assert steps_along(model, "c").min() < 0 < steps_along(model, "c").max()


def test_signs_may_differ_by_output():
    model = jb.fit(X, np.stack([Y, -Y], 1), n_estimators=20, max_depth=4, monotone_constraints={"a": [1, -1]})
    steps = steps_along(model, "a") * [1, -1]
    assert steps.min() >= -1e-6 and steps.sum(0).mean(0).min() > 0.5


def test_features_share_a_path_only_within_a_group():
    model = jb.fit(X, Y, n_estimators=20, max_depth=4, interaction_constraints=[["a", "c"], [1]])
    paths = set()

    def walk(children, column, node, used):
        if node < 0:
            return paths.add(frozenset(used))
        for child in children[node]:
            walk(children, column, child, used | {"abcd"[column[node]]})

    for children, column in zip(model.trees.children[:, 0], model.trees.column[:, 0], strict=True):
        walk(children, column, 0, set())
    assert {"a", "c"} in paths and all(path <= {"a", "c"} or path in ({"b"}, {"d"}) for path in paths)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monotone_constraints": [1, 0]}, "list of 5 signs"),
        ({"monotone_constraints": {"a": 2}}, "-1, 0 or 1"),
        ({"monotone_constraints": {"z": 1}}, "'z', which is not in X"),
        ({"monotone_constraints": {"kind": 1}}, "categories, which have no order"),
        ({"interaction_constraints": ["a", "b"]}, "list of lists"),
        ({"interaction_constraints": [[0, 9]]}, "9, which is not a name or a position"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(X.assign(kind="x"), Y, **settings)
