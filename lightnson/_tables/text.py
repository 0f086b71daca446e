"""Tell what a column of text holds: categories, dates, or numbers that were misread."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lightnson._base.checks import warn
from lightnson.backends.arrays import Array

from . import dates

_INSPECTED_ROWS = 2_000
_MOSTLY = 0.8  # the share of texts that makes a column one of dates, or of numbers
# A smaller share does too, if it has this many distinct texts for each distinct other one.
# Those others are then taken for markers such as "n/a".
_TEXTS_PER_MARKER = 8
_NUMBER = re.compile(r"[-+−(]?[$€£¥]?\s?[-+]?(\d[\d.,'’\s]*|[.,]\d+)([eE][-+]?\d+)?\s?[-%$€£)]?")
_DOTTED = re.compile(r"\d+(\.\d+)*\.\d{1,2}\.\d+")  # a version or an address, not thousands
_SEASON = re.compile(r"(?:\d\d)?(\d\d)[-/](\d\d)")  # such as 2011-12, in successive years
_DURATION = re.compile(r"(?:(-?\d+) days?,? )?\+?(\d+):(\d\d):(\d\d(?:\.\d+)?)")


def key(value: Any, exact: bool = False) -> str:
    """Return a category's name, so that 7, 7.0 and "7" are one category, in any precision.

    An `exact` name also keeps the digits beyond float32's, and the bytes that are not UTF-8.
    """
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, float | np.floating):
        digits = 15 if exact else 7
        return str(int(value)) if float(value).is_integer() else f"{value:.{digits}g}"
    errors = "backslashreplace" if exact else "replace"
    name = value.decode(errors=errors) if isinstance(value, bytes) else str(value).strip()
    return unicodedata.normalize("NFC", name)  # macOS writes an accent as a character of its own


def numeric_key(level: str) -> str | None:
    """Return the name that a category has in a column of numbers, if it can be in one.

    A batch with "007" but no "A12" is read as numbers. Models of 0.1.0 may have durations
    among their levels, which now arrive in seconds.
    """
    if level.isdecimal():
        return str(int(level))
    if match := _DURATION.fullmatch(level):
        days, hours, minutes, seconds = map(float, match.groups("0"))
        return key(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    return None


def rounded_key(name: str | None) -> str | None:
    """Return the name that a category has after a passage through float64."""
    is_integer = name is not None and name.removeprefix("-").isdecimal()
    return key(float(name)) if name and is_integer else name


def _are_seasons(texts: Iterable[str]) -> bool:
    matches = (_SEASON.fullmatch(text) for text in texts)
    return all(match and (int(match[1]) + 1) % 100 == int(match[2]) for match in matches)


def _are_compact_dates(texts: Iterable[str]) -> bool:
    """Return whether digits such as 20240131 are dates without exception, as codes hardly are."""
    return all(text.startswith(("19", "20")) and dates.parse(text) for text in texts)


def holds_dates(values: Array, label: str, how: str = "list the column in `categorical`") -> bool:
    """Return whether text is dates rather than categories, and raise if it seems misread.

    `how` tells the user how to declare it a category.
    """
    stride = len(values) // _INSPECTED_ROWS + 1
    texts = [key(value) for value in values[::stride] if value is not None]

    def prevailing(test: Callable[[str], Any]) -> list[str]:
        """Return the texts that pass, if most do, or if the rest is a marker for "missing"."""
        passed = [text for text in texts if test(text)]
        marked = len(set(passed)) >= _TEXTS_PER_MARKER * len(set(texts) - set(passed))
        return passed if marked or len(passed) >= _MOSTLY * len(texts) else []

    distinct = set(texts)
    if _are_seasons(distinct):
        return False
    digits = {text for text in distinct if text.isdigit()}
    candidates = distinct if _are_compact_dates(digits) else distinct - digits
    readable = {text for text in candidates if dates.parse(text)}
    if 2 * len(readable) > len(distinct) or prevailing(readable.__contains__):
        return True
    remedy = f"If they are categories, {how}"
    unreadable = {text for text in distinct - readable if dates.looks_like_date(text)}
    if prevailing((readable | unreadable).__contains__):
        raise ValueError(
            f"{label} holds dates as text, such as {min(unreadable)!r}, in a form that is not "
            "read because the order of day and month, the century or the zone would be a guess; "
            f"parse it first, for instance with pandas.to_datetime and its format=. {remedy}"
        )
    numeric = prevailing(lambda text: _NUMBER.fullmatch(text) and not _DOTTED.fullmatch(text))
    if not numeric:
        return False
    not_numbers = sorted(set(texts) - set(numeric))
    odd = not_numbers or [text for text in numeric if not text.isdigit()]
    if odd:
        raise ValueError(
            f"{label} holds numbers that were read as text, because of values such as {odd[0]!r}."
            " Convert it, for instance with the decimal=, thousands= or na_values= of "
            f"pandas.read_csv. {remedy}"
        )
    warn(
        f"{label} holds digits as text, such as {numeric[0]!r}, and is read as labels."
        f" If they are quantities, convert the column to numbers. {remedy}"
    )
    return False
