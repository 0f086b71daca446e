"""The prediction with least expected loss, for a loss that need not be smooth."""

from collections.abc import Callable

import numpy as np

from lightnson._nson.inference.cloud import Cloud
from lightnson.backends.arrays import Array

from .kinds import Kinds

_CANDIDATES = 64
# The search's steps, in standard deviations. They are halved whenever no move helps.
_FIRST_STEP = 0.5
_FINEST_STEP = 2e-3
_MOST_PASSES = 60


def least_risk(cloud: Cloud, loss: Callable[[Array, Array], Array], kinds: Kinds) -> Array:
    """Return the best of many candidates, refined by a pattern search among possible values.

    An output that does not vary in the cloud stays as it is.
    """
    y = np.ascontiguousarray(kinds.to_labels(cloud.values.T))
    y.flags.writeable = False
    is_fixed = np.ptp(cloud.values, axis=1) == 0

    def risk(candidate: Array) -> float:
        losses = np.asarray(
            loss(y, np.broadcast_to(kinds.to_labels(candidate), y.shape)), np.float64
        )
        if losses.shape != y.shape[:1] or np.isnan(losses).any():
            raise ValueError(
                f"loss(y, candidate) must reduce the last axis and give no NaN: for shape "
                f"{y.shape} it gave shape {losses.shape}, with {np.isnan(losses).sum()} NaN"
            )
        return float(cloud.average(losses))

    def possible(point: Array) -> Array:
        nearest = [o.nearest(np.array(v)) for o, v in zip(kinds.outputs, point, strict=True)]
        return np.where(is_fixed, cloud.values[:, 0], nearest)

    centred = cloud.centred()
    median = cloud.quantile(np.array([0.5]))[0]
    points = cloud.thinned(_CANDIDATES).T
    best = min([possible(cloud.mean()), possible(median), *points], key=risk)
    lowest = risk(best)
    deviations = np.sqrt(cloud.average(centred**2))
    along_axes = np.diag(deviations)[deviations > 0]
    along_cloud = (points[:4] - points[-4:]) / 2  # for losses that couple the outputs
    directions = [*along_axes, *along_cloud]

    def keep_if_better(trial: Array) -> None:
        nonlocal best, lowest
        value = risk(trial)
        if value < lowest:
            best = trial
            lowest = value

    step = _FIRST_STEP
    for _ in range(_MOST_PASSES):
        before = lowest
        for move in (sign * step * direction for direction in directions for sign in (1, -1)):
            keep_if_better(possible(best + move))
        for j in np.flatnonzero(deviations).tolist():
            classes = kinds.outputs[j].classes
            for value in () if classes is None else classes:
                keep_if_better(np.where(np.arange(len(best)) == j, value, best))
        if lowest == before:
            step /= 2
        if step < _FINEST_STEP:
            break
    return best
