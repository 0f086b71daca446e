"""Read labelings and evidence."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson.backends.arrays import Array

from .factors import integers

_LARGEST_STATE = 2**62  # a larger one is cut to this, to fit int64 and be refused as out of range


def is_unknown(label: Any) -> bool:
    """Return whether a label is None, pandas' NA, NaN or -1."""
    if label is None or type(label).__name__ == "NAType":
        return True
    return isinstance(label, numbers.Real) and (label == -1 or math.isnan(label))


def read_labels(name: str, labels: Any, n_states: Array, shape: tuple[int, ...], low: int) -> Array:
    """Return a state of at least `low` for each variable, (V,)."""
    array = integers(name, labels)
    if array.shape not in (shape, n_states.shape):
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}")
    array = array.ravel()
    outside = (array < low) | (array >= n_states)
    if outside.any():
        v = outside.argmax()
        raise ValueError(
            f"{name} has state {array[v]} for variable {v}, which has {n_states[v]}, counted from 0"
        )
    return array


def find_variable(
    name: str, key: Any, shape: tuple[int, ...], from_end: bool = False
) -> tuple[Any, ...]:
    """Return a variable's index into labels of this shape, given that or its flat index.

    With `from_end`, a negative index counts from the end.
    """

    def in_range(i: Any, size: int) -> bool:
        low = -size if from_end else 0
        return checks.is_integer(i) and low <= i < size

    index = key if isinstance(key, tuple) else (key,)
    sizes = shape if isinstance(key, tuple) else (math.prod(shape),)
    if len(index) != len(sizes) or not all(map(in_range, index, sizes)):
        count = " × ".join(map(str, shape))
        raise ValueError(f"{name} names variable {key!r}, but there are {count}, counted from 0")
    return key if isinstance(key, tuple) else np.unravel_index(int(key) % sizes[0], shape)


def read_evidence(evidence: Any, n_states: Array, shape: tuple[int, ...]) -> Array | None:
    """Return each variable's given state, or -1; or None if there is no evidence."""
    if evidence is None:
        return None
    if isinstance(evidence, Mapping):
        labels = np.full(shape, -1)
        for key, state in evidence.items():
            index = find_variable("evidence", key, shape)
            state = checks.integer(f"the evidence for variable {key}", state, 0)
            labels[index] = min(state, _LARGEST_STATE)
        evidence = labels
    return read_labels("evidence", evidence, n_states, shape, -1)
