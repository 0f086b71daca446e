"""Matrix products that kernels can call. Plain twin: ``@``.

A network's products are so small that the BLAS spends a fifth of their time on copies and calls.
Each entry is summed in the order of its terms, so it is the same in a batch of any size.
"""

from typing import Any

from lightnson.backends.arrays import Array

from .access import (
    BLOCK,
    NARROW_BYTES,
    flat,
    item,
    load,
    load_narrow,
    narrow_zeros,
    store,
    transpose_block,
)
from .jit import ZERO, inline, kernel, subroutine
from .lanes import WIDTH
from .memory import padded
from .parts import Part, Span, span

_DEPTH = 192  # terms at a time, so that their lanes of b stay in the nearest cache


@subroutine
def transpose(source: Array, n_columns: int, out: Array) -> None:
    """Write the transpose of a matrix's first columns to the first rows and columns of `out`."""
    whole_rows = len(source) - len(source) % BLOCK
    whole_columns = n_columns - n_columns % BLOCK
    for i in range(0, whole_rows, BLOCK):
        for j in range(0, whole_columns, BLOCK):
            transpose_block(source, (i, j), out)
    for i in range(len(source)):
        for j in range(whole_columns if i < whole_rows else 0, n_columns):
            out[j, i] = item(source, (i, j))


@subroutine
def copy_columns(source: Array, columns: Span, out: Array) -> None:
    """Write some columns of a matrix, in whole lanes, to the first columns of `out`."""
    for row in range(len(source)):
        for lane in range(columns[0], columns[1], WIDTH):
            store(out, (row, lane - columns[0]), load(source, (row, lane)))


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
def multiply(a: Array, transposed: bool, b: Array, out: Array, columns: Span, add: bool) -> None:
    """Write a @ b, or a.T @ b, to some columns of `out`, or add it.

    b is `padded`, holds only those columns, and says how many terms count. Six rows of narrow
    lanes fill the registers. Past the last row, that row is repeated.
    """
    n = a.shape[1]
    last = len(out) - 1
    zero = narrow_zeros(out)
    width = NARROW_BYTES // out.itemsize
    for first in range(0, max(len(b), 1), _DEPTH):
        terms = first, min(first + _DEPTH, len(b))
        for lane in range(columns[0], columns[1], width):
            own = lane - columns[0]
            if b.shape[1] - own < width:  # never true, but the loads then need no test of their own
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
                    sums = _add_terms(a, at, 1, b, own, terms, sums)
                elif i + 5 <= last:
                    at = i, i + 1, i + 2, i + 3, i + 4, i + 5
                    sums = _add_terms(a, at, n, b, own, terms, sums)
                else:
                    sums = _add_terms(a, (i, i1, i2, i3, i4, i5), n, b, own, terms, sums)
                store(out, (i, lane), sums[0])
                store(out, (i1, lane), sums[1])
                store(out, (i2, lane), sums[2])
                store(out, (i3, lane), sums[3])
                store(out, (i4, lane), sums[4])
                store(out, (i5, lane), sums[5])


@kernel
def product(
    part: Part, a: Array, a_transposed: int, b: Array, b_transposed: int, out: Array, add: int
) -> None:
    """Write a part of the product's columns to `out`, or add it."""
    columns = start, stop = span(part, out.shape[1], WIDTH)
    operand = padded(b, b.shape[1] if b_transposed else len(b), stop - start)
    if b_transposed:
        transpose(b[start:stop], b.shape[1], operand)
    else:
        copy_columns(b, columns, operand)
    multiply(a, a_transposed > 0, operand, out, columns, add > 0)


@kernel
def both_operands(part: Part, b: Array, plain: Array, transposed: Array) -> None:
    """Write b and its transpose to `padded` arrays, ready for `multiply`. It has two parts."""
    if part[0]:
        transpose(b, b.shape[1], transposed)
    else:
        copy_columns(b, (ZERO, b.shape[1]), plain)
