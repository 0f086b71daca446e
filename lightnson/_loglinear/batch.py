"""Several feature graphs as one graph: its energies from the weights, and the gradient back."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from lightnson._factor_graphs.compiled import Compiled, starts
from lightnson._factor_graphs.factors import Block
from lightnson._factor_graphs.forms import Spring
from lightnson._factor_graphs.kernels.flat import (
    AXIS_LENGTH,
    HEADER_LENGTH,
    OFFSET,
    STIFFNESS,
    Flat,
)
from lightnson._learning.loss import Joined, Truth, cut_into_batches
from lightnson._learning.objective import Weights
from lightnson.backends.arrays import Array

from .graph import Factors, FeatureGraph
from .weights import energies

_STATES_PER_VARIABLE = 64  # a graph with more fills a batch as more variables would
_MOST_JOINED_CELLS = 1 << 12  # larger features are not worth a copy to save a call


def _merged(blocks: Iterable[Factors]) -> list[Factors]:
    """Join the blocks that have the very same features, and the small ones that are alike."""
    groups: dict[object, list[Factors]] = {}
    for i, block in enumerate(blocks):
        key: object = i
        if isinstance(block.features, Spring):
            key = block.features
        elif len(block.features) < len(block.scopes):
            key = "same", id(block.features)
        elif block.features.size <= _MOST_JOINED_CELLS:
            key = "small"
        groups.setdefault((block.name, block.shape, key), []).append(block)
    merged = []
    for first, *others in groups.values():
        features = first.features
        if others and not isinstance(features, Spring) and len(features) == len(first.scopes):
            features = np.concatenate([features, *(block.features for block in others)])
        scopes = np.concatenate([first.scopes, *(block.scopes for block in others)])
        merged.append(first._replace(scopes=scopes, features=features))
    return merged


def _spring_places(spring: Spring) -> Array:
    """Return where its offsets and its stiffnesses lie among its values, (2, axes)."""
    records = HEADER_LENGTH + AXIS_LENGTH * np.arange(len(spring.shape))
    return records + np.array([[OFFSET], [STIFFNESS]])


class FeatureBatch(Joined):
    """Some of the graphs, as one.

    Attributes:
        blocks: Their factors.
    """

    def __init__(self, indices: Sequence[int], everyone: Sequence[FeatureGraph]) -> None:
        graphs = [everyone[i] for i in indices]
        first = starts([len(graph._n_states) for graph in graphs])
        self.blocks = _merged(
            block._replace(scopes=block.scopes + v)
            for graph, v in zip(graphs, first[:-1], strict=True)
            for block in graph._blocks
        )
        joint = [block for block in self.blocks if len(block.shape) > 1]
        blank = []
        for _, scopes, shape, features in joint:
            tables = features if isinstance(features, Spring) else np.zeros(features.shape[:2])
            blank.append(Block(scopes, shape, tables, None))
        flat = Compiled(np.concatenate([graph._n_states for graph in graphs]), blank).flat
        # Where each block begins: in `values` if it is joint, and else each factor in `unary`.
        in_values = iter(flat.start[starts([len(block.scopes) for block in joint])[:-1]])
        self._starts = [
            next(in_values) if len(block.shape) > 1 else flat.first_state[block.scopes]
            for block in self.blocks
        ]
        super().__init__(indices, first, flat)

    def _places(self) -> Iterator[tuple[Factors, Array | slice]]:
        """Yield each block with its places in `values` or in `unary`."""
        for block, start in zip(self.blocks, self._starts, strict=True):
            if isinstance(block.features, Spring):
                yield block, start + _spring_places(block.features)
            elif len(block.shape) > 1:
                yield block, slice(start, start + math.prod(block.features.shape[:2]))
            else:
                yield block, start + np.arange(block.shape[0])

    def with_weights(self, weights: Weights) -> Flat:
        """Return the graph with the energies that these weights give."""
        flat = self.flat._replace(unary=self.flat.unary.copy(), values=self.flat.values.copy())
        for block, places in self._places():
            own = weights[block.name]
            if isinstance(block.features, Spring):
                flat.values[places] = own
            elif isinstance(places, slice):
                flat.values[places] = energies(block, own).ravel()
            else:
                tables = np.broadcast_to(energies(block, own), places.shape)
                np.add.at(flat.unary, places.ravel(), tables.ravel())
        return flat

    def gradient(self, weights: Weights, truth: Truth) -> tuple[float, dict[str, Array]]:
        """Return the batch's summed loss, and its gradient."""
        terms, states, values = self.loss(self.with_weights(weights), truth)
        out: dict[str, Array] = {}
        for block, places in self._places():
            found = (values if len(block.shape) > 1 else states)[places]
            if not isinstance(block.features, Spring):
                rows = block.features.reshape(-1, block.features.shape[2])
                by_cell = found.reshape(-1, len(rows)).sum(axis=0)  # over those that share them
                found = (by_cell @ rows)[None, :, None]
            out[block.name] = out.get(block.name, 0) + found
        return float(terms @ truth.importance), out

    def split(self, values: Array) -> list[Array]:
        """Split values (V,) by example."""
        return np.split(values, self.first[1:-1])

    def split_states(self, values: Array) -> list[list[Array]]:
        """Split values like `Flat.unary` by example, and by variable."""
        parts = np.split(values, self.flat.first_state[1:-1])
        return [parts[start:stop] for start, stop in itertools.pairwise(self.first)]


def make_batches(
    graphs: Sequence[FeatureGraph], order: Iterable[int], size: int
) -> Iterator[FeatureBatch]:
    """Group the graphs that are not empty, in this order, into about `size` variables."""
    indices = [i for i in order if len(graphs[i]._n_states)]
    shares = [
        max(len(graphs[i]._n_states), graphs[i]._n_states.sum() / _STATES_PER_VARIABLE) / size
        for i in indices
    ]
    return (FeatureBatch(part, graphs) for part in cut_into_batches(indices, shares))
