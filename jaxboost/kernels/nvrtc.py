"""Compiling the CUDA kernels at run time, with the NVRTC that `jax[cuda13]` installs. It needs no GPU."""

import ctypes
import functools
import importlib.metadata
from pathlib import Path

SOURCE = Path(__file__).with_name("cuda.cu")

Defines = tuple[tuple[str, int], ...]


@functools.cache
def library() -> ctypes.CDLL | None:
    """NVRTC, or None if it is not installed."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    # NVRTC opens its builtins by name alone, so they are loaded first.
    names = "libnvrtc-builtins.so.*", "libnvrtc.so.*"
    loaded = [ctypes.CDLL(str(file.locate())) for name in names for file in files if file.match(name)]
    return loaded[-1] if loaded else None


@functools.cache
def compile_kernels(capability: int, defines: Defines) -> tuple[bytes, str]:
    """Machine code for one compute capability, such as 90, and the report of ptxas on it.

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

    options = [f"--gpu-architecture=sm_{capability}", "--std=c++17", "--ptxas-options=-v"]
    encoded = [option.encode() for option in options + [f"-D{name}={value}" for name, value in defines]]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE.read_bytes(), SOURCE.name.encode(), 0, None, None)
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(encoded), (ctypes.c_char_p * len(encoded))(*encoded))
        report = fetch("ProgramLog").rstrip(b"\0").decode()
        if status:
            raise RuntimeError(f'NVRTC could not compile for sm_{capability}. Use kernels="xla".\n{report}')
        return fetch("CUBIN"), report
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
