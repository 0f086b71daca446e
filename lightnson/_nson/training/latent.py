"""Stand-ins on the real line for outputs of any kind, for linear fits and for graphs."""

import math
from collections.abc import Sequence

import numpy as np

from lightnson._columns.kinds.category import class_scores
from lightnson.backends.arrays import Array
from lightnson.backends.domains import CIRCLE, CLASSES, Domain

from .linear import Regression, robust_ridge

_SEAMS = np.arange(4) * math.pi / 2  # the places at which a circle may be cut open
_SEAM_ROWS = 1_000


def _unwrapped(z: Array, design: Array) -> Array:
    """Return angles with their circle cut where a linear function of the inputs fits best."""
    options = [(z - seam + math.pi) % (2 * math.pi) + seam - math.pi for seam in _SEAMS]
    design = design[:_SEAM_ROWS]
    regressions = [Regression.plain(option[:_SEAM_ROWS]) for option in options]
    fits = robust_ridge(design, np.ones(design.shape[1], int), np.ones(len(design)), regressions)
    return options[int(np.argmin([np.mean(np.abs(fit.residuals) ** 0.5) for fit in fits]))]


def latent(z: Array, domains: Sequence[Domain], design: Array, rng: "np.random.Generator") -> Array:
    """Return outputs (n, D) with cells spread out, circles cut open, and classes put in order.

    The order is that in which the classes differ most in the other outputs.
    """
    result = z.copy(order="K")
    categories = [j for j, domain in enumerate(domains) if domain.kind == CLASSES]
    for j, domain in enumerate(domains):
        if domain.kind == CIRCLE:
            result[:, j] = _unwrapped(z[:, j], design)
        elif domain.kind == CLASSES:
            ranks = class_scores(z, j, domain.n_classes, categories)[0].argsort().argsort()
            result[:, j] = ranks[z[:, j].astype(int)] + rng.random(len(z))
        else:
            result[:, j] = domain.loosen(z[:, j], rng)
    return result
