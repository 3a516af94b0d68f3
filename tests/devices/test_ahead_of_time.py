"""The whole round at 10M x 32, for accelerators that are not here. The CUDA tests need NVIDIA's packages."""

import dataclasses
import importlib.util
import math
import re

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxboost import Config, Dataset
from jaxboost.boosting.driving import settled
from jaxboost.boosting.rounds import boost_round
from jaxboost.boosting.setup import set_up
from jaxboost.boosting.state import begin, first_start
from jaxboost.compiler.jaxprs import equations
from jaxboost.kernels import GpuKernels, TpuKernels, cuda, native, select
from jaxboost.kernels.cuda import growth, launcher, nvrtc
from jaxboost.kernels.host import padded_size
from jaxboost.kernels.memory import program_bytes, readable
from jaxboost.parallel.sharded import ROWS, ShardedKernels
from tests.devices import launches

N_ROWS, N_COLUMNS = padded_size(10_000_000), 32
LEVEL_WISE, BEST_FIRST = Config(max_depth=8, max_leaves=None), Config(max_depth=None, max_leaves=128)
PASSES = 16  # that a tree of 128 leaves takes
H100 = """
    platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
    gpu_device_info {
        cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
        registers_per_block_limit: 65536 registers_per_core_limit: 65536
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
    }
"""

needs_nvrtc = pytest.mark.skipif(
    nvrtc.library() is None or native.library() is None, reason="needs nvidia-cuda-nvrtc and the compiled library"
)
needs_plugin = pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs jax-cuda13-plugin")


def logistic(raw, y):
    return jax.nn.softplus(raw) - y * raw


def traced_round(kernels, config, devices=None, n_rows=N_ROWS):
    """A round that is set up on a few rows, and traced for `n_rows` on `devices`."""
    rng = np.random.default_rng(0)
    data = Dataset(rng.normal(size=(700, N_COLUMNS)), rng.integers(0, 2, 700).astype(np.float32))
    setup, few = set_up(data, logistic, config.replace(n_estimators=10, kernels="xla"), {}), len(data.rows.weight)
    carry = jax.eval_shape(lambda problem: begin(problem, first_start(problem)), setup.on(data))._replace(domain=None)
    mesh = devices and Mesh(np.array(devices), (ROWS,))
    kernels = ShardedKernels(kernels, mesh) if devices and len(devices) > 1 else kernels
    setup = dataclasses.replace(setup, objective=setup.objective.replace(kernels=kernels))

    def enlarged(array):
        spec = PartitionSpec(*(ROWS if size == few else None for size in array.shape))
        shape = [n_rows if size == few else size for size in array.shape]
        return jax.ShapeDtypeStruct(shape, array.dtype, sharding=mesh and NamedSharding(mesh, spec))

    def one_round(setup, data, carry):
        return settled(setup.on(data), boost_round(setup.on(data), carry))

    return jax.jit(one_round, donate_argnums=2).trace(*jax.tree.map(enlarged, (setup, data, carry)))


def size(variable):
    return math.prod(variable.aval.shape)


def test_a_round_lowers_for_a_tpu_without_scattering_or_gathering_rows():
    traced = traced_round(TpuKernels(), BEST_FIRST)
    indexing = [each for each in equations(traced.jaxpr) if re.match("scatter|gather", each.primitive.name)]
    assert max(size(each.invars[1]) for each in indexing) < 2**16  # tables of leaves are still indexed
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert re.search(r"dot_general.*xi8>, .*xi8>\) -> .*xi32>", text)
    assert "callback" not in text


@pytest.mark.parametrize(("config", "n_open_loops"), [(LEVEL_WISE, 2), (BEST_FIRST, 3)])
def test_a_gpu_round_adds_no_floats_by_scatter_and_has_few_open_loops(config, n_open_loops):
    """A branch, or each turn of a loop of unknown length, makes a GPU report to the host.

    One is the line search, and one the check that the loss fell.
    """
    found = list(equations(traced_round(GpuKernels(), config).jaxpr))
    names = [each.primitive.name for each in found]
    assert {each.outvars[0].aval.dtype.kind for each in found if each.primitive.name == "scatter-add"} == {"i"}
    assert names.count("while") + names.count("cond") <= n_open_loops
    assert not any("callback" in name for name in names)
    assert max(size(variable) for each in found for variable in each.outvars) <= N_ROWS * N_COLUMNS


@needs_nvrtc
@pytest.mark.parametrize(("capability", "n_planes", "n_columns"), [(90, 3, 28), (90, 8, 3), (75, 3, 28), (120, 4, 99)])
def test_the_cuda_source_compiles_through_ptxas(capability, n_planes, n_columns):
    gpu = launcher.Gpu(capability)
    for source, own in ("grow.cu", growth.defines(gpu, n_planes, n_columns)), ("sums.cu", cuda.SUM_DIGITS):
        defines = ("THREADS", gpu.threads), ("ITEMS", gpu.items), *own.items()
        code, report = nvrtc.compile_kernels(source, capability, defines)
        assert code.startswith(b"\x7fELF") and f"for 'sm_{capability}'" in report
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", report))) <= 16


@needs_nvrtc
def test_a_compiler_error_is_raised_with_its_log():
    with pytest.raises(RuntimeError, match=r"(?s)sm_10.*gpu-architecture"):
        nvrtc.compile_kernels("sums.cu", 10, ())


@needs_plugin
@needs_nvrtc
@pytest.mark.parametrize(
    ("name", "config", "n_devices", "n_rows", "most_launches", "most_in_a_pass"),
    [
        ("xla", BEST_FIRST, 1, N_ROWS, 4000, 300),
        ("auto", BEST_FIRST, 1, N_ROWS, 300, 4),
        ("auto", LEVEL_WISE, 1, N_ROWS, 250, 0),
        ("auto", BEST_FIRST, 64, 10**9, 400, 6),
    ],
    ids=["xla", "default", "depth 8", "default on 64"],
)
def test_a_round_compiles_for_h100s_to_few_launches_in_little_memory(
    monkeypatch, name, config, n_devices, n_rows, most_launches, most_in_a_pass
):
    layout = "1x1x1" if n_devices == 1 else f"1x{n_devices // 8}x8"
    devices = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=layout).devices
    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda **_: devices)
        kernels = select(name, "gpu")
    compiled = traced_round(kernels, config, devices, n_rows).lower().compile()
    text = compiled.as_text()
    count = launches.count(text, PASSES)
    print(f"{name}, {n_rows:,} rows: {count} and {readable(program_bytes(compiled))} on each of {n_devices}")
    assert count.launches <= most_launches and count.in_a_pass <= most_in_a_pass
    assert count.launches >= PASSES * count.in_a_pass >= 4 * PASSES * (config is BEST_FIRST)
    assert program_bytes(compiled) < 160 * n_rows / n_devices  # the bins alone are 64 bytes a row
    assert (launcher.LAUNCH in text) == (name == "auto")
    assert not re.search("all-gather|all-to-all|collective-permute", text)  # only sums cross between devices
