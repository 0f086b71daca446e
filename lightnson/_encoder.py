"""The MLP that reads x: SiLU layers with dropout, and a residual link between equal widths."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .backends.families import Array
from .backends.protocol import Backend


class Layer(NamedTuple):
    """What a layer's forward pass leaves for its backward pass."""

    inputs: Array
    slope: Array
    residual: bool


def initial_weights(
    n_inputs: int, widths: Sequence[int], rng: "np.random.Generator"
) -> dict[str, Array]:
    """Return random weights that keep the activations near unit size."""
    weights = {}
    for i, (before, width) in enumerate(itertools.pairwise([n_inputs, *widths])):
        weights[f"layer{i}.weight"] = rng.normal(size=(width, before)) / np.sqrt(max(before, 1))
        weights[f"layer{i}.bias"] = rng.uniform(-1, 1, width) * (1.0 if i == 0 else 0.1)
    return weights


class Strip:
    """Random arrays cut from one long strip, which is cheaper than drawing each afresh."""

    _SLACK = 1 << 16

    def __init__(self, values: Array, rng: "np.random.Generator") -> None:
        self._values, self._rng = values, rng

    @classmethod
    def dropout(cls, rate: float, size: int, dtype: Array, rng: "np.random.Generator") -> "Strip":
        """Return masks of up to `size` entries: zeros and 1 / (1 - rate)."""
        return cls(((rng.random(size + cls._SLACK) >= rate) / (1 - rate)).astype(dtype), rng)

    @classmethod
    def normal(cls, scale: float, size: int, dtype: Array, rng: "np.random.Generator") -> "Strip":
        """Return Gaussian noise of up to `size` entries."""
        return cls(rng.normal(0, scale, size + cls._SLACK).astype(dtype), rng)

    def on(self, backend: Backend) -> "Strip":
        """Return the strip on a backend's device."""
        return Strip(backend.to_device(self._values), self._rng)

    def cut(self, like: Array) -> Array:
        """Return a piece in the shape of an array."""
        start = int(self._rng.random() * self._SLACK)
        return self._values[start : start + like.size].reshape(like.shape)


def forward(
    backend: Backend,
    weights: Mapping[str, Array],
    depth: int,
    x: Array,
    dropout: Strip | None = None,
) -> tuple[Array, list[Layer]]:
    """Return the last activations (H, n) for inputs (F, n), and the tape for `backward`."""
    tape = []
    for i in range(depth):
        z = backend.product(weights[f"layer{i}.weight"], x)
        out, residual = backend.xp.empty_like(z), i > 0 and len(z) == len(x)
        # The first layer is spared, so the residual links carry x past the noise.
        keep = dropout.cut(z) if dropout and (i > 0 or depth == 1) else None
        backend.activate(z, weights[f"layer{i}.bias"], keep, x if residual else None, out)
        tape.append(Layer(x, z, residual))
        x = out
    return x, tape


def backward(
    backend: Backend,
    weights: Mapping[str, Array],
    tape: Sequence[Layer],
    upstream: Array,
    gradients: Mapping[str, Array],
) -> None:
    """Write the weights' gradients, given the last activations'. Uses up that and the tape."""
    for i in reversed(range(len(tape))):
        inputs, slope, residual = tape[i]
        backend.activate_backward(slope, upstream, gradients[f"layer{i}.bias"])
        backend.product(slope, inputs.T, gradients[f"layer{i}.weight"])
        if i > 0:
            through = upstream if residual else None
            upstream = backend.product(weights[f"layer{i}.weight"].T, slope, through, add=residual)
