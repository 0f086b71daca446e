"""A process's similarities. Plain twin: `backends/similarity.py`."""

from lightnson.backends.arrays import Array

from .access import item, load, store
from .functions import exp_negative
from .jit import kernel
from .lanes import WIDTH, splat, sqrt


@kernel
def similarity(rows: Array, points: Array, variances: Array, out: Array) -> None:
    """Write them to `out`, 32 points at a time, which stay in the nearest cache."""
    for lane in range(0, points.shape[2], WIDTH):
        for row in range(rows.shape[1]):
            smooth = rough = splat(0.0)
            for view in range(rows.shape[2]):
                step = load(points, (0, view, lane)) - item(rows, (0, row, view))
                smooth += step * step
                step = load(points, (1, view, lane)) - item(rows, (1, row, view))
                rough += step * step
            smooth = sqrt(smooth)
            first = item(variances, 0) * (1.0 + smooth) * exp_negative(-smooth)
            store(out, (row, lane), first + item(variances, 1) * exp_negative(-sqrt(rough)))
