"""How unfamiliar a row is, and who answers for it then.

A network's answer far from its training rows is narrow and wrong. So as the process's variance
grows beyond the usual, the answer passes from the members to the process's own plain distribution.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightnson._base.checks import listed, warn
from lightnson._tables.categories import NEW, RARE, distinct_keys
from lightnson._tables.inputs import Inputs
from lightnson._tables.numbers import decompress
from lightnson._tables.table import Table
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.layout import Theta
from lightnson.backends.protocol import Backend

from .member import Member
from .process.process import Process, gaps_in

N_SHARES = 8  # the plain member's share rises in so many steps, from a width of 1 to one of 2
MOST_PLAIN = 0.97  # the members keep the rest, which bounds the cost of a false alarm
UNFAMILIAR = 2.0  # the width from which a row is marked
# A few ordinary rows are marked too, so a warning needs this share of the rows.
_WARNED_SHARE = 0.1
# Training may have seen a level or a gap hardly at all, or too seldom for a network.
UNLEARNED, THIN, LEARNED = range(3)
_THIN_WIDTH = 1.5
# Beyond an input's range, the deviation grows by this share of what its effect would add if it
# went on. So a 90% interval holds both a trend that goes on and one that stops.
_TREND_DOUBT = 0.9
_MOST_UNTESTED = 6.0  # the factor on the process's variance, far from the data
_MOST_WIDTH = 1e6


class Reading(NamedTuple):
    """The columns that a query holds for each row, before its anchors.

    Widths are ratios to the usual deviation.
    """

    x: Array  # (n, C) compact inputs
    distance: Array  # the width that the values of its inputs call for
    width: Array  # that, or more for gaps and levels that are thin
    plain_width: Array  # that, or more for any other gaps

    @classmethod
    def of(cls, rows: Array, inputs: Inputs) -> "Reading":
        """Take the columns apart."""
        end = len(inputs.n_levels)
        return cls(rows[:, :end], rows[:, end], rows[:, end + 1], rows[:, end + 2])


@dataclass(frozen=True)
class Guard:
    """The process, and the two members that answer where the others cannot."""

    inputs: Inputs
    process: Process
    plain: Member  # one kernel round the process's mean
    for_gaps: Member  # it trained with inputs hidden at random
    gap_states: Array  # for each compact column: UNLEARNED, THIN or LEARNED
    level_states: Array  # the same for each level's view
    level_variances: Array  # (drifts,) of each series' levels, over the plain member's variance

    @cached_property
    def _trend_variances(self) -> Array:
        """What each compact column adds for each squared deviation beyond its range."""
        edges = np.where(np.isfinite(self.inputs.edges), self.inputs.edges, 0)
        ranges = np.diff(decompress(edges), axis=0)[0]
        return _TREND_DOUBT**2 * self.process.effects(*edges) / np.maximum(ranges, 1) ** 2

    def _unlearned_gaps(self, x: Array) -> Array:
        return gaps_in(x, self.inputs.n_levels) & (self.gap_states == UNLEARNED)

    @cached_property
    def _levels(self) -> dict[int, dict[int, Array]]:
        """The codes of the levels, by their state and their compact column."""
        views = self.process.views
        found: dict[int, dict[int, Array]] = {UNLEARNED: {}, THIN: {}}
        for state, by_place in found.items():
            own = self.level_states == state
            for place in np.unique(views.matched[own]).tolist():
                by_place[place] = views.codes[own & (views.matched == place)]
        return found

    def _has_level(self, x: Array, state: int) -> Array:
        """Return which cells of compact inputs hold a level in this state."""
        found = np.zeros(x.shape, bool)
        for place, codes in self._levels[state].items():
            found[:, place] = np.isin(x[:, place], codes)
        return found

    def _read(self, backend: Backend, x: Array, changed: Array) -> Array:
        inputs, process = self.inputs, self.process
        no_history = np.isnan(x[:, len(inputs.owners) :]) @ (1 + self.level_variances)
        x[:, len(inputs.owners) :] = 0  # as in training, a series' level is no input
        near, far = inputs.clip(x), inputs.clip(x, far=True)
        gaps = gaps_in(x, inputs.n_levels)
        unlearned = gaps & (self.gap_states == UNLEARNED)
        views = process.views.apply(far)
        filled = scaled = process.covariance.scaled(views)
        if unlearned.any():  # an unknown cell must not make a new combination
            views = process.with_nearest_views(views, unlearned[:, process.views.columns])
            filled = process.covariance.scaled(views)
        (usual,) = process.usual

        is_known = x == x
        beyond = np.where(is_known, decompress(x) - decompress(near), 0)
        within = process.variance(filled, backend.similarity) / usual
        trends = beyond**2 @ self._trend_variances / usual
        # Whatever an input has done so far, a row at the far end of its span is unfamiliar.
        reach = np.where(x < near, *inputs.margins)
        outside = changed + (np.abs(x - near) / reach).max(axis=1, initial=0, where=is_known)
        added = UNFAMILIAR**2 * (np.minimum(outside, 1) ** 4 + no_history)
        distance = np.maximum(within + trends, 1) + added

        gaps &= ~unlearned
        gap_noise = process.covariance.gap_noise / usual
        with_gaps = distance + gaps @ (gap_noise * (self.gap_states == THIN))
        is_thin = self._has_level(x, THIN).any(axis=1)
        width = np.maximum(with_gaps, is_thin * _THIN_WIDTH**2)
        hidden = unlearned @ self._trend_variances / usual
        hidden += gaps @ (gap_noise * (self.gap_states == LEARNED))
        # The covariance was learned near the data, and may promise too much far from it.
        untested = within * (np.clip(np.sqrt(within), 1, _MOST_UNTESTED) - 1)
        widths = np.minimum(np.sqrt([distance, width, width + hidden + untested]), _MOST_WIDTH)
        return np.hstack([widths.T, process.anchors(scaled, backend.similarity)])

    def read(self, backend: Backend, x: Array, changed: Array) -> Array:
        """Return the rows of a `Reading`. `changed` marks those in which a constant has."""
        n_columns = x.shape[1]
        rows = np.empty((len(x), n_columns + 3 + len(self.process.centres)), x.dtype)

        def read_from(start: int) -> None:
            part = slice(start, start + backend.summary_rows)
            own = np.where(self._has_level(x[part], UNLEARNED), RARE, x[part])
            rows[part, :n_columns] = own
            rows[part, n_columns:] = self._read(backend, own.astype(float), changed[part])

        with threads.serial_blas():
            backend.map(read_from, range(0, len(x), backend.summary_rows))
        return rows

    def cases(self, rows: Array) -> Array:
        """Return twice the plain member's number of shares, and 1 more for an unlearned gap."""
        reading = Reading.of(rows, self.inputs)
        shares = np.round(N_SHARES * np.clip(reading.width - 1, 0, 1)).astype(int)
        return 2 * shares + self._unlearned_gaps(reading.x).any(axis=1)


def widened(plain: Member, theta: Theta, widths: Array) -> Theta:
    """Return the plain member's parameters with wider scales, and with classes more alike."""
    layout = plain.layout
    is_scale = layout.mask("log_scale")[layout.predicted_rows, None]
    added = np.asarray(is_scale, like=widths) * np.log(widths)
    return theta._replace(predicted=theta.predicted / np.sqrt(widths) + added)


def has_new_level(inputs: Inputs, x: Array) -> Array:
    """Return which cells of compact inputs are of a level that training never saw."""
    return (x[:, : len(inputs.n_levels)] == NEW) & np.greater(inputs.n_levels, 0)


def warn_of_unfamiliar(
    inputs: Inputs, table: Table, x: Array, marked: Array, unusual: list[int]
) -> None:
    """Warn of what training never saw in a table.

    Args:
        inputs: How it is read.
        table: Its columns.
        x: Its compact inputs.
        marked: Which rows lie far from the data.
        unusual: The compact columns whose gaps and new levels are out of the ordinary.
    """
    is_new = has_new_level(inputs, x)
    is_far = inputs.are_far(x)
    missing = []
    outside = [table.labels[j] for j, rows in inputs.changed(table).items() if rows.any()]
    is_notable = (is_new | is_far | np.isnan(x)).any(axis=0).tolist()
    for j, place in inputs.first_places.items():
        if not is_notable[place]:
            continue
        if place in unusual and is_new[:, place].any():
            names = distinct_keys(table.columns[j][is_new[:, place]])[0]
            warn(
                f"{table.column_label(j)} has levels that fit never saw: {listed(names)}. Those "
                "rows are answered as if it were unknown. Posterior.extrapolated marks them"
            )
        elif place in unusual and inputs.columns[j].complete and np.isnan(x[:, place]).any():
            missing.append(table.labels[j])
        if is_far[:, place].any():
            outside.append(table.labels[j])
    if missing:
        warn(
            f"X has missing values in the columns {listed(missing)}, which had none in fit; "
            "those rows are answered from their other inputs"
        )
    if (lacking := np.isnan(x[:, len(inputs.owners) :]).any(axis=1)).any():
        cause = f"{lacking.sum()} rows of X have no value at all of a series that drifts"
    elif outside:
        cause = f"X has values far outside what fit saw in the columns {listed(outside)}"
    elif marked.sum() > _WARNED_SHARE * len(x):
        cause = f"{marked.sum()} of the {len(x)} rows of X are unlike any that fit saw"
    else:
        return
    warn(f"{cause}, so their answers are guesses. Posterior.extrapolated marks those rows")
