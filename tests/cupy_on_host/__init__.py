"""A stand-in for CuPy and cuBLAS, which runs the real .cu source on the host.

It has only the names and keywords that the backend uses, and `test_cuda.py` holds each of them to
the installed CuPy. Like CuPy, it never mixes or converts arrays silently. Unlike CuPy, it checks
a launch's arguments against the kernel's parameters, poisons memory that was not written, and
raises where a card would race or read freed memory.
"""

import sys
import types

from . import cublas, device
from .arrays import (
    FUNCTIONS,
    asarray,
    ascontiguousarray,
    concatenate,
    dot,
    empty,
    full,
    ndarray,
    put_along_axis,
)
from .device import CudaError, counts
from .kernels import COMPILER, RawModule

__all__ = [
    "COMPILER",
    "FUNCTIONS",
    "CudaError",
    "RawModule",
    "asarray",
    "ascontiguousarray",
    "concatenate",
    "counts",
    "cuda",
    "dot",
    "empty",
    "full",
    "get_default_memory_pool",
    "install",
    "ndarray",
    "put_along_axis",
]

cuda = types.SimpleNamespace(
    Graph=device.Graph,
    Stream=device.Stream,
    get_current_stream=device.get_current_stream,
    runtime=types.SimpleNamespace(
        getDeviceCount=lambda: 1,
        getDevice=lambda: 0,
        setDevice=lambda device: None,
        memGetInfo=lambda: (2**35, 2**35),
    ),
)


def get_default_memory_pool():
    return types.SimpleNamespace(free_bytes=lambda: 0)


def install(setitem=dict.__setitem__, setattr=setattr):
    """Take the place of CuPy and cuBLAS. A test passes `monkeypatch`'s methods."""
    from lightnson.backends.cuda import blas

    setitem(sys.modules, "cupy", sys.modules[__name__])
    setattr(blas, "load_library", cublas.Library)
