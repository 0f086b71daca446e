"""What a network that reads x must do."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .noise import Masks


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

    @property
    def cost(self) -> int:
        """The multiplications of a forward pass for one row."""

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
