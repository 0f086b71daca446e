"""Add a gradient that is 0 in most rows, which NumPy's indexing does ten times more slowly."""

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.jit import kernel


@kernel
def add_rows(values: Array, rows: Array, out: Array) -> None:
    """Add values (groups, rows, K) to these rows of `out`."""
    for group in range(len(out)):
        for i in range(len(rows)):
            target, source = out[group, rows[i]], values[group, i]
            for k in range(len(source)):
                target[k] += source[k]
