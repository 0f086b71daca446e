"""The cuBLAS functions that the backend calls, on raw addresses and by columns, as NVIDIA's are."""

import ctypes
from functools import partial

import numpy as np

from .arrays import POINTED_TO
from .device import STREAMS, CudaError, queue

INVALID_VALUE = 7


def _memory(address):
    memory = POINTED_TO.get(address, lambda: None)()
    if memory is None:
        raise CudaError("cuBLAS was given an address that is not the device's")
    return memory


def _matrix(real, address, rows, columns, stride):
    """View memory that holds a matrix column by column."""
    size = ctypes.sizeof(real)
    values = (real * (stride * (columns - 1) + rows)).from_address(address)
    return np.ndarray((rows, columns), real, values, strides=(size, size * stride))


def _function(body):
    """Convert the arguments as `ctypes` would, by the `argtypes` that the caller has set."""

    def call(*arguments):
        for kind, value in zip(call.argtypes, arguments, strict=True):
            kind.from_param(value)
        return body(*arguments[1:]) or 0

    return call


class Library:
    """It serves one handle."""

    def __init__(self):
        self._stream = self._workspace = None
        self._results_on_device = False
        self.cublasCreate_v2 = _function(lambda: None)
        self.cublasSetStream_v2 = _function(self._set_stream)
        self.cublasSetWorkspace_v2 = _function(self._set_workspace)
        self.cublasSetPointerMode_v2 = _function(partial(setattr, self, "_results_on_device"))
        for letter, real in ("S", ctypes.c_float), ("D", ctypes.c_double):
            setattr(self, f"cublas{letter}gemm_v2", _function(partial(self._gemm, real)))
            setattr(self, f"cublas{letter}dot_v2", _function(partial(self._dot, real)))

    def _set_stream(self, pointer):
        self._stream, self._workspace = STREAMS[pointer], None

    def _set_workspace(self, address, size):
        self._workspace = address

    def _queue(self, action, reads, out):
        if self._workspace is None:
            raise CudaError("cuBLAS would allocate a workspace of its own")
        writes = [_memory(out), _memory(self._workspace)]
        queue(action, [_memory(address) for address in reads], writes, self._stream)

    def _gemm(self, real, transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        if self._results_on_device:
            raise CudaError("cuBLAS would look for alpha and beta on the device")
        a_shape = (k, m) if transpose_a else (m, k)
        b_shape = (n, k) if transpose_b else (k, n)
        if min(m, n, k) < 1 or lda < a_shape[0] or ldb < b_shape[0] or ldc < m:
            return INVALID_VALUE
        left, right = _matrix(real, a, *a_shape, lda), _matrix(real, b, *b_shape, ldb)
        out, alpha, beta = _matrix(real, c, m, n, ldc), alpha.value, beta.value

        def run():
            product = (left.T if transpose_a else left) @ (right.T if transpose_b else right)
            out[...] = alpha * product + (beta * out if beta else 0)

        return self._queue(run, [a, b], c)

    def _dot(self, real, n, x, x_stride, y, y_stride, result):
        if not self._results_on_device:
            raise CudaError("cuBLAS would wait, and write its result to the host")
        left, right = _matrix(real, x, 1, n, x_stride), _matrix(real, y, 1, n, y_stride)
        out = _matrix(real, result, 1, 1, 1)
        self._queue(lambda: np.copyto(out, left @ right.T), [x, y], result)
