"""The container of a model file: an .npz of plain arrays, one of which is a JSON header."""

import io
import json
import math
import os
import secrets
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from lightnson._base import limits
from lightnson.backends.arrays import Array

FilePath: TypeAlias = str | os.PathLike[str]

# Another program may have compressed the file, but weights do not shrink by much.
_MOST_INFLATION = 10
_FREE_BYTES = 1 << 26  # a file may unpack to this much more, since a small one can shrink far
_BYTES_PER_ENTRY = 256  # about what the .npy and zip formats add to each array


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """Open a file that takes this name once it is whole. Until then an older one stays."""
    if os.path.exists(path) and not os.path.isfile(path):
        error = IsADirectoryError if os.path.isdir(path) else OSError
        raise error(
            f"cannot save {os.fspath(path)!r}: it is a folder, a pipe or a device, which a file "
            "must not replace. Give the name of a regular file"
        )
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {os.fspath(path)!r}: its folder does not exist")
    scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with scratch.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            scratch.chmod(target.stat().st_mode)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write(path: FilePath, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """Write a model file under exactly this name."""
    text = json.dumps({"format": "lightnson", **header})
    limits.refuse_bytes("the file's header", len(text), limits.TEXT)
    n_bytes = len(text) + sum(array.nbytes + _BYTES_PER_ENTRY for array in arrays.values())
    limits.refuse_bytes("the file", n_bytes, limits.MODEL_FILE)
    with replacing(path) as file:
        np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
    """Read one .npy entry, allocating no more than the bytes that it really has."""
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{entry.filename} is compressed in an unknown way")
    with archive.open(entry) as file:
        data = io.BytesIO(file.read(entry.file_size + 1))  # to the end, where its CRC is checked
    if np.lib.format.read_magic(data) != (1, 0):
        raise ValueError(f"{entry.filename} is not a plain array")
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(data)
    if dtype.kind not in "iuf":
        raise ValueError(f"{entry.filename} holds {dtype} instead of numbers")
    values = np.frombuffer(data.getvalue(), dtype, offset=data.tell())
    if values.size != math.prod(shape):
        raise ValueError(
            f"{entry.filename} declares the shape {shape}, but has {values.size} values"
        )
    native = values.astype(dtype.newbyteorder("="))
    return native.reshape(shape, order="F" if fortran_order else "C")


def _read_arrays(file: BinaryIO) -> dict[str, Array]:
    most = min(_MOST_INFLATION * os.fstat(file.fileno()).st_size + _FREE_BYTES, limits.MODEL_FILE)
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            limits.refuse_bytes("unpacked, it", sum(entry.file_size for entry in entries), most)
            return {e.filename.removesuffix(".npy"): _read_array(archive, e) for e in entries}
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # zipfile and NumPy raise a dozen kinds between them
        raise ValueError(f"it is not a whole .npz file ({error})") from error


def read(path: FilePath) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return a file's header and arrays. Nothing is ever unpickled."""
    with open(path, "rb") as file:
        arrays = _read_arrays(file)
    text = arrays.pop("header", np.frombuffer(b"null", np.uint8))
    limits.refuse_bytes("its header", text.nbytes, limits.TEXT)
    header = json.loads(text.tobytes())
    if not isinstance(header, dict) or header.get("format") != "lightnson":
        raise ValueError("it is not a lightnson model")
    return header, arrays


def checked_arrays(
    arrays: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]], dtype: Any
) -> dict[str, Array]:
    """Return a file's arrays in this type, if they are finite and have exactly these shapes."""
    if strange := sorted(arrays.keys() ^ shapes.keys()):
        raise ValueError(f"its array {strange[0]!r} is missing or has no place")
    with np.errstate(over="ignore"):
        result = {name: np.ascontiguousarray(array, dtype) for name, array in arrays.items()}
    for name, array in result.items():
        if array.shape != shapes[name]:
            raise ValueError(f"its array {name!r} is {array.shape}, but should be {shapes[name]}")
        if not np.isfinite(array).all():
            raise ValueError(f"its array {name!r} is not finite")
    return result
