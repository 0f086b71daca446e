"""Kernels that only move and add numbers. Plain twins: the methods of `Backend`."""

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Feed, StepInputs

from .access import item, load, store
from .jit import kernel
from .lanes import WIDTH
from .parts import Part, span


@kernel
def begin_step(part: Part, feed: Feed, out: StepInputs) -> None:
    """Write a part of the batch and of the masks."""
    number = feed.cursor[0]
    first_row = feed.draws[number, 0]
    n_rows = feed.draws[number, 1]
    mask_start = feed.draws[number, 2]
    features, y, weights = out.batch
    n_features = features.shape[1]
    start, stop = span(part, len(weights), WIDTH)
    for i in range(start, stop):
        row = feed.order[first_row + i % n_rows]
        for lane in range(0, n_features, WIDTH):
            store(features, (i, lane), load(feed.block.features, (row, lane)))
        for j in range(len(y)):
            y[j, i] = item(feed.block.y, (j, row))
        weights[i] = feed.block.weights[row] if i < n_rows else 0
    start, stop = span(part, len(out.masks), WIDTH)
    for i in range(start, stop, WIDTH):
        store(out.masks, i, load(feed.masks, mask_start + i))
    if part[0] == 0:
        store(out.step, 0, load(feed.steps, (number, 0)))


@kernel
def end_step(part: Part, value: Array, squares: Array, log: Array, cursor: Array) -> None:
    """Log two numbers, and move the cursor on."""
    log[cursor[0], 0] = value[0]
    log[cursor[0], 1] = squares[0]
    cursor[0] += 1


@kernel
def copy_rows(part: Part, source: Array, taken: Array, target: Array, put: Array) -> None:
    """Set target[put] = source[taken]."""
    start, stop = span(part, len(taken), 1)
    for i in range(start, stop):
        for lane in range(0, source.shape[1], WIDTH):
            store(target, (put[i], lane), load(source, (taken[i], lane)))


@kernel
def take_columns(part: Part, source: Array, columns: Array, out: Array) -> None:
    """Write source[:, columns], transposed."""
    start, stop = span(part, len(columns), 1)
    for j in range(start, stop):
        column = columns[j]
        for i in range(len(source)):
            out[j, i] = item(source, (i, column))


@kernel
def add_up(part: Part, terms: Array, out: Array, add: int) -> None:
    """Write the sum of the rows of `terms`, in their order, to a flat array; or add it."""
    start, stop = span(part, len(out), WIDTH)
    for i in range(start, stop, WIDTH):
        total = load(terms, (0, i))
        for row in range(1, len(terms)):
            total += load(terms, (row, i))
        store(out, i, total + load(out, i) if add else total)
