"""`NSONImputer` beside scikit-learn's imputers, on real tables with cells removed at random."""

import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import report
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

import lightnson as ln

TABLES = "bio", "weather", "mroz"
MOST_ROWS = 5_000
REMOVED_SHARE = 0.15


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


def main() -> None:
    """Print the table."""
    parser = report.parser(__doc__)
    parser.add_argument("--tables", nargs="+", default=TABLES)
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


if __name__ == "__main__":
    main()
