"""The CUDA kernels under AddressSanitizer and ThreadSanitizer, over random shapes.

An illegal access ends all work on a GPU, so no fallback survives one. Here the launches of real trees and sums are
recorded on the mock, and made again by programs built with each sanitizer. It is slow, so it runs only when named:
`pytest tests/kernels/sanitize_cuda.py`.
"""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxboost.kernels.interface import TreeShape
from jaxboost.parallel.placement import row_mesh
from jaxboost.parallel.sharded import ShardedKernels
from jaxboost.trees.self_check import Trial, check_leaf_sums
from tests.kernels.mock_cuda import build, built, mock_kernels, planted, variable
from tests.trees.test_twins import Family, grow_compiled, random_growth, random_table

SANITIZERS = {
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-sanitize=signed-integer-overflow"],
    "thread": ["-fsanitize=thread"],
}
THREADS = 96  # which does not divide the bins, so that a bin's two leaves and its planes fall to different threads
ENVIRONMENT = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}


@contextlib.contextmanager
def recorded():
    """Yields a dict that gains each recording, by the options that its kernels were compiled with."""
    recordings, variable("is_recording").value = {}, 1
    for path in built.values():
        Path(f"{path}.launches").unlink(missing_ok=True)
    yield recordings
    variable("is_recording").value = 0
    recordings |= {key: f"{path}.launches" for key, path in built.items() if Path(f"{path}.launches").exists()}


def without_random_addresses():
    """A prefix for commands. Older sanitizers cannot start where the system spreads addresses widely."""
    prefix = ["setarch", "--addr-no-randomize"]
    return prefix if shutil.which(prefix[0]) and subprocess.run([*prefix, "true"]).returncode == 0 else []


def replayed(recordings, sanitizer, source=None):
    """How the replay of the one recording ended, on its own kernels or on those of another `source`."""
    ((options, recording),) = recordings.items()
    options += ("-USOURCE", f'-DSOURCE="{source}"') if source else ()
    program = build("replay.cc", sanitizer, "-Og", "-g1", *SANITIZERS[sanitizer], *options)
    command = [*without_random_addresses(), program, recording]
    return subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)


def assert_clean(recordings, n_launches):
    for sanitizer in SANITIZERS:
        result = replayed(recordings, sanitizer)
        assert result.returncode == 0, result.stderr
        assert int(result.stdout) == n_launches > 0


def grow_at_random(kernels, seed, n_gradients, columns):
    rng = np.random.default_rng(seed)
    levels = [None, None, int(rng.integers(1, 6)), 9][seed % 4]
    n_leaves = int(rng.integers(2, 40)) if levels in (None, 9) else 2**levels
    tile = kernels.gpu.threads * kernels.gpu.items
    family = Family(
        TreeShape(n_leaves, levels),
        n_cases=1,
        n_rows=int(rng.choice([1, tile - 1, tile, tile + 1, *rng.integers(2, 4 * tile, 6)])),
        n_columns=int(rng.choice(columns)),
        n_gradients=n_gradients,
        n_groups=int(rng.choice([0, 3])),
        monotone=n_gradients == 1 and rng.random() < 0.5,
    )
    if rng.random() < 0.4:
        kernels = ShardedKernels(kernels, row_mesh(jax.make_mesh((1,), ("rows",))))
    table = random_table(rng, family)
    trees, _ = jax.device_get(grow_compiled(kernels, table, random_growth(rng, family, table), family.shape))
    return np.count_nonzero(trees.gain)


@pytest.mark.parametrize(("n_gradients", "columns", "n_trees"), [(1, [5, 6, 7, 8], 24), (6, [8, 9, 17], 8)])
def test_growth(n_gradients, columns, n_trees):
    kernels, before = mock_kernels(threads=THREADS), variable("n_launches").value
    with recorded() as recordings:
        n_splits = sum(grow_at_random(kernels, seed, n_gradients, columns) for seed in range(n_trees))
    assert n_splits > 2 * n_trees
    assert_clean(recordings, variable("n_launches").value - before)


def test_sums():
    kernels, rng, before = mock_kernels(threads=THREADS), np.random.default_rng(0), variable("n_launches").value
    with recorded() as recordings:
        for n_leaves in 1, 2048, *rng.integers(2, 700, 6):
            dtype, n_trees = np.dtype(rng.choice([np.float32, np.float64])), int(rng.integers(1, 3))
            trial = Trial(TreeShape(int(n_leaves)), int(rng.integers(1, 2500)), 1, dtype=dtype)
            check_leaf_sums(kernels, trial, 2 * n_trees, n_trees)
    assert_clean(recordings, variable("n_launches").value - before)


@pytest.mark.parametrize(
    ("sanitizer", "right", "wrong", "report"),
    [
        ("address", "min(TileRow(tile, i), n_rows - 1)", "min(TileRow(tile, i), n_rows)", "heap-buffer-overflow"),
        ("thread", "shared[i] = 0;\n    __syncthreads();", "shared[i] = 0;", "data race"),
        ("thread", "sums[int64{blockIdx.x} * n_leaves + l]", "sums[l]", "data race"),
    ],
    ids=["a read past the end", "a missing barrier", "blocks that collide"],
)
def test_a_planted_fault_is_seen(sanitizer, right, wrong, report):
    values, leaf = np.ones((1, 2000), np.float32), np.arange(2000, dtype=np.uint16)[None] % 4
    with recorded() as recordings:
        mock_kernels(threads=THREADS).leaf_sums(values, leaf, 4).block_until_ready()
    assert report in replayed(recordings, sanitizer, planted("sums.cu", right, wrong) / "sums.cu").stderr
