"""Taper the long tail of each skewed output, until the model's is no heavier than the data's.

Under an asinh, a kernel's tail is stretched exponentially. The likelihood hardly minds a
thousandth too much mass out there, but means and the chances of extremes do. So the model's draws,
pooled over the rows, are compared with those rows' own values.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightnson._columns.output_map import OutputMap, Taper
from lightnson._nson.inference.components import draw
from lightnson._nson.model.ensemble import Ensemble
from lightnson._nson.training.resampling import shuffle
from lightnson._nson.training.rows import RowBlock, Rows, sample_size
from lightnson._nson.training.validation import ROWS_AT_ONCE, Scorer, Validation
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

_DRAWN_CELLS = 1 << 21  # draws × outputs
_MOST_DRAWS = 1 << 18
_MOST_MISSING = 0.1  # with more of an output missing, the rest may not stand for it
_CHECKED_CELLS = 20_000  # rows × outputs on which the density is compared
_MOST_LOSS = 0.02  # nats a row
_STARTS = 0.5, 0.2, 0.05, 0.01  # the shares of the values that may lie beyond a taper's start
_LEAST_ROWS_BEYOND = 10
_MOST_GROWTH = 30.0
_BISECTIONS = 14
_N_CELLS = 400  # which stand for the draws; they get finer towards the end of the tail
_CELL_RATIO = 3  # of the shares beyond one and the next edge at which the tails are compared


class _Points(NamedTuple):
    """Values in the model's units, from the far end of the long tail inwards, and their shares."""

    z: Array
    shares: Array

    @classmethod
    def of(cls, z: Array, side: int) -> "_Points":
        """Return points of equal share. `side` is 1 for an upper tail, and -1 for a lower one."""
        return cls(-side * np.sort(-side * z).astype(np.float64), np.full(len(z), 1 / len(z)))

    def beyond(self, share: Array | float) -> Array:
        """Return the value beyond which this share lies."""
        return np.interp(share, np.cumsum(self.shares) - self.shares / 2, self.z)

    def thinned(self) -> "_Points":
        """Return few points that keep the tail's detail."""
        starts = np.unique(np.geomspace(1, len(self.z), _N_CELLS).astype(int)) - 1
        shares = np.add.reduceat(self.shares, starts)
        return _Points(np.add.reduceat(self.shares * self.z, starts) / shares, shares)


def _tail_mean(output: OutputMap, points: _Points, start: float, side: int) -> float:
    """Return how far, in the user's units, the points lie beyond `start` on average."""
    threshold = output.inverse(np.array(start))
    return float(np.maximum(side * (output.inverse(points.z) - threshold), 0) @ points.shares)


def _matching_mean(
    output: OutputMap, draws: _Points, data: _Points, start: float, side: int
) -> Taper:
    """Return the taper from `start` on, under which the draws have the data's mean beyond it."""
    wanted = _tail_mean(output, data, start, side)
    low = 0.0
    high = np.log1p(_MOST_GROWTH)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        taper = Taper(start, float(data.z[0]), float(np.expm1(middle)))
        if _tail_mean(replace(output, taper=taper), draws, start, side) > wanted:
            low = middle
        else:
            high = middle
    return taper._replace(growth=float(np.expm1(low)))


def _fit_of_shares(taper: Taper, draws: _Points, data: _Points) -> float:
    """Return the log likelihood of the data's shares in ever smaller cells of the tail."""
    n_edges = int(np.log(len(data.z)) / np.log(_CELL_RATIO))
    shares = np.array([0, *(_STARTS[0] / _CELL_RATIO ** np.arange(n_edges))[::-1], 1])
    edges, _ = taper.forward(data.beyond(shares[1:-1]))
    side = np.sign(taper.end - taper.start)
    modelled = np.interp(-side * edges, -side * draws.z, np.cumsum(draws.shares) - draws.shares / 2)
    return float(np.diff(shares) @ np.log(np.maximum(np.diff([0, *modelled, 1]), 1e-12)))


def fit_taper(output: OutputMap, draws: Array, z: Array) -> Taper | None:
    """Return a skewed output's taper, given some rows' draws and their own values."""
    assert output.skew
    side = 1 if output.skew.centre == output.skew.low else -1
    data = _Points.of(z, side)
    pooled = _Points.of(draws.ravel(), side).thinned()
    starts = [
        float(data.beyond(share)) for share in _STARTS if share * len(z) >= _LEAST_ROWS_BEYOND
    ]
    tapers = [_matching_mean(output, pooled, data, s, side) for s in starts if s != data.z[0]]
    if not tapers:
        return None
    best = max(tapers, key=lambda taper: _fit_of_shares(taper, pooled, data))
    return best if best.growth else None


def _effect(output: OutputMap, taper: Taper, draws: Array) -> float:
    """Return how far a taper moves the mean of these draws, in the output's deviations."""
    moved = replace(output, taper=taper).inverse(draws) - output.inverse(draws)
    return abs(float(moved.mean())) / output.scale


def _pooled_draws(backend: Backend, model: Ensemble, x: Array, rng: "np.random.Generator") -> Array:
    """Return equally many draws for each row (D, n, M), from members chosen by their weights."""
    n_outputs = len(model.outputs)
    count = max(min(_DRAWN_CELLS // n_outputs, _MOST_DRAWS) // len(x), 1)
    # The rows are in random order, so each member takes a stretch of them.
    ends = np.round(np.cumsum([0, *model.weights]) * len(x)).astype(int)
    parts = [
        draw(backend, member, x[start : min(start + ROWS_AT_ONCE, stop)], count, rng)
        for member, (first, stop) in zip(model.members, itertools.pairwise(ends), strict=True)
        for start in range(first, stop, ROWS_AT_ONCE)
    ]
    return np.concatenate(parts, axis=1)


def _score(backend: Backend, model: Ensemble, rows: Rows, block: RowBlock) -> float:
    """Return the heaviest member's mean log density of some rows, under the model's maps."""
    scored = Validation(replace(rows, outputs=model.outputs), block, np.random.default_rng(0))
    return Scorer(backend, scored, model.members[0].on(backend), often=False)()


def with_tapers(
    backend: Backend, model: Ensemble, rows: Rows, rng: "np.random.Generator"
) -> Ensemble:
    """Return the model with tapers that cost its density little.

    A taper also moves what an output's children are told of it. Where outputs follow each other
    closely, that can cost much. Then only the tapers that change the means most are kept.
    """
    columns = model.outputs.columns
    if not any(column.map.skew for column in columns):
        return model
    block = rows.load_first(rng.permutation(rows.n_runs), sample_size(rows.n_columns))
    block = block.take(shuffle(block.weights, rng))
    block = block._replace(weights=np.ones(len(block.x)))
    z, _ = model.outputs.forward(model.outputs.spread(block.y, rng))
    draws = _pooled_draws(backend, model, block.x, rng)

    tapers = {}
    effects = {}
    for j, column in enumerate(columns):
        known = ~np.isnan(z[j])
        if not column.map.skew or known.mean() < 1 - _MOST_MISSING:
            continue
        if taper := fit_taper(column.map, draws[j, known], z[j, known]):
            tapers[j] = taper
            effects[j] = _effect(column.map, taper, draws[j])

    checked = block.take(slice(_CHECKED_CELLS // len(columns)))
    least_score = _score(backend, model, rows, checked) - _MOST_LOSS
    kept = sorted(effects, key=lambda j: -effects[j])
    while kept:
        chosen = [tapers[j] if j in kept else None for j in range(len(columns))]
        tapered_model = replace(model, outputs=model.outputs.with_maps(taper=chosen))
        if _score(backend, tapered_model, rows, checked) >= least_score:
            return tapered_model
        kept = kept[: len(kept) // 2]
    return model
