"""Read features that come by name, as python-crfsuite does, into sparse matrices.

| a variable has | its features, with their values |
| --- | --- |
| `["a", "b", "a"]` | a: 2, b: 1 |
| `{"a": 0.5, "b": True}` | a: 0.5, b: 1 |
| `{"word": "el"}` | word:el: 1 |
| `{"a": ["b", "c"]}`, `{"a": {"b": 2}}` | a:b and a:c: 1; a:b: 2 |
| `{"v": [0.5, 2]}` | v:0: 0.5, v:1: 2 |
"""

import itertools
import numbers
from array import array as packed
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightnson._base.checks import warn
from lightnson._base.limits import ENERGY
from lightnson.backends.arrays import Array

_COLLECTIONS = list, tuple, set, frozenset, np.ndarray
_TEXTS = str, bytes
_FORMS = ("O", 1), ("U", 2)  # of the arrays that may hold features by name
_MOST_NUMBERS = 100_000  # pairs of a name and a number that are remembered
_UNKNOWN = -1  # the column of a feature that is left out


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


def _vector(name: str, value: Any) -> Array | None:
    """Return a collection as an array, if it is a vector of numbers."""
    if isinstance(value, set | frozenset) or not len(value):
        return None
    if not isinstance(value[0], numbers.Real | np.bool_):
        return None
    vector = np.asarray(value)
    if vector.dtype.kind not in "biuf" or not np.abs(vector.astype(float)).max() <= ENERGY:
        raise ValueError(f"has a vector for {name!r} whose entries are not all finite numbers")
    return vector


def _features(variable: Any, prefix: str = "") -> Iterator[tuple[str, float | Array]]:
    """Yield names, each with a value or a vector."""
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
        elif isinstance(value, _COLLECTIONS) and (vector := _vector(name, value)) is not None:
            yield name, vector
        elif isinstance(value, (*_COLLECTIONS, Mapping)):
            yield from _features(value, f"{name}:")
        elif isinstance(value, numbers.Real | np.bool_) and abs(float(value)) <= ENERGY:
            yield name, float(value)
        else:
            raise ValueError(
                f"has the value {value!r} for {name!r}; give a finite number or a string, "
                "or leave the feature out"
            )


class _Features(dict[Any, int]):
    """Finds the features' columns.

    As a dict, it numbers each string of a list and each item of a dict that is a single feature.
    Text repeats those, so most examples are read by looking them up, with no Python in between.
    """

    def __init__(self, vocabulary: dict[str, int], grow: bool) -> None:
        self._vocabulary = vocabulary
        self._grow = grow
        self._columns = packed("i")
        self._values = packed("d")
        self._n_numbers = 0
        self._of_vectors: dict[tuple[str, int], list[int]] = {}
        self.unknown: str | None = None  # one name that was left out

    def _column(self, name: str) -> int:
        if name not in self._vocabulary:
            if not self._grow:
                self.unknown = name
                return _UNKNOWN
            self._vocabulary[str(name)] = len(self._vocabulary)
        return self._vocabulary[name]

    def __missing__(self, key: Any) -> int:
        own = key[1] if type(key) is tuple else ""
        self._n_numbers += type(own) in (int, float)
        if type(own) not in (str, bool) and not (
            type(own) in (int, float) and self._n_numbers < _MOST_NUMBERS
        ):
            raise KeyError(key)
        ((name, value),) = _features(dict([key]) if type(key) is tuple else [key])
        self._columns.append(self._column(name))
        self._values.append(value)
        self[key] = len(self)
        return len(self) - 1

    def _looked_up(self, example: Any) -> tuple[Array, Array, list[int]]:
        kinds = {*map(type, example)}
        if kinds == {dict}:
            keys = itertools.chain.from_iterable(map(dict.items, example))
        elif kinds == {list} and {*map(type, itertools.chain(*example))} == {str}:
            keys = itertools.chain(*example)
        else:
            raise KeyError(kinds)
        found = np.fromiter(map(self.__getitem__, keys), np.intp)
        columns, values = np.asarray(self._columns), np.asarray(self._values)
        return columns[found], values[found], [*map(len, example)]

    def _one_by_one(self, example: Any, label: str) -> tuple[Array, Array, list[int]]:
        columns, values, counts = packed("i"), packed("d"), []
        for t, variable in enumerate(example):
            before = len(columns)
            try:
                for name, value in _features(variable):
                    if isinstance(value, float):
                        columns.append(self._column(name))
                        values.append(value)
                        continue
                    if (key := (name, len(value))) not in self._of_vectors:
                        self._of_vectors[key] = [self._column(f"{name}:{i}") for i in range(key[1])]
                    columns.extend(self._of_vectors[key])
                    values.extend(value.tolist())
            except (ValueError, TypeError, OverflowError) as error:
                raise ValueError(f"{label}[{t}] {error}") from None
            counts.append(len(columns) - before)
        return np.array(columns), np.array(values), counts

    def read(self, example: Any, label: str) -> tuple[Array, Array, Array]:
        """Return the values, the columns and the rows' starts of an example's matrix."""
        try:
            columns, values, counts = self._looked_up(example)
        except (KeyError, TypeError, ValueError, OverflowError):  # which the other way explains
            columns, values, counts = self._one_by_one(example, label)
        starts = np.fromiter(itertools.accumulate(counts, initial=0), np.int32)
        if not self._grow:
            is_known = columns != _UNKNOWN
            starts = np.append(0, is_known.cumsum())[starts].astype(np.int32)
            columns, values = columns[is_known], values[is_known]
        are_flags = ((values == 0) | (values == 1)).all()
        return values.astype(np.uint8) if are_flags else values, columns, starts


def read_text(examples: Sequence[Any], vocabulary: dict[str, int], grow: bool) -> list[Array]:
    """Return each example's features as a sparse matrix, with the vocabulary's columns.

    A new name is added to that with `grow`, and is else left out.
    """
    from scipy import sparse

    features = _Features(vocabulary, grow)
    parts = []
    for i, example in enumerate(map(_variables, examples)):
        if not isinstance(example, list | tuple | np.ndarray):
            raise ValueError(
                f"X[{i}] must be a list with a dict or a list of strings for each variable, not a "
                f"{type(example).__name__}. For a single example, pass a list of one. For a "
                "table of dicts with several labels each, use scikit-learn's DictVectorizer"
            )
        parts.append(features.read(example, f"X[{i}]"))
    if features.unknown is not None and not any(len(found) for found, _, _ in parts):
        warn(
            f"fit saw none of X's features, such as {features.unknown!r}, so the answers ignore X. "
            f"Those that it saw are named like {next(iter(vocabulary), None)!r}"
        )
    return [sparse.csr_array(part, (len(part[2]) - 1, len(vocabulary))) for part in parts]
