"""A warm start after a tenth more rows, beside a fresh fit of all of them, on one thread."""

import time
import warnings
from collections.abc import Iterator

import numpy as np
import report
import tasks
from accuracy import compile_kernels
from comparison import number

import lightnson as ln

TASKS = "households", "house", "air", "pose", "protein"
GROWTH = 1.1


def fit(model: ln.NSON, task: tasks.Task) -> tuple[float, float]:
    """Fit all the rows, and return the test log density and the processor seconds."""
    start = time.process_time()
    model.fit(task.x, task.y)
    seconds = time.process_time() - start
    return model.score(task.x_test, task.y_test), seconds


def compare(task: tasks.Task, settings: dict[str, object]) -> list[float]:
    """Return the log densities before, after a warm start and after a fresh fit; then its time."""
    n_old = round(len(task.x) / GROWTH)
    model = ln.NSON(warm_start=True, **settings).fit(task.x[:n_old], task.y[:n_old])
    before = model.score(task.x_test, task.y_test)
    warm, warm_seconds = fit(model, task)
    fresh, fresh_seconds = fit(ln.NSON(**settings), task)
    return [before, warm, fresh, warm_seconds / fresh_seconds]


def main() -> None:
    """Print the table."""
    parser = report.parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=tasks.ALL, default=TASKS)
    parser.add_argument("--seeds", type=int, default=3, help="how many to average")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    common = {"n_threads": 1, "backend": args.backend, "verbose": False}
    compile_kernels(common)

    def rows() -> Iterator[list[str]]:
        for name in tasks.available(args.tasks, args.data):
            task = tasks.load_task(name, args.data)
            runs = [compare(task, common | {"random_state": seed}) for seed in range(args.seeds)]
            yield [f"`{name}`", *(number(value, 2) for value in np.mean(runs, axis=0))]

    report.print_table(["task", "before", "warm", "fresh", "share of the time"], rows())


if __name__ == "__main__":
    main()
