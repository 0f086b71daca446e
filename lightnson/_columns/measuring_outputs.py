"""Measure each output's map and rounding from the data, and warn of what has no density."""

import math
from collections.abc import Sequence

import numpy as np

from lightnson._base.checks import listed, warn
from lightnson.backends.arrays import Array

from .output_map import TOUCHING, Bound, OutputMap
from .outputs import Outputs, RealOutput
from .rounding import find_step
from .scaling import bulk_reach, location_and_scale

FLOOR = 1e-3  # in deviations: an output with no spread of its own is spread this wide
_POINT_MASS = 0.2  # the share of rows on one value that earns a warning
_ATOM = 0.02  # and the share that is enough to draw a kernel to it


def _bounds(
    values: Array, low: float, high: float, scale: float, spread: float
) -> tuple[Bound, ...]:
    found = []
    for bound, side in (low, 1), (high, -1):
        if math.isfinite(bound):
            distances = side * (values - bound)
            reach = min(max(float(np.median(distances)), scale / 2, spread), (high - low) / 2)
            margin = spread / 4 if spread else float(distances[distances > 0].min(initial=reach))
            found.append(
                Bound(bound, side * reach, min(margin, reach / 2 if spread else FLOOR * reach))
            )
    return tuple(found)


def _exactly_related(z: Array) -> list[list[int]]:
    """Return the sets of columns of z (n, D) in which one is a linear function of the others."""
    z = z[~np.isnan(z).any(axis=1)][:5000]
    z = z[np.abs(z).max(axis=1, initial=0) < 1e3]
    if len(z) < z.shape[1] + 5:
        return []
    z = z - z.mean(axis=0)
    variances, directions = np.linalg.eigh(z.T @ z / len(z))
    null = directions[:, variances < 1e-12]
    related = np.abs(null @ null.T) > 1e-6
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
    labels = names or range(y.shape[1])
    maps = []
    found = []
    spreads = []
    constant = []
    massed = []
    for label, column, (low, high), step in zip(labels, y.T, bounds, steps, strict=True):
        values = column[~np.isnan(column)]
        centre, scale = location_and_scale(values)
        distinct, counts = np.unique(values, return_counts=True)
        spread = step = (find_step(values) if scale else 0.0) if step is None else step
        if not scale:
            constant.append(label)
            scale = step or min(abs(centre) or 1.0, high - low)
            spread = step or FLOOR * scale
        elif counts.max() >= max(5, _ATOM * len(values)):
            spread = step or FLOOR * scale
            # Counts pile up too, but hardly ten times as high as on any other value.
            towers = not step or (len(distinct) > 3 and counts.max() > 10 * np.sort(counts)[-2])
            if towers and counts.max() >= _POINT_MASS * len(values):
                massed.append((label, distinct[counts.argmax()], counts.max() / len(values)))
        touching = np.mean(np.minimum(values - low, high - values) <= 10 * TOUCHING * scale)
        if touching:
            spread = spread or FLOOR * scale
        if step and touching > _ATOM:
            warn(
                f"column {label!r} of y is rounded to {step:g}, and {touching:.0%} of its values "
                "lie on a bound. They can be spread only inwards, which shifts the mean by up to "
                f"{touching * step / 4:.2g}; a bound half a step farther out avoids this"
            )
        maps.append(OutputMap(centre, scale, _bounds(values, low, high, scale, spread)))
        found.append(step)
        spreads.append(spread)

    floor = "its density is set by a floor on the bandwidth"
    if constant:
        warn(f"y is constant in the columns {listed(constant)}, so {floor}")
    for label, value, share in massed:
        warn(
            f"column {label!r} of y has a point mass: {share:.0%} of its values are {value:g}. "
            "It is modelled as a narrow peak, which adds much to the log density"
        )
    standardised = (y - [m.centre for m in maps]) / [m.scale for m in maps]
    for group in _exactly_related(standardised):
        warn(
            f"the columns {listed([labels[j] for j in group])} of y are exactly related, so {floor}"
            "; leave out those that follow from the others"
        )
        for j in group:
            spreads[j] = spreads[j] or FLOOR * maps[j].scale
    columns = [RealOutput(*parts) for parts in zip(maps, found, spreads, strict=True)]
    return Outputs(columns, names, flat)


def wild_limits(outputs: Outputs, y: Array) -> Array:
    """Return for each output (D, 2) the range outside which a value is a gross error.

    Such values are very few, and thirty times farther out than all the others.
    """
    limits = []
    for described, column in zip(outputs.columns, y.T, strict=True):
        output = described.map
        z = (column[~np.isnan(column)] - output.centre) / output.scale
        reach = 30 * bulk_reach(z, gap=30, share=0.005) * output.scale
        limits.append((output.centre - reach, output.centre + reach))
    return np.array(limits)
