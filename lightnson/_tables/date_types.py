"""Dates and times of day among the outputs, and the seconds that stand for them.

A date is the seconds since 1970 on the clock of its own zone, so every local day is equally long.
A time of day is the seconds since midnight.
"""

import datetime
import re
import zoneinfo
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lightnson.backends.arrays import Array

HOUR = 3_600
DAY = 24 * HOUR
UNITS = "Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns"
DATE_OBJECTS = datetime.date, datetime.time, np.datetime64

_EPOCH = np.datetime64(0, "us")
_NAME = re.compile(f"(date|time);({'|'.join(UNITS)});([^;]*);(.*)")
_OFFSET = re.compile(r"[-+]\d\d:\d\d")
# What Python's dates can hold in any zone, and what a count of nanoseconds can.
_REACH = "0001-01-03", "9999-12-31"
_REACH_OF_NANOSECONDS = "1677-09-23", "2262-04-10"


def to_seconds(dates: Array) -> Array:
    """Return the seconds since 1970 of datetime64, with NaN for NaT."""
    return (dates.astype("datetime64[us]") - _EPOCH) / np.timedelta64(1, "s")


def to_timedelta64(seconds: Array) -> Array:
    """Return seconds to the microsecond, with NaT for NaN."""
    return np.round(seconds * 1e6).astype("timedelta64[us]")


def _name_of(zone: datetime.tzinfo) -> str:
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # of zoneinfo, or of pytz
    offset = zone.utcoffset(None)
    if name or not offset:
        return name or "UTC"
    return datetime.time(tzinfo=datetime.timezone(offset)).isoformat()[len("00:00:00") :]


def zone_of(dates: Iterable[Any]) -> str:
    """Return the zone of some date objects: "" for none, and "UTC" unless they share a name."""
    zones = (getattr(date, "tzinfo", None) for date in dates)
    names = {_name_of(zone) for zone in zones if zone is not None}
    return "UTC" if len(names) > 1 else "".join(names)


class DateType(NamedTuple):
    """The type of a column of dates, or of times of day."""

    form: str  # "date", which may have a time too; or "time"
    unit: str  # NumPy's
    zone: str = ""  # a name such as "Europe/Paris", or an offset such as "+01:00"
    dtype: str = ""  # as the column's library spells it

    @property
    def name(self) -> str:
        """What stands for it among the names of the outputs' dtypes."""
        return ";".join(self)

    @classmethod
    def named(cls, name: str) -> "DateType | None":
        """Undo `name`. Any other dtype's name gives None."""
        match = _NAME.fullmatch(name)
        return cls(*match.groups()) if match else None

    @property
    def tzinfo(self) -> datetime.tzinfo | None:
        """The zone as an object."""
        if self.zone == "UTC":
            return datetime.UTC
        if _OFFSET.fullmatch(self.zone):
            return datetime.time.fromisoformat(f"00:00{self.zone}").tzinfo
        return zoneinfo.ZoneInfo(self.zone) if self.zone else None

    def from_utc(self, seconds: Array) -> Array:
        """Move seconds since 1970 from UTC to the zone's clock. NaN and infinity stay."""
        zone = self.tzinfo
        finite = np.isfinite(seconds)
        distinct, which = np.unique(seconds[finite], return_inverse=True)
        local = [datetime.datetime.fromtimestamp(second, zone) for second in distinct.tolist()]
        offsets = np.array([date.utcoffset() for date in local], "timedelta64[s]")
        result = seconds.copy()
        result[finite] += offsets.astype(np.float64)[which]
        return result

    def to_numpy(self, seconds: Array) -> Array:
        """Return the nearest values that the type can hold, to the microsecond at best.

        They are datetime64 on the zone's clock, or for times of day timedelta64 since midnight.
        """
        unit = "us" if self.unit == "ns" else self.unit
        if self.form == "time":
            return to_timedelta64(np.clip(np.round(seconds), 0, DAY - 1))
        reach = _REACH_OF_NANOSECONDS if self.unit == "ns" else _REACH
        first, last = to_seconds(np.array(reach, "datetime64[D]"))
        half_unit = np.timedelta64(1, unit).astype("timedelta64[us]") // 2  # type: ignore[call-overload]
        dates = _EPOCH + to_timedelta64(np.clip(seconds, first, last))
        return (dates + half_unit).astype(f"datetime64[{unit}]")

    def to_objects(self, seconds: Array) -> list[Any]:
        """Return those values as Python's dates or times, with None for NaN.

        An hour that the clock repeats is the first of the two, and one that it skips is the next.
        """
        values = self.to_numpy(seconds)
        if self.form == "time":
            return [date and date.time() for date in (_EPOCH + values).tolist()]
        zone = self.tzinfo
        if zone is None:
            return values.tolist()
        local = [date and date.replace(tzinfo=zone) for date in values.tolist()]
        return [date and date.astimezone(datetime.UTC).astimezone(zone) for date in local]
