"""Read what users pass to inference: its settings, labelings, evidence and names."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lightnson._base import checks
from lightnson._tables.frames import row_index
from lightnson.backends.arrays import Array

from .factors import integers

MEMORY = 2e9  # bytes that a junction tree may take
DAMPING = 0.3
TOL = 1e-6

_LARGEST_STATE = 2**62  # a larger one is cut to this, to fit int64 and be refused as out of range

# Each variable's name, with those of its states.
Names: TypeAlias = dict[str, list[str]]


class Options(NamedTuple):
    """The user's settings, checked."""

    method: str
    memory: float = MEMORY
    max_sweeps: int | None = None
    damping: float = DAMPING
    tol: float = TOL
    thorough: bool = True  # False keeps "auto" from the methods that take many seconds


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


def _distinct(what: str, names: Any, count: int) -> list[str]:
    listed = [] if isinstance(names, str) else list(names)
    if (
        not all(isinstance(name, str) for name in listed)
        or not len(set(listed)) == len(listed) == count
    ):
        raise ValueError(f"{what} must list {count} different strings")
    return list(map(str, listed))


def read_names(variables: Any, states: Any, n_states: Array) -> Names | None:
    """Check both arguments. Where only one is given, the other is numbers written as text."""
    if variables is None and states is None:
        return None
    sizes = n_states.tolist()
    variables = map(str, range(len(sizes))) if variables is None else variables
    states = [map(str, range(size)) for size in sizes] if states is None else list(states)
    if len(states) != len(sizes):
        raise ValueError(f"state_names must have a list for each of the {len(sizes)} variables")
    each = [_distinct(f"state_names[{v}]", own, sizes[v]) for v, own in enumerate(states)]
    return dict(zip(_distinct("variable_names", variables, len(sizes)), each, strict=True))


def _number(argument: str, key: Any, names: list[str], what: str) -> int:
    """Return a name's place. An integer is always a place, even among names such as "1" and "2"."""
    if checks.is_integer(key) and 0 <= key < len(names):
        return int(key)
    return checks.position(argument, key, names, what)


def numbered(evidence: Any, names: Names | None) -> Any:
    """Return evidence with numbers in place of any names."""
    index = row_index(evidence)
    if names is not None and index is not None and all(isinstance(key, str) for key in index):
        evidence = dict(evidence.dropna())  # a row of a frame
    if names is None or not isinstance(evidence, Mapping):
        return evidence
    variables = list(names)
    result = {}
    for key, state in evidence.items():
        v = _number("evidence", key, variables, "variable")
        if v in result:
            raise ValueError(f"evidence names the variable {variables[v]!r} twice")
        result[v] = _number(f"evidence[{key!r}]", state, names[variables[v]], "state")
    return result


def required(names: Names | None) -> Names:
    """Return the names, or raise if there are none."""
    if names is None:
        raise ValueError("this graph has no names; give FactorGraph variable_names")
    return names
