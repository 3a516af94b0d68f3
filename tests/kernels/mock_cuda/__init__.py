"""The real CUDA source and the real launcher, on the host behind a mock driver."""

import atexit
import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import jax
import pytest

from jaxboost.kernels import CudaKernels, native
from jaxboost.kernels.cuda import launcher, nvrtc

HERE = Path(__file__).parent
needs_mock = pytest.mark.skipif(
    native.library() is None or not shutil.which("g++") or jax.default_backend() != "cpu",
    reason="needs the compiled library and g++, on a CPU",
)
SOURCES = Path(nvrtc.__file__).parent
built = {}  # each module's library, by the options that it was compiled with


@functools.cache
def folder():
    path = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, path)
    return path


def build(source, name, *options):
    command = ["g++", "-std=c++17", "-pthread", "-fwrapv", "-ffp-contract=off", "-fcf-protection=none", *options]
    subprocess.run([*command, HERE / source, "-o", folder() / name, "-ldl"], check=True)
    return str(folder() / name)


def build_library(source, name, *options):
    return build(source, f"{name}.so", "-shared", "-fPIC", "-Wl,-Bsymbolic", *options)


@functools.cache
def driver():
    """The mock driver, which from now on serves the launcher's custom call on the CPU."""
    loaded = ctypes.CDLL(build_library("driver.cc", "driver", f"-I{jax.ffi.include_dir()}"))
    for stage in launcher.STAGES:
        handler = getattr(native.library(), f"jaxboost_cuda_{stage}")
        ctypes.c_void_p.in_dll(loaded, f"{stage}_handler").value = ctypes.cast(handler, ctypes.c_void_p).value
    jax.devices("cpu")
    jax.ffi.register_ffi_target(launcher.LAUNCH, jax.ffi.pycapsule(loaded.handler), platform="cpu")
    return loaded


def variable(name):
    """One of the driver's counters or switches."""
    return ctypes.c_int.in_dll(driver(), name)


def kernels_in(path):
    """The names of the kernels in a source file and those that it includes."""
    text = path.read_text()
    included = [path.with_name(name) for name in re.findall(r'#include "(\w+\.cuh)"', text)]
    own = re.findall(r"^(?:KERNEL |\w+_KERNEL\()(\w+)", text, re.MULTILINE)
    return sorted({*own, *(name for each in included if each.exists() for name in kernels_in(each))})


def library_of(path, defines):
    entries = "".join(f"ENTRY({name})" for name in kernels_in(path))
    options = f'-DSOURCE="{path}"', f"-DENTRIES={entries}", *(f"-D{name}={value}" for name, value in defines)
    options += tuple(f"-I{each}" for each in nvrtc.folders())
    if options not in built:
        built[options] = build_library("host.cc", f"module{len(built)}", "-Og", *options)
    return built[options]


@dataclass(frozen=True)
class MockGpu(launcher.Gpu):
    """Small blocks, so that a few thousand rows make many tiles, and shares that straddle leaves."""

    multiprocessors: int = 2
    threads: int = 32
    least_share: int = 100
    sources: Path = SOURCES

    def image(self, source, defines):
        path = self.sources / source if (self.sources / source).exists() else SOURCES / source
        return launcher.add_image(library_of(path, defines).encode(), driver()._name)


def planted(file, right, wrong):
    """A folder with a fault in one file, and the others that are compiled with it."""
    path, text = Path(tempfile.mkdtemp(dir=folder())), (SOURCES / file).read_text()
    assert text.count(right) == 1
    for other in [] if file.endswith(".cu") else [SOURCES / "grow.cu", *SOURCES.glob("*.cuh")]:
        shutil.copy(other, path)
    (path / file).write_text(text.replace(right, wrong))
    return path


def mock_kernels(**changes):
    return CudaKernels(MockGpu(**changes))
