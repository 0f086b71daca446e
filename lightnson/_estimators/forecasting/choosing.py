"""Which windows train and which judge, and the framing under which the last stretch is likeliest.

A ridge regression stands in for the model, since it takes a moment for each candidate.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightnson._tables.panel import Panel
from lightnson._tables.times import TICKS_PER_DAY
from lightnson.backends.arrays import Array

from .framing import LEVELS, SPREADS, Framing, Values

_MOST_WINDOWS = 20_000, 3_000  # to train on, and to hold out
_MOST_CELLS = 1 << 23  # windows × steps
_MOST_TRIED = 8_000, 2_000
_HELD_SHARE = 0.15  # of each series
_ENOUGH_HELD = 2_000  # windows, beyond which the last stretch need not grow
_LEAST_WINDOWS = 5
_ENOUGH_WINDOWS = 1_000
_SHORT_SHARE = 0.05
_GOLDEN = 0.618034  # its multiples fall evenly round a circle
_ENOUGH_WHOLE = 200  # windows with all their outputs, beside which the others are left out

_LONGEST_HISTORY = 400
_SHORTEST_HISTORY = 8
_SEASONS = np.array([2, 4, 8, 16])  # in a history
_MOST_CORRELATED = 200, 2_000  # series, and steps of each
_CYCLES = TICKS_PER_DAY, 7 * TICKS_PER_DAY, 365.2425 * TICKS_PER_DAY
_NEAR_PEAKS = 0.5, 0.9  # the shortest lag with each of these shares of the highest peak is tried
_PENALTIES = np.geomspace(1e-5, 1, 6)  # for each row, on standardised inputs
_ROBUST = 8.0  # in deviations of a column, to which the regression clips it
_LEAST_ERROR = 1e-3  # in spreads
_NEGLIGIBLE = 0.005  # as a share of the error


class Origins(NamedTuple):
    """The places at which windows' histories end. No held-out output is in a training window."""

    train: Array
    held: Array
    before: Panel  # without the last stretch, which the training windows must be cut from

    def to_train(self, history: int) -> Array:
        """Return those of `train` that are worth the work. Of many, few have a short history."""
        panel = self.before
        is_short = self.train - panel.begins[panel.series_of(self.train)] + 1 < history
        most_short = max(_SHORT_SHARE * np.sum(~is_short), _ENOUGH_WINDOWS - np.sum(~is_short))
        share = most_short / max(is_short.sum(), 1)
        kept = ~is_short | (np.arange(len(is_short)) * _GOLDEN % 1 < share)
        return self.train[kept][: min(_MOST_WINDOWS[0], _MOST_CELLS // history)]


def _origins(panel: Panel, firsts: Array, horizon: int, rng: "np.random.Generator") -> Array:
    """Return, in random order, the known places from `firsts` on that known outputs follow."""
    known = ~np.isnan(panel.values)
    places = np.flatnonzero(known)
    places = places[places >= firsts[panel.series_of(places)]]
    n_before = np.cumsum(known)
    stops = np.minimum(places + horizon, panel.starts[panel.series_of(places) + 1] - 1)
    n_outputs = n_before[stops] - n_before[places]
    is_whole = n_outputs == horizon
    return rng.permutation(places[is_whole if is_whole.sum() >= _ENOUGH_WHOLE else n_outputs > 0])


def find_origins(panel: Panel, horizon: int, rng: "np.random.Generator") -> Origins:
    """Hold out the last stretch of each series, and sample the windows on both sides."""
    lengths = panel.lengths
    enough = horizon + _ENOUGH_HELD // len(lengths)
    stretches = np.clip(np.round(_HELD_SHARE * lengths).astype(int), horizon, enough)
    stretches = np.minimum(stretches, lengths // 3)
    before = panel.cut_at(panel.ends - stretches)
    most = np.minimum(np.multiply(_MOST_WINDOWS, [3, 1]), _MOST_CELLS // horizon)
    train = _origins(before, panel.starts, horizon, rng)[: most[0]]
    held = _origins(panel, panel.ends - stretches - 1, horizon, rng)[: most[1]]
    reached = ~np.isnan(before.around(before.values, train, np.arange(1, horizon + 1)))
    if not len(held) or reached.sum(axis=0).min() < _LEAST_WINDOWS:
        raise ValueError(
            f"the series are too short, or too full of gaps, to learn {horizon} steps ahead. The "
            f"longest has {lengths.max()} steps, and the last third is held out. Give longer "
            "series, more of them, or a shorter horizon. If some steps never occur, such as a "
            "shop's closed hours, give a count of the open ones as the time"
        )
    return Origins(train, held, before)


def _cycles(panel: Panel) -> list[float]:
    """Return the day, the week and the year, if the steps are shorter and the series longer."""
    step = panel.calendar.clock.length
    span = step * panel.lengths.max()
    return [c for c in _CYCLES if panel.calendar.is_dated and 2 * step < c < span / 1.5]


def _seasons(panel: Panel, longest: int, rng: "np.random.Generator") -> list[int]:
    """Return the calendar's seasons, and the lags at which the series' changes correlate most."""
    n_series, n_steps = _MOST_CORRELATED
    lasts = rng.permutation(panel.ends[panel.lengths > 0])[:n_series] - 1
    changes = np.diff(panel.around(panel.values, lasts, np.arange(-n_steps, 1)))
    changes = np.sign(np.nan_to_num(changes)) * np.sqrt(np.abs(np.nan_to_num(changes)))
    changes /= np.linalg.norm(changes, axis=1, keepdims=True) + 1e-300
    power = np.abs(np.fft.rfft(changes, 2 * n_steps)) ** 2
    correlations = np.fft.irfft(power.mean(axis=0))[: longest + 2]
    lags = np.arange(2, len(correlations) - 1)
    heights = correlations[lags]
    peaks = lags[(heights > correlations[lags - 1]) & (heights >= correlations[lags + 1])]
    found = [round(cycle / panel.calendar.clock.length) for cycle in _cycles(panel)]
    if len(peaks):
        highest = correlations[peaks].max()
        found += [
            int(peaks[np.argmax(correlations[peaks] >= near * highest)]) for near in _NEAR_PEAKS
        ]
    return sorted({season for season in found if 1 < season <= longest})


def _loss(framing: Framing, panel: Panel, origins: Origins) -> float:
    """Return the logarithm of the held-out windows' typical error."""
    x, y = [], []
    sides = (origins.before, origins.to_train(framing.history)), (panel, origins.held)
    for (own, places), most in zip(sides, _MOST_TRIED, strict=True):
        frames = framing.frames(framing.past(own, places[:most]))
        columns = framing.inputs(own, places[:most], frames).columns
        x.append(np.array([column for column in columns if column.dtype.kind == "f"]).T)
        y.append(frames.measure(framing.values.placed(framing.future(own, places[:most]))))
    known = np.nan_to_num(x[0])
    centres, scales = known.mean(axis=0), known.std(axis=0) + 1e-9
    train, held = (np.nan_to_num((own - centres) / scales).clip(-_ROBUST, _ROBUST) for own in x)
    middle = np.nanmedian(y[0], axis=0)
    reach = _ROBUST * np.nanmean(np.abs(y[0] - middle), axis=0)
    targets = np.nan_to_num(y[0] - middle).clip(-reach, reach)
    variances, directions = np.linalg.eigh(train.T @ train / len(train))
    moments, held = directions.T @ (train.T @ targets) / len(train), held @ directions
    guesses = (middle + held / (variances + penalty) @ moments for penalty in _PENALTIES)
    floors = _LEAST_ERROR**2 + (framing.values.step / 2 / frames.spreads) ** 2
    squares = (np.minimum(np.abs(y[1] - guess), _ROBUST * reach) ** 2 for guess in guesses)
    errors = (np.nanmean(own, axis=1) + floors for own in squares)
    # The first term lets no window decide alone, and the second minds the large errors.
    losses = ((np.log(own).mean() + np.log(own.mean())) / 4 for own in errors)
    return float(min(losses) + np.log(frames.spreads).mean())


def _covariates(panel: Panel) -> tuple[list[str], list[str]]:
    """Return those that change within a series, and those that never do."""
    places = np.flatnonzero(panel.rows >= 0)
    firsts = panel.starts[panel.series_of(places)]
    pairs = {name: (own[places], own[firsts]) for name, own in panel.covariates.items()}
    static = [name for name, (a, b) in pairs.items() if ((a == b) | ((a != a) & (b != b))).all()]
    return [name for name in panel.covariates if name not in static], static


def choose_framing(
    panel: Panel, origins: Origins, horizon: int, history: int | None, rng: "np.random.Generator"
) -> Framing:
    """Return the simplest framing that is about as good as the best."""
    before = origins.before
    longest = history or min(_LONGEST_HISTORY, max(int(before.lengths.max()) // 2, 1))
    seasons = _seasons(before, longest, rng)
    varying, static = _covariates(panel)
    plain = Framing(
        horizon=horizon,
        history=longest,
        season=1,
        level=LEVELS[0],
        spread=SPREADS[0],
        values=Values.of(panel.values),
        usual_share=1,
        usual_spread=1,
        size_limits=[],
        cycles=_cycles(panel),
        varying=varying,
        static=static,
    )
    tried = origins.train[: _MOST_TRIED[0]]
    plain = plain.with_usual_sizes(plain.past(before, tried))
    losses: dict[str, float] = {}

    def loss(framing: Framing) -> float:
        if (key := repr(framing)) not in losses:
            losses[key] = _loss(framing, panel, origins)
        return losses[key]

    def first_good(options: list[Framing]) -> Framing:
        least = min(map(loss, options))
        return next(option for option in options if loss(option) <= least + _NEGLIGIBLE)

    def lengths(season: int) -> list[int]:
        base = season if season > 1 else _SHORTEST_HISTORY
        options = {min(int(length), longest) for length in (base + 1, *(base * _SEASONS))}
        return [history] if history else sorted(options)

    shapes = sorted((length, season) for season in [1, *seasons] for length in lengths(season))
    levels = {True: LEVELS, False: LEVELS[:2]}
    usual = {True: [("change", "last season")], False: [("change", "last"), ("deviation", "mean")]}
    best = first_good(
        [
            replace(plain, history=length, season=season, spread=spread, level=level)
            for length, season in shapes
            for spread, level in usual[season > 1]
        ]
    )
    frames = itertools.product(SPREADS, levels[best.season > 1])
    best = first_good([replace(best, spread=spread, level=level) for spread, level in frames])
    if best.season > 1 and not panel.calendar.is_dated:
        best = replace(best, cycles=[float(best.season * panel.calendar.clock.step)])
    best = best.with_usual_sizes(best.past(before, tried))
    best = first_good([best, replace(best, clips_spikes=False)])
    sizes = best.frames(best.past(before, origins.to_train(best.history))).sizes
    return first_good([replace(best, size_limits=[*sizes.min(0), *sizes.max(0)]), best])
