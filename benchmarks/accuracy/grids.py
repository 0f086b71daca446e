"""What a grid is worth: default fits on images with and without one, on all cores."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import lightnson as ln
from benchmarks import report
from benchmarks.comparison.ours import compile_kernels
from benchmarks.comparison.scoring import DRAWS, score_draws
from benchmarks.tasks import Task, load_task
from benchmarks.tasks.patches import SIDE

SCORED_ROWS = 500
SPOT_SIDE = 20
SPOT_ROWS = 3_000


def spots(n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return noisy images of a spot at any place, and its size and its brightness."""
    centres = rng.uniform(3, SPOT_SIDE - 4, (n, 2, 1, 1))
    y = rng.uniform([1, 1], [3, 2], (n, 2))
    size, brightness = y.T[..., None, None]
    squares = np.square(np.indices((SPOT_SIDE, SPOT_SIDE)) - centres).sum(axis=1)
    images = rng.normal(brightness * np.exp(-squares / (2 * size**2)), 0.3)
    return images.reshape(n, -1), y


def load(name: str) -> tuple[Task, dict[str, ln.Grid]]:
    """Return a task and its grids."""
    if name == "patches":
        grid = ln.Grid((SIDE, SIDE))
        return load_task(name, Path()), {"input_grid": grid, "output_grid": grid}
    rng = np.random.default_rng(0)
    task = Task(*spots(SPOT_ROWS, rng), *spots(SCORED_ROWS, rng))
    return task, {"input_grid": ln.Grid((SPOT_SIDE, SPOT_SIDE))}


def main() -> None:
    """Print the table."""
    parser = report.parser(__doc__, data=False)
    tasks = ["patches", "spots"]
    fits = ["with", "without"]
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--grid", nargs="+", choices=fits, default=fits)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    common = {"random_state": 0, "backend": args.backend, "verbose": False}

    def rows(name: str) -> Iterator[list[str]]:
        (x, y, x_test, y_test), grids = load(name)
        ln.NSON(n_members=1, max_epochs=1, **common, **grids).fit(x[:200], y[:200])  # compiles
        for fit in args.grid:
            model = ln.NSON(**common, **grids if fit == "with" else {})
            start = time.perf_counter()
            model.fit(x, y)
            seconds = time.perf_counter() - start
            draws = model.posterior(x_test[:SCORED_ROWS]).sample(DRAWS, random_state=0)
            scores = score_draws(draws / y.std(axis=0), y_test[:SCORED_ROWS] / y.std(axis=0))
            cells = [f"{model.score(x_test, y_test):.2f}", *(f"{s:.3f}" for s in scores.values())]
            yield [f"`{name}`", fit, *cells, f"{seconds:.0f}"]

    compile_kernels(common)
    header = "task", "grid", "log density", "error of the mean", "CRPS", "coverage", "seconds"
    report.print_table(header, (row for name in args.tasks for row in rows(name)))


if __name__ == "__main__":
    main()
