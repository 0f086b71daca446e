"""Hands the protocol's operations to the kernels, in tiles and on threads.

Tiles and the order of sums depend on shapes alone, so any number of threads gives the same bits.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.layout import Layout, Theta
from lightnson.backends.protocol import (
    Backend,
    Buffers,
    Conditional,
    Connection,
    Filter,
    Head,
    Noise,
    Step,
    Waves,
)

from . import conditional, convolution, density, network, periodic, products
from .head import Shard
from .head import head as head_kernel

_TILE_ROWS = 192  # predicted rows whose values and gradients, for a batch, stay in the cache
_SHARD_WORK = 1 << 17  # the least parameters × points that repay waking a thread
_PRODUCT_WORK = 6  # what a predicted row's matrix products add, in parameters
_MULTIPLICATIONS = 64  # that take as long as a parameter at a point
_MOST_SHARDS = 8


def _cut(start: int, stop: int, n_parts: int) -> list[slice]:
    n_parts = max(1, min(n_parts, stop - start))
    edges = (start + (stop - start) * i // n_parts for i in range(n_parts + 1))
    return [slice(a, b) for a, b in itertools.pairwise(edges)]


def _shards(n_items: int, work: int) -> list[slice]:
    """Split items into pieces for the threads, a power of two of them."""
    most = max(1, min(work // _SHARD_WORK, _MOST_SHARDS))
    return _cut(0, n_items, 1 << most.bit_length() - 1)


@lru_cache(maxsize=64)
def _tiles(layout: Layout, n_points: int) -> list[Array]:
    """Split all the nodes into shards, and each shard into `Shard.tiles`."""
    first = layout.first_predicted
    result = []
    work = (layout.n_parameters + _PRODUCT_WORK * int(first[-1])) * n_points
    for shard in _shards(len(layout.nodes), work):
        n_rows = first[shard.stop] - first[shard.start]
        tiles = _cut(shard.start, shard.stop, n_rows // _TILE_ROWS)
        nodes = [*(tile.start for tile in tiles), shard.stop]
        result.append(np.column_stack([nodes, first[nodes]]))
    return result


def _spans(n_places: int, multiplications: int) -> list[tuple[int, int]]:
    """Split a convolution's places into pieces for the threads."""
    parts = _shards(n_places, n_places * multiplications // _MULTIPLICATIONS)
    return [(part.start, part.stop) for part in parts]


def _in_c_order(matrix: Array) -> tuple[Array, bool]:
    """Return a matrix or its transpose, whichever has its rows together, and which it is."""
    return (matrix, False) if matrix.flags.c_contiguous else (np.ascontiguousarray(matrix.T), True)


def _as_groups(array: Array, shared: bool) -> Array:
    """View (..., n, M) as the kernels walk it: lanes run over M, or over n where M is 1."""
    return array if shared else array.reshape(*array.shape[:-2], 1, array.shape[-2])


def _embedded_inputs(features: Array, waves: Waves) -> Array:
    """Return the features that the waves read, batch last."""
    return np.ascontiguousarray(features.T[: len(waves.gain)])


class CpuBackend(Backend):
    """Numba kernels."""

    name = "cpu"

    def _density(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        nodes: Array,
        row_weights: Array,
        out: Theta,
        limits: Array | None,
    ) -> Array:
        shared = y.shape[2] != 1
        result = np.empty((len(nodes), *y.shape[1:]), y.dtype)
        points = _as_groups(y, shared)
        grouped = _as_groups(result, shared)
        tables = layout.tables_within(limits)

        def run(part: slice) -> None:
            work = density.DensityTask(nodes[part], shared, 0, row_weights)
            density.density(tables, theta, points, work, grouped[part], out)

        size = layout.n_parameters * len(nodes) // len(layout.nodes) * y[0].size
        self.map(run, _shards(len(nodes), size))
        return result

    def log_prob(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        nodes: Sequence[int] | None = None,
        limits: Array | None = None,
    ) -> Array:
        nothing = np.empty((0, 0), y.dtype)
        no_gradient = Theta(nothing.ravel(), nothing, nothing)
        chosen = np.arange(len(layout.nodes)) if nodes is None else np.array(nodes)
        return self._density(layout, theta, y, chosen, nothing.ravel(), no_gradient, limits)

    def log_prob_grad(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        row_weights: Array,
        limits: Array | None = None,
    ) -> tuple[Array, Theta]:
        nodes = np.arange(len(layout.nodes))
        out = Theta(*map(np.empty_like, theta))
        result = self._density(layout, theta, y[..., None], nodes, row_weights, out, limits)
        return result[..., 0], out

    def condition(self, layout: Layout, theta: Theta, y: Array, output: int) -> Conditional:
        index, j = layout.locate(output)
        shared = y.shape[2] != 1
        out = np.empty((3, len(layout.rows[index].logit), *y.shape[1:]), y.dtype)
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
        limits: Array | None = None,
    ) -> None:
        shared = y.shape[2] != 1
        if not shared:
            noise = Noise(*(_as_groups(np.broadcast_to(a, y.shape).copy(), shared) for a in noise))
        y, terms = (_as_groups(a, shared) for a in (y, y[:0] if log_prob is None else log_prob))
        tables = layout.tables_within(limits)
        conditional.sample(tables, theta, y, shared, (nodes.start, nodes.stop), noise, terms)

    def product(self, a: Array, b: Array, out: Array | None = None, add: bool = False) -> Array:
        out = np.empty((len(a), b.shape[1]), a.dtype) if out is None else out
        products.product(*_in_c_order(a), *_in_c_order(b), out, add)
        return out

    def head(self, layout: Layout, head: Head, y: Array, row_weights: Array, out: Head) -> float:
        shards = _tiles(layout, y.shape[1])
        points = y[:, None]
        tables = layout.tables_within(head.limits)
        head = head._replace(hidden=np.ascontiguousarray(head.hidden), limits=None)
        if head.local is None:
            head, out = (part._replace(local=head.offset[:0]) for part in (head, out))
        operands = products.both_operands(head.hidden)

        def run(tiles: Array) -> tuple[float, Array]:
            own = out if tiles is shards[0] else out._replace(hidden=np.empty_like(out.hidden))
            shard = Shard(tiles, *operands)
            return head_kernel(tables, shard, head, points, row_weights, own), own.hidden

        values, hidden_gradients = zip(*self.map(run, shards), strict=True)
        for gradient in hidden_gradients[1:]:
            np.add(out.hidden, gradient, out=out.hidden)
        return sum(values)

    def activate(
        self, z: Array, bias: Array, keep: Array | None, residual: Array | None, out: Array
    ) -> None:
        absent = z[:0]
        keep, residual = (absent if part is None else part for part in (keep, residual))
        network.activate(z, bias, keep, residual, out)

    def activate_backward(self, slope: Array, upstream: Array, bias_gradient: Array) -> None:
        network.activate_backward(slope, upstream, bias_gradient)

    def embed(self, features: Array, waves: Waves, out: Array) -> None:
        periodic.embed(_embedded_inputs(features, waves), waves, out)

    def embed_backward(self, features: Array, waves: Waves, upstream: Array, out: Waves) -> None:
        periodic.embed_backward(_embedded_inputs(features, waves), waves, upstream, out)

    def convolve(self, maps: Array, layer: Filter) -> Array:
        weight, taps, _ = layer
        n = maps.shape[2]
        out = np.empty((len(weight), len(taps), n), maps.dtype)
        matrix = weight.reshape(len(weight), -1)
        spans = _spans(len(taps), weight.size * n)
        self.map(lambda span: convolution.convolve(maps, matrix, taps, span, out), spans)
        return out

    def convolve_backward(
        self,
        maps: Array,
        layer: Filter,
        upstream: Array,
        by_weight: Array,
        by_maps: Array | None,
        add: bool,
    ) -> None:
        weight, _, readers = layer
        by_tap = np.ascontiguousarray(weight.swapaxes(0, 1))

        def run(span: tuple[int, int]) -> Array:
            share = np.zeros_like(by_tap)
            gradients = share, maps[:0] if by_maps is None else by_maps
            convolution.convolve_backward(maps, by_tap, readers, upstream, span, gradients, add)
            return share

        shares = self.map(run, _spans(len(readers), weight.size * maps.shape[2]))
        by_weight[:] = np.sum(shares, axis=0).swapaxes(0, 1)

    def connect(self, maps: Array, weights: Connection, out: Array) -> None:
        places = np.arange(len(out))[:, None]
        convolution.connect(maps, weights.shared + weights.own, places, out)

    def connect_backward(
        self, maps: Array, weights: Connection, upstream: Array, by_own: Array, by_maps: Array
    ) -> None:
        places = np.arange(len(by_own))[:, None]
        matrices = weights.shared + weights.own
        convolution.connect_backward(maps, matrices, places, upstream, by_own, by_maps)

    def update(self, buffers: Buffers, segments: Array, step: Array) -> float:
        scalars = Step(*step.tolist())
        size = len(buffers.gradient)
        parts = _shards(size, size)
        squares = sum(self.map(lambda part: network.sum_of_squares(buffers.gradient[part]), parts))
        if math.isfinite(squares):
            clip = scalars.max_norm / max(math.sqrt(squares), scalars.max_norm)
            spans = [(part.start, part.stop) for part in parts]
            self.map(lambda span: network.update(buffers, segments, scalars, clip, span), spans)
        return squares
