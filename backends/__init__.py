"""The numerical backends. Internal: users choose one by name, with ``backend=``."""

if __name__ != "lightnson.backends":
    # Numba's cache records module names, so one import under another name would spoil it.
    raise ImportError(f"import this package as 'lightnson.backends', not as {__name__!r}")

import os

from .protocol import Backend

NAMES = ("cpu", "gpu", "numpy")


def get_backend(name: str | None = None, n_threads: int | None = None) -> Backend:
    """Return the named backend; None reads ``LIGHTNSON_BACKEND``, and else means "cpu"."""
    origin = "backend"
    if name is None:
        origin, name = "LIGHTNSON_BACKEND", os.environ.get("LIGHTNSON_BACKEND") or "cpu"
    if name == "cpu":
        from .cpu import CpuBackend

        return CpuBackend(n_threads)
    if name == "numpy":
        from .reference import ReferenceBackend

        return ReferenceBackend(n_threads)
    if name == "gpu":
        from .cuda import GpuBackend

        return GpuBackend()
    raise ValueError(f"{origin} must be one of {NAMES}, got {name!r}")
