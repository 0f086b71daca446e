"""Sequential tree-reweighted message passing, for factors of any order (Kolmogorov 2006, 2015).

Messages move energy between factors and variables without changing any labeling's total. So the
minima of all the parts add up to a lower bound, which each pass raises. It stays valid where
less is moved than could be.
"""

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.jit import inline, kernel

from .flat import Flat, Links, choose, lowest, n_states
from .labelings import VIOLATION, give
from .messages import LARGEST_MESSAGE, Work, make_work, send


class Dual(NamedTuple):
    """The state of the passes. Its messages are always finite."""

    messages: Array  # the energy that has moved from each slot's factor to its variable
    first_message: Array  # (slots,) where a slot begins in `messages`
    forbidden: Array  # like `Flat.unary`: states that no labeling can have
    ends: Array  # (F, 2) a factor's lowest and highest variable
    work: Work


def start(flat: Flat) -> Dual:
    """Return the state before any pass.

    Of a pair's two messages only the newer is ever read, so they share their memory.
    """
    sizes = np.diff(flat.first_state)[flat.variable]
    first = flat.first_slot[:-1]
    pairs = first[np.diff(flat.first_slot) == 2]
    # With a size of 0, a pair's first message begins where its second one does.
    sizes[pairs + 1] = np.maximum(sizes[pairs], sizes[pairs + 1])
    sizes[pairs] = 0
    lowest_variable = np.minimum.reduceat(flat.variable, first)
    highest_variable = np.maximum.reduceat(flat.variable, first)
    ends = np.column_stack([lowest_variable, highest_variable])
    messages = np.zeros(sizes.sum())
    work = make_work(flat, False)
    return Dual(messages, np.cumsum(sizes) - sizes, np.isinf(flat.unary), ends, work)


@inline
def _read_inputs(flat: Flat, dual: Dual, work: Work, f: int, slot: int) -> None:
    """Give a factor minus its messages to its other variables, unless their state is given."""
    for other in range(flat.first_slot[f], flat.first_slot[f + 1]):
        v = flat.variable[other]
        inputs = work.inputs[other - flat.first_slot[f]]
        forbidden = dual.forbidden[flat.first_state[v] :]
        messages = dual.messages[dual.first_message[other] :]
        needed = other != slot and work.given[other - flat.first_slot[f]] < 0
        for x in range(n_states(flat, v) if needed else 0):
            inputs[x] = math.inf if forbidden[x] else -messages[x]


def ascend(flat: Flat, links: Links, dual: Dual) -> float:
    """Pass over the variables forwards and backwards, and return the bound."""
    return max(_pass(flat, links, dual, backwards, np.empty(0)) for backwards in (False, True))


def margins(flat: Flat, links: Links, dual: Dual) -> Array:
    """Return how much worse than its variable's best each state looks, like `Flat.unary`."""
    out = np.empty(len(flat.unary))
    _pass(flat, links, dual, False, out)
    return out


@kernel
def _pass(flat: Flat, links: Links, dual: Dual, backwards: bool, out: Array) -> float:
    """Visit each variable in turn, and return the lower bound. Any `out` gets the `margins`.

    A variable gathers messages from the factors that the pass has already entered. It then hands
    equal shares of its belief to the factors that have a variable still to come.
    """
    work = dual.work
    entry_end = 1 if backwards else 0  # the column of `ends` that this pass meets first
    exit_end = 1 - entry_end
    n_variables = len(links.first) - 1
    belief = np.empty_like(work.out)
    bound = 0.0
    for v in range(n_variables - 1, -1, -1) if backwards else range(0, n_variables, 1):
        slots = links.slot[links.first[v] : links.first[v + 1]]
        n = n_states(flat, v)
        n_ahead = 0
        unary = flat.unary[flat.first_state[v] :]
        forbidden = dual.forbidden[flat.first_state[v] :]
        for x in range(n):
            belief[x] = unary[x]
        for slot in slots:
            f = links.factor[slot]
            message = dual.messages[dual.first_message[slot] :]
            last = dual.ends[f, exit_end] == v
            if dual.ends[f, entry_end] != v:
                _read_inputs(flat, dual, work, f, slot)
                least = send(flat, work, f, slot)
                bound += least if last else 0.0
                for x in range(n):
                    sent = work.out[x]
                    forbidden[x] |= sent == math.inf
                    message[x] = min(sent, LARGEST_MESSAGE) if sent < math.inf else 0.0
            n_ahead += 0 if last else 1
            for x in range(n):
                belief[x] += message[x]
        for x in range(n):
            belief[x] = math.inf if forbidden[x] else belief[x]
        least = lowest(belief, n)
        share = 1 / max(n_ahead, len(slots) - n_ahead, 1)
        if least == math.inf:
            return least
        bound += least
        for x in range(n if len(out) else 0):
            out[flat.first_state[v] + x] = belief[x] - least
        for x in range(n):
            belief[x] = 0.0 if forbidden[x] else share * min(belief[x] - least, LARGEST_MESSAGE)
        for slot in slots:
            if dual.ends[links.factor[slot], exit_end] != v:
                message = dual.messages[dual.first_message[slot] :]
                for x in range(n):
                    message[x] -= belief[x]
    return bound


def decode(flat: Flat, links: Links, dual: Dual) -> Array:
    """Return labels, each chosen given those before it."""
    labels = np.full(len(links.first) - 1, -1)
    _decode(flat, links, dual, labels)
    dual.work.given[:] = -1
    return labels


@kernel
def _decode(flat: Flat, links: Links, dual: Dual, labels: Array) -> None:
    work = dual.work
    energies = np.empty_like(dual.work.out)
    for v in range(len(labels)):
        first = flat.first_state[v]
        n = n_states(flat, v)
        for x in range(n):
            energies[x] = math.inf if dual.forbidden[first + x] else flat.unary[first + x]
        for slot in links.slot[links.first[v] : links.first[v + 1]]:
            f = links.factor[slot]
            message = dual.messages[dual.first_message[slot] :]
            if dual.ends[f, 0] != v:
                give(flat, work, f, slot, labels)
                _read_inputs(flat, dual, work, f, slot)
                send(flat, work, f, slot)
                message = work.out
            for x in range(n):
                energies[x] += min(message[x], VIOLATION)
        labels[v] = choose(energies, n, False, 0.0)
