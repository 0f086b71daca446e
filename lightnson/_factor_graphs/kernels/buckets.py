"""Variable elimination over tables in one stretch of memory, and its derivative.

A bucket adds up some tables that all have its own variable, and sends on a message without it:

    message = -w log Σ exp(-energies / w)

A weight w of 1 sums, and 0 takes the minimum. Where a variable has several buckets whose weights
add up to 1, the result is a bound, by Hölder's inequality (Liu and Ihler 2011). The derivative of
the result with respect to a table is the marginal of that table's variables.
"""

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.access import item, load_narrow, store
from lightnson.backends.cpu.functions import exp_negative, log
from lightnson.backends.cpu.jit import NO, ZERO, inline, kernel, subroutine
from lightnson.backends.cpu.lanes import where

from .flat import STEP, Flat, added, cell_energy, choose, full_cell

BLOCK = 256  # cells of a bucket that are worked on at a time, unless one variable has more

# How a table changes over a bucket's cells: only within a block, only between blocks, or both.
_WITHIN, _BETWEEN, _BOTH = range(3)


class Buckets(NamedTuple):
    """B buckets, in the order of elimination, and their tables.

    The tables are the graph's F factors, then one of each bucket's own, whose first axis is its
    variable, and then each bucket's message. They lie in C order.
    """

    sizes: Array  # (V,) the numbers of states
    first_axis: Array  # (F + 2 B + 1,) where a table begins in `axes`
    axes: Array  # the tables' variables
    start: Array  # (F + 2 B + 1,) where a table begins in the memory
    first_input: Array  # (B + 1,) where a bucket begins in `inputs`
    inputs: Array  # the tables that the buckets add up
    own: Array  # (B,) the variable that each eliminates; those of one variable lie together


class Walk(NamedTuple):
    """Scratch for a bucket of I inputs. A block has the own variable and the last other axes."""

    place: Array  # (V,) each variable's axis in the bucket, with 0 for the own one
    strides: Array  # (I, axes) of each input
    digits: Array  # (axes,) of the present block
    bases: Array  # (I,) where that begins in each input
    changes: Array  # (I,) how each input changes
    offsets: Array  # flat (I, cells of a block) from there
    blocks: Array  # (6, cells of a block)


@kernel
def write_factors(flat: Flat, fixed: Array, start: Array, memory: Array) -> None:
    """Write each factor's table over its variables whose `fixed` state is -1."""
    for f in range(len(flat.kind)):
        for i in range(start[f + 1] - start[f]):
            memory[start[f] + i] = cell_energy(flat, f, full_cell(flat, f, fixed, i))


@inline
def _axes(plan: Buckets, table: int) -> slice:
    return slice(plan.first_axis[table], plan.first_axis[table + 1])


@subroutine
def _begin(plan: Buckets, b: int, others: Array, walk: Walk) -> tuple[int, int]:
    """Prepare a bucket's first block. Return how many axes lie outside it, and its columns."""
    n_states = plan.sizes[plan.own[b]]
    n_outer = len(others)
    columns = 1
    while n_outer and n_states * columns * plan.sizes[others[n_outer - 1]] <= BLOCK:
        n_outer -= 1
        columns *= plan.sizes[others[n_outer]]
    walk.place[plan.own[b]] = 0
    for axis in range(len(others)):
        walk.place[others[axis]] = 1 + axis
        walk.digits[axis] = 0
    for i in range(plan.first_input[b + 1] - plan.first_input[b]):
        table = plan.inputs[plan.first_input[b] + i]
        strides = walk.strides[i]
        for axis in range(1 + len(others)):
            strides[axis] = 0
        stride = 1
        between = within = False
        axes = plan.axes[_axes(plan, table)]
        for j in range(len(axes) - 1, -1, -1):
            axis = walk.place[axes[j]]
            strides[axis] = stride
            stride *= plan.sizes[axes[j]]
            between |= 0 < axis <= n_outer
            within |= axis > n_outer
        walk.bases[i] = plan.start[table]
        walk.changes[i] = (_BOTH if within else _BETWEEN) if between else _WITHIN
        offsets = walk.offsets[i * n_states * columns :]
        offsets[0] = 0
        count = 1
        for axis in range(len(others), n_outer - 1, -1):  # the last turn is the own variable's
            size = plan.sizes[others[axis - 1]] if axis > n_outer else n_states
            stride = strides[axis if axis > n_outer else 0]
            for cell in range(count, count * size):
                offsets[cell] = offsets[cell - count] + stride
            count *= size
    return n_outer, columns


@inline
def _next_block(plan: Buckets, outer: Array, n_inputs: int, walk: Walk) -> None:
    """Move on as an odometer does."""
    for axis in range(len(outer) - 1, -1, -1):
        size = plan.sizes[outer[axis]]
        step = 1 if walk.digits[axis] + 1 < size else 1 - size
        walk.digits[axis] += step
        for i in range(n_inputs):
            walk.bases[i] += step * walk.strides[i, 1 + axis]
        if walk.digits[axis]:
            break


@subroutine
def _exchange(
    walk: Walk, change: int, shape: tuple[int, int, int], memory: Array, block: Array, back: bool
) -> None:
    """Add the inputs that `change` so to a block; or going `back`, add the block to them.

    For those that change only between blocks, it has one entry for each state.
    """
    n_inputs, n_states, columns = shape
    count, step = (n_states, columns) if change == _BETWEEN else (n_states * columns, 1)
    for i in range(n_inputs):
        if walk.changes[i] != change:
            continue
        part = memory[walk.bases[i] :]
        offsets = walk.offsets[i * n_states * columns :]
        if back:
            for cell in range(count):
                part[np.uint64(item(offsets, cell * step))] += block[cell]
        else:
            for cell in range(count):
                block[cell] += item(part, item(offsets, cell * step))


@subroutine
def _soften(blocks: Array, n_states: int, columns: int, weight: float) -> None:
    """Write the minimum of each column of energies, and with a weight their sum of potentials.

    The energies then become those potentials, exp((minimum - energy) / weight).
    """
    energies, least, sums = blocks[0], blocks[1], blocks[2]
    for column in range(columns):
        least[column] = math.inf
        sums[column] = 0.0
    for x in range(n_states):
        row = energies[x * columns :]
        for column in range(columns):
            least[column] = row[column] if row[column] < least[column] else least[column]
    if not weight:
        return
    for x in range(n_states):
        row = energies[x * columns :]
        for column in range(columns):
            row[column] = least[column] - row[column] if row[column] < math.inf else -math.inf
    for cell in range(0, n_states * columns, STEP):
        store(energies, cell, exp_negative(load_narrow(energies, cell) * (1 / weight)))
    for x in range(n_states):
        row = energies[x * columns :]
        for column in range(columns):
            sums[column] += row[column]


@subroutine
def _visit(
    plan: Buckets, b: int, weight: float, memory: Array, marginals: Array, walk: Walk
) -> float:
    """Write a bucket's message, less its least entry, and return that.

    With `marginals`, pass the message's on to the inputs instead.
    """
    table = len(plan.start) - 1 - len(plan.own) + b
    others = plan.axes[_axes(plan, table)]
    back = len(marginals) > 0
    n_inputs = plan.first_input[b + 1] - plan.first_input[b]
    n_states = plan.sizes[plan.own[b]]
    n_outer, columns = _begin(plan, b, others, walk)
    shape = n_inputs, n_states, columns
    block, least, sums = walk.blocks[0], walk.blocks[1], walk.blocks[2]
    steady, steady_marginals, by_state = walk.blocks[3], walk.blocks[4], walk.blocks[5]
    for cell in range(n_states * columns):
        steady[cell] = steady_marginals[cell] = 0.0
    _exchange(walk, ZERO + _WITHIN, shape, memory, steady, NO)
    floor = math.inf
    for first in range(plan.start[table], plan.start[table + 1], columns):
        for x in range(n_states):
            by_state[x] = 0.0
        _exchange(walk, ZERO + _BETWEEN, shape, memory, by_state, NO)
        for x in range(n_states):
            row, kept, energy = block[x * columns :], steady[x * columns :], by_state[x]
            for column in range(columns):
                row[column] = kept[column] + energy
        _exchange(walk, ZERO + _BOTH, shape, memory, block, NO)
        _soften(walk.blocks, n_states, columns, weight)
        if back:
            for column in range(columns):
                sums[column] = item(marginals, first + column) / max(sums[column], 1.0)
            for x in range(n_states):
                row, kept = block[x * columns :], steady_marginals[x * columns :]
                for column in range(columns):
                    row[column] *= sums[column]
                    kept[column] += row[column]
                by_state[x] = added(row, columns)
            _exchange(walk, ZERO + _BOTH, shape, marginals, block, back)
            _exchange(walk, ZERO + _BETWEEN, shape, marginals, by_state, back)
        else:
            for column in range(0, columns if weight else 0, STEP):
                mass = load_narrow(sums, column)
                softer = load_narrow(least, column) - weight * log(where(mass > 1.0, mass, 1.0))
                store(least, column, softer)
            message = memory[first:]
            for column in range(columns):
                message[column] = least[column]
                floor = min(floor, least[column])
        _next_block(plan, others[:n_outer], n_inputs, walk)
    if back:
        _exchange(walk, ZERO + _WITHIN, shape, marginals, steady_marginals, back)
    message = memory[plan.start[table] : plan.start[table + 1]]
    for cell in range(len(message) if floor < math.inf else 0):
        message[cell] -= floor  # or long chains would lose their digits
    return floor


@kernel
def visit(
    plan: Buckets, buckets: Array, weights: Array, memory: Array, marginals: Array, walk: Walk
) -> Array:
    """Visit some buckets in turn: forwards if `marginals` is empty. Return their least entries."""
    floors = np.empty(len(buckets))
    for i in range(len(buckets)):
        floors[i] = _visit(plan, buckets[i], weights[buckets[i]], memory, marginals, walk)
    return floors


def message_cells(plan: Buckets) -> Array:
    """Return the size of each bucket's message."""
    return np.diff(plan.start[len(plan.start) - len(plan.own) - 1 :])


def clique_cells(plan: Buckets) -> Array:
    """Return the cells that each bucket works through."""
    return message_cells(plan) * plan.sizes[plan.own].astype(float)


def make_walk(plan: Buckets) -> Walk:
    """Allocate the scratch for any of the buckets."""
    n_inputs = np.diff(plan.first_input)
    n_states = plan.sizes[plan.own]
    cells = np.minimum(n_states * message_cells(plan), np.maximum(n_states, BLOCK))
    n_axes = 1 + np.diff(plan.first_axis).max(initial=0)
    most = n_inputs.max(initial=0)
    return Walk(
        place=np.zeros(len(plan.sizes), np.int64),
        strides=np.zeros((most, n_axes), np.int64),
        digits=np.zeros(n_axes, np.int64),
        bases=np.zeros(most, np.int64),
        changes=np.zeros(most, np.int64),
        offsets=np.zeros((n_inputs * cells).max(initial=0), np.int64),
        blocks=np.zeros((6, cells.max(initial=0) + STEP)),
    )


@kernel
def look_ahead(
    plan: Buckets, start: int, stop: int, memory: Array, labels: Array, out: Array
) -> None:
    """Add the energies of one variable's buckets to out (K, n), less their messages.

    `labels` (V, n) must have the states of all the later variables.
    """
    v = plan.own[start]
    cells = np.empty(labels.shape[1], np.int64)
    for b in range(start, stop):
        for i in range(plan.first_input[b], plan.first_input[b + 1] + 1):
            is_message = i == plan.first_input[b + 1]
            table = len(plan.start) - 1 - len(plan.own) + b if is_message else plan.inputs[i]
            for row in range(len(cells)):
                cells[row] = plan.start[table]
            stride = 1
            own_stride = 0
            axes = plan.axes[_axes(plan, table)]
            for j in range(len(axes) - 1, -1, -1):
                states = labels[axes[j]]
                own_stride = stride if axes[j] == v else own_stride
                for row in range(0 if axes[j] == v else len(cells)):
                    cells[row] += stride * states[row]
                stride *= plan.sizes[axes[j]]
            sign = -1.0 if is_message else 1.0
            for x in range(len(out)):
                energies = out[x]
                for row in range(len(cells)):
                    energies[row] += sign * item(memory, cells[row] + x * own_stride)


@kernel
def descend(plan: Buckets, memory: Array, uniform: Array, labels: Array, energies: Array) -> None:
    """Label the variables from the last to the first, where each has one bucket.

    `uniform` (n, V) makes each row of `labels` a draw. If it is empty, they get the best states.
    `energies` is scratch for any variable's states.
    """
    soft = len(uniform) > 0
    for row in range(len(labels)):
        for b in range(len(plan.own) - 1, -1, -1):
            v = plan.own[b]
            for x in range(plan.sizes[v]):
                energies[x] = 0.0
            for table in plan.inputs[plan.first_input[b] : plan.first_input[b + 1]]:
                cell = stride = 0
                for w in plan.axes[_axes(plan, table)]:
                    cell = cell * plan.sizes[w] + (0 if w == v else labels[row, w])
                    stride = 1 if w == v else stride * plan.sizes[w]
                for x in range(plan.sizes[v]):
                    energies[x] += item(memory, plan.start[table] + cell + x * stride)
            labels[row, v] = choose(energies, plan.sizes[v], soft, uniform[row, v] if soft else 0.0)
