"""AdamW over one flat buffer, with a clipped gradient and a running average of the weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._base.devices import is_on_device, placed
from lightnson.backends import get_backend
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import BETA1, BETA2, Backend, Buffers, Step

# Until it reaches its horizon, the average spans about a ninth of the steps so far.
_EARLY_AVERAGING = 9
_NO_LIMIT = 1e15  # on a gradient's length; the update squares it, in float32


class FlatAdamW:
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


def _not_negative(name: str, value: Any) -> float:
    return (
        0.0 if np.isscalar(value) and value == 0 else checks.number(f"{name}, unless 0,", value, 0)
    )


class AdamW:
    """The optimizer of an `NSON`, for any named arrays. It minimises.

    Args:
        weights: A dict of arrays of one float type, such as `MLP.weights`. They may be on a GPU.
        learning_rate: About how far a weight moves in one step.
        weight_decay: How fast matrices shrink, beside the learning rate. Vectors do not.
        max_norm: The length to which a longer gradient is scaled down; None for no limit.
        backend: "cpu", "gpu" or "numpy". None means "gpu" for weights that are on one. Else it
            reads ``LIGHTNSON_BACKEND``, or means "cpu".

    Attributes:
        learning_rate: Set it between steps for a schedule.

    >>> import numpy as np
    >>> import lightnson as ln
    >>> weights = {"w": np.array([3.0])}
    >>> optimizer = ln.nn.AdamW(weights, learning_rate=0.1)
    >>> for _ in range(200):
    ...     optimizer.step({"w": 2 * (weights["w"] - 1)})  # the gradient of (w - 1)²
    >>> weights["w"].round(2)
    array([1.])
    """

    def __init__(
        self,
        weights: Mapping[str, Array],
        *,
        learning_rate: float = 3e-3,
        weight_decay: float = 0.01,
        max_norm: float | None = 1.0,
        backend: str | None = None,
    ) -> None:
        arrays = list(weights.values()) if isinstance(weights, Mapping) else []
        on_device = any(map(is_on_device, arrays))
        if not arrays or not all(
            is_on_device(w) if on_device else type(w) is np.ndarray for w in arrays
        ):
            raise ValueError("weights must be a dict of arrays on one device, such as net.weights")
        if {checks.float_type(w.dtype) for w in arrays} != {arrays[0].dtype.name}:
            raise ValueError("weights must all have the same dtype")
        self.learning_rate = learning_rate
        self._rate()
        self._weights = weights
        self._decay = _not_negative("weight_decay", weight_decay)
        self._max_norm = _NO_LIMIT if max_norm is None else checks.number("max_norm", max_norm, 0)
        self._begin(get_backend(backend or ("gpu" if on_device else None)))

    def _begin(self, backend: Backend) -> None:
        self._backend = backend
        weights = {name: placed(name, w, backend, w.shape) for name, w in self._weights.items()}
        settings = {name: (1.0, self._decay * (len(w.shape) > 1)) for name, w in weights.items()}
        self._flat = FlatAdamW(backend, weights, settings, self._max_norm, horizon=1)

    def _rate(self) -> float:
        return _not_negative("learning_rate", self.learning_rate)

    def __getstate__(self) -> dict[str, Any]:
        buffers = self._flat.buffers
        return {
            "weights": self._weights,
            "settings": (self.learning_rate, self._decay, self._max_norm, self._backend.name),
            "moments": self._backend.to_host([buffers.first_moment, buffers.second_moment]),
            "count": self._flat.count,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._weights = state["weights"]
        self.learning_rate, self._decay, self._max_norm, backend = state["settings"]
        self._begin(get_backend(backend))
        self._backend.write(state["moments"][0], self._flat.buffers.first_moment)
        self._backend.write(state["moments"][1], self._flat.buffers.second_moment)
        self._flat.count = state["count"]

    def step(self, gradients: Mapping[str, Array]) -> None:
        """Change the weights in place, given a loss's gradients under the same names.

        Gradients that are not finite are an error, and then nothing changes.
        """
        backend = self._backend
        flat = self._flat
        rate = self._rate()
        if not isinstance(gradients, Mapping) or gradients.keys() != flat.weights.keys():
            raise ValueError(
                f"gradients must be a dict with the keys {checks.listed([*flat.weights])}"
            )
        for name, own in flat.weights.items():
            own[...] = placed(name, self._weights[name], backend, own.shape)
            gradient = placed(f"gradients[{name!r}]", gradients[name], backend, own.shape)
            np.negative(gradient, out=flat.gradients[name])
        (squares,) = backend.to_host([backend.xp.asarray(flat.step(rate))])
        if not np.isfinite(squares):
            flat.count -= 1
            raise ValueError("the gradients are not finite, or so large that their length is not")
        for name, own in flat.weights.items():
            target = self._weights[name]
            target[...] = own if is_on_device(target) else backend.to_host([own])[0]
