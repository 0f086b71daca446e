"""The container of a model file: an .npz of plain arrays, one of which is a JSON header."""

import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from ._version import __version__
from .backends.families import Array

FilePath: TypeAlias = str | os.PathLike[str]

FORMAT_VERSION = 0  # not yet frozen


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """Open a file that takes this name once it is whole. Until then an older one stays."""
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
    stamp = {"format": "lightnson", "version": FORMAT_VERSION, "written_by": __version__}
    text = json.dumps({**stamp, **header})
    with replacing(path) as file:
        np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
    """Read one .npy entry, allocating no more than the bytes that it really has."""
    with archive.open(entry) as file:
        if np.lib.format.read_magic(file) != (1, 0):
            raise ValueError(f"{entry.filename} is not a plain array")
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.kind not in "iuf":
            raise ValueError(f"{entry.filename} holds {dtype} instead of numbers")
        values = np.frombuffer(file.read(), dtype).astype(dtype.newbyteorder("="))
    return values.reshape(shape, order="F" if fortran_order else "C")


def read(path: FilePath) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return a file's header and arrays. Nothing is ever unpickled."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                arrays = {
                    entry.filename.removesuffix(".npy"): _read_array(archive, entry)
                    for entry in archive.infolist()
                }
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise ValueError(f"it is not a whole .npz file ({error})") from error
    header = json.loads(arrays.pop("header").tobytes()) if "header" in arrays else None
    if not isinstance(header, dict) or header.get("format") != "lightnson":
        raise ValueError("it is not a lightnson model")
    if header.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"its format is version {header.get('version')}, from lightnson "
            f"{header.get('written_by')}, and this one reads {FORMAT_VERSION}; upgrade lightnson"
        )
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
