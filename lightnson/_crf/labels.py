"""Labels as users write them, and as codes."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import _checks
from ..backends.families import Array
from .examples import Example, items

UNKNOWN, UNSEEN = -1, -2  # codes: not given; and not among the classes


def _is_unknown(label: Any) -> bool:
    if label is None or type(label).__name__ == "NAType":
        return True
    return isinstance(label, numbers.Real) and (label == -1 or math.isnan(label))


def _of_example(name: str, labels: Any, shape: tuple[int, ...]) -> list[Any]:
    if labels is None or isinstance(labels, Mapping):
        array = np.full(shape, None)
        for key, label in (labels or {}).items():
            try:
                array[np.unravel_index(key, shape) if _checks.is_integer(key) else key] = label
            except (ValueError, IndexError):
                raise ValueError(f"{name} names variable {key!r}, but there are {shape}") from None
    else:
        array = np.array(list(labels) if isinstance(labels, str) else labels, object)
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, like its features: {array.shape}")
    return array.ravel().tolist()


def read_labels(name: str, y: Any, examples: Sequence[Example]) -> list[list[Any]]:
    """Return each example's labels in a flat list. An item may also be a dict, or None."""
    pairs = enumerate(zip(items(name, y, len(examples)), examples, strict=True))
    return [_of_example(f"{name}[{i}]", labels, example.shape) for i, (labels, example) in pairs]


def _distinct(labels: Sequence[list[Any]]) -> set[Any]:
    try:
        return set().union(*labels)
    except TypeError as error:
        raise ValueError(f"labels must be integers or strings ({error})") from None


def find_classes(labels: Sequence[list[Any]]) -> Array:
    """Return the labels that occur, sorted."""
    known = [label for label in _distinct(labels) if not _is_unknown(label)]
    if not known:
        raise ValueError("y has no known label")
    whole = [isinstance(a, numbers.Real | np.bool_) and float(a).is_integer() for a in known]
    if not (all(whole) or all(isinstance(label, str) for label in known)):
        raise ValueError(
            f"labels must be all integers or all strings, but y has {_checks.listed(known)}"
        )
    classes = np.sort(known)
    return classes.astype(np.int64) if classes.dtype.kind == "f" else classes


def encode(labels: Sequence[list[Any]], classes: Array) -> list[Array]:
    """Return each label's place among the classes."""
    codes = {label: UNKNOWN if _is_unknown(label) else UNSEEN for label in _distinct(labels)}
    codes |= {label: code for code, label in enumerate(classes.tolist())}
    return [np.fromiter(map(codes.__getitem__, row), np.int64, len(row)) for row in labels]
