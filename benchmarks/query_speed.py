"""The rows that a default model's queries answer in a second.

With `--beside`, the folder of another release fits its own model, and is timed in turns.
"""

import argparse
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import report
from tasks import load_task

import lightnson as ln

CELLS = 12_000  # rows × outputs that a plain query is asked; the slow ones get a share


def time_here(name: str, data: Path, path: Path) -> dict[str, float]:
    """Return each query's rows a second. The model is fitted unless it is saved at `path`."""
    warnings.simplefilter("ignore", UserWarning)
    task = load_task(name, data)
    if not path.exists():
        ln.NSON(random_state=0, verbose=False).fit(task.x, task.y).save(path)
    model = ln.load(path)
    rows = np.arange(CELLS // task.y.shape[1]) % len(task.y_test)
    x, y = task.x_test[rows], task.y_test[rows]
    known = np.where(np.random.default_rng(0).random(y.shape) < 0.5, y, np.nan)

    def given_half(n: int) -> ln.Posterior:
        return model.posterior(x[:n]).condition(known[:n])

    queries = {
        "`log_prob`": (1, lambda n: model.log_prob(x[:n], y[:n])),
        "`predict`": (1, lambda n: model.predict(x[:n])),
        "`interval`": (1, lambda n: model.posterior(x[:n]).interval(0.9)),
        "`mean` given half of the outputs": (4, lambda n: given_half(n).mean()),
        "`mode`": (6, lambda n: model.posterior(x[:n]).mode()),
        "`predict`, one row a call": (10, lambda n: [model.predict(x[[i]]) for i in range(n)]),
    }
    if hasattr(model, "impute"):
        queries["`impute` of half"] = 4, lambda n: model.impute(x[:n], known[:n])
    found = {}
    for title, (one_in, query) in queries.items():
        query(len(x) if one_in == 1 else 4)  # compiles, and measures any trends beyond the inputs
        start = time.perf_counter()
        query(len(x) // one_in)
        found[title] = len(x) // one_in / (time.perf_counter() - start)
    return found


def main() -> None:
    """Print the best of a few turns."""
    parser = argparse.ArgumentParser(description=__doc__)
    report.add_data_argument(parser)
    parser.add_argument("--tasks", nargs="+", default=["air", "pose"])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--beside", type=Path, help="a checkout of another release")
    parser.add_argument("--model", type=Path, help="time this model here, and print JSON")
    args = parser.parse_args()
    if args.model:
        print(json.dumps(time_here(args.tasks[0], args.data, args.model)))
        return
    print(report.machine())
    releases = report.releases(args.beside)
    for name in args.tasks:
        best: dict[str, dict[str, float]] = {}
        with tempfile.TemporaryDirectory() as scratch:
            for label, folder in list(releases.items()) * args.turns:
                own = "--tasks", name, "--model", f"{scratch}/{label}.nson"
                command = [sys.executable, __file__, str(args.data.resolve()), *own]
                for title, speed in json.loads(report.output_with(folder, command)).items():
                    speeds = best.setdefault(title, {})
                    speeds[label] = max(speed, speeds.get(label, 0))
        rows = [
            [title, *(f"{speeds[label]:,.0f}" if label in speeds else "" for label in releases)]
            for title, speeds in best.items()
        ]
        report.print_table([f"`{name}`, rows a second", *releases], rows)


if __name__ == "__main__":
    main()
