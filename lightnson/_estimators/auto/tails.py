"""Taper the long tail of each skewed output, and keep one wild row from ruining the score.

Under an asinh, a kernel's tail is stretched exponentially. The likelihood hardly minds a
thousandth too much mass out there, but means and the chances of extremes do. So the model's draws,
pooled over the rows, are compared with those rows' own values.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightnson._estimators.ensemble import Ensemble
from lightnson._estimators.training.rows import RowBlock, Rows, sample_size, shuffle
from lightnson._estimators.training.validation import ROWS_AT_ONCE, Scorer, Validation
from lightnson._outputs.base import Output
from lightnson._outputs.maps import OutputMap, Taper
from lightnson._outputs.real import RealOutput
from lightnson._tables.scaling import blurred
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .judging import LEAST_WEIGHT

_DRAWN_CELLS = 1 << 21  # draws × outputs
_MOST_DRAWS = 1 << 18
_MOST_MISSING = 0.1  # with more of an output missing, the rest may not stand for it
_CHECKED_CELLS = 20_000  # rows × outputs on which the density is compared
_MOST_LOSS = 0.02  # nats a row

# The tapers that are tried: by the share of the values beyond their start, and their last slope.
_STARTS = 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005
_LEAST_ROWS_BEYOND = 10
_SLOPES = 1.12 ** np.arange(-3, 25)  # few are below 1, since one wild row could ask for those
# Users expect the data's own mean, so it counts as if it were known this many times as precisely.
_MEAN_EMPHASIS = 3
_LEAST_GAIN = 2.0  # nats over all the rows: what chance gives two parameters (Akaike)
_N_CELLS = 400  # which stand for the draws; they get finer towards the end of the tail
_CELL_RATIO = 3  # of the shares beyond one and the next edge at which the tails are compared


class _Points(NamedTuple):
    """Values in the model's units, from the far end of the long tail inwards, and their shares."""

    z: Array
    shares: Array
    shares_beyond: Array  # with half of a point's own

    @classmethod
    def of(cls, z: Array, side: int) -> "_Points":
        """Return points of equal share. `side` is 1 for an upper tail, and -1 for a lower one."""
        ordered = -side * np.sort(-side * z).astype(np.float64)
        return cls(ordered, np.full(len(z), 1 / len(z)), (np.arange(len(z)) + 0.5) / len(z))

    def beyond(self, share: Array | float) -> Array:
        """Return the value beyond which this share lies."""
        return np.interp(share, self.shares_beyond, self.z)

    def thinned(self) -> "_Points":
        """Return few points that keep the tail's detail."""
        starts = np.unique(np.geomspace(1, len(self.z), _N_CELLS).astype(int)) - 1
        shares = np.add.reduceat(self.shares, starts)
        means = np.add.reduceat(self.shares * self.z, starts) / shares
        return _Points(means, shares, np.cumsum(shares) - shares / 2)


def _fit_of_shares(taper: Taper, draws: _Points, data: _Points) -> float:
    """Return the log likelihood of the data's counts in ever smaller cells of the tail."""
    n_rows = len(data.z)
    n_edges = int(np.log(n_rows) / np.log(_CELL_RATIO)) + 1
    shares = np.geomspace(0.5 / n_rows, _STARTS[0], n_edges)
    edges, _ = taper.forward(data.beyond(shares))
    side = np.sign(taper.end - taper.start)
    modelled = np.interp(-side * edges, -side * draws.z, draws.shares_beyond)
    cells = np.maximum(np.diff([0, *modelled, 1]), 1e-12)
    return float(n_rows * np.diff([0, *shares, 1]) @ np.log(cells))


def fit_taper(output: OutputMap, draws: Array, z: Array) -> Taper | None:
    """Return the taper under which draws for some rows best have their values' mean and tail."""
    assert output.skew
    side = 1 if output.skew.centre == output.skew.low else -1
    data = _Points.of(z, side)
    pooled = _Points.of(draws.ravel(), side).thinned()
    y = output.inverse(data.z)
    mean = y.mean()
    allowed_error = max(y.std(), output.scale) / np.sqrt(len(y)) / _MEAN_EMPHASIS

    def fit(taper: Taper) -> float:
        error = output.inverse(taper.inverse(pooled.z)) @ pooled.shares - mean
        return _fit_of_shares(taper, pooled, data) - (error / allowed_error) ** 2 / 2

    end = blurred(data.z[0])
    shares = [share for share in _STARTS if share * len(z) >= _LEAST_ROWS_BEYOND]
    starts = [start for start in map(blurred, data.beyond(np.array(shares))) if start != end]
    tapers = (Taper(start, end, slope - 1) for start in starts for slope in _SLOPES.tolist())
    best = max(tapers, key=fit, default=None)
    if best and fit(best) > fit(best._replace(growth=0.0)) + _LEAST_GAIN:
        return best
    return None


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
        member.draw(backend, x[start : min(start + ROWS_AT_ONCE, stop)], count, rng)
        for member, (first, stop) in zip(model.members, itertools.pairwise(ends), strict=True)
        for start in range(first, stop, ROWS_AT_ONCE)
    ]
    return np.concatenate(parts, axis=1)


def _score(backend: Backend, model: Ensemble, rows: Rows, block: RowBlock) -> float:
    """Return the heaviest member's mean log density of some rows, under the model's maps."""
    scored = Validation(replace(rows, outputs=model.outputs), block, np.random.default_rng(0))
    return Scorer(backend, scored, model.members[0].on(backend), often=False)()


def _may_taper(output: Output) -> bool:
    """Return whether it has a long tail that no wall or closed end cuts off."""
    skew = output.map.skew
    ends = output.walls if isinstance(output, RealOutput) else output.support
    return skew is not None and bool(np.isinf(ends[skew.centre == skew.low]))


def with_tapers(
    backend: Backend, model: Ensemble, rows: Rows, rng: "np.random.Generator"
) -> Ensemble:
    """Return the model with tapers that cost its density little.

    A taper also moves what an output's children are told of it. Where outputs follow each other
    closely, that can cost much. Then only the tapers that change the means most are kept.
    """
    columns = model.outputs.columns
    if not any(map(_may_taper, columns)):
        return model
    block = rows.load_first(rng.permutation(rows.n_runs), sample_size(rows.n_columns))
    block = block.take(shuffle(block.weights, rng))
    block = block._replace(weights=np.ones(len(block.x)))
    z, _ = model.outputs.forward(model.outputs.spread(block.y, rng))
    draws = _pooled_draws(backend, model, block.x, rng)

    tapers = {}
    effects = {}

    def taper_output(j: int) -> None:
        column = columns[j]
        known = ~np.isnan(z[j])
        if not _may_taper(column) or j in rows.censored or known.mean() < 1 - _MOST_MISSING:
            return
        drawn = draws[j][known].ravel()
        values = z[j][known]
        if column.kind != "real":  # its z has cells, and what piles up in one is not of the tail
            own_rng = np.random.default_rng(j)
            parts = [column.unskewed(column.inverse(part), own_rng) for part in (drawn, values)]
            drawn, values = (part[~np.isnan(part)] for part in parts if part is not None)
        if len(drawn) and (taper := fit_taper(column.map, drawn, values)):
            tapers[j] = taper
            effects[j] = _effect(column.map, taper, drawn)

    backend.map(taper_output, range(len(columns)))
    checked = block.take(slice(_CHECKED_CELLS // len(columns)))
    least_score = _score(backend, model, rows, checked) - _MOST_LOSS
    kept = sorted(effects, key=lambda j: (-effects[j], j))
    while kept:
        chosen = [tapers[j] if j in kept else None for j in range(len(columns))]
        tapered_model = model.with_outputs(model.outputs.with_maps(taper=chosen))
        if _score(backend, tapered_model, rows, checked) >= least_score:
            return tapered_model
        kept = kept[: len(kept) // 2]
    return model


def with_heavy_tails(model: Ensemble) -> Ensemble:
    """Return the model with a Student-t twin of its heaviest member, if it has no such member.

    The twin is too light to move a mean or an interval. But far out its log density falls by the
    logarithm of the distance, where the others' fall by the distance or its square.
    """
    if any(member.recipe.kernel == "student_t" for member in model.members):
        return model
    first = model.members[0]
    twin = first.rebuilt(replace(first.recipe, kernel="student_t"), model.outputs)
    return replace(
        model,
        members=[*model.members, twin],
        weights=[*(weight * (1 - LEAST_WEIGHT) for weight in model.weights), LEAST_WEIGHT],
        histories=[*model.histories, model.histories[0]],
        seen=[*model.seen, model.seen[0]],
    )
