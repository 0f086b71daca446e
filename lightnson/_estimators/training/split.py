"""Which rows a member trains on, and which are held out to judge it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lightnson.backends.arrays import Array

from .rows import Rows

MOST_HELD_ROWS = 5_000  # more would take time from training, and tell little more
_LEAST_ROWS_TO_HOLD_OUT = 10
_FRACTION = 0.1
# Where other members learn from them, more of a small table's rows can be held out.
_SMALL_TABLE = 600
_SMALL_TABLE_FRACTION = 0.2
_TINY_TABLE = 200  # a tenth of this is too few to stop any member by
_LUMPY_SHARE = 0.4  # with fewer independent rows than this, a tenth may hold none that matters
_GOLDEN_STEP = (math.sqrt(5) - 1) / 2  # its multiples fall round a circle as evenly as any do
_HEAVY_GROUP = 3  # times the mean group's weight


def apart_from(runs: Array, held: Array, margin: int) -> Array:
    """Return the runs that are not held out, nor within the margin of one that is."""
    apart = runs[~np.isin(runs, held[:, None] + np.arange(-margin, margin + 1))]
    if margin and len(held) and len(apart) < 2:
        raise ValueError(
            "the rows are windows that overlap, and all share outputs with the held-out ones. "
            "Give a longer series or a shorter horizon, or set validation_fraction=0"
        )
    return apart


def margin_of(rows: Rows, in_time: bool) -> int:
    """Return how many runs must lie between those that train and those that are held out."""
    return math.ceil(rows.overlap / rows.run) if in_time and rows.groups is None else 0


@dataclass(frozen=True)
class Split:
    """The runs of a `Rows`, in the order in which their groups are held out.

    Without the user's groups, a group is one run, or a few rows that have the same inputs.
    """

    order: Array
    starts: Array  # where each group that may be held out begins in `order`, and the last one ends
    n_groups: int  # that are held out
    in_time: bool  # whether only the latest rows may be held out
    first_group: int = 0
    margin: int = 0  # the runs beside each held-out one that share its outputs, and do not train

    @cached_property
    def held(self) -> Array:
        """The runs that stop training, and weigh the members."""
        by_group = np.roll(np.arange(len(self.starts) - 1) < self.n_groups, self.first_group)
        is_held = np.zeros(len(self.order), bool)
        is_held[: self.starts[-1]] = by_group.repeat(np.diff(self.starts))
        return self.order[is_held]

    @cached_property
    def train(self) -> Array:
        """The runs to learn from."""
        return apart_from(self.order, self.held, self.margin)

    def fold(self, turn: int) -> "Split":
        """Return the split that holds out the `turn`-th stretch of groups. In time there is one."""
        return replace(self, first_group=0 if self.in_time else turn * self.n_groups)


def _n_independent(rows: Rows) -> float:
    """Return how many rows of equal weight, each in its own group, would tell as much (Kish)."""
    weights = np.bincount(rows.together, rows.run_weights)
    return float(rows.run * weights.sum() ** 2 / (weights @ weights))


def default_fraction(rows: Rows, several: bool) -> float:
    """Return the share of rows to hold out where the user has named none."""
    if rows.n_rows < _LEAST_ROWS_TO_HOLD_OUT:
        return 0.0
    n_independent = _n_independent(rows)
    lumpy = n_independent < _LUMPY_SHARE * rows.n_rows
    small = n_independent < (_SMALL_TABLE if several or lumpy else _TINY_TABLE)
    return min(_SMALL_TABLE_FRACTION if small else _FRACTION, MOST_HELD_ROWS / rows.n_rows)


def _random_places(weights: Array, rng: "np.random.Generator") -> Array:
    """Return random places in [0, 1), such that any stretch has its share of the heavy groups."""
    shuffled = rng.permutation(len(weights))
    by_weight = shuffled[np.argsort(weights[shuffled], kind="stable")]
    places = np.empty(len(weights))
    places[by_weight] = (np.arange(len(weights)) * _GOLDEN_STEP + rng.random()) % 1
    return places


def split_rows(
    rows: Rows,
    fraction: float,
    in_time: bool,
    rng: "np.random.Generator",
    allowed: Array | None = None,
) -> Split:
    """Hold out about this share of the runs, in whole groups, and keep one group to train on.

    `allowed` marks the runs that may be held out, if not all may.
    """
    runs = np.arange(rows.n_runs)
    by_time_alone = in_time and rows.groups is None
    groups = runs if by_time_alone else np.unique(rows.together, return_inverse=True)[1]
    sizes = np.bincount(groups)
    if fraction and len(sizes) == 1 and rows.groups is not None:
        raise ValueError(
            "groups has one value in all rows, so no group can be held out; leave it out, or "
            "give validation_data"
        )
    needed = np.zeros(len(sizes), bool) if allowed is None else np.bincount(groups, ~allowed) > 0
    if in_time:  # a group is as late as its rows are on average
        places = 1 - np.bincount(groups, runs + 1) / sizes / rows.n_runs
    else:
        weights = np.bincount(groups, rows.run_weights)
        # Training could not do without a group that outweighs all that is to be held out.
        needed |= weights > max(fraction * weights.sum(), _HEAVY_GROUP * weights.mean())
        places = _random_places(weights, rng)
    places += needed
    n_free = len(sizes) - int(needed.sum())
    starts = np.cumsum(np.append(0, sizes[np.argsort(places)]))[: n_free + 1]
    n_held = int(np.searchsorted(starts, fraction * rows.n_runs))
    order = np.argsort(places[groups], kind="stable")
    n_held = min(n_held, n_free, len(sizes) - 1)
    return Split(order, starts, n_held, in_time, margin=margin_of(rows, in_time))
