"""A log-linear model: the energies of a batch of graphs, its answers, and what is saved."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightnson._base.limits import ENERGY
from lightnson._factor_graphs.compiled import Compiled, starts
from lightnson._factor_graphs.factors import Block, Spring
from lightnson._factor_graphs.kernels.flat import (
    AXIS_LENGTH,
    HEADER_LENGTH,
    OFFSET,
    STIFFNESS,
    Flat,
    allowed_states,
)
from lightnson._files.archive import checked_arrays
from lightnson._files.records import parse, require
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .loglinear_graph import Factors, FeatureGraph, Role, energies
from .model import Asked, FittedModel
from .objective import Joined, Truth, Weights, cut_into_batches
from .optimizers import LBFGS_BATCH, FitReport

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

    def allowed(self, known: Sequence[Array]) -> Array:
        """Return the allowed states, given every example's states with -1 for the unknown ones."""
        return allowed_states(self.join(known), self.flat.first_state)

    def split_states(self, probabilities: Array) -> list[list[Array]]:
        """Split marginals like `Flat.unary` by example, and by variable."""
        parts = np.split(probabilities, self.flat.first_state[1:-1])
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


@dataclass(frozen=True, eq=False)
class LinearModel(FittedModel[FeatureBatch]):
    """A fitted log-linear model: each name's role, and its weights."""

    _BATCH = LBFGS_BATCH
    roles: dict[str, Role]
    weights: dict[str, Array]

    def _batches(
        self, examples: Sequence[FeatureGraph], indices: Iterable[int], size: int
    ) -> Iterator[FeatureBatch]:
        return make_batches(examples, indices, size)

    def _flat(self, backend: Backend, batch: FeatureBatch) -> Flat:
        flat = batch.with_weights(self.weights)
        largest = abs(flat.values).max(initial=0, where=flat.values != batch.flat.values)
        if not (abs(flat.unary).max() <= ENERGY and largest <= ENERGY):
            raise ValueError(f"the energies overflow among X{batch.indices[:8]}")
        return flat

    def ranked(self, asked: Asked, n: int, latent: Array) -> list[list[tuple[Array, float]]]:
        """Return each graph's n most probable labelings, with the `latent` variables summed out."""

        def is_latent(n_variables: int) -> Array:
            return np.isin(np.arange(n_variables), latent)

        def labels(batch: FeatureBatch) -> Array:
            first = batch.flat.first_state
            sizes = np.diff(first)
            states = np.arange(first[-1]) - np.repeat(first[:-1], sizes)
            return states * np.repeat(~is_latent(batch.n_variables), sizes)

        return [
            [(np.where(is_latent(len(y)), -1, y), p) for y, p in pairs]
            for pairs in self._ranked(asked, n, labels)
        ]

    def pack(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the model's header and arrays."""
        arrays = {f"weights{i}": self.weights[name] for i, name in enumerate(self.roles)}
        return {"roles": self.roles} | self.report._asdict(), arrays

    @classmethod
    def unpack(cls, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> "LinearModel":
        """Undo `pack`, and check all that the kernels rely on."""
        roles = parse(dict[str, Role], header, "roles")
        shapes = {f"weights{i}": role.shape for i, role in enumerate(roles.values())}
        checked = checked_arrays(arrays, shapes, np.float64)
        weights = {name: checked[key] for name, key in zip(roles, shapes, strict=True)}
        for name, role in roles.items():
            require(np.abs(weights[name]).max(initial=0) <= ENERGY, "its weights are too large")
            require(not role.is_spring or (weights[name][1] >= 0).all(), "a stiffness is negative")
        return cls(FitReport.read(header), roles, weights)
