"""Several labels for each row of a plain table: X is (n, F), and y is (n, L)."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._tables import frames


def is_table(data: Any) -> bool:
    """Return whether this is a matrix or a frame, and so no list of examples."""
    if hasattr(data, "toarray") or frames.is_frame(frames.wrap(data, "X")):
        return True
    if isinstance(data, np.ndarray) and data.dtype != object:
        return data.ndim == 2 and data.dtype.kind != "U"
    if not isinstance(data, list | tuple | np.ndarray):
        return False
    try:
        return not hasattr(data[0], "tocsr") and isinstance(data[0][0], numbers.Real)
    except (LookupError, TypeError):
        return False


def label_rows(name: str, y: Any, names: list[str] | None) -> tuple[Any, list[str] | None]:
    """Return a table of labels as a list of rows, and the names of its columns.

    A frame's columns are put in the order of `names`. So are those of a row that is a dict.
    """
    frame = frames.wrap(y, name, names)
    if frames.is_frame(frame):
        own = [str(column) for column in frame.columns]
        names = names or own
        absent = [column for column in names if column not in own]
        if absent and (name == "y" or not set(own) <= set(names)):
            raise ValueError(f"{name} lacks the columns {checks.listed(absent)}")
        rows = [dict(zip(own, row, strict=True)) for row in frame.rows()]
        return [[row.get(column) for column in names] for row in rows], names
    if hasattr(y, "toarray"):
        return y.toarray(), names
    if isinstance(y, np.matrix):
        return np.asarray(y), names
    if isinstance(y, list | tuple) and names:
        return [_by_position(name, row, names) for row in y], names
    return y, names


def _by_position(name: str, row: Any, names: list[str]) -> Any:
    index = frames.row_index(row)
    if index is not None and {*map(str, index)} <= {*names}:  # a row of pandas' own frame
        row = {str(key): label for key, label in row.items()}
    if not isinstance(row, Mapping):
        return row
    return {checks.position(name, key, names, "label"): label for key, label in row.items()}


def count_labels(rows: Any) -> int:
    """Return the length of the first row of labels."""
    first: Any = next(iter(rows), None) if np.iterable(rows) else None
    if isinstance(first, str | Mapping) or np.ndim(np.array(first, object)) != 1 or not len(first):
        raise ValueError(
            "X is a table (n, F), so y must be one too, with a column for each label. Otherwise "
            "X[0] must be one example's features; for a single example, pass a list of one"
        )
    return len(first)
