"""Outputs whose values are labels, and the codes that stand for them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lightnson._base.checks import listed, warn
from lightnson.backends.arrays import Array

from . import categories, text
from .date_types import HOUR, DateType, to_seconds
from .table import Dtype, Table, are_whole, exceeds_floats, holds_numbers

MOST_CLASSES = 1_000
_DECLARE = "give the output the kind 'category' in output_kinds"
_TYPES = {"text": str, "integer": int, "float": float, "boolean": lambda name: name == "1"}


@dataclass(frozen=True)
class Labels:
    """An output's classes. Each one's code is its index."""

    names: list[str]  # as `text.key` gives them
    type: str  # a key of _TYPES
    ordered: bool  # whether their dtype said so
    spellings: list[str]  # as the user typed them, with all their spaces and digits

    @property
    def values(self) -> list[Any]:
        """The labels as the user gave them."""
        return [_TYPES[self.type](name) for name in self.spellings]  # type: ignore[operator]

    @cached_property
    def numbers(self) -> Array | None:
        """The labels as floats, if an array of numbers can hold them in place of their codes."""
        if self.type not in ("integer", "float"):
            return None
        numbers = np.array(self.values, np.float64)
        return None if self.type == "integer" and exceeds_floats(numbers) else numbers

    @property
    def is_sound(self) -> bool:
        """Whether the fields are valid. Those of a damaged file may not be."""
        return (
            self.type in _TYPES
            and len({*self.values}) == len(self.spellings) == len(self.names) > 0
        )

    def encode(self, values: Array) -> Array:
        """Return the codes of some labels: NaN for a missing one, and negative for a new one."""
        codes = categories.encode(values, [*self.names, None], [])
        return np.where(codes == len(self.names), np.nan, codes)


def _type_of(values: Array, dtype: Dtype) -> str:
    if dtype.boolean:
        return "boolean"
    if not holds_numbers(values):
        return "text"
    return "integer" if are_whole(values.astype(np.float64)) else "float"


def _spellings(names: list[str], kind: str, values: Array, dtype: Dtype) -> list[str]:
    """Return how each class was typed most often."""
    if kind not in ("text", "float"):
        return names
    typed: dict[str, str] = {}
    for value, _ in Counter([*values.tolist(), *dtype.levels]).most_common():
        if isinstance(value, str if kind == "text" else float):
            for exact in True, False:
                typed.setdefault(text.key(value, exact), str(value))
    return [typed.get(name, name) for name in names]


def holds_quantities(values: Array) -> bool:
    """Return whether a column has numbers or dates."""
    return holds_numbers(values) or values.dtype.kind == "M"


def has_labels(y: Table, j: int) -> bool:
    """Return whether a column's type says that it holds no quantities."""
    is_boolean = y.dtypes.get(j, Dtype()).boolean
    return j in y.categorical or is_boolean or not holds_quantities(y.columns[j])


def find_labels(y: Table, j: int, declared: bool) -> Labels | None:
    """Return a column's classes, if it is `declared` to have some or its type says so."""
    values = y.columns[j]
    label = y.column_label(j)
    dtype = y.dtypes.get(j, Dtype())
    declared = declared or j in y.categorical or dtype.boolean
    if not declared:
        if holds_quantities(values):
            return None
        if text.holds_dates(values, label, _DECLARE):
            raise ValueError(
                f"{label} holds dates as text; parse it first, for instance with "
                f"pandas.to_datetime. If they are categories, {_DECLARE}"
            )
    names = {name for name in categories.distinct_keys(values)[0] if name is not None}
    unused = [
        level for level in dtype.levels if not {text.key(level), text.key(level, True)} & names
    ]
    if names and len(names) + len(unused) <= MOST_CLASSES:
        names.update(map(text.key, unused))
    is_identifier = not declared and categories.hardly_repeat(len(names), len(values))
    if len(names) > MOST_CLASSES or is_identifier:
        raise ValueError(
            f"{label} has {len(names)} different labels in {len(values)} rows, too many for a "
            f"category, which may have up to {MOST_CLASSES} that repeat. Leave an identifier or "
            "free text out of y, or merge the rare labels"
        )
    if not names:
        raise ValueError(f"{label} has no values, so it cannot be fitted")
    kind = _type_of(values, dtype)
    place = {
        text.key(level, exact): i for i, level in enumerate(dtype.levels) for exact in (False, True)
    }
    order = sorted(
        names, key=lambda name: (place.get(name, 0), name if kind == "text" else float(name))
    )
    return Labels(order, kind, dtype.ordered, _spellings(order, kind, values, dtype))


def _refuse_text(y: Table, j: int, dates: DateType | None) -> None:
    column = y.columns[j]
    texts = (i for i, value in enumerate(column) if isinstance(value, str | bytes))
    row = next(texts, 0)
    if dates:
        raise ValueError(
            f"{y.column_label(j)} holds text or mixed values, such as {column[row]!r} in row "
            f"{row}, but that output is a {dates.form}; parse it first, for instance with "
            "pandas.to_datetime"
        )
    raise ValueError(
        f"{y.column_label(j)} holds text, such as {column[row]!r} in row {row}, "
        "but that output is a number"
    )


def _in_seconds(values: Array, given: DateType, wanted: DateType, label: str) -> Array:
    """Return dates or times as a table holds them, or their ranges, as an output's seconds."""
    if np.isnan(values).all():  # gaps alone may have any type
        return np.full(values.shape, np.nan)
    if given.form != wanted.form:
        raise ValueError(f"{label} holds {given.form}s, but that output is a {wanted.form}")
    if given.zone and not wanted.zone:
        raise ValueError(
            f"{label} has a time zone, but had none in fit; remove it, for instance with "
            "tz_localize(None) in pandas"
        )
    if given.form == "time":
        return np.round(values * HOUR)
    seconds = to_seconds(values) if values.dtype.kind == "M" else values
    return wanted.from_utc(seconds) if given.zone else seconds


def date_types(y: Table, labels: Sequence[Labels | None]) -> list[DateType | None]:
    """Return the type of each column that has dates or times, unless they are its labels."""
    return [None if own else y.date_type(j) for j, own in enumerate(labels)]


class Coder(NamedTuple):
    """Turns tables of outputs into numbers.

    Labels always stand for themselves. Only where an array of numbers could not hold them, as with
    text, do its numbers stand for their codes. Dates become seconds.
    """

    labels: Sequence[Labels | None]
    strict: bool = True  # whether a new label is an error, and not just impossible
    dates: Sequence[DateType | None] = ()  # for each output, or empty if none is a date
    warns: bool = True  # of a new label that is no error

    def select(self, columns: Sequence[int]) -> "Coder":
        """Return the coder of some of the outputs."""
        dates = [self.dates[j] for j in columns] if self.dates else ()
        return Coder([self.labels[j] for j in columns], self.strict, dates, self.warns)

    def holds_labels(self, y: Table, j: int) -> bool:
        """Return whether a column has labels, and not numbers or codes."""
        labels = self.labels[j]
        values = y.columns[j]
        if labels is None or labels.type == "boolean" or labels.numbers is not None:
            return labels is not None
        if not holds_numbers(values):
            return True
        if labels.type == "text" and not any(name.isdecimal() for name in labels.names):
            return False
        # Digits that were text in fit may be numbers in a later file, and long codes always are.
        is_table = y.library or y.names or not all(map(holds_numbers, y.columns))
        return bool(is_table or exceeds_floats(values.astype(np.float64)))

    def _codes(self, y: Table, j: int, labels: Labels) -> Array:
        codes = labels.encode(y.columns[j])
        if (codes < 0).any():
            new = categories.distinct_keys(y.columns[j][codes < 0])[0]
            problem = (
                f"{y.column_label(j)} has labels that fit never saw: {listed(new)}. "
                f"Its classes are {listed(labels.values)}"
            )
            if self.strict:
                raise ValueError(problem)
            if self.warns:
                warn(f"{problem}, and others have a probability of 0")
        return codes

    def __call__(self, y: Table) -> Table:
        """Return the table with numeric columns."""
        columns = []
        ranges = dict(y.ranges)
        for j, (labels, values) in enumerate(zip(self.labels, y.columns, strict=True)):
            given = y.date_type(j)
            wanted = self.dates[j] if self.dates else None
            if labels and self.holds_labels(y, j):
                values = self._codes(y, j, labels)
            elif given and wanted:
                values = _in_seconds(values, given, wanted, y.column_label(j))
                if j in ranges:
                    ranges[j] = _in_seconds(ranges[j], given, wanted, y.column_label(j))
            elif given and given.form == "date":
                raise ValueError(f"{y.column_label(j)} holds dates, but that output is a number")
            elif not holds_numbers(values):
                _refuse_text(y, j, wanted)
            columns.append(values.astype(np.float64) if values.dtype.kind == "O" else values)
        return replace(y, columns=columns, ranges=ranges)
