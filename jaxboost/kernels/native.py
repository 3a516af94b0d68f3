"""Loading the compiled library."""

import ctypes
import functools
import importlib.util
import sys
import warnings
from pathlib import Path

_ON_WINDOWS = sys.platform == "win32"
_FILE = "libjaxboost.dll" if _ON_WINDOWS else "libjaxboost.so"
_COMPILERS = "MinGW-w64's g++ or Clang (MSVC cannot build them) on the PATH" if _ON_WINDOWS else "GCC or Clang"
HOW_TO_BUILD = f"Install {_COMPILERS}, then reinstall jaxboost-trees with pip's --no-cache-dir."

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int64
_STATUS = ctypes.c_int32  # of a function that allocates: 0, or 1 if it could not
_ROWS = [_POINTER, _INT, _INT, _POINTER, _POINTER, _POINTER]
_FOREST = [*_ROWS, _POINTER, _POINTER, _POINTER, _INT, _INT]
_SIGNATURES = {
    "jaxboost_release_scratch": (_INT, []),
    "jaxboost_limit_instructions": (_INT, [_INT]),
    "jaxboost_sort": (None, [_POINTER, _INT, _INT, _POINTER]),
    "jaxboost_bin": (None, [_POINTER, *[_INT] * 5, _POINTER, _POINTER, _INT]),
    "jaxboost_bin_entries": (None, [_POINTER, _INT, _INT, *[_POINTER] * 5]),
    "jaxboost_find_nonzeros": (None, [_POINTER, *[_INT] * 3, *[_POINTER] * 3]),
    "jaxboost_lay_out_entries": (None, [*[_POINTER] * 3, _INT, *[_POINTER] * 3, _INT, *[_POINTER] * 5]),
    "jaxboost_code_entries": (_STATUS, [_POINTER, _INT, _POINTER, _INT, *[_POINTER] * 3]),
    "jaxboost_transpose": (None, [_POINTER, _INT, _INT, _POINTER, _INT]),
    "jaxboost_predict": (_STATUS, [*_FOREST, _POINTER, _INT, _INT, _POINTER, _INT]),
    "jaxboost_leaves": (_STATUS, [*_FOREST, _POINTER, _INT]),
    "jaxboost_shap": (_STATUS, [_POINTER, _POINTER, _INT, _INT, _POINTER]),
}


def check_status(status: int, *_: object) -> int:
    """Raise a MemoryError if a native function could not allocate."""
    if status:
        raise MemoryError("jaxboost's native code ran out of memory.")
    return status


@functools.cache
def library() -> ctypes.CDLL | None:
    """The native kernels, or None if jaxboost was installed without a compiler or the system cannot load them."""
    spec = importlib.util.find_spec("jaxboost_native")
    if spec is None or spec.origin is None:
        return None
    try:
        loaded = ctypes.CDLL(str(Path(spec.origin).with_name(_FILE)))
    except OSError as error:
        warn_of_slow_path(f"cannot load its native kernels ({error})")
        return None
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
        if result is _STATUS:
            function.errcheck = check_status
    return loaded


_warned = False


def warn_of_slow_path(cause: str = "was installed without its native kernels", cure: str = HOW_TO_BUILD) -> None:
    """Say, once in a process, why the native kernels are not in use."""
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(f"jaxboost {cause}, so it is on the slow plain-XLA path. {cure}", stacklevel=2)
