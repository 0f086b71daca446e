"""The "cpu" backend: Numba kernels on explicit SIMD vectors."""

from .backend import CpuBackend

__all__ = ["CpuBackend"]
