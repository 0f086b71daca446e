"""Draw a forecast after the history that it rests on."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lightnson._base import checks
from lightnson._estimators.forecasting.forecast import Forecast

from ._axes import literal, single

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_HORIZONS_SHOWN = 4  # of the history
_LEAST_SHOWN = 24
_HEADROOM = 0.2  # for the legend


def fan(
    forecast: Forecast,
    row: int | str = 0,
    *,
    levels: Sequence[float] = (0.5, 0.8, 0.95),
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw one series' latest values, and its forecast's median inside a band for each level.

    Each band holds one step at a time. `interval(level, joint=True)` holds the whole path.

    Args:
        forecast: From `Forecaster.forecast`, with or without evidence.
        row: Which of its series: a position, or an id as text. Commas join several: "Oslo, tea".
        levels: The masses of the bands.
        ax: Where to draw.
    """
    checks.instance("forecast", forecast, Forecast)
    names = forecast._series_names
    if isinstance(row, str):
        row = checks.position("row", row, names, "series")
    if checks.integer("row", row, 0) >= len(forecast):
        raise ValueError(f"row must be below {len(forecast)}, got {row}")
    masses = np.sort([checks.number("each of levels", level, 0, 1) for level in levels])[::-1]
    ax = single(ax, (8, 3.6))
    quantiles = forecast[row].quantile([0.5, *(1 - masses) / 2, *(1 + masses) / 2])[:, 0]
    past_times, past, times = forecast._in_time(row)
    shown = -max(_HORIZONS_SHOWN * len(times), _LEAST_SHOWN)
    ax.plot(np.array(past_times[shown:]), past[shown:], ".-", color="black", markersize=3)
    ahead = np.array(times)
    (median,) = ax.plot(ahead, quantiles[0], ".-", markersize=3, label="median")
    for mass, lower, upper in zip(masses, *np.split(quantiles[1:], 2), strict=True):
        shade = {"color": median.get_color(), "alpha": 0.5 - 0.35 * mass, "linewidth": 0}
        ax.fill_between(ahead, lower, upper, label=f"{100 * mass:g}%", **shade)
    if not isinstance(times[0], int):
        from matplotlib.dates import ConciseDateFormatter

        zone = getattr(times[0], "tzinfo", None)
        concise: Any = ConciseDateFormatter
        ax.xaxis.set_major_formatter(concise(ax.xaxis.get_major_locator(), zone))
    series = forecast._framed.series
    ax.set(title=literal(names[row]), xlabel=literal(series.time), ylabel=literal(series.target))
    bottom, top = ax.get_ylim()
    ax.set_ylim(bottom, top + _HEADROOM * (top - bottom))
    ax.legend(loc="upper left", ncols=len(masses) + 1)
    return ax
