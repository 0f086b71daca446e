"""Find the step to which an output was rounded. No step is assumed to be a power of ten."""

import numpy as np

from lightnson.backends.arrays import Array

_LEAST_TIED = 0.05  # with fewer tied rows no kernel can collapse, and the step does not matter
_MOSTLY = 2 / 3
_LEAST_POINTS = 8  # that a lattice must hit, if it does not hold every value


def _on_lattice(offsets: Array, step: float, rounding: float) -> Array:
    steps = offsets / step
    return np.abs(steps - np.round(steps)) <= min(1e-3 + rounding / step, 0.02)


def _refined(offsets: Array, step: float, rounding: float) -> float:
    """Measure a step over ever longer distances, which divides its rounding error."""
    reach = 16.0
    while reach < 16 * np.abs(offsets).max() / step:
        near = offsets[np.abs(offsets) <= reach * step]
        near = near[_on_lattice(near, step, rounding * reach)]
        if (counts := np.round(near / step)).any():
            step = float(np.median(near[counts != 0] / counts[counts != 0]))
        reach *= 16
    return step


def find_step(values: Array) -> float:
    """Return the largest step whose multiples hold most of the values, or 0 if there is none.

    The most frequent value is left out of the count, so that a point mass makes no lattice.
    """
    distinct, counts = np.unique(values, return_counts=True)
    top = int(np.argmax(counts))
    if len(distinct) == 2 and counts.min() > 1:
        return float(distinct[1] - distinct[0])
    offsets = np.delete(distinct - distinct[top], top)
    weights = np.delete(counts, top)
    if len(distinct) < 3 or weights[weights > 1].sum() <= _LEAST_TIED * weights.sum():
        return 0.0

    # Data that passed through float32 is that coarse, whatever its type is now.
    single = np.array_equal(distinct.astype(np.float32), distinct)
    largest = np.quantile(np.abs(values), 0.99)
    rounding = 2 * float(largest * np.finfo(np.float32 if single else np.float64).eps)
    frequent = np.sort(distinct[np.argsort(-counts, kind="stable")[:256]])
    gaps = np.concatenate([np.diff(frequent), np.diff(distinct[counts > 1]), np.diff(distinct)])
    # Gaps that agree to three digits are one candidate, and the commonest are tried.
    classes = np.round(1000 * np.log(gaps / np.median(gaps)))
    _, first, seen = np.unique(classes, return_index=True, return_counts=True)
    candidates = {*gaps[first[np.argsort(-seen, kind="stable")[:32]]].tolist(), float(gaps.min())}
    for candidate in sorted(candidates, reverse=True):
        step = _refined(offsets, candidate, rounding)
        hit = _on_lattice(offsets, step, rounding)
        if hit.all() or (
            weights[hit].sum() >= _MOSTLY * weights.sum() and hit.sum() >= _LEAST_POINTS
        ):
            return step
    # Repeated values on no lattice, such as the logarithms of counts: take a typical gap.
    if weights[weights > 2].sum() >= _MOSTLY * weights.sum():
        return float(np.median(np.diff(distinct)))
    return 0.0
