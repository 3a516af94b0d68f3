"""Choosing a fit's kernels. On a GPU, "auto" takes the CUDA ones only once they have passed a self-check there."""

import contextlib
import functools

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jaxboost import kernels
from jaxboost.boosting.config import Config
from jaxboost.boosting.plan import make_plan
from jaxboost.data.dataset import Dataset
from jaxboost.kernels import CudaKernels, GpuKernels, Kernels
from jaxboost.parallel.sharded import ROWS, ShardedKernels
from jaxboost.trees.self_check import Trial, check_leaf_sums, check_tree
from jaxboost.trees.sketch import SKETCH_SIZE

# A trial has the fit's own sizes up to these, past which the same code runs for longer.
_MOST_ROWS, _MOST_CELLS = 2**20, 2**25
_MOST_HISTOGRAMS = 2**17  # leaves times columns; plain XLA needs more memory for them than the fit will
_TWO_STRIPS = 33  # of columns


def choose_kernels(config: Config, data: Dataset, n_outputs: int) -> Kernels:
    """The kernels for a completed `config`. All processes must call it together, and all get the same kind."""
    mesh, processes = data.layout.mesh, data.processes

    def check(candidate: CudaKernels) -> str | None:
        trial = _trial(config, data, n_outputs, candidate)
        try:
            return _mismatch(candidate, trial, jax.default_device.value, mesh is not None)
        except (RuntimeError, ValueError) as error:  # not kept, since memory may be free another time
            return str(error)

    own_device = contextlib.nullcontext() if mesh is None else jax.default_device(mesh.local_devices[0])
    with processes.together(), own_device:
        chosen = kernels.select(config.kernels, data.layout.platform, check)
    has_cuda = processes.share(isinstance(chosen, CudaKernels))
    if isinstance(chosen, CudaKernels) and not all(has_cuda):
        chosen = kernels.fall_back(f"Process {processes.devices[has_cuda.index(False)].process_index} cannot use them.")
    return chosen if mesh is None else ShardedKernels(chosen, mesh)


def _trial(config: Config, data: Dataset, n_outputs: int, candidate: GpuKernels) -> Trial:
    plan, table, mesh = make_plan(config, data, n_outputs, candidate), data.rows.table, data.layout.mesh
    n_columns = min(len(table.n_bins), max(_MOST_HISTOGRAMS // plan.shape.n_leaves, _TWO_STRIPS))
    return Trial(
        shape=plan.shape,
        n_rows=min(len(data.rows.weight) // (1 if mesh is None else mesh.size), _MOST_ROWS, _MOST_CELLS // n_columns),
        n_columns=n_columns,
        n_gradients=1 if plan.n_trees == n_outputs else min(n_outputs, SKETCH_SIZE),
        n_groups=len(plan.groups),
        monotone=plan.monotone is not None,
        categories=table.categorical is not None,
        dtype=np.dtype(data.layout.dtype),
    )


@functools.cache
def _mismatch(candidate: Kernels, trial: Trial, device: jax.Device | str | None, on_mesh: bool) -> str | None:
    """How the kernels differ from plain XLA on the default `device`, if they do."""
    with jax.core.eval_context(), jax.debug_nans(False), jax.debug_infs(False):
        if on_mesh:  # where other kernels group the rows
            candidate = ShardedKernels(candidate, Mesh(np.array([device]), (ROWS,), axis_types=(AxisType.Auto,)))
        try:
            check_tree(candidate, trial)
            check_leaf_sums(candidate, trial)
        except AssertionError as error:
            return str(error)
    return None
