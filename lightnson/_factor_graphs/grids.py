"""The edges of an image or a volume, and values along them."""

import itertools
import math
from typing import Any

import numpy as np

from lightnson.backends.arrays import Array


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
