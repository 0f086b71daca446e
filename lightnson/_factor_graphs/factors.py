"""Factors as users give them: checked once, and kept in blocks."""

import math
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import numpy as np

from lightnson._base.limits import ENERGY, refuse_large
from lightnson.backends.arrays import Array

from .forms import Form, Spring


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
