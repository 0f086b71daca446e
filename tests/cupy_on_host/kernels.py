"""Compile the .cu source with a C++ compiler, and launch its kernels with their types checked."""

import ctypes
import functools
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from .arrays import ndarray
from .device import queue

COMPILER = shutil.which(os.environ.get("CXX", "c++"))
FLAGS = os.environ.get("CXXFLAGS", "-O2").split()


_name = functools.cache(str)  # of a dtype, which NumPy is slow to spell


def _argument(value, declared):
    """Return the 8 bytes that a launch would pass, if the kernel would read them rightly."""
    declared = declared.removeprefix("const_")
    if value is None and declared.endswith("*"):
        return bytes(8)
    if isinstance(value, ndarray):
        values = value._values
        if not values.flags.c_contiguous:
            raise ValueError("a kernel would misread a strided array")
        passed, result = f"{_name(values.dtype)}*", struct.pack("P", values.ctypes.data)
    elif isinstance(value, int | float | np.generic):
        number = np.array(value)  # Python's numbers are passed with 64 bits
        passed, result = _name(number.dtype), number.tobytes().ljust(8, b"\0")
    else:
        raise TypeError(f"Unsupported type {type(value)}")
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
            pairs = list(zip(args, parameters, strict=True))
            frozen = ctypes.create_string_buffer(b"".join([_argument(*pair) for pair in pairs]))
            arrays = [(a._memory, declared) for a, declared in pairs if isinstance(a, ndarray)]

            def run():
                first = ctypes.addressof(frozen)
                count = len(parameters)  # the arguments themselves must not be kept alive
                pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
                launch(n_blocks, n_threads, pointers)

            writes = [memory for memory, declared in arrays if not declared.startswith("const_")]
            queue(run, [memory for memory, _ in arrays], writes)

        return kernel
