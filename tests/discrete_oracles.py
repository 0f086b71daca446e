"""The truth about small factor graphs, by listing every labeling. It imports no lightnson."""

import itertools

import numpy as np
from scipy.special import logsumexp


def joint_energies(n_states, factors, evidence=None):
    """The energy of every labeling, with an axis for each variable."""
    total = np.zeros(n_states)
    for labels in itertools.product(*map(range, n_states)):
        agrees = all(labels[v] == state for v, state in (evidence or {}).items())
        terms = (np.asarray(table)[tuple(labels[v] for v in scope)] for scope, table in factors)
        total[labels] = sum(terms) if agrees else np.inf
    return total


def log_z(energies):
    return logsumexp(-energies)


def marginal(energies, scope):
    return np.einsum(np.exp(-energies - log_z(energies)), range(energies.ndim), list(scope))


def potts_table(k, weight):
    return np.where(np.eye(k), 0.0, weight)


def truncated_table(k, weight, cap, power):
    return np.minimum(weight * np.abs(np.subtract.outer(range(k), range(k))) ** power, cap)


def spring_table(shape, offset, stiffness, cyclic):
    places = np.array(list(np.ndindex(*shape)))
    gaps = places[None] - places[:, None] - np.asarray(offset)
    for axis in cyclic:
        turns = shape[axis] * np.arange(-20, 21)
        gaps[..., axis] = np.abs(gaps[..., axis, None] + turns).min(axis=-1)
    return gaps**2 @ np.asarray(stiffness)
