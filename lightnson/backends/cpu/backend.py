"""Hands the protocol's operations to the kernels, in parts that threads can share.

Where the parts change the order of a sum, their number depends on shapes alone. So any number of
threads gives the same bits. Work is estimated in nanoseconds.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.curves import Curves
from lightnson.backends.layout import Layout, Theta
from lightnson.backends.protocol import (
    N_WAVES,
    Backend,
    Buffers,
    Conditional,
    Connection,
    Feed,
    Filter,
    Noise,
    OutputLayer,
    StepInputs,
    Waves,
)

from . import conditional, convolution, copies, cumulative, density, network, periodic, products
from .curves import unmap
from .head import Shards
from .head import head as head_kernel
from .lanes import WIDTH
from .memory import aligned, padded_length
from .program import Program, Stage
from .similarity import similarity

_TILE_ROWS = 192  # predicted rows whose values and gradients, for a batch, stay in the cache
_MOST_PARTS = 16
_MOST_SHARDS = 8  # a shard is a part whose result must be added to the others'
_SHARD_WORK = 25_000  # the least work for which a further shard repays that adding
_PER_MULTIPLICATION = 1 / 50  # in a matrix product
_PER_COPY = 0.2  # of a number
_PER_FUNCTION = 0.6  # such as an exponential, or a parameter at a point


def _n_parts(work: float, least: float, most: int) -> int:
    """Return a power of two, which any usual number of threads divides; or else `most`."""
    affordable = max(int(work / least), 1)
    return max(min(1 << affordable.bit_length() - 1, most), 1)


def _n_shards(work: float, n_items: int) -> int:
    return _n_parts(work, _SHARD_WORK, min(n_items, _MOST_SHARDS))


def _cuts(start: int, stop: int, n_parts: int) -> list[int]:
    """Return where each of so many nearly equal parts begins. None is empty."""
    n_parts = max(1, min(n_parts, stop - start))
    return [start + (stop - start) * i // n_parts for i in range(n_parts)]


@lru_cache(maxsize=64)
def _tiling(layout: Layout, n_points: int, width: int) -> tuple[Array, Array, int, int]:
    """Split the nodes into shards, and those into tiles. Return the first fields of `Shards`."""
    first = layout.first_predicted
    n_nodes = len(layout.nodes)
    work = _PER_FUNCTION * layout.n_parameters + 3 * _PER_MULTIPLICATION * width * first[-1]
    shards = [*_cuts(0, n_nodes, _n_shards(work * n_points, n_nodes)), n_nodes]
    nodes = [
        node
        for start, stop in itertools.pairwise(shards)
        for node in _cuts(start, stop, (first[stop] - first[start]) // _TILE_ROWS)
    ]
    tiles = np.column_stack([[*nodes, n_nodes], first[[*nodes, n_nodes]]])
    most_nodes, most_rows = np.diff(tiles, axis=0).max(axis=0).tolist()
    return tiles, np.searchsorted(tiles[:, 0], shards), most_nodes, most_rows


def _as_groups(array: Array, shared: bool) -> Array:
    """View (..., n, M) as the kernels walk it: lanes run over M, or over n where M is 1."""
    return array if shared else array.reshape(*array.shape[:-2], 1, array.shape[-2])


class CpuBackend(Backend):
    """Numba kernels."""

    name = "cpu"
    summary_rows = 128
    rounds_by_batch = False
    _least_work = 150_000  # a smaller part would not repay waking a thread

    def _parts(self, work: float, n_items: int) -> int:
        """Return how many parts to make of work whose bits do not depend on that."""
        if self.n_threads == 1:
            return 1
        return _n_parts(work, self._least_work, min(n_items, _MOST_PARTS))

    def _launch(self, kernel: Any, n_parts: int, *arguments: Any) -> None:
        if n_parts == 1:
            kernel((0, 1), *arguments)
        else:
            self.map(Stage(kernel, n_parts, arguments).run_part, range(n_parts))

    def record(
        self, work: Callable[[Backend], list[Array]], state: Sequence[Array]
    ) -> Callable[[int], list[Array]]:
        recorder = _Recorder(self.n_threads)
        results = work(recorder)
        return Program(recorder.stages, results, self.n_threads)

    def _in_c_order(self, matrix: Array) -> tuple[Array, int]:
        """Return a matrix or its transpose, whichever has its rows together, and which it is."""
        return (matrix, 0) if matrix.flags.c_contiguous else (np.ascontiguousarray(matrix.T), 1)

    def _add_up(self, terms: Array, out: Array, add: bool = False) -> None:
        """Write the sum over the first axis to `out`, or add it."""
        parts = self._parts(_PER_COPY * terms.size, out.size // WIDTH)
        self._launch(copies.add_up, parts, terms.reshape(len(terms), -1), out.reshape(-1), int(add))

    # Operations on nodes.

    def log_prob(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        nodes: Sequence[int] | None = None,
        limits: Array | None = None,
    ) -> Array:
        chosen = np.arange(len(layout.nodes)) if nodes is None else np.array(nodes, np.int64)
        shared = y.shape[2] != 1
        result = self.empty((len(chosen), *y.shape[1:]), y.dtype)
        nothing = y[:0]
        unwanted = Noise(nothing, nothing), nothing, nothing
        job = conditional.Visit(chosen, int(shared), *unwanted, _as_groups(result, shared))
        work = _PER_FUNCTION * layout.n_parameters / len(layout.nodes) * result.size
        arguments = layout.tables_within(limits), theta, _as_groups(y, shared), job
        self._launch(conditional.visit, self._parts(work, len(chosen)), *arguments)
        return result

    def log_prob_grad(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        row_weights: Array,
        limits: Array | None = None,
    ) -> tuple[Array, Theta]:
        out = Theta(*map(np.empty_like, theta))
        result = np.empty((len(layout.nodes), y.shape[1]), y.dtype)
        parts = self._parts(_PER_FUNCTION * layout.n_parameters * y.shape[1], len(result))
        arguments = layout.tables_within(limits), theta, (y[:, None], row_weights), result, out
        self._launch(density.log_prob_grad, parts, *arguments)
        return result, out

    def condition(self, layout: Layout, theta: Theta, y: Array, output: int) -> Conditional:
        index, j = layout.locate(output)
        shared = y.shape[2] != 1
        out = np.empty((3, len(layout.rows[index].logit), *y.shape[1:]), y.dtype)
        grouped = Conditional(*_as_groups(out, shared))
        conditional.condition(
            layout.tables, theta, _as_groups(y, shared), shared, index, j, grouped
        )
        return Conditional(*out)

    def cdf(self, layout: Layout, theta: Theta, y: Array, probes: Array) -> Array:
        masses = np.empty((*probes.shape, y.shape[2]), y.dtype)
        cumulative.cdf(layout.tables, theta, y, np.ascontiguousarray(probes), masses)
        return masses

    def sample(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        noise: Noise,
        nodes: range,
        log_prob: Array | None = None,
        limits: Array | None = None,
        innovations: Array | None = None,
    ) -> None:
        shared = y.shape[2] != 1
        if not shared:
            noise = Noise(*(_as_groups(np.broadcast_to(a, y.shape).copy(), shared) for a in noise))
        nothing = y[:0]
        innovations, terms = (
            nothing if a is None else _as_groups(a, shared) for a in (innovations, log_prob)
        )
        job = conditional.Visit(
            np.arange(nodes.start, nodes.stop), int(shared), noise, innovations, terms, nothing
        )
        conditional.visit((0, 1), layout.tables_within(limits), theta, _as_groups(y, shared), job)

    def unmap(self, curves: Curves, z: Array) -> Array:
        y = np.empty((z.shape[1], len(z), z.shape[2]))
        unmap(curves.table, curves.index, np.ascontiguousarray(z), y)
        return y

    def similarity(self, rows: Array, points: Array, variances: Array) -> Array:
        out = np.empty((rows.shape[1], points.shape[2]))
        similarity(rows, points, variances, out)
        return out

    # Training.

    def begin_step(self, feed: Feed, out: StepInputs) -> None:
        features = out.batch.features
        parts = self._parts(_PER_COPY * (features.size + out.masks.size), len(features) // WIDTH)
        self._launch(copies.begin_step, parts, feed, out)

    def end_step(self, feed: Feed, value: Array, squares: Array) -> None:
        self._launch(
            copies.end_step, 1, value.reshape(1), squares.reshape(1), feed.log, feed.cursor
        )

    def _copy_rows(self, source: Array, taken: Array, target: Array, put: Array) -> None:
        parts = self._parts(_PER_COPY * len(taken) * source.shape[1], len(taken))
        self._launch(copies.copy_rows, parts, source, taken, target, put)

    def take_rows(self, source: Array, rows: Array) -> Array:
        out = self.empty((len(rows), source.shape[1]), source.dtype)
        self._copy_rows(source, rows, out, np.arange(len(rows)))
        return out

    def put_rows(self, source: Array, rows: Array, target: Array) -> None:
        self._copy_rows(source, np.arange(len(rows)), target, rows)

    def take_columns(self, source: Array, columns: Array, out: Array) -> None:
        parts = self._parts(_PER_FUNCTION * out.size, len(columns))
        self._launch(copies.take_columns, parts, source, columns, out)

    def add(self, source: Array, target: Array) -> None:
        self._add_up(source[None], target, add=True)

    def product(self, a: Array, b: Array, out: Array | None = None, add: bool = False) -> Array:
        out = self.empty((len(a), b.shape[1]), a.dtype) if out is None else out
        parts = self._parts(_PER_MULTIPLICATION * a.size * b.shape[1], -(-b.shape[1] // WIDTH))
        factors = *self._in_c_order(a), *self._in_c_order(b)
        self._launch(products.product, parts, *factors, out, int(add))
        return out

    def _operand(self, n_rows: int, n_columns: int, like: Array) -> Array:
        """Return zeros as `memory.padded` does, but from Python."""
        length: Any = padded_length
        return self.full((n_rows, length.py_func(n_columns, like.itemsize)), 0, like.dtype)

    def head(
        self, layout: Layout, head: OutputLayer, y: Array, row_weights: Array, out: OutputLayer
    ) -> Array:
        width, n = head.hidden.shape
        operands = self._operand(width, n, y), self._operand(n, width, y)
        hidden, transposed = self._in_c_order(head.hidden)
        targets = operands[::-1] if transposed else operands
        self._launch(products.both_operands, 2, hidden, *targets)

        tiling = _tiling(layout, n, width)
        n_shards = len(tiling[1]) - 1
        values = self.empty((n_shards,), y.dtype)
        by_hidden = out.hidden[None] if n_shards == 1 else self.empty((n_shards, width, n), y.dtype)
        tables = layout.tables_within(head.limits)
        head = head._replace(hidden=hidden, limits=None)
        if head.local is None:
            head, out = (part._replace(local=head.offset[:0]) for part in (head, out))
        shards = Shards(*tiling, *operands, values, by_hidden)
        self._launch(head_kernel, n_shards, tables, shards, head, (y[:, None], row_weights), out)
        if n_shards > 1:
            self._add_up(by_hidden, out.hidden)
        value = self.empty((), y.dtype)
        self._add_up(values, value)
        return value

    def activate(
        self, z: Array, bias: Array, keep: Array | None, residual: Array | None, out: Array
    ) -> None:
        absent = z[:0]
        keep, residual = (absent if part is None else part for part in (keep, residual))
        parts = self._parts(_PER_FUNCTION * z.size, len(z))
        self._launch(network.activate, parts, z, bias, keep, residual, out)

    def activate_backward(self, slope: Array, upstream: Array, bias_gradient: Array) -> None:
        parts = self._parts(2 * _PER_COPY * slope.size, len(slope))
        self._launch(network.activate_backward, parts, slope, upstream, bias_gradient)

    def _over_inputs(self, kernel: Any, features: Array, waves: Waves, *arguments: Any) -> None:
        """Launch a kernel of periodic.py on the features that the waves read, batch last."""
        x = features.T[: len(waves.gain)]
        if not x.flags.c_contiguous:
            x = self.empty(x.shape, x.dtype)
            self.take_columns(features, np.arange(len(x)), x)
        parts = self._parts(2 * _PER_FUNCTION * N_WAVES * x.size, len(x))
        self._launch(kernel, parts, x, waves, *arguments)

    def embed(self, features: Array, waves: Waves, out: Array) -> None:
        self._over_inputs(periodic.embed, features, waves, out)

    def embed_backward(self, features: Array, waves: Waves, upstream: Array, out: Waves) -> None:
        self._over_inputs(periodic.embed_backward, features, waves, upstream, out)

    def convolve(self, maps: Array, layer: Filter) -> Array:
        weight, taps, _ = layer
        out = self.empty((len(weight), len(taps), maps.shape[2]), maps.dtype)
        matrix = weight.reshape(len(weight), -1)
        parts = self._parts(_PER_MULTIPLICATION * matrix.shape[1] * out.size, len(taps))
        self._launch(convolution.convolve, parts, maps, matrix, taps, out)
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
        work = 2 * _PER_MULTIPLICATION * weight[0].size * upstream.size
        shares = self.empty((_n_shards(work, len(readers)), *weight.shape), maps.dtype)
        gradients = shares, maps[:0] if by_maps is None else by_maps
        arguments = maps, weight, readers, upstream, gradients, int(add)
        self._launch(convolution.convolve_backward, len(shares), *arguments)
        self._add_up(shares, by_weight)

    def connect(self, maps: Array, weights: Connection, out: Array) -> None:
        parts = self._parts(_PER_MULTIPLICATION * len(maps) * out.size, len(out))
        self._launch(convolution.connect, parts, maps, weights, out)

    def connect_backward(
        self, maps: Array, weights: Connection, upstream: Array, by_own: Array, by_maps: Array
    ) -> None:
        parts = self._parts(2 * _PER_MULTIPLICATION * len(maps) * upstream.size, len(upstream))
        self._launch(convolution.connect_backward, parts, maps, weights, upstream, by_own, by_maps)

    def update(self, buffers: Buffers, segments: Array, step: Array) -> Array:
        gradient = buffers.gradient
        work = _PER_FUNCTION * len(gradient)
        n_lanes = len(gradient) // WIDTH
        shares = self.empty((_n_parts(work, _Recorder._least_work, _MOST_SHARDS),), gradient.dtype)
        squares = self.empty((), gradient.dtype)
        self._launch(network.sum_of_squares, len(shares), gradient, shares)
        self._add_up(shares, squares)
        arguments = buffers, segments, step, squares.reshape(1)
        self._launch(network.update, self._parts(work, n_lanes), *arguments)
        return squares


class _Recorder(CpuBackend):
    """The backend that recorded work is given. It computes nothing, and notes each launch."""

    _least_work = 2_500  # since its threads are awake already

    def __init__(self, n_threads: int) -> None:
        super().__init__(n_threads)
        self.stages: list[Stage] = []

    def _launch(self, kernel: Any, n_parts: int, *arguments: Any) -> None:
        self.stages.append(Stage(kernel, n_parts, arguments))

    def _in_c_order(self, matrix: Array) -> tuple[Array, int]:
        assert matrix.flags.forc, "a copy would not follow the changes of its original"
        return super()._in_c_order(matrix)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return aligned(shape, dtype)

    def full(self, shape: tuple[int, ...], value: float, dtype: Any) -> Array:
        array = aligned(shape, dtype)
        array[...] = value
        return array
