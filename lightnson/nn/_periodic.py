"""Learned periodic embeddings, with which a network can follow steps and fine detail in an input.

Each input gives several waves, which its own small matrix mixes down to a few features.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import N_MIXED, N_WAVES, Backend, Waves

_SLOWEST = 0.05  # as `Periodic.fastest`, for the first wave
_FIRST_GAIN = 0.1  # so that an input whose detail does not matter adds little noise

_NAMES = Waves(*(f"periodic.{field}" for field in Waves._fields))


def _waves(arrays: Mapping[str, Array]) -> Waves:
    return Waves(*(arrays[name] for name in _NAMES))


@dataclass(frozen=True)
class Periodic:
    """Embeds the first `n_inputs` features. It describes its weights as an `Encoder` does."""

    n_inputs: int
    fastest: float  # the last wave's typical first frequency, in turns for each unit of the input

    @property
    def width(self) -> int:
        """The number of features that it adds."""
        return self.n_inputs * N_MIXED

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each array of weights, by name."""
        each = Waves(frequency=(N_WAVES,), phase=(N_WAVES,), mix=(N_MIXED, N_WAVES), gain=())
        return {name: (self.n_inputs, *shape) for name, shape in zip(_NAMES, each, strict=True)}

    @property
    def decayed(self) -> set[str]:
        """The names of the weights that weight decay shrinks."""
        return {_NAMES.mix, _NAMES.gain}

    def initial_weights(self, rng: "np.random.Generator") -> dict[str, Array]:
        """Return waves from slow to fast, with small gains."""
        shape = self.n_inputs, N_WAVES
        waves = Waves(
            frequency=rng.normal(size=shape) * np.geomspace(_SLOWEST, self.fastest, N_WAVES),
            phase=rng.random(shape),
            # A wave has a mean square of 1/2, so their mixture has one of 1.
            mix=rng.normal(size=(self.n_inputs, N_MIXED, N_WAVES)) * np.sqrt(2 / N_WAVES),
            gain=np.full(self.n_inputs, _FIRST_GAIN),
        )
        return dict(zip(_NAMES, waves, strict=True))

    def forward(self, backend: Backend, weights: Mapping[str, Array], features: Array) -> Array:
        """Return the embeddings (width, n) of features (n, F)."""
        out = backend.empty((self.width, len(features)), features.dtype)
        backend.embed(features, _waves(weights), out)
        return out

    def backward(
        self,
        backend: Backend,
        weights: Mapping[str, Array],
        features: Array,
        upstream: Array,
        gradients: Mapping[str, Array],
    ) -> None:
        """Write the weights' gradients, given the embeddings'."""
        backend.embed_backward(features, _waves(weights), upstream, _waves(gradients))
