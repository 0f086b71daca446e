"""Censored survival times, beside Cox regression, on the published splits."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight

import lightnson as ln
from benchmarks import report

N_TIMES = 100


def kaplan_meier(times: np.ndarray, events: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Return the estimated share that outlives each of some times."""
    curve = SurvfuncRight(times, events)
    return np.append(1, curve.surv_prob)[np.searchsorted(curve.surv_times, at, side="right")]


def by_cox(x: np.ndarray, train: pd.DataFrame, x_test: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Return survival curves (n, times), with Breslow's baseline."""
    times, events = train["time"].to_numpy(), train["event"].to_numpy()
    slopes = PHReg(times, x, events, ties="efron").fit().params
    at_risk = (times >= times[events == 1, None]) @ np.exp(x @ slopes)
    baseline = (times[events == 1] <= at[:, None]) @ (1 / at_risk)
    return np.exp(-np.outer(np.exp(x_test @ slopes), baseline))


def scores(curves: np.ndarray, test: pd.DataFrame, at: np.ndarray) -> list[float]:
    """Return Antolini's concordance and the integrated Brier score."""
    times, events = test["time"].to_numpy(), test["event"].to_numpy() == 1
    then = curves[
        :, np.clip(np.searchsorted(at, times), 1, len(at) - 1)
    ].T  # [i, j]: j's at i's time
    comparable = events[:, None] & (times[:, None] < times)
    concordance = (np.sign(then - then.diagonal()[:, None])[comparable].mean() + 1) / 2
    alive = times[:, None] > at
    uncensored = np.maximum(kaplan_meier(times, ~events, at), 1e-9)
    uncensored_then = kaplan_meier(times, ~events, np.nextafter(times, 0))
    weights = np.where(alive, 1 / uncensored, (events / uncensored_then)[:, None])
    brier = np.mean(weights * (alive - curves) ** 2)
    return [concordance, brier]


def gap(curves: np.ndarray, rows: pd.DataFrame, at: np.ndarray) -> float:
    """Return the largest distance of the mean curve from these rows' Kaplan-Meier curve."""
    return np.abs(curves.mean(axis=0) - kaplan_meier(rows["time"], rows["event"], at)).max()


def compare(data: Path, name: str, seed: int) -> Iterator[list[str]]:
    """Yield a row for each method. A seed other than 0 tests on a part of the training rows."""
    table = pd.read_csv(data / "tables" / f"{name}.csv")
    held = table["is_test"] == 1
    if seed:
        table = table[~held]
        held = np.random.default_rng(seed).random(len(table)) < 0.25
    train, test = table[~held], table[held]
    inputs = [column for column in table if column.startswith("x")]
    at = np.linspace(0, test["time"].quantile(0.95), N_TIMES)
    known = ln.Between(train["time"], np.where(train["event"], train["time"], np.inf))
    start = time.perf_counter()
    model = ln.NSON(bounds={"time": (0, None)}, random_state=0, verbose=False).fit(
        train[inputs], known
    )
    seconds = time.perf_counter() - start
    posterior = model.posterior(table[inputs], tol=0.03)
    scaled = ((table[inputs] - train[inputs].mean()) / train[inputs].std()).to_numpy()
    methods = {
        "lightnson": 1 - np.hstack([posterior.marginal_cdf({"time": t}) for t in at]),
        "Cox": by_cox(scaled[~held], train, scaled, at),
    }
    for method, curves in methods.items():
        found = (
            *scores(curves[held], test, at),
            gap(curves[held], test, at),
            gap(curves[~held], train, at),
        )
        yield [
            f"`{name}`",
            method,
            *(f"{s:.3f}" for s in found),
            f"{seconds:.0f}" * (method != "Cox"),
        ]


def main() -> None:
    """Print the table."""
    parser = report.parser(__doc__)
    parser.add_argument(
        "--split", type=int, default=0, help="other than 0: within the training rows"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    header = (
        "table",
        "method",
        "concordance",
        "Brier score",
        "gap, test rows",
        "gap, training rows",
        "seconds",
    )
    names = "metabric", "support"
    report.print_table(
        header, (row for name in names for row in compare(args.data, name, args.split))
    )


if __name__ == "__main__":
    main()
