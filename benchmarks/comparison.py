"""Lay the stored results out as the tables of docs/benchmarks.md and of the README."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from results import SINGLE_FLOWS, Record
from tasks import ALL

# A column shows one of its methods: the one with the highest log density on validation rows.
COLUMNS = {
    "lightnson": ("default",),
    "one member": ("one-member",),
    "three flows": ("three-flows",),
    "one flow": SINGLE_FLOWS,
    "flows": ("three-flows", *SINGLE_FLOWS),
    "CatBoost": ("catboost",),
    "Treeffuser": ("treeffuser",),
}
DENSITY_COLUMNS = ("lightnson", "one member", "three flows", "one flow")
DRAW_COLUMNS = ("lightnson", "three flows", "one flow", "CatBoost", "Treeffuser")
README_TASKS = ("house", "air", "protein", "rentals", "patches")
CUT_OFF_MARK = "†"

Table = tuple[list[str], list[list[str]]]


class Measure(NamedTuple):
    """A key of the records, and how it is shown. `better` is +1 for higher, -1 for lower, or 0."""

    title: str
    key: str
    decimals: int
    better: int


LOG_DENSITY = Measure("log density", "log_density", 2, +1)
ERROR = Measure("error of the mean", "error", 3, -1)
CRPS = Measure("CRPS", "crps", 3, -1)
COVERAGE = Measure("coverage", "coverage", 2, 0)
SECONDS = Measure("processor seconds", "cpu_seconds", 0, 0)


def _runs(records: Sequence[Record], task: str, column: str) -> list[Record]:
    """Return the runs behind one cell, one for each seed."""
    runs = [run for run in records if run["task"] == task and run["method"] in COLUMNS[column]]
    worst_first = sorted(runs, key=lambda run: run.get("validation", 0))
    return list({run["seed"]: run for run in worst_first}.values())


def _cells(
    records: Sequence[Record], task: str, measure: Measure, columns: Sequence[str]
) -> list[str]:
    """Return each column's mean over its seeds, with the best in bold and cut-off runs marked."""
    runs = {column: _runs(records, task, column) for column in columns}
    means = {
        column: round(fmean(run[measure.key] for run in runs[column]), measure.decimals)
        for column in columns
        if runs[column]
    }
    best = max(means.values(), key=lambda mean: measure.better * mean, default=None)
    cells = dict.fromkeys(columns, "")
    for column, mean in means.items():
        text = f"{mean:.{measure.decimals}f}".replace("-", "−")
        if measure.better and mean == best:
            text = f"**{text}**"
        if any(run["cut_off"] for run in runs[column]):
            text += CUT_OFF_MARK
        cells[column] = text
    return list(cells.values())


def docs_tables(records: Sequence[Record]) -> Iterator[Table]:
    """Yield a table of all tasks for each measure."""
    for measure in LOG_DENSITY, ERROR, CRPS, COVERAGE, SECONDS:
        columns = DENSITY_COLUMNS if measure is LOG_DENSITY else DRAW_COLUMNS
        rows = [[f"`{task}`", *_cells(records, task, measure, columns)] for task in ALL]
        yield [measure.title, *columns], rows


def readme_table(records: Sequence[Record]) -> Table:
    """Return the log density and the mean's error of a few tasks, side by side."""
    density_columns = ("lightnson", "flows")
    error_columns = (*density_columns, "CatBoost", "Treeffuser")
    header = ["task", "log density: lightnson", "flows", "error: lightnson", *error_columns[1:]]
    rows = [
        [
            f"`{task}`",
            *_cells(records, task, LOG_DENSITY, density_columns),
            *_cells(records, task, ERROR, error_columns),
        ]
        for task in README_TASKS
    ]
    return header, rows
