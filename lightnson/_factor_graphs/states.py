"""Arrays with an entry for each state of each variable, placed like `Flat.unary`."""

import numpy as np

from lightnson.backends.arrays import Array

from .kernels.flat import Flat


def allowed_states(labels: Array, first_state: Array) -> Array:
    """Return which states agree with labels (V,), in which -1 allows every state."""
    allowed = np.repeat(labels < 0, np.diff(first_state))
    allowed[(first_state[:-1] + labels)[labels >= 0]] = True
    return allowed


def restricted(flat: Flat, allowed: Array) -> Flat:
    """Forbid the states that are not `allowed`."""
    return flat._replace(unary=np.where(allowed, flat.unary, np.inf))


def clamped(flat: Flat, labels: Array) -> Flat:
    """Forbid all other states of the variables whose label is not -1."""
    return restricted(flat, allowed_states(labels, flat.first_state))


def likeliest(probabilities: Array, first_state: Array) -> Array:
    """Return each variable's most probable state (V,), and the first of them if several tie."""
    first = first_state[:-1]
    highest = np.repeat(np.maximum.reduceat(probabilities, first), np.diff(first_state))
    peaks = np.flatnonzero(probabilities == highest)
    return peaks[np.searchsorted(peaks, first)] - first
