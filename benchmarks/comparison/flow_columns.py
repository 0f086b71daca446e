"""Prepare a task's columns for a flow. Every map is learned from training rows alone."""

import numpy as np
from scipy import optimize, special, stats

from benchmarks.tasks import Floats

# Between these powers Yeo-Johnson maps the whole line onto itself. Beyond them part of the flow's
# mass would belong to no output, and draws that fell there could not be mapped back.
POWER_RANGE = (0.0, 2.0)
# An input with two values says the same in either view.
LEAST_VALUES_FOR_NORMAL_SCORES = 3


class Standardise:
    """Gives each column mean 0 and deviation 1."""

    def __init__(self, values: Floats) -> None:
        deviation = values.std(axis=0)
        self.mean = values.mean(axis=0)
        self.deviation = np.where(deviation > 0, deviation, 1.0)

    def forward(self, values: Floats) -> Floats:
        """Map the task's units to the flow's."""
        return (values - self.mean) / self.deviation

    def inverse(self, values: Floats) -> Floats:
        """Map the flow's units to the task's."""
        return values * self.deviation + self.mean

    def log_jacobian(self, values: Floats) -> Floats:
        """Return log |det d forward / d values| for each row."""
        return np.full(len(values), -np.log(self.deviation).sum())


class TwoViews:
    """Shows each input standardised, and as the normal score of its rank."""

    def __init__(self, x: Floats) -> None:
        self._standardise = Standardise(x)
        self._sorted = {
            index: np.sort(column)
            for index, column in enumerate(x.T)
            if len(np.unique(column)) >= LEAST_VALUES_FOR_NORMAL_SCORES
        }

    def forward(self, x: Floats) -> Floats:
        """Return the standardised columns, followed by the normal scores."""
        views = [self._standardise.forward(x)]
        for index, known in self._sorted.items():
            below = np.searchsorted(known, x[:, index], side="left")
            not_above = np.searchsorted(known, x[:, index], side="right")
            middle_rank = (below + not_above + 1) / 2
            views.append(special.ndtri(middle_rank / (len(known) + 1)))
        return np.column_stack(views)


def _yeo_johnson(values: Floats, power: Floats) -> Floats:
    side_power = np.where(values >= 0, power, 2 - power)
    return np.sign(values) * special.boxcox1p(np.abs(values), side_power)


def _inverse_yeo_johnson(values: Floats, power: Floats) -> Floats:
    side_power = np.where(values >= 0, power, 2 - power)
    return np.sign(values) * special.inv_boxcox1p(np.abs(values), side_power)


def _most_normal_map(column: Floats) -> tuple[float, float, float]:
    """Return the origin, unit and power under which a normal density fits the column best.

    Yeo-Johnson bends about zero, over about one unit. Prices and counts want that where they
    have it already, and other outputs at their mean, so both are tried.
    """
    candidates = {}
    for origin, unit in (0.0, 1.0), (column.mean(), column.std()):
        best = optimize.minimize_scalar(
            lambda power, values: -stats.yeojohnson_llf(power, values),
            bounds=POWER_RANGE,
            args=((column - origin) / unit,),
        )
        candidates[origin, unit, best.x] = best.fun + len(column) * np.log(unit)
    return min(candidates, key=candidates.__getitem__)


class YeoJohnson:
    """Evens out each output's skew (Yeo and Johnson 2000), and then standardises it."""

    def __init__(self, y: Floats) -> None:
        self._origin, self._unit, self._power = np.transpose([_most_normal_map(c) for c in y.T])
        self._standardise = Standardise(_yeo_johnson(self._shift(y), self._power))

    def _shift(self, y: Floats) -> Floats:
        return (y - self._origin) / self._unit

    def forward(self, y: Floats) -> Floats:
        """Map the task's units to the flow's."""
        return self._standardise.forward(_yeo_johnson(self._shift(y), self._power))

    def inverse(self, z: Floats) -> Floats:
        """Map the flow's units to the task's."""
        shifted = _inverse_yeo_johnson(self._standardise.inverse(z), self._power)
        return shifted * self._unit + self._origin

    def log_jacobian(self, y: Floats) -> Floats:
        """Return log |det d forward / d y| for each row."""
        shifted = self._shift(y)
        log_slopes = (self._power - 1) * np.sign(shifted) * np.log1p(np.abs(shifted))
        return (log_slopes - np.log(self._unit)).sum(axis=1) + self._standardise.log_jacobian(y)
