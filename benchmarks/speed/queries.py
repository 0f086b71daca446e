"""A default model on one thread: its queries' speed and errors, and its start in a new process.

With `--beside`, the folder of another release fits its own models, and is timed in turns.
"""

import argparse
import compileall
import json
import os
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import lightnson as ln
from benchmarks import report
from benchmarks.tasks import Task, load_task

N_ROWS = 1_400  # that a plain query is asked; the slow ones get a share
ONE_OUTPUT = "last output alone"
N_JUDGED_ROWS = 30
N_DRAWS = 1_000_000
FIRST_ANSWER = "import lightnson as ln; m = ln.load({!r}); m.predict([[0.0] * m.n_features_in_])"
FIRST_FIT = """
import numpy as np, lightnson as ln
rng = np.random.default_rng(0)
x = rng.normal(size=(1000, 8))
y = np.cumsum(np.sin(x[:, :4]) + 0.3 * rng.normal(size=(1000, 4)), axis=1)
ln.NSON(random_state=0, verbose=False).fit(x, y)
"""


def seconds(work: Callable[[], object]) -> float:
    """Time one call."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def half_known(y: np.ndarray) -> np.ndarray:
    """Return outputs of which each is known with a probability of a half."""
    return np.where(np.random.default_rng(0).random(y.shape) < 0.5, y, np.nan)


def time_here(task: Task, path: Path) -> dict[str, float]:
    """Return each query's rows a second. The first call also fits the models, and times that."""
    found = {}
    paths = path, path.with_suffix(".alone")
    if not path.exists():
        model = ln.NSON(random_state=0, n_threads=1, verbose=False)
        ln.NSON(max_epochs=1, verbose=False).fit(task.x[:300], task.y[:300])  # compiles
        found["`fit`"] = len(task.x) / seconds(lambda: model.fit(task.x, task.y))
        model.save(paths[0])
        model.set_params(n_threads=None).fit(task.x, task.y[:, -1]).save(paths[1])
    model, alone = (ln.load(own).set_params(n_threads=1) for own in paths)
    rows = np.arange(N_ROWS) % len(task.y_test)
    x, y = task.x_test[rows], task.y_test[rows]
    known = half_known(y)
    queries = {
        "`log_prob`": (1, lambda n: model.log_prob(x[:n], y[:n])),
        "`predict`": (1, lambda n: model.predict(x[:n])),
        "`interval`": (1, lambda n: model.posterior(x[:n]).interval(0.9)),
        "`mean` given half": (3, lambda n: model.posterior(x[:n]).condition(known[:n]).mean()),
        f"`predict`, {ONE_OUTPUT}": (1, lambda n: alone.predict(x[:n])),
        f"`interval`, {ONE_OUTPUT}": (1, lambda n: alone.posterior(x[:n]).interval(0.9)),
        "`predict`, one row a call": (7, lambda n: [model.predict(x[[i]]) for i in range(n)]),
    }
    for title, (one_in, query) in queries.items():
        count = len(x) // one_in
        query(count)  # compiles, and measures any trends beyond the inputs
        found[title] = count / seconds(lambda: query(count))  # noqa: B023
    return found


def errors(task: Task, model: ln.NSON) -> Iterator[str]:
    """Yield the summaries' root mean squared errors, and then the intervals' quality."""
    p = model.posterior(task.x_test[:N_JUDGED_ROWS])
    ends = np.array(p.interval(0.9))
    found = []
    for row, mean in enumerate(p.mean()):
        draws = p[row].sample(N_DRAWS, random_state=row)[:, 0]
        truth = np.vstack([draws.mean(axis=0), np.quantile(draws, [0.05, 0.95], axis=0)])
        found.append((np.vstack([mean, ends[:, row]]) - truth) / draws.std(axis=0))
    squares = np.square(found)
    yield f"{np.sqrt(squares[:, 0].mean()):.4f}"
    yield f"{np.sqrt(squares[:, 1:].mean()):.4f}"

    known = half_known(task.y_test[:N_JUDGED_ROWS])
    exact = model.posterior(task.x_test[:N_JUDGED_ROWS], tol=0.005).condition(known)
    hidden = np.isnan(known)
    given = (p.condition(known).mean() - exact.mean())[hidden] / exact.std()[hidden]
    yield f"{np.sqrt(np.square(given).mean()):.4f}"

    x, y = task.x_test[:N_ROWS], task.y_test[:N_ROWS]
    levels = np.linspace(0.05, 0.95, 10)
    for tol in None, 0.0225:
        quantiles = model.posterior(x, tol=tol).quantile(levels)
        pinball = (y - quantiles) * (levels[:, None, None] - (y < quantiles)) / task.y.std(axis=0)
        coverage = ((quantiles[0] <= y) & (y <= quantiles[-1])).mean()
        yield f"{2 * pinball.mean():.4f}; {coverage:.3f}"


def growth(task: Task, model: ln.NSON) -> Iterator[list[str]]:
    """Yield the seconds of more and more rows, and the peak memory beyond the result."""
    for n in 10_000, 100_000:
        x = task.x_test[np.arange(n) % len(task.x_test)]
        spent = seconds(lambda: model.predict(x))  # noqa: B023
        tracemalloc.start()
        result = model.predict(x)
        peak = tracemalloc.get_traced_memory()[1] - result.nbytes
        tracemalloc.stop()
        yield [f"{n:,}", f"{spent:.1f}", f"{x.nbytes / 1e6:.0f}", f"{peak / 1e6:.0f}"]


def start_up(folder: Path, model: Path) -> list[str]:
    """Return the seconds of new processes, with the cache empty and then warm."""
    compileall.compile_dir(folder / "lightnson", quiet=1)  # as pip does on installing

    def python(*arguments: str) -> float:
        return seconds(lambda: report.output_with(folder, [sys.executable, "-Wignore", *arguments]))

    cells = []
    for code, turns in (FIRST_ANSWER.format(str(model)), 3), (FIRST_FIT, 1):
        with tempfile.TemporaryDirectory() as cache:
            os.environ["NUMBA_CACHE_DIR"] = cache
            cells += [python("-c", code), min(python("-c", code) for _ in range(turns))]
            del os.environ["NUMBA_CACHE_DIR"]
    return [f"{cell:.1f}" for cell in cells]


def speeds(name: str, scratch: Path, args: argparse.Namespace) -> Iterator[list[str]]:
    """Yield a task's rows: the best of a few turns, and its ratio to the other release's."""
    best: dict[str, dict[str, float]] = {}
    for label, folder in list(report.releases(args.beside).items()) * args.turns:
        own = "--tasks", name, "--model", str(scratch / f"{label}-{name}")
        command = [sys.executable, "-m", __spec__.name, str(args.data.resolve()), *own]
        for title, speed in json.loads(report.output_with(folder, command)).items():
            each = best.setdefault(title, {})
            each[label] = max(speed, each.get(label, 0))
    for title, each in best.items():
        ours, *others = each.values()
        yield [title, f"{ours:,.0f}" + "".join(f" ({ours / other:.1f}×)" for other in others)]


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    report.add_data_argument(parser)
    parser.add_argument("--tasks", nargs="+", default=["air", "households", "house"])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--beside", type=Path, help="a checkout of another release")
    parser.add_argument("--model", type=Path, help="time this model here, and print JSON")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    tasks = {name: load_task(name, args.data) for name in args.tasks}
    if args.model:
        print(json.dumps(time_here(tasks[args.tasks[0]], args.model)))
        return
    print(report.machine())
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        by_query = zip(*(speeds(name, scratch, args) for name in tasks), strict=True)
        rows = ([cells[0][0], *(cell for _, cell in cells)] for cells in by_query)
        report.print_table(["rows a second", *(f"`{name}`" for name in tasks)], rows)

        models = {name: ln.load(scratch / f"this-{name}") for name in tasks}
        header = (
            "task",
            "mean",
            "interval",
            "mean given half",
            "CRPS; coverage",
            "with `tol=0.0225`",
        )
        report.print_table(header, ([f"`{n}`", *errors(tasks[n], models[n])] for n in tasks))

        first = args.tasks[0]
        header = f"rows of `{first}`", "seconds", "their MB", "further MB"
        report.print_table(header, growth(tasks[first], models[first].set_params(n_threads=1)))

        header = "seconds", "first answer, cache empty", "warm", "first fit, cache empty", "warm"
        releases = report.releases(args.beside).items()
        rows = ([label, *start_up(own, scratch / f"{label}-{first}")] for label, own in releases)
        report.print_table(header, rows)


if __name__ == "__main__":
    main()
