"""The type of the arrays that backends compute on."""

from typing import Any, TypeAlias

Array: TypeAlias = Any  # an array of the backend's `xp`: NumPy's, or CuPy's on a GPU
