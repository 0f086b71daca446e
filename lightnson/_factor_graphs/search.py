"""Good labelings of a graph that is too wide for exact inference, and bounds on the best."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from lightnson.backends.arrays import Array

from . import ordering
from .elimination import JunctionTree
from .kernels import cut, labelings, trws
from .kernels.constraints import Infeasible, certain_states, feasible, find_labels, narrowed
from .kernels.flat import Flat, Links, energy, restricted
from .mini_buckets import FULL, QUICK, MiniBuckets, Wide
from .ordering import arrange

_DECODE_EVERY = 10  # sweeps of TRW-S
_STALL = 1e-3  # the share of the gap that the bound must gain between two decodings
# Labels are proved optimal if their energy exceeds the bound by no more than rounding explains.
_ABSOLUTE_ROUNDING = 1e-9
_RELATIVE_ROUNDING = 1e-13
_FIRST_TEMPERATURE = 3  # of annealing, as a multiple of the gap per variable

_QUICK_MESSAGES = 2e6  # in the sweeps of a quick search
_QUICK_SWEEPS = 2, 300
_DOUBT_SHARES = np.geomspace(1e-6, 1, 13)  # of the gap: a state with a smaller margin is in doubt
_DOUBT_CELLS = 1 << 24
_BEAM_WORK = 2e9  # the beam's width times the square of the variables
_BEAM_WIDTHS = 8, 4096
_PATCH_CELLS = 1 << 22  # of the exact inference on a part of the graph
_PATCH_WORK = 2e9  # cells in all parts together
_CELLS_PER_FACTOR = 1_000  # what planning a part costs, for each factor and variable of the graph
_PATIENCE = 20  # times that each variable is in a part with no gain, on average


class Best(NamedTuple):
    """The best labels so far, and a lower bound on any labeling's energy."""

    labels: Array
    energy: float
    bound: float

    @property
    def rounding(self) -> float:
        """The gap that rounding explains."""
        return _ABSOLUTE_ROUNDING + _RELATIVE_ROUNDING * abs(self.bound)

    @property
    def proved(self) -> bool:
        """Whether the labels are optimal."""
        return self.energy - self.bound <= self.rounding

    def offered(self, flat: Flat, labels: Array) -> "Best":
        """Return the better of this and some labels."""
        found = energy(flat, labels)
        return self._replace(labels=labels.copy(), energy=found) if found < self.energy else self


def by_messages(flat: Flat, links: Links, dual: trws.Dual, sweeps: int) -> tuple[Best, int]:
    """Run TRW-S until its bound stalls. Also return the sweeps that are left."""
    best = None
    bound = -math.inf
    while True:
        before = bound
        for _ in range(min(_DECODE_EVERY, sweeps)):
            bound = max(bound, feasible(trws.ascend(flat, links, dual)))
            sweeps -= 1
        labels = trws.decode(flat, links, dual)
        labelings.improve(flat, links, labels)
        best = (best or Best(labels, math.inf, bound))._replace(bound=bound).offered(flat, labels)
        least_gain = _STALL * (best.energy - bound) if best.energy < math.inf else best.rounding
        if bound - before <= least_gain or not sweeps or best.proved:
            return best, sweeps


def made_feasible(flat: Flat, links: Links, best: Best) -> Best:
    """Return feasible labels near these, if these are not and any can be found."""
    if best.energy < math.inf:
        return best
    costs = flat.unary.copy()
    costs[flat.first_state[:-1] + best.labels] = -math.inf
    labels = find_labels(flat, links, costs)
    if labels is None:
        return best
    labelings.improve(flat, links, labels)
    return best.offered(flat, labels)


def annealed(flat: Flat, links: Links, best: Best, sweeps: int) -> Best:
    """Improve by simulated annealing. The wider the gap to the bound, the hotter it starts."""
    labels = best.labels.copy()
    gap = (best.energy - best.bound) / len(labels) if best.energy < math.inf else 1
    temperatures = np.linspace(_FIRST_TEMPERATURE * gap, 0, sweeps, endpoint=False)
    rng = np.random.default_rng(0)  # so that `map` always gives the same answer
    for _ in labelings.gibbs(flat, links, labels, temperatures, rng):
        best = best.offered(flat, labels)
    labels = best.labels.copy()
    labelings.improve(flat, links, labels)
    return best.offered(flat, labels)


def expanded(flat: Flat, best: Best, most_cycles: int) -> Best:
    """Let each state in turn take over where a graph cut says that it should (alpha-expansion).

    It ends when no state gains anything.
    """
    n_states = int(flat.first_state[1])
    idle = 0
    for turn in range(most_cycles * n_states):
        before = best.energy
        labels = cut.expand(flat, best.labels, turn % n_states)
        best = best if labels is None else best.offered(flat, labels)
        idle = 1 if best.energy < before - best.rounding else idle + 1
        if idle >= n_states and turn + 1 >= n_states:
            break
    return best


def _by_doubts(wide: Wide, links: Links, margins: Array, best: Best) -> Best:
    """Solve exactly among the states that TRW-S leaves in doubt, with ever more of them.

    Where its bound is tight, only ties keep it from the best labels, and this settles them.
    """
    budget = min(ordering.BYTES_PER_CELL * _DOUBT_CELLS, wide.memory)
    gap = min(best.energy - best.bound, margins.max(initial=0, where=margins < math.inf))
    for share in _DOUBT_SHARES:
        try:
            flat = narrowed(restricted(wide.flat, margins <= share * gap), links)
            fixed = certain_states(flat)
        except Infeasible:
            continue
        order, memory, _ = ordering.plan(flat, np.flatnonzero(fixed < 0), budget, budget, False)
        if order is None or memory > budget:
            break
        tree = JunctionTree(flat, arrange(flat, order), fixed, soft=False)
        best = best.offered(wide.flat, tree.labels(1, None)[0])
        if best.proved:
            break
    return best


def _by_beam(flat: Flat, guide: MiniBuckets, best: Best) -> Best:
    """Keep the partial labelings of least bound. Those that are dropped bound the optimum."""
    width = int(np.clip(_BEAM_WORK / len(guide.fixed) ** 2, *_BEAM_WIDTHS))
    labels = guide.blank_labels(1)
    bounds = np.array([guide.minimum])
    dropped = math.inf
    for v, start, stop in guide.steps():
        bounds = (bounds + guide.rises(start, stop, labels)).ravel()
        kept = np.flatnonzero(bounds < best.energy)
        if len(kept) > width:
            kept = kept[np.argpartition(bounds[kept], width)]
            dropped = min(dropped, bounds[kept[width]])
            kept = kept[:width]
        states, parents = np.divmod(kept, labels.shape[1])
        labels, bounds = labels.take(parents, axis=1), bounds[kept]
        labels[v] = states
    if len(bounds):
        best = best.offered(flat, labels[:, bounds.argmin()].astype(np.int64))
    return best._replace(bound=max(best.bound, feasible(min(dropped, best.energy))))


def _by_patches(wide: Wide, best: Best) -> Best:
    """Solve the neighbourhood of one variable after another exactly, given all the others."""
    flat = wide.flat
    free = np.flatnonzero(wide.fixed < 0)
    graph = ordering.adjacency(flat, free)
    budget = min(ordering.BYTES_PER_CELL * _PATCH_CELLS, wide.memory)
    rng = np.random.default_rng(0)
    size = 32.0  # variables in a part; it grows while the parts fit the budget
    work = 0.0
    idle = 0.0
    while work < _PATCH_WORK and idle < _PATIENCE and not best.proved:
        near = csgraph.breadth_first_order(
            graph, rng.integers(len(free)), return_predecessors=False
        )
        near = free[near[: math.ceil(size)]]
        order, memory, cells = ordering.plan(flat, near, budget, budget, search=False)
        work += _CELLS_PER_FACTOR * (len(flat.kind) + len(near))
        if order is None or memory > budget:
            size *= 0.85
            idle += size < 1
            continue
        fixed = best.labels.copy()
        fixed[near] = -1
        tree = JunctionTree(flat, arrange(flat, order), fixed, soft=False)
        before = best.energy
        best = best.offered(flat, tree.labels(1, None)[0])
        idle = 0 if best.energy < before - best.rounding else idle + len(near) / len(free)
        size = min(size * 1.1, len(free))
        work += cells
    return best


def searched(wide: Wide, links: Links, margins: Array, best: Best) -> Best:
    """Search on from TRW-S's margins, from mini-buckets' bounds, and then in parts of the graph."""
    best = _by_doubts(wide, links, margins, best)
    for most_cells, _ in QUICK, FULL:
        if not best.proved:
            best = _by_beam(wide.flat, wide.guide(most_cells, soft=False), best)
    return _by_patches(wide, best) if best.energy < math.inf else best


def quickly(wide: Wide, links: Links) -> Best:
    """Return a good labeling, in about the time of a quick estimate."""
    flat = wide.flat
    sweeps = int(np.clip(_QUICK_MESSAGES / max(len(flat.variable), 1), *_QUICK_SWEEPS))
    best, _ = by_messages(flat, links, trws.start(flat), min(sweeps, _DECODE_EVERY))
    best = made_feasible(flat, links, best)
    if not best.proved:
        best = annealed(flat, links, best, sweeps)
        best = _by_beam(flat, wide.guide(QUICK[0], soft=False), best)
    return best
