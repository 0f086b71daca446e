"""Tell what a column of text holds: categories, dates, or numbers that were misread."""

import contextlib
import datetime
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from lightnson._base.checks import warn
from lightnson.backends.arrays import Array

from .reading import to_datetime64

_INSPECTED_ROWS = 2_000
_MOSTLY = 0.8  # the share of texts that makes a column one of dates, or of numbers
# A smaller share does too, if it has this many distinct texts for each distinct other one.
# Those others are then taken for markers such as "n/a".
_TEXTS_PER_MARKER = 8
_NUMBER = re.compile(r"[-+−(]?[$€£¥]?\s?[-+]?(\d[\d.,'’\s]*|[.,]\d+)([eE][-+]?\d+)?\s?[%$€£)]?")
_DOTTED = re.compile(r"\d+(\.\d+)*\.\d{1,2}\.\d+")  # a version or an address, not thousands
_DAY_AND_MONTH = re.compile(r"([0-3]?\d)([-/.])([0-3]?\d)\2(\d\d|[12]\d{3})([ T,].*)?")
_DATE_FORMS = "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"


def key(value: Any) -> str:
    """Return a category's name, so that 7, 7.0 and "7" are one category, in any precision."""
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, float | np.floating):
        return str(int(value)) if float(value).is_integer() else f"{value:.7g}"
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value).strip()


def _date(value: Any) -> np.datetime64 | None:
    text = str(value).strip()
    with contextlib.suppress(ValueError, OverflowError):
        return to_datetime64(datetime.datetime.fromisoformat(text))
    for form in _DATE_FORMS if re.search(r"\b[12]\d{3}\b", text) else ():
        with contextlib.suppress(ValueError):
            return to_datetime64(datetime.datetime.strptime(text, form))
    return None


def parse_dates(values: Array, label: str) -> Array:
    """Return a column of dates in text as datetime64."""
    parsed = {value: _date(value) for value in set(values.tolist())}
    for value, date in parsed.items():
        if date is None and value is not None:
            raise ValueError(
                f"{label} holds dates, but {value!r} is not one in ISO 8601 form, such as "
                "'2024-01-31'; correct it, or leave it empty"
            )
    return np.array([parsed[value] for value in values.tolist()], "datetime64[us]")


def holds_dates(values: Array, label: str) -> bool:
    """Return whether text is dates rather than categories, and raise if it seems misread."""
    stride = len(values) // _INSPECTED_ROWS + 1
    texts = [key(value) for value in values[::stride] if value is not None]

    def prevailing(test: Callable[[str], Any]) -> list[str]:
        """Return the texts that pass, if most do, or if the rest is a marker for "missing"."""
        passed = [text for text in texts if test(text)]
        marked = len(set(passed)) >= _TEXTS_PER_MARKER * len(set(texts) - set(passed))
        return passed if marked or len(passed) >= _MOSTLY * len(texts) else []

    if prevailing(lambda text: not text.isdigit() and _date(text) is not None):
        return True
    remedy = "If they are categories, list the column in `categorical`"
    dates = prevailing(_DAY_AND_MONTH.fullmatch)
    if dates:
        raise ValueError(
            f"{label} holds dates as text, such as {dates[0]!r}, in a form that is not read "
            f"because day and month can be confused; convert it with pandas.to_datetime. {remedy}"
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
