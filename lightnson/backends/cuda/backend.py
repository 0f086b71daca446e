"""Hands the protocol's operations to the kernels. Only `to_host` waits for the device."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.curves import Curves
from lightnson.backends.layout import FIRST_DIM, Layout, Theta
from lightnson.backends.protocol import (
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

from . import runtime, streams
from .blas import current_blas
from .replay import Replay

T = TypeVar("T")
R = TypeVar("R")

_MOST_SCRATCH = 1 << 26  # numbers; larger nodes get fewer threads
_ALIGNMENT = 256  # bytes, as CUDA's own allocations have it
_MOST_CELLS = 1 << 26  # of particles, in one piece of a summary
_BYTES_PER_CELL = 400  # of the free memory; a summary, with its sorts and indices, takes half
_MOST_STREAMS = 8  # members that train at once


def _tables_of(layout: Layout) -> list[Array]:
    """Return a layout's tables, and each dimension's node."""
    tables = layout.tables
    node_of_dim = np.arange(len(layout.nodes)).repeat(np.diff(tables.nodes[:, FIRST_DIM]))
    return [*tables[:5], *layout.domain_tables[:2], node_of_dim]


class GpuBackend(Backend):
    """CUDA kernels and cuBLAS, on the current device and stream."""

    name = "gpu"
    resident_cells = 1 << 29
    summary_rows = evidence_rows = 2_048

    def __init__(self, n_threads: int | None = None) -> None:
        super().__init__(1)  # CuPy's current device and stream belong to the calling thread
        self.xp = runtime.load_cupy()
        self._n_streams = min(n_threads or _MOST_STREAMS, _MOST_STREAMS)
        self._tables: WeakKeyDictionary[Layout | Curves, dict[int, list[Array]]]  # by device
        self._tables = WeakKeyDictionary()
        free = self.xp.cuda.runtime.memGetInfo()[0] + self.xp.get_default_memory_pool().free_bytes()
        self.summary_cells = self.evidence_cells = min(max(free // _BYTES_PER_CELL, 1), _MOST_CELLS)

    # Memory and streams.

    def side_by_side(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return streams.side_by_side(self.xp, work, list(items), self._n_streams)

    def record(
        self, work: Callable[[Backend], list[Array]], state: Sequence[Array]
    ) -> Callable[[int], list[Array]]:
        recorded = _RecordedBackend(self)
        return Replay(self.xp, lambda: work(recorded.rewound()), state)

    def write(self, values: Array, target: Array) -> None:
        target[: len(values)].set(np.ascontiguousarray(values, target.dtype))

    def to_device(self, array: Array) -> Array:
        on_host = isinstance(array, np.ndarray)
        return self.xp.asarray(np.ascontiguousarray(array)) if on_host else array

    def upload(self, groups: Sequence[Iterable[Array]]) -> list[list[Array]]:
        lists = [list(group) for group in groups]
        arrays = list(itertools.chain(*lists))
        sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays]
        starts = list(itertools.accumulate(sizes, initial=0))
        packed = np.zeros(starts.pop(), np.uint8)

        def views(memory: Array) -> Iterator[Array]:
            for array, start in zip(arrays, starts, strict=True):
                yield memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)

        for view, array in zip(views(packed), arrays, strict=True):
            view[...] = array
        placed = views(self.to_device(packed))
        return [list(itertools.islice(placed, len(group))) for group in lists]

    def to_host(self, arrays: Sequence[Array]) -> list[Array]:
        if isinstance(arrays[0], np.ndarray):
            return list(arrays)
        if len(arrays) == 1:
            return [arrays[0].get()]
        flat = self.xp.concatenate([array.ravel() for array in arrays]).get()
        ends = itertools.accumulate(array.size for array in arrays)
        return [flat[b - a.size : b].reshape(a.shape) for a, b in zip(arrays, ends, strict=True)]

    def _launch(self, name: str, dtype: Any, work: int, *arguments: Any) -> None:
        runtime.launch(self.xp, name, dtype, work, *arguments)

    def _reals(self, layout: Layout, *arrays: Array) -> list[Array]:
        """Put arrays on the device, in the type that the kernels will take them for."""
        return [self.to_device(array.astype(layout.dtype, copy=False)) for array in arrays]

    def _beside(self, y: Array, results: Sequence[Array]) -> Sequence[Array]:
        """Return the results where y is."""
        return self.to_host(results) if isinstance(y, np.ndarray) else results

    # Operations on nodes.

    def prepare(self, layouts: Iterable[Layout]) -> None:
        device = self.xp.cuda.runtime.getDevice()
        new = [layout for layout in layouts if device not in self._tables.setdefault(layout, {})]
        if new:
            for layout, tables in zip(new, self.upload([*map(_tables_of, new)]), strict=True):
                self._tables[layout][device] = tables

    def _placed_tables(self, layout: Layout) -> list[Array]:
        self.prepare([layout])
        return self._tables[layout][self.xp.cuda.runtime.getDevice()]

    def _problem(
        self, layout: Layout, theta: Theta, y: Array, limits: Array | None, n_scratch: int
    ) -> list[Any]:
        """Return the arguments for PROBLEM_PARAMETERS in node.cu."""
        *tables, _ = self._placed_tables(layout)
        placed = None if limits is None else self._reals(layout, limits)[0]
        sizes = placed, layout.family.code, layout.tables.most_kernels, layout.tables.most_dims
        _, n_rows, per_row = y.shape
        scratch = self.empty((n_scratch,), layout.dtype)
        return [*tables, *sizes, *self._reals(layout, *theta, y), n_rows, per_row, scratch]

    def _walk(
        self,
        name: str,
        layout: Layout,
        theta: Theta,
        y: Array,
        limits: Array | None,
        n_nodes: int,
        *arguments: Any,
    ) -> None:
        """Launch a kernel with a thread for each of so many nodes at each point."""
        slots = layout.tables.most_kernels + layout.tables.most_dims  # for each thread
        n_threads = min(n_nodes * y.shape[1] * y.shape[2], max(_MOST_SCRATCH // slots, 1))
        problem = self._problem(layout, theta, y, limits, slots * runtime.thread_count(n_threads))
        self._launch(name, layout.dtype, n_threads, *problem, *arguments)

    def log_prob(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        nodes: Sequence[int] | None = None,
        limits: Array | None = None,
    ) -> Array:
        chosen = None if nodes is None else self.to_device(np.array(nodes, np.int64))
        count = len(layout.nodes if nodes is None else nodes)
        result = self.empty((count, *y.shape[1:]), layout.dtype)
        self._walk("log_prob", layout, theta, y, limits, count, chosen, count, result)
        return self._beside(y, [result])[0]

    def _differentiate(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        row_weights: Array,
        limits: Array | None,
        out: Theta,
    ) -> Array:
        """Run the stages of gradient.cu, and return the log densities (nodes, n)."""
        n = y.shape[1]
        n_nodes = len(layout.nodes)
        n_kernels = n_nodes * layout.tables.most_kernels
        result = self.empty((n_nodes, n), layout.dtype)
        by_row = self.empty((layout.n_parameters, n), layout.dtype)
        n_scratch = (layout.n_dims + 2 * n_kernels) * n
        arguments = [
            *self._problem(layout, theta, y.reshape(*y.shape, 1), limits, n_scratch),
            *(n_nodes, self._placed_tables(layout)[-1], *self._reals(layout, row_weights)),
            *(result, by_row, out.predicted, out.offset),
        ]
        threads_per_row = {
            "stage_values": layout.n_dims,
            "stage_terms": n_kernels,
            "stage_sums": n_nodes,
            "stage_kernels": n_kernels,
            "stage_dimensions": layout.n_dims,
        }
        for name, count in threads_per_row.items():
            self._launch(name, layout.dtype, count * n, *arguments)
        self._sum_rows(by_row, out.bias)
        return result

    def log_prob_grad(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        row_weights: Array,
        limits: Array | None = None,
    ) -> tuple[Array, Theta]:
        out = Theta(*(self.empty(array.shape, layout.dtype) for array in theta))
        result = self._differentiate(layout, theta, y, row_weights, limits, out)
        result, *gradient = self._beside(y, [result, *out])
        return result, Theta(*gradient)

    def condition(self, layout: Layout, theta: Theta, y: Array, output: int) -> Conditional:
        index, j = layout.locate(output)
        out = self.empty((3, len(layout.rows[index].logit), *y.shape[1:]), layout.dtype)
        self._walk("condition", layout, theta, y, None, 1, index, j, out)
        return Conditional(*self._beside(y, [out])[0])

    def cdf(self, layout: Layout, theta: Theta, y: Array, probes: Array) -> Array:
        out = self.empty((*probes.shape, y.shape[2]), layout.dtype)
        count = len(layout.nodes)
        arguments = count, *self._reals(layout, probes), probes.shape[2], out
        self._walk("cdf", layout, theta, y, None, count, *arguments)
        return self._beside(y, [out])[0]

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
        results = y, log_prob, innovations
        changed = [array for array in results if array is not None]
        placed = self._reals(layout, *changed)
        each = iter(placed)
        _, *wanted = (None if array is None else next(each) for array in results)
        noise_points = noise.picks.shape[1] * noise.picks.shape[2]
        arguments = nodes.start, nodes.stop, *self._reals(layout, *noise), noise_points, *wanted
        self._walk("sample", layout, theta, placed[0], limits, 1, *arguments)
        for target, result in zip(changed, self._beside(y, placed), strict=True):
            if result is not target:
                target[...] = result

    def unmap(self, curves: Curves, z: Array) -> Array:
        if isinstance(z, np.ndarray):
            return super().unmap(curves, z)
        placed = self._tables.setdefault(curves, {})
        device = self.xp.cuda.runtime.getDevice()
        if device not in placed:
            placed[device] = [self.to_device(curves.table)]
        y = self.empty((z.shape[1], len(z), z.shape[2]), np.float64)
        (table,) = placed[device]
        self._launch("unmap", z.dtype, z.size, table, table.shape[1], z, *z.shape, y)
        return y

    def similarity(self, rows: Array, points: Array, variances: Array) -> Array:
        # They are needed on the host, where computing them takes little longer than their transfer.
        from lightnson.backends.cpu import CpuBackend

        return CpuBackend(1).similarity(rows, points, variances)

    # Training.

    def _sum_rows(self, matrix: Array, out: Array) -> None:
        ones = self.full((matrix.shape[1], 1), 1, matrix.dtype)
        self.product(matrix, ones, out.reshape(len(matrix), 1))

    def _squared_length(self, vector: Array) -> Array:
        return self.xp.dot(vector, vector)

    def head(
        self, layout: Layout, head: OutputLayer, y: Array, row_weights: Array, out: OutputLayer
    ) -> Array:
        theta = Theta(head.bias, self.product(head.weights, head.hidden), head.offset)
        by_predicted = out.local
        if head.local is None:
            by_predicted = self.empty(theta.predicted.shape, y.dtype)
        else:
            self.add(head.local, theta.predicted)
        gradient = Theta(out.bias, by_predicted, out.offset)
        log_prob = self._differentiate(layout, theta, y, row_weights, head.limits, gradient)
        self.product(head.weights.T, gradient.predicted, out.hidden)
        self.product(gradient.predicted, head.hidden.T, out.weights)
        by_node = self.product(log_prob, row_weights.reshape(-1, 1))
        value = self.empty((), y.dtype)
        self._sum_rows(by_node.reshape(1, -1), value)
        return value

    def activate(
        self, z: Array, bias: Array, keep: Array | None, residual: Array | None, out: Array
    ) -> None:
        self._launch("activate", z.dtype, z.size, z, bias, keep, residual, out, *z.shape)

    def activate_backward(self, slope: Array, upstream: Array, bias_gradient: Array) -> None:
        self._launch("multiply", slope.dtype, slope.size, slope, upstream, slope.size)
        self._sum_rows(slope, bias_gradient)

    def _over_inputs(self, name: str, features: Array, waves: Waves, *arguments: Array) -> None:
        """Launch a kernel of periodic.cu."""
        n_inputs = len(waves.gain)
        n, n_features = features.shape
        if features.flags.c_contiguous:
            shared = features, n_features, 1, n, n_inputs, *waves
        else:
            shared = features.T, 1, n, n, n_inputs, *waves
        self._launch(name, features.dtype, n_inputs * n, *shared, *arguments)

    def embed(self, features: Array, waves: Waves, out: Array) -> None:
        self._over_inputs("embed", features, waves, out)

    def embed_backward(self, features: Array, waves: Waves, upstream: Array, out: Waves) -> None:
        by_row = [self.empty((part.size, len(features)), features.dtype) for part in out]
        self._over_inputs("embed_backward", features, waves, upstream, *by_row)
        for shares, gradient in zip(by_row, out, strict=True):
            self._sum_rows(shares, gradient)

    def _unfold(self, maps: Array, taps: Array) -> tuple[Array, tuple[int, ...]]:
        """Return what the taps read, (K · C, Q · n), and STENCIL_SIZES of convolution.cu."""
        n_channels, n_places, n = maps.shape
        n_outputs, n_taps = taps.shape
        sizes = n_taps, n_channels, n_places, n_outputs, n
        out = self.empty((n_taps * n_channels, n_outputs * n), maps.dtype)
        self._launch("unfold", out.dtype, out.size, maps, taps, out, *sizes)
        return out, sizes

    def convolve(self, maps: Array, layer: Filter) -> Array:
        weight, taps, _ = layer
        unfolded, _ = self._unfold(maps, taps)
        sums = self.product(weight.reshape(len(weight), -1), unfolded)
        return sums.reshape(len(weight), len(taps), maps.shape[2])

    def convolve_backward(
        self,
        maps: Array,
        layer: Filter,
        upstream: Array,
        by_weight: Array,
        by_maps: Array | None,
        add: bool,
    ) -> None:
        weight, taps, readers = layer
        unfolded, sizes = self._unfold(maps, taps)
        upstream = upstream.reshape(len(weight), -1)
        self.product(upstream, unfolded.T, by_weight.reshape(len(weight), -1))
        if by_maps is not None:
            self.product(weight.reshape(len(weight), -1).T, upstream, unfolded)
            arguments = unfolded, readers, by_maps, int(add), *sizes
            self._launch("fold", maps.dtype, maps.size, *arguments)

    def connect(self, maps: Array, weights: Connection, out: Array) -> None:
        arguments = maps, *weights, *weights.own.shape, maps.shape[2], out
        self._launch("connect_forward", maps.dtype, out.size, *arguments)

    def connect_backward(
        self, maps: Array, weights: Connection, upstream: Array, by_own: Array, by_maps: Array
    ) -> None:
        arguments = maps, *weights, *weights.own.shape, maps.shape[2], upstream, by_own, by_maps
        self._launch("connect_backward", maps.dtype, max(maps.size, by_own.size), *arguments)

    def take_columns(self, source: Array, columns: Array, out: Array) -> None:
        arguments = source, *source.shape, columns, len(columns), out
        self._launch("take_columns", out.dtype, out.size, *arguments)

    def add(self, source: Array, target: Array) -> None:
        self._launch("add", target.dtype, target.size, source, target, target.size)

    def take_rows(self, source: Array, rows: Array) -> Array:
        out = self.empty((len(rows), source.shape[1]), source.dtype)
        self._launch("copy_rows", out.dtype, out.size, source, rows, out, None, *out.shape)
        return out

    def put_rows(self, source: Array, rows: Array, target: Array) -> None:
        arguments = source, None, target, rows, *source.shape
        self._launch("copy_rows", source.dtype, source.size, *arguments)

    def update(self, buffers: Buffers, segments: Array, step: Array) -> Array:
        gradient = buffers.gradient
        squares = self._squared_length(gradient)
        arguments = *buffers, segments, len(segments), squares, step
        self._launch("update", gradient.dtype, gradient.size, *arguments)
        return squares

    def begin_step(self, feed: Feed, out: StepInputs) -> None:
        features, y, _ = out.batch
        arguments = [
            *(*feed.block, len(feed.order), feed.order, feed.masks),
            *(feed.draws, feed.steps, feed.cursor),
            *(*features.shape, len(y), out.masks.size),
            *(*out.batch, out.masks, out.step),
        ]
        self._launch("begin_step", y.dtype, max(features.size, y.size, out.masks.size), *arguments)

    def end_step(self, feed: Feed, value: Array, squares: Array) -> None:
        self._launch("end_step", feed.log.dtype, 1, value, squares, feed.log, feed.cursor)


class _RecordedBackend(GpuBackend):
    """The backend that recorded work is given. It does only what a capture allows.

    Its first run allocates. Each later run is handed the same arrays, in the same order.
    """

    def __init__(self, parent: GpuBackend) -> None:
        vars(self).update(vars(parent))
        self._blas = current_blas(self.xp)
        self._arrays: list[Array] = []
        self._n_used = 0

    def rewound(self) -> "_RecordedBackend":
        """Return the backend, ready for another run."""
        self._n_used = 0
        return self

    def _next(self, allocate: Callable[[], Array]) -> Array:
        if self._n_used == len(self._arrays):
            self._arrays.append(allocate())
        self._n_used += 1
        return self._arrays[self._n_used - 1]

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self._next(lambda: self.xp.empty(shape, dtype))

    def full(self, shape: tuple[int, ...], value: float, dtype: Any) -> Array:
        return self._next(lambda: self.xp.full(shape, value, dtype))

    def product(self, a: Array, b: Array, out: Array | None = None, add: bool = False) -> Array:
        out = self.empty((len(a), b.shape[1]), a.dtype) if out is None else out
        self._blas.product(a, b, out, add)
        return out

    def _squared_length(self, vector: Array) -> Array:
        out = self.empty((), vector.dtype)
        self._blas.squared_length(vector, out)
        return out
