"""Features that come by name, read as python-crfsuite reads them.

| a variable has | its features, with their values |
| --- | --- |
| `["a", "b"]` | a and b: 1 |
| `{"a": 0.5, "b": True}` | a: 0.5, b: 1 |
| `{"word": "el"}` | word:el: 1 |
| `{"a": ["b", "c"]}`, `{"a": {"b": 2}}` | a:b and a:c: 1; a:b: 2 |
"""

import numbers
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightnson._base.checks import warn
from lightnson._base.limits import ENERGY
from lightnson.backends.arrays import Array

_COLLECTIONS = list, tuple, set, frozenset, np.ndarray
_TEXTS = str, bytes
_FORMS = ("O", 1), ("U", 2)  # of the arrays that may hold features by name


def _variables(example: Any) -> Any:
    """Return an example's list of variables, also from CRFsuite's `ItemSequence` or from pandas."""
    kind = type(example).__name__
    if kind == "ItemSequence":
        return example.items()
    return list(example) if kind == "Series" else example


def is_text(examples: Sequence[Any]) -> bool:
    """Return whether the first variable that has any features names them."""
    for example in map(_variables, examples):
        if isinstance(example, Mapping) and not hasattr(example, "tocsr"):
            return True  # one variable's, in place of an example
        # A matrix of objects is numbers, even where they are written as text.
        of_objects = (
            isinstance(example, np.ndarray) and (example.dtype.kind, example.ndim) in _FORMS
        )
        if not (isinstance(example, list | tuple) or of_objects):
            return False
        for variable in example:
            if isinstance(variable, Mapping):
                return True
            if not isinstance(variable, _COLLECTIONS):
                return isinstance(variable, _TEXTS)
            if len(variable):
                return isinstance(next(iter(variable)), _TEXTS)
    return False


def _name(key: Any) -> str:
    if not isinstance(key, _TEXTS):
        raise ValueError(
            f"has {key!r} in place of a feature's name, which must be a string; give each number "
            "its own name in a dict"
        )
    return key.decode() if isinstance(key, bytes) else key


def _features(variable: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield names and values."""
    if isinstance(variable, _COLLECTIONS):
        keys = sorted(variable) if isinstance(variable, set | frozenset) else variable
        yield from ((prefix + _name(key), 1.0) for key in keys)
        return
    if not isinstance(variable, Mapping):
        raise ValueError(
            f"is {variable!r}, but a variable's features must be a dict or a list of strings. "
            "X is a list of examples, each of which is a list of those"
        )
    for key, value in variable.items():
        name = prefix + _name(key)
        if isinstance(value, _TEXTS):
            yield f"{name}:{_name(value)}", 1.0
        elif isinstance(value, (*_COLLECTIONS, Mapping)):
            yield from _features(value, f"{name}:")
        elif isinstance(value, numbers.Real | np.bool_) and abs(float(value)) <= ENERGY:
            yield name, float(value)
        else:
            raise ValueError(
                f"has the value {value!r} for {name!r}; give a finite number or a string, "
                "or leave the feature out"
            )


def _pairs(variable: Any) -> list[tuple[str, float]]:
    """Return `_features`, by a shorter way for the usual dict of strings and booleans."""
    if type(variable) is not dict:
        return list(_features(variable))
    pairs = []
    for key, value in variable.items():
        kind = type(value) if type(key) is str else None
        if kind is str:
            pairs.append((f"{key}:{value}", 1.0))
        elif kind is bool or (kind is float and abs(value) <= ENERGY):
            pairs.append((key, value))
        else:
            pairs += _features({key: value})
    return pairs


def read_text(examples: Sequence[Any], vocabulary: dict[str, int], grow: bool) -> list[Array]:
    """Return each example's features as a sparse matrix, with the vocabulary's columns.

    A new name is added to that with `grow`, and is else left out.
    """
    from scipy import sparse

    parts = []
    unknown = None  # one name that was left out
    for i, example in enumerate(map(_variables, examples)):
        if not isinstance(example, list | tuple | np.ndarray):
            raise ValueError(
                f"X[{i}] must be a list with a dict or a list of strings for each variable, not a "
                f"{type(example).__name__}. For a single example, pass a list of one. For a "
                "table of dicts with several labels each, use scikit-learn's DictVectorizer"
            )
        columns = array("i")
        values = array("d")
        ends = array("i", [0])
        for t, variable in enumerate(example):
            try:
                pairs = _pairs(variable)
            except (ValueError, TypeError, OverflowError) as error:
                raise ValueError(f"X[{i}][{t}] {error}") from None
            for name, value in pairs:
                column = vocabulary.get(name)
                if column is None and grow:
                    column = vocabulary[str(name)] = len(vocabulary)
                if column is None:
                    unknown = name
                else:
                    columns.append(column)
                    values.append(value)
            ends.append(len(columns))
        parts.append((np.array(values), np.array(columns), np.array(ends)))
    if unknown is not None and not any(len(found) for found, _, _ in parts):
        warn(
            f"fit saw none of X's features, such as {unknown!r}, so the answers ignore X. "
            f"Those that it saw are named like {next(iter(vocabulary), None)!r}"
        )
    return [sparse.csr_array(part, (len(part[2]) - 1, len(vocabulary))) for part in parts]
