"""cuBLAS through `ctypes`. CuPy refuses its own products during a capture, and cuBLAS does not."""

import ctypes
import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_double, c_float, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from lightnson.backends.arrays import Array

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for its largest cards
RESULT_ON_HOST = 0  # cuBLAS's pointer modes
RESULT_ON_DEVICE = 1

_HANDLE = _STREAM = _ON_DEVICE = c_void_p
_TYPES: dict[str, tuple[str, Any]] = {"float32": ("S", c_float), "float64": ("D", c_double)}

# The arguments of each function that is called. They all return a status.
SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(_HANDLE)],
    "cublasSetStream_v2": [_HANDLE, _STREAM],
    "cublasSetWorkspace_v2": [_HANDLE, _ON_DEVICE, c_size_t],
    "cublasSetPointerMode_v2": [_HANDLE, c_int],
}
for _letter, _real in _TYPES.values():
    _with_stride = [_ON_DEVICE, c_int]
    SIGNATURES[f"cublas{_letter}dot_v2"] = [_HANDLE, c_int, *_with_stride * 2, _ON_DEVICE]
    SIGNATURES[f"cublas{_letter}gemm_v2"] = [
        *(_HANDLE, c_int, c_int),  # whether each factor is transposed
        *(c_int, c_int, c_int),  # the sizes
        *(POINTER(_real), *_with_stride, *_with_stride),  # alpha A B
        *(POINTER(_real), *_with_stride),  # + beta C
    ]


def load_library() -> Any:
    """Return the cuBLAS that CuPy uses. CuPy finds it through the same package."""
    pathfinder = importlib.import_module("cuda.pathfinder")
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)


def _operand(matrix: Array) -> tuple[int, int]:
    """Return 1 for a transposed view and else 0, and the length of its rows in memory."""
    rows, columns = matrix.shape
    if matrix.flags.c_contiguous:
        return 0, columns
    if matrix.flags.f_contiguous:
        return 1, rows
    raise ValueError("a factor must be contiguous, or the transpose of such an array")


class Blas:
    """One device's cuBLAS handle. Threads take turns with it, inside `bound`."""

    def __init__(self) -> None:
        self._library = load_library()
        for name, arguments in SIGNATURES.items():
            getattr(self._library, name).argtypes = arguments
        self._lock = threading.Lock()
        self._handle = _HANDLE()
        self._call("cublasCreate_v2")

    def _call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._library, name)(self._handle, *arguments)
        if status:
            raise RuntimeError(f"{name} failed with the cuBLAS status {status}")

    @contextmanager
    def bound(self, stream: Any, workspace: Array) -> Iterator[None]:
        """Send products to this stream. No other stream may use the workspace at the same time."""
        with self._lock:
            self._call("cublasSetStream_v2", stream.ptr)
            # This comes second, because setting the stream forgets the workspace.
            self._call("cublasSetWorkspace_v2", workspace.data.ptr, workspace.size)
            yield

    def product(self, a: Array, b: Array, out: Array, add: bool) -> None:
        """Write a @ b to `out`, or add it.

        cuBLAS reads matrices by columns, so it sees their transposes, and is asked for bᵀ aᵀ.
        """
        if not (a.size and b.size):  # such arrays have no address
            if not add:
                out[...] = 0
            return
        letter, real = _TYPES[out.dtype.name]
        a_transposed, a_stride = _operand(a)
        b_transposed, b_stride = _operand(b)
        rows, columns = out.shape
        self._call(
            f"cublas{letter}gemm_v2",
            *(b_transposed, a_transposed, columns, rows, len(b)),
            *(real(1), b.data.ptr, b_stride, a.data.ptr, a_stride),
            *(real(add), out.data.ptr, columns),
        )

    def squared_length(self, vector: Array, out: Array) -> None:
        """Write vector · vector to `out` on the device, so that the host need not wait."""
        letter, _ = _TYPES[out.dtype.name]
        values = vector.data.ptr
        self._call("cublasSetPointerMode_v2", RESULT_ON_DEVICE)
        try:
            self._call(f"cublas{letter}dot_v2", vector.size, values, 1, values, 1, out.data.ptr)
        finally:
            self._call("cublasSetPointerMode_v2", RESULT_ON_HOST)


_creating = threading.Lock()


@cache
def _of_device(cupy: Any, device: int) -> Blas:
    return Blas()


def current_blas(cupy: Any) -> Blas:
    """Return the current device's handle. It is kept, since freeing one stalls every stream."""
    with _creating:
        return _of_device(cupy, cupy.cuda.runtime.getDevice())
