"""Points in the user's units. Plain twin: `Backend.unmap`."""

import math

from lightnson.backends import curves
from lightnson.backends.arrays import Array

from .access import flat, item
from .jit import inline, kernel


@inline
def _unbent(table: Array, at: int, z: float) -> float:
    """Return `Spline.inverse`, searching on from the knot whose z, w and slope stand `at` here."""
    while flat(table, at + 3) < z:
        at += 3
    z0, w0, left = flat(table, at), flat(table, at + 1), flat(table, at + 2)
    z1, w1, right = flat(table, at + 3), flat(table, at + 4), flat(table, at + 5)
    below, above = z - z0, z1 - z
    weighed = below * ((w1 - w0) * below + left * (z1 - z0) * above)
    rest = above * ((w1 - w0) * above + right * (z1 - z0) * below)
    return w0 + (w1 - w0) * weighed / (weighed + rest)


@kernel
def unmap(table: Array, index: Array, z: Array, y: Array) -> None:
    """Write y (n, D, M) for z (D, n, M)."""
    for j in range(z.shape[0]):
        curve = j * table.shape[1]
        centre, scale = flat(table, curve + curves.CENTRE), flat(table, curve + curves.SCALE)
        lowest, highest = flat(table, curve + curves.LOWEST), flat(table, curve + curves.HIGHEST)
        first = last = curve
        count = int(flat(table, curve + curves.N_KNOTS))
        if count:
            first = curve + curves.KNOTS
            last = first + 3 * (count - 1)
        start, stop = flat(table, first), flat(table, last)
        per_unit = (index.shape[1] - 1) / (stop - start)
        for row in range(z.shape[1]):
            before = bent = math.nan
            for i in range(z.shape[2]):
                w = 1.0 * item(z, (j, row, i))
                is_repeated, before = w == before, w  # as all of a known output's points are
                if is_repeated:
                    w = bent
                elif count and start < w < stop:
                    knot = item(index, (j, int((w - start) * per_unit)))
                    w = _unbent(table, first + 3 * knot, w)
                elif count:
                    end = first if w <= start else last
                    w = flat(table, end + 1) + flat(table, end + 2) * (w - flat(table, end))
                bent = w
                value = centre + scale * w
                value = lowest if value < lowest else value  # NaN stays NaN
                y[row, j, i] = highest if value > highest else value
