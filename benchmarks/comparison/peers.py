"""Fit peers on one thread, and store their scores in `results/peers.jsonl`.

The flows need the environment of `requirements-flows.txt`, and the trees that of
`requirements-trees.txt`. Neither needs lightnson.
"""

import argparse

from benchmarks import report
from benchmarks.comparison import runner, stored
from benchmarks.comparison.scoring import Fitted
from benchmarks.comparison.stored import SINGLE_FLOWS
from benchmarks.tasks import Task, hold_out

THREE_FLOWS = ("spline", "spline", "affine")
METHODS = ("three-flows", *SINGLE_FLOWS, "catboost", "treeffuser")

# Processor seconds for all of a method's flows together. They are set to be no less than
# lightnson's default fit takes.
BUDGET = 75
LARGE_TASK_BUDGET = 240
LARGE_TASK_VALUES = 500_000  # rows times outputs


def fit_peer(method: str, task: Task, seed: int) -> Fitted:
    """Fit one peer, which is not shown the test rows. Only its own packages are imported."""
    rows = hold_out(task, seed)
    if method in ("catboost", "treeffuser"):
        from benchmarks.comparison.trees import fit_catboost, fit_treeffuser

        return fit_catboost(rows, seed) if method == "catboost" else fit_treeffuser(rows, seed)

    from benchmarks.comparison.flows import fit_flows

    budget = LARGE_TASK_BUDGET if task.y.size >= LARGE_TASK_VALUES else BUDGET
    if method in SINGLE_FLOWS:
        return fit_flows(rows, seed, kinds=[method], budget=budget, prepare=False)
    return fit_flows(rows, seed, kinds=THREE_FLOWS, budget=budget / len(THREE_FLOWS), prepare=True)


def main() -> None:
    """Run the methods on the tasks."""
    parser = argparse.ArgumentParser(description=__doc__)
    report.add_data_argument(parser)
    parser.add_argument("--methods", nargs="+", choices=METHODS, required=True)
    runner.add_arguments(parser, stored.PEERS)
    args = parser.parse_args()
    runner.run(args, lambda method, task: fit_peer(method, task, args.seed))


if __name__ == "__main__":
    main()
