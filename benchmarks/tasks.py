"""Load a benchmark task by name, from the data folder or from a simulator."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from simulated import SIMULATED

REAL = ("households", "house", "air", "enb", "sarcos", "pose", "patches")
SIMULATED_TEST_ROWS = 4_000
SAMPLING = ((1_000, 1), (10, 100), (2, 1_000))  # the rows and draws on which sampling is timed


class Task(NamedTuple):
    """Training and test rows."""

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    x_test: NDArray[np.float64]
    y_test: NDArray[np.float64]


def load_task(name: str, data: Path) -> Task:
    """Return a simulated task, or the one in ``data/tasks/<name>.npz``."""
    if name in SIMULATED:
        simulate, n = SIMULATED[name]
        x, y = simulate(n + SIMULATED_TEST_ROWS, np.random.default_rng(0))
        return Task(x[:n], y[:n], x[n:], y[n:])
    with np.load(data / "tasks" / f"{name}.npz") as file:
        return Task(*(file[key].astype(np.float64) for key in Task._fields))


def mean_rows(task: Task) -> int:
    """Return on how many test rows the mean's error is measured.

    An autoregressive flow draws one output at a time, so wide tasks get fewer.
    """
    return 50 if task.y.shape[1] >= 100 else 500
