"""Sizes beyond which a request is refused at once, instead of exhausting the machine.

docs/limits.md states them. Raising one breaks nobody, but lowering one does.
"""

import math

OUTPUTS = 10_000
KERNELS = 10_000
MEMBERS = 1_000
PARAMETERS = 1 << 27  # of one member; training holds about seven copies
CELLS = 1 << 29  # numbers in one result or table, or in one piece of work
ENERGY = 1e100  # sums of these stay finite, so that only infinity forbids
WEIGHT = 1e12  # in an NSON's file, and what its network makes of them; squares must fit float32
MODEL_FILE = 8e9  # bytes, unpacked
TEXT = 256e6  # bytes of a UAI or BIF file, or of a model file's header


def size(n_bytes: float) -> str:
    """Return an amount of memory, for a message."""
    units = ("bytes", "kB", "MB", "GB", "TB", "PB", "EB")
    n_bytes = min(n_bytes, 1e300)
    digits = math.log10(max(n_bytes * 1.001, 1))  # so that 999.9 kB is shown as 1 MB
    power = min(int(digits // 3), len(units) - 1)
    return f"{n_bytes / 1000**power:.3g} {units[power]}"


def refuse_count(what: str, count: int, most: int) -> None:
    """Raise if there are too many of something."""
    if count > most:
        raise ValueError(f"{count:,} {what} are too many; the limit is {most:,}")


def refuse_bytes(what: str, n_bytes: float, most: float) -> None:
    """Raise if something would take too much room."""
    if n_bytes > most:
        raise ValueError(f"{what} would take {size(n_bytes)}, and the limit is {size(most)}")


def refuse_large(what: str, cells: float) -> None:
    """Raise if this many numbers are too many."""
    refuse_bytes(what, 8 * cells, 8 * CELLS)
