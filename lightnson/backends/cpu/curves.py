"""Points in the user's units. Plain twin: `Backend.unmap`."""

from lightnson.backends import curves
from lightnson.backends.arrays import Array

from .jit import inline, kernel


@inline
def _unbent(knots: Array, count: int, z: float) -> float:
    """Return `Spline.inverse`, for knots that each hold their z, w and slope."""
    piece, span = 0, count - 1
    while span > 1:  # a bisection with no branch to mispredict
        half = span >> 1
        piece += half * (knots[3 * (piece + half)] < z)
        span -= half
    at = 3 * piece
    z0, w0, left = knots[at], knots[at + 1], knots[at + 2]
    z1, w1, right = knots[at + 3], knots[at + 4], knots[at + 5]
    if z < z0:
        return w0 + left * (z - z0)
    if z > z1:
        return w1 + right * (z - z1)
    below, above = z - z0, z1 - z
    weighed = below * ((w1 - w0) * below + left * (z1 - z0) * above)
    rest = above * ((w1 - w0) * above + right * (z1 - z0) * below)
    return w0 + (w1 - w0) * weighed / (weighed + rest)


@kernel
def unmap(table: Array, z: Array, y: Array) -> None:
    """Write y (n, D, M) for z (D, n, M)."""
    for j in range(len(z)):
        curve = table[j]
        centre, scale = curve[curves.CENTRE], curve[curves.SCALE]
        lowest, highest = curve[curves.LOWEST], curve[curves.HIGHEST]
        knots, count = curve[curves.KNOTS :], int(curve[curves.N_KNOTS])
        for row in range(z.shape[1]):
            for i in range(z.shape[2]):
                w = _unbent(knots, count, z[j, row, i]) if count else z[j, row, i]
                value = centre + scale * w
                value = lowest if value < lowest else value  # NaN stays NaN
                y[row, j, i] = highest if value > highest else value
