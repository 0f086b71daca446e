"""What a backend must do. `layout.py` defines the node that these operations act on.

Arrays are batch last, C-contiguous and of the layout's float type. Outputs ``y`` are
(D, n, M): M points for each of the n rows of θ. Nothing is checked here.

The four operations on nodes (`log_prob`, `log_prob_grad`, `condition` and `sample`) take host or
device arrays, and answer where y is. The others serve training, and take device arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from . import threads
from .arrays import Array
from .layout import Layout, Theta

T = TypeVar("T")
R = TypeVar("R")

BETA1 = 0.9
BETA2 = 0.99
EPSILON = 1e-8  # Adam's constants


class Conditional(NamedTuple):
    """One output's mixture, Eq. 23, in the units of y. Each field is (N, n, M)."""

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
    y: Array  # (D, n)
    weights: Array  # (n,)


class Head(NamedTuple):
    """The output layer's inputs for a batch, or the gradients with respect to them."""

    hidden: Array  # (H, n)
    weights: Array  # (S, H)
    bias: Array  # (R,)
    offset: Array  # (V, n)


class Buffers(NamedTuple):
    """The optimizer's flat arrays, all of one length."""

    values: Array
    gradient: Array
    first_moment: Array
    second_moment: Array
    average: Array


class Step(NamedTuple):
    """The scalars of one update."""

    rate: float
    number: int  # 1 for the first update
    max_norm: float  # a longer gradient is scaled down to this
    averaging: float  # the new values' share in the average


class Backend(ABC):
    """The operations that are written once for each kind of hardware."""

    name: str
    xp: Any = np
    batch_factor = 1  # by how much a batch can grow before a step takes longer
    resident_cells = 1 << 26  # of features, that a member may keep on the device between epochs

    def __init__(self, n_threads: int | None = None) -> None:
        self.n_threads = n_threads or threads.available_cores()

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Run independent pieces of work side by side, and return their results in order."""
        return threads.run(work, list(items), self.n_threads)

    def to_device(self, array: Array) -> Array:
        """Return an array where this backend computes. One that is there is not copied."""
        return array

    def to_host(self, arrays: Sequence[Array]) -> list[Array]:
        """Return results of one type as NumPy's, in a single transfer."""
        return list(arrays)

    def permutation(self, n: int, rng: "np.random.Generator") -> Array:
        """Return the numbers below n in random order."""
        return rng.permutation(n)

    def gather(self, block: Batch, rows: Array) -> Batch:
        """Return a copy of some rows."""
        return Batch(block.features.take(rows, 0), block.y.take(rows, 1), block.weights[rows])

    def product(self, a: Array, b: Array, out: Array | None = None, add: bool = False) -> Array:
        """Return a @ b, written to `out` or added to it. Either factor may be a transposed view."""
        if out is not None and add:
            out += self.xp.dot(a, b)
            return out
        return self.xp.dot(a, b, out=out)

    @abstractmethod
    def log_prob(
        self, layout: Layout, theta: Theta, y: Array, nodes: Sequence[int] | None = None
    ) -> Array:
        """Return log p(own | parents), Eq. 22, of these nodes or of all, as (nodes, n, M)."""

    @abstractmethod
    def log_prob_grad(
        self, layout: Layout, theta: Theta, y: Array, row_weights: Array
    ) -> tuple[Array, Theta]:
        """Return `log_prob` (nodes, n) for y (D, n), and the gradient of its weighted sum."""

    @abstractmethod
    def condition(self, layout: Layout, theta: Theta, y: Array, output: int) -> Conditional:
        """Return an output's mixture given the dimensions before it in its node."""

    @abstractmethod
    def sample(
        self,
        layout: Layout,
        theta: Theta,
        y: Array,
        noise: Noise,
        nodes: range,
        log_prob: Array | None = None,
    ) -> None:
        """Fill the NaNs among these nodes' outputs, in place and in order.

        Each value that was given gets its log density, conditional on what comes before it,
        written to `log_prob` (D, n, M), and each that is drawn gets 0.
        """

    @abstractmethod
    def head(self, layout: Layout, head: Head, y: Array, row_weights: Array, out: Head) -> Array:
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
    def update(self, buffers: Buffers, segments: Array, step: Step) -> Array:
        """Clip, take one AdamW step up the gradient, and average.

        Each row of `segments` is (start, stop, factor on the rate, weight decay).
        Returns the gradient's squared length. Where that is not finite, nothing is changed.
        """
