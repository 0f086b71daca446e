"""Hands the protocol's operations to the kernels, in tiles and on threads.

Tiles and the order of sums depend on shapes alone, so any number of threads gives the same bits.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..families import Array
from ..layout import Layout, Theta
from ..protocol import Backend, Buffers, Conditional, Head, Noise, Step
from . import conditional, density, network

_TILE_ROWS = 384  # predicted rows whose values and gradients, for a batch, stay in the cache
_SHARD_WORK = 1 << 18  # the least parameters × points that repay waking a thread
_PRODUCT_WORK = 6  # what a predicted row's matrix products add, in parameters
_MOST_SHARDS = 8


class Tile(NamedTuple):
    """Neighbouring nodes, and the rows of the output layer that feed them."""

    nodes: Array
    rows: slice


def _cut(start: int, stop: int, n_parts: int) -> list[slice]:
    n_parts = max(1, min(n_parts, stop - start))
    edges = (start + (stop - start) * i // n_parts for i in range(n_parts + 1))
    return [slice(a, b) for a, b in itertools.pairwise(edges)]


def _shards(n_items: int, work: int) -> list[slice]:
    """Split items into pieces for the threads, a power of two of them."""
    most = max(1, min(work // _SHARD_WORK, _MOST_SHARDS))
    return _cut(0, n_items, 1 << most.bit_length() - 1)


@lru_cache(maxsize=64)
def _tiles(layout: Layout, n_points: int) -> list[list[Tile]]:
    """Split all the nodes into shards, and each shard into tiles."""
    first = layout.first_predicted.tolist()
    work = (layout.n_parameters + _PRODUCT_WORK * first[-1]) * n_points
    return [
        [
            Tile(np.arange(part.start, part.stop), slice(first[part.start], first[part.stop]))
            for part in _cut(a, b, (first[b] - first[a]) // _TILE_ROWS)
        ]
        for a, b in ((s.start, s.stop) for s in _shards(len(layout.nodes), work))
    ]


def _as_groups(array: Array, shared: bool) -> Array:
    """View (..., n, M) as the kernels walk it: lanes run over M, or over n where M is 1."""
    return array if shared else array.reshape(*array.shape[:-2], 1, array.shape[-2])


class CpuBackend(Backend):
    """Numba kernels, with the BLAS for matrix products."""

    name = "cpu"

    def _density(
        self, layout: Layout, theta: Theta, y: Array, nodes: Array, row_weights: Array, out: Theta
    ) -> Array:
        shared = y.shape[2] != 1
        result = np.empty((len(nodes), *y.shape[1:]), y.dtype)
        points, grouped = _as_groups(y, shared), _as_groups(result, shared)

        def run(part: slice) -> None:
            work = density.Work(nodes[part], shared, 0, row_weights)
            density.density(layout.tables, theta, points, work, grouped[part], out)

        size = layout.n_parameters * len(nodes) // len(layout.nodes) * y[0].size
        self.map(run, _shards(len(nodes), size))
        return result

    def log_prob(
        self, layout: Layout, theta: Theta, y: Array, nodes: Sequence[int] | None = None
    ) -> Array:
        nothing = np.empty((0, 0), y.dtype)
        no_gradient = Theta(nothing.ravel(), nothing, nothing)
        chosen = np.arange(len(layout.nodes)) if nodes is None else np.array(nodes)
        return self._density(layout, theta, y, chosen, nothing.ravel(), no_gradient)

    def log_prob_grad(
        self, layout: Layout, theta: Theta, y: Array, row_weights: Array
    ) -> tuple[Array, Theta]:
        nodes, out = np.arange(len(layout.nodes)), Theta(*map(np.empty_like, theta))
        return self._density(layout, theta, y[..., None], nodes, row_weights, out)[..., 0], out

    def condition(self, layout: Layout, theta: Theta, y: Array, output: int) -> Conditional:
        index, shared = layout.node_of[output], y.shape[2] != 1
        node = layout.nodes[index]
        j = len(node.parents) + node.outputs.index(output)
        out = np.empty((3, layout.n_kernels, *y.shape[1:]), y.dtype)
        grouped = Conditional(*_as_groups(out, shared))
        conditional.condition(
            layout.tables, theta, _as_groups(y, shared), shared, index, j, grouped
        )
        return Conditional(*out)

    def sample(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        noise: Noise,
        nodes: range,
        log_prob: Array | None = None,
    ) -> None:
        shared = y.shape[2] != 1
        if not shared:
            noise = Noise(*(_as_groups(np.broadcast_to(a, y.shape).copy(), shared) for a in noise))
        y, terms = (_as_groups(a, shared) for a in (y, y[:0] if log_prob is None else log_prob))
        conditional.sample(layout.tables, theta, y, shared, (nodes.start, nodes.stop), noise, terms)

    def head(self, layout: Layout, head: Head, y: Array, row_weights: Array, out: Head) -> float:
        # Each tile is multiplied out, differentiated and multiplied back while it is in the
        # cache, so the whole (parameters × batch) array never exists.
        shards, points = _tiles(layout, y.shape[1]), y[:, None]
        log_prob = np.empty((len(layout.nodes), 1, y.shape[1]), y.dtype)

        def run(tiles: list[Tile]) -> Array:
            hidden_gradient = out.hidden if tiles is shards[0] else np.empty_like(out.hidden)
            for tile in tiles:
                weights = head.weights[tile.rows]
                theta = Theta(head.bias, weights @ head.hidden, head.offset)
                gradient = Theta(out.bias, np.empty_like(theta.predicted), out.offset)
                work = density.Work(tile.nodes, False, tile.rows.start, row_weights)
                result = log_prob[tile.nodes[0] :]
                density.density(layout.tables, theta, points, work, result, gradient)
                np.matmul(gradient.predicted, head.hidden.T, out=out.weights[tile.rows])
                if tile is tiles[0]:
                    np.matmul(weights.T, gradient.predicted, out=hidden_gradient)
                else:
                    hidden_gradient += weights.T @ gradient.predicted
            return hidden_gradient

        for hidden_gradient in self.map(run, shards)[1:]:
            np.add(out.hidden, hidden_gradient, out=out.hidden)
        return float((log_prob @ row_weights).sum())

    def activate(
        self, z: Array, bias: Array, keep: Array | None, residual: Array | None, out: Array
    ) -> None:
        absent = z[:0]
        keep, residual = (absent if part is None else part for part in (keep, residual))
        network.activate(z, bias, keep, residual, out)

    def activate_backward(self, slope: Array, upstream: Array, bias_gradient: Array) -> None:
        network.activate_backward(slope, upstream, bias_gradient)

    def update(self, buffers: Buffers, segments: Array, step: Step) -> bool:
        size = len(buffers.gradient)
        parts = _shards(size, size)
        squares = self.map(lambda part: network.sum_of_squares(buffers.gradient[part]), parts)
        if not math.isfinite(norm := math.sqrt(sum(squares))):
            return False
        clip = step.max_norm / max(norm, step.max_norm)
        self.map(lambda p: network.update(buffers, segments, step, clip, (p.start, p.stop)), parts)
        return True
