"""How the models of 0.1.0 and 0.2.0 answer for unfamiliar rows. Later ones have a `Guard`.

A cell that training hardly saw is averaged over stand-ins. Beyond an input's range the network
sees the edge, the trend near that edge moves its answer, and the answer widens with the distance.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lightnson._files.upgrade import N_FILLS
from lightnson._head.head import Head
from lightnson._tables.categories import RARE
from lightnson._tables.drifts import relevelled
from lightnson._tables.inputs import Inputs
from lightnson._tables.numbers import Number, decompress
from lightnson.backends import get_backend
from lightnson.backends.arrays import Array
from lightnson.backends.layout import LOG_LIMIT, Layout, Theta
from lightnson.backends.protocol import Backend

from .member import Member

# A stand-in takes a cell's place if the cell's doubt exceeds its threshold.
_THRESHOLDS = (np.arange(N_FILLS) * 13 % N_FILLS + 0.5) / N_FILLS
_DRIFT_FILLS = (8 * _THRESHOLDS - 4).tolist()  # for a series' unknown level, in its deviations
_MOST_DISTANCE = 1e6  # deviations; it keeps a squared distance within float32
# The deviation that is added, as a share of what the trend would add if it went on. With this
# share, a 90% interval holds both a trend that goes on and one that stops.
_TREND_DOUBT = 0.7
# An input without a trend may matter out there too: by so many of the linear model's residual
# deviations, for each of the input's own.
_LEAST_SLOPE = 0.5
# The share of the range over which the trend at an edge is measured. A network may wiggle on less.
_STRETCH = 0.15


def _bridged(numbers: list[Number], patterns: Array, replaced: Array, known: Array) -> Array:
    """Fill gaps in windows (n, steps) from compact patterns (M, steps), bent to meet each side."""
    scales = [number.scale or 1.0 for number in numbers]
    patterns = decompress(np.nan_to_num(patterns)) * scales + [n.centre for n in numbers]
    filled = np.repeat(known[None], len(patterns), axis=0)
    steps = np.arange(len(numbers))
    for i, row in np.argwhere(replaced.any(axis=2)):
        seen = ~np.isnan(known[row])
        bend = np.interp(steps, steps[seen], (known[row] - patterns[i])[seen]) if seen.any() else 0
        np.copyto(filled[i, row], patterns[i] + bend, where=replaced[i, row])
    return filled


@dataclass(frozen=True)
class StandIns:
    """For each compact column but those of drifts: its stand-ins, if it has any, and its doubts."""

    fills: list[list[float]]
    # The share of an answer that goes to them: for each level, and last for any other or a gap.
    doubts: list[list[float]]

    def rows(self, inputs: Inputs) -> Array:
        """Return them as rows (N_FILLS, C), with NaN in a column that has none."""
        fills = [values or [np.nan] * N_FILLS for values in self.fills]
        return np.reshape(fills + [_DRIFT_FILLS] * len(inputs.drifts), (-1, N_FILLS)).T

    def _doubts(self, inputs: Inputs, x: Array) -> Array:
        of_gaps = [doubts[-1] for doubts in self.doubts] + [1] * len(inputs.drifts)
        doubts = np.isnan(x) * np.array(of_gaps, np.float32)
        for j in np.flatnonzero(inputs.n_levels):
            doubts[:, j] = np.take(self.doubts[j], np.maximum(x[:, j], RARE).astype(int))
        return doubts

    def needed(self, inputs: Inputs, x: Array) -> Array:
        """Return which rows have a cell in doubt."""
        return (self._doubts(inputs, x) > _THRESHOLDS.min()).any(axis=1)

    def versions(self, inputs: Inputs, x: Array) -> Array:
        """Return N_FILLS versions of compact inputs. Each cell is replaced in its doubt's share."""
        replaced = self._doubts(inputs, x) > _THRESHOLDS[:, None, None]
        patterns = self.rows(inputs).astype(x.dtype)
        versions = np.where(replaced, patterns[:, None], x)
        for place, drift in enumerate(inputs.drifts, len(inputs.owners)):
            own = np.flatnonzero(np.isin(inputs.owners, drift.inputs))
            numbers = [number for i in own if (number := inputs.numbers[i])]
            if numbers:
                fill = partial(_bridged, numbers, patterns[:, own], replaced[..., own])
                versions[..., own], rise = relevelled(numbers, x[:, own], fill)
                versions[..., place] += rise / drift.scale
        return versions


def beyond_edges(inputs: Inputs, x: Array) -> list[Array]:
    """Return how far each cell lies below its edges and then above, as `Trend` takes it."""
    seen = inputs.clip(x)
    distances = decompress(x.astype(np.float64)) - decompress(seen.astype(np.float64))
    distances = np.clip(distances, -_MOST_DISTANCE, _MOST_DISTANCE).astype(x.dtype)
    return [np.hstack([np.fmin(each, 0), np.fmax(each, 0)]) for each in (x - seen, distances)]


class Trend(NamedTuple):
    """How one member's parameters follow C compact inputs below their ranges, and then above."""

    slopes: Array  # (V, 2C) of the offsets
    variances: Array  # (D, 2C) that each output gains, for each squared deviation of distance
    scale_rows: Array  # (D,) the predicted rows of the outputs' log scales
    scale_bias: Array  # (D, 1) and their constant parts

    def apply(self, backend: Backend, theta: Theta, steps: Array, distances: Array) -> Theta:
        """Return θ for rows that lie so far beyond the ranges. All arrays are on one device.

        Args:
            backend: Whose device that is.
            theta: The parameters at the edge of the ranges.
            steps: (n, 2C) in compact units, whose compressed tails keep the shift moderate.
            distances: (n, 2C) in the inputs' deviations.
        """
        predicted = theta.predicted[self.scale_rows]
        log_scale = np.clip(predicted + self.scale_bias, -LOG_LIMIT, LOG_LIMIT)
        added = backend.product(self.variances, (distances * distances).T)
        theta.predicted[self.scale_rows] = predicted + np.log1p(added * np.exp(-2 * log_scale)) / 2
        return theta._replace(offset=theta.offset + backend.product(self.slopes, steps.T))


def with_predicted_scales(member: Member) -> Member:
    """Return a member with the same answers, whose scales can differ from row to row."""
    recipe = member.recipe
    if recipe.gains.get("log_scale"):
        return member
    old = member.layout
    gains = recipe.gains | {"log_scale": 1.0}
    layout = Layout(old.nodes, old.n_kernels, recipe.kernel, gains, old.dtype.name, old.domains)
    head = np.zeros((len(layout.predicted_rows), member.encoder.width))
    head[layout.tables.source[old.predicted_rows]] = member.weights["head.weight"]
    freed = Head._of(recipe, layout, member.head._outputs, member.head._bias)
    return Member(recipe, member.features, freed, {**member.weights, "head.weight": head})


def _locations(member: Member, x: Array) -> Array:
    """Return the mean (V, n) of each dimension of each node, for compact inputs (n, C)."""
    layout = member.layout
    theta = member.theta(get_backend("numpy", 1), x)
    values = layout.values(theta, np.arange(layout.n_parameters))
    parts = []
    for rows in layout.rows:
        weights = np.exp(values[rows.logit] - np.logaddexp.reduce(values[rows.logit]))
        centre = (weights * values[rows.centre]).sum(axis=1)
        scale = np.exp(np.clip(values[rows.log_scale], -LOG_LIMIT, LOG_LIMIT))
        parts.append(values[rows.shift] + scale * centre)
    return theta.offset + np.concatenate(parts)


def _secants(member: Member, rows: Array, column: int, edges: Array) -> tuple[Array, Array]:
    """Return the slopes along a column for n rows: at both edges (V, 2, n), and between them."""
    low, high = edges
    stretch = _STRETCH * (high - low)
    x = np.tile(rows, (4, 1))
    x[:, column] = np.repeat([low, low + stretch, high - stretch, high], len(rows))
    means = _locations(member, x).reshape(-1, 4, len(rows))
    at_edges = (means[:, [1, 3]] - means[:, [0, 2]]) / stretch
    return at_edges, (means[:, [3]] - means[:, [0]]) / (high - low)


class Trends:
    """A member with predicted scales, and its trends. Each is measured when first needed."""

    def __init__(self, member: Member, inputs: Inputs, stand_ins: StandIns) -> None:
        self.member = with_predicted_scales(member)
        self._edges = inputs.edges
        self._rows = inputs.clip(np.nan_to_num(stand_ins.rows(inputs)))
        self._measured: dict[int, tuple[Array, Array]] = {}

    def _measure(self, column: int) -> tuple[Array, Array]:
        """Return the slopes at both edges (V, 2), and the mean squares of their doubts."""
        if column not in self._measured:
            at_edges, overall = _secants(self.member, self._rows, column, self._edges[:, column])
            # The trend at the edge may stop, or give way to that of the whole range.
            changes = np.maximum(np.abs(at_edges), np.abs(at_edges - overall))
            self._measured[column] = at_edges.mean(axis=2), np.mean(changes**2, axis=2)
        return self._measured[column]

    def along(self, columns: Array) -> Trend:
        """Return the trend along some of the compact columns."""
        slopes, squares = np.zeros((2, self.member.layout.n_dims, *self._edges.shape))
        for column in columns.tolist():
            if self._edges[0, column] < self._edges[1, column]:
                slopes[..., column], squares[..., column] = self._measure(column)
        return _trend(self.member, slopes, squares)


def _trend(member: Member, slopes: Array, squares: Array) -> Trend:
    layout = member.layout
    slopes = slopes.reshape(layout.n_dims, -1)
    squares = squares.reshape(layout.n_dims, -1)

    scales = np.concatenate([node.log_scale for node in layout.rows])  # one for each dimension
    own = layout.mask("log_scale")[scales]
    variances = _TREND_DOUBT**2 * squares[own] + _LEAST_SLOPE**2
    return Trend(
        slopes=slopes.astype(layout.dtype),
        variances=variances.astype(layout.dtype),
        scale_rows=layout.tables.source[scales[own]],
        scale_bias=member.weights["head.bias"][scales[own], None],
    )
