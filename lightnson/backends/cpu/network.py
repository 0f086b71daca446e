"""The activation and the update, each in one pass. Plain twins: `ReferenceBackend`."""

from typing import Any

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import BETA1, BETA2, EPSILON, Buffers, Step

from .access import load, store
from .functions import exp_negative
from .jit import kernel
from .lanes import WIDTH, splat, sqrt, total, where

# Added to Adam's moments, which would else decay into slow subnormal numbers where the
# gradient stays zero.
_TINY = 1e-30


@kernel
def activate(z: Array, bias: Array, keep: Array, residual: Array, out: Array) -> None:
    """Apply SiLU. `keep` and `residual` have no rows where they are not wanted."""
    for row in range(z.shape[0]):
        for lane in range(0, z.shape[1], WIDTH):
            x = load(z, (row, lane)) + bias[row]
            tail = exp_negative(-abs(x))
            sigmoid = where(x < 0.0, tail, 1.0) / (1.0 + tail)
            kept = sigmoid * load(keep, (row, lane)) if len(keep) else sigmoid
            value = x * kept + load(residual, (row, lane)) if len(residual) else x * kept
            store(out, (row, lane), value)
            store(z, (row, lane), kept * (1.0 + x * (1.0 - sigmoid)))


@kernel
def activate_backward(slope: Array, upstream: Array, bias_gradient: Array) -> None:
    """Multiply `slope` by `upstream`, and sum its rows."""
    for row in range(slope.shape[0]):
        row_sum = splat(slope.dtype.type(0))
        for lane in range(0, slope.shape[1], WIDTH):
            gradient = load(slope, (row, lane)) * load(upstream, (row, lane))
            store(slope, (row, lane), gradient)
            row_sum += gradient
        bias_gradient[row] = total(row_sum)


@kernel
def sum_of_squares(values: Array) -> float:
    """Return it in a fixed order of summation."""
    squares = splat(values.dtype.type(0))
    for i in range(0, len(values), WIDTH):
        squares += load(values, i) * load(values, i)
    return total(squares)


@kernel
def update(buffers: Buffers, segments: Array, step: Step, clip: float, span: Any) -> None:
    """Step and average the entries from span[0] up to span[1], with the gradient times `clip`."""
    for segment in range(len(segments)):
        start = max(int(segments[segment, 0]), span[0])
        stop = min(int(segments[segment, 1]), span[1])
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
