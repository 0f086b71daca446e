"""Check the GPU backend on a card, and time it beside the CPU, JAX and PyTorch.

It prints the tables of docs/backends.md, and exits with 1 if a check fails.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import lightnson as ln
from benchmarks import report, tasks
from benchmarks.speed import step
from benchmarks.tasks import Task

TASKS = "air", "patches", "rows200k"
CPU_THREADS = 2
QUERY_ROWS = {"gpu": 10_000, "cpu": 256}  # about a second's work or less

_SELF_CHECK = "-m", "lightnson", "--backend", "gpu"
_TESTS = "-m", "pytest", "-q", "-m", "gpu", "-p", "no:benchmark"
# Without CuPy's pool every array is an allocation of its own, whose ends the sanitizer knows.
_SANITIZED = """
import cupy
from lightnson._selfcheck import errors, get_backend
cupy.cuda.set_allocator(None)
errors(get_backend("gpu"), "float32")
"""


def passes(name: str, *command: str) -> bool:
    """Run one check from the project's root, and say how it ended."""
    start = time.perf_counter()
    passed = subprocess.run(command, cwd=report.ROOT).returncode == 0
    verdict = "passed" if passed else "FAILED"
    print(f"{name}: {verdict} in {time.perf_counter() - start:.0f} s", flush=True)
    return passed


def check() -> bool:
    """Run the self-check, the tests, and compute-sanitizer if it is installed."""
    if not passes("self-check", sys.executable, *_SELF_CHECK):
        return False
    results = [passes("tests", sys.executable, *_TESTS)]
    for tool in "memcheck", "initcheck":
        if shutil.which("compute-sanitizer"):
            sanitizer = "compute-sanitizer", "--tool", tool, "--error-exitcode", "1"
            results.append(passes(tool, *sanitizer, sys.executable, "-c", _SANITIZED))
        else:
            print(f"{tool}: not run, since compute-sanitizer is not on the PATH")
    return all(results)


def seconds(work: Callable[[], object]) -> float:
    """Time one call."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def fit_and_ask(task: Task, backend: str) -> dict[str, float]:
    """Return a default fit's seconds and test log density, and its queries' rows a second."""
    n_threads = CPU_THREADS if backend == "cpu" else None
    settings = {"backend": backend, "n_threads": n_threads, "random_state": 0, "verbose": False}
    ln.NSON(max_epochs=1, **settings).fit(task.x[:300], task.y[:300])  # compiles
    model = ln.NSON(**settings)
    found = {"fit, seconds": seconds(lambda: model.fit(task.x, task.y))}
    found["test log density"] = model.score(task.x_test, task.y_test)
    rows = np.arange(QUERY_ROWS[backend]) % len(task.x_test)
    queries = {
        "`predict`": lambda x, y: model.predict(x),
        "`interval`": lambda x, y: model.posterior(x).interval(),
        "`log_prob`": model.log_prob,
    }
    for name, query in queries.items():
        x = task.x_test[rows]
        y = task.y_test[rows]
        query(x[:8], y[:8])  # compiles
        found[f"{name}, rows a second"] = len(rows) / seconds(partial(query, x, y))
    return found


def print_fits(names: list[str], data: Path) -> None:
    """Print whole fits and queries on the card and on the CPU."""

    def rows(name: str) -> Iterator[list[str]]:
        task = tasks.load_task(name, data)
        gpu = fit_and_ask(task, "gpu")
        cpu = fit_and_ask(task, "cpu")
        for measure in gpu:
            pair = gpu[measure], cpu[measure]
            if "density" in measure:
                cells = [*(f"{value:.2f}".replace("-", "−") for value in pair), ""]
            elif "seconds" in measure:
                cells = [*(f"{value:.1f}" for value in pair), f"{pair[1] / pair[0]:.1f}×"]
            else:
                cells = [*(f"{value:,.0f}" for value in pair), f"{pair[0] / pair[1]:.1f}×"]
            yield [f"`{name}`", measure, *cells]

    found = tasks.available(names, data)
    header = "task", "measure", "GPU", f"{CPU_THREADS} CPU threads", "the GPU's lead"
    report.print_table(header, (row for name in found for row in rows(name)))


def print_steps() -> None:
    """Print one member's step, beside those of the peers that are installed."""
    peers = [name for name in ("torch", "jax") if importlib.util.find_spec(name)]
    titles = {
        ("step", "torch"): "PyTorch",
        ("step", "jax"): "JAX, a call for each step",
        ("loop", "jax"): "JAX, a compiled loop",
    }
    titles = {key: title for key, title in titles.items() if key[1] in peers}

    def row(shape: str) -> list[str]:
        times = step.measure(shape, ["gpu"], peers, sys.executable, turns=1)
        own = times["step", "gpu"]
        others = [f"{1e6 * times[key]:,.0f} ({times[key] / own:.1f}×)" for key in titles]
        _, n_outputs, n_kernels = step.SHAPES[shape]
        return [f"D = {n_outputs}, N = {n_kernels}", f"{1e6 * own:,.0f}", *others]

    report.print_table(["µs a step", "lightnson", *titles.values()], map(row, step.SHAPES))


def main() -> None:
    """Run the checks, and then the timings."""
    parser = argparse.ArgumentParser(description=__doc__)
    report.add_data_argument(parser)
    parts = "checks", "fits", "steps"
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tasks", nargs="+", choices=tasks.ALL, default=TASKS)
    args = parser.parse_args()
    if "checks" in args.only and not check():
        sys.exit("a check failed, so nothing was timed")
    warnings.simplefilter("ignore", UserWarning)
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"])
    print(report.machine())
    if "fits" in args.only:
        print_fits(args.tasks, args.data)
    if "steps" in args.only:
        print_steps()


if __name__ == "__main__":
    main()
