"""Inputs as compact arrays: a standardised number or a category's code in each cell."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lightnson._base.checks import Label, warn
from lightnson.backends.arrays import Array

from . import dates, text
from .cells import exceeds_floats, holds_numbers
from .scaling import bulk_reach, location_and_scale
from .table import Table

MOST_LEVELS = 1_000  # of one category; rarer ones share the features of an unseen one
N_FILLS = 32  # quantiles kept of each number, to stand in where it is missing only after the fit
_LINEAR_REACH = 4.0  # deviations; beyond them a number grows by its logarithm
# An outlier lies this many times farther out than all but this share of a column's values.
_OUTLIER_GAP = 4
_OUTLIER_SHARE = 0.005
_LEAST_REPEATED_SHARE = 0.02  # of the rows; if fewer have a level that repeats, it is an identifier
_PERIODS = 365.2425, 7, 1  # a year, a week and a day, in days
_TIME_OR_QUANTITY = re.compile(r"\d.*[\s:]|[\s:].*\d")  # such as "12:30" or "5 kg"


@dataclass(frozen=True)
class Number:
    """A numeric column."""

    centre: float
    scale: float  # 0 for a constant
    limit: float  # in deviations; values beyond it count as lying there
    fills: list[float]  # encoded quantiles, or none where training saw it missing

    @classmethod
    def fit(cls, values: Array) -> "Number":
        """Measure a column of float64."""
        known = values[~np.isnan(values)]
        centre, scale = location_and_scale(known) if len(known) else (0.0, 0.0)
        if not scale:
            return cls(centre, 0.0, 0.0, [])
        limit = 2 * bulk_reach((known - centre) / scale, _OUTLIER_GAP, _OUTLIER_SHARE)
        number = cls(centre, scale, limit, [])
        if len(known) < len(values):
            return number
        quantiles = np.quantile(known, (np.arange(N_FILLS) + 0.5) / N_FILLS, method="nearest")
        return replace(number, fills=number.encode(quantiles).tolist())

    def encode(self, values: Array) -> Array:
        """Standardise, and compress the tails."""
        with np.errstate(over="ignore"):
            z = np.clip((values - self.centre) / (self.scale or 1.0), -self.limit, self.limit)
        inside = np.clip(z, -_LINEAR_REACH, _LINEAR_REACH)
        return inside + np.arcsinh(z - inside)


def _calendar(times: Array) -> list[Array]:
    """Return the time in days, and where it falls in the year, the week and the day."""
    days = (times.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    angles = [2 * np.pi * (days % period) / period for period in _PERIODS]
    return [days, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]


def _keys(values: Array) -> tuple[list[str | None], Array]:
    """Return the distinct categories, None for missing, and each row's index among them."""
    if values.dtype.kind == "O":
        index: dict[Any, int] = {}
        inverse = np.array([index.setdefault(value, len(index)) for value in values.tolist()], int)
        distinct = list(index)
    else:
        values = values.astype("datetime64[us]") if values.dtype.kind == "M" else values
        unique, inverse = np.unique(values, return_inverse=True)
        distinct = unique.tolist()
    return [None if v is None or v != v else text.key(v) for v in distinct], inverse


def _are_long_codes(values: Array) -> bool:
    """Return whether these are a few integers that floats cannot tell apart, so no quantity."""
    if values.dtype.kind not in "iuO":
        return False
    floats = values.astype(np.float64)
    if not exceeds_floats(floats):
        return False
    codes = set(values.tolist()) - {None}
    known = floats[~np.isnan(floats)]
    merged = len(np.unique(known)) < len(codes) or not location_and_scale(known)[1]
    return merged and 1 < len(codes) <= min(MOST_LEVELS, len(values) / 2)


@dataclass(frozen=True)
class Input:
    """How one of the user's columns is read."""

    kind: str  # "numeric", "date", "categorical", or the unused "constant" and "identifier"
    numbers: list[Number]
    levels: list[str | None]
    zoned: bool | None = None  # whether its times had a zone; None without times, or if not known

    @classmethod
    def fit(cls, values: Array, label: str, categorical: bool, zoned: bool) -> "Input":
        """Decide what a column is, and measure it."""
        is_text = values.dtype.kind == "O" and not holds_numbers(values)
        if is_text and not categorical and text.holds_dates(values, label):
            values, zoned = dates.parse_column(values, label)
            is_text = False
        is_date = values.dtype.kind == "M"
        if categorical or is_text or (not is_date and _are_long_codes(values)):
            column = cls._fit_categories(values, label)
        else:
            column = cls._fit_numbers(values)
        return replace(column, zoned=zoned) if is_date else column

    @classmethod
    def _fit_numbers(cls, values: Array) -> "Input":
        is_date = values.dtype.kind == "M"
        parts = _calendar(values) if is_date else [values.astype(np.float64)]
        numbers = [Number.fit(part) for part in parts]
        partly_missing = 0 < np.isnan(parts[0]).mean() < 1
        if numbers[0].scale or partly_missing:
            return cls("date" if is_date else "numeric", numbers, [])
        return cls("constant", [], [])

    @classmethod
    def _fit_categories(cls, values: Array, label: str) -> "Input":
        if values.dtype.kind == "f" and exceeds_floats(values):
            warn(
                f"{label} holds long codes as floats, which lose their last digits, so different "
                "codes may have become one; read the column as text or as integers"
            )
        keys, inverse = _keys(values)
        counts: Counter[str | None] = Counter()
        for name, count in zip(keys, np.bincount(inverse).tolist(), strict=True):
            counts[name] += count
        if len(counts) == 1:
            return cls("constant", [], [])
        # A level that was seen once tells nothing that would carry over to other rows.
        # Where most values are distinct, a pair is likely to be chance too.
        mostly_distinct = len(counts) > max(20, len(values) / 2)
        least = 3 if mostly_distinct else 2
        repeated = [name for name, count in counts.most_common() if count >= least]
        levels = sorted(repeated[:MOST_LEVELS], key=lambda name: name or "")
        if sum(counts[name] for name in levels) < _LEAST_REPEATED_SHARE * len(values):
            example = keys[0] or keys[-1] or ""
            if _TIME_OR_QUANTITY.search(example):
                warn(
                    f"{label} is not used, since its values, such as {example!r}, hardly repeat. "
                    "If they are times or quantities, convert them to dates or numbers"
                )
            return cls("identifier", [], [])
        if len(repeated) > MOST_LEVELS:
            warn(
                f"{label} has {len(counts)} categories; the {MOST_LEVELS} most frequent are told "
                "apart, and the others are treated as one"
            )
        return cls("categorical", [], levels)

    def _codes(self, values: Array) -> Array:
        """Return each value's index among the levels, or -1 for one that is not among them."""
        keys, inverse = _keys(values)
        codes = {level: code for code, level in enumerate(self.levels)}
        if holds_numbers(values):
            aliases = {text.numeric_key(level): code for level, code in codes.items() if level}
            codes = {alias: code for alias, code in aliases.items() if alias} | codes
            # Long codes may have been floats in fit, as they all were in 0.1.0.
            if all(text.rounded_key(level) == level for level in self.levels):
                keys = [text.rounded_key(name) for name in keys]
        return np.array([codes.get(name, -1) for name in keys], np.float64)[inverse]

    def _warn_of_zone(self, times: Array, label: str, zoned: bool) -> None:
        if self.zoned is None or self.zoned == zoned or np.isnat(times).all():
            return
        if zoned:
            change = "had no time zone in fit, but has one now; its times are moved to UTC"
        else:
            change = "had a time zone in fit, but has none now; its times are read as UTC"
        warn(f"{label} {change}, which may shift them by hours. Pass them as in fit")

    def encode(self, values: Array, label: str, zoned: bool) -> list[Array]:
        """Return this column's compact columns: its codes, or each of its numbers."""
        if not self.levels and not self.numbers:
            return []
        if self.kind == "date" and values.dtype.kind == "O":
            values, zoned = dates.parse_column(values, label)
        kind = values.dtype.kind
        if kind == "M":
            self._warn_of_zone(values, label, zoned)
        if self.levels:
            return [self._codes(values)]
        if self.kind == "numeric" and holds_numbers(values):
            parts = [values.astype(np.float64)]
        elif self.kind == "date" and kind == "M":
            parts = _calendar(values)
        elif kind == "f" and np.isnan(values).all():  # an empty column has no type of its own
            parts = [values] * len(self.numbers)
        else:
            example = next((value for value in values if isinstance(value, str)), values[:1])
            raise ValueError(f"{label} was {self.kind} in fit, but now holds {example!r}")
        return [number.encode(part) for number, part in zip(self.numbers, parts, strict=True)]


@dataclass(frozen=True)
class Inputs:
    """How the user's X is read."""

    columns: list[Input]
    names: list[str] | None

    @classmethod
    def fit(cls, table: Table, rows: Array, categorical: Collection[int]) -> "Inputs":
        """Measure each column on these rows."""
        declared = {*categorical, *table.categorical}
        columns = [
            Input.fit(values[rows], table.column_label(j), j in declared, j in table.zoned)
            for j, values in enumerate(table.columns)
        ]
        return cls(columns, table.names)

    @cached_property
    def n_levels(self) -> list[int]:
        """For each compact column, its number of categories, or 0 for a number."""
        counts = []
        for column in self.columns:
            counts += [len(column.levels)] if column.levels else [0] * len(column.numbers)
        return counts

    @cached_property
    def fills(self) -> tuple[Array, Sequence[int]]:
        """Stand-ins (N_FILLS, C) for numbers that were never missing, and their columns.

        Each compact column has its quantiles in an order of its own, or NaN if it has none.
        """
        rng = np.random.default_rng(0)
        fills = []
        owners = []
        for j, column in enumerate(self.columns):
            compact_columns = [[]] if column.levels else [number.fills for number in column.numbers]
            for quantiles in compact_columns:
                fills.append(rng.permutation(quantiles or [np.nan] * N_FILLS))
                owners.append(j)
        return np.reshape(fills, (-1, N_FILLS)).T, owners

    def needs_fill(self, x: Array) -> Array:
        """Return the cells of compact inputs that are missing, although in training none were."""
        fills, _ = self.fills
        return np.isnan(x) & ~np.isnan(fills[0])

    def newly_missing(self, x: Array) -> list[Label]:
        """Return the user's columns that have a cell which `needs_fill`."""
        _, owners = self.fills
        lacking = np.flatnonzero(self.needs_fill(x).any(axis=0)).tolist()
        labels: Sequence[Label] = self.names or range(len(self.columns))
        return list(dict.fromkeys(labels[owners[j]] for j in lacking))

    def encode(self, table: Table, dtype: Array, rows: Array | slice = slice(None)) -> Array:
        """Return the compact array (n, C) of some rows."""
        n_rows = len(range(table.n_rows)[rows]) if isinstance(rows, slice) else len(rows)
        compact = np.empty((len(self.n_levels), n_rows), dtype)
        parts = (
            part
            for j, column in enumerate(self.columns)
            for part in column.encode(
                table.columns[j][rows], table.column_label(j), j in table.zoned
            )
        )
        for i, part in enumerate(parts):
            compact[i] = part
        return np.ascontiguousarray(compact.T)
