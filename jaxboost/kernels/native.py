"""Loading the compiled library."""

import ctypes
import functools
import importlib.util
import warnings
from pathlib import Path

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int64
_FOREST = [_POINTER, _INT, _INT, _POINTER, _POINTER, _POINTER, _INT, _INT]
_SIGNATURES = {
    "jaxboost_release_scratch": (_INT, []),
    "jaxboost_trim": (None, []),
    "jaxboost_bin": (None, [_POINTER, *[_INT] * 5, _POINTER, _POINTER, _INT]),
    "jaxboost_transpose": (None, [_POINTER, _INT, _INT, _POINTER, _INT]),
    "jaxboost_predict": (None, [*_FOREST, _POINTER, _INT, _INT, _POINTER, _INT]),
    "jaxboost_leaves": (None, [*_FOREST, _POINTER, _INT]),
}


@functools.cache
def library() -> ctypes.CDLL | None:
    """The native kernels, or None if jaxboost was installed without a compiler."""
    spec = importlib.util.find_spec("jaxboost_native")
    if spec is None or spec.origin is None:
        return None
    loaded = ctypes.CDLL(str(Path(spec.origin).with_name("libjaxboost.so")))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


@functools.cache
def warn_of_slow_path() -> None:
    """Say, once in a process, that the native kernels are missing."""
    warnings.warn(
        "jaxboost was installed without its native kernels, so it is on the slow plain-XLA path. "
        "Install GCC or Clang, then reinstall jaxboost-trees with pip's --no-cache-dir.",
        stacklevel=2,
    )
