"""The time that one member and one zuko flow take to be equally good, and their rates of sampling.

Both sides train on the same rows, on one thread, with doubling budgets. The same validation rows
set the target, which is the weaker side's best score, and pick each side's quickest fit that
reaches it. Fits are timed in processor seconds, and sampling by the clock.
"""

import json
import os
import subprocess
import time
import warnings
from pathlib import Path
from typing import Any

import report
from accuracy import compile_kernels, fit_ours
from comparison import CUT_OFF_MARK, number
from race_rules import SAMPLING, SEED, Attempt, attempt, best, finisher
from tasks import ALL, Task, available, hold_out, load_task
from threadpoolctl import threadpool_limits

import lightnson as ln

TASKS = ("house", "air", "sarcos", "pose", "rentals")
SAMPLING_MEMBERS = 4  # one of each recipe for many outputs
SAMPLING_TRAINING_ROWS = 3_000  # enough to learn a graph of the usual size


def ask_flow(python: str, *arguments: object) -> Any:
    """Run `race_flow.py` in the flows' environment, on one thread."""
    command = [python, Path(__file__).with_name("race_flow.py"), *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def attempts(task: Task, longest: float, enough: float, settings: dict[str, Any]) -> list[Attempt]:
    """Fit one member afresh with doubling epochs, until its validation score is `enough`."""
    rows = hold_out(task, SEED)
    validation_data = rows.x_validation, rows.y_validation
    found = []
    epochs = 1
    while True:
        member = settings | {"n_members": 1, "max_epochs": epochs}
        start = time.process_time()
        fitted = fit_ours(rows.x, rows.y, member, validation_data)
        seconds = time.process_time() - start
        found.append(attempt(str(epochs), seconds, fitted, rows, task))
        if found[-1].validation >= enough or not fitted.cut_off or 2 * seconds > longest:
            return found
        epochs *= 2


def sampling_rates(task: Task, settings: dict[str, Any]) -> list[float]:
    """Return an ensemble's draws a second. Training does not change them."""
    model = ln.NSON(n_members=SAMPLING_MEMBERS, max_epochs=1, **settings)
    model.fit(task.x[:SAMPLING_TRAINING_ROWS], task.y[:SAMPLING_TRAINING_ROWS])

    def rate(n_rows: int, draws: int) -> float:
        x = task.x_test[:n_rows]
        return n_rows * draws / report.median_seconds(lambda: model.posterior(x).sample(draws))

    return [rate(*sizes) for sizes in SAMPLING]


def describe(fit: Attempt) -> list[str]:
    """Return the cells that show one side's finisher."""
    return [fit.label, number(fit.seconds, 1), number(fit.test, 2)]


def main() -> None:
    """Print the race's table, and then that of sampling."""
    parser = report.parser(__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the flows' environment")
    parser.add_argument("--tasks", nargs="*", choices=ALL, default=TASKS)
    parser.add_argument("--longest", type=float, default=32, help="a fit's most processor seconds")
    args = parser.parse_args()
    if args.longest < 1:
        parser.error("--longest must be at least 1")
    warnings.simplefilter("ignore", UserWarning)
    threadpool_limits(1)
    settings = {"n_threads": 1, "random_state": SEED, "backend": args.backend, "verbose": False}
    compile_kernels(settings)

    def race(name: str) -> list[str]:
        task = load_task(name, args.data)
        answer = ask_flow(args.peers, args.data, name, "--longest", args.longest)
        theirs = [Attempt(*fields) for fields in answer]
        ours = attempts(task, args.longest, best(theirs).validation, settings)
        bests = {"flow": best(theirs), "ours": best(ours)}
        weaker = min(bests, key=lambda side: bests[side].validation)
        target = bests[weaker].validation
        flow, member = (finisher(side, target, task.y.shape[1]) for side in (theirs, ours))
        shown = f"{number(target, 2)}{CUT_OFF_MARK * bests[weaker].cut_off} ({weaker})"
        ratio = number(flow.seconds / member.seconds, 1)
        return [f"`{name}`", shown, *describe(flow), *describe(member), ratio]

    print(report.machine())
    header = ["task", "target (set by)", "flow", "its seconds", "its test score"]
    header += ["our epochs", "our seconds", "our test score", "times sooner"]
    report.print_table(header, map(race, available(args.tasks, args.data)))

    flow_rates = ask_flow(args.peers, args.data, "patches")
    our_rates = sampling_rates(load_task("patches", args.data), settings)
    rows = [
        [f"{n_rows:,} × {draws:,}", f"{flow:,.0f}", f"{own:,.0f}", f"{own / flow:,.0f}"]
        for (n_rows, draws), flow, own in zip(SAMPLING, flow_rates, our_rates, strict=True)
    ]
    header = "draws of `patches` a second: rows × draws", "affine flow", "four members", "ratio"
    report.print_table(header, rows)


if __name__ == "__main__":
    main()
