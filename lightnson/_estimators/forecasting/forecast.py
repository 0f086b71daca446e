"""`Forecast`: a posterior that knows its series and its times."""

import datetime
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lightnson._outputs import writing
from lightnson._posterior import arguments
from lightnson._posterior.posterior import Posterior
from lightnson._tables.date_types import DateType
from lightnson._tables.table import Dtype
from lightnson._tables.times import TIME
from lightnson.backends.arrays import Array

from .framed import Framed


class Forecast(Posterior):
    """The joint distribution of each series' next steps, from `Forecaster.forecast`.

    It is a `Posterior` in the target's units, with a row for each series and an output for each
    step ahead, such as "sales[t+1]".
    """

    @property
    def _framed(self) -> Framed:
        assert isinstance(self._query.model, Framed)
        return self._query.model

    @property
    def _numbers(self) -> Array:
        """Each row's place in what the provider knows of the series."""
        return self._query.x[:, -1].astype(int)

    def _times(self, ticks: Array) -> list[Any]:
        """Return times as Python's integers or dates."""
        series = self._framed.series
        dates = DateType.named(series.time_dtype)
        if dates is None:
            return ticks.tolist()
        if series.is_local or not dates.zone:
            return dates.to_objects(ticks / 1e6)
        instants = (time.replace(tzinfo=datetime.UTC) for time in ticks.astype(TIME).tolist())
        return [instant.astimezone(dates.tzinfo) for instant in instants]

    @property
    def _series_names(self) -> list[str]:
        """Each row's ids, as text."""
        ids = self._framed.series.ids.values()
        return [", ".join(str(cells[number]) for cells in ids) for number in self._numbers]

    def _in_time(self, row: int) -> tuple[list[Any], Array, list[Any]]:
        """Return the times and the values of a row's history, and the times ahead."""
        framed, number = self._framed, self._numbers[row]
        past = framed.past[number]
        times = self._times(framed.ticks[number])
        return times[: len(past)], past, [times[len(past) + j] for j in self._columns]

    def to_long_frame(self, quantiles: ArrayLike = (0.05, 0.5, 0.95)) -> Any:
        """Return a frame with a row for each series and step ahead, in the library of the table.

        Its columns are the table's for the series and the time, then "mean", "q0.05" and so on.
        """
        import narwhals.stable.v2 as nw

        levels = arguments.levels(quantiles).ravel()
        framed, series = self._framed, self._framed.series
        library = writing.library_for(framed.outputs)
        rows = self._numbers.repeat(len(self._columns))
        parts = {
            name: writing.new_series(library, name, cells, Dtype(series.id_dtypes[name]))[rows]
            for name, cells in series.ids.items()
        }
        ticks = framed.ticks[self._numbers, framed.past.shape[1] :][:, self._columns]
        distinct, which = np.unique(ticks.ravel(), return_inverse=True)
        cells = self._times(distinct)
        if dates := DateType.named(series.time_dtype):
            times = writing.date_series(library, series.time, cells, dates)
        else:
            times = writing.new_series(library, series.time, cells, Dtype(series.time_dtype))
        parts[series.time] = times[which]
        names = ["mean", *(f"q{level:g}" for level in levels)]
        for name, values in zip(names, [self.mean(), *self.quantile(levels)], strict=True):
            parts[name] = writing.float_series(library, name, values)
        return nw.from_dict(
            {name: nw.maybe_reset_index(s) for name, s in parts.items()}
        ).to_native()
