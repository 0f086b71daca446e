"""Fit lightnson on one thread, and store its scores in `results/lightnson.jsonl`.

`tables.py` then prints them beside the peers' stored results.
"""

import warnings
from typing import Any

import numpy as np

import lightnson as ln
from benchmarks import report
from benchmarks.comparison import runner, stored
from benchmarks.comparison.scoring import Fitted
from benchmarks.tasks import Floats, Task


def compile_kernels(settings: dict[str, Any]) -> None:
    """Fit a tiny default model, so that no timed fit pays for compilation."""
    x, y = np.random.default_rng(0).normal(size=(2, 200, 3))
    ln.NSON(max_epochs=1, **settings).fit(x, y)


def fit_ours(task: Task, settings: dict[str, Any]) -> Fitted:
    """Fit a model. The epochs that it plans are part of the method, so it is never cut off."""
    model = ln.NSON(**settings).fit(task.x, task.y)

    def sample(inputs: Floats, count: int) -> Floats:
        return model.posterior(inputs).sample(count, random_state=settings["random_state"])

    return Fitted(sample, model.log_prob, cut_off=False)


def main() -> None:
    """Run lightnson on the tasks."""
    parser = report.parser(__doc__)
    parser.set_defaults(methods=["default"])
    runner.add_arguments(parser, stored.OURS)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    common = {"n_threads": 1, "random_state": args.seed, "backend": args.backend, "verbose": False}
    compile_kernels(common)
    runner.run(args, lambda _, task: fit_ours(task, common))


if __name__ == "__main__":
    main()
