"""The time to reach the best zuko model's held-out log density, and the speed of sampling.

Both sides get one core, and are charged processor time. Both have hindsight: zuko pays only up to
the epoch whose weights it kept, and lightnson only for the shortest fit that is good enough.
"""

import time
import warnings
from typing import Any

import numpy as np
import report
from accuracy import fit_peer
from tasks import REAL, SAMPLING, Task, load_task

import lightnson as ln

# The best of zuko's three models in `accuracy.py`, where it is not the spline flow.
BEST = {"house": "mixture", "air": "autoregressive"}
EPOCHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def first_to_reach(task: Task, target: float, settings: dict[str, Any]) -> tuple[int, float]:
    """Return the epochs and seconds of the shortest one-member fit that scores this well."""
    for epochs in EPOCHS:
        start = time.process_time()
        model = ln.NSON(n_members=1, max_epochs=epochs, **settings).fit(task.x, task.y)
        seconds = time.process_time() - start
        if model.score(task.x_test, task.y_test) >= target:
            return epochs, seconds
    return 0, np.inf


def sampling_rates(task: Task, settings: dict[str, Any]) -> list[float]:
    """Return draws a second from an ensemble of every recipe. Training does not change them."""
    model = ln.NSON(n_members=4, max_epochs=1, **settings).fit(task.x[:3000], task.y[:3000])

    def rate(rows: int, draws: int) -> float:
        x = task.x_test[:rows]
        return rows * draws / report.median_seconds(lambda: model.posterior(x).sample(draws))

    return [rate(*sizes) for sizes in SAMPLING]


def main() -> None:
    """Run the peer and then lightnson on each task."""
    parser = report.parser(__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--tasks", nargs="*", default=list(REAL))
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    settings = {"n_threads": 1, "random_state": 0, "backend": args.backend, "verbose": False}
    ln.NSON(max_epochs=1, **settings).fit(np.eye(20), np.arange(20))  # compiles

    def race(name: str) -> list[object]:
        peer = fit_peer(args.peers, args.data, name, BEST.get(name, "spline"), 0)
        epochs, own = first_to_reach(load_task(name, args.data), peer["log_prob"], settings)
        theirs = peer["seconds_to_best"]
        cells = f"{peer['log_prob']:.2f}", f"{theirs:.1f}", f"{own:.2f}", epochs
        return [f"`{name}`", *cells, f"{theirs / own:.0f}×"]

    print(report.machine())
    header = "task", "target", "zuko, s", "lightnson, s", "epochs", "sooner"
    report.print_table(header, map(race, args.tasks))
    theirs = fit_peer(args.peers, args.data, "patches", "sampling", 0)["rates"]
    ours = sampling_rates(load_task("patches", args.data), settings)
    rows = [
        [f"{rows:,} × {draws:,}", f"{peer:,.0f}", f"{own:,.0f}", f"{own / peer:,.0f}×"]
        for (rows, draws), peer, own in zip(SAMPLING, theirs, ours, strict=True)
    ]
    report.print_table(["rows × draws", "zuko, a second", "lightnson", "faster"], rows)


if __name__ == "__main__":
    main()
