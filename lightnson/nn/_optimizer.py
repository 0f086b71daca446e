"""AdamW over one flat buffer, with a clipped gradient and a running average of the weights."""

from collections.abc import Mapping

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import BETA1, BETA2, Backend, Buffers, Step

# Until it reaches its horizon, the average spans about a ninth of the steps so far.
_EARLY_AVERAGING = 9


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
        self._places = {}
        segments = []
        start = 0
        for name, array in weights.items():
            stop = start + array.size
            self._places[name] = slice(start, stop), array.shape
            segments.append((start, stop, *settings[name]))
            start = stop
        self._segments = backend.to_device(np.array(segments, np.float64))
        flat = backend.to_device(np.concatenate([array.ravel() for array in weights.values()]))
        self.buffers = Buffers(*(backend.full(flat.shape, 0, flat.dtype) for _ in Buffers._fields))
        self.weights = self.named(self.buffers.values)
        self.gradients = self.named(self.buffers.gradient)
        self.average = self.buffers.average
        self.restart(flat)

    def named(self, flat: Array) -> dict[str, Array]:
        """Return the named views of a flat buffer."""
        return {name: flat[place].reshape(shape) for name, (place, shape) in self._places.items()}

    def restart(self, flat: Array) -> None:
        """Begin afresh from these values."""
        self.buffers.values[:] = self.buffers.average[:] = flat
        self.buffers.first_moment[:] = self.buffers.second_moment[:] = 0
        self.count = 0

    def plan(self, rates: Array) -> Array:
        """Return a `Step` for each of the next updates, as rows on the host, and count them."""
        numbers = self.count + 1 + np.arange(len(rates))
        self.count += len(rates)
        early_share = _EARLY_AVERAGING / (_EARLY_AVERAGING + numbers)
        fields = {
            "rate": rates,
            "max_norm": np.full(len(rates), self._max_norm),
            "averaging": np.maximum(1 / self._horizon, early_share),
            "first_unbias": 1 / (1 - BETA1**numbers),
            "second_unbias": 1 / (1 - BETA2**numbers),
        }
        return np.column_stack([fields[name] for name in Step._fields])

    def apply(self, backend: Backend, step: Array) -> Array:
        """Apply `gradients` unless their squared length, which is returned, is not finite.

        `step` is a row of the plan, on the device.
        """
        return backend.update(self.buffers, self._segments, step)

    def step(self, rate: float) -> Array:
        """Plan one update and apply it."""
        (planned,) = self.plan(np.array([rate]))
        return self.apply(self._backend, self._backend.to_device(planned))
