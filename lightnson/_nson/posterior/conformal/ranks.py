"""From the scores of n calibration rows to limits on a new row's. No model is involved.

Among n + 1 exchangeable rows, the new one is as likely as any other to be among the m that some
rule picks, if the rule ignores their order. So it is left with probability 1 - m / (n + 1).
"""

import heapq
import math

import numpy as np

from lightnson.backends.arrays import Array

# Backends and machines round differently, so scores that are this close count as equal.
_ABSOLUTE_SLACK = 1e-4
_RELATIVE_SLACK = 1e-5
# Where many rows share a score, as on a point mass, any difference would shut them all out. In the
# narrow kernels there, "cpu" and "numpy" were measured to differ by up to 0.002.
_SLACK_OF_TIES = 0.01


def _raised(scores: Array) -> Array:
    """Return the largest scores that count as equal to these."""
    return scores * (1 + _RELATIVE_SLACK * np.sign(scores)) + _ABSOLUTE_SLACK


def _reach(scores: Array) -> Array:
    """Return the largest score that each row (n,) lets in, which is more if rows share it."""
    _, which, counts = np.unique(scores, return_inverse=True, return_counts=True)
    return _raised(scores) + _SLACK_OF_TIES * (counts[which] > 1)


def _loosened(face: float, scores: Array) -> float:
    """Return a face moved out by its slack, and to the reach of the scores (n,) within it."""
    return _reach(scores[scores <= face]).max(initial=_raised(face))


def rows_needed(level: float) -> int:
    """Return the least n with n / (n + 1) ≥ level."""
    n = math.ceil(level / (1 - level))
    return n - 1 if (n - 1) / n >= level else n  # 0.9 / (1 - 0.9) rounds to just over 9


def _n_cuts(n: int, level: float) -> int:
    """Return the largest m with 1 - m / (n + 1) ≥ level."""
    return int((np.arange(1, n + 1) / (n + 1) >= level).sum())


def box(scores: Array, level: float) -> Array:
    """Return the corners (2, D) of a box that holds a new row's scores with this probability.

    These are Tukey's statistically equivalent blocks. Each cut moves faces inwards until they
    meet a row, and takes that row away. The first 2 D - 1 cuts shrink a cube about zero, so that
    few rows suffice for any number of outputs. Each later cut moves the one face that has taken
    the fewest rows, so that the box follows a model's bias and its tails come out equal. That
    choice looks only at rows that are gone, which keeps the coverage exact.

    Args:
        scores: (n, D) without NaN, where n is at least `rows_needed(level)`.
        level: The least probability.
    """
    n, d = scores.shape
    outwards = np.hstack([-scores, scores])  # (n, faces): how far out each row lies
    n_faces = 2 * d
    n_cuts = _n_cuts(n, level)
    n_cube_cuts = min(n_cuts, n_faces - 1)

    first = np.argsort(-outwards.max(axis=1), kind="stable")[:n_cube_cuts]
    faces = np.full(n_faces, outwards[first[-1]].max())
    gone = set(first.tolist())
    counts = np.bincount(outwards[first].argmax(axis=1), minlength=n_faces)

    turns = sorted((count, face) for face, count in enumerate(counts.tolist()))
    from_outside = [iter(order) for order in np.argsort(-outwards.T, kind="stable")]
    for _ in range(n_cuts - n_cube_cuts):
        count, face = turns[0]
        heapq.heapreplace(turns, (count + 1, face))
        row = next(row for row in from_outside[face] if row not in gone)
        gone.add(row)
        faces[face] = outwards[row, face]
    loose = [_loosened(face, column) for face, column in zip(faces, outwards.T, strict=True)]
    return np.reshape(loose, (2, d)) * [[-1], [1]]


def levels(calibrated: Array, scores: Array) -> Array:
    """Return the least level whose region holds each score, given the `calibrated` scores (n,).

    A score above c of those is in the regions of all levels over c / (n + 1), and not in that of
    this level itself. So its level is the next float.
    """
    n_below = np.searchsorted(np.sort(_reach(calibrated)), scores)
    return np.where(n_below > 0, np.nextafter(n_below / (len(calibrated) + 1), 1), 0.0)
