"""The rules of the race, which are the same for both sides."""

from collections.abc import Sequence
from typing import NamedTuple

from scoring import Fitted
from tasks import Split, Task

SEED = 0
SAMPLING = ((1_000, 1), (10, 100), (2, 1_000))  # the rows and draws on which sampling is timed
# The last hundredths of a nat take most of a fit's time, and are within the noise of one seed.
SLACK_NATS_PER_OUTPUT = 0.01


class Attempt(NamedTuple):
    """One fit: its processor seconds, and its mean log densities. `test` is only ever shown."""

    label: str
    seconds: float
    validation: float
    test: float
    cut_off: bool


def attempt(label: str, seconds: float, fitted: Fitted, rows: Split, task: Task) -> Attempt:
    """Score a fit on the validation rows that both sides share, and on the test rows."""
    assert fitted.log_prob is not None
    validation = fitted.log_prob(rows.x_validation, rows.y_validation).mean()
    test = fitted.log_prob(task.x_test, task.y_test).mean()
    return Attempt(label, seconds, float(validation), float(test), fitted.cut_off)


def best(side: Sequence[Attempt]) -> Attempt:
    """Return the fit that did best on the validation rows."""
    return max(side, key=lambda fit: fit.validation)


def finisher(side: Sequence[Attempt], target: float, n_outputs: int) -> Attempt:
    """Return the quickest fit whose validation score comes within the slack of the target."""
    enough = target - SLACK_NATS_PER_OUTPUT * n_outputs
    return min((fit for fit in side if fit.validation >= enough), key=lambda fit: fit.seconds)
