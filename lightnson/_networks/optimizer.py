"""AdamW over one flat buffer, with a clipped gradient and a running average of the weights."""

from collections.abc import Mapping

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend, Buffers, Step


class AdamW:
    """Maximises. `weights` and `gradients` are named views of its buffers.

    Args:
        backend: Where the update runs.
        weights: The starting values, which are copied to the device.
        settings: For each name, its factor on the learning rate and its weight decay.
        max_norm: The length to which a longer gradient is scaled down.
        horizon: About how many steps the average spans.
    """

    def __init__(
        self,
        backend: Backend,
        weights: Mapping[str, Array],
        settings: Mapping[str, tuple[float, float]],
        max_norm: float,
        horizon: float,
    ) -> None:
        self._backend = backend
        self._max_norm = max_norm
        self._horizon = horizon
        ends = np.cumsum([array.size for array in weights.values()])
        self._places = {
            name: (int(end - array.size), int(end), array.shape)
            for (name, array), end in zip(weights.items(), ends, strict=True)
        }
        segments = [(a, b, *settings[name]) for name, (a, b, _) in self._places.items()]
        self._segments = backend.to_device(np.array(segments, np.float64))
        flat = backend.to_device(np.concatenate([array.ravel() for array in weights.values()]))
        self._buffers = Buffers(*(backend.xp.zeros_like(flat) for _ in Buffers._fields))
        self.weights = self.named(self._buffers.values)
        self.gradients = self.named(self._buffers.gradient)
        self.average = self._buffers.average
        self.restart(flat)

    def named(self, flat: Array) -> dict[str, Array]:
        """Return the named views of a flat buffer."""
        return {name: flat[a:b].reshape(shape) for name, (a, b, shape) in self._places.items()}

    def restart(self, flat: Array) -> None:
        """Begin afresh from these values."""
        self._buffers.values[:] = self._buffers.average[:] = flat
        self._buffers.first_moment[:] = self._buffers.second_moment[:] = 0
        self.count = 0

    def step(self, rate: float) -> Array:
        """Apply `gradients` unless their squared length, which is returned, is not finite."""
        self.count += 1
        averaging = max(1 / self._horizon, 9 / (9 + self.count))  # short while it is young
        step = Step(rate, self.count, self._max_norm, averaging)
        return self._backend.update(self._buffers, self._segments, step)
