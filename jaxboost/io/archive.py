"""The container of jaxboost's files: a zip of one JSON header and plain arrays, with no pickle."""

import glob
import hashlib
import io
import json
import math
import os
import secrets
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxboost import limits

_HEADER = "header.json"


def write_archive(path: str | os.PathLike[str], header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Write beside `path`, then rename, so that `path` is at all times either the old file or the new."""
    text = json.dumps(header)
    size = len(text) + sum(array.nbytes + 128 for array in arrays.values())
    limits.require("Bytes in the file", size, limits.MAX_MODEL_BYTES)
    target = Path(path).resolve()
    partial = target.with_name(f"{_partial_prefix(target)}.{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                with archive.open(_HEADER, "w") as member:
                    member.write(text.encode())
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, np.asarray(array, order="C"), (1, 0), allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_unfinished_writes(path: Path) -> None:
    """Delete the temporary files that `write_archive` left for `path` when it was killed."""
    target = path.resolve()
    for partial in target.parent.glob(f"{glob.escape(_partial_prefix(target))}.{'?' * 16}.partial"):
        partial.unlink()


def _partial_prefix(target: Path) -> str:
    """How the names of a file's temporary copies begin: short enough for a file system, and unlike another file's."""
    name = target.name
    return f".{name}" if len(name) <= 50 else f".{name[:40]}.{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"


def read_archive(path: str | os.PathLike[str], kind: str, version: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Read a file whose header has this `kind` as its format, and a version no later than `version`."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = archive.infolist()
                limits.require("Unpacked bytes", sum(m.file_size for m in members), limits.MAX_MODEL_BYTES)
                header = json.loads(archive.read(_HEADER))
                if header["format"] != kind or type(header["version"]) is not int or header["version"] < 1:
                    raise ValueError(f"its header says {header['format']!r}, version {header['version']!r}")
                if header["version"] <= version:
                    names = [member.filename for member in members if member.filename != _HEADER]
                    return header, {name.removesuffix(".npy"): _read_array(archive.read(name)) for name in names}
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            OSError,
            RuntimeError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise ValueError(f"{os.fspath(path)} is not a {kind} file, or is truncated or damaged: {error}") from error
    raise ValueError(
        f"{os.fspath(path)} has format version {header['version']}, which is newer than the {version} that this "
        "jaxboost reads. Upgrade jaxboost-trees."
    )


def _read_array(content: bytes) -> np.ndarray:
    """Unlike `np.load`, this allocates only what the file really holds, whatever shape it claims."""
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.kind not in "fiub" or fortran_order or math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
        raise ValueError("an array is not plain numbers of the size that it claims")
    return np.frombuffer(content, dtype, offset=stream.tell()).reshape(shape).astype(dtype.newbyteorder("="))
