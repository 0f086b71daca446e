"""What a network that reads x must do, and its dense layers: SiLU, dropout and residual links."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from ._periodic import Periodic

N_STARTS = 1 << 16  # so many different arrays come from one pool

# The first layer's biases spread its units' bends over the standardised inputs.
_FIRST_BIAS_RANGE = 1.0
_LATER_BIAS_RANGE = 0.1
_READS_EMBEDDINGS = "layer0.embedded"  # the first layer's second matrix


def dropout_pool(rate: float, size: int, dtype: Array, rng: "np.random.Generator") -> Array:
    """Return factors of 0 or 1 / (1 - rate), enough for `size` of them from any start.

    Taking a stretch of such a pool is much cheaper than drawing new numbers.
    """
    kept = rng.random(size + N_STARTS) >= rate
    return (kept / (1 - rate)).astype(dtype)


class Masks:
    """The dropout masks of one step, which the layers take in turn from one flat array."""

    def __init__(self, factors: Array) -> None:
        self._factors = factors

    def take(self, like: Array) -> Array:
        """Return the next mask, in the shape of an array."""
        mask = self._factors[: like.size].reshape(like.shape)
        self._factors = self._factors[like.size :]
        return mask


class Encoder(Protocol):
    """Turns features (F, n) into the activations (H, n) that an output layer reads.

    An encoder is a description and holds no weights. It alone knows what they are called.
    """

    @property
    def width(self) -> int:
        """H, the number of activations that it returns for a row."""

    @property
    def layer_widths(self) -> tuple[int, ...]:
        """The number of activations that each layer holds for a row."""

    @property
    def n_masked(self) -> int:
        """The number of a row's activations that dropout applies to."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each array of weights, by name."""

    @property
    def tables(self) -> dict[str, Array]:
        """Arrays of indices, which the passes look for among the weights, on the same device."""

    @property
    def decayed(self) -> set[str]:
        """The names of the weights that weight decay shrinks."""

    def initial_weights(self, rng: "np.random.Generator") -> dict[str, Array]:
        """Return random weights to start from."""

    def forward(
        self,
        backend: Backend,
        weights: Mapping[str, Array],
        features: Array,
        dropout: Masks | None = None,
    ) -> tuple[Array, Any]:
        """Return the activations, and a tape of what `backward` needs."""

    def backward(
        self,
        backend: Backend,
        weights: Mapping[str, Array],
        tape: Any,
        upstream: Array,
        gradients: Mapping[str, Array],
    ) -> None:
        """Write the weights' gradients, given the activations'. Overwrites those and the tape."""


class Layer(NamedTuple):
    """What a layer's forward pass leaves for its backward pass."""

    inputs: Array
    slope: Array  # the derivative of each activation with respect to its weighted sum
    residual: bool
    embedded: Array | None = None  # further inputs, of the first layer


def _matrix(layer: int) -> str:
    return f"layer{layer}.weight"


def _bias(layer: int) -> str:
    return f"layer{layer}.bias"


@dataclass(frozen=True)
class DenseLayers:
    """An `Encoder` of dense layers. With no layers, it passes the features on."""

    n_features: int
    layer_widths: tuple[int, ...]
    embedding: Periodic | None = None  # the first layer reads it beside the features

    @classmethod
    def from_weights(cls, n_features: int, weights: Mapping[str, Array]) -> Self:
        """Return the MLP whose layers are among these weights."""
        widths: list[int] = []
        while _bias(len(widths)) in weights:
            widths.append(len(weights[_bias(len(widths))]))
        return cls(n_features, tuple(widths))

    @property
    def _sizes(self) -> list[tuple[int, int]]:
        """The number of inputs and of outputs of each layer."""
        return list(itertools.pairwise([self.n_features, *self.layer_widths]))

    @property
    def width(self) -> int:
        return self.layer_widths[-1] if self.layer_widths else self.n_features

    @property
    def _first_masked(self) -> int:
        """The first of several layers is spared, so the residual links carry x past the noise."""
        return 1 if len(self.layer_widths) > 1 else 0

    @property
    def n_masked(self) -> int:
        return sum(self.layer_widths[self._first_masked :])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for i, (n_in, n_out) in enumerate(self._sizes):
            shapes[_matrix(i)] = (n_out, n_in)
            shapes[_bias(i)] = (n_out,)
        if self.embedding:
            shapes |= self.embedding.shapes
            shapes[_READS_EMBEDDINGS] = self.layer_widths[0], self.embedding.width
        return shapes

    @property
    def tables(self) -> dict[str, Array]:
        return {}

    @property
    def decayed(self) -> set[str]:
        matrices = {_matrix(i) for i in range(len(self.layer_widths))}
        if self.embedding:
            return matrices | {_READS_EMBEDDINGS} | self.embedding.decayed
        return matrices

    def initial_weights(self, rng: "np.random.Generator") -> dict[str, Array]:
        weights = {}
        for i, (n_in, n_out) in enumerate(self._sizes):
            # This scale keeps the activations near unit size.
            weights[_matrix(i)] = rng.normal(size=(n_out, n_in)) / np.sqrt(max(n_in, 1))
            bias_range = _FIRST_BIAS_RANGE if i == 0 else _LATER_BIAS_RANGE
            weights[_bias(i)] = rng.uniform(-1, 1, n_out) * bias_range
        if self.embedding:
            weights |= self.embedding.initial_weights(rng)
            shape = self.shapes[_READS_EMBEDDINGS]
            weights[_READS_EMBEDDINGS] = rng.normal(size=shape) / np.sqrt(self.embedding.width)
        return weights

    def forward(
        self,
        backend: Backend,
        weights: Mapping[str, Array],
        features: Array,
        dropout: Masks | None = None,
    ) -> tuple[Array, list[Layer]]:
        x = features
        tape = []
        for i in range(len(self.layer_widths)):
            z = backend.product(weights[_matrix(i)], x)
            embedded = None
            if i == 0 and self.embedding:
                embedded = self.embedding.forward(backend, weights, features.T)
                backend.product(weights[_READS_EMBEDDINGS], embedded, z, add=True)
            out = backend.empty(z.shape, z.dtype)
            residual = i > 0 and len(z) == len(x)
            keep = dropout.take(z) if dropout and i >= self._first_masked else None
            backend.activate(z, weights[_bias(i)], keep, x if residual else None, out)
            tape.append(Layer(x, z, residual, embedded))
            x = out
        return x, tape

    def backward(
        self,
        backend: Backend,
        weights: Mapping[str, Array],
        tape: Sequence[Layer],
        upstream: Array,
        gradients: Mapping[str, Array],
    ) -> None:
        for i in reversed(range(len(tape))):
            inputs, slope, residual, embedded = tape[i]
            backend.activate_backward(slope, upstream, gradients[_bias(i)])
            backend.product(slope, inputs.T, gradients[_matrix(i)])
            if i > 0:
                through = upstream if residual else None
                upstream = backend.product(weights[_matrix(i)].T, slope, through, add=residual)
            elif self.embedding and embedded is not None:
                backend.product(slope, embedded.T, gradients[_READS_EMBEDDINGS])
                upstream = backend.product(weights[_READS_EMBEDDINGS].T, slope)
                self.embedding.backward(backend, weights, inputs.T, upstream, gradients)

    def feature_gradient(
        self, backend: Backend, weights: Mapping[str, Array], tape: Sequence[Layer], upstream: Array
    ) -> Array:
        """Return the features' gradient, after `backward`. It is right for those not embedded."""
        return backend.product(weights[_matrix(0)].T, tape[0].slope) if tape else upstream
