"""Turn blocks of factors into the flat arrays that the kernels read."""

import bisect
import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from lightnson._base import checks
from lightnson._base.limits import refuse_large
from lightnson.backends.arrays import Array

from .factors import Block, Potts, Spring, TruncatedLinear
from .kernels import beliefs
from .kernels.flat import (
    DISTANCE,
    POTTS,
    TABLE,
    Flat,
    Links,
    clamped,
    link,
    table,
)


def _distance_values(power: int, cap: float, axes: Array) -> Array:
    """Return a DISTANCE's values. A row of `axes` is a size, offset, stiffness and cyclic flag."""
    return np.concatenate([[power, cap, len(axes)], np.ravel(axes)], dtype=np.float64)


def _values(block: Block) -> tuple[int, Array]:
    """Return a block's kind, and its part of `Flat.values`."""
    form = block.energies
    if isinstance(form, np.ndarray):
        return TABLE, form.ravel()
    if isinstance(form, Potts):
        return POTTS, np.array([form.weight], np.float64)
    if isinstance(form, Spring):
        cyclic = np.isin(range(len(form.shape)), form.cyclic)
        axes = np.column_stack([form.shape, form.offset, form.stiffness, cyclic])
        return DISTANCE, _distance_values(2, math.inf, axes)
    power = 1 if isinstance(form, TruncatedLinear) else 2
    axes = np.array([[block.shape[0], 0, form.weight, 0]], np.float64)
    return DISTANCE, _distance_values(power, float(form.cap), axes)


def _offsets(block: Block) -> Array:
    """Return where each factor begins in its block's values. Those that share them all have 0."""
    own_tables = isinstance(block.energies, np.ndarray) and len(block.energies) > 1
    stride = math.prod(block.shape) if own_tables else 0
    return np.arange(len(block.scopes)) * stride


def _weighted(block: Block) -> Array:
    """Return a block's tables with their weights applied, (m, cells)."""
    tables = np.broadcast_to(block.energies, (len(block.scopes), block.energies.shape[1]))
    if block.weights is None:
        return tables
    weights = block.weights[:, None]
    return np.where(weights > 0, tables, 0) * weights  # so that 0 · inf is 0


def _unary(first_state: Array, blocks: Sequence[Block]) -> Array:
    """Return `Flat.unary`: the sum of these blocks of factors over one variable each."""
    if len(blocks) == 1 and blocks[0].weights is None:
        scopes, _, tables, _ = blocks[0]
        if tables.size == first_state[-1] and np.array_equal(scopes[:, 0], np.arange(len(tables))):
            return tables.ravel()  # an image's is too large to copy
    unary = np.zeros(first_state[-1])
    for block in blocks:
        places = first_state[block.scopes] + np.arange(block.shape[0])
        np.add.at(unary, places, _weighted(block))
    return unary


def starts(sizes: ArrayLike) -> Array:
    """Return where parts of these sizes begin when they are joined, and where the last ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def _joined(arrays: Sequence[Array], dtype: type) -> Array:
    """Concatenate any number of arrays. A single one is not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate([np.empty(0, dtype), *arrays])


class Linked:
    """A graph in the kernels' form, with what inference needs to know of its structure.

    Attributes:
        flat: Its factors.
        n_states: The number of states of each variable.
        constant: The energy of the factors that have no variable.
    """

    def __init__(self, flat: Flat, constant: float = 0.0) -> None:
        self.flat = flat
        self.n_states = np.diff(flat.first_state)
        self.constant = constant

    @cached_property
    def links(self) -> Links:
        """The graph as the variables see it."""
        return link(self.flat)

    @cached_property
    def forest(self) -> beliefs.Forest | None:
        """An order for exact passes, or None if the graph has a loop."""
        n_factors = len(self.flat.kind)
        # A factor of k variables makes k - 1 joins, and a forest has fewer joins than variables.
        n_joins = len(self.flat.variable) - n_factors
        if n_joins >= max(len(self.n_states), 1):
            return None
        forest = beliefs.find_forest(self.flat, self.links)
        return forest if len(forest.factors) == n_factors else None

    def given(self, evidence: Array | None) -> Flat:
        """Return the graph in which all that contradicts the evidence is forbidden."""
        return self.flat if evidence is None else clamped(self.flat, evidence)


class Compiled(Linked):
    """A graph's factors in the kernels' form. Adding a factor to the graph makes it obsolete.

    The factors of one variable are summed in `flat.unary`, so only the joint ones, of two or more,
    are factors there.

    Attributes:
        blocks: The factors as the user added them.
    """

    def __init__(self, n_states: Array, blocks: Sequence[Block]) -> None:
        self.blocks = list(blocks)
        first_state = starts(n_states)
        joint = [b for b in blocks if len(b.shape) > 1]
        described = [_values(block) for block in joint]
        kinds = np.array([kind for kind, _ in described], np.int8)
        values = [part for _, part in described]
        counts = [len(block.scopes) for block in joint]
        block_firsts = starts([len(part) for part in values])[:-1]
        firsts = [start + _offsets(b) for start, b in zip(block_firsts, joint, strict=True)]
        weights = [np.ones(len(b.scopes)) if b.weights is None else b.weights for b in joint]
        flat = Flat(
            first_state=first_state,
            unary=_unary(first_state, [block for block in blocks if len(block.shape) == 1]),
            first_slot=starts(np.repeat([len(block.shape) for block in joint], counts)),
            variable=_joined([block.scopes.ravel() for block in joint], np.int64),
            kind=np.repeat(kinds, counts),
            start=_joined(firsts, np.int64),
            weight=_joined(weights, np.float64),
            values=_joined(values, np.float64),
        )
        super().__init__(flat, math.fsum(_weighted(b).sum() for b in blocks if not b.shape))

    @cached_property
    def _ends(self) -> tuple[list[int], list[int]]:
        """The number of factors, and of joint factors, up to the end of each block."""
        counts = [len(block.scopes) for block in self.blocks]
        joint = [len(block.scopes) if len(block.shape) > 1 else 0 for block in self.blocks]
        return list(itertools.accumulate(counts)), list(itertools.accumulate(joint))

    @property
    def n_factors(self) -> int:
        """The number of factors of every order."""
        return self._ends[0][-1] if self.blocks else 0

    def locate(self, i: int) -> tuple[Array, int]:
        """Return the scope of the user's factor i, and its place in `flat` if it has one."""
        ends, joint_ends = self._ends
        block = bisect.bisect_right(ends, i)
        from_end = i - ends[block]  # negative
        return self.blocks[block].scopes[from_end], joint_ends[block] + from_end

    def locate_checked(self, i: int) -> tuple[Array, int]:
        """Return what `locate` does, if there is such a factor and its table would fit."""
        if not (checks.is_integer(i) and 0 <= i < self.n_factors):
            raise IndexError(f"there is no factor {i!r}: the graph has {self.n_factors}")
        scope, f = self.locate(i)
        refuse_large(f"factor {i}'s marginal or table", math.prod(self.n_states[scope].tolist()))
        return scope, f

    def table(self, i: int) -> Array:
        """Return the energies of the user's factor i, with its weight applied."""
        scope, f = self.locate(i)
        if len(scope) > 1:
            return table(self.flat, f)
        number = bisect.bisect_right(self._ends[0], i)
        block = self.blocks[number]
        row = [i - self._ends[0][number]]
        energies = block.energies[row if len(block.energies) > 1 else [0]]
        weights = None if block.weights is None else block.weights[row]
        alone = Block(scope[None], block.shape, energies, weights)
        return _weighted(alone).reshape(block.shape).copy()
