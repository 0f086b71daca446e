"""Evenly spaced values, spelt just as the data spell them."""

from dataclasses import dataclass, replace

import numpy as np

from lightnson.backends.arrays import Array

from .cells import float_epsilon

TOLERANCE = 0.02  # in steps: a value so near to a point of the lattice is that point
_MOST_DECIMALS = 15
_MOST_SPELLINGS = 10_000


@dataclass(frozen=True)
class Lattice:
    """The values origin + index · step."""

    origin: float
    step: float
    decimals: int | None  # to which they are rounded
    spellings: list[float]  # sorted: the data's own values where they differ from those

    def position(self, y: Array) -> Array:
        """Return how many steps y lies from the origin."""
        return (y - self.origin) / self.step

    def holds(self, y: Array) -> Array:
        """Return which values lie on the lattice."""
        position = self.position(y)
        return np.abs(position - np.round(position)) <= TOLERANCE

    def value(self, index: Array) -> Array:
        """Return the values of whole indices."""
        y = self.origin + self.step * index
        if self.decimals is not None:
            y = np.round(y, self.decimals) + 0.0  # the sum turns -0.0 into 0.0
        if not self.spellings:
            return y
        spellings = np.array(self.spellings)
        indices: Array = np.round(self.position(spellings))
        place = np.minimum(np.searchsorted(indices, index), len(indices) - 1)
        return np.where(indices[place] == index, spellings[place], y)

    def nearest(self, y: Array) -> Array:
        """Return the nearest values on the lattice."""
        return self.value(np.round(self.position(y)))


def decimals_of(values: Array) -> int | None:
    """Return the fewest decimals that give all these values, up to float32's rounding."""
    tolerance = 2 * float_epsilon(values) * np.abs(values)
    for decimals in range(_MOST_DECIMALS):
        if (np.abs(np.round(values, decimals) - values) <= tolerance).all():
            return decimals
    return None


def lattice_of(distinct: Array, common: Array, origin: float, step: float) -> Lattice | None:
    """Return the lattice with this origin and step, if it holds all these sorted values.

    Only the `common` ones keep their spellings, so that no single row can be read off it.
    """
    plain = Lattice(origin, step, None, [])
    if not plain.holds(distinct).all():
        return None
    decimals = decimals_of(distinct)
    if decimals is not None and round(step, decimals):
        short = Lattice(round(origin, decimals), round(step, decimals), decimals, [])
        plain = short if short.holds(distinct).all() else replace(plain, decimals=decimals)
    spelt = distinct[common]
    _, first = np.unique(np.round(plain.position(spelt)), return_index=True)
    spelt = spelt[first]
    odd = spelt[plain.nearest(spelt) != spelt]
    return replace(plain, spellings=odd[:_MOST_SPELLINGS].tolist())
