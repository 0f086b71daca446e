"""The memory in which a graph's buckets are worked through."""

import numpy as np

from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .kernels import buckets
from .kernels.buckets import Buckets
from .kernels.flat import Flat

_CELLS_PER_CALL = 1 << 24  # between two chances for Ctrl-C
_FORWARDS = np.empty(0)


class Elimination:
    """A plan's tables, with the energies in place and the messages yet to be sent.

    Attributes:
        memory: All the tables.
        own: Where the buckets' own tables lie. A variable's first has its energies.
        own_states: For each cell there, its state's place in `Flat.unary`.
        known: The places of the fixed states in `Flat.unary`.
        constant: The energy that depends on those alone.
    """

    def __init__(self, flat: Flat, plan: Buckets, fixed: Array) -> None:
        self.plan = plan
        n_factors = len(flat.kind)
        own_starts = plan.start[n_factors : n_factors + len(plan.own) + 1]
        cells = np.diff(own_starts)
        bucket = np.repeat(np.arange(len(plan.own)), cells)
        self.own = slice(own_starts[0], own_starts[-1])
        within = np.arange(own_starts[0], own_starts[-1]) - own_starts[bucket]
        states = within // (cells // plan.sizes[plan.own])[bucket]
        self.own_states = flat.first_state[plan.own[bucket]] + states
        is_first = np.diff(plan.own, prepend=-1) != 0

        self.memory = np.empty(plan.start[-1])
        buckets.write_factors(flat, fixed, plan.start, self.memory)
        self.memory[self.own] = np.where(is_first[bucket], flat.unary[self.own_states], 0)
        self.known = (flat.first_state[:-1] + fixed)[fixed >= 0]
        constants = plan.start[np.flatnonzero(np.diff(plan.first_axis[: n_factors + 1]) == 0)]
        self.constant = float(flat.unary[self.known].sum() + self.memory[constants].sum())
        self._walk = buckets.make_walk(plan)
        self._message_cells = buckets.message_cells(plan)

    def visit(self, chosen: Array, weights: Array, marginals: Array = _FORWARDS) -> Array:
        """Visit some buckets as `buckets.visit` does, and return their messages' least entries."""
        call = np.cumsum(self._message_cells[chosen]) // _CELLS_PER_CALL
        ends = np.flatnonzero(np.diff(call)) + 1
        floors = []
        for part in np.split(chosen, ends):
            threads.checkpoint()
            floors.append(
                buckets.visit(self.plan, part, weights, self.memory, marginals, self._walk)
            )
        return np.concatenate(floors)
