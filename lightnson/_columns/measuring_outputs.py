"""Measure each output's map and rounding from the data, and warn of what has no density."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightnson._base.checks import Label, listed, warn
from lightnson.backends.arrays import Array

from .output_map import TOUCHING, Bound, OutputMap
from .outputs import Outputs, RealOutput
from .rounding import find_step
from .scaling import bulk_reach, location_and_scale

FLOOR = 1e-3  # in deviations: an output with no spread of its own is spread this wide
_FLOORED = "its density is set by a floor on the bandwidth"

# A kernel can collapse onto a value that this share of the rows have, if they are so many.
_TIED_SHARE = 0.02
_LEAST_TIED_ROWS = 5
_POINT_MASS_SHARE = 0.2  # the share of rows on one value that earns a warning
# Counts pile up too, but hardly this many times as high as on any other value.
_POINT_MASS_RATIO = 10

# The search for outputs that follow from others, in standardised units.
_MOST_RELATED_ROWS = 5_000
_LEAST_SPARE_ROWS = 5  # with no more rows than columns, any columns are related
_LARGEST_VALUE = 1e3  # the rounding error of a larger one's square would hide a zero variance
_ZERO_VARIANCE = 1e-12
_ZERO_LINK = 1e-6  # a smaller entry of a projection is rounding error

# A gross error lies this many times farther out than all but this share of the values.
_OUTLIER_GAP = 30
_OUTLIER_SHARE = 0.005


class _PointMass(NamedTuple):
    value: float
    share: float  # of the rows


class _Measured(NamedTuple):
    """One output, and what the user should be told about it."""

    output: RealOutput
    constant: bool
    point_mass: _PointMass | None


def _bounds(
    values: Array, low: float, high: float, scale: float, spread_width: float
) -> tuple[Bound, ...]:
    """Return a `Bound` for each of `low` and `high` that is finite."""
    bounds = []
    for bound, inwards in (low, 1), (high, -1):
        if not math.isfinite(bound):
            continue
        distances = inwards * (values - bound)
        reach = max(float(np.median(distances)), scale / 2, spread_width)
        reach = min(reach, (high - low) / 2)  # so that the two bends cannot overlap
        if spread_width:
            # A value on the bound is spread over half its step, so on average a quarter inwards.
            margin = min(spread_width / 4, reach / 2)
        else:
            nearest = float(distances[distances > 0].min(initial=reach))
            margin = min(nearest, FLOOR * reach)
        bounds.append(Bound(bound, inwards * reach, margin))
    return tuple(bounds)


def _point_mass(distinct: Array, counts: Array, rounded: bool) -> _PointMass | None:
    """Return the most frequent value, if it has many rows and rounding does not explain them."""
    most = counts.max()
    n_rows = counts.sum()
    if most < _POINT_MASS_SHARE * n_rows:
        return None
    if rounded and (len(distinct) <= 3 or most <= _POINT_MASS_RATIO * np.sort(counts)[-2]):
        return None
    return _PointMass(distinct[counts.argmax()], most / n_rows)


def _measure(label: Label, column: Array, low: float, high: float, step: float | None) -> _Measured:
    """Measure one output. Where a kernel could collapse, its values get a width to spread over."""
    values = column[~np.isnan(column)]
    centre, scale = location_and_scale(values)
    constant = not scale
    if step is None:
        step = 0.0 if constant else find_step(values)
    if constant:
        scale = step or min(abs(centre) or 1.0, high - low)

    distinct, counts = np.unique(values, return_counts=True)
    tied = not constant and counts.max() >= max(_LEAST_TIED_ROWS, _TIED_SHARE * len(values))
    point_mass = _point_mass(distinct, counts, rounded=bool(step)) if tied else None

    distances = np.minimum(values - low, high - values)
    share_on_bound = np.mean(distances <= 10 * TOUCHING * scale)
    if step and share_on_bound > _TIED_SHARE:
        warn(
            f"column {label!r} of y is rounded to {step:g}, and {share_on_bound:.0%} of its values "
            "lie on a bound. They can be spread only inwards, which shifts the mean by up to "
            f"{share_on_bound * step / 4:.2g}; a bound half a step farther out avoids this"
        )

    spread_width = step
    if not step and (constant or tied or share_on_bound):
        spread_width = FLOOR * scale
    output_map = OutputMap(centre, scale, _bounds(values, low, high, scale, spread_width))
    return _Measured(RealOutput(output_map, step, spread_width), constant, point_mass)


def _warn_of_peaks(measured: Sequence[_Measured], labels: Sequence[Label]) -> None:
    constant = [label for label, found in zip(labels, measured, strict=True) if found.constant]
    if constant:
        warn(f"y is constant in the columns {listed(constant)}, so {_FLOORED}")
    for label, found in zip(labels, measured, strict=True):
        if found.point_mass:
            value, share = found.point_mass
            warn(
                f"column {label!r} of y has a point mass: {share:.0%} of its values are {value:g}. "
                "It is modelled as a narrow peak, which adds much to the log density"
            )


def _exactly_related(z: Array) -> list[list[int]]:
    """Return the sets of columns of z (n, D) in which one is a linear function of the others."""
    z = z[~np.isnan(z).any(axis=1)][:_MOST_RELATED_ROWS]
    z = z[np.abs(z).max(axis=1, initial=0) < _LARGEST_VALUE]
    if len(z) < z.shape[1] + _LEAST_SPARE_ROWS:
        return []
    z = z - z.mean(axis=0)
    variances, directions = np.linalg.eigh(z.T @ z / len(z))
    null_space = directions[:, variances < _ZERO_VARIANCE]
    # The projection onto the null space links two columns only if a relation has both.
    related = np.abs(null_space @ null_space.T) > _ZERO_LINK
    groups = {tuple(np.flatnonzero(row).tolist()) for row in related}
    return sorted(list(group) for group in groups if len(group) > 1)


def fit_outputs(
    y: Array,
    names: list[str] | None,
    flat: bool,
    bounds: Sequence[tuple[float, float]],
    steps: Sequence[float | None],
) -> Outputs:
    """Measure y (n, D), and warn of what has no density. A step of None is looked for."""
    labels: Sequence[Label] = names or range(y.shape[1])
    measured = [
        _measure(label, column, low, high, step)
        for label, column, (low, high), step in zip(labels, y.T, bounds, steps, strict=True)
    ]
    _warn_of_peaks(measured, labels)

    columns = [found.output for found in measured]
    centres = [column.map.centre for column in columns]
    scales = [column.map.scale for column in columns]
    for group in _exactly_related((y - centres) / scales):
        warn(
            f"the columns {listed([labels[j] for j in group])} of y are exactly related, so "
            f"{_FLOORED}; leave out those that follow from the others"
        )
        for j in group:
            if not columns[j].spread_width:
                columns[j] = replace(columns[j], spread_width=FLOOR * scales[j])
    return Outputs(columns, names, flat)


def wild_limits(outputs: Outputs, y: Array) -> Array:
    """Return for each output the range (D, 2) outside which a value is taken for a gross error."""
    limits = []
    for output, column in zip(outputs.columns, y.T, strict=True):
        centre = output.map.centre
        scale = output.map.scale
        z = (column[~np.isnan(column)] - centre) / scale
        reach = _OUTLIER_GAP * bulk_reach(z, _OUTLIER_GAP, _OUTLIER_SHARE) * scale
        limits.append((centre - reach, centre + reach))
    return np.array(limits)
