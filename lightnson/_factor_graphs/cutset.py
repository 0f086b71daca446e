"""Exact inference on a graph a little too wide: once for each labeling of a few variables."""

import itertools
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from scipy.special import logsumexp, softmax

from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .arranging import arrange
from .feasibility import feasible
from .junction_tree import JunctionTree
from .kernels.buckets import Buckets, clique_cells
from .kernels.flat import Flat
from .ordering import BYTES_PER_CELL
from .results import Solution, Source

R = TypeVar("R")

_AT_ONCE = 2  # labelings, which share the memory
_MOST_LABELINGS = 512


class Cutset:
    """A plan for the other variables, and every labeling of those that were cut."""

    def __init__(self, flat: Flat, plan: Buckets, labelings: list[Array]) -> None:
        self._flat = flat
        self._plan = plan
        self._labelings = labelings

    @classmethod
    def find(
        cls, flat: Flat, order: Array, fixed: Array, memory: float, most_cells: float
    ) -> "Cutset | None":
        """Cut the variables that are in the most cells, until the rest fits; or return None."""
        first = flat.first_state
        options: dict[int, list[int]] = {}
        while True:
            plan = arrange(flat, order)
            cells = clique_cells(plan)
            count = math.prod(map(len, options.values()))
            if count * cells.sum() > most_cells or count > _MOST_LABELINGS or not len(order):
                return None
            if _AT_ONCE * BYTES_PER_CELL * plan.start[-1] <= memory:
                break
            message_axes = plan.first_axis[len(plan.first_axis) - len(order) - 1 :]
            weights = np.repeat(cells, np.diff(message_axes))
            involved = np.bincount(plan.axes[message_axes[0] :], weights, len(fixed))
            v = int(order[involved[order].argmax()])
            options[v] = np.flatnonzero(flat.unary[first[v] : first[v + 1]] < math.inf).tolist()
            order = order[order != v]
        labelings = np.tile(fixed, (count, 1))
        labelings[:, list(options)] = list(itertools.product(*options.values()))
        return cls(flat, plan, list(labelings))

    def _each(
        self, work: Callable[[int, JunctionTree], R], soft: bool, chosen: list[int] | None = None
    ) -> list[R]:
        def run(i: int) -> R:
            return work(i, JunctionTree(self._flat, self._plan, self._labelings[i], soft))

        chosen = list(range(len(self._labelings))) if chosen is None else chosen
        return threads.run(run, chosen, min(_AT_ONCE, threads.available_cores()))

    def solution(self) -> Solution:
        """Return the marginals and log Z."""

        def solve(_: int, tree: JunctionTree) -> tuple[JunctionTree, Array] | None:
            return (tree, tree.probabilities()) if tree.minimum < math.inf else None

        found = [pair for pair in self._each(solve, soft=True) if pair]
        trees = [tree for tree, _ in found]
        log_zs = np.array([-tree.minimum for tree in trees])
        log_z = -feasible(-float(logsumexp(np.append(log_zs, -math.inf))))
        shares = softmax(log_zs)
        probabilities = shares @ [own for _, own in found]
        sources: list[tuple[float, Source]] = list(zip(shares.tolist(), trees, strict=True))
        return Solution(probabilities, log_z, True, "conditioning", sources)

    def labels(self, n: int, rng: "np.random.Generator | None") -> Array:
        """Return n draws (n, V), or without a generator the best labels."""
        if rng is None:
            found = self._each(lambda _, tree: (tree.minimum, tree.labels(1, None)), soft=False)
            return min(found, key=lambda pair: pair[0])[1]
        minima = np.array(self._each(lambda _, tree: tree.minimum, soft=True))
        weights = np.exp(feasible(minima.min()) - minima)
        owners = rng.choice(len(weights), n, p=weights / weights.sum())
        generators = rng.spawn(len(weights))
        labels = np.empty((n, len(self._plan.sizes)), np.int64)

        def draw(i: int, tree: JunctionTree) -> None:
            labels[owners == i] = tree.labels(int(np.sum(owners == i)), generators[i])

        self._each(draw, soft=True, chosen=np.unique(owners).tolist())
        return labels
