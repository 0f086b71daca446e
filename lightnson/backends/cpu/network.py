"""The activation and the update, each in one pass. Plain twins: `ReferenceBackend`."""

import math

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import BETA1, BETA2, EPSILON, Buffers, Step

from .access import load, store
from .functions import exp_negative
from .jit import kernel
from .lanes import WIDTH, splat, sqrt, total, where
from .parts import Part, span

# Added to Adam's moments, which would else decay into slow subnormal numbers where the
# gradient stays zero.
_TINY = 1e-30


@kernel
def activate(part: Part, z: Array, bias: Array, keep: Array, residual: Array, out: Array) -> None:
    """Apply SiLU. `keep` and `residual` have no rows where they are not wanted."""
    start, stop = span(part, len(z), 1)
    for row in range(start, stop):
        for lane in range(0, z.shape[1], WIDTH):
            x = load(z, (row, lane)) + bias[row]
            tail = exp_negative(-abs(x))
            sigmoid = where(x < 0.0, tail, 1.0) / (1.0 + tail)
            kept = sigmoid * load(keep, (row, lane)) if len(keep) else sigmoid
            value = x * kept + load(residual, (row, lane)) if len(residual) else x * kept
            store(out, (row, lane), value)
            store(z, (row, lane), kept * (1.0 + x * (1.0 - sigmoid)))


@kernel
def activate_backward(part: Part, slope: Array, upstream: Array, bias_gradient: Array) -> None:
    """Multiply `slope` by `upstream`, and sum its rows."""
    start, stop = span(part, len(slope), 1)
    for row in range(start, stop):
        row_sum = splat(slope.dtype.type(0))
        for lane in range(0, slope.shape[1], WIDTH):
            gradient = load(slope, (row, lane)) * load(upstream, (row, lane))
            store(slope, (row, lane), gradient)
            row_sum += gradient
        bias_gradient[row] = total(row_sum)


@kernel
def sum_of_squares(part: Part, values: Array, out: Array) -> None:
    """Write this part's sum of squares to its place in `out`, adding in a fixed order."""
    start, stop = span(part, len(values), WIDTH)
    squares = splat(values.dtype.type(0))
    for i in range(start, stop, WIDTH):
        squares += load(values, i) * load(values, i)
    out[part[0]] = total(squares)


@kernel
def update(part: Part, buffers: Buffers, segments: Array, scalars: Array, squares: Array) -> None:
    """Clip, step and average, unless the gradient's squared length is not finite."""
    if not math.isfinite(squares[0]):
        return
    step = Step(scalars[0], scalars[1], scalars[2], scalars[3], scalars[4])
    norm = math.sqrt(squares[0])
    clip = step.max_norm / norm if norm > step.max_norm else 1.0
    low, high = span(part, len(buffers.values), WIDTH)
    for segment in range(len(segments)):
        start = max(int(segments[segment, 0]), low)
        stop = min(int(segments[segment, 1]), high)
        rate = step.rate * segments[segment, 2]
        decay = segments[segment, 3]
        values = buffers.values[:stop]
        average = buffers.average[:stop]
        firsts = buffers.first_moment[:stop]
        seconds = buffers.second_moment[:stop]
        for i in range(start, stop, WIDTH):
            gradient = clip * load(buffers.gradient, i)
            first = BETA1 * load(firsts, i) + ((1 - BETA1) * gradient + _TINY)
            second = BETA2 * load(seconds, i) + ((1 - BETA2) * gradient * gradient + _TINY)
            direction = step.first_unbias * first / (sqrt(step.second_unbias * second) + EPSILON)
            value = load(values, i)
            mean = load(average, i)
            value += rate * (direction - decay * value)
            store(firsts, i, first)
            store(seconds, i, second)
            store(values, i, value)
            store(average, i, mean + step.averaging * (value - mean))
