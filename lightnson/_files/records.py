"""Rebuild dataclasses and named tuples from a file's JSON, holding it to their annotations."""

import dataclasses
import math
import sys
import types
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")


@cache
def _fields(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    if dataclasses.is_dataclass(kind):
        return {field.name: hints[field.name] for field in dataclasses.fields(kind)}
    return hints


def require(condition: Any, problem: str) -> None:
    """Refuse the file for this problem, unless the condition holds."""
    if not condition:
        raise ValueError(problem)


def _parse(kind: Any, value: Any, where: str) -> Any:
    """Return a JSON value as the type `kind`. `where` is its path in the header, for messages."""
    origin = get_origin(kind)
    parts = get_args(kind)
    if origin is types.UnionType and types.NoneType in parts:
        return None if value is None else _parse(parts[0], value, where)
    if origin is types.UnionType:  # of records that name their class in the field "kind"
        name = value.get("kind") if isinstance(value, Mapping) else None
        chosen = [part for part in parts if part.kind == name]
        require(chosen, f"{where} is of an unknown kind")
        return _parse(chosen[0], value, where)
    is_list = isinstance(value, list)
    if origin in (list, tuple) and is_list:
        return origin(_parse(parts[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if origin is dict and isinstance(value, Mapping):
        return {key: _parse(parts[1], item, f"{where}.{key}") for key, item in value.items()}
    if kind is float:
        if type(value) in (int, float) and abs(value) <= sys.float_info.max:
            return float(value)
    elif kind in (int, str, bool):
        if type(value) is kind:
            return value
    elif origin is None:  # a dataclass, or a named tuple, which JSON holds as a list
        fields = _fields(kind)
        if is_list and len(value) == len(fields):
            value = dict(zip(fields, value, strict=True))
        if isinstance(value, Mapping) and value.keys() == fields.keys():
            return kind(**{k: _parse(fields[k], value[k], f"{where}.{k}") for k in fields})
    raise ValueError(f"{where} cannot be {value!r:.40}")


def parse(kind: type[T], header: Mapping[str, Any], key: str) -> T:
    """Return an entry as this type. Floats must be finite, and records have just their fields."""
    return _parse(kind, header[key], key)


def scores(values: Any) -> list[float]:
    """Return a history, in which alone NaN and infinity may stand."""
    require(isinstance(values, list), "a history is not a list")
    return [float(value) if math.isfinite(value) else value for value in values]
