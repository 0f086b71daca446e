"""Means and tails of skewed outputs: flight delays, and a log-normal whose truth is known."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import report

import lightnson as ln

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
        yield [f"`flights`: {name}", f"{value:.3g}", f"{truth:.3g}"]


def log_normal(backend: str) -> Iterator[list[str]]:
    """Yield the mean prediction beside the training rows' mean, for several tables."""
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(1000, 3))
        y = np.exp(0.5 * x[:, 0] + 2 * rng.normal(size=len(x)))
        model = ln.NSON(random_state=seed, backend=backend, verbose=False).fit(x, y)
        name = f"exp(0.5 x₀ + 2ε), table {seed + 1}: mean"
        yield [name, f"{model.predict(x).mean():.3g}", f"{y.mean():.3g}"]


def main() -> None:
    """Print the table."""
    args = report.parser(__doc__).parse_args()
    warnings.simplefilter("ignore", UserWarning)
    rows = [*log_normal(args.backend)]
    path = args.data / "tables" / "flights.csv"
    if path.exists():
        rows += flights(path, args.backend)
    else:
        print(f"Skipping flights: there is no {path}. docs/benchmarks.md says what it holds.")
    report.print_table(["", "lightnson", "the data"], rows)


if __name__ == "__main__":
    main()
