"""Points in the user's units. Plain twin: `Backend.unmap`."""

from lightnson.backends import curves
from lightnson.backends.arrays import Array

from .access import load, store
from .functions import exp_clamped
from .jit import inline, kernel
from .lanes import WIDTH, Lanes, in_double, sqrt, where


@inline
def _clip(x: Lanes, low: float, high: float) -> Lanes:
    x = where(x < low, low, x)  # NaN stays NaN
    return where(x > high, high, x)


@inline
def _unstretched(part: Lanes, growth: float) -> Lanes:
    """Return the square of how far along one half of a taper a stretched point lies."""
    part = _clip(part, 0.0, 1 + growth / 2)
    way = 2.0 * part / (1.0 + sqrt(1.0 + 2 * growth * part))
    return way * way


@kernel
def unmap(table: Array, z: Array, y: Array) -> None:
    """Write y (n, D, M) for z (D, n, M). The bends are undone in the float type of z."""
    for j in range(len(z)):
        curve = table[j]
        centre, scale = curve[curves.CENTRE], curve[curves.SCALE]
        lowest, highest = curve[curves.LOWEST], curve[curves.HIGHEST]
        start, length = curve[curves.TAPER_START], curve[curves.TAPER_LENGTH]
        growth = curve[curves.TAPER_GROWTH]
        skew_scale, shift = curve[curves.SKEW_SCALE], curve[curves.SKEW_SHIFT]
        low, high = curve[curves.SKEW_LOW], curve[curves.SKEW_HIGH]
        for row in range(z.shape[1]):
            for lane in range(0, z.shape[2], WIDTH):
                w = load(z, (j, row, lane))
                if length:
                    stretched = (w - start) * (1 / length)
                    to_fall = _unstretched(2 + growth - stretched, growth)
                    w -= length * growth / 2 * (_unstretched(stretched, growth) + 1.0 - to_fall)
                if skew_scale:
                    bent = w * skew_scale + shift
                    inside = _clip(bent, low, high)
                    rising = 0.5 * exp_clamped(inside)
                    falling = 0.25 / rising
                    w = rising - falling + (rising + falling) * (bent - inside)
                store(y, (row, j, lane), _clip(centre + scale * in_double(w), lowest, highest))
