"""`Forest`, and a model's predictions from it, against sums made by hand."""

import pickle

import jax
import numpy as np
import pytest

from jaxboost.trees.forest import Forest
from tests.forests import DOMAIN, KINDS, into_domain_by_hand, mean_score, random_model, with_domain

X = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
BINS = random_model(X).bin(X)


@pytest.mark.parametrize("kind", KINDS)
def test_sums_and_leaves_on_the_host_and_traced(kind):
    model = random_model(X, *KINDS[kind])
    forest = model.forest
    by_hand = np.array([mean_score(model, row, {0, 1, 2}) for row in BINS[:20]]).T
    np.testing.assert_allclose(forest.sums(BINS[:20]), by_hand, atol=1e-12)
    sums, leaves = jax.jit(lambda forest, bins: (forest.sums(bins), forest.leaves(bins)))(forest, BINS)
    np.testing.assert_allclose(sums, forest.sums(BINS), atol=1e-5)
    np.testing.assert_array_equal(leaves, forest.leaves(BINS))
    counts = np.apply_along_axis(np.bincount, 2, forest.leaves(BINS), minlength=12)
    np.testing.assert_array_equal(counts, forest.trees.count)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(forest)).sums(BINS), forest.sums(BINS))


def test_every_kind_of_prediction_is_linked_into_the_domain_before_the_offset():
    plain, offset = random_model(X, 3, 3, directed=True), np.linspace(-9, 9, len(X))[:, None]
    model = with_domain(plain)
    expected = into_domain_by_hand(plain.predict_raw(X)) + offset
    np.testing.assert_allclose(model.predict_raw(X, offset=offset), expected, atol=1e-12)
    traced = jax.jit(lambda model: model.predict_raw(X, offset=offset))(model)
    np.testing.assert_allclose(traced, expected, rtol=1e-4, atol=1e-4)
    for n_rounds, staged in enumerate(model.staged_predict_raw(X, offset=offset), 1):
        expected = into_domain_by_hand(plain.first_rounds(n_rounds).predict_raw(X)) + offset
        np.testing.assert_allclose(staged, expected, atol=1e-12)
    smooth = into_domain_by_hand(plain.predict_raw(X, smooth=0.1))
    np.testing.assert_allclose(model.predict_raw(X, smooth=0.1), smooth, atol=1e-12)


def test_a_model_s_start_is_a_score():
    model = with_domain(random_model(X, 3, 3))
    np.testing.assert_allclose(model.start, into_domain_by_hand(model.forest.start))
    np.testing.assert_allclose(model.replace(start=np.array([3.0, 3, 3])).first_rounds(0).predict_raw(X), 3)
    np.testing.assert_allclose(jax.jit(lambda start: model.replace(start=start).start)(np.full(3, 4.0)), 4, rtol=1e-6)
    np.testing.assert_allclose(jax.tree.map(lambda a: np.stack([a, a]), model).start, [model.start] * 2)
    with pytest.raises(ValueError, match="inside the loss's domain"):
        model.replace(start=np.zeros(3))


def test_joined_forests_add_up():
    kinds = [(3, 1, False, 5), (3, 3, True, 20), (3, 3, False, 9)]
    forests = [random_model(X, *kind, n_leaves=n_leaves, seed=n_leaves).forest for *kind, n_leaves in kinds]
    forests.insert(1, forests[0].rounds(slice(0)))
    expected = forests[0].sums(BINS) + sum(forest.sums(BINS) - forest.start[:, None] for forest in forests[1:])
    joined = Forest.join(forests)
    np.testing.assert_allclose(joined.sums(BINS), expected, atol=1e-12)
    np.testing.assert_allclose(jax.jit(Forest.join)(forests).sums(BINS), expected, atol=1e-5)
    np.testing.assert_array_equal(joined.weight[:6], joined.trees.count[:6])
    np.testing.assert_array_equal(joined.weight[6:12].sum(2).round(9), forests[2].weight.sum(2).round(9))
    assert joined.rounds(slice(12, None)).trimmed().directions is None


def test_trimming_drops_only_what_is_unused():
    forest = random_model(X, 3, 3, directed=True, n_leaves=40, n_rounds=2).forest.replace(domain=DOMAIN)
    trimmed = forest.trimmed()
    n_splits = (forest.trees.children[..., 0] != forest.trees.children[..., 1]).sum(2).max()
    assert trimmed.weight.shape[2] == n_splits + 1 < 40
    np.testing.assert_array_equal(trimmed.scores(BINS), forest.scores(BINS))
    assert forest.replace(domain=np.repeat([[-np.inf], [np.inf]], 3, 1)).trimmed().domain is None
    assert forest.rounds(slice(1, 2)).trimmed().values.shape == (1, 3, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"start": np.zeros(2)}, "start and values"),
        ({"directions": np.zeros((6, 3, 1))}, "directions and values"),
        ({"weight": -np.ones((6, 3, 12))}, "negative weight"),
        ({"domain": DOMAIN[::-1]}, "domain is empty"),
        ({"values": np.zeros((2, 6, 3, 12))}, "batch of models"),
    ],
)
def test_arrays_that_are_not_a_forest_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        random_model(X, 3, 3).forest.replace(**changes).sums(BINS)


def test_directions_need_a_tree_for_each_output():
    with pytest.raises(ValueError, match="matching shapes"):
        random_model(X, 3, 1).forest.replace(directions=np.ones((6, 3, 3))).validate(3)
