"""Totals and tails of skewed outputs: simulated ones whose truth is known, and flight delays."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special, stats

import lightnson as ln
from benchmarks import report

# Each has its rows, its share of zeros, and the law of the rest. A scale and that share follow x.
LAWS = {
    "log-normal(1.2), 95% zeros": (2_000, 0.95, stats.lognorm(1.2)),
    "gamma(0.7), 93% zeros": (20_000, 0.93, stats.gamma(0.7)),
    "gamma(2), 70% zeros": (8_000, 0.7, stats.gamma(2)),
    "gamma(0.7)": (8_000, 0.0, stats.gamma(0.7)),
    "Weibull(1.5)": (8_000, 0.0, stats.weibull_min(1.5)),
    "log-normal(1)": (8_000, 0.0, stats.lognorm(1)),
    "Lomax(3)": (8_000, 0.0, stats.lomax(3)),
}
TAIL = 0.001
N_TABLES = 5

SEEDS = range(3)
DELAYS = ["dep_delay", "arr_delay"]
FITTED_FLIGHTS = 10_000
# The share of all the flights of nycflights13 that arrived later than so many minutes.
TRUE_CHANCES = {300: 0.0019, 600: 0.00012}
DRAWS = 200  # for each row


def flights(path: Path, backend: str) -> Iterator[list[str]]:
    """Yield the model's pooled figures beside the data's."""
    table = pd.read_csv(path)[:FITTED_FLIGHTS]
    x = table.drop(columns=DELAYS)
    found = []
    for seed in SEEDS:
        model = ln.NSON(random_state=seed, backend=backend, verbose=False).fit(x, table[DELAYS])
        departure, arrival = model.posterior(x).sample(DRAWS, random_state=seed).T
        chances = [np.mean(arrival > minutes) for minutes in TRUE_CHANCES]
        found.append([*chances, departure.mean(), departure.std(), arrival.mean()])
    truths = {f"arrival after {minutes} minutes": p for minutes, p in TRUE_CHANCES.items()}
    truths["mean departure delay"] = table["dep_delay"].mean()
    truths["its deviation"] = table["dep_delay"].std()
    truths["mean arrival delay"] = table["arr_delay"].mean()
    for (name, truth), value in zip(truths.items(), np.mean(found, axis=0), strict=True):
        yield [name, f"{value:.3g}", f"{truth:.3g}"]


def ratios(name: str, seed: int, backend: str) -> list[float]:
    """Return the predicted total over the rows', and two chances over the truth.

    They are of lying beyond each row's true 99.9% quantile: the model's, and the rows' own share.
    """
    n, zeros, law = LAWS[name]
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3))
    scale = np.exp(0.5 * x[:, 0])
    chance = special.expit(0.4 * x[:, 1] - special.logit(zeros))
    y = scale * law.rvs(n, random_state=rng) * (rng.random(n) < chance)
    model = ln.NSON(random_state=seed, backend=backend, verbose=False).fit(x, y)
    far = scale * law.isf(TAIL / chance)
    beyond = np.exp(model.log_prob(x, ln.Between(far, np.full(n, np.inf))))
    return [model.predict(x).sum() / y.sum(), beyond.mean() / TAIL, np.mean(y > far) / TAIL]


def simulated(name: str, backend: str) -> list[str]:
    """Return the range of each of the `ratios` over several tables."""
    found = np.array([ratios(name, seed, backend) for seed in range(N_TABLES)]).T
    spans = [
        f"{own.min():.{d}f} to {own.max():.{d}f}" for own, d in zip(found, (3, 1, 1), strict=True)
    ]
    return [name, f"{LAWS[name][0]:,}", *spans]


def main() -> None:
    """Print the tables."""
    args = report.parser(__doc__).parse_args()
    warnings.simplefilter("ignore", UserWarning)
    header = ["law", "rows", "total", "tail", "the rows' own tail"]
    report.print_table(header, (simulated(name, args.backend) for name in LAWS))
    path = args.data / "tables" / "flights.csv"
    if path.exists():
        report.print_table(["`flights`", "lightnson", "the data"], flights(path, args.backend))
    else:
        print(f"Skipping flights: there is no {path}. docs/benchmarks.md says what it holds.")


if __name__ == "__main__":
    main()
