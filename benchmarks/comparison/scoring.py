"""Score any method on a task's test rows, from its log density and from its draws."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.tasks import Floats, Task

# 99 draws cut the line into 100 parts, each as likely to hold the truth if the method is right.
# So the 5th and the 95th bound an interval of exactly 90%.
DRAWS = 99
INTERVAL_LEVELS = (0.05, 0.95)
SCORED_ROWS = 500
# An autoregressive flow makes one pass for each output that it draws, so wide tasks get fewer.
WIDE_TASK_OUTPUTS = 100
SCORED_ROWS_OF_WIDE_TASK = 50


@dataclass(frozen=True)
class Fitted:
    """What a fitted method offers for scoring, all in the task's own units.

    Attributes:
        sample: Maps inputs (n, F) and a count to that many draws, (count, n, D).
        log_prob: Maps inputs and outputs (n, D) to log densities (n,), if the method has them.
        cut_off: Whether a limit that the benchmark sets ended the training. A method's own
            stopping rules and default budgets do not count.
        validation: The mean log density of the validation rows, by which flows are chosen.
    """

    sample: Callable[[Floats, int], Floats]
    log_prob: Callable[[Floats, Floats], Floats] | None = None
    cut_off: bool = False
    validation: float | None = None


def score_draws(draws: Floats, y: Floats) -> dict[str, float]:
    """Score draws (m, n, D) against the truth (n, D), output by output.

    The squared error and the CRPS are estimated without the bias that few draws would add.

    Returns:
        "error", the root mean squared error of the mean; "crps", the mean of
        E|X - y| - E|X - X'| / 2 for independent draws X and X'; and "coverage", the share of
        the true values that lie in their central 90% intervals.
    """
    m = len(draws)
    squared_error = (draws.mean(axis=0) - y) ** 2 - draws.var(axis=0, ddof=1) / m

    # The draw of rank i, from 0, is the larger in i pairs and the smaller in m - 1 - i.
    net_pairs = 2 * np.arange(m) - (m - 1)
    half_spread = np.tensordot(net_pairs, np.sort(draws, axis=0), axes=1) / (m * (m - 1))
    crps = np.abs(draws - y).mean(axis=0) - half_spread

    lower, upper = np.quantile(draws, INTERVAL_LEVELS, axis=0, method="weibull")
    return {
        "error": float(np.sqrt(squared_error.mean())),
        "crps": float(crps.mean()),
        "coverage": float(np.mean((lower <= y) & (y <= upper))),
    }


def score(fitted: Fitted, task: Task) -> dict[str, float]:
    """Return the draws' scores, in deviations of the training outputs, and the log density.

    Every method is asked for as many draws on the same rows. The log density is of all test rows.
    """
    n_rows, n_outputs = task.y_test.shape
    count = SCORED_ROWS_OF_WIDE_TASK if n_outputs >= WIDE_TASK_OUTPUTS else SCORED_ROWS
    rows = np.sort(np.random.default_rng(0).permutation(n_rows)[:count])
    deviations = task.y.std(axis=0)
    draws = fitted.sample(task.x_test[rows], DRAWS)
    scores = score_draws(draws / deviations, task.y_test[rows] / deviations)
    if fitted.log_prob is not None:
        scores["log_density"] = float(np.mean(fitted.log_prob(task.x_test, task.y_test)))
    return scores
