"""`MLP`: dense layers and a linear output layer, with their weights."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lightnson._base import checks, limits
from lightnson._base.checks import Seed
from lightnson._base.devices import batch_last, largest, placed
from lightnson.backends import get_backend
from lightnson.backends.arrays import Array

from ._layers import DenseLayers

_MATRIX = "output.weight"
_BIAS = "output.bias"
_OUTPUT_GAIN = 0.01  # so that training starts from about θ = 0


class MLP:
    """A multilayer perceptron with its backward pass: the layers of an `NSON`, and a linear one.

    Each hidden layer is a SiLU, with a residual link where two widths are equal. The output layer
    starts small. Inputs should have a deviation of about 1.

    Call it on X (n, n_inputs) for its outputs (n, n_outputs) and a function `backward`. That takes
    a loss's gradient with respect to those outputs, and returns the gradients of the `weights`,
    under the same names. With ``backend="gpu"``, all of these are on the device.

    Args:
        n_inputs: The columns of X.
        hidden: The widths of the hidden layers; () for a linear model.
        n_outputs: The width of the output layer, such as `Head.n_parameters`.
        backend: "cpu", "gpu" or "numpy"; None reads ``LIGHTNSON_BACKEND``, and else means "cpu".
        dtype: "float32" or "float64".
        random_state: A seed or a NumPy generator, for the starting weights.

    >>> import numpy as np
    >>> import lightnson as ln
    >>> net = ln.nn.MLP(3, (16,), 2, random_state=0)
    >>> outputs, backward = net(np.ones((5, 3)))
    >>> backward(outputs)["output.weight"].shape
    (2, 16)
    """

    def __init__(
        self,
        n_inputs: int,
        hidden: Sequence[int],
        n_outputs: int,
        *,
        backend: str | None = None,
        dtype: str = "float32",
        random_state: Seed = None,
    ) -> None:
        layers = DenseLayers(checks.integer("n_inputs", n_inputs, 0), checks.widths(hidden))
        shape = checks.integer("n_outputs", n_outputs, 1), layers.width
        sizes = itertools.pairwise([layers.n_features, *layers.layer_widths, shape[0]])
        limits.refuse_count("weights", sum(a * b for a, b in sizes), limits.PARAMETERS)
        dtype = checks.float_type(dtype)
        rng = checks.generator(random_state)
        self._backend = get_backend(backend)
        self._layers = layers
        weights = layers.initial_weights(rng)
        weights[_MATRIX] = rng.normal(size=shape) * _OUTPUT_GAIN / np.sqrt(max(layers.width, 1))
        weights[_BIAS] = np.zeros(n_outputs)
        self._weights = {
            name: self._backend.to_device(w.astype(dtype)) for name, w in weights.items()
        }

    @property
    def weights(self) -> dict[str, Array]:
        """A dict of arrays, for an optimizer to change in place. Set it to restore earlier ones."""
        return self._weights

    @weights.setter
    def weights(self, weights: Mapping[str, Array]) -> None:
        self._weights.update(self._copied(weights))  # an optimizer goes on holding the same dict

    def __getstate__(self) -> dict[str, Any]:
        # The arrays themselves, so that an optimizer in the same pickle goes on sharing them.
        sizes = self._layers.n_features, self._layers.layer_widths
        return {"sizes": sizes, "backend": self._backend.name, "weights": self._weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._layers = DenseLayers(*state["sizes"])
        self._backend = get_backend(state["backend"])
        self._weights = state["weights"]

    def __repr__(self) -> str:
        layers = self._layers
        return f"MLP({layers.n_features}, {layers.layer_widths}, {len(self.weights[_BIAS])})"

    def __call__(self, X: Any) -> tuple[Array, Callable[[Any], dict[str, Array]]]:
        """Return the outputs, and the function that takes their gradient to the weights'."""
        backend = self._backend
        weights = self._copied(self._weights)  # a step must not change what `backward` reads
        dtype = weights[_BIAS].dtype
        x = placed("X", X, backend, ("n", self._layers.n_features))
        largest("X", x, backend)
        hidden, tape = self._layers.forward(backend, weights, x.T.astype(dtype, order="C"))
        outputs = backend.product(weights[_MATRIX], hidden)
        outputs += weights[_BIAS][:, None]

        def backward(gradient: Any) -> dict[str, Array]:
            upstream = batch_last(placed("gradient", gradient, backend, outputs.T.shape), dtype)
            found = {name: backend.empty(w.shape, dtype) for name, w in weights.items()}
            found[_BIAS] = upstream.sum(axis=1)
            backend.product(upstream, hidden.T, found[_MATRIX])
            by_hidden = backend.product(weights[_MATRIX].T, upstream)
            own_tape = [layer._replace(slope=layer.slope.copy()) for layer in tape]  # it is used up
            self._layers.backward(backend, weights, own_tape, by_hidden, found)
            return found

        return outputs.T, backward

    def _copied(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """Return a copy of some weights as compiled code relies on them, whatever the user set."""
        bias = self._weights[_BIAS]
        last = {_MATRIX: (len(bias), self._layers.width), _BIAS: (len(bias),)}
        dtype = checks.float_type(bias.dtype)
        return {
            name: placed(name, weights.get(name), self._backend, shape).astype(dtype, order="C")
            for name, shape in (self._layers.shapes | last).items()
        }
