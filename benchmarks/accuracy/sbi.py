"""Simulation-based inference on five tasks of sbibm (Lueckmann et al. 2021), with defaults."""

import runpy
import time
import warnings
from pathlib import Path

import numpy as np

import lightnson as ln
from benchmarks import report

SIMULATIONS = 10_000


def main() -> None:
    """Print the table. `DATA/simulators.py` has the simulators, their bounds and the test."""
    parser = report.parser(__doc__)
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--observations", type=int, default=10)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    given = runpy.run_path(Path(args.data) / "simulators.py")

    def row(name: str) -> list[str]:
        simulate, bounds = given["TASKS"][name]
        task = np.load(args.data / "sbi" / f"{name}.npz")
        x, theta = simulate(SIMULATIONS, np.random.default_rng(0), task.get("design"))
        start = time.perf_counter()
        model = ln.NSON(
            bounds=dict.fromkeys(range(theta.shape[1]), bounds), random_state=0, verbose=False
        )
        model.fit(x, theta)
        seconds = time.perf_counter() - start
        references = task["reference"][: args.observations]
        posterior = model.posterior(task["observations"][: args.observations])
        draws = posterior.sample(references.shape[1], random_state=0).swapaxes(0, 1)
        accuracies = list(map(given["c2st"], references, draws))
        return [f"`{name}`", f"{np.mean(accuracies):.3f}", f"{seconds:.0f}"]

    report.print_table(["task", "C2ST", "seconds"], map(row, args.tasks or given["TASKS"]))


if __name__ == "__main__":
    main()
