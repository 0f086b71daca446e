"""The names of a graph's variables and states."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from lightnson._base import checks
from lightnson._tables.frames import row_index
from lightnson.backends.arrays import Array

# Each variable's name, with those of its states.
Names: TypeAlias = dict[str, list[str]]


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
