"""Compiling the CUDA kernels at run time, with the NVRTC that JAX's CUDA builds install. It needs no GPU."""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
from pathlib import Path

from jaxboost.kernels import native

_PACKAGES = {13: "nvidia-cuda-nvrtc", 12: "nvidia-cuda-nvrtc-cu12"}  # by CUDA's major version
# No fused multiply-add, so that a gain rounds as it does on a CPU.
_OPTIONS = "--std=c++17", "--device-as-default-execution-space", "--fmad=false", "--ptxas-options=-v"

Defines = tuple[tuple[str, int], ...]


def folders() -> list[Path]:
    """Where the sources are: here, and beside the compiled library for those that it shares."""
    loaded = native.library()
    assert loaded is not None
    return [Path(__file__).parent, Path(loaded._name).parent]


def _packaged(name: str) -> list[str]:
    try:
        files = importlib.metadata.files(name) or []
    except importlib.metadata.PackageNotFoundError:
        return []
    # NVRTC opens its builtins by name alone, so they are loaded first.
    patterns = "libnvrtc-builtins.so.*", "libnvrtc.so.*"
    return [str(file.locate()) for pattern in patterns for file in files if file.match(pattern)]


@functools.cache
def library() -> ctypes.CDLL | None:
    """NVRTC, from a package or else the system. One newer than JAX's CUDA might be too new for the driver."""
    plugins = [major for major in _PACKAGES if importlib.util.find_spec(f"jax_cuda{major}_plugin")]
    for major, package in _PACKAGES.items():
        if major <= max(plugins, default=major):
            with contextlib.suppress(OSError):
                return [ctypes.CDLL(path) for path in _packaged(package) or [f"libnvrtc.so.{major}"]][-1]
    return None


def version() -> str | None:
    """NVRTC's, such as "13.0", or None if it is not installed."""
    nvrtc, major, minor = library(), ctypes.c_int(), ctypes.c_int()
    if nvrtc is None:
        return None
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@functools.cache
def compile_kernels(source: str, capability: int, defines: Defines) -> tuple[bytes, str]:
    """A source file's machine code for one compute capability, such as 90, and the report of ptxas on it.

    Machine code loads on any driver of CUDA's major version. PTX would need a driver as new as the compiler.
    """
    nvrtc, program = library(), ctypes.c_void_p()
    assert nvrtc is not None

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    def strings(texts: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
        return (ctypes.c_char_p * len(texts))(*texts)

    headers = [path for folder in folders() for path in folder.iterdir() if path.suffix in (".h", ".cuh")]
    texts, names = [path.read_bytes() for path in headers], [path.name.encode() for path in headers]
    text = Path(__file__).with_name(source).read_bytes()
    options = [f"--gpu-architecture=sm_{capability}", *_OPTIONS, *(f"-D{name}={value}" for name, value in defines)]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, source.encode(), len(names), strings(texts), strings(names))
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), strings([option.encode() for option in options]))
        report = fetch("ProgramLog").rstrip(b"\0").decode()
        if status:
            raise RuntimeError(f'NVRTC could not compile for sm_{capability}. Use kernels="xla".\n{report}')
        return fetch("CUBIN"), report
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
