"""Find the outputs that follow exactly from others. All is in standardised units."""

import numpy as np

from lightnson.backends.arrays import Array

_MOST_RELATED_ROWS = 5_000
_LEAST_SPARE_ROWS = 5  # with no more rows than columns, any columns are related
_LARGEST_VALUE = 1e3  # the rounding error of a larger one's square would hide a zero variance
_ZERO_VARIANCE = 1e-12
_ZERO_LINK = 1e-6  # a smaller entry of a projection is rounding error


def exactly_related(z: Array) -> list[list[int]]:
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
