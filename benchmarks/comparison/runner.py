"""The loop that lightnson and its peers share: fit a method on a task, score it and store it."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks import tasks
from benchmarks.comparison import stored
from benchmarks.comparison.scoring import Fitted, score
from benchmarks.tasks import Task


def add_arguments(parser: argparse.ArgumentParser, results: Path) -> None:
    """Add the arguments that `run` reads, other than the data folder and the methods."""
    parser.add_argument("--tasks", nargs="+", choices=tasks.ALL, default=tasks.ALL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, default=results, help="the file to update")


def run(args: argparse.Namespace, fit: Callable[[str, Task], Fitted]) -> None:
    """Store each fit as soon as it is scored, so that a run which is stopped loses little."""
    for name in tasks.available(args.tasks, args.data):
        task = tasks.load_task(name, args.data)
        for method in args.methods:
            with threadpool_limits(1):
                start = time.process_time()
                fitted = fit(method, task)
                seconds = time.process_time() - start
                scores = score(fitted, task)
            facts = {
                "validation": fitted.validation,
                "cpu_seconds": round(seconds, 1),
                "cut_off": fitted.cut_off,
            }
            identity = {"task": name, "method": method, "seed": args.seed}
            stored.store(args.results, identity | scores | facts)
