"""Compile the .cu source with a C++ compiler, and launch its kernels with their types checked."""

import ctypes
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from .arrays import ndarray
from .device import queue

COMPILER = shutil.which(os.environ.get("CXX", "c++"))
FLAGS = os.environ.get("CXXFLAGS", "-O2").split()


def _argument(value, declared):
    """Return the bytes that a launch would pass, if the kernel would read them rightly."""
    declared = declared.removeprefix("const_")
    if value is None and declared.endswith("*"):
        return np.zeros(1, np.uintp)
    if isinstance(value, ndarray):
        if not value.flags.c_contiguous:
            raise ValueError("a kernel would misread a strided array")
        passed, result = f"{value.dtype}*", np.array([value._values.ctypes.data], np.uintp)
    elif isinstance(value, int | float | np.generic):
        result = np.array([value])  # Python's numbers are passed with 64 bits
        passed = str(result.dtype)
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
            frozen = [_argument(*pair) for pair in pairs]
            arrays = [(a._memory, declared) for a, declared in pairs if isinstance(a, ndarray)]

            def run():
                pointers = (ctypes.c_void_p * len(frozen))(*(part.ctypes.data for part in frozen))
                launch(n_blocks, n_threads, pointers)

            writes = [memory for memory, declared in arrays if not declared.startswith("const_")]
            queue(run, [memory for memory, _ in arrays], writes)

        return kernel
