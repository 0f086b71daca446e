"""Pick a method of inference, and run it.

`Dispatcher` answers one question as well as it can, and may use the energies to choose. `Solver`
chooses once, from the structure alone, for a graph whose energies change thousands of times.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from lightnson._base import checks, limits
from lightnson.backends.arrays import Array

from . import mini_buckets, ordering, propagation, search
from .arguments import Options
from .compiled import Linked
from .elimination import Cutset, JunctionTree
from .kernels import beliefs, constraints, cut, labelings, trws
from .kernels.constraints import Infeasible, feasible
from .kernels.flat import TABLE, Flat, energy
from .ordering import arrange
from .propagation import ChainPasses, FixedSweeps, ForestPasses
from .results import Labeling, Solution

# By default there are as many sweeps as fit into `_WORK`, which takes some 10 seconds. Its unit is
# the time for one state of one message.
_WORK = 1e9
_WORK_PER_MESSAGE = 8  # besides that for its states
_WORK_PER_CELL = 1 / 8  # of a table, for each message through it
_LEAST_SWEEPS = 10
_MOST_SWEEPS = 1000
_SWEEPS_BEFORE_EXPANSION = 4  # on a large graph; they give a start, and the bound
_MOST_CYCLES = 20  # of expansions

_BURN_IN = 200  # Gibbs sweeps before the first sample
_THINNING = 10  # Gibbs sweeps from one sample to the next

_USABLE_MEMORY = 0.8  # the share of the budget that "auto" gives to tables
# To bound its time, "auto" allows all cliques together so many cells for each byte of the budget.
_CELLS_PER_BYTE = 1.5
_MOST_COUNTED = 1e18  # bytes; to say what an exact method would need, they are counted this far
_LARGE = 4_000  # variables, beyond which converged propagation and expansion are the last word

SOLVER_SWEEPS = 10  # of loopy belief propagation
_SMALL_EXAMPLE = 64  # variables
_SMALL_EXAMPLE_CELLS = 1 << 16  # that a solver's exact inference may take for each such example
_CELLS_PER_FACTOR_CELL = 2 * SOLVER_SWEEPS  # or else it may take about the time of the sweeps
_SOLVER_BYTES = 1e9


class Dispatcher:
    """A graph with its evidence. Each answer comes from the first allowed method that applies."""

    def __init__(self, graph: Linked, evidence: Array | None, options: Options) -> None:
        self.graph = graph
        self.options = options
        self.flat = graph.given(evidence)
        self._evidence = evidence
        self._order: Array | None = None  # the best that was found, even if it is too wide
        n_messages = graph.n_states[self.flat.variable].sum(dtype=float)
        limits.refuse_large("the messages between factors and variables", n_messages)

    @contextmanager
    def _naming_infeasibility(self) -> Iterator[None]:
        try:
            feasible(self.graph.constant)
            yield
        except Infeasible:
            given = self._evidence is not None and (self._evidence >= 0).any()
            which = "the evidence is impossible: no labeling with it" if given else "no labeling"
            raise ValueError(f"{which} is feasible; each has an infinite energy") from None

    def _allows(self, *methods: str) -> bool:
        return self.options.method in methods

    @cached_property
    def _is_hard(self) -> bool:
        return constraints.has_hard_factors(self.flat)

    @cached_property
    def _narrowed(self) -> tuple[Flat, Array]:
        """The graph with all that its constraints imply, and the states that are then certain."""
        flat = constraints.narrowed(self.flat, self.graph.links) if self._is_hard else self.flat
        return flat, constraints.certain_states(flat)

    def _on_forest(self, soft: bool) -> ForestPasses | None:
        """Return exact passes, if the method allows them and there is no loop."""
        if not self._allows("auto", "exact", "tree"):
            return None
        if self.graph.forest is None:
            if self._allows("tree"):
                raise ValueError("method='tree' needs a graph with no loop; use 'junction_tree'")
            return None
        passes = ForestPasses(self.flat, self.graph.forest, soft)
        feasible(passes.minimum)
        return passes

    def _by_elimination(self, soft: bool) -> JunctionTree | Cutset | None:
        """Return an exact method, if one is allowed and is within the budget."""
        if not self._allows("auto", "exact", "junction_tree"):
            return None
        flat, fixed = self._narrowed
        auto = self._allows("auto")
        budget = self.options.memory * (_USABLE_MEMORY if auto else 1)
        most_cells = _CELLS_PER_BYTE * self.options.memory
        most = ordering.NEAR_MISS * budget if auto else max(budget, _MOST_COUNTED)
        self._order, memory, cells = ordering.plan(flat, np.flatnonzero(fixed < 0), budget, most)
        if self._order is not None and memory <= budget and (cells <= most_cells or not auto):
            tree = JunctionTree(flat, arrange(flat, self._order), fixed, soft)
            feasible(tree.minimum)
            return tree
        may_cut = (
            self.options.thorough and not self._allows("junction_tree") and cells <= most_cells
        )
        if self._order is not None and may_cut:
            usable = _USABLE_MEMORY * self.options.memory
            if cutset := Cutset.find(flat, self._order, fixed, usable, most_cells):
                return cutset
        if not auto:
            raise ValueError(
                f"this graph is too wide for exact inference: its junction tree would need "
                f"{'more than' if self._order is None else 'about'} {limits.size(memory)} of "
                f"memory, and the budget is {limits.size(budget)}; raise memory, or let "
                "method='auto' approximate"
            )
        return None

    def _wide(self) -> mini_buckets.Wide | None:
        """Return the graph for mini-buckets, if it is not too large for them."""
        flat, fixed = self._narrowed
        if mini_buckets.suits(flat, fixed):
            return mini_buckets.Wide(flat, fixed, _USABLE_MEMORY * self.options.memory, self._order)
        if self._allows("mini_buckets") and (fixed < 0).any():
            raise ValueError("this graph has too many variables or cells for method='mini_buckets'")
        return None

    def _uses_mini_buckets(self, graph: mini_buckets.Wide) -> bool:
        by_itself = self._allows("auto") and self.options.thorough and graph.has_room
        return by_itself or self._allows("mini_buckets")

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

    def _approximate_marginals(self) -> Solution:
        sweeps = self.options.max_sweeps or _MOST_SWEEPS
        settings = self._max_sweeps(), self.options.damping, self.options.tol
        found = propagation.propagate(self.flat, sweeps, *settings)
        low, high = found.bounds or (-math.inf, math.inf)
        checks_itself = self._allows("auto") and self.options.thorough
        if (
            checks_itself
            and found.converged
            and propagation.misses_a_mode(self.flat, found.probabilities)
        ):
            found = found._replace(converged=False)
        plausible = not self._is_hard and low < found.log_z < high
        large = found.converged and len(self.graph.n_states) > _LARGE and self._allows("auto")
        if plausible and (large or self._allows("loopy") or not self.options.thorough):
            return found
        if (graph := self._wide()) is None:
            return found
        good = search.quickly(graph, self.graph.links)
        rng = np.random.default_rng(0)  # so that the same question always has the same answer
        wanted = self._uses_mini_buckets(graph)
        if not wanted and (quick := graph.estimate(mini_buckets.QUICK, good.labels, rng)):
            wanted = checks_itself and mini_buckets.disagree(found, quick)
            if not wanted:
                return mini_buckets.within(found, quick)
        if wanted and (estimate := graph.best_estimate(good.labels, rng)):
            return mini_buckets.solution(self.flat, estimate, found)
        upper = -graph.guide(mini_buckets.QUICK[0], soft=True).minimum
        log_z = min(max(found.log_z, -good.energy), upper)
        return found._replace(log_z=log_z, bounds=(-good.energy, upper), converged=False)

    def marginals(self) -> Solution:
        """Return the marginals and log Z."""
        with self._naming_infeasibility():
            exact = self._on_forest(soft=True) or self._by_elimination(soft=True)
            found = exact.solution() if exact else self._approximate_marginals()
        low, high = np.subtract(found.bounds or (found.log_z,) * 2, self.graph.constant).tolist()
        return found._replace(log_z=found.log_z - self.graph.constant, bounds=(low, high))

    def _graph_cut(self) -> Array | None:
        """Return the best labels, if the method allows a graph cut and the factors suit one."""
        if not self._allows("auto", "exact", "graph_cut"):
            return None
        labels = cut.solve(self.flat)
        if labels is None and self._allows("graph_cut"):
            raise ValueError(
                "method='graph_cut' needs binary variables, and factors of at most two of them "
                "with E(0, 0) + E(1, 1) finite and no more than E(0, 1) + E(1, 0)"
            )
        return labels

    def _search(self) -> tuple[search.Best, str]:
        """Return the best labels that the approximate methods find, and the last one's name."""
        flat = self.flat
        links = self.graph.links
        expands = self._allows("auto", "expansion") and cut.is_metric(flat)
        if self._allows("expansion") and not expands:
            raise ValueError(
                "method='expansion' needs variables with equally many states, and factors of at "
                "most two whose energies are finite and a metric, like Potts and TruncatedLinear"
            )
        sweeps = self._max_sweeps()
        if expands and not self.options.max_sweeps and len(self.graph.n_states) > _LARGE:
            sweeps = _SWEEPS_BEFORE_EXPANSION
        dual = trws.start(flat)
        best, sweeps = search.by_messages(flat, links, dual, sweeps)
        best = search.made_feasible(flat, links, best)
        method = "trws"
        if expands and (self._allows("expansion") or not best.proved):
            best = search.expanded(flat, best, _MOST_CYCLES)
            method = "expansion"
        elif sweeps and not best.proved:
            best = search.annealed(flat, links, best, sweeps)
        goes_on = not best.proved and not (expands and len(best.labels) > _LARGE)
        graph = self._wide() if goes_on and self._allows("auto", "mini_buckets") else None
        if graph and self._uses_mini_buckets(graph):
            best = search.searched(graph, links, trws.margins(flat, links, dual), best)
            method = "mini_buckets"
        if best.energy == math.inf:
            raise ValueError(
                "found no feasible labeling, but could not prove that there is none; "
                "method='exact' decides that, given the memory"
            )
        return best, method

    def _map(self) -> tuple[search.Best, str]:
        if passes := self._on_forest(soft=False):
            labels, method = passes.labels(1, None)[0], passes.name
        elif (found := self._graph_cut()) is not None:
            labels, method = found, "graph_cut"
        elif exact := self._by_elimination(soft=False):
            labels, method = exact.labels(1, None)[0], exact.name
        else:
            return self._search()
        least = feasible(energy(self.flat, labels))
        return search.Best(labels, least, least), method

    def map(self) -> Labeling:
        """Return the best labeling that can be found."""
        with self._naming_infeasibility():
            best, method = self._map()
        constant = self.graph.constant
        bound = min(best.bound, best.energy) + constant
        return Labeling(best.labels, best.energy + constant, bound, best.proved, method)

    def _approximate_samples(self, n: int, rng: "np.random.Generator") -> Array:
        graph = None if self._allows("gibbs") else self._wide()
        estimate = None
        if graph and self._uses_mini_buckets(graph):
            estimate = graph.best_estimate(search.quickly(graph, self.graph.links).labels, rng)
        if self._allows("auto"):
            source = "one Gibbs chain, which may miss modes. method='gibbs'"
            if estimate:
                source = "weighted particles, and may repeat. method='mini_buckets'"
            checks.warn(
                "this graph is too wide for exact samples, so these are approximate: they come "
                f"from {source} accepts that"
            )
        if estimate:
            chosen = rng.choice(len(estimate.weights), n, p=estimate.weights)
            return estimate.labels[:, chosen].T.astype(np.int64)
        start = Dispatcher(self.graph, self._evidence, self.options._replace(method="trws")).map()
        temperatures = itertools.repeat(1.0, _BURN_IN + n * _THINNING)
        chain = labelings.gibbs(self.flat, self.graph.links, start.labels, temperatures, rng)
        kept = itertools.islice(chain, _BURN_IN, None, _THINNING)
        return np.array([labels.copy() for labels in kept], np.int64).reshape(n, len(start.labels))

    def sample(self, n: int, rng: "np.random.Generator") -> Array:
        """Draw n labelings, (n, V)."""
        with self._naming_infeasibility():
            exact = self._on_forest(soft=True) or self._by_elimination(soft=True)
            return exact.labels(n, rng) if exact else self._approximate_samples(n, rng)


class Solver:
    """Inference for learning. It is exact on a forest, and where loops are few.

    Otherwise a few sweeps of belief propagation give the marginals and the Bethe approximation; and
    a graph cut, or else TRW-S, gives the least energy. It raises nothing where no labeling is
    feasible.

    Args:
        flat: The graph. Its energies are not read.
        sizes: The numbers of variables of the examples that it is made of.
        least_cells: A junction tree whose cliques have up to so many cells is always allowed.

    Attributes:
        exact: Whether the answers are exact.
    """

    def __init__(self, flat: Flat, sizes: Array, least_cells: float = 0) -> None:
        self._graph = Linked(flat)
        self._unfixed = np.full(len(flat.first_state) - 1, -1)
        self._chained = beliefs.find_chained(flat)
        self._plan = None
        has_loops = self._chained is None and self._graph.forest is None  # chains need no forest
        if has_loops:
            everyone = np.arange(len(self._unfixed))
            most_cells = max(
                _SMALL_EXAMPLE_CELLS * float(np.sum(sizes <= _SMALL_EXAMPLE)),
                _CELLS_PER_FACTOR_CELL * ordering.factor_cells(flat, everyone),
                least_cells,
            )
            budget = min(ordering.BYTES_PER_CELL * most_cells, _SOLVER_BYTES)
            order, memory, cells = ordering.plan(flat, everyone, budget, budget, search=False)
            if order is not None and cells <= most_cells and memory <= _SOLVER_BYTES:
                self._plan = arrange(flat, order)
        self.exact = not has_loops or self._plan is not None

    def _exactly(self, flat: Flat, soft: bool) -> ForestPasses | JunctionTree | None:
        if self._graph.forest:
            return ForestPasses(flat, self._graph.forest, soft)
        return JunctionTree(flat, self._plan, self._unfixed, soft) if self._plan else None

    def summed(
        self, flat: Flat, importance: Array | None = None
    ) -> ChainPasses | ForestPasses | JunctionTree | FixedSweeps:
        """Sum over the labelings. `importance` (V,) is that of any `derivative`."""
        if self._chained is not None:
            weights = np.ones(len(self._unfixed)) if importance is None else importance
            if found := beliefs.along_chains(flat, self._chained, weights):
                return ChainPasses(*found)
        return self._exactly(flat, soft=True) or FixedSweeps(flat, SOLVER_SWEEPS)

    def best_labels(self, flat: Flat) -> Array:
        """Return the labels of least energy. They are approximate if it comes to TRW-S."""
        if exact := self._exactly(flat, soft=False):
            return exact.labels(1, None)[0]
        if (labels := cut.solve(flat)) is not None:
            return labels
        dual = trws.start(flat)
        for _ in range(SOLVER_SWEEPS // 2):  # each ascent is a sweep forwards and one backwards
            trws.ascend(flat, self._graph.links, dual)
        return trws.decode(flat, self._graph.links, dual)
