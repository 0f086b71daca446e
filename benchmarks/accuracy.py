"""Held-out log density, the mean's error and fit time, beside zuko and NGBoost.

Every finished fit is appended to the results file, and is not repeated. So a run that was
stopped goes on where it was; delete the file to start afresh.
"""

import json
import os
import subprocess
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import report
from simulated import SIMULATED
from tasks import REAL, Task, load_task, mean_rows

import lightnson as ln

OURS: dict[str, dict[str, Any]] = {"default": {}, "one member": {"n_members": 1}}
PEERS = ("spline", "autoregressive", "mixture", "ngboost")
MOST_NGBOOST_OUTPUTS = 10  # it fits a tree for each entry of the covariance


def fit_ours(task: Task, settings: dict[str, Any]) -> dict[str, Any]:
    """Fit and score one lightnson model."""
    start = time.perf_counter()
    model = ln.NSON(verbose=False, **settings).fit(task.x, task.y)
    seconds, rows = time.perf_counter() - start, mean_rows(task)
    errors = (model.predict(task.x_test[:rows]) - task.y_test[:rows]) / task.y.std(axis=0)
    return {
        "log_prob": model.score(task.x_test, task.y_test),
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "seconds": seconds,
    }


def fit_peer(python: str, data: Path, task: str, model: str, seed: int) -> dict[str, Any]:
    """Fit one peer in its own environment, on one core."""
    command = [python, str(Path(__file__).with_name("peers.py")), str(data), task, model, str(seed)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def print_tables(results: list[dict[str, Any]], tasks: list[str]) -> None:
    """Print each measure's mean over the seeds."""

    def table(title: str, cell: Callable[[dict[str, float]], str]) -> None:
        rows = []
        for task in tasks:
            rows.append([f"`{task}`"])
            for model in (*OURS, *PEERS):
                runs = [r for r in results if (r["task"], r["model"]) == (task, model)]
                keys = "log_prob", "rmse", "seconds", "cut_off"
                means = {key: np.mean([run.get(key, 0) for run in runs or [{}]]) for key in keys}
                rows[-1].append(cell(means | {"seeds": len(runs)}) if runs else "")
        report.print_table([title, *OURS, *PEERS], rows)

    table("log density", lambda mean: f"{mean['log_prob']:.2f}")
    table("error of the mean", lambda mean: f"{mean['rmse']:.3g}")
    table("seconds (* cut off)", lambda mean: f"{mean['seconds']:.0f}{'*' * bool(mean['cut_off'])}")
    table("seeds", lambda mean: str(mean["seeds"]))


def main() -> None:
    """Run what the results file lacks, and print the tables."""
    parser = report.parser(__doc__)
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--tasks", nargs="+", default=[*REAL, *SIMULATED])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path("results.jsonl"))
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    args.results.touch()
    results = [json.loads(line) for line in args.results.read_text().splitlines()]
    done = {(result["task"], result["model"], result["seed"]) for result in results}
    ln.NSON(max_epochs=1, backend=args.backend).fit(np.eye(20), np.arange(20))  # compiles

    for seed in range(args.seeds):
        for name in args.tasks:
            task = load_task(name, args.data)
            peers = PEERS[: 3 if task.y.shape[1] > MOST_NGBOOST_OUTPUTS else 4]
            for model in (*OURS, *(peers if args.peers and seed < args.peer_seeds else ())):
                if (name, model, seed) in done:
                    continue
                if model in OURS:
                    result = fit_ours(
                        task, OURS[model] | {"random_state": seed, "backend": args.backend}
                    )
                else:
                    result = fit_peer(args.peers, args.data, name, model, seed)
                results.append({"task": name, "model": model, "seed": seed} | result)
                with args.results.open("a") as file:
                    print(json.dumps(results[-1]), file=file)
    print(report.machine())
    print_tables(results, args.tasks)


if __name__ == "__main__":
    main()
