"""A CRF's labels as users write them, also in a table, and as the classes that agree with them."""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._factor_graphs.arguments import find_variable, is_unknown
from lightnson._tables import frames
from lightnson.backends.arrays import Array

from .crf_examples import Example, items


def label_rows(name: str, y: Any, names: list[str] | None) -> tuple[Any, list[str] | None]:
    """Return a table of labels as a list of rows, and the names of its columns.

    A frame's columns are put in the order of `names`. So are those of a row that is a dict.
    """
    frame = frames.wrap(y, name, names)
    if frames.is_frame(frame):
        own = [str(column) for column in frame.columns]
        names = names or own
        absent = [column for column in names if column not in own]
        if absent and (name == "y" or not set(own) <= set(names)):
            raise ValueError(f"{name} lacks the columns {checks.listed(absent)}")
        rows = [dict(zip(own, row, strict=True)) for row in frame.rows()]
        return [[row.get(column) for column in names] for row in rows], names
    if hasattr(y, "toarray"):
        return y.toarray(), names
    if isinstance(y, np.matrix):
        return np.asarray(y), names
    if isinstance(y, list | tuple) and names:
        return [_by_position(name, row, names) for row in y], names
    return y, names


def _by_position(name: str, row: Any, names: list[str]) -> Any:
    index = frames.row_index(row)
    if index is not None and {*map(str, index)} <= {*names}:  # a row of pandas' own frame
        row = {str(key): label for key, label in row.items()}
    if not isinstance(row, Mapping):
        return row
    return {checks.position(name, key, names, "label"): label for key, label in row.items()}


def count_labels(rows: Any) -> int:
    """Return the length of the first row of labels."""
    first: Any = next(iter(rows), None) if np.iterable(rows) else None
    if isinstance(first, str | Mapping) or np.ndim(np.array(first, object)) != 1 or not len(first):
        raise ValueError(
            "X is a table (n, F), so y must be one too, with a column for each label. Otherwise "
            "X[0] must be one example's features; for a single example, pass a list of one"
        )
    return len(first)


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
        raise ValueError(
            f"{name} must have the shape {shape}, with a label for each variable, but has the "
            f"shape {array.shape}"
        )
    return [frozenset(label) if type(label) is set else label for label in array.ravel().tolist()]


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
        raise ValueError(f"labels must be integers or strings, or sets of them ({error})") from None


def _members(label: Any) -> frozenset[Any]:
    """Return a set of labels as it is, and a single one as a set."""
    return label if isinstance(label, frozenset) else frozenset([label])


def find_classes(labels: Sequence[list[Any]]) -> Array:
    """Return the labels that occur, sorted."""
    every = set().union(*map(_members, _distinct(labels)))
    known = [label for label in every if not is_unknown(label)]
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


def refuse_unseen(name: str, labels: Sequence[list[Any]], classes: Array) -> None:
    """Raise if a label, or a member of a set, is not among the classes."""
    seen = set(classes.tolist())
    for i, row in enumerate(labels):
        for label in itertools.chain.from_iterable(map(_members, row)):
            if label not in seen and not is_unknown(label):
                raise ValueError(f"{name}[{i}] has the label {label!r}, which fit never saw")


def are_known(row: list[Any]) -> Array:
    """Return which of an example's labels say anything."""
    return np.array([not any(map(is_unknown, _members(label))) for label in row], bool)


def encode(labels: Sequence[list[Any]], classes: Array) -> list[Array]:
    """Return for each example the classes (V, K) that agree with its labels.

    Refuse text where the classes are numbers, and the reverse.
    """
    distinct = list(_distinct(labels))
    codes = {label: code for code, label in enumerate(classes.tolist())}
    agreeing = np.zeros((len(distinct), len(classes)), bool)
    for label, row in zip(distinct, agreeing, strict=True):
        if not _members(label):
            i = next(i for i, own in enumerate(labels) if label in own)
            raise ValueError(f"example {i} has an empty set of labels; None allows every label")
        for member in _members(label):
            if is_unknown(member):
                row[:] = True
            elif member in codes:
                row[codes[member]] = True
            elif isinstance(member, str) != (classes.dtype.kind == "U"):
                others = checks.listed(classes.tolist())
                raise ValueError(f"the label {member!r} is of another type than {others}")
    place = {label: i for i, label in enumerate(distinct)}
    return [agreeing[np.fromiter(map(place.__getitem__, row), int, len(row))] for row in labels]
