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
from .arranging import arrange
from .compiled import Linked
from .junction import JunctionTree
from .results import Labeling

# By default there are as many sweeps as fit into `_WORK`, which takes some 10 seconds. Its unit is
# the time for one state of one message.
_WORK = 1e9
_WORK_PER_MESSAGE = 8  # besides that for its states
_WORK_PER_CELL = 1 / 8  # of a table, for each message through it
_LEAST_SWEEPS = 10
_MOST_SWEEPS = 1000

_DECODE_EVERY = 10  # sweeps of TRW-S
_STALL = 1e-3  # the share of the gap that the bound must gain between two decodings
# Labels are proved optimal if their energy exceeds the bound by no more than rounding explains.
_ABSOLUTE_ROUNDING = 1e-9
_RELATIVE_ROUNDING = 1e-13
_FIRST_TEMPERATURE = 3  # of annealing, as a multiple of the gap per variable

_BURN_IN = 200  # Gibbs sweeps before the first sample
_THINNING = 10  # Gibbs sweeps from one sample to the next

# To bound its time, "auto" allows all cliques together so many cells for each byte of the budget.
_CELLS_PER_BYTE = 0.2
_MOST_COUNTED = 1e18  # bytes; to say what an exact method would need, they are counted this far


class Options(NamedTuple):
    """The user's settings, checked."""

    method: str
    memory: float
    max_sweeps: int | None = None
    damping: float = 0.3
    tol: float = 1e-6


class Solution(NamedTuple):
    """Marginals, as the methods give them."""

    probabilities: Array  # like `Flat.unary`
    log_z: float
    converged: bool
    method: str
    factor: Callable[[int], Array]  # for a factor of `Flat`

    @property
    def exact(self) -> bool:
        """Whether they are."""
        return self.method != "loopy"


def _factor_marginal(state: beliefs.State, f: int) -> Array:
    """Return p ∝ exp(-factor f's energies - what its variables tell it), with an axis for each."""
    along_axes = np.ix_(*beliefs.inputs(state, f))
    parts = [table(state.flat, f), *along_axes]
    energies: Array = sum(part - part.min() for part in parts)
    weights = np.exp(energies.min() - energies)
    return weights / weights.sum()


class Question:
    """A graph with its evidence. Each answer comes from the first allowed method that applies."""

    def __init__(self, graph: Linked, evidence: Array | None, options: Options) -> None:
        self.graph = graph
        self.options = options
        self.flat = graph.given(evidence)
        self._evidence = evidence
        n_messages = graph.n_states[self.flat.variable].sum(dtype=float)
        limits.refuse_large("the messages between factors and variables", n_messages)
        self._refuse_infinite(graph.constant)

    def _refuse_infinite(self, least: float) -> float:
        """Return `least` as it is, or raise if it is inf or NaN: then no labeling is feasible."""
        if not least < math.inf:
            given = self._evidence is not None and (self._evidence >= 0).any()
            which = "the evidence is impossible: no labeling with it" if given else "no labeling"
            raise ValueError(f"{which} is feasible; each has an infinite energy")
        return least

    def _on_forest(self) -> beliefs.Forest | None:
        """Return the order for exact passes, if the method allows them and there is no loop."""
        if self.options.method not in ("auto", "exact", "tree"):
            return None
        if self.graph.forest is None and self.options.method == "tree":
            raise ValueError("method='tree' needs a graph with no loop; use 'junction_tree'")
        return self.graph.forest

    def _collect(self, forest: beliefs.Forest, soft: bool) -> tuple[beliefs.State, float]:
        """Pass messages to the roots. Return them, and the least energy or, if `soft`, -log Z."""
        state = beliefs.start(self.flat, soft)
        return state, self._refuse_infinite(float(beliefs.collect(state, forest).sum()))

    def _junction_tree(self, soft: bool) -> JunctionTree | None:
        """Return a junction tree, if the method allows one and it is within the budget."""
        method = self.options.method
        budget = self.options.memory
        if method not in ("auto", "exact", "junction_tree"):
            return None
        # A variable whose state is certain need not be eliminated. The others have -1.
        fixed = np.where(self.graph.n_states == 1, 0, -1)
        if self._evidence is not None:
            fixed = np.maximum(fixed, self._evidence)
        most = budget if method == "auto" else max(budget, _MOST_COUNTED)
        order, memory, cells = ordering.plan(self.flat, np.flatnonzero(fixed < 0), budget, most)
        quick = method != "auto" or cells <= _CELLS_PER_BYTE * budget
        if order is not None and memory <= budget and quick:
            tree = JunctionTree(self.flat, arrange(self.flat, order), fixed, soft)
            self._refuse_infinite(tree.minimum)
            return tree
        if method != "auto":
            raise ValueError(
                f"this graph is too wide for exact inference: its junction tree would need "
                f"{'more than' if order is None else 'about'} {limits.size(memory)} of memory, "
                f"and the budget is {limits.size(budget)}; raise memory, or let method='auto' "
                "approximate"
            )
        return None

    def _max_sweeps(self) -> int:
        """Return the user's limit on the sweeps, or else one that suits the graph's size."""
        if self.options.max_sweeps:
            return self.options.max_sweeps
        message_sizes = self.graph.n_states[self.flat.variable]
        first = self.flat.first_slot
        table_sizes = np.multiply.reduceat(message_sizes.astype(float), first[:-1])
        cells_read = (table_sizes * np.diff(first))[self.flat.kind == TABLE].sum()
        work = message_sizes.sum() + _WORK_PER_MESSAGE * len(message_sizes)
        work += _WORK_PER_CELL * cells_read
        return int(np.clip(_WORK / max(work, 1), _LEAST_SWEEPS, _MOST_SWEEPS))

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
        return self._loopy()

    def _loopy(self) -> Solution:
        """Run loopy belief propagation until a sweep each way no longer changes the marginals."""
        state = beliefs.start(self.flat, soft=True)
        change = math.inf
        before = beliefs.probabilities(state)
        last = self._max_sweeps() - 1
        for sweep in range(last + 1):
            backwards = sweep % 2 == 1
            beliefs.sweep(state, backwards, self.options.damping)
            if backwards or sweep == last:
                after = beliefs.probabilities(state)
                change = self._refuse_infinite(np.abs(after - before).max(initial=0))
                before = after
                change /= 1 - self.options.damping  # or heavy damping would pass for convergence
                if change < self.options.tol:
                    break
        least = self._refuse_infinite(float(beliefs.bethe_terms(state).sum()))
        converged = bool(change < self.options.tol) and not beliefs.saturated(state)
        return self._from_beliefs(state, least, converged, "loopy")

    def _graph_cut(self) -> Array | None:
        """Return the best labels, if the method allows a graph cut and the factors suit one."""
        if self.options.method not in ("auto", "exact", "graph_cut"):
            return None
        labels = cut.solve(self.flat)
        if labels is None and self.options.method == "graph_cut":
            raise ValueError(
                "method='graph_cut' needs binary variables, and factors of at most two of them "
                "with E(0, 0) + E(1, 1) finite and no more than E(0, 1) + E(1, 0)"
            )
        return labels

    def _trws(self) -> tuple[Array, float, bool]:
        """Return the best labels that were found, the lower bound, and whether they meet."""
        flat = self.flat
        links = self.graph.links
        dual = trws.start(flat)
        best = None
        least = math.inf
        bound = -math.inf
        sweeps_left = self._max_sweeps()
        while True:
            before = bound
            for _ in range(min(_DECODE_EVERY, sweeps_left)):
                bound = max(bound, self._refuse_infinite(trws.ascend(flat, links, dual)))
                sweeps_left -= 1
            labels = trws.decode(flat, links, dual)
            labelings.improve(flat, links, labels)
            found = energy(flat, labels)
            if best is None or found < least:
                best = labels
                least = found
            rounding = _ABSOLUTE_ROUNDING + _RELATIVE_ROUNDING * abs(bound)
            least_gain = _STALL * (least - bound) if least < math.inf else rounding
            stalled = bound - before <= least_gain
            if stalled or not sweeps_left or least - bound <= rounding:
                break
        if sweeps_left and least - bound > rounding:
            best, least = self._anneal(best, least, bound, sweeps_left)
        if least == math.inf:
            raise ValueError(
                "found no feasible labeling, but could not prove that there is none; "
                "method='exact' decides that, given the memory"
            )
        return best, bound, least - bound <= rounding

    def _anneal(self, best: Array, least: float, bound: float, sweeps: int) -> tuple[Array, float]:
        """Improve on the `best` labels by simulated annealing. Return labels and their energy.

        The wider the gap between their energy `least` and the bound, the hotter it starts.
        """
        flat = self.flat
        links = self.graph.links
        labels = best.copy()
        gap = least - bound if least < math.inf else len(best)
        temperatures = np.linspace(_FIRST_TEMPERATURE * gap / len(best), 0, sweeps, endpoint=False)
        rng = np.random.default_rng(0)  # so that `map` always gives the same answer
        for _ in labelings.gibbs(flat, links, labels, temperatures, rng):
            found = energy(flat, labels)
            if found < least:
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
            labels = labelings.descend(state, forest, uniform=np.empty((0, 0)))[0]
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
        """Draw n labelings, (n, V). Only those from a Gibbs chain are approximate."""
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
        temperatures = itertools.repeat(1.0, _BURN_IN + n * _THINNING)
        chain = labelings.gibbs(self.flat, self.graph.links, start, temperatures, rng)
        kept = itertools.islice(chain, _BURN_IN, None, _THINNING)
        return np.array([labels.copy() for labels in kept], np.int64).reshape(n, n_variables)
