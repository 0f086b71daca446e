"""Periodic embeddings and their gradient. Plain twins: `ReferenceBackend`."""

import math

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import N_MIXED, N_WAVES, Waves

from .access import load, store
from .functions import cosine_and_sine
from .jit import kernel
from .lanes import WIDTH, splat, total
from .parts import Part, span

assert N_MIXED == 4  # the kernels keep each mixed feature in a variable of its own


@kernel
def embed(part: Part, x: Array, waves: Waves, out: Array) -> None:
    """Write the embeddings of x (P, n)."""
    start, stop = span(part, len(x), 1)
    for i in range(start, stop):
        row = N_MIXED * i
        for lane in range(0, x.shape[1], WIDTH):
            values = load(x, (i, lane))
            e0 = e1 = e2 = e3 = splat(x.dtype.type(0))
            for k in range(N_WAVES):
                cosine, _ = cosine_and_sine(waves.frequency[i, k] * values + waves.phase[i, k])
                e0 += waves.mix[i, 0, k] * cosine
                e1 += waves.mix[i, 1, k] * cosine
                e2 += waves.mix[i, 2, k] * cosine
                e3 += waves.mix[i, 3, k] * cosine
            store(out, (row, lane), waves.gain[i] * e0)
            store(out, (row + 1, lane), waves.gain[i] * e1)
            store(out, (row + 2, lane), waves.gain[i] * e2)
            store(out, (row + 3, lane), waves.gain[i] * e3)


@kernel
def embed_backward(part: Part, x: Array, waves: Waves, upstream: Array, out: Waves) -> None:
    """Write the gradient. Lanes past the last row load an upstream gradient of zero."""
    start, stop = span(part, len(x), 1)
    for i in range(start, stop):
        row = N_MIXED * i
        out.gain[i] = 0
        for k in range(N_WAVES):
            m0 = waves.mix[i, 0, k]
            m1 = waves.mix[i, 1, k]
            m2 = waves.mix[i, 2, k]
            m3 = waves.mix[i, 3, k]
            g0 = g1 = g2 = g3 = by_phase = by_frequency = splat(x.dtype.type(0))
            for lane in range(0, x.shape[1], WIDTH):
                values = load(x, (i, lane))
                cosine, sine = cosine_and_sine(waves.frequency[i, k] * values + waves.phase[i, k])
                u0 = load(upstream, (row, lane))
                u1 = load(upstream, (row + 1, lane))
                u2 = load(upstream, (row + 2, lane))
                u3 = load(upstream, (row + 3, lane))
                g0 += u0 * cosine
                g1 += u1 * cosine
                g2 += u2 * cosine
                g3 += u3 * cosine
                falling = (m0 * u0 + m1 * u1 + m2 * u2 + m3 * u3) * sine
                by_phase += falling
                by_frequency += falling * values
            out.phase[i, k] = -2 * math.pi * waves.gain[i] * total(by_phase)
            out.frequency[i, k] = -2 * math.pi * waves.gain[i] * total(by_frequency)
            for m, with_wave in enumerate((total(g0), total(g1), total(g2), total(g3))):
                out.mix[i, m, k] = waves.gain[i] * with_wave
                out.gain[i] += waves.mix[i, m, k] * with_wave
