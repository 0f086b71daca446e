"""Fit lightnson on one thread, and store its scores in `results/lightnson.jsonl`.

`report.py` then prints them beside the peers' stored results.
"""

import warnings
from typing import Any

import numpy as np
import report
import results
import runner
from scoring import Fitted
from tasks import Floats

import lightnson as ln

METHODS: dict[str, dict[str, Any]] = {"default": {}, "one-member": {"n_members": 1}}
INTERVAL_TOL = 0.04  # fewer particles than by default, since only the coverage is wanted


def compile_kernels(settings: dict[str, Any]) -> None:
    """Fit a tiny default model, so that no timed fit pays for compilation."""
    x, y = np.random.default_rng(0).normal(size=(2, 200, 3))
    ln.NSON(max_epochs=1, **settings).fit(x, y)


def fit_ours(
    x: Floats,
    y: Floats,
    settings: dict[str, Any],
    validation_data: tuple[Floats, Floats] | None = None,
) -> Fitted:
    """Fit a model. Without validation data, lightnson holds out some of these rows itself."""
    model = ln.NSON(**settings).fit(x, y, validation_data=validation_data)

    def sample(inputs: Floats, count: int) -> Floats:
        return model.posterior(inputs).sample(count, random_state=settings["random_state"])

    def interval(inputs: Floats, joint: bool) -> tuple[Floats, Floats]:
        return model.posterior(inputs, tol=INTERVAL_TOL).interval(0.9, joint=joint)

    # The epochs that a fit plans for itself are part of the method, and so are no cut.
    cut_off = "max_epochs" in settings and _ran_out_of_epochs(model)
    return Fitted(sample, model.log_prob, cut_off, interval=interval)


def _ran_out_of_epochs(model: ln.NSON) -> bool:
    """Return whether some member was ended by its limit on epochs, and not by validation rows."""
    return any(
        len(history["train"]) >= member["max_epochs"]
        for member, history in zip(model.members_, model.history_, strict=True)
    )


def main() -> None:
    """Run lightnson on the tasks."""
    parser = report.parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["default"])
    runner.add_arguments(parser, results.OURS)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    common = {"n_threads": 1, "random_state": args.seed, "backend": args.backend, "verbose": False}
    compile_kernels(common)
    runner.run(args, lambda method, task: fit_ours(task.x, task.y, METHODS[method] | common))


if __name__ == "__main__":
    main()
