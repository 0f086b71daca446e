"""Joint forecasts of real series, beside a ridge regression and a seasonal naive forecast.

Both peers get Gaussian errors, with the mean and the full covariance of their training residuals.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import report
from scoring import score_draws
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels import datasets
from tasks import Floats

import lightnson as ln

TEST_SHARE = 0.2  # the last steps
MOST_TEST_ROWS = 300
DRAWS = 499
LEVEL = 0.9
PENALTIES = np.logspace(-4, 5, 19)


class Series(NamedTuple):
    """A series with NaN in its gaps, and the steps in a window and in a season."""

    load: Callable[[Path], Floats]
    history: int
    horizon: int
    season: int


def bike(data: Path) -> Floats:
    """Return the rentals in each hour of two years."""
    table = pd.read_csv(data / "tables" / "bike.csv")
    hours = pd.to_datetime(table["dteday"], format="%m/%d/%y") + pd.to_timedelta(table["hr"], "h")
    return table["cnt"].set_axis(hours).asfreq("h").to_numpy(float)


def co2(data: Path) -> Floats:
    """Return the weekly CO₂ at Mauna Loa, in ppm."""
    return datasets.co2.load_pandas().data["co2"].to_numpy()


def elnino(data: Path) -> Floats:
    """Return the Pacific's monthly surface temperature, in °C."""
    return datasets.elnino.load_pandas().data.drop(columns="YEAR").to_numpy().ravel()


def sunspots(data: Path) -> Floats:
    """Return the yearly number of sunspots."""
    return datasets.sunspots.load_pandas().data["SUNACTIVITY"].to_numpy()


SERIES = {
    "bike": Series(bike, 48, 24, 24),
    "co2": Series(co2, 104, 13, 52),
    "elnino": Series(elnino, 24, 6, 12),
    "sunspots": Series(sunspots, 22, 5, 11),
}


def interpolated(x: Floats) -> Floats:
    """Fill each window's gaps from its own values, for the peers."""
    return pd.DataFrame(x).interpolate(axis=1, limit_direction="both").to_numpy()


def with_errors(residuals: Floats, forecasts: Floats) -> Floats:
    """Return draws (DRAWS, n, D) round some forecasts."""
    rng = np.random.default_rng(0)
    moments = residuals.mean(axis=0), np.cov(residuals.T)
    return forecasts + rng.multivariate_normal(*moments, (DRAWS, len(forecasts)))


def peers(x: Floats, y: Floats, x_test: Floats, season: int) -> Iterator[tuple[str, Floats]]:
    """Yield each peer's name and draws."""
    x, x_test = interpolated(x), interpolated(x_test)
    complete = ~np.isnan(x + y.sum(axis=1, keepdims=True)).any(axis=1)
    x, y = x[complete], y[complete]
    ridge = make_pipeline(StandardScaler(), RidgeCV(PENALTIES)).fit(x, y)
    yield "ridge", with_errors(y - ridge.predict(x), ridge.predict(x_test))
    last_season = np.arange(y.shape[1]) % season - season
    yield "seasonal naive", with_errors(y - x[:, last_season], x_test[:, last_season])


def scores(draws: Floats, y: Floats) -> list[float]:
    """Return the CRPS, the energy score, and how often the intervals and the joint band cover."""
    spread = np.linalg.norm(draws[1:] - draws[:-1], axis=2).mean()
    energy = np.linalg.norm(draws - y, axis=2).mean() - spread / 2
    # The band takes the same rank at every step, and holds LEVEL of the drawn paths.
    ranks = np.concatenate([y[None], draws]).argsort(axis=0).argsort(axis=0)
    depths = np.minimum(ranks, len(draws) - ranks).min(axis=2)
    in_band = depths[0] >= np.quantile(depths[1:], 1 - LEVEL, axis=0)
    each = score_draws(draws, y)
    return [each["crps"], energy, each["coverage"], in_band.mean()]


def compare(values: Floats, series: Series, grid: bool, seeds: int) -> Iterator[list[str]]:
    """Yield a row of the table for each method. No test row's outputs are seen in training."""
    _, history, horizon, season = series
    end = round((1 - TEST_SHARE) * len(values))
    x, y = ln.windows(values[:end], history, horizon)
    x_test, y_test = ln.windows(values[end - history :], history, horizon)
    rows = np.flatnonzero(~np.isnan(y_test).any(axis=1) & ~np.isnan(x_test).all(axis=1))
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), MOST_TEST_ROWS)).astype(int)]
    x_test, y_test = x_test[rows], y_test[rows]

    found = []
    for seed in range(seeds):
        model = ln.NSON(validation_split="last", random_state=seed, verbose=False)
        model.set_params(input_grid=ln.Grid((history,)) if grid else None)
        start = time.perf_counter()
        model.fit(x, y)
        seconds = time.perf_counter() - start
        draws = model.posterior(x_test).sample(DRAWS, random_state=seed)
        found.append([*scores(draws, y_test), seconds])
    *means, seconds = np.mean(found, axis=0)
    yield ["lightnson", *(f"{value:.3g}" for value in means), f"{seconds:.0f}"]
    for name, draws in peers(x, y, x_test, season):
        yield [name, *(f"{value:.3g}" for value in scores(draws, y_test)), ""]


def main() -> None:
    """Print the table."""
    parser = report.parser(__doc__)
    parser.add_argument("--series", nargs="+", choices=SERIES, default=list(SERIES))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--no-grid", action="store_true", help="leave out the convolutions")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    rows = (
        [f"`{name}`", *row]
        for name in args.series
        for row in compare(SERIES[name].load(args.data), SERIES[name], not args.no_grid, args.seeds)
    )
    header = "series", "method", "CRPS", "energy score", "intervals", "joint band", "seconds"
    report.print_table(header, rows)


if __name__ == "__main__":
    main()
