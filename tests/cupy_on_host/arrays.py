"""Device arrays. NumPy's functions reach them as they reach CuPy's, through its two protocols."""

import types
import weakref

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .device import Memory, count, get_current_stream, queue, refuse_in_capture

FUNCTIONS = {  # with their keywords
    **dict.fromkeys(["arange", "broadcast_to", "clip", "swapaxes", "where"], ()),
    **dict.fromkeys(["concatenate", "cumsum", "sort", "take_along_axis"], ("axis",)),
    "argsort": ("axis", "kind"),
    "searchsorted": ("side",),
}
POINTED_TO = {}  # for cuBLAS: by address, the memory that it lies in


def _unwrap(value, memories):
    """Return an operand as NumPy's, and note its memory."""
    if isinstance(value, ndarray):
        memories.append(value._memory)
        return value._values
    if isinstance(value, list | tuple):
        return type(value)(_unwrap(item, memories) for item in value)
    if not isinstance(value, int | float | np.generic | slice | types.EllipsisType | None):
        raise TypeError(f"Unsupported type {type(value)}")
    return value


def _compute(function, *operands, out=None, **keywords):
    """Queue a NumPy function of device arrays and scalars."""
    reads = []
    values = _unwrap(operands, reads)
    if out is None:
        memory = Memory()
        return ndarray(queue(lambda: function(*values, **keywords), reads, [memory]), memory)
    target = out._values
    queue(lambda: function(*values, out=target, **keywords), reads, [out._memory])
    return out


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, values, memory):
        self._values = np.asarray(values)
        self._memory = memory

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`")

    def __bool__(self):
        raise TypeError("this would wait for the device unnoticed")

    def __array_ufunc__(self, ufunc, method, *operands, out=(None,)):
        if ufunc is np.matmul:
            refuse_in_capture("CuPy's cuBLAS")
        elif ufunc.signature:  # such as vecdot
            return NotImplemented
        return _compute(ufunc, *operands, out=out[0]) if method == "__call__" else NotImplemented

    def __array_function__(self, function, types, operands, keywords):
        if function is np.concatenate and len(operands[0]) > 8:
            count("uploads", 3)  # CuPy then sends the parts' addresses, sizes and strides
        own = {"asarray": asarray, "empty": empty, "put_along_axis": put_along_axis}
        if function.__name__ in own:
            return own[function.__name__](*operands, **keywords)
        if function.__name__ not in FUNCTIONS:
            return NotImplemented
        if function is np.concatenate and "out" in keywords:
            return _compute(function, *operands, **keywords)
        if unknown := keywords.keys() - {*FUNCTIONS[function.__name__]}:
            raise TypeError(f"{function.__name__} got the unexpected keywords {unknown}")
        return _compute(function, *operands, **keywords)

    shape = property(lambda self: self._values.shape)
    dtype = property(lambda self: self._values.dtype)
    size = property(lambda self: self._values.size)
    flags = property(lambda self: self._values.flags)
    T = property(lambda self: self._view(self._values.T))

    @property
    def data(self):
        address = self._values.ctypes.data
        POINTED_TO[address] = weakref.ref(self._memory)
        return types.SimpleNamespace(ptr=address)

    def _view(self, values):
        return ndarray(values, self._memory)

    def __len__(self):
        return len(self._values)

    def __getitem__(self, key):
        indices = []
        plain = _unwrap(key if isinstance(key, tuple) else (key,), indices)
        if indices:
            return _compute(np.ndarray.__getitem__, self, key)
        return self._view(self._values[plain if ... in plain else (*plain, ...)])

    def __setitem__(self, key, value):
        reads = []
        target, (key, value) = self._values, _unwrap((key, value), reads)
        queue(lambda: target.__setitem__(key, value), reads, [self._memory])

    def get(self):
        refuse_in_capture("a transfer")
        count("downloads")
        count("downloaded bytes", self._values.nbytes)
        values = queue(self._values.copy, [self._memory])
        get_current_stream().synchronize()
        return values

    def set(self, arr):
        refuse_in_capture("a transfer")
        if (arr.shape, arr.dtype) != (self.shape, self.dtype) or not self.flags.c_contiguous:
            raise ValueError("the arrays differ in shape or type, or the target is strided")
        count("uploads")
        queue(lambda: np.copyto(self._values, arr), writes=[self._memory])

    def astype(self, dtype, *, order="K", copy=True):
        same = dtype == self.dtype and not copy
        return self if same else _compute(lambda values: values.astype(dtype, order), self)

    def take(self, indices, axis=None):
        return _compute(np.take, self, indices, axis=axis)

    def copy(self):
        return _compute(np.ndarray.copy, self)

    def ravel(self):
        return self.reshape(-1)

    def reshape(self, *shape):
        if self.flags.c_contiguous:
            return self._view(self._values.reshape(*shape))
        return self.copy().reshape(*shape)

    def view(self, dtype):
        return self._view(self._values.view(dtype))

    def mean(self, axis=None):
        return _compute(np.mean, self, axis=axis)

    def min(self, axis=None, *, keepdims=False):
        return _compute(np.min, self, axis=axis, keepdims=keepdims)

    def max(self, axis=None, *, keepdims=False):
        return _compute(np.max, self, axis=axis, keepdims=keepdims)

    def sort(self, axis=-1):
        if not self.flags.c_contiguous:
            raise NotImplementedError("Sorting non-contiguous array is not supported.")
        self[...] = np.sort(self, axis=axis)

    def sum(self, axis=None):
        return _compute(np.sum, self, axis=axis)


def empty(shape, dtype):
    poison = {"f": np.nan, "i": -(2**30)}.get(np.dtype(dtype).kind)
    values = np.empty(shape, dtype) if poison is None else np.full(shape, poison, dtype)
    return ndarray(values, Memory())


def full(shape, fill_value, dtype):
    return _compute(lambda: np.full(shape, fill_value, dtype))


def asarray(a):
    if isinstance(a, ndarray):
        return a
    refuse_in_capture("a transfer")
    if a.ndim > 1 and a.flags.f_contiguous and not a.flags.c_contiguous:  # CuPy keeps that order
        return asarray(a.T).T
    result = empty(a.shape, a.dtype)
    result.set(a)
    return result


def put_along_axis(arr, indices, values, axis):
    reads = []
    operands = _unwrap((arr, indices, values), reads)
    queue(lambda: np.put_along_axis(*operands, axis), reads, [arr._memory])


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else a.copy()


def concatenate(tup):
    return _compute(np.concatenate, tup)


def dot(a, b, out=None):
    refuse_in_capture("CuPy's cuBLAS")
    return _compute(np.dot, a, b, out=out)
