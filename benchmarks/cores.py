"""How well a default fit uses cores.

With `--beside`, the folder of another release is measured in turns with this one.
The share that holds the GIL needs py-spy on the PATH.
"""

import argparse
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import report
from tasks import load_task

import lightnson as ln

MANY_THREADS = 16
SAMPLES_A_SECOND = 200


def timed_fit(model: ln.NSON, x: Any, y: Any) -> float:
    """Return the seconds of one fit. The profiler looks for this function's name."""
    start = time.perf_counter()
    model.fit(x, y)
    return time.perf_counter() - start


class Chain:
    """Runs all parallel work on one thread, and counts the seconds that more would have saved.

    Attributes:
        saved: By running the pieces of `threads.run` side by side; and by that and the parts of
            each recorded stage together. Waiting for other threads is taken to cost nothing.
    """

    def __init__(self) -> None:
        from lightnson.backends import threads
        from lightnson.backends.cpu.program import Program

        self.saved = np.zeros(2)
        shares: dict[Program, float] = {}  # of a program's time that lies on its longest chain
        repeat = Program._repeat

        def seconds(program: Program, times: int) -> float:
            start = time.perf_counter()
            repeat(program, times)
            return time.perf_counter() - start

        def repeat_and_count(program: Program, times: int) -> None:
            if program not in shares:  # its first turn is taken stage by stage
                each = [seconds(Program([stage], [], 1), 1) for stage in program.stages]
                chain = np.divide(each, [stage.n_parts for stage in program.stages])
                shares[program] = chain.sum() / sum(each)
                times -= 1
            self.saved[1] += seconds(program, times) * (1 - shares[program])

        Program._repeat = repeat_and_count
        threads.together = lambda work, most, n_threads: work(0, 1)
        threads.run = self.run

    def run(self, work: Callable[[Any], Any], items: Sequence[Any], n_threads: int) -> list[Any]:
        """Stand in for `threads.run`."""
        before = self.saved.copy()
        results = []
        longest = np.zeros(2)
        first = time.perf_counter()
        for item in items:
            self.saved = np.zeros(2)
            start = time.perf_counter()
            results.append(work(item))
            longest = np.maximum(longest, time.perf_counter() - start - self.saved)
        self.saved = before + time.perf_counter() - first - longest
        return results


def fit_here(name: str, data: Path, n_threads: int, chain: bool) -> None:
    """Print a default fit's seconds, or with `chain` its work over its longest chains."""
    warnings.simplefilter("ignore", UserWarning)
    task = load_task(name, data)
    settings = {"n_threads": n_threads, "random_state": 0, "verbose": False}
    ln.NSON(max_epochs=1, **settings).fit(task.x[:300], task.y[:300])  # compiles
    counter = Chain() if chain else None
    seconds = timed_fit(ln.NSON(**settings), task.x, task.y)
    print(*(seconds / (seconds - counter.saved) if counter else [seconds]))


def fit_elsewhere(folder: Path, *arguments: object, profiler: Sequence[str] = ()) -> list[float]:
    """Run `fit_here` in a new process, with the library in this folder."""
    command = [*profiler, sys.executable, __file__, *map(str, arguments)]
    lines = report.output_with(folder, command).splitlines()
    return [float(word) for line in lines if line[:1].isdigit() for word in line.split()]


def gil_share(folder: Path, *arguments: object) -> str:
    """Return the share of a one-thread fit during which the GIL is held."""
    if not shutil.which("py-spy"):
        return ""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "stacks"
        profiler = f"py-spy record --gil --nonblocking -f raw -r {SAMPLES_A_SECOND} -o".split()
        command = [*profiler, str(path), "--"]
        (seconds,) = fit_elsewhere(folder, *arguments, "--threads", 1, profiler=command)
        stacks = [line.rpartition(" ") for line in path.read_text().splitlines()]
    held = sum(int(count) for stack, _, count in stacks if "timed_fit" in stack)
    return f"{held / SAMPLES_A_SECOND / seconds:.1%}"


def fits_row(name: str, label: str, folder: Path, args: argparse.Namespace) -> list[str]:
    """Return one release's figures for one task."""
    arguments = args.data, "--fit", name
    turns = [
        [fit_elsewhere(folder, *arguments, "--threads", n)[0] for n in args.threads]
        for _ in range(args.turns)
    ]
    first, *others = np.min(turns, axis=0)
    cells = [f"{first:.1f}", *(f"{s:.1f} ({first / s:.2f}×)" for s in others)]
    with ThreadPoolExecutor(2) as pool:  # what the machine's two cores can give at best
        pair = pool.map(lambda _: fit_elsewhere(folder, *arguments, "--threads", 1), range(2))
        cells.append(f"{2 * first / np.mean(list(pair)):.2f}×")
    chains = []
    if folder == report.ROOT:
        chains = fit_elsewhere(folder, *arguments, "--threads", MANY_THREADS, "--chain")
    ratios = "; ".join(f"{ratio:.1f}" for ratio in chains)
    return [f"`{name}`", label, *cells, gil_share(folder, *arguments), ratios]


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    report.add_data_argument(parser)
    parser.add_argument("--tasks", nargs="*", default=["air", "pose", "patches"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--turns", type=int, default=2, help="of which the fastest counts")
    parser.add_argument("--beside", type=Path, help="a checkout of another release")
    parser.add_argument("--fit", help="fit this task here")
    parser.add_argument("--chain", action="store_true", help="with --fit")
    args = parser.parse_args()
    if args.fit:
        fit_here(args.fit, args.data, args.threads[0], args.chain)
        return
    args.data = args.data.resolve()
    releases = report.releases(args.beside).items()
    print(report.machine())
    header = ["task", "release", *(f"seconds on {n}" for n in args.threads)]
    rows = (fits_row(name, *release, args) for name in args.tasks for release in releases)
    header += ["two processes at once", "holds the GIL", "work over the longest chain"]
    report.print_table(header, rows)


if __name__ == "__main__":
    main()
