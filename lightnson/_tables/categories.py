"""A categorical input: which levels it has, and which of them a value is."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightnson._base.checks import warn
from lightnson.backends.arrays import Array

from . import text
from .scaling import location_and_scale
from .table import exceeds_floats, holds_numbers

_MOST_LEVELS = 1_000  # of one category; rarer ones share the features of an unseen one
RARE = -1  # the code of a category that training saw, but too seldom to tell it apart
NEW = -2  # and of one that it never saw
_FEW_LEVELS = 20  # so few labels never count as mostly distinct, however few the rows
_MOST_RARE_NAMES = 10_000  # that a model remembers; any others count as new
_LEAST_REPEATED_SHARE = 0.02  # of the rows; if fewer have a level that repeats, it is an identifier
_TIME_OR_QUANTITY = re.compile(r"\d.*[\s:]|[\s:].*\d")  # such as "12:30" or "5 kg"


class Categories(NamedTuple):
    """What a column of labels turned out to be. None is the name of a missing value."""

    kind: str  # "categorical", "constant" or "identifier"
    levels: list[str | None]
    rare: list[str | None]


def _distinct(values: Array) -> tuple[list[Any], Array]:
    if values.dtype.kind == "O":
        index: dict[Any, int] = {}
        inverse = np.array([index.setdefault(value, len(index)) for value in values.tolist()], int)
        distinct = list(index)
    else:
        values = values.astype("datetime64[us]") if values.dtype.kind == "M" else values
        unique, inverse = np.unique(values, return_inverse=True)
        distinct = unique.tolist()
    return distinct, inverse


def _keys(distinct: list[Any], exact: bool) -> list[str | None]:
    return [None if v is None or v != v else text.key(v, exact) for v in distinct]


def distinct_keys(values: Array) -> tuple[list[str | None], Array]:
    """Return the distinct categories, None for missing, and each row's index among them.

    Their names are exact only where short ones would merge some of them.
    """
    distinct, inverse = _distinct(values)
    options = _keys(distinct, exact=False), _keys(distinct, exact=True)
    return max(options, key=lambda keys: len(set(keys))), inverse


def hardly_repeat(n_distinct: int, n_rows: int) -> bool:
    """Return whether so many different labels in so many rows are mostly distinct."""
    return n_distinct > max(_FEW_LEVELS, n_rows / 2)


def are_long_codes(values: Array) -> bool:
    """Return whether these are a few integers that floats cannot tell apart, so no quantity."""
    if values.dtype.kind not in "iuO":
        return False
    floats = values.astype(np.float64)
    if not exceeds_floats(floats):
        return False
    codes = set(values.tolist()) - {None}
    known = floats[~np.isnan(floats)]
    merged = len(np.unique(known)) < len(codes) or not location_and_scale(known)[1]
    return merged and 1 < len(codes) <= min(_MOST_LEVELS, len(values) / 2)


def find_categories(values: Array, label: str) -> Categories:
    """Decide which of a column's values are told apart."""
    if values.dtype.kind == "f" and exceeds_floats(values):
        warn(
            f"{label} holds long codes as floats, which lose their last digits, so different "
            "codes may have become one; read the column as text or as integers"
        )
    keys, inverse = distinct_keys(values)
    counts: Counter[str | None] = Counter()
    for name, count in zip(keys, np.bincount(inverse).tolist(), strict=True):
        counts[name] += count
    if len(counts) == 1:
        return Categories("constant", [], [])
    # A level that was seen once tells nothing that would carry over to other rows.
    # Where most values are distinct, a pair is likely to be chance too.
    least = 3 if hardly_repeat(len(counts), len(values)) else 2
    by_count = [name for name, _ in counts.most_common()]
    n_repeated = sum(count >= least for count in counts.values())
    n_levels = min(n_repeated, _MOST_LEVELS)
    levels = sorted(by_count[:n_levels], key=lambda name: name or "")
    if sum(counts[name] for name in levels) < _LEAST_REPEATED_SHARE * len(values):
        example = keys[0] or keys[-1] or ""
        if _TIME_OR_QUANTITY.search(example):
            warn(
                f"{label} is not used, since its values, such as {example!r}, hardly repeat. "
                "If they are times or quantities, convert them to dates or numbers"
            )
        return Categories("identifier", [], [])
    if n_repeated > _MOST_LEVELS:
        warn(
            f"{label} has {len(counts)} categories; the {_MOST_LEVELS} most frequent are told "
            "apart, and the others are treated as one"
        )
    return Categories("categorical", levels, by_count[n_levels:][:_MOST_RARE_NAMES])


def _folded(name: str | None) -> str | None:
    """Return a name without regard to case or spacing."""
    return name and " ".join(text.key(name).casefold().split())


def encode(values: Array, levels: Sequence[str | None], rare: Sequence[str | None]) -> Array:
    """Return each value's index among the levels, or else RARE or NEW.

    A value that differs from just one level in case or spacing alone is taken for that level.
    """
    distinct, inverse = _distinct(values)
    known = {*levels, *rare}
    pairs = zip(_keys(distinct, exact=True), _keys(distinct, exact=False), strict=True)
    keys = [exact if exact in known else short for exact, short in pairs]
    codes = {level: code for code, level in enumerate(levels)}
    if holds_numbers(values):
        aliases = {text.numeric_key(level): code for level, code in codes.items() if level}
        codes = {alias: code for alias, code in aliases.items() if alias} | codes
        # Long codes may have been floats in fit, as they all were in 0.1.0.
        if all(text.rounded_key(level) == level for level in levels):
            keys = [text.rounded_key(name) for name in keys]
    if unknown := set(keys) - codes.keys():
        spellings = Counter(map(_folded, levels))
        alike = {_folded(level): code for code, level in enumerate(levels)}
        similar = {name: alike[_folded(name)] for name in unknown if spellings[_folded(name)] == 1}
        codes = dict.fromkeys(unknown.intersection(rare), RARE) | similar | codes
    return np.array([codes.get(name, NEW) for name in keys], np.float64)[inverse]
