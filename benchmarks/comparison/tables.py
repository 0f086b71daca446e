"""Print the stored results as the table of docs/benchmarks.md."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks import report
from benchmarks.comparison import stored
from benchmarks.comparison.scoring import INTERVAL_LEVELS
from benchmarks.comparison.stored import SINGLE_FLOWS, Record
from benchmarks.tasks import ALL

# A column shows one of its methods: the one with the highest log density on validation rows.
OURS = {"lightnson": ("default",)}
PEERS = {  # flows, CatBoost and Treeffuser
    "F": ("three-flows", *SINGLE_FLOWS),
    "C": ("catboost",),
    "T": ("treeffuser",),
}
COLUMNS = OURS | PEERS
CUT_OFF_MARK = "†"
NOMINAL_COVERAGE = INTERVAL_LEVELS[1] - INTERVAL_LEVELS[0]


class Measure(NamedTuple):
    """A key of the records, and how it is shown. The value with the least `loss` is the best."""

    title: str
    key: str
    decimals: int
    loss: Callable[[float], float]


MEASURES = (
    Measure("log density", "log_density", 2, lambda value: -value),
    Measure("CRPS", "crps", 3, lambda value: value),
    Measure("error of the mean", "error", 3, lambda value: value),
    # Rounded, so that 0.89 and 0.91 tie.
    Measure("coverage", "coverage", 2, lambda value: round(abs(value - NOMINAL_COVERAGE), 2)),
    Measure("processor seconds", "cpu_seconds", 0, lambda value: value),
)


class Cell(NamedTuple):
    """A column's mean over its seeds, rounded as it is shown, and whether a run was cut off."""

    value: float
    cut_off: bool


def number(value: float, decimals: int) -> str:
    """Write a number with a true minus sign."""
    return f"{value:.{decimals}f}".replace("-", "−")


def _runs(records: Sequence[Record], task: str, column: str) -> list[Record]:
    """Return the runs behind one cell, one for each seed."""
    runs = [run for run in records if run["task"] == task and run["method"] in COLUMNS[column]]
    worst_first = sorted(runs, key=lambda run: run.get("validation", 0))
    return list({run["seed"]: run for run in worst_first}.values())


def _cells(records: Sequence[Record], task: str, measure: Measure) -> dict[str, Cell]:
    """Return the cells of the columns that have this measure of this task."""
    cells = {}
    for column in COLUMNS:
        if runs := [run for run in _runs(records, task, column) if measure.key in run]:
            mean = round(fmean(run[measure.key] for run in runs), measure.decimals)
            cells[column] = Cell(mean, any(run["cut_off"] for run in runs))
    return cells


def _texts(cells: dict[str, Cell], measure: Measure) -> dict[str, str]:
    """Write the cells out, with the best of several in bold and cut-off runs marked."""
    losses = [measure.loss(cell.value) for cell in cells.values()]
    texts = {}
    for (column, cell), loss in zip(cells.items(), losses, strict=True):
        text = number(cell.value, measure.decimals)
        if len(cells) > 1 and loss == min(losses):
            text = f"**{text}**"
        texts[column] = text + CUT_OFF_MARK * cell.cut_off
    return texts


def _against_best_peer(records: Sequence[Record], task: str, measure: Measure) -> str:
    """Return our default's score beside that of the peer which did best on the test rows."""
    cells = _cells(records, task, measure)
    peers = [column for column in PEERS if column in cells]
    if not peers or "lightnson" not in cells:
        return ""
    peer = min(peers, key=lambda column: measure.loss(cells[column].value))
    texts = _texts({column: cells[column] for column in ("lightnson", peer)}, measure)
    return f"{texts['lightnson']} / {texts[peer]} {peer}"


def main() -> None:
    """Print each cell as ours / the best peer's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", default=[stored.OURS, stored.PEERS])
    records = [record for path in parser.parse_args().files for record in stored.read(path)]
    rows = (
        [f"`{task}`", *(_against_best_peer(records, task, measure) for measure in MEASURES)]
        for task in ALL
    )
    report.print_table(["task", *(measure.title for measure in MEASURES)], rows)


if __name__ == "__main__":
    main()
