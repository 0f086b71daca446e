"""Weighted rows as repeated ones."""

import numpy as np

from lightnson._nson.inference.weights import resample
from lightnson.backends.arrays import Array


def shuffle(weights: Array, rng: "np.random.Generator") -> Array:
    """Return as many indices as weights, in random order, and each as often as its weight says.

    Equal weights give a permutation. Weights on the gradient would not do: clipping and Adam
    would damp the few batches that hold a heavy row, and so take weight from it.
    """
    order = rng.permutation(len(weights))
    if weights.min() == weights.max():
        return order
    return rng.permutation(order[resample(weights[order], len(weights), rng.random())])
