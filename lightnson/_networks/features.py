"""Expand compact inputs into what a member's network reads, a block of rows at a time."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array

_LEAST_ROWS_PER_BIN = 8


class Expansion(NamedTuple):
    """The arrays that turn compact inputs into `Features`, on the host or on a device."""

    plain: Array
    flagged: Array
    ramped: Array
    ramp_middle: Array
    ramp_width: Array
    ramp_gain: Array
    matched: Array
    matched_code: Array

    def apply(self, x: Array, dtype: Array) -> Array:
        """Return the features (n, size) of compact inputs (n, C)."""
        missing = np.isnan(x)
        x = np.where(missing, 0, x)
        ramps = x[:, self.ramped]
        ramps -= self.ramp_middle
        ramps /= self.ramp_width
        np.clip(ramps, -0.5, 0.5, out=ramps)
        ramps *= self.ramp_gain
        matches = x[:, self.matched] == self.matched_code
        parts = [x[:, self.plain], missing[:, self.flagged], ramps, matches]
        size = sum(part.shape[1] for part in parts)
        return np.concatenate(parts, axis=1, out=np.empty((len(x), size), dtype, like=x))


class Features(NamedTuple):
    """Each field lists the compact columns that give one kind of feature."""

    plain: Array  # the value itself, 0 where it is missing
    flagged: Array  # 1 where the value is missing
    ramped: Array  # rises linearly between `ramp_edges` (ramps, 2)
    ramp_edges: Array
    matched: Array  # 1 where the category's code equals `matched_code`
    matched_code: Array

    @property
    def size(self) -> int:
        """The number of features."""
        return len(self.plain) + len(self.flagged) + len(self.ramped) + len(self.matched)

    @property
    def columns(self) -> Array:
        """The compact column that each feature reads."""
        return np.concatenate([self.plain, self.flagged, self.ramped, self.matched])

    def expansion(self, dtype: Array) -> Expansion:
        """Return the same plan, worked out for compact inputs of this type."""
        low, high = self.ramp_edges.T.astype(dtype)
        return Expansion(
            plain=self.plain,
            flagged=self.flagged,
            ramped=self.ramped,
            ramp_middle=(low + high) / 2,
            ramp_width=high - low,
            # An input's ramps move together, so their sum would else grow with their number.
            ramp_gain=2 / np.sqrt(np.bincount(self.ramped)[self.ramped], dtype=dtype),
            matched=self.matched,
            matched_code=self.matched_code.astype(dtype),
        )

    def expand(self, x: Array, dtype: Array) -> Array:
        """Return the features (n, size) of compact inputs (n, C) on the host."""
        return self.expansion(x.dtype).apply(x, dtype)


def _bin_edges(values: Array, distinct: Array, bins: int) -> Array:
    """Return the ends of a column's linear pieces, which hold about equally many rows."""
    affordable = len(values) // _LEAST_ROWS_PER_BIN
    # A column of few values, such as a code, gets a piece between each two of them.
    if len(distinct) <= min(2 * bins, affordable):
        return distinct
    n_bins = max(2, min(bins, affordable))
    return np.unique(np.quantile(values, np.linspace(0, 1, n_bins + 1), method="nearest"))


def plan_features(x: Array, n_levels: Sequence[int], bins: int) -> Features:
    """Plan the features for compact inputs like x, with up to `bins` linear pieces a number.

    `n_levels` is 0 for a number, and else the count of a category's codes.
    """
    plain = []
    flagged = []
    ramped = []
    edges = []
    matched = []
    codes = []
    for j, levels in enumerate(n_levels):
        if levels:
            matched += [j] * levels
            codes += list(range(levels))
            continue
        known = x[~np.isnan(x[:, j]), j]
        distinct = np.unique(known)
        if len(distinct) > 1:
            plain.append(j)
        if len(known) < len(x):
            flagged.append(j)
        if bins > 1 and len(distinct) > 2:
            cuts = _bin_edges(known, distinct, bins)
            ramped += [j] * (len(cuts) - 1)
            edges += list(itertools.pairwise(cuts))
    return Features(
        plain=np.array(plain, int),
        flagged=np.array(flagged, int),
        ramped=np.array(ramped, int),
        ramp_edges=np.array(edges, float).reshape(-1, 2),
        matched=np.array(matched, int),
        matched_code=np.array(codes, int),
    )
