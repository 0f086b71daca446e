"""Check the arrays that users compute with themselves: their device, shape and values."""

from typing import Any

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .checks import is_cupy


def is_on_device(array: Any) -> bool:
    """Return whether this is an array of CuPy's, or of another library, on a GPU."""
    return is_cupy(array) or hasattr(array, "__cuda_array_interface__")


def placed(name: str, array: Any, backend: Backend, shape: tuple[int | str, ...]) -> Array:
    """Return numbers on the backend's device. Text in the `shape` stands for any length."""
    if is_on_device(array) and backend.xp is np:
        raise ValueError(
            f"{name} is on a GPU, but the backend is {backend.name!r}. Set backend='gpu', or copy "
            f"it to the host, as with {name}.get()"
        )
    if is_on_device(array):
        array = backend.xp.asarray(array)
    elif type(array) is not np.ndarray or array.dtype.kind != "f":
        try:
            array = np.ma.filled(np.ma.asarray(array, np.float64), np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be an array of numbers: {error}") from None
    pairs = zip(array.shape, shape, strict=False)
    if len(array.shape) != len(shape) or any(a != b and not isinstance(b, str) for a, b in pairs):
        wanted = str(shape).replace("'", "")
        raise ValueError(f"{name} must have the shape {wanted}, but has {array.shape}")
    return backend.to_device(array)


def largest(name: str, array: Array, backend: Backend) -> float:
    """Return the largest magnitude in an array on the device. Raise if any is not finite."""
    if not array.size:
        return 0.0
    (found,) = backend.to_host([np.maximum(array.max() * 1.0, array.min() * -1.0)])
    if not np.isfinite(found):
        (values,) = backend.to_host([array])
        place = np.argwhere(~np.isfinite(values))[0].tolist()
        raise ValueError(f"{name} must be finite, but {name}{place} is {values[*place]}")
    return float(found)


def batch_last(array: Array, dtype: Any) -> Array:
    """Return (n, m) as the kernels read it, (m, n). One that is laid out so is not copied."""
    transposed = array.T
    if transposed.flags.c_contiguous and transposed.dtype == dtype:
        return transposed
    return transposed.astype(dtype, order="C")
