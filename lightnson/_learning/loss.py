"""Several examples as one graph, and their loss as a function of its energies.

With m the least energy, or for the likelihood -log Z, the loss is

    m(labelings that agree with what is known) - m(all labelings)

For a maximum margin, each label's cost lowers the energy in the second term.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from lightnson._factor_graphs.kernels.flat import Flat
from lightnson._factor_graphs.states import restricted
from lightnson.backends.arrays import Array

from .solver import Minimum, Solver, at_labels


class Truth(NamedTuple):
    """What is known of a batch's variables."""

    allowed: Array  # like `Flat.unary`: the states that agree with it
    labels: Array | None  # (V,) where each variable has just one
    importance: Array  # (V,) the weight of each one's example
    costs: Array | None  # like `Flat.unary`, for a margin


class Joined:
    """Some examples side by side, as one graph.

    Attributes:
        indices: The examples' places in the user's list. None of them is empty.
        first: Each example's first variable, followed by V.
        flat: The graph, whose `unary` and `values` are yet to be filled in.
        solver: Its inference.
    """

    def __init__(self, indices: Sequence[int], first: Array, flat: Flat) -> None:
        self.indices = indices
        self.first = first
        self.flat = flat
        self.solver = Solver(flat, np.diff(first))

    @property
    def n_variables(self) -> int:
        """V, the number of variables of all the examples."""
        return int(self.first[-1])

    def join(self, parts: Sequence[Array]) -> Array:
        """Join this batch's parts, out of those of all the user's examples."""
        return np.concatenate([parts[i] for i in self.indices])

    def by_example(self, terms: Array) -> Array:
        """Add up each example's terms (V,)."""
        return np.add.reduceat(terms, self.first[:-1])

    def truth(self, allowed: Array, weights: Array, costs: Array | None) -> Truth:
        """Return what is known, given the weights of all the user's examples."""
        places = np.flatnonzero(allowed)
        labels = places - self.flat.first_state[:-1] if len(places) == self.n_variables else None
        return Truth(allowed, labels, np.repeat(weights[self.indices], np.diff(self.first)), costs)

    def loss(self, flat: Flat, truth: Truth) -> Minimum:
        """Return the loss and its derivatives: the margin's if there are costs."""
        soft = truth.costs is None
        if truth.labels is not None:
            known = at_labels(flat, truth.labels, truth.importance)
        else:
            known = self.solver.minimum(restricted(flat, truth.allowed), soft, truth.importance)
        if truth.costs is not None:
            flat = flat._replace(unary=flat.unary - truth.costs)
        free = self.solver.minimum(flat, soft, truth.importance)
        for part, subtracted in zip(known, free, strict=True):
            part -= subtracted
        return known


B = TypeVar("B", bound=Joined)


def cut_into_batches(indices: Sequence[int], shares: Sequence[float]) -> list[list[int]]:
    """Group some examples. Each group ends where the sum of the shares passes a whole number."""
    n_filled = np.cumsum(shares).astype(int)
    ends = np.flatnonzero(np.diff(n_filled[:-1], prepend=0)) + 1
    return [part.tolist() for part in np.split(np.array(indices), ends) if len(part)]
