"""What `conformalize` keeps of its rows, and how a file holds that."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightnson._files.records import require
from lightnson.backends.arrays import Array

_PREFIX = "calibration."


class Calibration(NamedTuple):
    """The scores of n rows that `fit` never saw, as `conformal.py` defines them.

    They belong to one set of members, weights and maps. Whatever changes those must drop them.
    """

    outputs: Array  # (n, D), NaN where the output is missing
    density: Array  # (n,), NaN where any output is


def pack_calibration(calibration: Calibration | None) -> dict[str, Array]:
    """Return the arrays for a file."""
    if calibration is None:
        return {}
    return {_PREFIX + name: array for name, array in calibration._asdict().items()}


def unpack_calibration(
    arrays: Mapping[str, Array], n_rows: int, n_outputs: int
) -> tuple[Calibration | None, dict[str, Array]]:
    """Return the calibration of so many rows, or None for 0, and the file's other arrays."""
    others = dict(arrays)
    if n_rows == 0:
        return None, others
    found = []
    for field, shape in zip(Calibration._fields, [(n_rows, n_outputs), (n_rows,)], strict=True):
        name = _PREFIX + field
        require(name in others, f"its array {name!r} is missing")
        array = others.pop(name)
        require(array.shape == shape, f"its array {name!r} is {array.shape}, but should be {shape}")
        require(array.dtype == np.float64, f"its array {name!r} is not float64")
        found.append(array)
    calibration = Calibration(*found)
    incomplete = np.isnan(calibration.outputs).any(axis=1)
    agree = np.array_equal(incomplete, np.isnan(calibration.density))
    require(agree, "its calibration's arrays disagree on which outputs are missing")
    return calibration, others
