"""How often a regression's intervals cover, with imputed tables pooled by Rubin's rules."""

import argparse
import warnings

import numpy as np
import report
from scipy import special, stats

import lightnson as ln

N_ROWS = 200
N_DRAWS = 20
TRUTH = np.array([1.0, 2.0])  # the intercept and the slope
SELECTIONS = {"completely at random": 0, "more often for a large x": 1}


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


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=100)
    count = parser.parse_args().tables
    warnings.simplefilter("ignore", UserWarning)
    rows = (
        [name, *(f"{value:.2f}" for value in np.mean([trial(i, size) for i in range(count)], 0))]
        for name, size in SELECTIONS.items()
    )
    header = ["y is missing", "intercept: coverage", "slope", "intercept: width", "slope"]
    report.print_table(header, rows)


if __name__ == "__main__":
    main()
