"""Choose labels one variable at a time: down a forest, or given all the neighbours."""

from collections.abc import Iterable, Iterator

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.jit import inline, kernel

from .beliefs import Forest, State, read_inputs
from .flat import Flat, Links, choose, n_states
from .messages import Work, make_work, send

# Stands for infinity while a labeling is searched for, so that fewer violations count as better.
VIOLATION = 1e200
_MOST_IMPROVEMENTS = 3  # sweeps of `improve`


@inline
def give(flat: Flat, work: Work, f: int, slot: int, labels: Array) -> None:
    """Tell a factor the labels of its other variables; -1 for those that have none yet."""
    for other in range(flat.first_slot[f], flat.first_slot[f + 1]):
        label = -1 if other == slot else labels[flat.variable[other]]
        work.given[other - flat.first_slot[f]] = label


def descend(state: State, forest: Forest, uniform: Array) -> Array:
    """After `collect`, return a draw for each row of `uniform` (n, V); or the best labels."""
    n_rows = len(uniform) if state.work.soft else 1
    labels = np.full((n_rows, len(state.flat.first_state) - 1), -1)
    _descend(state, forest, uniform, labels)
    return labels


@kernel
def _descend(state: State, forest: Forest, uniform: Array, labels: Array) -> None:
    flat, beliefs, work = state
    soft = state.work.soft
    for row in range(len(labels)):
        for v in forest.roots:
            energies = beliefs.energies[flat.first_state[v] :]
            n = n_states(flat, v)
            labels[row, v] = choose(energies, n, soft, uniform[row, v] if soft else 0.0)
        for f in forest.factors:
            read_inputs(flat, beliefs, work, f)
            for slot in range(flat.first_slot[f], flat.first_slot[f + 1]):
                v = flat.variable[slot]
                if labels[row, v] < 0:
                    give(flat, work, f, slot, labels[row])
                    send(flat, work, f, slot)
                    n = n_states(flat, v)
                    for x in range(n):
                        work.out[x] += work.inputs[slot - flat.first_slot[f], x]
                    labels[row, v] = choose(work.out, n, soft, uniform[row, v] if soft else 0.0)


@kernel
def _revise(
    flat: Flat, links: Links, work: Work, uniform: Array, temperature: float, labels: Array
) -> int:
    """Revise each label given all the others, and return how many have changed.

    With a number in `uniform` for each variable this is a Gibbs sweep. If `uniform` is empty, each
    variable takes its best state, as in iterated conditional modes.
    """
    energies = np.empty_like(work.out)
    soft = len(uniform) > 0
    changes = 0
    for v in range(len(labels)):
        n = n_states(flat, v)
        for x in range(n):
            energies[x] = flat.unary[flat.first_state[v] + x]
        for slot in links.slot[links.first[v] : links.first[v + 1]]:
            give(flat, work, links.factor[slot], slot, labels)
            send(flat, work, links.factor[slot], slot)
            for x in range(n):
                energies[x] += min(work.out[x], VIOLATION)
        for x in range(n):
            energies[x] /= temperature
        label = choose(energies, n, soft, uniform[v] if soft else 0.0)
        if soft or energies[label] < energies[labels[v]]:
            changes += label != labels[v]
            labels[v] = label
    return changes


def improve(flat: Flat, links: Links, labels: Array) -> None:
    """Change single labels for as long as that lowers the energy, or for a few sweeps."""
    work = make_work(flat, False)
    for _ in range(_MOST_IMPROVEMENTS):
        if not _revise(flat, links, work, np.empty(0), 1.0, labels):
            break


def gibbs(
    flat: Flat,
    links: Links,
    labels: Array,
    temperatures: Iterable[float],
    rng: "np.random.Generator",
) -> Iterator[Array]:
    """Yield the labels, changed in place, after a sweep at each of these temperatures."""
    work = make_work(flat, False)
    for temperature in temperatures:
        _revise(flat, links, work, rng.random(len(labels)), temperature, labels)
        yield labels
