"""Belief propagation: exact passes over a forest or along chains, and damped sweeps."""

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.access import item, load_narrow, narrow_zeros, store
from lightnson.backends.cpu.functions import exp_negative
from lightnson.backends.cpu.jit import inline, kernel
from lightnson.backends.cpu.lanes import every, leading, total, where

from .flat import (
    STEP,
    TABLE,
    Flat,
    Links,
    exponentiate,
    lowest,
    minimum,
    n_states,
    pair_energy,
    scope,
)
from .messages import LARGEST_MESSAGE, Work, make_work, send

# What underflows along a chain is below 1e-260. It stays negligible unless magnified by more.
_MOST_GAIN = 1e100


class Beliefs(NamedTuple):
    """The messages to the variables, and their sums."""

    energies: Array  # like `Flat.unary`: that, plus the messages to each variable
    messages: Array  # for each slot, an energy for each state of its variable
    first_message: Array  # (slots + 1,) where a slot begins in `messages`


class Forest(NamedTuple):
    """An order in which every factor comes after the one that leads to it."""

    roots: Array  # a variable of each tree
    slots: Array  # for each factor, the slot of its variable that is nearest to the root
    factors: Array  # in that order


class State(NamedTuple):
    """A graph under propagation."""

    flat: Flat
    beliefs: Beliefs
    work: Work


class News(NamedTuple):
    """What has changed in loopy sweeps."""

    totals: Array  # (V,) the changes of all messages to a variable so far
    heard: Array  # (F,) the sum of those over a factor's variables, when it last sent
    least: float  # a factor sends again once that sum has grown by this much


def start(flat: Flat, soft: bool) -> State:
    """Return the state before any message."""
    first = np.zeros(len(flat.variable) + 1, np.int64)
    np.cumsum(np.diff(flat.first_state)[flat.variable], out=first[1:])
    beliefs = Beliefs(flat.unary.copy(), np.zeros(first[-1]), first)
    return State(flat, beliefs, make_work(flat, soft))


@kernel
def find_forest(flat: Flat, links: Links) -> Forest:
    """Search breadth first. If the graph has a loop, some factors are left out."""
    n = len(flat.first_state) - 1
    seen = np.zeros(n, np.bool_)
    used = np.zeros(len(flat.kind), np.bool_)
    queue = np.empty(n, np.int64)
    roots = np.empty(n, np.int64)
    slots = np.empty(len(used), np.int64)
    factors = np.empty(len(used), np.int64)
    head = tail = 0  # of the queue
    n_roots = 0
    n_factors = 0
    for root in range(n):
        if not seen[root]:
            seen[root] = True
            queue[tail] = root
            roots[n_roots] = root
            tail += 1
            n_roots += 1
        while head < tail:
            parent = queue[head]
            for slot in links.slot[links.first[parent] : links.first[parent + 1]]:
                f = links.factor[slot]
                if used[f]:
                    continue
                for other in range(flat.first_slot[f], flat.first_slot[f + 1]):
                    v = flat.variable[other]
                    if other != slot:
                        if seen[v]:
                            return Forest(roots[:n_roots], slots[:n_factors], factors[:n_factors])
                        seen[v] = True
                        queue[tail] = v
                        tail += 1
                used[f] = True
                slots[n_factors] = slot
                factors[n_factors] = f
                n_factors += 1
            head += 1
    return Forest(roots[:n_roots], slots, factors)


@inline
def read_inputs(flat: Flat, beliefs: Beliefs, work: Work, f: int) -> None:
    """Give a factor its variables' beliefs, less its own messages. What is forbidden stays so."""
    for slot in range(flat.first_slot[f], flat.first_slot[f + 1]):
        v = flat.variable[slot]
        position = slot - flat.first_slot[f]
        for x in range(0, n_states(flat, v), STEP):
            energy = load_narrow(beliefs.energies, flat.first_state[v] + x)
            message = load_narrow(beliefs.messages, beliefs.first_message[slot] + x)
            store(work.inputs, (position, x), where(energy < math.inf, energy - message, energy))


@inline
def _deliver(state: State, f: int, slot: int, damping: float, largest: float) -> float:
    """Replace a slot's message by `work.out`, capped and damped, and update the belief.

    Return how much the message has changed. Nothing else is written, not even with its own value,
    since other threads may be at work on the neighbours.
    """
    flat, beliefs, work = state
    v = flat.variable[slot]
    energies = beliefs.energies[flat.first_state[v] : flat.first_state[v + 1]]
    message = beliefs.messages[beliefs.first_message[slot] : beliefs.first_message[slot + 1]]
    change = 0.0
    for x in range(len(energies)):
        old, new = message[x], work.out[x]
        new = largest if largest < new < math.inf else new
        new = (1 - damping) * new + (damping * old if old < math.inf else 0.0)
        change = max(change, 0.0 if new == old else min(abs(new - old), 1.0))
        message[x] = new
        energies[x] = item(work.inputs, (slot - flat.first_slot[f], x)) + new
    return change


@inline
def _is_binary_pair(flat: Flat, f: int) -> bool:
    first = flat.first_slot[f]
    binary = n_states(flat, flat.variable[first]) == n_states(flat, flat.variable[first + 1]) == 2
    return binary and flat.first_slot[f + 1] - first == 2


@inline
def _soft_minimum(a: float, b: float) -> float:
    """Return -log(exp(-a) + exp(-b))."""
    least = min(a, b)
    return least - math.log(1 + math.exp(-abs(a - b))) if least < math.inf else least


@inline
def _renew_binary_pair(state: State, f: int, damping: float, news: News) -> None:
    """Do a loopy sweep's work for two variables of two states, for which lanes are too wide."""
    flat, beliefs, work = state
    first = flat.first_slot[f]
    for position in range(2):
        for x in range(2):
            energy = item(beliefs.energies, flat.first_state[flat.variable[first + position]] + x)
            message = item(beliefs.messages, beliefs.first_message[first + position] + x)
            work.inputs[position, x] = energy - message if energy < math.inf else energy
            work.terms[2 * position + x] = pair_energy(flat, f, position, x)
    for position in range(2):
        other = 1 - position
        step = 1 + position  # between the other variable's two states in the table
        for y in range(2):
            at = y * (2 - position)
            off = work.inputs[other, 0] + work.terms[at]
            work.out[y] = _soft_minimum(off, work.inputs[other, 1] + work.terms[at + step])
        least = min(work.out[0], work.out[1])
        for y in range(2 if least < math.inf else 0):
            work.out[y] -= least
        change = _deliver(state, f, first + position, damping, LARGEST_MESSAGE)
        news.totals[flat.variable[first + position]] += change


@kernel
def _propagate(
    state: State, factors: Array, slots: Array, inwards: bool, damping: float, news: News
) -> int:
    """Let each factor send to its entry of `slots` alone (`inwards`), or to all its others.

    Without slots it is a loopy sweep: a factor that has news sends to all its variables, and the
    messages are capped. With them, the constants that are taken off the messages to each variable
    are added to `news.totals`. Returns how many factors have sent.
    """
    flat, beliefs, work = state
    loopy = not len(slots)
    count = 0
    for i in range(len(factors)):
        f = factors[i]
        if loopy:
            heard = 0.0
            for slot in range(flat.first_slot[f], flat.first_slot[f + 1]):
                heard += news.totals[flat.variable[slot]]
            if heard - news.heard[f] < news.least:
                continue
            news.heard[f] = heard
        count += 1
        if loopy and _is_binary_pair(flat, f):
            _renew_binary_pair(state, f, damping, news)
            continue
        read_inputs(flat, beliefs, work, f)
        for slot in range(flat.first_slot[f], flat.first_slot[f + 1]):
            if loopy or (slot == slots[i]) == inwards:
                constant = send(flat, work, f, slot)
                change = _deliver(state, f, slot, damping, LARGEST_MESSAGE if loopy else math.inf)
                news.totals[flat.variable[slot]] += change if loopy else constant
    return count


@kernel
def _minima(state: State, variables: Array) -> Array:
    flat, beliefs, work = state
    out = np.empty(len(variables))
    for i, v in enumerate(variables):
        out[i] = minimum(beliefs.energies[flat.first_state[v] :], n_states(flat, v), work.soft)
    return out


def no_news(flat: Flat, least: float = 0.0) -> News:
    """Return the record before any message."""
    return News(np.zeros(len(flat.first_state) - 1), np.full(len(flat.kind), -math.inf), least)


def collect(state: State, forest: Forest) -> Array:
    """Pass messages to the roots. Return terms (V,) whose sum over a tree is its minimum."""
    news = no_news(state.flat)
    _propagate(state, forest.factors[::-1].copy(), forest.slots[::-1].copy(), True, 0.0, news)
    news.totals[forest.roots] += _minima(state, forest.roots)
    return news.totals


def distribute(state: State, forest: Forest) -> None:
    """After `collect`, pass messages to the leaves. All beliefs are then exact."""
    _propagate(state, forest.factors, forest.slots, False, 0.0, no_news(state.flat))


def renew(state: State, factors: Array, backwards: bool, damping: float, news: News) -> int:
    """Renew these factors' messages, each from the latest of the others. Return how many did."""
    order = factors[::-1].copy() if backwards else factors
    return _propagate(state, order, order[:0], False, damping, news)


def with_own_scratch(state: State) -> State:
    """Return the same state for another thread."""
    names = "inputs", "given", "out", "terms", "sums", "digits", "lines"
    copies = {name: getattr(state.work, name).copy() for name in names}
    return state._replace(work=state.work._replace(**copies))


def saturated(state: State) -> bool:
    """Return whether sweeps have cut messages off, which then only look settled."""
    messages = state.beliefs.messages
    return bool(messages.max(initial=0, where=messages < math.inf) > LARGEST_MESSAGE / 2)


@kernel
def _read_inputs(state: State, f: int) -> None:
    read_inputs(state.flat, state.beliefs, state.work, f)


def inputs(state: State, f: int) -> list[Array]:
    """Return what a factor's variables tell it. With its energies, that makes its marginal."""
    work = state.work._replace(inputs=np.empty_like(state.work.inputs))
    _read_inputs(state._replace(work=work), f)
    variables = scope(state.flat, f)
    sizes = state.flat.first_state[variables + 1] - state.flat.first_state[variables]
    return [work.inputs[position, :size] for position, size in enumerate(sizes)]


@kernel
def bethe_terms(state: State) -> Array:
    """Return terms (V,) whose sum is the Bethe approximation of -log Z, from settled messages.

    With m the soft minimum of a belief, it is Σ m(v) over the variables, plus for each factor f,
    m(f) - Σ m(v) over its own variables. That is added to the term of the first of them.
    """
    flat, beliefs, work = state
    terms = np.empty(len(flat.first_state) - 1)
    variable_minima = np.empty(len(terms))
    for v in range(len(terms)):
        energies = beliefs.energies[flat.first_state[v] :]
        terms[v] = variable_minima[v] = minimum(energies, n_states(flat, v), work.soft)
    for f in range(len(flat.kind)):
        first = flat.first_slot[f]
        read_inputs(flat, beliefs, work, f)
        term = send(flat, work, f, first)
        n = n_states(flat, flat.variable[first])
        for x in range(n):
            work.out[x] += work.inputs[0, x]
        term += minimum(work.out, n, work.soft)
        for slot in range(first, flat.first_slot[f + 1]):
            term -= variable_minima[flat.variable[slot]]
        terms[flat.variable[first]] += term
    return terms


@kernel
def probabilities(state: State) -> Array:
    """Return the variables' marginals, placed like `Flat.unary`. NaN means: no state is left."""
    flat, beliefs, work = state
    out = np.empty_like(state.flat.unary)
    for v in range(len(flat.first_state) - 1):
        first = flat.first_state[v]
        n = n_states(flat, v)
        mass = 0.0
        exponentiate(beliefs.energies[first:], n, work.terms)
        for x in range(n):
            mass += work.terms[x]
        for x in range(n):
            out[first + x] = work.terms[x] / mass
    return out


def find_chained(flat: Flat) -> Array | None:
    """Return which variables are joined to the one before, if the graph is only such chains.

    They must all share one table.
    """
    sizes = np.diff(flat.first_state)
    if len(flat.variable) != 2 * len(flat.kind) or not len(flat.kind) or np.ptp(sizes):
        return None
    first, second = flat.variable.reshape(-1, 2).T
    in_line = (second == first + 1).all() and (np.diff(first) > 0).all()
    if not in_line or (flat.kind != TABLE).any() or flat.start.any() or (flat.weight != 1).any():
        return None
    return np.bincount(second, minlength=len(sizes)) > 0


@inline
def _times(rows: Array, row: int, matrix: Array, column: int) -> Array:
    """Return some lanes of rows[row] @ matrix."""
    sums = narrow_zeros(matrix)
    for a in range(len(matrix)):
        sums += item(rows, (row, a)) * load_narrow(matrix, (a, column))
    return sums


@kernel
def _chain_passes(
    unary: Array,
    chained: Array,
    tables: Array,
    importance: Array,
    terms: Array,
    scales: Array,
    out: Array,
) -> bool:
    """Write the marginals to out[0], and add the pairs' to tables[2], but for their potentials.

    tables[0] has the potentials and tables[1] their transpose. Rows are padded to whole lanes.
    The terms of -log Z are `terms` plus the logarithms of the `scales`.
    """
    n = len(chained)
    _, k, width = tables.shape
    forward, own = out[0], out[1]
    for v in range(n):
        least = lowest(unary[v * k :], k)
        mass = 0.0
        for b in range(0, width, STEP):
            value = leading(k - b, exp_negative(least - load_narrow(unary, v * k + b)), 0.0)
            store(own, (v, b), value)
            if chained[v]:
                value *= _times(forward, v - 1, tables[0], b) * item(scales, v - 1)
            store(forward, (v, b), value)
            mass += total(value)
        if not mass > 1 / _MOST_GAIN:
            return False
        scales[v] = 1 / mass
        terms[v] = least
    counts = tables[2]
    for v in range(n - 1, -1, -1):
        joined = v + 1 < n and chained[v + 1]
        for b in range(0, width, STEP):
            backward = narrow_zeros(unary) + scales[v]
            if joined:
                backward *= _times(own, v + 1, tables[1], b)
                weighted = load_narrow(own, (v + 1, b)) * (importance[v] * scales[v])
                for a in range(k):
                    count = load_narrow(counts, (a, b)) + item(forward, (v, a)) * weighted
                    store(counts, (a, b), count)
            if not every(backward < _MOST_GAIN):
                return False
            store(out, (2, 0, b), backward)
        for b in range(0, width, STEP):
            backward = load_narrow(out, (2, 0, b))
            store(own, (v, b), load_narrow(own, (v, b)) * backward)
            store(forward, (v, b), load_narrow(forward, (v, b)) * backward)
    return True


def along_chains(
    flat: Flat, chained: Array, importance: Array
) -> tuple[Array, Array, Array] | None:
    """Return the terms (V,) of -log Z, the marginals, and the table's count by `importance`.

    This is what `collect`, `distribute` and `counts.of_beliefs` give for any forest, several times
    sooner: it sums potentials that are rescaled as they go, and takes no logarithms of vectors.
    It returns None where a lost term could matter.
    """
    n = len(chained)
    k = len(flat.unary) // n
    width = -(-k // STEP) * STEP
    floor = flat.values.min()
    if floor == math.inf:
        return None
    potentials = np.exp(floor - flat.values).reshape(k, k)
    tables = np.zeros((3, k, width))
    tables[:2, :, :k] = potentials, potentials.T
    terms, scales = np.empty((2, n))
    out = np.empty((3, n, width))
    if not _chain_passes(flat.unary, chained, tables, importance, terms, scales, out):
        return None
    terms += np.log(scales)
    return terms + floor * chained, out[0, :, :k].ravel(), (tables[2, :, :k] * potentials).ravel()
