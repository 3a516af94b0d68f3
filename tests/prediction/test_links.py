"""Inverse links on the host, against JAX's own results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxboost.prediction import links
from tests import links as examples

RAW = np.r_[2 * np.random.default_rng(0).normal(size=(60, 3)), [[0, 0, 0], [1, 1, -1], [0.5, -2.5, 1.5]]]


def in_jax(link, raw):
    with jax.enable_x64():
        return jax.tree.map(np.asarray, jax.jit(jax.vmap(link))(raw.copy()))


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-13, strict=True, err_msg=str(path))
        assert ours.flags.writeable and not np.shares_memory(ours, RAW)


@pytest.mark.parametrize("link", examples.IN_NUMPY)
def test_numpy_gives_what_jax_gives(link, monkeypatch):
    monkeypatch.delattr(links, "_in_xla")
    monkeypatch.setattr(links, "_SCORES_AT_ONCE_IN_NUMPY", 1)
    on_host, expected = links.on_host(link, 3), in_jax(link, RAW)
    for n_rows in (0, 1, 3, len(RAW)):
        assert_same(on_host(RAW[:n_rows]), jax.tree.map(lambda a, n=n_rows: a[:n], expected))


def test_infinite_and_missing_scores():
    def link(raw):
        return examples.many_parts(raw), examples.booleans(raw), raw.astype(int), jnp.searchsorted(RAW[-1, [1, 2]], raw)

    raw = np.random.default_rng(0).choice([-np.inf, -800, -0.0, 1, 800, np.inf, np.nan], (100, 3))
    assert_same(links.on_host(link, 3)(raw), in_jax(link, raw))


@pytest.mark.parametrize("link", [examples.needs_xla, lambda raw: raw + jax.random.normal(jax.random.key(0), (3,))])
def test_other_links_are_compiled_once(link, caplog):
    raw = np.resize(RAW, (1500, 3))
    on_host, expected = links.on_host(link, 3), in_jax(link, raw)
    on_host(raw[:2])
    with jax.log_compiles():
        for n_rows in (0, 1, 1500):
            assert_same(on_host(raw[:n_rows]), expected[:n_rows])
    assert not caplog.records


def test_scores_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"shape \(63, 3\), but this model's have \(rows, 2\)"):
        links.on_host(jax.nn.softmax, 2)(RAW)
