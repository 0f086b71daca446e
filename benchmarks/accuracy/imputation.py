"""`NSONImputer` beside scikit-learn's on real tables, and draws pooled by Rubin's rules."""

import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

import lightnson as ln
from benchmarks import report

TABLES = "bio", "weather", "mroz"
MOST_ROWS = 5_000
REMOVED_SHARE = 0.15

# The simulated tables for Rubin's rules.
N_ROWS = 200
N_DRAWS = 20
TRUTH = np.array([1.0, 2.0])  # the intercept and the slope
SELECTIONS = {"completely at random": 0, "more often for a large x": 1}


def cells(imputer: Any, whole: np.ndarray, gaps: np.ndarray, unit: np.ndarray) -> Iterator[str]:
    """Yield the errors in deviations, the fit's seconds, and the rows filled in a second."""
    table = np.where(gaps, np.nan, whole) / unit
    start = time.perf_counter()
    imputer.fit(table)
    fit_seconds = time.perf_counter() - start
    imputer.transform(table[:50])  # compiles
    start = time.perf_counter()
    filled = imputer.transform(table) * unit
    speed = gaps.any(axis=1).sum() / (time.perf_counter() - start)
    errors = ((filled - whole) / whole.std(axis=0))[gaps]
    yield f"{np.abs(errors).mean():.3f}"
    yield f"{np.sqrt(np.square(errors).mean()):.3f}"
    yield f"{fit_seconds:.1f}"
    yield f"{speed:,.0f}"


def least_squares(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the intercept and the slope, and their variances."""
    design = np.column_stack([np.ones(len(x)), x])
    estimate, squares = np.linalg.lstsq(design, y, rcond=None)[:2]
    return np.array([estimate, squares / (len(y) - 2) * np.diag(np.linalg.inv(design.T @ design))])


def trial(seed: int, selection: float) -> np.ndarray:
    """Return whether each 95% interval covers, and its width over that of the complete rows."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(N_ROWS, 1))
    y = TRUTH[0] + TRUTH[1] * x[:, 0] + rng.normal(size=N_ROWS)
    kept = rng.random(N_ROWS) > special.expit(selection * x[:, 0])
    y[~kept] = np.nan
    model = ln.NSON(random_state=seed, verbose=False).fit(x, y)
    tables = model.impute(x, y, draw=True, n_draws=N_DRAWS, random_state=seed)
    estimates, variances = np.swapaxes([least_squares(x, table) for table in tables], 0, 1)
    within, between = variances.mean(axis=0), (1 + 1 / N_DRAWS) * estimates.var(axis=0, ddof=1)
    freedom = (N_DRAWS - 1) * (1 + within / between) ** 2
    reach = stats.t.ppf(0.975, freedom) * np.sqrt(within + between)
    least = stats.t.ppf(0.975, kept.sum() - 2) * np.sqrt(least_squares(x[kept], y[kept])[1])
    return np.append(np.abs(estimates.mean(axis=0) - TRUTH) < reach, reach / least)


def print_pooled(count: int) -> None:
    """Print how often a regression's intervals cover, over so many simulated tables."""
    rows = (
        [name, *(f"{value:.2f}" for value in np.mean([trial(i, size) for i in range(count)], 0))]
        for name, size in SELECTIONS.items()
    )
    header = ["y is missing", "intercept: coverage", "slope", "intercept: width", "slope"]
    report.print_table(header, rows)


def main() -> None:
    """Print the tables."""
    parser = report.parser(__doc__)
    parser.add_argument("--tables", nargs="*", default=TABLES)
    parser.add_argument("--trials", type=int, default=100, help="for Rubin's rules")
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    def rows(name: str) -> Iterator[list[str]]:
        rng = np.random.default_rng(0)
        table = pd.read_csv(args.data / "tables" / f"{name}.csv").select_dtypes("number")
        whole = table.dropna(axis=1, thresh=0.8 * len(table)).dropna().to_numpy(float)
        whole = rng.permutation(whole)[:MOST_ROWS]
        gaps = rng.random(whole.shape) < REMOVED_SHARE
        ours = ln.NSONImputer(random_state=0, backend=args.backend, verbose=False)
        # The neighbours need standardised columns. Ours reads them as they were recorded.
        units = np.ones(whole.shape[1]), whole.std(axis=0), whole.std(axis=0)
        label = "`{}`, {:,} × {}".format(name, *whole.shape)
        for imputer, unit in zip([ours, IterativeImputer(), KNNImputer()], units, strict=True):
            yield [label, f"`{type(imputer).__name__}`", *cells(imputer, whole, gaps, unit)]
            label = ""

    print(report.machine())
    header = ["table", "imputer", "absolute error", "RMSE", "fit, s", "rows filled a second"]
    report.print_table(header, (row for name in args.tables for row in rows(name)))
    if args.trials:
        print_pooled(args.trials)


if __name__ == "__main__":
    main()
