"""Pick a method for a question, and run it."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from lightnson._base import checks, limits
from lightnson.backends.arrays import Array
from lightnson.backends.discrete import beliefs, cut, labelings, trws
from lightnson.backends.discrete.flat import TABLE, energy, table

from . import ordering
from .compiled import Compiled
from .junction import JunctionTree
from .results import Labeling

_WORK = 1e9  # states in messages, by which the default number of sweeps is set: some 10 seconds
_SWEEPS = 10, 1000
_DECODE_EVERY = 10
_STALL = 1e-3  # of the gap: the least that the bound must gain between two decodings
_PROOF = 1e-9, 1e-13  # a gap below this, plus this share of the energy, is rounding
_BURN_IN = 200
_THINNING = 10  # Gibbs sweeps
_CELLS_PER_BYTE = 0.2  # of the budget: the most in all cliques for "auto", which bounds its time
_MOST_COUNTED = 1e18  # bytes
_NO_NUMBERS = np.empty((0, 0))


class Options(NamedTuple):
    """The user's settings, checked."""

    method: str
    memory: float
    max_sweeps: int | None = None
    damping: float = 0.0
    tol: float = 0.0


class Solution(NamedTuple):
    """Marginals, as the methods give them."""

    probabilities: Array  # like `Flat.unary`
    log_z: float
    converged: bool
    method: str
    factor: Callable[[int], Array]  # for a factor of `Flat`


def _factor_marginal(state: beliefs.State, f: int) -> Array:
    parts = table(state.flat, f), *np.ix_(*beliefs.inputs(state, f))
    energies: Array = sum(part - part.min() for part in parts)
    weights = np.exp(energies.min() - energies)
    return weights / weights.sum()


class Question:
    """A graph with its evidence."""

    def __init__(self, graph: Compiled, evidence: Array | None, options: Options) -> None:
        self.graph = graph
        self.options = options
        self.flat = graph.given(evidence)
        self._evidence = evidence
        n_messages = graph.n_states[self.flat.variable].sum(dtype=float)
        limits.refuse_large("the messages between factors and variables", n_messages)
        self._refuse_infinite(graph.constant)

    def _refuse_infinite(self, least: float) -> float:
        """Return a lower bound on the energy, unless it shows that nothing is feasible."""
        if not least < math.inf:
            given = self._evidence is not None and (self._evidence >= 0).any()
            which = "the evidence is impossible: no labeling with it" if given else "no labeling"
            raise ValueError(f"{which} is feasible; each has an infinite energy")
        return least

    def _on_forest(self) -> beliefs.Forest | None:
        if self.options.method not in ("auto", "exact", "tree"):
            return None
        if self.graph.forest is None and self.options.method == "tree":
            raise ValueError("method='tree' needs a graph with no loop; use 'junction_tree'")
        return self.graph.forest

    def _collect(self, forest: beliefs.Forest, soft: bool) -> tuple[beliefs.State, float]:
        state = beliefs.start(self.flat, soft)
        return state, self._refuse_infinite(float(beliefs.collect(state, forest).sum()))

    def _junction_tree(self, soft: bool) -> JunctionTree | None:
        """Return it if it is wanted, and within the budget."""
        method = self.options.method
        budget = self.options.memory
        if method not in ("auto", "exact", "junction_tree"):
            return None
        fixed = np.where(self.graph.n_states == 1, 0, -1)
        fixed = fixed if self._evidence is None else np.maximum(fixed, self._evidence)
        most = budget if method == "auto" else max(budget, _MOST_COUNTED)
        order, memory, cells = ordering.plan(self.flat, np.flatnonzero(fixed < 0), budget, most)
        quick = method != "auto" or cells <= _CELLS_PER_BYTE * budget
        if order is not None and memory <= budget and quick:
            tree = JunctionTree(self.flat, order, fixed, soft)
            self._refuse_infinite(tree.minimum)
            return tree
        if method != "auto":
            raise ValueError(
                f"this graph is too wide for exact inference: its junction tree would need "
                f"{'about' if order else 'more than'} {limits.size(memory)} of memory, and the "
                f"budget is {limits.size(budget)}; raise memory, or let method='auto' approximate"
            )
        return None

    def _max_sweeps(self) -> int:
        sizes = self.graph.n_states[self.flat.variable]
        first = self.flat.first_slot
        cells = np.multiply.reduceat(sizes.astype(float), first[:-1]) * np.diff(first)
        work = sizes.sum() + 8 * len(sizes) + cells[self.flat.kind == TABLE].sum() / 8
        return self.options.max_sweeps or int(np.clip(_WORK / max(work, 1), *_SWEEPS))

    def _from_beliefs(
        self, state: beliefs.State, least: float, converged: bool, method: str
    ) -> Solution:
        log_z = -least - self.graph.constant
        factor = partial(_factor_marginal, state)
        return Solution(beliefs.probabilities(state), log_z, converged, method, factor)

    def marginals(self) -> Solution:
        """Return the marginals and log Z."""
        if forest := self._on_forest():
            state, least = self._collect(forest, soft=True)
            beliefs.distribute(state, forest)
            return self._from_beliefs(state, least, True, "tree")
        if tree := self._junction_tree(soft=True):
            log_z = -tree.minimum - self.graph.constant
            return Solution(tree.probabilities(), log_z, True, "junction_tree", tree.factor)
        state = beliefs.start(self.flat, soft=True)
        change = math.inf
        before = beliefs.probabilities(state)
        last = self._max_sweeps() - 1
        for sweep in range(last + 1):
            beliefs.sweep(state, backwards := sweep % 2 == 1, self.options.damping)
            if backwards or sweep == last:
                after = beliefs.probabilities(state)
                change = self._refuse_infinite(np.abs(after - before).max(initial=0))
                before = after
                change /= 1 - self.options.damping  # or heavy damping would pass for convergence
                if change < self.options.tol:
                    break
        least = self._refuse_infinite(beliefs.bethe_energy(state))
        converged = bool(change < self.options.tol) and not beliefs.saturated(state)
        return self._from_beliefs(state, least, converged, "loopy")

    def _graph_cut(self) -> Array | None:
        if self.options.method not in ("auto", "exact", "graph_cut"):
            return None
        if (labels := cut.solve(self.flat)) is None and self.options.method == "graph_cut":
            raise ValueError(
                "method='graph_cut' needs binary variables, and factors of at most two of them "
                "with E(0, 0) + E(1, 1) finite and no more than E(0, 1) + E(1, 0)"
            )
        return labels

    def _trws(self) -> tuple[Array, float, bool]:
        """Return the best labels that were found, the lower bound, and whether they meet."""
        flat = self.flat
        links = self.graph.links
        dual = trws.start(self.flat)
        best = None
        least = math.inf
        bound = -math.inf
        left = self._max_sweeps()
        while True:
            before = bound
            for _ in range(min(_DECODE_EVERY, left)):
                bound = max(bound, self._refuse_infinite(trws.ascend(flat, links, dual)))
                left -= 1
            labels = trws.decode(flat, links, dual)
            labelings.improve(flat, links, labels)
            if (found := energy(flat, labels)) < least or best is None:
                best = labels
                least = found
            rounding = _PROOF[0] + _PROOF[1] * abs(bound)
            stalled = bound - before <= (_STALL * (least - bound) if least < math.inf else rounding)
            if stalled or not left or least - bound <= rounding:
                break
        if left and least - bound > rounding:
            best, least = self._anneal(best, least, bound, left)
        if least == math.inf:
            raise ValueError(
                "found no feasible labeling, but could not prove that there is none; "
                "method='exact' decides that, given the memory"
            )
        return best, bound, least - bound <= rounding

    def _anneal(self, best: Array, least: float, bound: float, sweeps: int) -> tuple[Array, float]:
        """Search on where the bound has stalled, from a heat that the gap suggests."""
        flat = self.flat
        links = self.graph.links
        labels = best.copy()
        gap = least - bound if least < math.inf else len(best)
        heats = np.linspace(3 * gap / len(best), 0, sweeps, endpoint=False)
        for _ in labelings.gibbs(flat, links, labels, heats, np.random.default_rng(0)):
            if (found := energy(flat, labels)) < least:
                best = labels.copy()
                least = found
        labelings.improve(flat, links, best)
        return best, energy(flat, best)

    def map(self) -> Labeling:
        """Return the best labeling that can be found."""
        bound = math.inf
        exact = True
        if forest := self._on_forest():
            state, _ = self._collect(forest, soft=False)
            labels = labelings.descend(state, forest, _NO_NUMBERS)[0]
            method = "tree"
        elif (found := self._graph_cut()) is not None:
            labels = found
            method = "graph_cut"
        elif tree := self._junction_tree(soft=False):
            labels = tree.labels(1, None)[0]
            method = "junction_tree"
        else:
            labels, bound, exact = self._trws()
            method = "trws"
        least = self._refuse_infinite(energy(self.flat, labels))
        constant = self.graph.constant
        return Labeling(labels, least + constant, min(bound, least) + constant, exact, method)

    def sample(self, n: int, rng: "np.random.Generator") -> Array:
        """Return (n, V)."""
        n_variables = len(self.graph.n_states)
        if forest := self._on_forest():
            state, _ = self._collect(forest, soft=True)
            return labelings.descend(state, forest, rng.random((n, n_variables)))
        if tree := self._junction_tree(soft=True):
            return tree.labels(n, rng)
        if self.options.method == "auto":
            checks.warn(
                "this graph is too wide for exact samples, so these are approximate: they come "
                "from one Gibbs chain, which may miss modes. method='gibbs' accepts that"
            )
        start = self._trws()[0]
        heats = itertools.repeat(1.0, _BURN_IN + n * _THINNING)
        chain = labelings.gibbs(self.flat, self.graph.links, start, heats, rng)
        kept = itertools.islice(chain, _BURN_IN, None, _THINNING)
        return np.array([labels.copy() for labels in kept], np.int64).reshape(n, n_variables)
