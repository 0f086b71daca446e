"""Load a benchmark task by name, and hold out its validation rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.tasks import tables
from benchmarks.tasks.patches import make_patches
from benchmarks.tasks.simulated import SIMULATED

Floats = NDArray[np.float64]

REAL = ("households", "house", "air", "enb", "sarcos", "pose", "protein", "rentals", "patches")
ALL = (*REAL, *SIMULATED)
SIMULATED_TEST_ROWS = 4_000
VALIDATION_SHARE = 0.1  # what lightnson holds out by default

_TABLES = {"protein": ("bio.csv", tables.protein), "rentals": ("bike.csv", tables.rentals)}


class Task(NamedTuple):
    """Training and test rows."""

    x: Floats
    y: Floats
    x_test: Floats
    y_test: Floats


class Split(NamedTuple):
    """All that a method may see while it learns: rows to train on, and rows to choose by."""

    x: Floats
    y: Floats
    x_validation: Floats
    y_validation: Floats


def _file_of(name: str, data: Path) -> Path | None:
    """Return the file that a task is read from, or None if the task is generated."""
    if name in SIMULATED or name == "patches":
        return None
    if name in _TABLES:
        return data / "tables" / _TABLES[name][0]
    return data / "tasks" / f"{name}.npz"


def available(names: Sequence[str], data: Path) -> list[str]:
    """Return the tasks that can be loaded, and say which file each of the others lacks."""
    found = []
    for name in names:
        path = _file_of(name, data)
        if path is None or path.exists():
            found.append(name)
        else:
            print(f"Skipping {name}: there is no {path}. docs/benchmarks.md says what it holds.")
    return found


def load_task(name: str, data: Path) -> Task:
    """Generate a task, or read it from the data folder."""
    if name in SIMULATED:
        simulate, n = SIMULATED[name]
        x, y = simulate(n + SIMULATED_TEST_ROWS, np.random.default_rng(0))
        return Task(x[:n], y[:n], x[n:], y[n:])
    path = _file_of(name, data)
    if path is None:
        arrays = make_patches()
    elif name in _TABLES:
        arrays = _TABLES[name][1](path)
    else:
        with np.load(path) as file:
            arrays = [file[key] for key in Task._fields]
    return Task(*(array.astype(np.float64) for array in arrays))


def hold_out(task: Task, seed: int) -> Split:
    """Set a random share of the training rows aside for validation."""
    order = np.random.default_rng(seed).permutation(len(task.y))
    validation, training = np.split(order, [int(VALIDATION_SHARE * len(order))])
    return Split(task.x[training], task.y[training], task.x[validation], task.y[validation])
