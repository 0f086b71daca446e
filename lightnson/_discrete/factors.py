"""Factors as users give them: checked once, and kept in blocks."""

import math
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import numpy as np

from lightnson._base.limits import ENERGY, refuse_large
from lightnson.backends.arrays import Array

from .forms import Form, Spring


class Block(NamedTuple):
    """m factors of one order and shape."""

    scopes: Array  # (m, k)
    shape: tuple[int, ...]
    energies: Any  # a form; or tables as (m, cells), or (1, cells) to share one
    weights: Array | None  # (m,)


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


def _check_scopes(scopes: Array, n_states: Array) -> tuple[int, ...]:
    """Return the shape of the scopes' tables."""
    if scopes.size and not 0 <= scopes.min() <= scopes.max() < len(n_states):
        row = ((scopes < 0) | (scopes >= len(n_states))).any(axis=1).argmax()
        raise ValueError(
            f"the scope {tuple(scopes[row].tolist())} has a variable out of range: "
            f"the graph has {len(n_states)}, counted from 0"
        )
    for j in range(1, scopes.shape[1]):
        if (twice := scopes[:, :j] == scopes[:, j, None]).any():
            scope = tuple(scopes[twice.any(axis=1).argmax()].tolist())
            raise ValueError(f"the scope {scope} has variable {scope[j]} twice")
    sizes = n_states[scopes]
    if (other := sizes != sizes[0]).any():
        row = other.any(axis=1).argmax()
        raise ValueError(
            f"factors that are added together must have tables of one shape, but scope 0 has "
            f"{tuple(sizes[0].tolist())} and scope {row} has {tuple(sizes[row].tolist())}"
        )
    return tuple(sizes[0].tolist())


def read_weights(name: str, weights: Any, shape: tuple[int, ...]) -> Array:
    """Return factors on energies."""
    array = reals(name, weights)
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}")
    if not (0 <= array.min(initial=0) <= array.max(initial=0) < math.inf):
        raise ValueError(f"{name} must be finite, and not negative")
    return array.ravel()


def read_block(scopes: Array, energies: Any, weights: Any, n_states: Array) -> Block:
    """Check factors for one or more scopes (m, k)."""
    shape = _check_scopes(scopes, n_states)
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
        raise ValueError(
            f"energies must have the shape {shape}{f', or {(m, *shape)}' * (m > 1)}, for the "
            f"scope {tuple(scopes[0].tolist())}; not {tables.shape}"
        )
    return Block(scopes, shape, tables.reshape(-1, math.prod(shape)), weights)


def grid_edges(height: int, width: int) -> Array:
    """Return the pairs of neighbours (E, 2): the horizontal ones row by row, then the vertical."""
    index = np.arange(height * width).reshape(height, width)
    pairs = (index[:, :-1], index[:, 1:]), (index[:-1], index[1:])
    return np.concatenate([np.stack(pair, axis=-1).reshape(-1, 2) for pair in pairs])


def along_grid_edges(name: str, pair: Any, height: int, width: int) -> Array:
    """Join values for the horizontal and the vertical edges, in the order of `grid_edges`."""
    shapes = [(height, width - 1), (height - 1, width)]
    parts = [np.asarray(part) for part in pair] if isinstance(pair, tuple | list) else []
    found = [part.shape[:2] for part in parts]
    if found not in (shapes, shapes[::-1]) or parts[0].shape[2:] != parts[1].shape[2:]:
        raise ValueError(
            f"{name} must be a pair of arrays: {shapes[0]} for the horizontal edges, "
            f"and {shapes[1]} for the vertical ones"
        )
    parts = parts if found == shapes else parts[::-1]
    return np.concatenate([p.reshape(math.prod(p.shape[:2]), *p.shape[2:]) for p in parts])
