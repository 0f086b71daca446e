"""What every kind of output offers."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np

from lightnson._base.cloud import Cloud
from lightnson._tables.between import open_ends
from lightnson._tables.labels import Labels
from lightnson.backends.arrays import Array
from lightnson.backends.curves import Spline
from lightnson.backends.domains import Domain

from .lattice import Tally
from .maps import OutputMap

# How likely an unforeseen value is, beside the nearest foreseen one.
_LOG_EXCEPTION = math.log(1e-3)
FLOOR = 1e-3  # in deviations: an output with no spread of its own is spread this wide
_TIED_SHARE = 0.02  # a kernel can collapse onto a common value that this share of the rows have


class Output(ABC):
    """One column of y. Values are float64, NaN is missing, and a label is its code."""

    kind: str  # its name in `output_kinds`, and in a file
    map: OutputMap  # the smooth part of the way from y to z
    step: float = 0.0  # the rounding; 0 for none
    spread_width: float = 0.0  # over which training spreads a value: its step, or else a floor
    labels: Labels | None = None
    # Empty if the user declared the kind. Else the user's bounds, within which it refuses nothing.
    allowed: tuple[float | None, ...] = ()
    follow_up: float | None = None  # of a censored output: what lies beyond it is a guess

    @property
    @abstractmethod
    def support(self) -> tuple[float, float]:
        """The lowest and the highest value."""

    @property
    @abstractmethod
    def domain(self) -> Domain:
        """The values of z."""

    @property
    @abstractmethod
    def is_sound(self) -> bool:
        """Whether the fields are valid. Those of a damaged file may not be."""

    @abstractmethod
    def forward(self, y: Array) -> tuple[Array, Array]:
        """Return z, and what to add to its log density: -inf for an impossible y, 0 for NaN."""

    @abstractmethod
    def inverse(self, z: Array) -> Array:
        """Return y."""

    def ends(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Return the range of z that holds just the values from low to high."""
        raise NotImplementedError("only outputs on a line have ranges")

    @property
    def shown_kind(self) -> str:
        """Its kind in `output_kinds_`."""
        return self.kind

    @property
    def floored(self) -> bool:
        """Whether it has a peak that only the floor keeps finite."""
        return self.spread_width > self.step

    @property
    def classes(self) -> Array | None:
        """Its values, if they are few."""
        return None

    @property
    def objection(self) -> str:
        """Why a value is not `possible`, to end a message."""
        return "outside its bounds ({:g}, {:g})".format(*self.support)

    @property
    def surprise(self) -> str:
        """Why a value is `unforeseen`, to go into a message."""
        reason = self.objection.removeprefix("which is ")
        return f"which fit did not foresee, as it is {reason}; the kind 'real' would allow for it"

    @property
    def declared_bounds(self) -> tuple[float, float]:
        """The ends beyond which it `refuses`."""
        return open_ends(*self.allowed) if self.allowed else self.support

    def possible(self, y: Array) -> Array:
        """Return which values its draws can take. NaN counts as possible."""
        low, high = self.support
        return ~((y < low) | (y > high))

    def unforeseen(self, y: Array) -> Array:
        """Return which values are not `possible`, but only by what fit has inferred."""
        if not self.allowed:
            return np.zeros(y.shape, bool)
        low, high = self.declared_bounds
        return (low <= y) & (y <= high) & ~self.possible(y)

    def refuses(self, y: Array) -> Array:
        """Return which values go against what the user has declared."""
        return ~(self.possible(y) | self.unforeseen(y))

    def nearest(self, y: Array) -> Array:
        """Return the nearest values that it can take."""
        return np.clip(y, *self.support)

    def within_reach(self, y: Array) -> Array:
        """Return the nearest values that its kernels reach."""
        return self.nearest(y)

    def scored(self, y: Array) -> tuple[Array, Array]:
        """Return `forward` for any values. An unforeseen one is a rare neighbour of the nearest."""
        possible = self.possible(y)
        if possible.all():
            return self.forward(y)
        reached = np.where(possible, y, self.within_reach(y))
        z, log_slope = self.forward(reached)
        distance = np.abs(y - reached) / self.map.scale
        log_share = np.where(distance > 0, _LOG_EXCEPTION - 2 * np.log(np.hypot(1, distance)), 0)
        return z, np.where(self.refuses(y), -np.inf, log_slope + log_share)

    def spelt(self, y: Array) -> Array:
        """Return y with each value that has a probability exactly as draws would have it."""
        return y

    def settled(self, y: Array) -> Array:
        """Return quantiles as values that it can take."""
        return self.nearest(y)

    def width(self, lower: Array, upper: Array) -> Array:
        """Return the lengths of intervals."""
        return upper - lower

    def outside(self, lower: Array, upper: Array, y: Array) -> Array:
        """Return which values lie outside their intervals. NaN never does."""
        return (y < lower) | (y > upper)

    def rounded(self, y: Array) -> Array:
        """Return draws as the data would record them."""
        return y

    def spread(self, y: Array, rng: "np.random.Generator") -> Array:
        """Return y (n,) as training sees it."""
        return y

    def unskewed(self, y: Array, rng: "np.random.Generator") -> Array | None:
        """Return the values by which to choose a skew, with NaN for those that do not count.

        This serves the kinds whose z is more than their `map`. None means that it takes no skew.
        """
        return None

    def skewed(self, spline: Spline) -> Self:
        """Return the output with its standardised values bent by a power."""
        raise NotImplementedError("only outputs on a line have a skew")

    def moved(self, move: Spline, extend: bool = False) -> Self:
        """Return the output with `move.forward` of its z. `extend` reaches past the outer cells."""
        raise NotImplementedError("only outputs on a line can be moved")


class UnorderedOutput(Output):
    """An output whose values lie on no line, and which therefore has summaries of its own.

    In these methods, `values` (..., M) are its own coordinates of a cloud's points.
    """

    @property
    def has_numbers(self) -> bool:
        """Whether it has a deviation, and a mean that is more than a label."""
        return True

    @abstractmethod
    def mean(self, cloud: Cloud, values: Array) -> Array:
        """Return what stands for the mean."""

    @abstractmethod
    def unrolled(self, cloud: Cloud, values: Array) -> Array:
        """Return the values on a line, along which quantiles and deviations are taken."""

    @abstractmethod
    def offset(self, y: Array, origin: Array) -> Array:
        """Return how far y lies from an origin."""

    @abstractmethod
    def crps(self, cloud: Cloud, i: int, y: Array) -> Array:
        """Return E d(Y, y) - E d(Y, Y') / 2 for the cloud's i-th output, where d is |offset|."""


class Declared(NamedTuple):
    """What the user's arguments, and a column's type, say about an output."""

    kind: str  # one of KINDS, or "auto"
    bounds: tuple[float, float] | None
    step: float | None  # None where it is to be looked for
    labels: Labels | None = None

    @property
    def interval(self) -> tuple[float, float]:
        """The bounds, with infinity where there are none."""
        return self.bounds or (-math.inf, math.inf)


def is_tied(tally: Tally) -> bool:
    """Return whether a kernel could collapse onto one of these values."""
    return bool((tally.common & (tally.counts >= _TIED_SHARE * tally.counts.sum())).any())
