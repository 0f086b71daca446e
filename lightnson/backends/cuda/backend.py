"""Hands the protocol's operations to the kernels. Only `to_host` waits for the device."""

import itertools
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.layout import Layout, Theta
from lightnson.backends.protocol import (
    BETA1,
    BETA2,
    Backend,
    Batch,
    Buffers,
    Conditional,
    Head,
    Noise,
    Step,
)

from . import runtime

_MOST_SCRATCH = 1 << 26  # numbers; larger nodes get fewer threads


class GpuBackend(Backend):
    """CUDA kernels and cuBLAS, on the current device and stream."""

    name = "gpu"
    batch_factor = 8
    resident_cells = 1 << 29

    def __init__(self) -> None:
        super().__init__(1)  # CuPy's current device and stream belong to the calling thread
        self.xp = runtime.load_cupy()
        self._tables: WeakKeyDictionary[Layout, dict[int, list[Array]]] = WeakKeyDictionary()

    def __reduce__(self) -> Any:
        return GpuBackend, ()

    def to_device(self, array: Array) -> Array:
        on_host = isinstance(array, np.ndarray)
        return self.xp.asarray(np.ascontiguousarray(array)) if on_host else array

    def to_host(self, arrays: Sequence[Array]) -> list[Array]:
        if len(arrays) == 1:
            return [arrays[0].get()]
        flat = self.xp.concatenate([array.ravel() for array in arrays]).get()
        ends = itertools.accumulate(array.size for array in arrays)
        return [flat[b - a.size : b].reshape(a.shape) for a, b in zip(arrays, ends, strict=True)]

    def _launch(self, name: str, like: Array, work: int, *arguments: Any) -> None:
        runtime.launch(self.xp, name, like.dtype, work, *arguments)

    def _reals(self, layout: Layout, *arrays: Array) -> list[Array]:
        """Put arrays on the device, in the type that the kernels will take them for."""
        return [self.to_device(array.astype(layout.dtype, copy=False)) for array in arrays]

    def _beside(self, y: Array, results: Sequence[Array]) -> Sequence[Array]:
        return self.to_host(results) if isinstance(y, np.ndarray) else results

    def _walk(
        self, name: str, layout: Layout, theta: Theta, y: Array, n_nodes: int, *arguments: Any
    ) -> None:
        """Launch a kernel that begins with PROBLEM_PARAMETERS, for this many nodes a point."""
        tables = layout.tables
        _, n_rows, per_row = y.shape
        placed = self._tables.setdefault(layout, {})
        device = self.xp.cuda.runtime.getDevice()
        if device not in placed:
            placed[device] = [self.to_device(array) for array in tables[:5]]
        graph = *placed[device], tables.n_kernels, tables.family, tables.most_dims
        slots = 2 * tables.n_kernels + 3 * tables.most_dims
        work = min(n_nodes * n_rows * per_row, max(_MOST_SCRATCH // slots, 1))
        scratch = self.xp.empty(slots * runtime.thread_count(work), layout.dtype)
        problem = *graph, *self._reals(layout, *theta, y), n_rows, per_row, scratch
        self._launch(name, layout, work, *problem, *arguments)

    def log_prob(
        self, layout: Layout, theta: Theta, y: Array, nodes: Sequence[int] | None = None
    ) -> Array:
        chosen = None if nodes is None else self.to_device(np.array(nodes, np.int64))
        count = len(layout.nodes if nodes is None else nodes)
        result = self.xp.empty((count, *y.shape[1:]), layout.dtype)
        self._walk("log_prob", layout, theta, y, count, chosen, count, result)
        return self._beside(y, [result])[0]

    def _differentiate(
        self, layout: Layout, theta: Theta, y: Array, row_weights: Array, out: Theta
    ) -> Array:
        count = len(layout.nodes)
        n = y.shape[1]
        result = self.xp.empty((count, n), layout.dtype)
        by_row = self.xp.empty((layout.n_parameters, n), layout.dtype)
        outputs = *self._reals(layout, row_weights), result, by_row, out.predicted, out.offset
        self._walk("log_prob_grad", layout, theta, y.reshape(*y.shape, 1), count, count, *outputs)
        by_row.sum(axis=1, out=out.bias)
        return result

    def log_prob_grad(
        self, layout: Layout, theta: Theta, y: Array, row_weights: Array
    ) -> tuple[Array, Theta]:
        out = Theta(*(self.xp.empty(array.shape, layout.dtype) for array in theta))
        result = self._differentiate(layout, theta, y, row_weights, out)
        result, *gradient = self._beside(y, [result, *out])
        return result, Theta(*gradient)

    def condition(self, layout: Layout, theta: Theta, y: Array, output: int) -> Conditional:
        out = self.xp.empty((3, layout.n_kernels, *y.shape[1:]), layout.dtype)
        self._walk("condition", layout, theta, y, 1, *layout.locate(output), out)
        return Conditional(*self._beside(y, [out])[0])

    def sample(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        noise: Noise,
        nodes: range,
        log_prob: Array | None = None,
    ) -> None:
        changed = [y] if log_prob is None else [y, log_prob]
        placed = self._reals(layout, *changed)
        _, rows, per_row = noise.picks.shape
        terms = None if log_prob is None else placed[1]
        arguments = nodes.start, nodes.stop, *self._reals(layout, *noise), rows * per_row, terms
        self._walk("sample", layout, theta, placed[0], 1, *arguments)
        for target, result in zip(changed, self._beside(y, placed), strict=True):
            target[...] = result

    def head(self, layout: Layout, head: Head, y: Array, row_weights: Array, out: Head) -> Array:
        theta = Theta(head.bias, self.product(head.weights, head.hidden), head.offset)
        gradient = Theta(out.bias, self.xp.empty_like(theta.predicted), out.offset)
        log_prob = self._differentiate(layout, theta, y, row_weights, gradient)
        self.product(head.weights.T, gradient.predicted, out.hidden)
        self.product(gradient.predicted, head.hidden.T, out.weights)
        return self.xp.dot(log_prob, row_weights).sum()

    def activate(
        self, z: Array, bias: Array, keep: Array | None, residual: Array | None, out: Array
    ) -> None:
        self._launch("activate", z, z.size, z, bias, keep, residual, out, *z.shape)

    def update(self, buffers: Buffers, segments: Array, step: Step) -> Array:
        gradient = buffers.gradient
        squares = self.xp.dot(gradient, gradient)
        unbias = (1 / (1 - beta**step.number) for beta in (BETA1, BETA2))
        scalars = map(gradient.dtype.type, (step.rate, step.max_norm, step.averaging, *unbias))
        arguments = *buffers, segments, len(segments), squares, *scalars
        self._launch("update", gradient, gradient.size, *arguments)
        return squares

    def permutation(self, n: int, rng: "np.random.Generator") -> Array:
        keys = self.xp.empty(n, np.int64)
        seed = int(rng.integers(2**63))
        runtime.launch(self.xp, "random_keys", np.dtype("float32"), n, seed, n, keys)
        return self.xp.argsort(keys)

    def gather(self, block: Batch, rows: Array) -> Batch:
        total, n_features = block.features.shape
        n_outputs = len(block.y)
        n = len(rows)
        shapes = (n, n_features), (n_outputs, n), (n,)
        batch = Batch(*(self.xp.empty(shape, block.y.dtype) for shape in shapes))
        sizes = (n, n_features, n_outputs)
        work = n * max(n_features, n_outputs)
        self._launch("gather", block.y, work, *block, total, rows, *sizes, *batch)
        return batch
