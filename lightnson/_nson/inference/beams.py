"""A beam search among the kernels' centres, which finds narrow peaks that draws would miss."""

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend, Noise

from .components import Component, fill
from .weights import gather

_PATHS = 32


def beams(backend: Backend, component: Component, given: Array) -> Array:
    """Return dense points (D, n, paths), the densest first, given (D, n)."""
    layout, theta, *_ = component
    known = ~np.isnan(given)
    z = np.repeat(np.nan_to_num(given)[..., None], _PATHS, axis=2)
    scores = np.full((given.shape[1], 1, _PATHS), -np.inf, layout.dtype)
    scores[..., 0] = 0
    for index, node in enumerate(layout.nodes):
        for output in node.outputs:
            centres = backend.condition(layout, theta, z, output).centres.swapaxes(0, 1)
            n, n_kernels, _ = centres.shape
            values = np.where(known[output, :, None, None], given[output, :, None, None], centres)
            # Only the node's own dimensions are ever written or read.
            points = np.empty((len(z), n, n_kernels * _PATHS), layout.dtype)
            for j in node.parents + node.outputs:
                points[j].reshape(values.shape)[...] = values if j == output else z[j, :, None]
            unused = Noise(points, points)  # since nothing is drawn
            terms = fill(backend, component, points, unused, range(index, index + 1))[output]
            candidates = scores + terms.reshape(values.shape)
            candidates[known[output], 1:] = -np.inf  # they are all the same
            best = np.argsort(-candidates.reshape(n, -1), axis=1)[:, :_PATHS]
            z = gather(z, best % _PATHS)
            z[output] = np.take_along_axis(values.reshape(n, -1), best, axis=1)
            scores = np.take_along_axis(candidates.reshape(n, -1), best, axis=1)[:, None]
    return z
