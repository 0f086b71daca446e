"""Factors as users give them: tables and pairwise forms, checked once and kept in blocks."""

import itertools
import math
import numbers
from collections.abc import Iterator, Sequence, Set
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lightnson._base import checks
from lightnson._base.limits import ENERGY, refuse_large
from lightnson.backends.arrays import Array


def _real(name: str, value: Any, low: float, infinite: bool) -> float:
    """Return a number from `low` to the largest energy. `infinite` also allows inf."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    low = max(low, -ENERGY)
    if not (is_number and (low <= value <= ENERGY or (infinite and value == math.inf))):
        kind = f"a number from {low:g} to {ENERGY:g}"
        if infinite:
            kind += ", or inf"
        raise ValueError(f"{name} must be {kind}, got {value!r}")
    return float(value)


@dataclass(frozen=True)
class Potts:
    """The energy `weight` where two states differ, and else 0. A negative weight repels."""

    weight: float

    def __post_init__(self) -> None:
        _real("weight", self.weight, -math.inf, infinite=True)


@dataclass(frozen=True)
class _Truncated:
    weight: float
    cap: float

    def __post_init__(self) -> None:
        _real("weight", self.weight, 0, infinite=False)
        _real("cap", self.cap, 0, infinite=True)


class TruncatedLinear(_Truncated):
    """The energy min(weight · |a - b|, cap) of states a and b."""


class TruncatedQuadratic(_Truncated):
    """The energy min(weight · (a - b)², cap) of states a and b."""


@dataclass(frozen=True)
class Spring:
    """The energy Σ stiffness · (b - a - offset)² over the axes of two positions a and b.

    A state is a position on a grid, numbered as by `np.ravel_multi_index`.

    Args:
        shape: The size of the grid along each axis.
        offset: Where the second variable rests, seen from the first: for each axis, or for all.
        stiffness: For each axis, or for all.
        cyclic: The axes that wrap round, as a rotation does. Along them the shorter way counts.
    """

    shape: Sequence[int]
    offset: Any = 0.0
    stiffness: Any = 1.0
    _: KW_ONLY
    cyclic: Sequence[int] | int = ()

    def __post_init__(self) -> None:
        sizes = np.ravel(self.shape).tolist()
        axes = np.ravel(self.cyclic).tolist()
        shape = tuple(checks.integer("each size in shape", size, 1) for size in sizes)
        if not shape:
            raise ValueError("shape must have at least one axis")
        if not all(checks.is_integer(axis) and -len(shape) <= axis < len(shape) for axis in axes):
            raise ValueError(f"cyclic must list axes of {shape} by number, got {self.cyclic!r}")
        fields: dict[str, Any] = {"shape": shape, "cyclic": tuple(a % len(shape) for a in axes)}
        for name, low in ("offset", -math.inf), ("stiffness", 0):
            values = np.ravel(getattr(self, name)).tolist()
            if len(values) not in (1, len(shape)):
                raise ValueError(f"{name} must be a number, or one for each axis of {shape}")
            values = [_real(name, value, low, infinite=False) for value in values]
            fields[name] = tuple(values * len(shape) if len(values) == 1 else values)
        vars(self).update(fields)  # a frozen dataclass refuses plain assignment


Form: TypeAlias = Potts | TruncatedLinear | TruncatedQuadratic | Spring


class Block(NamedTuple):
    """m factors that were added together. Each has k variables, and a table of the same shape."""

    scopes: Array  # (m, k) their variables
    shape: tuple[int, ...]  # the numbers of states of a scope's variables
    energies: Any  # a form; or tables as (m, cells), or (1, cells) to share one
    weights: Array | None  # (m,) multiply the energies


def integers(name: str, value: Any) -> Array:
    """Return a copy of an argument that must hold whole numbers."""
    refuse_large(name, getattr(value, "size", 0))
    try:
        array = np.asarray(list(value) if isinstance(value, Set | Iterator) else value)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length") from None
    if array.size and array.dtype.kind not in "biu":
        raise ValueError(f"{name} must hold integers, not {array.dtype}")
    return np.array(array, np.int64, order="C")


def reals(name: str, value: Any) -> Array:
    """Return a copy of an argument that must hold energies: numbers, or inf."""
    refuse_large(name, getattr(value, "size", 0))
    try:
        array = np.asarray(value).astype(np.float64, order="C", casting="same_kind")
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an array of real numbers") from None
    largest = array.max(initial=0, where=array != math.inf)
    if not (array.min(initial=0) >= -ENERGY and largest <= ENERGY):
        bad = ~(np.abs(array) <= ENERGY) & (array != math.inf)
        raise ValueError(
            f"{name} has {array[bad][0]} at {tuple(np.argwhere(bad)[0].tolist())}; it may hold "
            f"numbers within ±{ENERGY:g}, and inf to forbid"
        )
    return array


def read_n_states(n_states: Any) -> Array:
    """Return the checked number of states of each variable."""
    sizes = integers("n_states", n_states)
    if sizes.ndim != 1 or sizes.min(initial=1) < 1:
        raise ValueError("n_states must list one number of at least 1 for each variable")
    refuse_large("the variables' states", sizes.sum(dtype=float))
    return sizes


def one_scope(scope: Any) -> Array:
    """Return one factor's variables as scopes (1, k)."""
    variables = integers("scope", scope)
    if variables.ndim > 1:
        raise ValueError("scope must list variables; add_factors takes several scopes")
    return variables.reshape(1, -1)


def read_scopes(scopes: Any) -> Array:
    """Return several factors' variables, (m, k) unless there are none."""
    variables = integers("scopes", scopes)
    if variables.shape[:1] != (0,) and variables.ndim != 2:
        raise ValueError(f"scopes must be (m, k), but its shape is {variables.shape}")
    return variables


def check_scopes(scopes: Array, n_states: Array) -> tuple[int, ...]:
    """Check that scopes (m, k) are valid and need tables of one shape, and return that shape."""
    if scopes.size and not 0 <= scopes.min() <= scopes.max() < len(n_states):
        row = ((scopes < 0) | (scopes >= len(n_states))).any(axis=1).argmax()
        raise ValueError(
            f"the scope {tuple(scopes[row].tolist())} has a variable out of range: "
            f"the graph has {len(n_states)}, counted from 0"
        )
    for j in range(1, scopes.shape[1]):
        twice = scopes[:, :j] == scopes[:, j, None]
        if twice.any():
            scope = tuple(scopes[twice.any(axis=1).argmax()].tolist())
            raise ValueError(f"the scope {scope} has variable {scope[j]} twice")
    sizes = n_states[scopes]
    differs = sizes != sizes[0]
    if differs.any():
        row = differs.any(axis=1).argmax()
        raise ValueError(
            f"factors that are added together must have tables of one shape, but scope 0 has "
            f"{tuple(sizes[0].tolist())} and scope {row} has {tuple(sizes[row].tolist())}"
        )
    return tuple(sizes[0].tolist())


def read_weights(name: str, weights: Any, shape: tuple[int, ...]) -> Array:
    """Return checked multipliers of factors' energies, as a flat array."""
    array = reals(name, weights)
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}")
    if not (0 <= array.min(initial=0) <= array.max(initial=0) < math.inf):
        raise ValueError(f"{name} must be finite, and not negative")
    return array.ravel()


def read_block(scopes: Array, energies: Any, weights: Any, n_states: Array) -> Block:
    """Check the energies and weights for one or more scopes (m, k), and return their block."""
    shape = check_scopes(scopes, n_states)
    m = len(scopes)
    weights = None if weights is None else read_weights("weights", weights, (m,))
    if isinstance(energies, Form):
        size = math.prod(energies.shape) if isinstance(energies, Spring) else max(shape, default=0)
        if shape != (size, size):
            raise ValueError(
                f"{energies} joins two variables of {size} states each, but those of the scope "
                f"{tuple(scopes[0].tolist())} have {shape}"
            )
        return Block(scopes, shape, energies, weights)
    tables = reals("energies", energies)
    if tables.shape not in (shape, (m, *shape)):
        allowed = f"{shape}, or {(m, *shape)}" if m > 1 else f"{shape}"
        raise ValueError(
            f"energies must have the shape {allowed}, for the "
            f"scope {tuple(scopes[0].tolist())}; not {tables.shape}"
        )
    return Block(scopes, shape, tables.reshape(-1, math.prod(shape)), weights)


def _directions(n_axes: int, diagonal: bool) -> list[tuple[int, ...]]:
    """Return the steps to half of the neighbours: along the axes, last first, then the others."""
    straight = [tuple(row) for row in np.eye(n_axes, dtype=int)[::-1].tolist()]
    steps = itertools.product((0, 1, -1), repeat=n_axes)
    others = [step for step in steps if step > (0,) * n_axes and step not in straight]
    return straight + others * diagonal


def _ends(step: tuple[int, ...]) -> tuple[slice, ...]:
    """Return the places from which such a step stays inside."""
    return tuple({0: slice(None), 1: slice(-1), -1: slice(1, None)}[s] for s in step)


def grid_edges(shape: tuple[int, ...], diagonal: bool = False) -> Array:
    """Return the pairs of neighbours (E, 2), direction by direction, and row by row."""
    index = np.arange(math.prod(shape)).reshape(shape)
    pairs = [
        np.stack([index[_ends(step)], index[_ends(tuple(-s for s in step))]], axis=-1)
        for step in _directions(len(shape), diagonal)
    ]
    return np.concatenate([part.reshape(-1, 2) for part in pairs])


def along_grid_edges(
    name: str, values: Any, shape: tuple[int, ...], diagonal: bool = False
) -> Array:
    """Join an array for each direction, in the order of `grid_edges`."""
    n_axes = len(shape)
    steps = _directions(n_axes, diagonal)
    shapes = [tuple(n - abs(s) for n, s in zip(shape, step, strict=True)) for step in steps]
    parts = [np.asarray(part) for part in values] if isinstance(values, tuple | list) else []
    if [part.shape[:n_axes] for part in parts[:n_axes]] != shapes[:n_axes]:
        parts[:n_axes] = parts[:n_axes][::-1]  # perhaps they came in the order of the axes
    found = [part.shape[:n_axes] for part in parts]
    if found != shapes or len({part.shape[n_axes:] for part in parts}) > 1:
        further = f", and then {', '.join(map(str, shapes[2:]))}" if shapes[2:] else ""
        raise ValueError(
            f"{name} must be {len(shapes)} arrays: {shapes[0]} for the horizontal edges, "
            f"and {shapes[1]} for the vertical ones{further}"
        )
    return np.concatenate(
        [p.reshape(math.prod(p.shape[:n_axes]), *p.shape[n_axes:]) for p in parts]
    )
