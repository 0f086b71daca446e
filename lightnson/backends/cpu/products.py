"""Matrix products that kernels can call. Plain twin: ``@``.

A network's products are so small that the BLAS spends a fifth of their time on copies and calls.
Each entry is summed in the order of its terms, so it is the same in a batch of any size.
"""

from typing import Any

from lightnson.backends.arrays import Array

from .access import NARROW_BYTES, flat, item, load, load_narrow, narrow_zeros, store
from .jit import NO, YES, allocating, inline, kernel, subroutine
from .lanes import WIDTH
from .memory import LINE, aligned_zeros

_DEPTH = 192  # terms at a time, so that their lanes of b stay in the nearest cache


@allocating
def padded(like: Array, rows: int, columns: int) -> Array:
    """Return zeros with at least this shape, and an odd number of cache lines in each row.

    With a power of two, the rows would compete for the same few places in the cache.
    """
    per_line = LINE // like.itemsize
    length = (-(-columns // WIDTH) * WIDTH // per_line | 1) * per_line
    return aligned_zeros(like, rows * length).reshape(rows, length)


@inline
def transpose(source: Array, out: Array) -> None:
    """Write a matrix's transpose to the first rows and columns of `out`."""
    for first in range(0, len(source), 8):
        for j in range(source.shape[1]):
            for i in range(first, min(first + 8, len(source))):
                out[j, i] = item(source, (i, j))


@allocating
def operand(b: Array, transposed: bool) -> Array:
    """Return a `padded` copy of b or of its transpose."""
    if transposed:
        out = padded(b, b.shape[1], len(b))
        transpose(b, out)
        return out
    out = padded(b, len(b), b.shape[1])
    for row in range(len(b)):
        for lane in range(0, b.shape[1], WIDTH):
            store(out, (row, lane), load(b, (row, lane)))
    return out


@inline
def _add_terms(a: Array, at: Any, step: int, b: Array, lane: int, terms: Any, sums: Any) -> Any:
    """Add to six rows' sums. Their factors begin at these places of a, and go on by `step`."""
    c0, c1, c2, c3, c4, c5 = sums
    for k in range(terms[0], terms[1]):
        term = load_narrow(b, (k, lane))
        c0 += flat(a, at[0] + k * step) * term
        c1 += flat(a, at[1] + k * step) * term
        c2 += flat(a, at[2] + k * step) * term
        c3 += flat(a, at[3] + k * step) * term
        c4 += flat(a, at[4] + k * step) * term
        c5 += flat(a, at[5] + k * step) * term
    return c0, c1, c2, c3, c4, c5


@subroutine
def multiply(a: Array, transposed: bool, b: Array, out: Array, add: bool) -> None:
    """Write a @ b, or a.T @ b, to `out`, or add it. b is `padded`, and says how many terms count.

    Six rows of narrow lanes fill the registers. Past the last row, that row is repeated.
    """
    n, last, zero = a.shape[1], len(out) - 1, narrow_zeros(out)
    width = NARROW_BYTES // out.itemsize
    for first in range(0, max(len(b), 1), _DEPTH):
        terms = first, min(first + _DEPTH, len(b))
        for lane in range(0, out.shape[1], width):
            if b.shape[1] - lane < width:  # which also spares the loads their own test
                break
            for i in range(0, len(out), 6):
                i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
                i4, i5 = min(i + 4, last), min(i + 5, last)
                c0 = c1 = c2 = c3 = c4 = c5 = zero
                if add or first:
                    c0, c1 = load_narrow(out, (i, lane)), load_narrow(out, (i1, lane))
                    c2, c3 = load_narrow(out, (i2, lane)), load_narrow(out, (i3, lane))
                    c4, c5 = load_narrow(out, (i4, lane)), load_narrow(out, (i5, lane))
                sums = c0, c1, c2, c3, c4, c5
                # Each case gets its own loop, in which the addresses cost next to nothing.
                if not transposed:
                    at = i * n, i1 * n, i2 * n, i3 * n, i4 * n, i5 * n
                    sums = _add_terms(a, at, 1, b, lane, terms, sums)
                elif i + 5 <= last:
                    at = i, i + 1, i + 2, i + 3, i + 4, i + 5
                    sums = _add_terms(a, at, n, b, lane, terms, sums)
                else:
                    sums = _add_terms(a, (i, i1, i2, i3, i4, i5), n, b, lane, terms, sums)
                store(out, (i, lane), sums[0])
                store(out, (i1, lane), sums[1])
                store(out, (i2, lane), sums[2])
                store(out, (i3, lane), sums[3])
                store(out, (i4, lane), sums[4])
                store(out, (i5, lane), sums[5])


@kernel
def product(
    a: Array, a_transposed: bool, b: Array, b_transposed: bool, out: Array, add: bool
) -> None:
    """Write the product to `out`, or add it."""
    multiply(a, a_transposed, operand(b, b_transposed), out, add)


@kernel
def both_operands(b: Array) -> tuple[Array, Array]:
    """Return b and its transpose, ready for `multiply`."""
    return operand(b, NO), operand(b, YES)
