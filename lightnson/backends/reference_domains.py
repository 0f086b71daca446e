"""The "numpy" backend's terms for outputs with a `Domain` or with limits. All is in float64."""

import math
from typing import NamedTuple

import numpy as np

from .arrays import Array
from .domains import CIRCLE, CLASSES, INSET, OTHER_CLASS, Domain
from .families import NARROW_DOUBLE, Family
from .layout import FARTHEST


class Term(NamedTuple):
    """The log of each kernel's density or probability, and its two derivatives.

    u is the kernel's standardised value, and c = du/dy.
    """

    value: Array
    by_u: Array
    by_log_c: Array  # with u held

    def __sub__(self, other: "Term") -> "Term":
        return Term(*(a - b for a, b in zip(self, other, strict=True)))


def _ends(u: Array, c: Array, below: Array | float, above: Array | float) -> list[Array]:
    return [np.clip(u + c * distance, -FARTHEST, FARTHEST) for distance in (below, above)]


def _mass(family: Family, u: Array, c: Array, below: Array | float, above: Array | float) -> Term:
    """Return the mass between y + below and y + above."""
    low, high = _ends(u, c, below, above)
    width = np.minimum(c * (above - below), 2 * FARTHEST)
    value = family.log_mass(low, high, width)
    # No density at an end exceeds the mass by more than this. Far out, rounding might say so.
    at_low, at_high = (
        np.exp(np.minimum(family.log_density(end) - value, np.log((2 + abs(end)) / NARROW_DOUBLE)))
        for end in (low, high)
    )
    middle = (low + high) / 2
    score = family.score(middle)
    narrow = width * (1 + abs(score)) < NARROW_DOUBLE
    by_log_c = np.where(narrow, 1 + score * (middle - u), at_high * (high - u) - at_low * (low - u))
    return Term(value, np.where(narrow, score, at_high - at_low), by_log_c)


def _within(domain: Domain, limits: Array | None) -> tuple[Array | float, Array | float]:
    if limits is None:
        return domain.low, domain.high
    return np.maximum(limits[0], domain.low), np.minimum(limits[1], domain.high)


def _classes(domain: Domain, n_kernels: int) -> Array:
    return (np.arange(n_kernels) * domain.n_classes // n_kernels)[:, None, None]


def own_term(
    domain: Domain, family: Family, y: Array, limits: Array | None, u: Array, c: Array
) -> Term:
    """Return the terms (N, n, M) of an own output y (n, M). Where that is NaN, u is that of 0."""
    y, u, c = (part.astype(np.float64) for part in (y, u, c))
    hidden = np.isnan(y)
    zero = np.zeros_like(u)
    if domain.kind == CLASSES:
        return Term(zero + OTHER_CLASS * (abs(y - _classes(domain, len(u))) > 0.5), zero, zero)
    if domain.kind == CIRCLE:
        turn = 2 * math.pi * c
        wrapped = u - turn * np.round(u / turn)
        score = family.score(wrapped)
        density = Term(family.log_density(wrapped) + np.log(c), score, 1 + score * (wrapped - u))
        term = density - _mass(family, zero, c, -math.pi, math.pi)._replace(by_u=zero)
        return Term(*(np.where(hidden, 0, part) for part in term))
    y = np.where(hidden, 0, y)
    _, *edges = domain.cell(y)
    low, high = (
        np.where(hidden, *pair) for pair in zip(_within(domain, limits), edges, strict=True)
    )
    density = Term(family.log_density(u) + np.log(c), family.score(u), zero + 1)
    pairs = zip(_mass(family, u, c, low - y, high - y), density, strict=True)
    term = Term(*(np.where(high > low, *pair) for pair in pairs))
    return term - _mass(family, u, c, domain.low - y, domain.high - y)


def log_shares(
    domain: Domain, family: Family, limits: Array | None, centres: Array, bandwidths: Array
) -> Array:
    """Return the log of each kernel's share that lies within the limits."""
    hidden = np.full(centres.shape[1:], np.nan)
    return own_term(domain, family, hidden, limits, -centres / bandwidths, 1 / bandwidths).value


def draw_within(
    domain: Domain,
    family: Family,
    limits: Array | None,
    centres: Array,
    bandwidths: Array,
    draws: Array,
) -> Array:
    """Return what each kernel (N, n, M) would draw, for draws from κ."""
    centres, bandwidths, draws = (part.astype(np.float64) for part in (centres, bandwidths, draws))
    if domain.kind == CLASSES:
        return _classes(domain, len(centres)) + np.zeros_like(centres)
    if domain.kind == CIRCLE:
        half = np.minimum(math.pi / bandwidths, FARTHEST)
        y = centres + bandwidths * family.confine(draws, -half, half)
        return y - 2 * math.pi * np.round(y / (2 * math.pi))
    low, high = _within(domain, limits)
    u = family.confine(draws, *_ends(-centres / bandwidths, 1 / bandwidths, low, high))
    y = np.clip(centres + bandwidths * u, low, high)
    inset = np.minimum(INSET * (1 + abs(y)), (high - low) / 4)
    return domain.cell(np.clip(y, low + inset, high - inset))[0]
