"""One output on small tables, with defaults: a public leaderboard, and forty ordinary tables."""

import pickle
import statistics
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lightnson as ln
from benchmarks import report
from benchmarks.tasks import Floats

# The lower CRPS of TabPFN 2.5 and TabICL v2 (Izbicki and Rodrigues 2026), by the number of rows.
PUBLISHED = {
    "california": {1000: 25_207, 5000: 20_471},
    "house_8L": {1000: 10_855, 5000: 10_237},
    "house_16H": {1000: 11_504, 5000: 9_799},
    "puma": {1000: 1.704, 5000: 1.694},
    "pol": {1000: 1.320, 5000: 0.868},
    "wages": {1000: 153.4, 5000: 153.0},
    "abalone": {1000: 0.983},
}
LEVELS = (np.arange(200) + 0.5) / 200
MARGIN = 0.05  # the leaderboard scores within the training range, widened by this at each end
NEGLIGIBLE = 1e-3  # of y's deviation, added to both scores, so that exact fits compare as equal


def crps(quantiles: Floats, y: Floats) -> float:
    """Return twice the mean pinball loss of quantiles (levels, n)."""
    errors = y - quantiles
    return float(2 * np.mean(errors * (LEVELS[:, None] - (errors < 0))))


def ask(train: pd.DataFrame, test: pd.DataFrame) -> tuple[Floats, list[float]]:
    """Fit the last column. Return quantiles; and coverage, marked rows, seconds and megabytes."""
    start = time.process_time()
    model = ln.NSON(random_state=0, n_threads=1, verbose=False)
    model.fit(train.iloc[:, :-1], train.iloc[:, -1].astype(float))
    seconds = time.process_time() - start
    p = model.posterior(test.iloc[:, :-1])
    lower, upper = (ends[:, 0] for ends in p.interval(0.9))
    covered = test.iloc[:, -1].between(lower, upper).mean()
    facts = [covered, p.extrapolated.mean(), seconds, len(pickle.dumps(model)) / 1e6]
    return p.quantile(LEVELS)[..., 0], facts


def leaderboard(data: Path, n_rows: int, n_splits: int) -> Iterator[tuple[str, list[float]]]:
    """Yield each table's CRPS over the published one, and its facts, as means over the splits."""
    for name, published in PUBLISHED.items():
        if n_rows not in published:
            continue
        table = pd.read_csv(data / "board" / f"{name}.csv.gz", nrows=n_rows)
        found = []
        for split in range(n_splits):
            order = np.random.RandomState(split).permutation(n_rows)
            test, train = table.iloc[order[: n_rows // 4]], table.iloc[order[n_rows // 4 :]]
            quantiles, facts = ask(train, test)
            low, high = train.iloc[:, -1].agg(["min", "max"])
            ends = low - MARGIN * (high - low), high + MARGIN * (high - low)
            score = crps(quantiles.clip(*ends), test.iloc[:, -1].to_numpy(float).clip(*ends))
            found.append([score / published[n_rows], *facts])
        yield name, np.mean(found, axis=0).tolist()


def plain_quantiles(table: pd.DataFrame, is_test: Floats) -> Iterator[Floats]:
    """Yield the quantiles of a ridge regression with its residuals, and of a quantile forest."""
    x = pd.get_dummies(table.iloc[:, :-1], dtype=float)
    prepare = make_pipeline(SimpleImputer(strategy="median"), StandardScaler()).fit(x[~is_test])
    x, x_test = prepare.transform(x[~is_test]), prepare.transform(x[is_test])
    y = table.iloc[:, -1].to_numpy(float)[~is_test]
    ridge = RidgeCV(np.geomspace(1e-3, 1e3, 13)).fit(x, y)
    residuals = y - cross_val_predict(ridge, x, y, cv=10)
    yield np.add.outer(np.quantile(residuals, LEVELS), ridge.predict(x_test))

    forest = ExtraTreesRegressor(min_samples_leaf=3, max_features=0.5, random_state=0).fit(x, y)
    leaves = forest.apply(x)
    by_row = []
    for own in forest.apply(x_test):
        shared = leaves == own
        weights = shared @ (1 / shared.sum(axis=0))
        by_row.append(np.quantile(y, LEVELS, weights=weights, method="inverted_cdf"))
    yield np.transpose(by_row)


def ordinary(data: Path) -> Iterator[tuple[str, list[float]]]:
    """Yield each table's CRPS over that of the better plain method, and its facts."""
    for path in sorted((data / "ordinary").glob("*.csv.gz")):
        table = pd.read_csv(path)
        is_test = np.random.default_rng(0).permutation(len(table)).argsort() < len(table) // 4
        quantiles, facts = ask(table[~is_test], table[is_test])
        y = table.iloc[:, -1].to_numpy(float)
        plain = min(crps(each, y[is_test]) for each in plain_quantiles(table, is_test))
        floor = NEGLIGIBLE * y.std()
        ratio = (crps(quantiles, y[is_test]) + floor) / (plain + floor)
        yield path.name.removesuffix(".csv.gz"), [ratio, *facts]


def main() -> None:
    """Print the table."""
    parser = report.parser(__doc__)
    parser.add_argument("--rows", type=int, choices=[1000, 5000], help="of the leaderboard")
    parser.add_argument("--splits", type=int, default=5)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    found = leaderboard(args.data, args.rows, args.splits) if args.rows else ordinary(args.data)

    def rows() -> Iterator[list[str]]:
        every = []
        for name, figures in found:
            every.append(figures)
            yield [f"`{name}`", *(f"{figure:.3f}" for figure in figures)]
        overall = statistics.geometric_mean(figures[0] for figures in every)
        yield ["all", *(f"{figure:.3f}" for figure in [overall, *np.mean(every, axis=0)[1:]])]

    report.print_table(["table", "CRPS ratio", "coverage", "marked", "seconds", "MB"], rows())


if __name__ == "__main__":
    main()
