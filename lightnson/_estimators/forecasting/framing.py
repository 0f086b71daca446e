"""Windows as rows of a table. Each is measured in its own *frame*: a level, and a spread.

So series of any size share one model, and a level that training never saw is nothing new.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lightnson._outputs.lattice import Tally, decimal_lattice
from lightnson._tables.drifts import level_of
from lightnson._tables.panel import Panel
from lightnson._tables.scaling import MANY_ROWS
from lightnson._tables.table import Table, are_whole
from lightnson.backends.arrays import Array

LEVELS = "mean", "last", "last season", "mean season"
SPREADS = "change", "deviation"  # the first is from one season to the next, or from step to step

# A count of zero stands lower than its value, so that its kernel can keep clear of the next count.
ZERO_COUNT = -1.0
_ZERO_COUNT_DEVIATION = 0.35
FIRST_EDGE = 0.3  # between the counts 0 and 1, where their kernels spill about equally
_ZERO_DEPTHS = 0.3, 0.1  # the mean and the deviation, in spreads, of any other zero below its end
_JITTER = 1e-3  # in spreads, which keeps a kernel from collapsing on a series that stays flat
_FARTHEST = 200.0  # in spreads; a value beyond it trains as if it lay there
_LEAST_SPREAD = 1e-9  # as a share of the values' size, below which it is rounding
# A spike is among the outer twentieth, and lies beyond the others by so many times their range.
_SPIKE_ONE_IN = 20
_SPIKE_GAP = 1.5
_MOST_MEASURED = 100_000  # values
_PAST_COVARIATES = 7  # steps


class Values(NamedTuple):
    """What is true of all the targets."""

    step: float  # to which they are rounded, or 0. They are counts if it is 1.
    is_signed: bool  # whether any is negative

    @classmethod
    def of(cls, values: Array) -> "Values":
        """Measure values with gaps."""
        values = values[~np.isnan(values)]
        step = 1.0
        if not are_whole(values) or np.abs(values).max() > 2**40:
            lattice = decimal_lattice(Tally.of(values[:: len(values) // _MOST_MEASURED + 1]))
            is_decimal = lattice and lattice.step < 1 and lattice.holds(values).all()
            step = lattice.step if lattice and is_decimal else 0.0
        return cls(step, bool(values.min() < 0))

    def beside(self, other: "Values") -> "Values":
        """Return what is true of both."""
        return Values(min(self.step, other.step), self.is_signed or other.is_signed)

    @property
    def are_counts(self) -> bool:
        """Whether they are whole and never negative."""
        return self.step == 1 and not self.is_signed

    def placed(self, y: Array) -> Array:
        """Return where values stand on the line that the model sees."""
        return np.where(y == 0, ZERO_COUNT, y) if self.are_counts else y

    def loosened(self, y: Array, spreads: Array, rng: "np.random.Generator") -> Array:
        """Return outputs (n, D) spread over their steps, with zeros beyond their end."""
        noise = rng.normal(size=y.shape)
        loose = y + self.step * (rng.random(y.shape) - 0.5) + _JITTER * spreads[:, None] * noise
        zeros = spreads[:, None] * (_ZERO_DEPTHS[1] * noise - _ZERO_DEPTHS[0])
        if self.are_counts:
            zeros = ZERO_COUNT + _ZERO_COUNT_DEVIATION * noise
        return loose if self.is_signed else np.where(y == 0, zeros, loose)


class Frames(NamedTuple):
    """Some windows, and how each is measured."""

    shape: Array  # (n, F) the history in the frame, with no gaps
    levels: Array  # (n, horizon)
    spreads: Array  # (n,)
    sizes: Array  # (n, 2) what the frame hides: its level, and its spread, on logarithmic scales
    known: Array  # (n,) the share of the history that had values

    def measure(self, y: Array) -> Array:
        """Return outputs (n, horizon) in the frames."""
        return np.clip((y - self.levels) / self.spreads[:, None], -_FARTHEST, _FARTHEST)


def _deviations(past: Array) -> Array:
    return np.sqrt(level_of((past - level_of(past)[:, None]) ** 2))


def _without_spikes(past: Array) -> Array:
    """Clip values that lie far from the rest of their window, if the series came back from them."""
    n_known = np.count_nonzero(~np.isnan(past), axis=1, keepdims=True)
    n_outer = np.maximum(n_known // _SPIKE_ONE_IN, n_known >= MANY_ROWS)
    ordered = np.sort(past)
    low, high = (np.take_along_axis(ordered, at, 1) for at in (n_outer, n_known - 1 - n_outer))
    clipped = past.clip(low, high)
    is_far = (np.abs(past - clipped) > _SPIKE_GAP * (high - low)) & (high > low)
    lasts = np.logical_and.accumulate((is_far | np.isnan(past))[:, ::-1], axis=1)[:, ::-1]
    return np.where(is_far & ~lasts, clipped, past)


def _mean_season(past: Array, season: int) -> Array:
    """Return the mean at each phase (n, season), of which the last is that of the last step."""
    padded = np.pad(past, [(0, 0), (-past.shape[1] % season, 0)], constant_values=np.nan)
    return level_of(padded.reshape(len(past), -1, season).mT)


def _bridged(past: Array, season: int) -> Array:
    """Fill gaps with the mean at their phase, or else with the next value. The last is known."""
    places = np.arange(past.shape[1])
    if season > 1:
        usual = _mean_season(past, season)[:, (places - len(places)) % season]
        past = np.where(np.isnan(past), usual, past)
    following = np.minimum.accumulate(np.where(np.isnan(past), places[-1], places)[:, ::-1], 1)
    return np.take_along_axis(past, following[:, ::-1], axis=1)


@dataclass(frozen=True)
class Framing:
    """How a panel's windows become inputs and outputs."""

    horizon: int
    history: int
    season: int  # 1 for none
    level: str  # one of LEVELS
    spread: str  # one of SPREADS
    values: Values
    # What stands in for the spread of a flat or a short window: as a share of its size, and else.
    usual_share: float
    usual_spread: float
    size_limits: list[float]  # the least `Frames.sizes` and the greatest; none if they are no input
    cycles: list[float]  # in ticks; the phase of each is an input
    varying: list[str]  # the covariates that change within a series
    static: list[str]
    clips_spikes: bool = True
    # These two are set after training, for the sake of the totals.
    first_edge: float = FIRST_EDGE  # where the count 0 ends on the model's line
    stretch: float = 1.0  # of the answers

    @property
    def is_sound(self) -> bool:
        """Whether the fields fit together. Those of a damaged file may not."""
        sizes = self.horizon, self.season, self.usual_share, self.usual_spread, *self.cycles
        named = self.level in LEVELS and self.spread in SPREADS and len(self.size_limits) in (0, 4)
        ordered = ZERO_COUNT < self.first_edge < 1.5 and self.season <= self.history
        return named and ordered and min(*sizes, self.stretch) > 0 <= self.values.step

    def past(self, panel: Panel, origins: Array) -> Array:
        """Return the histories (n, history) that end at these places."""
        return panel.around(panel.values, origins, np.arange(1 - self.history, 1))

    def future(self, panel: Panel, origins: Array) -> Array:
        """Return the outputs (n, horizon) that follow them."""
        return panel.around(panel.values, origins, np.arange(1, self.horizon + 1))

    def _floored(self, spreads: Array, past: Array, n_known: Array) -> Array:
        """Return spreads with the usual one in place of those of flat or short windows."""
        sizes = level_of(np.abs(past))
        is_flat = ~(spreads > _LEAST_SPREAD * sizes)
        is_short = n_known < min(MANY_ROWS, self.history - self.season)
        usual = np.where(sizes > 0, self.usual_share * sizes, self.usual_spread)
        spreads = np.where(is_flat | is_short, np.fmax(spreads, usual), spreads)
        return np.hypot(spreads, self.values.step / 2)

    def _changes(self, past: Array) -> Array:
        return past[:, self.season :] - past[:, : -self.season]

    def frames(self, past: Array) -> Frames:
        """Measure histories whose last values are known."""
        past = self.values.placed(past)
        past = _without_spikes(past) if self.clips_spikes else past
        n_known = np.count_nonzero(~np.isnan(past), axis=1)
        spreads = deviations = self._floored(_deviations(past), past, n_known)
        whole = _bridged(past, self.season)
        level = whole[:, -1] if self.level == "last" else whole.mean(axis=1)
        shape = (whole - level[:, None]) / deviations[:, None]
        if self.spread == "change":
            sizes = np.abs(self._changes(past))
            # With few changes or none, a share of the deviation stands in for them.
            counts = np.count_nonzero(~np.isnan(sizes), axis=1)
            spreads = (np.nansum(sizes, axis=1) + deviations / (1 + counts)) / (1 + counts)
            spreads = np.hypot(spreads, self.values.step / 2)
            changes = self._changes(whole) / spreads[:, None]
            shape = np.column_stack(
                [changes, shape[:, -self.season :], np.log(deviations / spreads)]
            )
        levels = level[:, None]
        if self.level == "last season":
            levels = whole[:, -self.season :]
        elif self.level == "mean season":
            levels = _mean_season(whole, self.season)
        levels = levels[:, np.arange(self.horizon) % levels.shape[1]]
        sizes = np.column_stack([np.arcsinh(level / self.usual_spread), np.log(spreads)])
        return Frames(shape, levels, spreads, sizes, n_known / self.history)

    def stretched(self, frames: Frames, past: Array) -> Frames:
        """Return the frames of the answers, which are stretched about their levels.

        As far as a history rests on zero, they are stretched about that, so its chance stays.
        """
        at_zero = np.mean(past == 0, axis=1, keepdims=True)
        levels = frames.levels + (self.stretch - 1) * at_zero * np.maximum(frames.levels, 0)
        return frames._replace(levels=levels, spreads=self.stretch * frames.spreads)

    def with_usual_sizes(self, past: Array) -> "Framing":
        """Return the framing with what is usual among these histories."""
        past = self.values.placed(past)
        spreads = _deviations(past)
        sizes = level_of(np.abs(past))
        varies = spreads > _LEAST_SPREAD * sizes
        if not varies.any():
            return replace(self, usual_share=0.1, usual_spread=float(0.1 * sizes.max() or 1))
        share, spread = np.median([spreads[varies] / sizes[varies], spreads[varies]], axis=1)
        return replace(self, usual_share=float(share), usual_spread=float(spread))

    def inputs(self, panel: Panel, origins: Array, frames: Frames) -> Table:
        """Return the model's inputs for the windows at these places."""
        columns = {f"history {i}": own for i, own in enumerate(frames.shape.T)}
        columns["known share of the history"] = frames.known
        if self.size_limits:  # a level that training never saw counts as the nearest one
            sizes = np.clip(frames.sizes, *np.reshape(self.size_limits, (2, 2)))
            columns |= {"level of the history": sizes[:, 0], "spread of the history": sizes[:, 1]}
        for i, cycle in enumerate(self.cycles):
            angles = 2 * math.pi * (panel.ticks[origins] % cycle) / cycle
            columns |= {
                f"cosine of cycle {i}": np.cos(angles),
                f"sine of cycle {i}": np.sin(angles),
            }
        labelled: list[int] = []
        offsets = np.arange(1 - min(self.history, self.horizon, _PAST_COVARIATES), self.horizon + 1)
        for name in self.varying + self.static:
            own = offsets if name in self.varying else np.zeros(1, int)
            cells = panel.around(panel.covariates[name], origins, own)
            labelled += range(len(columns), len(columns) + len(own) * (name in panel.categories))
            columns |= {f"{name} at {offset:+}": c for offset, c in zip(own, cells.T, strict=True)}
        return Table("table", [*columns.values()], len(origins), [*columns], frozenset(labelled))
