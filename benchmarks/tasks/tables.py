"""The tasks that are cut from published CSV files: `protein` and `rentals`.

Each function returns x, y, x_test and y_test. The outputs were rounded, so they get uniform noise
of one step; without it a density could grow without limit on the rounded values.
"""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

PROTEIN_INPUTS = ("F1", "F2", "F3", "F4", "F5", "F6", "F8")
PROTEIN_OUTPUT_STEPS = {"RMSD": 0.001, "F7": 0.01, "F9": 0.0001}
PROTEIN_TRAINING_ROWS = 15_000  # the file's first
PROTEIN_TEST_ROWS = 4_000  # the file's last

PAST_HOURS = 48
FUTURE_HOURS = 24
CALENDAR_AND_WEATHER = ("hr", "weekday", "workingday", "temp", "hum", "weathersit")
# The gap between these two is longer than a window, so no hour is in both sets.
END_OF_TRAINING_HOURS = 14_000
FIRST_TEST_HOUR = 14_100
# Neighbouring windows are nearly copies of each other, so only every few hours start one.
TRAINING_STRIDE = 2
TEST_STRIDE = 5


def _read_columns(path: Path, names: Sequence[str]) -> Floats:
    with path.open(newline="", encoding="utf-8") as file:
        return np.array([[float(row[name]) for name in names] for row in csv.DictReader(file)])


def _add_rounding_noise(values: Floats, steps: Sequence[float]) -> Floats:
    return values + np.random.default_rng(0).uniform(-0.5, 0.5, values.shape) * steps


def protein(path: Path) -> list[Floats]:
    """Predict a protein decoy's distance from the true structure, and two of its properties."""
    x = _read_columns(path, PROTEIN_INPUTS)
    rounded = _read_columns(path, list(PROTEIN_OUTPUT_STEPS))
    y = _add_rounding_noise(rounded, list(PROTEIN_OUTPUT_STEPS.values()))
    training = slice(PROTEIN_TRAINING_ROWS)
    test = slice(-PROTEIN_TEST_ROWS, None)
    return [x[training], y[training], x[test], y[test]]


def rentals(path: Path) -> list[Floats]:
    """Forecast a day of hourly bicycle rentals from two days, and the first hour's conditions."""
    counts = _add_rounding_noise(_read_columns(path, ["cnt"]), [1.0])[:, 0]
    conditions = _read_columns(path, CALENDAR_AND_WEATHER)

    def windows(first_hours: range) -> list[Floats]:
        past = [counts[hour - PAST_HOURS : hour] for hour in first_hours]
        future = [counts[hour : hour + FUTURE_HOURS] for hour in first_hours]
        return [np.hstack([past, conditions[first_hours]]), np.array(future)]

    training = range(PAST_HOURS, END_OF_TRAINING_HOURS, TRAINING_STRIDE)
    test = range(FIRST_TEST_HOUR, len(counts) - FUTURE_HOURS, TEST_STRIDE)
    return windows(training) + windows(test)
