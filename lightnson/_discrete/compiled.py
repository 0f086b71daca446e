"""Turn blocks of factors into the flat arrays that the kernels read."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.discrete import beliefs
from lightnson.backends.discrete.flat import DISTANCE, POTTS, TABLE, Flat, Links, link, table

from .factors import Block
from .forms import Potts, Spring, TruncatedLinear


def _values(block: Block) -> tuple[int, Array]:
    """Return a block's kind, and its stretch of `Flat.values`."""
    form = block.energies
    if isinstance(form, np.ndarray):
        return TABLE, form.ravel()
    if isinstance(form, Potts):
        return POTTS, np.array([form.weight], np.float64)
    if isinstance(form, Spring):
        cyclic = np.isin(range(len(form.shape)), form.cyclic)
        axes = np.column_stack([form.shape, form.offset, form.stiffness, cyclic])
        return DISTANCE, np.concatenate([[2, math.inf, len(axes)], axes.ravel()])
    power = 1 if isinstance(form, TruncatedLinear) else 2
    return DISTANCE, np.array([power, form.cap, 1, block.shape[0], 0, form.weight, 0], np.float64)


def _offsets(block: Block) -> Array:
    """Return where each factor begins in its block's values. Those that share them all have 0."""
    own = isinstance(block.energies, np.ndarray) and len(block.energies) > 1
    return np.arange(len(block.scopes)) * (math.prod(block.shape) if own else 0)


def _weighted(block: Block) -> Array:
    """Return a block's tables with their weights applied, (m, cells)."""
    tables = np.broadcast_to(block.energies, (len(block.scopes), block.energies.shape[1]))
    if block.weights is None:
        return tables
    return np.where(block.weights[:, None] > 0, tables, 0) * block.weights[:, None]


def _unary(first_state: Array, blocks: Sequence[Block]) -> Array:
    if len(blocks) == 1 and blocks[0].weights is None:
        scopes, _, tables, _ = blocks[0]
        if tables.size == first_state[-1] and np.array_equal(scopes[:, 0], np.arange(len(tables))):
            return tables.ravel()  # an image's is too large to copy
    unary = np.zeros(first_state[-1])
    for block in blocks:
        places = first_state[block.scopes] + np.arange(block.shape[0])
        np.add.at(unary, places, _weighted(block))
    return unary


def _starts(sizes: Array) -> Array:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def _joined(arrays: Sequence[Array], dtype: type) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate([np.empty(0, dtype), *arrays])


class Compiled:
    """A graph's factors at one moment."""

    def __init__(self, n_states: Array, blocks: Sequence[Block]) -> None:
        self.n_states = n_states
        self.blocks = list(blocks)
        self.constant = math.fsum(_weighted(b).sum() for b in blocks if not b.shape)
        first_state = _starts(n_states)
        joint = [b for b in blocks if len(b.shape) > 1]
        described = [_values(block) for block in joint]
        values = [v for _, v in described]
        counts = [len(block.scopes) for block in joint]
        firsts = _starts([len(v) for v in values])[:-1]
        starts = [first + _offsets(block) for first, block in zip(firsts, joint, strict=True)]
        weights = [np.ones(len(b.scopes)) if b.weights is None else b.weights for b in joint]
        self.flat = Flat(
            first_state,
            _unary(first_state, [block for block in blocks if len(block.shape) == 1]),
            _starts(np.repeat([len(block.shape) for block in joint], counts)),
            _joined([block.scopes.ravel() for block in joint], np.int64),
            np.repeat(np.array([kind for kind, _ in described], np.int8), counts),
            _joined(starts, np.int64),
            _joined(weights, np.float64),
            _joined(values, np.float64),
        )

    @cached_property
    def links(self) -> Links:
        """The graph as the variables see it."""
        return link(self.flat)

    @cached_property
    def forest(self) -> beliefs.Forest | None:
        """An order for exact passes, or None if the graph has a loop."""
        n_factors = len(self.flat.kind)
        if len(self.flat.variable) - n_factors >= max(len(self.n_states), 1):
            return None
        forest = beliefs.find_forest(self.flat, self.links)
        return forest if len(forest.factors) == n_factors else None

    @cached_property
    def _ends(self) -> tuple[list[int], list[int]]:
        counts = [len(block.scopes) for block in self.blocks]
        joint = (m * (len(b.shape) > 1) for m, b in zip(counts, self.blocks, strict=True))
        return list(itertools.accumulate(counts)), list(itertools.accumulate(joint))

    @property
    def n_factors(self) -> int:
        """The number of factors of every order."""
        return self._ends[0][-1] if self.blocks else 0

    def locate(self, i: int) -> tuple[Array, int]:
        """Return the scope of the user's factor i, and its place in `flat` if it has one."""
        block = bisect.bisect_right(self._ends[0], i)
        from_end = i - self._ends[0][block]
        return self.blocks[block].scopes[from_end], self._ends[1][block] + from_end

    def tables(self) -> Iterator[Array]:
        """Yield the energies of each of the user's factors."""
        joint = (table(self.flat, f) for f in range(len(self.flat.kind)))
        for block in self.blocks:
            in_flat = len(block.shape) > 1
            yield from itertools.islice(joint, len(block.scopes)) if in_flat else _weighted(block)

    def given(self, evidence: Array | None) -> Flat:
        """Return the graph in which all that contradicts the evidence is forbidden."""
        return self.flat if evidence is None else clamped(self.flat, evidence)


def clamped(flat: Flat, labels: Array) -> Flat:
    """Forbid all other states of the variables whose label is not -1."""
    unary = np.where(np.repeat(labels >= 0, np.diff(flat.first_state)), math.inf, flat.unary)
    kept = (flat.first_state[:-1] + labels)[labels >= 0]
    unary[kept] = flat.unary[kept]
    return flat._replace(unary=unary)
