"""Dates as objects and as text. Text is read only where it can mean one moment."""

import contextlib
import datetime
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightnson._base.checks import warn
from lightnson.backends.arrays import Array

_MONTHS = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"
_PARTS = {
    "YEAR": r"(?P<year>[12]\d{3})",
    "MONTH": r"(?P<month>1[0-2]|0?[1-9])",
    "NAME": r"(?P<month>jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?)\.?",
    "DAY": r"(?P<day>[0-3]?\d)(st|nd|rd|th)?",
    "WEEKDAY": r"((mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,? )?",
    "TIME": r"((,? (at )?|[T_:])(?P<hour>\d\d?)(?=:| ?[ap]m)"
    r"(:(?P<minute>\d\d)(:(?P<second>\d\d([.,]\d+)?))?)?( ?(?P<half>[ap]m))?"
    r"(?P<zone> ?(Z|UTC|GMT)?((?P<sign>[-+])(?P<hours>\d\d?)(:?(?P<minutes>[0-5]\d))?)?))?",
    "GAP": r"[-/., ]{0,2}",
}
# The forms beyond ISO 8601. A month or a quarter stands for its first day.
_FORMS = (
    r"{WEEKDAY}{YEAR}(?P<gap>[-/._]){MONTH}(?P=gap){DAY}{TIME}",
    r"(?=(19|20)\d\d:\d\d:\d\d){YEAR}:{MONTH}:{DAY}(?= |$){TIME}",  # as in a photograph's EXIF
    r"{YEAR} ?[年년] ?{MONTH} ?[月월]( ?{DAY} ?[日일]{TIME})?",
    r"{WEEKDAY}{YEAR}{GAP}{NAME}({GAP}{DAY}{TIME})?",
    r"{WEEKDAY}{DAY}{GAP}(of )?{NAME}{GAP}{YEAR}{TIME}",
    r"{WEEKDAY}{NAME}{GAP}{DAY}[-/., ]+{YEAR}{TIME}",
    r"{WEEKDAY}{NAME} {DAY}{TIME} {YEAR}",
    r"{NAME}{GAP}{YEAR}",
    r"(?=19|20){YEAR}[-/M](?=\d\d){MONTH}",
    r"(?=\d\d){MONTH}[-/](?=19|20){YEAR}",
    r"{YEAR}[-/ ]?Q(?P<quarter>[1-4])",
    r"Q(?P<quarter>[1-4])[-/ ]?{YEAR}",
    r"{YEAR}(?P<month>\d\d)(?P<day>\d\d)(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?",
)
_PATTERNS = [form.format_map(_PARTS) for form in _FORMS]  # `re` compiles them on first use
_YEAR = re.compile(r"(19|20)\d\d")  # alone it is a number, and among dates it is its first day

# What is plainly a date, although its order, century, language or zone would be a guess.
_LOOSE_NAME = (
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mär|mrz|mai|okt|dez)"
    r"(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
)
_FOREIGN_NAME = (
    r"(ene|abr|ago|dic|janv|f[eé]vr?|mars|avr|juin|juil|août|déc|mrt|mei|gen|mag|giu|lug|set|ott"
    r"|out)\.?"
)
_DATE_LIKE = (
    r"([^\W\d]{2,10}\.?, |" + _PARTS["WEEKDAY"] + ")("
    r"[0-3]?\d(?P<gap>[-/.]|\. | )[0-3]?\d(?P=gap)(\d\d|[12]\d{3})([ T,].*)?"
    r"|\d\d(?P<mark>[-/])[01]\d(?P=mark)[0-3]\d"
    r"|(19|20)\d\d(?P<sign>[-/.]|\. | )[0-3]?\d(?P=sign)[0-3]?\d\.?( [A-Z]{3,4})?"
    r"|[0-3]?\d(\.? |[-/])(de )?[^\W\d]{3,10}\.?[-/, ]+(de )?(19|20)\d\d"
    r"|[0-3]?\d(st|nd|rd|th)?[-/. ]{0,2}" + _LOOSE_NAME + r"([-/.,' ]{0,2}\d\d(\d\d)?)?"
    r"|" + _LOOSE_NAME + r"[-/' ]{1,2}\d\d?(st|nd|rd|th)?([-/,' ]{1,3}\d\d(\d\d)?)?"
    r"|[0-3]?\d[-/ ]" + _FOREIGN_NAME + r"[-/ ]\d\d"
    r"|[01]?\d/[0-3]?\d(?= \d\d?:\d\d)"
    r"|(0[1-9]|1[0-2])/\d\d|[0-3]\d/(0[1-9]|1[0-2])"
    r"|[0-3]?\d_[0-3]?\d_(19|20)\d\d"
    r"|(19|20)\d{6}(?=[ T_-]\d\d:\d\d)"
    r")((, | at |[ T_:-])\d\d?([:.h]\d\d|-\d\d-\d\d| ?[ap]\.?m).*)?"
)
_TIME_FIRST = (
    r"(?P<time>\d\d?(:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?| ?[ap]m)( ?(Z|UTC|GMT))?)"
    r",? (on |- )?(?P<date>.+)"
)


def _tidied(text: str) -> str:
    """Return text with single plain spaces, and with the time of day after the date."""
    text = " ".join(text.split())
    match = re.fullmatch(_TIME_FIRST, text, re.IGNORECASE)
    return f"{match['date']} {match['time']}" if match else text


def _zone(parts: dict[str, str]) -> datetime.timezone | None:
    if "zone" not in parts:
        return None
    offset = datetime.timedelta(
        hours=int(parts.get("hours", 0)), minutes=int(parts.get("minutes", 0))
    )
    return datetime.timezone(-offset if parts.get("sign") == "-" else offset)


def _from_parts(parts: dict[str, str]) -> datetime.datetime:
    """Build a time from the groups of one of the forms. Raise if there is no such time."""
    if "quarter" in parts:
        month = 3 * int(parts["quarter"]) - 2
    elif parts["month"].isdigit():
        month = int(parts["month"])
    else:
        month = _MONTHS.index(parts["month"][:3].lower()) + 1
    hour = int(parts.get("hour", 0))
    if "half" in parts and hour <= 12:
        hour = hour % 12 + (12 if parts["half"].lower() == "pm" else 0)
    day = int(parts.get("day", 1))
    minute = int(parts.get("minute", 0))
    start = datetime.datetime(int(parts["year"]), month, day, hour, minute, tzinfo=_zone(parts))
    return start + datetime.timedelta(seconds=float(parts.get("second", "0").replace(",", ".")))


def parse(text: str) -> datetime.datetime | None:
    """Return the time that a text names, or None if it names none or several."""
    text = _tidied(text)
    if not (text.isdigit() and len(text) > 8):  # ISO's reader takes the ninth digit for a "T"
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(text)
    for pattern in _PATTERNS:
        if match := re.fullmatch(pattern, text, re.IGNORECASE):
            parts = {name: part for name, part in match.groupdict().items() if part}
            with contextlib.suppress(ValueError):
                return _from_parts(parts)
    return None


def looks_like_date(text: str) -> bool:
    """Return whether a text has the shape of a date, even if `parse` cannot read it."""
    return re.fullmatch(_DATE_LIKE, _tidied(text), re.IGNORECASE) is not None


def to_datetime64(times: Sequence[Any], label: str) -> tuple[Array, bool]:
    """Return dates and times as an array in UTC, and whether any had a zone. None becomes NaT."""
    result = np.full(len(times), np.datetime64("NaT", "us"))
    have_zones = set()
    for i, time in enumerate(times):
        if time is None:
            continue
        offset = time.utcoffset() if isinstance(time, datetime.datetime) else None
        have_zones.add(offset is not None)
        result[i] = time if offset is None else time.replace(tzinfo=None)
        if offset:
            result[i] -= np.timedelta64(offset)
    if len(have_zones) > 1:
        warn(f"{label} has times with a zone and times without one; those without are read as UTC")
    return result, True in have_zones


def parse_column(values: Array, label: str) -> tuple[Array, bool]:
    """Return a column of dates in text as `to_datetime64` does."""
    index: dict[Any, int] = {}
    inverse = np.array([index.setdefault(value, len(index)) for value in values.tolist()], int)
    times = []
    for value in index:
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        time = parse(f"{text}-01" if _YEAR.fullmatch(text) else text)
        if time is None and value is not None:
            raise ValueError(
                f"{label} holds dates, but {value!r} is not one in a form that is read, such as "
                "'2024-01-31'; correct it or leave it empty, or parse the column yourself, for "
                "instance with pandas.to_datetime. If they are labels, fit with it in `categorical`"
            )
        times.append(time)
    distinct, zoned = to_datetime64(times, label)
    return distinct[inverse], zoned
