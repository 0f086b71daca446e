"""zuko's side of `race.py`, which runs this in the flows' environment and reads its JSON."""

import argparse
import json
import time
from pathlib import Path

import torch
from flow_training import make_flow, tensor
from flows import fit_flows
from race_rules import SAMPLING, SEED, Attempt, attempt
from tasks import Task, hold_out, load_task

KINDS = ("spline", "affine")
SHORTEST_BUDGET = 1.0  # processor seconds


def attempts(task: Task, longest: float) -> list[Attempt]:
    """Fit each kind of flow afresh with doubling budgets, each with a decay of its own."""
    rows = hold_out(task, SEED)
    fit_flows(rows, SEED, kinds=KINDS, budget=0.1, prepare=True)  # PyTorch imports on first use
    found = []
    for kind in KINDS:
        budget = SHORTEST_BUDGET
        while budget <= longest:
            start = time.process_time()
            fitted = fit_flows(rows, SEED, kinds=[kind], budget=budget, prepare=True)
            found.append(attempt(kind, time.process_time() - start, fitted, rows, task))
            if not fitted.cut_off:
                break
            budget *= 2
    return found


def sampling_rates(task: Task) -> list[float]:
    """Return the affine flow's draws a second. Training does not change them."""
    torch.set_num_threads(1)
    flow = make_flow("affine", task.y.shape[1], task.x.shape[1])

    def rate(n_rows: int, draws: int) -> float:
        start = time.perf_counter()
        with torch.no_grad():
            flow(tensor(task.x_test[:n_rows])).sample((draws,))
        return n_rows * draws / (time.perf_counter() - start)

    rate(1, 1)  # warms up
    return [rate(*sizes) for sizes in SAMPLING]


def main() -> None:
    """Print the attempts on a task, or without `--longest` the rates of sampling."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("task")
    parser.add_argument("--longest", type=float)
    args = parser.parse_args()
    task = load_task(args.task, args.data)
    found = sampling_rates(task) if args.longest is None else attempts(task, args.longest)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
