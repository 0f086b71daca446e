"""What a backend must do. `layout.py` defines the node that these operations act on.

Arrays are batch last, C-contiguous and of the layout's float type. Outputs ``y`` are
(D, n, M): M points for each of the n rows of θ. Nothing is checked here.

``limits`` (D, 2, n) give each output a range in each row. An own output that is NaN then counts
by the probability of its range, and is drawn within it.

The operations on nodes (`log_prob`, `log_prob_grad`, `condition`, `cdf` and `sample`) take host or
device arrays, and answer where y is. Those that serve training take device arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from . import threads
from .arrays import Array
from .curves import Curves
from .layout import Layout, Theta
from .similarity import similarity

T = TypeVar("T")
R = TypeVar("R")

# Adam's constants.
BETA1 = 0.9
BETA2 = 0.99
EPSILON = 1e-8

# A periodic embedding makes so many waves of an input, and mixes them down to so many features.
N_WAVES = 8
N_MIXED = 4


class Conditional(NamedTuple):
    """One output's mixture, Eq. 23, in the units of y and before any walls. Each is (N, n, M)."""

    log_weights: Array
    centres: Array
    bandwidths: Array


class Noise(NamedTuple):
    """The randomness of `sample`. Each field is (D, n, M), or (D, 1, M) to serve all rows."""

    picks: Array  # uniform on [0, 1): they choose the kernels
    draws: Array  # from κ


class Batch(NamedTuple):
    """Rows to train on."""

    features: Array  # (n, F)
    y: Array  # (D, n); then any limits (2 D, n), and any anchors
    weights: Array  # (n,)


class OutputLayer(NamedTuple):
    """The output layer's inputs for a batch, or the gradients with respect to them."""

    hidden: Array  # (H, n)
    weights: Array  # (S, H)
    bias: Array  # (R,)
    offset: Array  # (V, n)
    local: Array | None = None  # (S, n), added to weights @ hidden
    limits: Array | None = None  # (D, 2, n); they have no gradient


class Filter(NamedTuple):
    """A convolution with K taps, from maps (C, P, n) to (O, Q, n). A place of -1 lies outside."""

    weight: Array  # (O, K, C)
    taps: Array  # (Q, K) int64: the place that each tap reads
    readers: Array  # (P, K) int64: the place that reads this one through each tap


class Connection(NamedTuple):
    """The matrix shared + own[p], which takes the C channels at place p to R values."""

    shared: Array  # (R, C)
    own: Array  # (P, R, C)


class Waves(NamedTuple):
    """The weights that embed P inputs, or their gradients. Input i gives the N_MIXED features

    gain[i] · mix[i] @ cos(2π (frequency[i] · x[i] + phase[i]))
    """

    frequency: Array  # (P, N_WAVES)
    phase: Array  # (P, N_WAVES)
    mix: Array  # (P, N_MIXED, N_WAVES)
    gain: Array  # (P,)


class Buffers(NamedTuple):
    """The optimizer's flat arrays, all of one length."""

    values: Array
    gradient: Array
    first_moment: Array
    second_moment: Array
    average: Array


class Step(NamedTuple):
    """The scalars of one update. Backends get them as an array of float64, in this order."""

    rate: float
    max_norm: float  # a longer gradient is scaled down to this
    averaging: float  # the new values' share in the average
    first_unbias: float  # 1 / (1 - BETA1 ** the number of updates)
    second_unbias: float


class Draw(NamedTuple):
    """What is random in one step. Backends get it as an array of int64, in this order."""

    first_row: int  # the batch's place in `Feed.order`
    n_rows: int
    mask_start: int  # in `Feed.masks`


class Feed(NamedTuple):
    """All that differs between the steps of a stretch, planned ahead and kept on the device."""

    block: Batch  # the rows that batches are taken from
    order: Array  # (rows,) int64: their shuffled order
    masks: Array  # a pool of dropout factors, or empty
    draws: Array  # (steps, 3) a `Draw` for each step
    steps: Array  # (steps, 5) a `Step` for each
    log: Array  # (steps, 2) each one's weighted log density, and its gradient's squared length
    cursor: Array  # (1,) int64: the number of the next step


class StepInputs(NamedTuple):
    """What one step takes from a `Feed`."""

    batch: Batch
    masks: Array  # flat
    step: Array  # (5,)


class Backend(ABC):
    """The operations that are written once for each kind of hardware."""

    name: str
    xp: Any = np
    resident_cells = 1 << 26  # of features, that a member may keep on the device between epochs
    # A summary evaluates the networks on so many rows at once, and draws so many coordinates of
    # particles. A CPU wants them to stay in its cache.
    summary_rows = 32
    summary_cells = 1 << 17
    # The same under evidence, where rows differ so much in cost that threads want small chunks.
    evidence_rows = 32
    evidence_cells = 1 << 22
    rounds_by_batch = True  # whether `product` may round a column differently among more columns

    def __init__(self, n_threads: int | None = None) -> None:
        self.n_threads = n_threads or threads.available_cores()

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Run independent pieces of work side by side, and return their results in order."""
        return threads.run(work, list(items), self.n_threads)

    def side_by_side(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Like `map`, for long work that shares no device array, such as training a member."""
        return self.map(work, items)

    def record(
        self, work: Callable[["Backend"], list[Array]], state: Sequence[Array]
    ) -> Callable[[int], list[Array]]:
        """Return a function that does some work so many times, and returns its last results.

        A backend may run `work` once and then repeat only its operations. So `work` must compute
        and allocate through the backend that it is given, and do the same in every call.
        `state` lists the arrays that it changes in place. The next call may overwrite the results.
        """

        def repeat(times: int) -> list[Array]:
            results = []
            for _ in range(times):
                threads.checkpoint()
                results = work(self)
            return results

        return repeat

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Return a new array on the device."""
        return self.xp.empty(shape, dtype)

    def full(self, shape: tuple[int, ...], value: float, dtype: Any) -> Array:
        """Return a new array of one value. Recorded work fills it only the first time."""
        return self.xp.full(shape, value, dtype)

    def write(self, values: Array, target: Array) -> None:
        """Copy a host array into the first rows of a device array."""
        target[: len(values)] = values

    def to_device(self, array: Array) -> Array:
        """Return an array where this backend computes. One that is there is not copied."""
        return array

    def upload(self, groups: Sequence[Iterable[Array]]) -> list[list[Array]]:
        """Return groups of host arrays on the device, in a single transfer."""
        return [list(group) for group in groups]

    def prepare(self, layouts: Iterable[Layout]) -> None:  # noqa: B027 (a host has nothing to do)
        """Bring these layouts to the device together, and not each at its first use."""

    def to_host(self, arrays: Sequence[Array]) -> list[Array]:
        """Return results of one type as NumPy's, in a single transfer."""
        return list(arrays)

    def begin_step(self, feed: Feed, out: StepInputs) -> None:
        """Write the inputs of the step at the cursor.

        A short batch is filled up with its own first rows, at a weight of 0.
        """
        number = feed.cursor[0]
        draw = Draw(*feed.draws[number].tolist())
        features, y, weights = out.batch
        rows = feed.order[draw.first_row : draw.first_row + draw.n_rows]
        if len(rows) < len(weights):
            rows = np.resize(rows, len(weights))
        # With its default mode, `take` would write to a temporary array first.
        feed.block.features.take(rows, axis=0, out=features, mode="clip")
        feed.block.y.take(rows, axis=1, out=y, mode="clip")
        feed.block.weights.take(rows, out=weights, mode="clip")
        weights[draw.n_rows :] = 0
        out.masks[:] = feed.masks[draw.mask_start :][: out.masks.size]
        out.step[:] = feed.steps[number]

    def end_step(self, feed: Feed, value: Array, squares: Array) -> None:
        """Log the results of `head` and `update`, and move the cursor on."""
        feed.log[feed.cursor[0]] = value, squares
        feed.cursor[0] += 1

    def take_rows(self, source: Array, rows: Array) -> Array:
        """Return source[rows] of a matrix."""
        return source[rows]

    def put_rows(self, source: Array, rows: Array, target: Array) -> None:
        """Set target[rows] = source, for matrices."""
        target[rows] = source

    def take_columns(self, source: Array, columns: Array, out: Array) -> None:
        """Write source[:, columns] of a matrix, transposed."""
        out[:] = source.T[columns]

    def add(self, source: Array, target: Array) -> None:
        """Add an array to another of its shape."""
        target += source

    def product(self, a: Array, b: Array, out: Array | None = None, add: bool = False) -> Array:
        """Return a @ b, written to `out` or added to it. Either factor may be a transposed view."""
        if out is not None and add:
            out += self.xp.dot(a, b)
            return out
        return self.xp.dot(a, b, out=out)

    def unmap(self, curves: Curves, z: Array) -> Array:
        """Return points z (D, n, M) in the user's units, (n, D, M) in float64, where z is."""
        y = np.empty((z.shape[1], len(z), z.shape[2]))
        for j, curve in enumerate(curves.each):
            y[:, j] = np.clip(curve.centre + curve.scale * curve.unbent(z[j]), *curve.support)
        return y

    def similarity(self, rows: Array, points: Array, variances: Array) -> Array:
        """Return a process's `similarity`. All the arrays are on the host, and in float64."""
        return similarity(rows, points, variances)

    @abstractmethod
    def log_prob(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        nodes: Sequence[int] | None = None,
        limits: Array | None = None,
    ) -> Array:
        """Return log p(own | parents), Eq. 22, of these nodes or of all, as (nodes, n, M)."""

    @abstractmethod
    def log_prob_grad(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        row_weights: Array,
        limits: Array | None = None,
    ) -> tuple[Array, Theta]:
        """Return `log_prob` (nodes, n) for y (D, n), and the gradient of its weighted sum."""

    @abstractmethod
    def condition(self, layout: Layout, theta: Theta, y: Array, output: int) -> Conditional:
        """Return an output's mixture given the dimensions before it in its node."""

    @abstractmethod
    def cdf(self, layout: Layout, theta: Theta, y: Array, probes: Array) -> Array:
        """Return the masses (D, n, P, M) of those mixtures below probes (D, n, P), for complete y.

        Walls do not count, and the masses of a class or an angle mean nothing.
        """

    @abstractmethod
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
        """Fill the NaNs among these nodes' outputs, in place and in order.

        Each value that was given gets its log density, conditional on what comes before it,
        written to `log_prob` (D, n, M), and each that is drawn gets the log probability of its
        limits, which is 0 without any. `innovations` (D, n, M) get each draw before any walls
        and cells, less its mean given what comes before it. A class counts by its number.
        """

    @abstractmethod
    def head(
        self, layout: Layout, head: OutputLayer, y: Array, row_weights: Array, out: OutputLayer
    ) -> Array:
        """Return Σ row_weights · log p(y) for y (D, n), and write its gradient to `out`."""

    @abstractmethod
    def activate(
        self, z: Array, bias: Array, keep: Array | None, residual: Array | None, out: Array
    ) -> None:
        """Write residual + keep · SiLU(z + bias) to `out`, and its derivative over z (H, n)."""

    def activate_backward(self, slope: Array, upstream: Array, bias_gradient: Array) -> None:
        """Turn the derivative that `activate` left into the gradient of z, and sum its rows."""
        slope *= upstream
        slope.sum(axis=1, out=bias_gradient)

    @abstractmethod
    def embed(self, features: Array, waves: Waves, out: Array) -> None:
        """Write the embeddings (P · N_MIXED, n) of the first P columns of features (n, F)."""

    @abstractmethod
    def embed_backward(self, features: Array, waves: Waves, upstream: Array, out: Waves) -> None:
        """Write the gradient of the waves, given that of the embeddings."""

    @abstractmethod
    def convolve(self, maps: Array, layer: Filter) -> Array:
        """Return the sums (O, Q, n) over the taps and the channels of maps (C, P, n)."""

    @abstractmethod
    def convolve_backward(
        self,
        maps: Array,
        layer: Filter,
        upstream: Array,
        by_weight: Array,
        by_maps: Array | None,
        add: bool,
    ) -> None:
        """Write the weights' gradient, given the sums'. Write or add the maps', if it is wanted."""

    @abstractmethod
    def connect(self, maps: Array, weights: Connection, out: Array) -> None:
        """Write each place's values (P, R, n), for maps (C, P, n)."""

    @abstractmethod
    def connect_backward(
        self, maps: Array, weights: Connection, upstream: Array, by_own: Array, by_maps: Array
    ) -> None:
        """Write the gradients of the places' own matrices and of the maps, given the values'."""

    @abstractmethod
    def update(self, buffers: Buffers, segments: Array, step: Array) -> Array:
        """Clip, take one AdamW step up the gradient, and average.

        Each row of `segments` is (start, stop, factor on the rate, weight decay). They follow
        each other from 0. `step` holds a `Step`.
        Returns the gradient's squared length. Where that is not finite, nothing is changed.
        """
