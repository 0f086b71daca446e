"""Start-up time, and how a fit's time and memory grow."""

import compileall
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import lightnson as ln
from benchmarks import report
from lightnson._estimators.training.trainer import Trainer


def process_seconds(code: str) -> float:
    """Time a new Python process."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True)
    return time.perf_counter() - start


def start_up() -> Iterator[tuple[str, str]]:
    """Time the import."""
    # pip writes the bytecode on installing, but a checkout may not have it.
    compileall.compile_dir(Path(ln.__file__).parent, quiet=1)
    seconds = np.median([process_seconds("import lightnson") for _ in range(7)])
    yield "a process that imports lightnson", f"{seconds:.2f} s"


def table(n: int, d: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return 16 inputs, and outputs that walk at random from the first."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, 16), np.float32)
    return x, x[:, :1] + np.cumsum(rng.standard_normal((n, d), np.float32), axis=1)


def epoch_seconds(n: int, d: int, backend: str | None) -> float:
    """Return the median time from the start of one epoch to that of the next."""
    starts, epoch = [], Trainer.epoch

    def noted(*arguments: Any) -> bool:
        starts.append(time.perf_counter())
        return epoch(*arguments)

    settings = {"graph": "chain", "n_members": 1, "batch_size": 128, "validation_fraction": 0}
    model = ln.NSON(max_epochs=50_000_000 // (n * d), backend=backend, verbose=False, **settings)
    with mock.patch.object(Trainer, "epoch", noted):
        model.fit(*table(n, d))
    return float(np.median(np.diff(starts)))


def growth(backend: str | None) -> Iterator[tuple[str, str]]:
    """Time ten times the rows, ten times the outputs, and a large graph."""
    base = epoch_seconds(5_000, 100, backend)
    yield "an epoch of 5,000 rows and 100 outputs", f"{base:.3f} s"
    yield "ten times the rows", f"{epoch_seconds(50_000, 100, backend) / base:.1f}×"
    yield "ten times the outputs", f"{epoch_seconds(5_000, 1_000, backend) / base:.1f}×"
    y, start = table(10_000, 1_000)[1], time.perf_counter()
    ln.learn_graph(y, max_parents=4)
    yield "`learn_graph` of 1,000 outputs, 4 parents", f"{time.perf_counter() - start:.0f} s"


def streaming(backend: str | None) -> Iterator[tuple[str, str]]:
    """Measure what one epoch over a 4 GB memory map allocates."""
    with tempfile.TemporaryDirectory() as folder:
        path, rng = Path(folder) / "rows.npy", np.random.default_rng(0)
        rows = np.lib.format.open_memmap(path, "w+", np.float64, (5_000_000, 100))
        for block in np.split(rows, 100):
            rng.random(out=block)
            block[:, -4:] += block[:, :4]
        rows = np.load(path, mmap_mode="r")
        model = ln.NSON(n_members=1, hidden=(32,), max_epochs=1, backend=backend, verbose=False)
        tracemalloc.start()
        model.fit(rows[:, :-4], rows[:, -4:])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    yield (
        f"peak allocation in an epoch over a {rows.nbytes / 1e9:.0f} GB memory map",
        f"{peak / 1e6:.0f} MB",
    )


if __name__ == "__main__":
    chosen = report.parser(__doc__, data=False).parse_args().backend
    print(report.machine())
    parts = start_up(), growth(chosen), streaming(chosen)
    report.print_table(["measure", "result"], (row for part in parts for row in part))
