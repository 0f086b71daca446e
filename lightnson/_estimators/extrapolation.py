"""What a member says of inputs beyond the range that it was trained on.

No row tells whether a trend goes on there, or levels off, or turns. So the network sees the edge
of the range, the trend near that edge moves its answer, and the answer widens with the distance.
"""

from typing import NamedTuple

import numpy as np

from lightnson._head.head import Head
from lightnson._tables.inputs import Inputs
from lightnson._tables.support import stand_ins
from lightnson.backends import get_backend
from lightnson.backends.arrays import Array
from lightnson.backends.layout import LOG_LIMIT, Layout, Theta
from lightnson.backends.protocol import Backend

from .member import Member

# The deviation that is added, as a share of what the trend would add if it went on. With this
# share, a 90% interval holds both a trend that goes on and one that stops.
_TREND_DOUBT = 0.7
# An input without a trend may matter out there too: by so many of the linear model's residual
# deviations, for each of the input's own.
_LEAST_SLOPE = 0.5
# The share of the range over which the trend at an edge is measured. A network may wiggle on less.
_STRETCH = 0.15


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

    def __init__(self, member: Member, inputs: Inputs) -> None:
        self.member = with_predicted_scales(member)
        self._edges = inputs.edges
        self._rows = inputs.clip(np.nan_to_num(stand_ins(inputs)))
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
