"""The multilayer perceptron: SiLU layers with dropout, and a residual link between equal widths."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .noise import Masks

# The first layer's biases spread its units' bends over the standardised inputs.
_FIRST_BIAS_RANGE = 1.0
_LATER_BIAS_RANGE = 0.1


class Layer(NamedTuple):
    """What a layer's forward pass leaves for its backward pass."""

    inputs: Array
    slope: Array  # the derivative of each activation with respect to its weighted sum
    residual: bool


def _matrix(layer: int) -> str:
    return f"layer{layer}.weight"


def _bias(layer: int) -> str:
    return f"layer{layer}.bias"


@dataclass(frozen=True)
class MLP:
    """An `Encoder` of dense layers. With no layers, it passes the features on."""

    n_features: int
    layer_widths: tuple[int, ...]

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
        return shapes

    @property
    def decayed(self) -> set[str]:
        return {_matrix(i) for i in range(len(self.layer_widths))}

    @property
    def cost(self) -> int:
        return sum(n_in * n_out for n_in, n_out in self._sizes)

    def initial_weights(self, rng: "np.random.Generator") -> dict[str, Array]:
        weights = {}
        for i, (n_in, n_out) in enumerate(self._sizes):
            # This scale keeps the activations near unit size.
            weights[_matrix(i)] = rng.normal(size=(n_out, n_in)) / np.sqrt(max(n_in, 1))
            bias_range = _FIRST_BIAS_RANGE if i == 0 else _LATER_BIAS_RANGE
            weights[_bias(i)] = rng.uniform(-1, 1, n_out) * bias_range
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
            out = backend.empty(z.shape, z.dtype)
            residual = i > 0 and len(z) == len(x)
            keep = dropout.take(z) if dropout and i >= self._first_masked else None
            backend.activate(z, weights[_bias(i)], keep, x if residual else None, out)
            tape.append(Layer(x, z, residual))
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
            inputs, slope, residual = tape[i]
            backend.activate_backward(slope, upstream, gradients[_bias(i)])
            backend.product(slope, inputs.T, gradients[_matrix(i)])
            if i > 0:
                through = upstream if residual else None
                upstream = backend.product(weights[_matrix(i)].T, slope, through, add=residual)
