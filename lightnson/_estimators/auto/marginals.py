"""Move each output's map until the answers, pooled over the rows, have the data's distribution.

The likelihood hardly notices a thousandth too much mass far out, or a favoured value that is a
little rare. But totals, the chances of extremes, and synthetic tables do. A map that moves leaves
the outputs' dependence as it was.
"""

import itertools
import math
from dataclasses import replace
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from lightnson._estimators.ensemble import Ensemble
from lightnson._estimators.training.rows import RowBlock, Rows, sample_size, shuffle
from lightnson._estimators.training.validation import ROWS_AT_ONCE, Scorer, Validation
from lightnson._inference.components import random_noise
from lightnson._outputs.outputs import AnyOutput
from lightnson._tables.scaling import MANY_ROWS, blurred
from lightnson.backends.arrays import Array
from lightnson.backends.curves import Spline
from lightnson.backends.layout import FARTHEST
from lightnson.backends.protocol import Backend

_NORMAL_CDF = np.vectorize(NormalDist().cdf)

# The points that stand for the pooled answers: for each row, for each output, and in all.
_POINTS = 256, 1 << 20, 1 << 23
_POOLED_CELLS = 1 << 15  # rows × outputs; fewer are repeated, so that each meets all the members
_MOST_REPEATS = 32
_GRID = np.sinh(np.linspace(-8, 8, 4097))  # of z

_ROWS_PER_BIN = 100
_MOST_BINS = 64  # besides the cells
_LEAST_OWN_ROWS = 10  # in a cell that gets a width of its own
_PSEUDO_COUNTS = 4.0 ** np.arange(8)
_KEPT_SHARE = 0.02  # of a cell's edges, so that no cell closes
# The smooth move's log slope is free at these quantiles, and takes steps of this size between them.
_FREE_LEVELS = _NORMAL_CDF(np.arange(-3, 3.1, 0.75))
_SLOPE_STEP = 0.3
_SHIFT = 0.1  # the usual size of the median's own move
_COMPARED_LEVELS = _NORMAL_CDF(np.arange(-4.5, 4.6, 0.25))
_MEAN_ERROR = 0.006  # as a share of the mean distance from the median
_LEAST_GAIN = 3.0  # nats over all the rows, if they are independent; chance gives less
_N_KNOTS = 32

_MOST_MISSING = 0.1  # with more of an output missing, the rest may not stand for it
_CHECKED_CELLS = 20_000  # rows × outputs on which the density is compared
_MOST_LOSSES = np.array([0.02, 0.1])  # nats a row, in training rows and in held-out ones
_FURTHER_LOSS = 10.0  # nats over all the rows, which a small table loses by chance
_MOST_CHECKED = 16  # moves, one by one

# Beyond the follow-up, the cumulative hazard is taken to grow as any of these powers of time.
_HAZARD_POWERS = np.geomspace(0.6, 5, 16)
_LEAST_UNFOLLOWED = 0.01  # the share of the answers beyond it, from which they count as a guess
_GUESSED_SHARES = _NORMAL_CDF(np.arange(2, -3.1, -0.25))  # of that share


class _Pooled(NamedTuple):
    """The distribution of one output's z over all rows, before it is put into cells."""

    z: Array
    levels: Array

    def cdf(self, z: Array) -> Array:
        return np.interp(z, self.z, self.levels)

    def quantile(self, levels: Array) -> Array:
        return np.interp(levels, self.levels, self.z)


def _pool(
    backend: Backend, model: Ensemble, x: Array, known: Array, rng: "np.random.Generator"
) -> dict[int, _Pooled]:
    """Pool the answers for rows x in random order, each output's where it is `known` (D, n).

    Every kernel gives points, and its tails more than their share. So rare values are precise.
    """
    grids = {}
    for j in np.flatnonzero(known.any(axis=1)).tolist():
        domain = model.outputs.columns[j].domain
        edges = np.concatenate([_GRID, domain.pieces.starts[1:-1]])
        grids[j] = np.unique(np.clip(edges, domain.low, domain.high))
    n_points = min(_POINTS[0] * len(x), _POINTS[1], _POINTS[2] // len(known))
    order = np.tile(np.arange(len(x)), min(math.ceil(_POOLED_CELLS / known.size), _MOST_REPEATS))
    ends = np.round(np.cumsum([0, *model.weights]) * len(order)).astype(int)
    parts = [
        (member, order[start : min(start + ROWS_AT_ONCE, stop)], rng.integers(2**63))
        for member, (first, stop) in zip(model.members, itertools.pairwise(ends), strict=True)
        for start in range(first, stop, ROWS_AT_ONCE)
    ]

    def masses(part: int) -> list[Array]:
        member, rows, seed = parts[part]
        layout, own_rng = member.layout, np.random.default_rng(seed)
        count = math.ceil(n_points / len(order) / layout.n_kernels)
        theta = member.theta(backend, x[rows])
        z = np.full((len(known), len(rows), count), np.nan, layout.dtype)
        noise = random_noise(layout, z.shape, own_rng)
        backend.sample(layout, theta, z, noise, range(len(layout.nodes)))
        found = []
        for j, grid in grids.items():
            log_weights, centres, bandwidths = backend.condition(layout, theta, z, j)
            turns = np.pi * (np.arange(count) + own_rng.random((*centres.shape[:2], 1))) / count
            weights = np.exp(log_weights) * np.sin(turns) * known[j, rows, None] / count
            u = layout.family.quantile(np.clip(np.sin(turns / 2) ** 2, 1e-15, 1 - 1e-15))
            domain = layout.domains[j]
            if math.isfinite(domain.low) or math.isfinite(domain.high):
                walls = ((wall - centres) / bandwidths for wall in (domain.low, domain.high))
                u = layout.family.confine(u, *(np.clip(w, -FARTHEST, FARTHEST) for w in walls))
            points = centres + bandwidths * u
            cells = np.searchsorted(grid[1:-1], points.ravel())
            found.append(np.bincount(cells, np.nan_to_num(weights).ravel(), len(grid) - 1))
        return found

    pooled = {}
    totals = map(sum, zip(*backend.map(masses, range(len(parts))), strict=True))
    for (j, grid), total in zip(grids.items(), totals, strict=True):
        levels = np.cumsum(np.append(0, total + 1e-12))  # so that they rise everywhere
        pooled[j] = _Pooled(grid, levels / levels[-1])
    return pooled


def _only_moving(moving: Array, edges: Array, new: Array) -> tuple[Array, Array]:
    """Return edges and their new places, where the others stay unless a moving one passes them."""
    below = np.maximum.accumulate(np.where(moving, new, -np.inf))
    above = np.minimum.accumulate(np.where(moving, new, np.inf)[::-1])[::-1]
    kept = moving | ((below < edges) & (edges < above))
    return edges[kept], np.where(moving, new, edges)[kept]


def _bins_moved(
    output: AnyOutput, pooled: _Pooled, y: Array, only_cells: bool = False
) -> tuple[AnyOutput, float]:
    """Give each cell and each short stretch the data's share, as far as leave-one-out gains."""
    z, _ = output.forward(y)
    domain = output.domain
    levels = np.linspace(0, 1, min(len(z) // _ROWS_PER_BIN, _MOST_BINS) + 1)[1:-1]
    edges = np.append(domain.pieces.starts, domain.cell(pooled.quantile(levels))[1])
    edges = edges[(edges > pooled.z[0]) & (edges < pooled.z[-1])]
    edges = edges[np.unique(edges.round(9), return_index=True)[1]]
    expected = len(z) * np.diff([0, *pooled.cdf(edges), 1])
    found = np.bincount(np.searchsorted(edges, z), minlength=len(expected))
    own = expected + found >= 2 * _LEAST_OWN_ROWS
    if only_cells:
        _, starts, stops = domain.cell(z)
        own &= np.isin(np.arange(len(own)), np.searchsorted(edges, z[starts < stops]))
    if not (len(edges) and own.any()):
        return output, 0.0
    groups = np.where(own, np.cumsum(own), 0)  # all other values share one ratio
    counts = np.bincount(groups, found)
    sums = np.bincount(groups, expected)
    alphas = _PSEUDO_COUNTS[:, None]
    ratios = (counts + alphas) / (sums + alphas)
    left_out = np.maximum(ratios - 1 / (sums + alphas), 1e-9)
    totals = (ratios @ sums)[:, None] - sums / (sums + alphas)
    gains = np.log(left_out * len(z) / totals) @ counts
    if gains.max() <= (0 if only_cells else _LEAST_GAIN):
        return output, 0.0
    levels = np.cumsum(expected * ratios[gains.argmax(), groups])
    new = pooled.quantile(levels[:-1] / levels[-1])
    new += _KEPT_SHARE * (edges - new)
    if only_cells:  # their neighbours make up the difference, so that the total stays
        edges, new = _only_moving(own[:-1] | own[1:], edges, new)
    # Beyond the outer edges it only shifts, unless a wall holds it.
    low, high = domain.low, domain.high
    old, new = (
        np.array([e[0] - 1 if np.isinf(low) else low, *e, e[-1] + 1 if np.isinf(high) else high])
        for e in (edges, new)
    )
    return output.moved(Spline.through(old, new)), float(gains.max())


def _smoothly_moved(output: AnyOutput, pooled: _Pooled, y: Array) -> tuple[AnyOutput, float]:
    """Stretch the map until the answers have the values' mean and histogram; and the gain."""
    from scipy.optimize import approx_fprime, least_squares

    z, _ = output.forward(y)
    domain = output.domain
    free = np.unique(np.clip(pooled.quantile(_FREE_LEVELS), blurred(z.min()), blurred(z.max())))
    # Far beyond the data it only shifts, so an answer that extrapolates keeps its trend.
    lowest = min(blurred(z.min()), free[0] - 0.1)
    highest = max(blurred(z.max()), free[-1] + 0.1)
    places = np.array([2 * lowest - free[0] - 0.5, lowest, *free, highest])
    places = np.append(places, 2 * highest - free[-1] + 0.5)
    grid = pooled.z
    middles = (grid[:-1] + grid[1:]) / 2
    walls = [wall for wall in (domain.low, domain.high) if math.isfinite(wall)]
    fixed = walls[0] if walls else float(np.median(z))

    def moved(parameters: Array) -> Array:
        """Return where the grid goes, for a shift and the log slopes. Walls stay in place."""
        slopes = np.exp(np.interp(middles, places, [0, *parameters[1:], 0]))
        new = np.append(0, np.cumsum(slopes * np.diff(grid)))
        if len(walls) == 2:
            new *= (grid[-1] - grid[0]) / new[-1]
        return new - np.interp(fixed, grid, new) + fixed + (not walls) * _SHIFT * parameters[0]

    edges = np.unique(domain.cell(pooled.quantile(_COMPARED_LEVELS))[1])
    edges = edges[(edges > grid[0]) & (edges < grid[-1])]
    counts = np.bincount(np.searchsorted(edges, z), minlength=len(edges) + 1)
    inverse = output.map.inverse if output.kind == "real" else output.inverse  # y may be spread
    values = inverse(middles) - y.mean()
    mean_error = _MEAN_ERROR * np.abs(y - np.median(y)).mean()
    if output.map.affine and not domain.has_cells:  # it keeps its closed forms if it can
        mean_error = y.std() / math.sqrt(len(y))

    def residuals(parameters: Array) -> Array:
        levels = pooled.cdf(moved(parameters))
        levels[[0, -1]] = 0, 1
        expected = len(z) * np.diff([0, *np.interp(edges, grid, levels), 1])
        # Freeman and Tukey's residuals of counts have a deviation of 1.
        misfits = np.sqrt(counts) + np.sqrt(counts + 1) - np.sqrt(4 * expected + 1)
        steps = np.diff([0, *parameters[1:], 0]) / _SLOPE_STEP
        return np.concatenate([misfits, steps, parameters, [np.diff(levels) @ values / mean_error]])

    start = np.zeros(len(places) - 1)
    jacobian = partial(approx_fprime, f=residuals, epsilon=0.01)  # the pooled CDF is rough
    best = least_squares(residuals, start, jacobian, ftol=1e-3, max_nfev=20)
    gain = np.sum(residuals(start) ** 2) / 2 - best.cost
    if gain < _LEAST_GAIN:
        return output, 0.0
    knots = np.interp(np.linspace(0, len(places) - 1, _N_KNOTS), range(len(places)), places)
    knots = np.unique(np.clip([knots[0] - 1, *knots, knots[-1] + 1], grid[0], grid[-1]))
    return output.moved(
        Spline.through(knots, np.interp(knots, grid, moved(best.x.round(3))))
    ), float(gain)


def _beyond_follow_up(output: AnyOutput, pooled: _Pooled, times: Array) -> AnyOutput:
    """Return a censored output whose answers after the longest times allow for any hazard.

    The likelihood does not depend on how the map goes on there.
    """
    longest = np.sort(times)[-MANY_ROWS:].mean()
    origin = output.support[0] if math.isfinite(output.support[0]) else times.min()
    last = output.ends(np.array(longest), np.array(math.inf))[0]
    survival = 1 - pooled.cdf(last)
    least = max(_LEAST_UNFOLLOWED, MANY_ROWS / len(times))
    if not (least < survival < 1 and origin < longest):
        return output
    hazard = -math.log(survival)
    bound = (output.support[1] - origin) / (longest - origin)
    changes: dict[str, Any] = {"follow_up": float(longest)}
    if math.isfinite(bound) and not (bound > 1 and math.isfinite(output.domain.high)):
        return replace(output, **changes)  # its end has a cell, or no wall that could stay in place
    factors = np.geomspace(1, min((1 + 20 / hazard) ** (1 / _HAZARD_POWERS[0]), bound), 2_000)
    shares = np.exp(hazard * (1 - factors[:, None] ** _HAZARD_POWERS)).mean(axis=1)
    shares = (shares - shares[-1]) / (1 - shares[-1])
    later = origin + (longest - origin) * np.interp(-_GUESSED_SHARES, -shares, factors)
    old = output.ends(later, np.full(len(later), math.inf))[0]
    new = pooled.quantile(1 - survival * _GUESSED_SHARES)
    if math.isfinite(bound):
        old, new = (np.append(z, output.domain.high) for z in (old, new))
    else:  # from there on it is no steeper than on average
        old, new = (np.append(z, z[-1] + (z[-1] - last) * np.array([0.1, 1])) for z in (old, new))
    same = last - np.array([1, 0.01, 0])
    old, first = np.unique(np.append(same, old), return_index=True)
    move = Spline.through(old, np.append(same, new)[first])
    return replace(output.moved(move, extend=True), **changes)


def _scores(backend: Backend, model: Ensemble, rows: Rows, blocks: list[RowBlock]) -> Array:
    """Return the heaviest member's mean log density of each block, under the model's maps."""
    rows, member = replace(rows, outputs=model.outputs), model.members[0].on(backend)
    scored = (Validation(rows, block, np.random.default_rng(0)) for block in blocks)
    return np.array([Scorer(backend, own, member, often=False)() for own in scored])


def with_marginals(
    backend: Backend,
    model: Ensemble,
    rows: Rows,
    runs: Array,
    in_time: bool,
    held: Validation | None,
) -> Ensemble:
    """Return the model with those moves of its maps that suit these runs and cost little density.

    A move also changes what an output's children are told of it. Where outputs follow each other
    or the inputs closely, that can cost much. So can undoing a width that the heaviest member's
    `held` rows called for. Then the moves are tried one by one.
    """
    columns = model.outputs.columns
    rng = np.random.default_rng(0)
    block = rows.load_first(rng.permutation(runs), sample_size(rows.n_columns))
    block = block.take(shuffle(block.weights, rng))
    block = block._replace(weights=np.ones(len(block.x)))
    least_gain = _LEAST_GAIN * len(block.x) / len(np.unique(rows.groups_of(block, in_time)))
    y = model.outputs.spread(block.y, rng)
    known = ~np.isnan(y)
    is_censored = np.isin(np.arange(len(columns)), rows.censored)
    known[(known.mean(axis=1) < 1 - _MOST_MISSING) & ~is_censored] = False
    known[[not column.domain.ordered or column.floored for column in columns]] = False
    known[rows.inputs.drifting] = False
    pooled = _pool(backend, model, block.x, known, rng)

    def adjust(j: int) -> tuple[AnyOutput, float]:
        values = y[j, known[j]]
        if block.ranges is not None and j in rows.censored:
            low, high = block.ranges[:, j, known[j]]
            if not np.isposinf(high).any():
                return columns[j], 0.0
            times = np.where(np.isfinite(low), low, values)
            output = _beyond_follow_up(columns[j], pooled[j], times)
            return output, 0.0 if output is columns[j] else math.inf
        output, gain = _bins_moved(columns[j], pooled[j], values)
        if np.ptp(values) > 0:
            output, further = _smoothly_moved(output, pooled[j], values)
            gain += further
        if output.kind == "point_mass":  # both moves trade a small mass against its neighbours
            output, further = _bins_moved(output, pooled[j], values, only_cells=True)
            gain += further
        return output, gain * (gain >= least_gain)

    found = dict(zip(pooled, backend.map(adjust, pooled), strict=True))
    wanted = sorted((j for j in found if found[j][1]), key=lambda j: -found[j][1])
    if not wanted:
        return model
    blocks = [block, held.block] if held else [block]
    checked = [own.take(slice(_CHECKED_CELLS // len(columns))) for own in blocks]
    allowed = _MOST_LOSSES[: len(blocks)] + _FURTHER_LOSS / len(block.x)
    least_scores = _scores(backend, model, rows, checked) - allowed
    for moves in [wanted, *([j] for j in wanted[: _MOST_CHECKED * (len(wanted) > 1)])]:
        chosen = [found[j][0] if j in moves else c for j, c in enumerate(model.outputs.columns)]
        moved = model.with_outputs(replace(model.outputs, columns=chosen))
        if (_scores(backend, moved, rows, checked) >= least_scores).all():
            model = moved
            if moves is wanted:
                break
    # An answer beyond the follow-up is a guess, whether or not its map could move.
    chosen = list(model.outputs.columns)
    for j in {*wanted} & {*rows.censored}:
        changes: dict[str, Any] = {"follow_up": found[j][0].follow_up}
        chosen[j] = replace(chosen[j], **changes)
    return replace(model, outputs=replace(model.outputs, columns=chosen))
