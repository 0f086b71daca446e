"""Pairwise energies that need no table."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np

from lightnson._base import checks
from lightnson._base.limits import ENERGY


def _real(name: str, value: Any, low: float, infinite: bool) -> float:
    """Return a number from `low` to the largest energy. `infinite` also allows inf."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    low = max(low, -ENERGY)
    if not (is_number and (low <= value <= ENERGY or (infinite and value == math.inf))):
        kind = f"a number from {low:g} to {ENERGY:g}"
        if infinite:
            kind += ", or inf"
        raise ValueError(f"{name} must be {kind}, got {value!r}")
    return float(value)


@dataclass(frozen=True)
class Potts:
    """The energy `weight` where two states differ, and else 0. A negative weight repels."""

    weight: float

    def __post_init__(self) -> None:
        _real("weight", self.weight, -math.inf, infinite=True)


@dataclass(frozen=True)
class _Truncated:
    weight: float
    cap: float

    def __post_init__(self) -> None:
        _real("weight", self.weight, 0, infinite=False)
        _real("cap", self.cap, 0, infinite=True)


class TruncatedLinear(_Truncated):
    """The energy min(weight · |a - b|, cap) of states a and b."""


class TruncatedQuadratic(_Truncated):
    """The energy min(weight · (a - b)², cap) of states a and b."""


@dataclass(frozen=True)
class Spring:
    """The energy Σ stiffness · (b - a - offset)² over the axes of two positions a and b.

    A state is a position on a grid, numbered as by `np.ravel_multi_index`.

    Args:
        shape: The size of the grid along each axis.
        offset: Where the second variable rests, seen from the first: for each axis, or for all.
        stiffness: For each axis, or for all.
        cyclic: The axes that wrap round, as a rotation does. Along them the shorter way counts.
    """

    shape: Sequence[int]
    offset: Any = 0.0
    stiffness: Any = 1.0
    _: KW_ONLY
    cyclic: Sequence[int] | int = ()

    def __post_init__(self) -> None:
        sizes = np.ravel(self.shape).tolist()
        axes = np.ravel(self.cyclic).tolist()
        shape = tuple(checks.integer("each size in shape", size, 1) for size in sizes)
        if not shape:
            raise ValueError("shape must have at least one axis")
        if not all(checks.is_integer(axis) and -len(shape) <= axis < len(shape) for axis in axes):
            raise ValueError(f"cyclic must list axes of {shape} by number, got {self.cyclic!r}")
        fields: dict[str, Any] = {"shape": shape, "cyclic": tuple(a % len(shape) for a in axes)}
        for name, low in ("offset", -math.inf), ("stiffness", 0):
            values = np.ravel(getattr(self, name)).tolist()
            if len(values) not in (1, len(shape)):
                raise ValueError(f"{name} must be a number, or one for each axis of {shape}")
            values = [_real(name, value, low, infinite=False) for value in values]
            fields[name] = tuple(values * len(shape) if len(values) == 1 else values)
        vars(self).update(fields)  # a frozen dataclass refuses plain assignment


Form: TypeAlias = Potts | TruncatedLinear | TruncatedQuadratic | Spring
