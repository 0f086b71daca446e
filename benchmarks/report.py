"""How the benchmarks report: their common arguments, timing, and Markdown tables."""

import argparse
import os
import platform
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    """Add the data folder, which the generated tasks do not need."""
    parser.add_argument(
        "data", type=Path, nargs="?", default=Path("data"), help="see docs/benchmarks.md"
    )


def parser(description: str | None, data: bool = True) -> argparse.ArgumentParser:
    """Return a parser with the arguments that every benchmark of lightnson takes."""
    result = argparse.ArgumentParser(description=description)
    if data:
        add_data_argument(result)
    result.add_argument("--backend", default=None)
    return result


def machine() -> str:
    """Name the processor and the BLAS kernel."""
    import numpy as np  # noqa: F401  (loads the BLAS)
    from threadpoolctl import threadpool_info

    name, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists():
        lines = (line for line in info.read_text().splitlines() if line.startswith("model name"))
        name = next(lines, f": {name}").partition(": ")[2]
    blas = next(library for library in threadpool_info() if library["user_api"] == "blas")
    return f"{name}; {blas['internal_api']} {blas['version']}, kernel {blas.get('architecture')}"


def releases(beside: Path | None) -> dict[str, Path]:
    """Return the folders that are to be compared, by name: this one, and any other."""
    return {"this": ROOT} | ({beside.name: beside.resolve()} if beside else {})


def output_with(folder: Path, command: Sequence[str]) -> str:
    """Run a command that imports lightnson from this folder, and return what it prints."""
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def median_seconds(work: Callable[[], object], seconds: float = 1.0) -> float:
    """Warm up, then repeat for about this long, and at least five times."""
    for _ in range(3):
        work()
    times: list[float] = []
    while len(times) < 5 or sum(times) < seconds:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is known."""
    print()
    print_row(*header)
    print_row(*["---"] * len(header))
    for row in rows:
        print_row(*row)
