"""Exact inference on a junction tree, with one clique for each variable that is eliminated.

A table's axes follow the order of elimination, so a clique's own variable is its first.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.discrete.flat import Flat, scope, table


class _Table(NamedTuple):
    """Energies or probabilities over some variables. A rank is a variable's place in the order."""

    ranks: tuple[int, ...]  # of its axes' variables, rising
    values: Array

    def within(self, ranks: Sequence[int]) -> Array:
        """Return the values, ready to broadcast over more variables."""
        return self.values[tuple(slice(None) if r in self.ranks else None for r in ranks)]

    def summed_to(self, ranks: Sequence[int]) -> "_Table":
        """Sum out all the variables but these."""
        values = self.values
        axis = 0
        for rank in self.ranks:  # leading axes first, which keeps NumPy's inner loops long
            if rank in ranks:
                axis += 1
            else:
                values = values.sum(axis=axis)
        return _Table(tuple(rank for rank in self.ranks if rank in ranks), values)


def _added(tables: Sequence[_Table]) -> _Table:
    """Add tables from the last axes forwards, so that the sum reaches its full size late."""
    total, *rest = sorted(tables, key=lambda t: (len(t.ranks), [-rank for rank in t.ranks]))
    for other in rest:
        ranks = tuple(sorted({*total.ranks, *other.ranks}))
        total = _Table(ranks, total.within(ranks) + other.within(ranks))
    return total


def _potentials(energies: Array, least: Array) -> Array:
    """Return exp(least - energies), which is 0 where both are infinite."""
    result = np.where(least < math.inf, least, 0) - energies
    return np.exp(result, out=result)


class JunctionTree:
    """Variable elimination, which keeps its cliques to answer further questions.

    Args:
        flat: The graph.
        order: The variables to eliminate, first to last.
        fixed: The state of every other variable, and -1 for those in `order`.
        soft: Whether to sum over each variable's states, or to minimise.

    Attributes:
        minimum: The least energy, or if `soft`, -log Z.
    """

    def __init__(self, flat: Flat, order: list[int], fixed: Array, soft: bool) -> None:
        self._flat = flat
        self._order = order
        self._fixed = fixed
        self._rank = {v: rank for rank, v in enumerate(order)}
        first = flat.first_state
        known = np.flatnonzero(fixed >= 0)
        self.minimum = float(flat.unary[first[known] + fixed[known]].sum())
        self._cliques = [
            [_Table((rank,), flat.unary[first[v] : first[v + 1]])] for rank, v in enumerate(order)
        ]
        for f in range(len(flat.kind)):
            free = [self._rank[v] for v in scope(flat, f).tolist() if v in self._rank]
            values = table(flat, f, fixed).transpose(np.argsort(free))
            self._assign(_Table(tuple(sorted(free)), values))
        self._messages: list[_Table] = []
        for clique in self._cliques:
            ranks, energies = _added(clique)
            least = energies.min(axis=0)
            if soft:
                with np.errstate(divide="ignore"):
                    least = least - np.log(_potentials(energies, least).sum(axis=0))
            floor = float(least.min())  # taken out, or long chains would lose their digits
            self.minimum += floor
            self._messages.append(_Table(ranks[1:], least - (floor if floor < math.inf else 0)))
            self._assign(self._messages[-1])
        # For each clique, the marginal of its other variables. `probabilities` fills these in.
        self._separators: dict[int, _Table] = {}

    def _assign(self, part: _Table) -> None:
        """Give a table to the clique of its first variable, or add a constant to the minimum."""
        if part.ranks:
            self._cliques[part.ranks[0]].append(part)
        else:
            self.minimum += float(part.values)

    def _marginal(self, rank: int) -> _Table:
        """Return a clique's marginal: its variable given the others, times their marginal."""
        ranks, energies = _added(self._cliques[rank])
        weights = _potentials(energies, energies.min(axis=0))
        weights *= self._separators[rank].values / np.maximum(weights.sum(axis=0), 1)
        return _Table(ranks, weights)

    def probabilities(self) -> Array:
        """Return the variables' marginals, placed like `Flat.unary`."""
        first = self._flat.first_state
        known = np.flatnonzero(self._fixed >= 0)
        result = np.zeros(first[-1])
        result[first[known] + self._fixed[known]] = 1
        children: list[list[int]] = [[] for _ in self._order]
        for rank, message in enumerate(self._messages):
            if message.ranks:
                children[message.ranks[0]].append(rank)
            else:
                self._separators[rank] = _Table((), np.ones(()))
        for rank, v in reversed(list(enumerate(self._order))):
            clique = self._marginal(rank)
            result[first[v] : first[v + 1]] = clique.values.reshape(len(clique.values), -1).sum(1)
            for child in children[rank]:
                self._separators[child] = clique.summed_to(self._messages[child].ranks)
        return result

    def factor(self, f: int) -> Array:
        """Return a factor's marginal, after `probabilities`."""
        variables = scope(self._flat, f)
        first = self._flat.first_state
        ranks = [self._rank[v] for v in variables.tolist() if v in self._rank]
        # The clique of the first of them to be eliminated holds all the factor's free variables.
        free = self._marginal(min(ranks)).summed_to(ranks).values if ranks else np.ones(())
        result = np.zeros(first[variables + 1] - first[variables])
        where = tuple(slice(None) if state < 0 else state for state in self._fixed[variables])
        in_scope_order = np.argsort(np.argsort(ranks))
        result[where] = np.transpose(free, in_scope_order)
        return result

    def labels(self, n: int, rng: "np.random.Generator | None") -> Array:
        """Return n draws (n, V) by the Gumbel-max trick, or without a generator the best labels."""
        labels = np.tile(self._fixed, (n, 1))
        for rank, v in reversed(list(enumerate(self._order))):
            energies = np.zeros((len(self._cliques[rank][0].values), n))
            for ranks, values in self._cliques[rank]:
                rest = tuple(labels[:, self._order[other]] for other in ranks[1:])
                energies += values[(slice(None), *rest)] if rest else values[:, None]
            noise = 0 if rng is None else rng.gumbel(size=energies.shape)
            labels[:, v] = (energies - noise).argmin(axis=0)
        return labels
