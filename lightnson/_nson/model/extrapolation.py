"""What a member says of inputs beyond the range that it was trained on.

No row tells whether a trend goes on there, or levels off, or turns. So the network sees the edge
of the range, the linear trend moves its answer, and the answer widens with the distance.
"""

from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.layout import LOG_LIMIT, Layout, Theta

from .member import Member

# The deviation that is added, as a share of what the trend would add if it went on. With this
# share, a 90% interval holds both a trend that goes on and one that stops.
_TREND_DOUBT = 0.7
# An input without a trend may matter out there too: by so many of the linear model's residual
# deviations, for each of the input's own.
_LEAST_SLOPE = 0.5


class Trend(NamedTuple):
    """How one member's parameters follow C compact inputs beyond their ranges."""

    slopes: Array  # (V, C) of the offsets
    variances: Array  # (D, C) that each output gains, for each squared deviation of distance
    scale_rows: Array  # (D,) the predicted rows of the outputs' log scales
    scale_bias: Array  # (D, 1) and their constant parts

    def apply(self, theta: Theta, steps: Array, distances: Array) -> Theta:
        """Return θ for rows that lie so far beyond the ranges. All arrays are on one device.

        Args:
            theta: The parameters at the edge of the ranges.
            steps: (n, C) in compact units, whose compressed tails keep the shift moderate.
            distances: (n, C) in the inputs' deviations.
        """
        predicted = theta.predicted[self.scale_rows]
        log_scale = np.clip(predicted + self.scale_bias, -LOG_LIMIT, LOG_LIMIT)
        added = self.variances @ (distances * distances).T
        theta.predicted[self.scale_rows] = predicted + np.log1p(added * np.exp(-2 * log_scale)) / 2
        return theta._replace(offset=theta.offset + self.slopes @ steps.T)


def with_predicted_scales(member: Member) -> Member:
    """Return a member with the same answers, whose scales can differ from row to row."""
    recipe = member.recipe
    if recipe.gains.get("log_scale"):
        return member
    old = member.layout
    gains = recipe.gains | {"log_scale": 1.0}
    layout = Layout(old.nodes, old.n_kernels, recipe.kernel, gains, old.dtype.name)
    head = np.zeros((len(layout.predicted_rows), member.encoder.width))
    head[layout.tables.source[old.predicted_rows]] = member.weights["head.weight"]
    return Member(recipe, member.features, layout, {**member.weights, "head.weight": head})


def measure_trend(member: Member, edges: Array) -> Trend:
    """Return the trend of a member with predicted scales, between the inputs' edges (2, C)."""
    layout = member.layout
    edges = np.where(np.isfinite(edges), edges, 0)  # such a column has no distance either
    at_low, at_high = member.features.expand(edges, np.float64)
    columns = member.features.columns
    widths = (edges[1] - edges[0])[columns]
    rises = np.divide(at_high - at_low, widths, out=np.zeros(len(columns)), where=widths > 0)
    by_input = np.zeros((edges.shape[1], len(member.path_dims)))
    np.add.at(by_input, columns, (member.weights["path"] * rises).T)
    slopes = np.zeros((layout.n_dims, edges.shape[1]))
    slopes[member.path_dims] = by_input.T

    scales = np.concatenate([rows.log_scale for rows in layout.rows])  # one for each dimension
    own = layout.mask("log_scale")[scales]
    variances = (_TREND_DOUBT * slopes[own]) ** 2 + _LEAST_SLOPE**2
    return Trend(
        slopes=slopes.astype(layout.dtype),
        variances=variances.astype(layout.dtype),
        scale_rows=layout.tables.source[scales[own]],
        scale_bias=member.weights["head.bias"][scales[own], None],
    )
