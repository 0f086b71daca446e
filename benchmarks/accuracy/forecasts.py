"""Forecasts of real series, beside a seasonal naive forecast, AutoETS and Chronos-2.

The loss is GIFT-Eval's: twice the pinball loss at the nine deciles, summed over the series and the
steps, over the sum of the true values' magnitudes. Each method sees a series up to each origin.
"""

import resource
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels import datasets

import lightnson as ln
from benchmarks import report

LEVELS = np.arange(1, 10) / 10
DRAWS = 1_000
ETS_STEPS = 1_000  # the latest ones, to which it is fitted


class Task(NamedTuple):
    """A table with the columns "id", "time", "y" and any covariates, with no skipped steps."""

    load: Callable[[Path], pd.DataFrame]
    horizon: int
    season: int
    n_origins: int  # a horizon apart


def m4_hourly(data: Path) -> pd.DataFrame:
    """Return the 414 hourly series of the M4 competition."""
    return pd.read_csv(data / "tables" / "m4-hourly.csv.gz").set_axis(["id", "time", "y"], axis=1)


def bike(data: Path) -> pd.DataFrame:
    """Return the rentals in each hour of two years, with the weather and the working days."""
    table = pd.read_csv(data / "tables" / "bike.csv")
    hours = pd.to_datetime(table["dteday"], format="%m/%d/%y") + pd.to_timedelta(table["hr"], "h")
    table = table.set_axis(hours.rename("time")).asfreq("h")
    known = table[["workingday", "weathersit", "temp", "hum"]].ffill()
    return known.assign(id="bike", y=table["cnt"]).reset_index()


def co2(data: Path) -> pd.DataFrame:
    """Return the weekly CO₂ at Mauna Loa."""
    values = datasets.co2.load_pandas().data["co2"]
    return pd.DataFrame({"id": "co2", "time": values.index, "y": values.to_numpy()})


def elnino(data: Path) -> pd.DataFrame:
    """Return the Pacific's monthly surface temperature."""
    values = datasets.elnino.load_pandas().data.drop(columns="YEAR").to_numpy().ravel()
    months = pd.date_range("1950", periods=len(values), freq="MS")
    return pd.DataFrame({"id": "elnino", "time": months, "y": values})


def macrodata(data: Path) -> pd.DataFrame:
    """Return twelve quarterly series of the US economy."""
    table = datasets.macrodata.load_pandas().data.drop(columns=["year", "quarter"])
    table["time"] = pd.date_range("1959", periods=len(table), freq="QS")
    return table.melt("time", var_name="id", value_name="y")


def fertility(data: Path) -> pd.DataFrame:
    """Return the yearly births for each woman, in the countries that have them for 1960 to 2011."""
    table = datasets.fertility.load_pandas().data.set_index("Country Code")
    table = table[[str(year) for year in range(1960, 2012)]].dropna().rename(columns=int)
    return table.rename_axis(index="id", columns="time").stack().rename("y").reset_index()


TASKS = {
    "m4-hourly": Task(m4_hourly, 48, 24, 1),
    "bike": Task(bike, 24, 24, 60),
    "co2": Task(co2, 13, 52, 16),
    "elnino": Task(elnino, 6, 12, 24),
    "macrodata": Task(macrodata, 4, 1, 8),
    "fertility": Task(fertility, 5, 1, 2),
}


def until(table: pd.DataFrame, n_hidden: int, horizon: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Hide each series' last steps. The first of them keep their covariates, and are the truth."""
    ahead = n_hidden - table.groupby("id").cumcount(ascending=False)
    truth = table["y"][(ahead > 0) & (ahead <= horizon)].to_numpy().reshape(-1, horizon)
    return table.assign(y=table["y"].mask(ahead > 0))[ahead <= horizon], truth


def histories(tables: list[pd.DataFrame], task: Task) -> list[tuple[np.ndarray, pd.DataFrame]]:
    """Return each series' past with its gaps bridged, and its covariates."""
    series = (rows for table in tables for _, rows in table.groupby("id", sort=False))
    return [
        (
            rows["y"][: -task.horizon].interpolate(limit_direction="both").to_numpy(),
            rows.drop(columns=["id", "time", "y"]),
        )
        for rows in series
    ]


def naive(tables: list[pd.DataFrame], task: Task) -> np.ndarray:
    """Repeat the last season, with Gaussian errors that add up from season to season."""
    seasons, phases = np.divmod(np.arange(task.horizon), task.season)
    found = []
    for past, _ in histories(tables, task):
        deviation = np.sqrt(np.mean((past[task.season :] - past[: -task.season]) ** 2))
        widths = stats.norm.ppf(LEVELS)[:, None] * deviation * np.sqrt(seasons + 1)
        found.append(past[phases - task.season] + widths)
    return np.stack(found, axis=1)


def ets(tables: list[pd.DataFrame], task: Task) -> np.ndarray:
    """Fit statsforecast's AutoETS at each origin."""
    from statsforecast.models import AutoETS

    masses = [20, 40, 60, 80]
    keys = [*(f"lo-{m}" for m in masses[::-1]), "mean", *(f"hi-{m}" for m in masses)]
    found = []
    for past, _ in histories(tables, task):
        answer = AutoETS(task.season).forecast(past[-ETS_STEPS:], task.horizon, level=masses)
        found.append([answer[key] for key in keys])
    return np.stack(found, axis=1)


def chronos(tables: list[pd.DataFrame], task: Task) -> np.ndarray:
    """Ask Chronos-2 about each series alone, with its covariates."""
    from chronos import Chronos2Pipeline

    inputs = [
        {
            "target": past,
            "past_covariates": {n: c.to_numpy(float)[: len(past)] for n, c in known.items()},
            "future_covariates": {n: c.to_numpy(float)[len(past) :] for n, c in known.items()},
        }
        for past, known in histories(tables, task)
    ]
    pipeline = Chronos2Pipeline.from_pretrained("amazon/chronos-2", device_map="cpu")
    found, _ = pipeline.predict_quantiles(
        inputs, task.horizon, LEVELS.tolist(), batch_size=32, context_length=2_048
    )
    return np.stack([own[0].numpy().T for own in found], axis=1)


PEERS = {"naive": naive, "AutoETS": ets, "Chronos-2": chronos}


def loss(quantiles: np.ndarray, truth: np.ndarray) -> float:
    """Score quantiles (levels, series, steps)."""
    errors = truth - quantiles
    pinball = errors * (LEVELS[:, None, None] - (errors < 0))
    return 2 * np.nansum(pinball) / len(LEVELS) / np.nansum(np.abs(truth))


def share_inside(lower: np.ndarray, upper: np.ndarray, truth: np.ndarray) -> str:
    """Return how many of the known values lie between two ends."""
    return f"{((lower <= truth) & (truth <= upper))[~np.isnan(truth)].mean():.2f}"


def compare(name: str, data: Path, peers: list[str], development: bool, seed: int) -> list[str]:
    """Return a row of the table. Ours is fitted once, before the first origin."""
    task = TASKS[name]
    table = task.load(data)
    n_tested = task.n_origins * task.horizon
    if development:
        table, _ = until(table, n_tested, horizon=1)
        table = table[table.groupby("id").cumcount(ascending=False) > 0]
    cuts = [until(table, n, task.horizon) for n in range(n_tested, 0, -task.horizon)]
    tables, truth = [cut[0] for cut in cuts], np.concatenate([cut[1] for cut in cuts])
    covariates = list(table.columns.drop(["id", "time", "y"]))

    start = time.perf_counter()
    model = ln.Forecaster(task.horizon, random_state=seed, verbose=False)
    model.fit(tables[0], target="y", time="time", id="id", covariates=covariates)
    forecasts = [model.forecast(own) for own in tables]
    quantiles = np.concatenate([own.quantile(LEVELS) for own in forecasts], axis=1)
    cells = [f"`{name}`", f"{loss(quantiles, truth):.3g} ({time.perf_counter() - start:.0f} s)"]
    for peer in peers:
        start = time.perf_counter()
        found = PEERS[peer](tables, task)
        cells.append(f"{loss(found, truth):.3g} ({time.perf_counter() - start:.0f} s)")
    totals = np.hstack([own.sample(DRAWS, random_state=0).sum(axis=-1) for own in forecasts])
    return [
        *cells,
        share_inside(*quantiles[[0, -1]], truth),
        share_inside(*np.quantile(totals, LEVELS[[0, -1]], axis=0), truth.sum(axis=1)),
        share_inside(*quantiles[[0, -1]].sum(axis=-1), truth.sum(axis=1)),
        f"{model.history_}, {model.season_}, {', '.join(model.frame_)}",
    ]


def at_scale(n_series: int) -> list[str]:
    """Return the times for simulated daily counts, and the process's peak memory so far."""
    rng = np.random.default_rng(0)
    days = pd.date_range("2023-01-01", periods=500)
    rates = rng.lognormal(3, 1, (n_series, 1)) * (1 + 0.3 * (days.day_of_week.to_numpy() > 4))
    names = pd.Series([f"item {i}" for i in range(n_series)]).repeat(len(days))
    table = pd.DataFrame({"id": names.array, "time": np.tile(days, n_series)})
    table["y"] = rng.poisson(rates).ravel()
    start = time.perf_counter()
    model = ln.Forecaster(14, random_state=0, verbose=False).fit(table, time="time", id="id")
    fitted = time.perf_counter()
    model.forecast(table).quantile(LEVELS)
    seconds = fitted - start, time.perf_counter() - fitted
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return [f"{n_series:,}", *(f"{own:.0f}" for own in seconds), f"{gigabytes:.2f}"]


def main() -> None:
    """Print the table."""
    parser = report.parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--development", action="store_true", help="test on the stretch before")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", action="store_true", help="time large panels instead")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.scale:
        report.print_table(["series", "fit", "forecast", "GB"], map(at_scale, (1_000, 10_000)))
        return
    header = ["series", "lightnson", *args.peers, "80% intervals", "of the total", "added up"]
    rows = (
        compare(name, args.data, args.peers, args.development, args.seed) for name in args.tasks
    )
    report.print_table([*header, "history, season, frame"], rows)


if __name__ == "__main__":
    main()
