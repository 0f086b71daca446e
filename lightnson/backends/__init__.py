"""The numerical backends. Internal: users choose one by name, with ``backend=``."""

import os

from .protocol import Backend

NAMES = ("cpu", "gpu", "numpy")


def get_backend(name: str | None = None, n_threads: int | None = None) -> Backend:
    """Return the named backend; None reads ``LIGHTNSON_BACKEND``, and else means "cpu"."""
    origin = "backend"
    if name is None:
        origin = "LIGHTNSON_BACKEND"
        name = os.environ.get("LIGHTNSON_BACKEND") or "cpu"
    if name == "cpu":
        from .cpu import CpuBackend

        return CpuBackend(n_threads)
    if name == "numpy":
        from .reference import ReferenceBackend

        return ReferenceBackend(n_threads)
    if name == "gpu":
        from .cuda import GpuBackend

        return GpuBackend(n_threads)
    raise ValueError(f"{origin} must be one of {NAMES}, got {name!r}")
