"""The "gpu" backend: CUDA kernels, run through CuPy."""

from .backend import GpuBackend

__all__ = ["GpuBackend"]
