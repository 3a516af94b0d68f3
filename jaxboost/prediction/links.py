"""Applying an inverse link to concrete scores, in float64.

Its trace runs in NumPy, since one call into JAX takes longer than predicting a row, and hangs in a forked child. A
link with an operation that NumPy lacks is compiled, once for any number of rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxboost.compiler.fork import refuse_if_forked
from jaxboost.compiler.scopes import standard_promotion
from jaxboost.prediction.numpy_trace import NumpyTrace, Untranslatable

Link = Callable[[Any], Any]  # from scores, any pytree of arrays

_SCORES_AT_ONCE_IN_NUMPY = 2**15  # keeps a link's intermediate arrays in the processor's cache
_SCORES_AT_ONCE_IN_XLA = 2048


def trace_link(link: Link, shape: tuple[int, ...]) -> tuple[ClosedJaxpr, Any]:
    """The trace of `link` for float64 scores of this shape, and the shapes of what it returns."""
    with jax.enable_x64(), jax.core.eval_context(), standard_promotion():
        # JAX keeps the trace of a function that it has seen, and would miss a change to a global that it reads.
        traced = jax.jit(lambda raw: link(raw)).trace(jax.ShapeDtypeStruct(shape, np.float64))
        return traced.lojax.jaxpr, traced.out_info  # the low-level form spells out einsum, searchsorted and the like


def on_host(link: Link, n_outputs: int) -> Link:
    """From a `link` on one row's scores, a function of any number of rows that gives NumPy arrays."""
    closed, returned = trace_link(link, (n_outputs,) if n_outputs > 1 else ())
    try:
        with np.errstate(all="ignore"):
            size = max(_SCORES_AT_ONCE_IN_NUMPY // n_outputs, 16)
            on_block = functools.partial(_in_numpy, NumpyTrace(closed))
    except Untranslatable as error:
        size = max(_SCORES_AT_ONCE_IN_XLA // n_outputs, 16)
        on_block = functools.partial(_in_xla, jax.jit(jax.vmap(jaxpr_as_fun(closed))), size, str(error))
    structure, row_shape = jax.tree.structure(returned), closed.in_avals[0].shape

    def on_rows(raw: np.ndarray) -> Any:
        if raw.ndim == 0 or raw.shape[1:] != row_shape:
            wanted = f"(rows, {n_outputs})" if row_shape else "(rows,)"
            raise ValueError(f"The scores have shape {raw.shape}, but this model's have {wanted}.")
        blocks = [on_block(raw[first : first + size]) for first in range(0, max(len(raw), 1), size)]
        return jax.tree.unflatten(structure, [np.concatenate(pieces) for pieces in zip(*blocks, strict=True)])

    return on_rows


@np.errstate(all="ignore")
def _in_numpy(link: NumpyTrace, raw: np.ndarray) -> list[np.ndarray]:
    return [result if len(result) == len(raw) else result.repeat(len(raw), 0) for result in link(raw)]


def _in_xla(link: Link, size: int, operation: str, raw: np.ndarray) -> list[np.ndarray]:
    refuse_if_forked(f"An inverse link that uses {operation!r}")
    padded = np.zeros((size, *raw.shape[1:]))
    padded[: len(raw)] = raw
    with jax.enable_x64(), jax.core.eval_context(), standard_promotion():
        return [np.asarray(result)[: len(raw)] for result in link(padded)]
