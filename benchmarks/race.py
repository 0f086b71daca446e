"""How soon lightnson reaches the best zuko model's log density, and how fast both sample.

Reads the peers' figures from the results of `accuracy.py`. Both sides have one core.
"""

import json
import subprocess
import time
import warnings
from pathlib import Path

import numpy as np
import report
from tasks import REAL, Task, load_task

import lightnson as ln

ZUKO = ("spline", "autoregressive", "mixture")
DRAWS = """
import time, torch
from peers import make_flow
torch.set_num_threads(1)
flow, x = make_flow("autoregressive", 100, 100), torch.rand(10, 100)
with torch.no_grad():
    flow(x).sample()
    start = time.perf_counter()
    flow(x).sample((100,))
print(1000 / (time.perf_counter() - start))
"""


def first_to_reach(task: Task, target: float, backend: str | None) -> tuple[ln.NSON, float]:
    """Fit ever longer, then with more members, and return the first fit that is good enough."""
    longest = 4_000_000 // len(task.y)
    lengths = [{"n_members": 1, "max_epochs": 2**i} for i in range(1, 10) if 2**i <= longest]
    for settings in *lengths, {"n_members": 2}, {}:
        model = ln.NSON(n_threads=1, random_state=0, backend=backend, verbose=False, **settings)
        start = time.perf_counter()
        model.fit(task.x, task.y)
        seconds = time.perf_counter() - start
        if model.score(task.x_test, task.y_test) >= target:
            return model, seconds
    return model, np.inf


def main() -> None:
    """Print both tables."""
    parser = report.parser(__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--results", type=Path, default=Path("results.jsonl"))
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    results = [json.loads(line) for line in args.results.read_text().splitlines()]
    ln.NSON(max_epochs=1, backend=args.backend).fit(np.eye(20), np.arange(20))  # compiles
    rows, ratios = [], []
    for name in REAL:
        runs = (r for r in results if r["task"] == name and r["model"] in ZUKO and r["seed"] == 0)
        best, task = max(runs, key=lambda run: run["log_prob"]), load_task(name, args.data)
        model, seconds = first_to_reach(task, best["log_prob"], args.backend)
        ratios.append(best["seconds_to_best"] / seconds)
        rows.append(
            [f"`{name}`", f"{best['seconds_to_best']:.1f}", f"{seconds:.2f}", f"{ratios[-1]:.1f}×"]
        )
    rows.append(["median", "", "", f"{np.median(ratios):.1f}×"])
    print(report.machine())
    report.print_table(["seconds to zuko's best", "zuko", "lightnson", "sooner by"], rows)

    ours = 10_000 / report.median_seconds(lambda: model.posterior(task.x_test[:10]).sample(1000))
    theirs = float(subprocess.check_output([args.peers, "-c", DRAWS], cwd=Path(__file__).parent))
    row = ["`patches`", f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs:.0f}×"]
    report.print_table(["samples a second", "autoregressive flow", "lightnson", "ratio"], [row])


if __name__ == "__main__":
    main()
