"""What values an output can take, in the model's units, and what that does to its kernels.

* A line may be truncated at one or two ends, its walls. Each kernel is then divided by its mass
  between them.
* A line may have cells. An observation there is its cell, and a kernel's term is its mass in it.
  The value that stands for the cell is what children see.
* On a circle of length 2π, each kernel is cut off opposite its centre, and normalised likewise.
* With classes, each kernel belongs to one class. So the weights of Eq. 23 are the probabilities.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .arrays import Array

# Compiled code branches on these. PLAIN is the whole line, with no cells.
PLAIN, LINE, CIRCLE, CLASSES = range(4)
# Columns of `Domains.table`. COUNT is the number of pieces or of classes.
KIND, FIRST_NUMBER, COUNT = range(3)

WHOLE = 1e30  # the step of a piece that is a single cell
OTHER_CLASS = -1e37  # the log of zero, for float32
INSET = 2e-6  # times 1 + |z|: a draw stays this far inside its limits, whatever the rounding
_KERNELS_FOR_CLASSES = 2  # a node of few classes has up to so many times the usual kernels


class Pieces(NamedTuple):
    """Stretches of the line. Each is continuous, or has cells round origin + a whole step."""

    starts: Array  # (P + 1,) from -inf to inf
    origins: Array  # (P,)
    steps: Array  # (P,) 0 where it is continuous


CONTINUOUS = Pieces(np.array([-math.inf, math.inf]), np.zeros(1), np.zeros(1))


@dataclass(frozen=True, eq=False)
class Domain:
    """One output's values. Those of classes are 0, 1, ..."""

    kind: int = PLAIN
    low: float = -math.inf  # the walls, or the ends of the circle
    high: float = math.inf
    pieces: Pieces = CONTINUOUS
    codes: Array = field(default_factory=lambda: np.empty((0, 0)))  # (views, classes)

    @property
    def n_classes(self) -> int:
        """The number of classes, or 0."""
        return int(self.codes.shape[1])

    @property
    def has_cells(self) -> bool:
        """Whether some values have a probability, and not a density."""
        return self.kind == CLASSES or bool(self.pieces.steps.any())

    @property
    def ordered(self) -> bool:
        """Whether its values lie on a line."""
        return self.kind in (PLAIN, LINE)

    @property
    def n_views(self) -> int:
        """The dimensions that it takes up in a child's node."""
        return {CIRCLE: 2, CLASSES: len(self.codes)}.get(self.kind, 1)

    def n_kernels(self, usual: int) -> int:
        """Return the number of kernels in this output's node."""
        if self.kind != CLASSES:
            return usual
        return self.n_classes * max(1, min(usual, _KERNELS_FOR_CLASSES * usual // self.n_classes))

    def view(self, z: Array, index: int) -> Array:
        """Return what children see: a class's code, an angle's cosine or sine, or else z."""
        if self.kind == CLASSES:
            classes = np.clip(np.nan_to_num(z), 0, self.n_classes - 1).astype(int)
            return self.codes[index, classes].astype(z.dtype)
        return (np.cos, np.sin)[index](z) if self.kind == CIRCLE else z

    def cell(self, z: Array) -> tuple[Array, Array, Array]:
        """Return the value that stands for z, and the lower and the upper edge of its cell.

        Where the line is continuous, all three are z.
        """
        z = z.astype(np.float64)
        if self.kind == CLASSES:
            value = np.clip(np.round(z), 0, self.n_classes - 1)
            return value, value - 0.5, value + 0.5
        starts, origins, steps = self.pieces
        piece = np.searchsorted(starts[1:-1], z, side="right")
        step = steps[piece]
        origin = origins[piece]
        value = np.where(step > 0, origin + step * np.round((z - origin) / (step + (step == 0))), z)
        low = np.maximum(starts[piece], value - step / 2)
        high = np.minimum(starts[piece + 1], value + step / 2)
        return value, low, high

    def snap(self, z: Array) -> Array:
        """Return the value within the walls that stands for z."""
        return self.cell(np.clip(z, self.low, self.high))[0]

    def width(self, z: Array) -> Array:
        """Return the width of z's cell, as if an open end were as near as the other; or else 0."""
        value, low, high = self.cell(z)
        half = np.minimum(value - low, high - value)
        return np.where(half > WHOLE / 4, 1.0, 2 * half)

    def loosen(self, z: Array, rng: "np.random.Generator") -> Array:
        """Return each value moved to a uniformly random place within its cell's `width`."""
        return z + self.width(z) * (rng.random(z.shape) - 0.5) if self.has_cells else z


REAL_LINE = Domain()


class Domains(NamedTuple):
    """The outputs' domains, as compiled code reads them."""

    table: Array  # (D, 3)
    numbers: Array  # for each output: its walls; then its codes, or its pieces' three fields
    limits: Array  # (D, 2, n), or with no rows: the range of each output that is NaN


def compile_domains(domains: Sequence[Domain], dtype: "np.dtype[np.floating]") -> Domains:
    """Return the tables, without limits."""
    table = []
    numbers = []
    first = 0
    for domain in domains:
        rest = [domain.codes.ravel()] if domain.kind == CLASSES else domain.pieces
        numbers.append(np.concatenate([[domain.low, domain.high], *rest]))
        table.append((domain.kind, first, domain.n_classes or len(domain.pieces.steps)))
        first += len(numbers[-1])
    no_limits = np.empty((0, 2, 0), dtype)
    return Domains(np.array(table), np.concatenate(numbers).astype(dtype), no_limits)
