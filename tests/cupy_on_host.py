"""A stand-in for CuPy, which runs the real .cu source on the host.

It has only the names and keywords that the backend uses, and `test_cuda.py` holds each of them to
the installed CuPy. Like CuPy, it never mixes or converts arrays silently. Unlike CuPy, it checks
a launch's arguments against the kernel's parameters, and poisons memory that was not written.
"""

import collections
import ctypes
import os
import re
import shutil
import subprocess
import tempfile
import types
from pathlib import Path

import numpy as np

COMPILER = shutil.which(os.environ.get("CXX", "c++"))
FLAGS = os.environ.get("CXXFLAGS", "-O2").split()
counts = collections.Counter()  # of transfers and launches


def _inner(array):
    if not isinstance(array, ndarray):
        raise TypeError(f"Unsupported type {type(array)}")
    return array._values


def _operand(value):
    return value if isinstance(value, int | float | np.generic) else _inner(value)


def _key(key):
    if isinstance(key, tuple):
        return tuple(map(_key, key))
    return key if isinstance(key, slice | int | types.EllipsisType | None) else _inner(key)


def _launched(values):
    counts["launches"] += 1
    return ndarray(values)


def _into(out, values):
    """Return a new result, or write it to `out`, which must fit exactly."""
    if out is None:
        return _launched(values)
    if (out.shape, out.dtype) != (values.shape, values.dtype) or not _inner(out).flags.c_contiguous:
        raise ValueError("out has the wrong shape, type or strides")
    out[...] = ndarray(values)
    return out


class ndarray:
    __array_ufunc__ = None

    def __init__(self, values):
        self._values = np.asarray(values)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`")

    def __bool__(self):
        raise TypeError("this would wait for the device unnoticed")

    shape = property(lambda self: self._values.shape)
    dtype = property(lambda self: self._values.dtype)
    size = property(lambda self: self._values.size)
    T = property(lambda self: ndarray(self._values.T))

    def __len__(self):
        return len(self._values)

    def __getitem__(self, key):
        return (_launched if isinstance(key, ndarray) else ndarray)(self._values[_key(key)])

    def __setitem__(self, key, value):
        counts["launches"] += 1
        self._values[_key(key)] = _operand(value)

    def __iadd__(self, other):
        return _into(self, self._values + _operand(other))

    def __imul__(self, other):
        return _into(self, self._values * _operand(other))

    def get(self):
        counts["downloads"] += 1
        return self._values.copy()

    def astype(self, dtype, *, copy=True):
        return ndarray(self._values.astype(dtype, copy=copy))

    def copy(self):
        return _launched(self._values.copy())

    def ravel(self):
        return ndarray(self._values.ravel())

    def reshape(self, *shape):
        return ndarray(self._values.reshape(*shape))

    def sum(self, axis=None, *, out=None):
        with np.errstate(all="ignore"):
            return _into(out, self._values.sum(axis=axis))


def asarray(a):
    counts["uploads"] += not isinstance(a, ndarray)
    return a if isinstance(a, ndarray) else ndarray(np.array(a))


def empty(shape, dtype):
    return ndarray(np.full(shape, np.nan if np.dtype(dtype).kind == "f" else -(2**30), dtype))


def zeros(shape, dtype):
    return _launched(np.zeros(shape, dtype))


def empty_like(prototype):
    return ndarray(np.full_like(_inner(prototype), np.nan))


def zeros_like(a):
    return _launched(np.zeros_like(_inner(a)))


def concatenate(tup):
    return _launched(np.concatenate([_inner(array) for array in tup]))


def argsort(a):
    return _launched(np.argsort(_inner(a)))


def dot(a, b, out=None):
    with np.errstate(all="ignore"):
        return _into(out, np.dot(_inner(a), _inner(b)))


def _argument(value, declared):
    """Return the bytes that a launch would pass, if the kernel would read them rightly."""
    if value is None and declared.endswith("*"):
        return np.zeros(1, np.uintp)
    if isinstance(value, ndarray):
        if not value._values.flags.c_contiguous:
            raise ValueError("a kernel would misread a strided array")
        passed, result = f"{value.dtype}*", np.array([value._values.ctypes.data], np.uintp)
    else:
        result = np.array([_operand(value)])  # Python's numbers are passed with 64 bits
        passed = str(result.dtype)
    if passed != declared:
        raise TypeError(f"a kernel would misread {passed} as {declared}")
    return result


class RawModule:
    def __init__(self, *, code, options):
        exports = "".join(f"\nEXPORT({name})" for name in re.findall(r"\nKERNEL (\w+)", code))
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(folder) / "kernels.cpp", Path(folder) / "kernels.so"
            source.write_text(code + exports)
            header = ["-include", Path(__file__).with_name("cuda_on_host.h")]
            flags = [*options, *FLAGS, "-shared", "-fPIC"]
            subprocess.run([COMPILER, *flags, *header, source, "-o", library], check=True)
            self._library = ctypes.CDLL(str(library))

    def get_function(self, name):
        signature = self._library[f"signature_{name}"]
        signature.restype = ctypes.c_char_p
        parameters, launch = signature().decode().split(), self._library[f"launch_{name}"]

        def kernel(grid, block, args):
            (n_blocks,), (n_threads,) = grid, block
            if not (0 < n_blocks < 2**31 and 0 < n_threads <= 1024 and isinstance(args, tuple)):
                raise ValueError("invalid launch")
            values = [_argument(*pair) for pair in zip(args, parameters, strict=True)]
            counts["launches"] += 1
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            launch(n_blocks, n_threads, pointers)

        return kernel


cuda = types.SimpleNamespace(
    runtime=types.SimpleNamespace(getDeviceCount=lambda: 1, getDevice=lambda: 0)
)
