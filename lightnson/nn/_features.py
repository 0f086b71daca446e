"""Expand compact inputs into what a member's network reads, a block of rows at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightnson._tables.numbers import LINEAR_REACH, decompress
from lightnson.backends.arrays import Array

# An input gets a logarithmic view if, measured from its least value, its last percentile lies so
# many times as far out as its first decile. A uniform one has 10, and an exponential one 44.
_ORDERS_OF_MAGNITUDE = 30
_LINEAR_SHARE = 0.02  # the view is linear over this share of the values, the lowest
_LEAST_LINEAR_WIDTH = 1e-6  # in deviations; float32 resolves no finer

NO_CELLS: Array = np.empty((0, 0, 0), np.int64)


def _log_view(x: Array, origin: Array, width: Array) -> Array:
    """Return the logarithm of compact values' distance from an origin; near it, a line."""
    return np.arcsinh((decompress(x) - origin) / width)


class Expansion(NamedTuple):
    """The arrays that turn compact inputs into `Features`, on the host or on a device."""

    logged: Array
    log_maps: Array  # (4, logs)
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
        parts = [x[:, self.plain], missing[:, self.flagged]]
        if len(self.logged):
            origin, width, shift, scale = (self.log_maps[i] for i in range(4))
            parts.insert(0, (_log_view(x[:, self.logged], origin, width) - shift) / scale)
        if len(self.ramped):
            ramps = (x[:, self.ramped] - self.ramp_middle) / self.ramp_width
            parts.append(np.clip(ramps, -0.5, 0.5) * self.ramp_gain)
        if len(self.matched):
            parts.append(x[:, self.matched] == self.matched_code)
        size = sum(part.shape[1] for part in parts)
        return np.concatenate(parts, axis=1, out=np.empty((len(x), size), dtype, like=x))


class Features(NamedTuple):
    """Each field lists the compact columns that give one kind of feature."""

    logged: Array  # a logarithmic view, by `log_maps` (logs, 4): origin, width, shift and scale
    log_maps: Array
    graded: Array  # the value itself, 0 where it is missing. With the views, these can be embedded.
    plain: Array  # the same, for an input of two values, or one that has a view
    flagged: Array  # 1 where the value is missing
    ramped: Array  # rises linearly between `ramp_edges` (ramps, 2); only in older models
    ramp_edges: Array
    matched: Array  # 1 where the category's code equals `matched_code`
    matched_code: Array
    # For convolutions, as (channels, height, width): the compact column in each cell, all of
    # which are plain, and the output in each cell. Either may be empty.
    cells: Array
    output_cells: Array

    @property
    def size(self) -> int:
        """The number of features."""
        return len(self.columns)

    @property
    def n_graded(self) -> int:
        """The number of features, at the front, that an embedding could tell more of."""
        return len(self.logged) + len(self.graded)

    @property
    def columns(self) -> Array:
        """The compact column that each feature reads."""
        kinds = self.logged, self.graded, self.plain, self.flagged, self.ramped, self.matched
        return np.concatenate(kinds)

    def on_and_off_grid(self) -> tuple[Array, Array]:
        """Return the features in the cells, with any flags as further channels, and the others."""
        first_flag = self.n_graded + len(self.plain)
        on_grid = [self.n_graded + np.searchsorted(self.plain, self.cells)]
        for channel in self.cells:
            if channel[0, 0] in self.flagged:
                on_grid.append(first_flag + np.searchsorted(self.flagged, channel[None]))
        cells = np.concatenate(on_grid)
        return cells, np.setdiff1d(np.arange(self.size), cells)

    def expansion(self, dtype: Array) -> Expansion:
        """Return the same plan, worked out for compact inputs of this type."""
        low, high = self.ramp_edges.T.astype(dtype)
        return Expansion(
            logged=self.logged,
            log_maps=np.ascontiguousarray(self.log_maps.T, dtype),
            plain=np.concatenate([self.graded, self.plain]),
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


def _centred_map(known: Array, origin: float, width: float) -> tuple[float, ...]:
    """Return the map of a logarithmic view, with the shift and the scale that standardise it."""
    view = _log_view(known, origin, width)
    return origin, width, float(np.median(view)), max(float(view.std()), 1.0)


def _log_map(known: Array) -> tuple[float, ...] | None:
    """Return the map of a logarithmic view, for compact values that span orders of magnitude."""
    values = decompress(known.astype(np.float64))
    origin = values.min()
    distances = values[values > origin] - origin
    width, decile, top = np.quantile(distances, [_LINEAR_SHARE, 0.1, 0.99], method="nearest")
    if top < _ORDERS_OF_MAGNITUDE * decile:
        return None
    return _centred_map(known, origin, max(width, _LEAST_LINEAR_WIDTH))


def plan_features(
    x: Array,
    n_levels: Sequence[int],
    cells: Array = NO_CELLS,
    output_cells: Array = NO_CELLS,
) -> Features:
    """Plan the features for compact inputs like x.

    `n_levels` is 0 for a number, and else the count of a category's codes.
    """
    has_gaps = np.isnan(x).any(axis=0)
    on_grid = set(cells.ravel().tolist())
    for channel in cells:
        has_gaps[channel] = has_gaps[channel].any()
    log_maps = {}
    graded = []
    plain = []
    flagged = []
    matched = []
    codes = []
    for j, levels in enumerate(n_levels):
        if levels:
            matched += [j] * levels
            codes += list(range(levels))
            continue
        if has_gaps[j]:
            flagged.append(j)
        if j in on_grid:
            plain.append(j)
            continue
        known = x[~np.isnan(x[:, j]), j]
        distinct = np.unique(known)
        if len(distinct) > 1 and abs(np.median(known)) > LINEAR_REACH:
            # Most rows hold a marker. As it is, it would push every unit of the first layer aside.
            log_maps[j] = _centred_map(known, 0.0, 1.0)
            continue
        if len(distinct) > 2 and (log_map := _log_map(known)):
            log_maps[j] = log_map
        if len(distinct) > 2 and j not in log_maps:
            graded.append(j)
        elif len(distinct) > 1:
            plain.append(j)
    return Features(
        logged=np.array(list(log_maps), int),
        log_maps=np.array(list(log_maps.values()), float).reshape(-1, 4),
        graded=np.array(graded, int),
        plain=np.array(plain, int),
        flagged=np.array(flagged, int),
        ramped=np.empty(0, int),
        ramp_edges=np.empty((0, 2)),
        matched=np.array(matched, int),
        matched_code=np.array(codes, int),
        cells=cells,
        output_cells=output_cells,
    )
