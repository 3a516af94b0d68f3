"""When the native library fails, Python goes on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxboost.kernels.native import library

pytestmark = pytest.mark.skipif(library() is None or jax.default_backend() != "cpu", reason="needs the CPU kernels")

EVERY_ALLOCATION = """
import ctypes, itertools, os, jax, numpy as np, jaxboost as jb
from jaxboost.kernels import CpuKernels
from jaxboost.kernels.memory import explain_exhaustion, release_scratch

fail_allocation = ctypes.CDLL(os.environ["LD_PRELOAD"]).fail_allocation
fail_allocation.restype, fail_allocation.argtypes = ctypes.c_long, [ctypes.c_long]
X = np.random.default_rng(0).normal(size=(300, 3))
data = jb.Dataset(X, X[:, 0] * X[:, 1])
values, leaf = np.ones((8, 200_000), np.float32), np.zeros((1, 200_000), np.uint16)
leaf_sums = jax.jit(CpuKernels().leaf_sums, static_argnums=2)

def fit():
    release_scratch()
    return jb.fit(data, n_estimators=1, max_leaves=3)

def sums_on_several_threads():
    with explain_exhaustion("Summing", values):
        return np.asarray(leaf_sums(values, leaf, 2))

model = fit()
calls = {
    "fit": lambda: fit().predict(X[:5]),
    "sums": sums_on_several_threads,
    "predict": lambda: model.predict(X),
    "apply": lambda: model.apply(X),
    "explain": lambda: model.explain(X).values,
}
for name, call in calls.items():
    expected, n_raised = call(), 0
    for nth in itertools.count(1):
        fail_allocation(nth)
        try:
            np.testing.assert_array_equal(call(), expected)
        except MemoryError:
            n_raised += 1
        if fail_allocation(0) > 0:
            break
    assert n_raised > 0, name
    print(name, n_raised)
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs LD_PRELOAD and g++")
def test_any_allocation_that_fails_raises_a_memory_error(tmp_path):
    preloaded = tmp_path / "failing_new.so"
    subprocess.run(["g++", "-shared", "-fPIC", Path(__file__).with_name("failing_new.cc"), "-o", preloaded], check=True)
    subprocess.run(
        [sys.executable, "-c", EVERY_ALLOCATION], env=os.environ | {"LD_PRELOAD": str(preloaded)}, check=True
    )


FAULTS = {
    # This handler declares no version of XLA's interface, so jaxlib refuses it as it would one that is too old.
    "does not accept": "native.library().jaxboost_grow = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: 0)",
    "cannot load": "native._FILE = '__init__.py'",
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_library_that_cannot_be_used_gives_one_warning_and_the_slow_path(cause):
    script = f"""
import ctypes, warnings, jax.numpy as jnp
from jaxboost.kernels import Kernels, native, select
{FAULTS[cause]}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert select("auto", "cpu") == select("auto", "cpu") == Kernels()
(warning,) = caught
print(warning.message)
assert jnp.ones(3).sum() == 3
"""
    message = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert cause in message and "slow plain-XLA path" in message
