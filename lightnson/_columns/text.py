"""Tell what a column of text holds: categories, dates, or numbers that were misread."""

import datetime
import re
from typing import Any

import numpy as np

from .._checks import warn
from ..backends.families import Array
from .table import to_datetime64

_MOSTLY = 0.8
_NUMBER = re.compile(r"[-+−(]?[$€£¥]?\s?[-+]?(\d[\d.,'’\s]*|[.,]\d+)([eE][-+]?\d+)?\s?[%$€£)]?")
_LOCAL_DATE = re.compile(
    r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2,4}"
    r"|[A-Za-z]{3,9}\.? \d{1,2},? \d{4})([ T].*)?"
)


def key(value: Any) -> str:
    """Return a category's name, so that 7, 7.0 and "7" are one category."""
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value).strip()


def _date(value: Any) -> np.datetime64 | None:
    try:
        return to_datetime64(datetime.datetime.fromisoformat(str(value).strip()))
    except (ValueError, OverflowError):
        return None


def parse_dates(values: Array, label: str) -> Array:
    """Return a column of ISO 8601 text as datetime64."""
    parsed = {value: _date(value) for value in set(values.tolist())}
    for value, date in parsed.items():
        if date is None and value is not None:
            raise ValueError(
                f"{label} holds dates, but {value!r} is not one in ISO 8601 form, such as "
                "'2024-01-31'; correct it, or leave it empty"
            )
    return np.array([parsed[value] for value in values.tolist()], "datetime64[us]")


def holds_dates(values: Array, label: str) -> bool:
    """Return whether text is dates rather than categories, and object where it is neither."""
    texts = [key(value) for value in values[:: len(values) // 2000 + 1] if value is not None]

    def share(test: Any) -> float:
        return sum(bool(test(text)) for text in texts) / max(len(texts), 1)

    if share(lambda text: not text.isdigit() and _date(text) is not None) >= _MOSTLY:
        return True
    remedy = "If they are categories, list the column in `categorical`"
    if share(_LOCAL_DATE.fullmatch) >= _MOSTLY and not share(re.compile(r".*\.\d{3}$").match):
        raise ValueError(
            f"{label} holds dates as text, such as {texts[0]!r}, in a form that is not read "
            f"because day and month can be confused; convert it with pandas.to_datetime. {remedy}"
        )
    numeric = [text for text in texts if _NUMBER.fullmatch(text)]
    words = {text for text in texts if not _NUMBER.fullmatch(text)}
    # Many different numbers beside a word or two are numbers with a marker for "missing".
    if share(_NUMBER.fullmatch) >= _MOSTLY or len(set(numeric)) > 10 * max(len(words), 1):
        if not words and all(text.isdigit() for text in numeric):
            warn(
                f"{label} holds digits as text, such as {numeric[0]!r}, and is used as categories."
                f" If they are quantities, convert the column to numbers. {remedy}"
            )
            return False
        example = min(words) if words else next(text for text in numeric if not text.isdigit())
        raise ValueError(
            f"{label} holds numbers that were read as text, because of values such as {example!r}."
            " Convert it, for instance with the decimal=, thousands= or na_values= of "
            f"pandas.read_csv. {remedy}"
        )
    return False
