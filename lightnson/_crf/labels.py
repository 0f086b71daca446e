"""Labels as users write them, and as codes. A label's code is its index among the classes."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._columns import frames
from lightnson._discrete.labels import find_variable
from lightnson.backends.arrays import Array

from .examples import Example, items

UNKNOWN = -1  # the code of a label that is not given
UNSEEN = -2  # the code of a label that is not among the classes


def _is_unknown(label: Any) -> bool:
    """Return whether a label is None, pandas' NA, NaN or -1."""
    if label is None or type(label).__name__ == "NAType":
        return True
    return isinstance(label, numbers.Real) and (label == -1 or math.isnan(label))


def _of_example(name: str, labels: Any, shape: tuple[int, ...]) -> list[Any]:
    if labels is None or isinstance(labels, Mapping):
        array = np.full(shape, None)
        for key, label in (labels or {}).items():
            array[find_variable(name, key, shape, from_end=True)] = label
    else:
        found = frames.wrap(labels, name)
        labels = found.to_list() if frames.is_series(found) else labels
        array = np.array(list(labels) if isinstance(labels, str) else labels, object)
        if isinstance(labels, np.ma.MaskedArray):
            array[np.ma.getmaskarray(labels)] = None
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, like its features: {array.shape}")
    return array.ravel().tolist()


def read_labels(name: str, y: Any, examples: Sequence[Example]) -> list[list[Any]]:
    """Return each example's labels in a flat list. An item may also be a dict, or None."""
    result = []
    for i, (labels, example) in enumerate(
        zip(items(name, y, len(examples)), examples, strict=True)
    ):
        item = f"{name}[{i}]"
        frames.warn_of_other_order(item, frames.row_index(labels), f"X[{i}]", example.row_index)
        result.append(_of_example(item, labels, example.shape))
    return result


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
    whole = all(isinstance(a, numbers.Real | np.bool_) and float(a).is_integer() for a in known)
    convert: Any
    if all(isinstance(label, bool | np.bool_) for label in known):
        convert = bool
    elif whole:
        convert = int
    elif all(isinstance(label, str) for label in known):
        convert = str.__str__  # the text itself, even of an enum that prints as its name
    else:
        raise ValueError(
            f"labels must be all integers or all strings, but y has {checks.listed(known)}"
        )
    plain = sorted(map(convert, known))
    classes = np.array(plain)
    if classes.dtype.kind not in "biU" or classes.tolist() != plain:
        raise ValueError(f"labels must be text, or fit int64, but y has {checks.listed(plain)}")
    return classes


def _count_minus_one(row: list[Any]) -> int:
    return sum(isinstance(label, int | float | np.number) and label == -1 for label in row)


def warn_of_minus_one(labels: Sequence[list[Any]], classes: Array) -> None:
    """Warn where -1 stands among numbers, and so may have been meant as a class."""
    count = 0 if classes.dtype.kind == "U" else sum(map(_count_minus_one, labels))
    if count:
        total = sum(map(len, labels))
        checks.warn(
            f"-1 means unknown, so {count} of the {total} labels in y are left out. If it is a "
            "class, rename the classes, for instance by adding 1. If those labels are unknown, "
            "write None for them or mask them, which silences this warning"
        )


def warn_of_minus_one_as_text(classes: Array) -> None:
    """Warn where "-1" was probably meant as an unknown label."""
    if "-1" in classes.tolist():
        checks.warn("the text '-1' is a class like any other; use None for an unknown label")


def encode(labels: Sequence[list[Any]], classes: Array) -> list[Array]:
    """Return each example's codes. Refuse text where the classes are numbers, and the reverse."""
    codes = {label: UNKNOWN if _is_unknown(label) else UNSEEN for label in _distinct(labels)}
    text = classes.dtype.kind == "U"
    for label, code in codes.items():
        if code == UNSEEN and isinstance(label, str) != text:
            raise ValueError(
                f"the label {label!r} is of another type than {checks.listed(classes.tolist())}"
            )
    codes |= {label: code for code, label in enumerate(classes.tolist())}
    return [np.fromiter(map(codes.__getitem__, row), np.int64, len(row)) for row in labels]
