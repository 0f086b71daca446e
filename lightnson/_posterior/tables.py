"""The labelled columns of `Posterior.summary`."""

from typing import Any

import numpy as np

from lightnson._outputs import writing
from lightnson._outputs.outputs import Kinds, Outputs
from lightnson._tables.date_types import to_timedelta64
from lightnson._tables.table import Dtype
from lightnson.backends.arrays import Array


class Summary:
    """Collects series of Narwhals, output by output. A column's dtype never depends on its rows."""

    def __init__(self, outputs: Outputs, library: str) -> None:
        self._outputs = outputs
        self._library = library
        self.columns: dict[str, Any] = {}

    def _add(self, name: str, series: Any) -> None:
        if name in self.columns:
            raise ValueError(
                f"the summary would have two columns named {name!r}; rename an output, or "
                "summarise them apart with marginal()"
            )
        self.columns[name] = series

    def _add_floats(self, name: str, values: Array) -> None:
        self._add(name, writing.float_series(self._library, name, values))

    def _add_durations(self, name: str, seconds: Array) -> None:
        cells = to_timedelta64(seconds).tolist()
        self._add(name, writing.new_series(self._library, name, cells, Dtype("timedelta64[us]")))

    def _add_values(self, j: int, name: str, values: Array) -> None:
        self._add(name, writing.series_of(self._outputs, j, self._library, name, values))

    def add_number(self, j: int, name: str, levels: Array, found: Array) -> None:
        """Add output j's means, deviations and quantiles, which are the rows of `found`."""
        outputs = self._outputs
        is_date = outputs.date_type(j) is not None
        is_timed = is_date or (bool(outputs.dtypes) and writing.is_duration(outputs.dtypes[j]))
        add = self._add_durations if is_timed else self._add_floats
        names = "mean", "std", *(f"q{np.format_float_positional(level)}" for level in levels)
        for statistic, values in zip(names, found, strict=True):
            is_label = outputs.columns[j].labels and statistic not in ("mean", "std")
            if is_label or (is_date and statistic != "std"):
                codes = Kinds([outputs.columns[j]]).to_codes(values[:, None])[:, 0]
                self._add_values(j, f"{name}_{statistic}", codes)
            else:
                add(f"{name}_{statistic}", values)

    def add_category(self, j: int, name: str, probabilities: Array) -> None:
        """Add output j's likeliest labels, and the probabilities (n, K) of all its labels."""
        labels = self._outputs.columns[j].labels
        assert labels
        self._add_values(j, name, probabilities.argmax(axis=1).astype(float))
        for label, own in zip(labels.values, probabilities.T, strict=True):
            self._add_floats(f"{name}_p_{label}", own)
