"""Which rows a member trains on, and which are held out to judge it."""

import math
from dataclasses import dataclass

import numpy as np

from lightnson.backends.arrays import Array

from .rows import Rows

MOST_HELD_ROWS = 5_000  # more would take time from training, and tell little more
_LEAST_ROWS_TO_HOLD_OUT = 10
_FRACTION = 0.1
# Later members hold out half as many rows, so the first ones can spare more of a small table.
_SMALL_TABLE = 2_000
_SMALL_TABLE_FRACTION = 0.2


@dataclass(frozen=True)
class Split:
    """The runs of a `Rows` in random order, of which the first `n_held` are held out."""

    order: Array
    n_held: int

    @property
    def held(self) -> Array:
        """The runs that stop training, and weigh the members."""
        return self.order[: self.n_held]

    @property
    def train(self) -> Array:
        """The runs to learn from."""
        return self.order[self.n_held :]

    def rotated(self, turn: int, n_held: int) -> "Split":
        """Return a split that holds out the `turn`-th stretch after this one's held-out runs."""
        return Split(np.roll(self.order, -self.n_held - turn * n_held), n_held)


def default_fraction(n_rows: int, later_members: bool) -> float:
    """Return the share of rows to hold out where the user has named none."""
    if n_rows < _LEAST_ROWS_TO_HOLD_OUT:
        return 0.0
    fraction = _SMALL_TABLE_FRACTION if later_members and n_rows < _SMALL_TABLE else _FRACTION
    return min(fraction, MOST_HELD_ROWS / n_rows)


def split_rows(rows: Rows, fraction: float, rng: "np.random.Generator") -> Split:
    """Hold out this share of the runs at random, and keep at least one to train on."""
    n_held = min(math.ceil(fraction * rows.n_runs), rows.n_runs - 1)
    return Split(rng.permutation(rows.n_runs), n_held)
