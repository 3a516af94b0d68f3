"""Applying an inverse link to concrete scores: in float64, quickly for one row, and compiling at most once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.compiler.tracing import Traced, compiled, trace

Link = Callable[[Any], Any]

_SCORES_AT_ONCE = 2048


def _sigmoid(raw: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-raw))


def _softmax(raw: np.ndarray) -> np.ndarray:
    odds = np.exp(raw - raw.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


# One call into JAX takes longer than predicting a row, so a link whose trace is one of these runs in NumPy.
_TWINS: dict[Link, Link] = {jax.nn.sigmoid: _sigmoid, jnp.exp: np.exp, jax.nn.softmax: _softmax}


def on_host(link: Link, n_outputs: int) -> Link:
    """From a `link` on one row's scores, a function of any number of rows that gives NumPy arrays."""
    row = np.zeros(n_outputs if n_outputs > 1 else ())
    with jax.enable_x64(), jax.core.eval_context():
        traced = trace(link, row)
        for known, twin in _TWINS.items():
            if (row.ndim or twin is not _softmax) and trace(known, row).code == traced.code:
                return np.errstate(all="ignore")(twin)
    block = np.zeros((max(_SCORES_AT_ONCE // n_outputs, 16), *row.shape))
    return functools.partial(_in_blocks, functools.partial(compiled(_map_rows, traced, block), traced), len(block))


def _map_rows(link: Traced, raw: jax.Array) -> Any:
    return jax.vmap(link)(raw)


def _in_blocks(link: Link, size: int, raw: np.ndarray) -> Any:
    padded = np.zeros((-(-max(len(raw), 1) // size), size, *raw.shape[1:]))
    padded.reshape(-1, *raw.shape[1:])[: len(raw)] = raw
    with jax.enable_x64(), jax.core.eval_context():
        blocks = [link(block) for block in padded]
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[: len(raw)].copy(), *blocks)
