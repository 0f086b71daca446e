"""`Forecaster`, the estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from lightnson._base import checks, limits
from lightnson._base.checks import Seed
from lightnson._estimators import storage
from lightnson._estimators.auto.folds import fit_ensemble
from lightnson._estimators.ensemble import Ensemble
from lightnson._estimators.nson import NSON
from lightnson._estimators.settings import read_settings
from lightnson._estimators.training.examples import Examples
from lightnson._estimators.training.preparing import prepare
from lightnson._files.records import parse, require
from lightnson._files.saving import Saved
from lightnson._outputs.outputs import Outputs
from lightnson._posterior import scores
from lightnson._posterior.queries import Query
from lightnson._tables import frames
from lightnson._tables.panel import Calendar, Columns, Panel, read_panel
from lightnson._tables.table import Table
from lightnson._tables.windows import Lag
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.layout import Layout

from .choosing import choose_framing, find_origins
from .forecast import Forecast
from .framed import Framed, Series, output_for
from .framing import Framing, Values
from .totals import with_totals

# A frame goes into the nodes' shifts and scales, so the model's own maps must be straight.
_STRAIGHT = {"output_kinds": "real", "output_transform": None, "resolution": None}
_STRETCH = 2  # in horizons: the windows of a series within one are left out together


class _Fitted(NamedTuple):
    model: Ensemble
    framing: Framing
    columns: Columns
    calendar: Calendar


def _examples(
    panel: Panel, origins: Array, framing: Framing, rng: "np.random.Generator"
) -> Examples:
    """Return the windows at these places, in their frames."""
    own = framing.frames(framing.past(panel, origins))
    y = own.measure(framing.values.loosened(framing.future(panel, origins), own.spreads, rng))
    stretches = (origins - panel.starts[panel.series_of(origins)]) // (_STRETCH * framing.horizon)
    keys = stretches * len(panel.starts) + panel.series_of(origins)
    return Examples(
        framing.inputs(panel, origins, own),
        Table("y", list(y.T), len(y)),
        np.ones(len(y)),
        np.unique(keys, return_inverse=True)[1],
    )


def _scales_with_frames(layout: Layout) -> bool:
    """Return whether every scale of a graph is predicted, so that a spread can join it."""
    return bool((layout.tables.gain[layout.mask("log_scale", "parent_log_scale")] == 1).all())


class Forecaster(Saved):
    """Forecasts the joint distribution of the next steps of many series, or of one.

    It cuts the series into windows, measures each in its own level and spread, and fits an `NSON`
    to them. The last stretch of each series decides how, and how wide the answers are.

    Args:
        horizon: The steps to forecast.
        history: The past steps that the model reads, or "auto".
        n_members: The size of the ensemble, as for `NSON`. 1 is the quick choice.
        backend: As for `NSON`.
        n_threads: As for `NSON`.
        random_state: A seed or a NumPy generator.
        verbose: Whether to show progress; None does on a terminal and in a notebook.

    Attributes:
        history_: The past steps that it reads.
        season_: The steps in a season, or None.
        frame_: What a window is measured from, and in: a pair such as ("last", "change").

    >>> import numpy as np
    >>> import lightnson as ln
    >>> sales = np.random.default_rng(0).poisson(20, 200)
    >>> model = ln.Forecaster(horizon=3, n_members=1, random_state=0).fit(sales)
    >>> model.forecast(sales).sample(100).shape
    (100, 1, 3)
    """

    _KIND = "Forecaster"
    _model: _Fitted

    def __init__(
        self,
        horizon: int = 1,
        *,
        history: int | Literal["auto"] = "auto",
        n_members: int | Literal["auto"] = "auto",
        backend: str | None = None,
        n_threads: int | None = None,
        random_state: Seed = None,
        verbose: bool | None = None,
    ) -> None:
        self.horizon = horizon
        self.history = history
        self.n_members = n_members
        self.backend = backend
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        table: Any,
        *,
        target: str | None = None,
        time: str | None = None,
        id: str | Sequence[str] | None = None,
        covariates: Sequence[str] | None = None,
    ) -> Self:
        """Learn from a long table, whose rows may come in any order, or from one series.

        Args:
            table: A frame with a row for each series and time; or a series, an array or a list.
            target: The column to forecast. It may be left out if no other column is left.
            time: The column of dates or whole numbers. Without it, the times are those of
                pandas' index if it has dates or counts up, and else a series' rows are its steps.
            id: The column, or the columns, that tell the series apart.
            covariates: The columns that are known in advance, such as offers and holidays.
        """
        columns = Columns.of(target, time, id, covariates)
        panel = read_panel(table, columns)
        if len(panel.targets) > 1:
            raise ValueError(
                f"name the column to forecast with target=, among {checks.listed([*panel.targets])}"
                ". If each is a series, melt them into one long table"
            )
        self._adopt(self._fit(panel, columns._replace(targets=[*panel.targets])))
        return self

    def forecast(self, table: Any, *, tol: float | None = None, random_state: Seed = 0) -> Forecast:
        """Return the steps after each series' last target, with the series as they first appear.

        Args:
            table: One of the form that `fit` had, which may have newer rows and other series.
                Rows after a series' last target give its future covariates.
            tol: As for `NSON.posterior`.
            random_state: Fixes the points behind the summaries.
        """
        fitted: _Fitted = self._fitted()
        panel = read_panel(table, fitted.columns, calendar=fitted.calendar)
        if not panel.lengths.all():
            name = panel.name(int(panel.lengths.argmin()))
            raise ValueError(f"{name} has no value of the target to forecast from")
        if fitted.framing.varying:
            panel.require_future(fitted.framing.horizon)
        query = self._query(fitted, panel, panel.ends - 1, tol, random_state)
        index = None
        if panel.ids and frames.row_index(table) is not None:
            firsts = table.iloc[panel.rows[panel.starts[:-1]]].rename(columns=str)
            index = firsts.set_index([*panel.ids]).index
        return Forecast(query, range(fitted.framing.horizon), index)

    def backtest(
        self, table: Any, *, n_windows: int | None = None, level: float = 0.9
    ) -> dict[str, Any]:
        """Return the measures of `NSON.evaluate`, by step ahead, on each series' last steps.

        A model with the same settings is fitted to what comes before those steps, and this one
        stays as it is. Each forecast then reads its series up to its own origin.

        Args:
            table: As for `forecast`.
            n_windows: The forecasts of each series. Their origins lie a horizon apart. By default
                there are four, or fewer if they would hide over a third of a typical series.
            level: The mass of the intervals and of the joint band.
        """
        fitted: _Fitted = self._fitted()
        level = checks.number("level", level, 0, 1)
        horizon = checks.integer("horizon", self.horizon, 1)
        panel = read_panel(table, fitted.columns, calendar=fitted.calendar)
        if n_windows is None:
            n_windows = int(np.clip(np.median(panel.lengths) // (3 * horizon), 1, 4))
        n_windows = checks.integer("n_windows", n_windows, 1)
        limits.refuse_large("the backtest", len(panel.ends) * n_windows * horizon)
        origins = panel.ends[:, None] - 1 - horizon * np.arange(1, n_windows + 1)
        origins = origins[origins >= panel.starts[:-1, None]]
        origins = origins[~np.isnan(panel.values[origins])]
        y = panel.around(panel.values, origins, np.arange(1, horizon + 1))
        scored = ~np.isnan(y).all(axis=1)
        before = panel.cut_at(panel.ends - n_windows * horizon)
        if not (before.lengths.any() and scored.any()):
            raise ValueError(
                f"no series is longer than the {n_windows * horizon} steps of {n_windows} "
                "windows; lower n_windows"
            )
        query = self._query(self._fit(before, fitted.columns), panel, origins[scored], None, 0)
        return scores.evaluate(query, y[scored], level)

    def _described(self) -> list[str]:
        model, framing, columns, _ = self._model
        kind = output_for(framing).shown_kind
        season = f"a season of {self.season_} steps" if self.season_ else "no season"
        return [
            f"Fitted on {model.n_rows:,} windows of {columns.targets[0]!r} ({kind}).",
            f"It finds {season}, and reads {self.history_} steps (to overrule, set history=).",
        ]

    def _fit(self, panel: Panel, columns: Columns) -> _Fitted:
        horizon = checks.integer("horizon", self.horizon, 1)
        limits.refuse_count("steps ahead", horizon, limits.OUTPUTS)
        history = None
        if not checks.is_text(self.history, "auto"):
            history = checks.integer("history, unless it is 'auto',", self.history, 1)
        params = NSON(n_members=self.n_members).get_params() | _STRAIGHT
        settings = replace(read_settings(params, [*map(str, range(horizon))]), framed=True)
        backend = self._backend()
        rng = checks.generator(self.random_state)
        with threads.serial_blas():
            origins = find_origins(panel, horizon, rng)
            framing = choose_framing(panel, origins, horizon, history, rng)
            rows = prepare(
                _examples(origins.before, origins.to_train(framing.history), framing, rng),
                params,
                "float32",
            )
            held = rows.like(_examples(panel, origins.held, framing, rng))
            model = fit_ensemble(backend, settings, rows, held, rng, self.verbose, None)
        framing = with_totals(backend, model, framing, panel, origins, rng)
        return _Fitted(model, framing, columns, panel.calendar)

    def _query(
        self, fitted: _Fitted, panel: Panel, origins: Array, tol: float | None, random_state: Seed
    ) -> Query:
        """Return the query about the windows that end at these places."""
        model, framing, columns, calendar = fitted
        past = framing.past(panel, origins)
        framing = replace(framing, values=framing.values.beside(Values.of(past)))
        own = framing.frames(past)
        inputs = framing.inputs(panel, origins, own)
        x = model.read(inputs, self._backend())
        model.warn_of_unfamiliar(inputs, x)
        own = framing.stretched(own, past)
        x = np.column_stack([x, own.levels, own.spreads, np.arange(len(x))])

        (target,), time = columns.targets, "".join(columns.time)
        names = [Lag(target, step + 1).name for step in range(framing.horizon)]
        output = output_for(framing)
        dtypes = [panel.dtypes[target].name] * len(names)
        outputs = Outputs([output] * len(names), names, False, None, panel.library, dtypes)
        dtype = panel.dtypes[time]
        series = Series(
            target=target,
            time=time or "time",
            time_dtype=dtype.dates.name if dtype.dates else dtype.name,
            is_local=calendar.is_local,
            ids=panel.ids,
            id_dtypes={name: panel.dtypes[name].name for name in panel.ids},
        )
        steps = np.arange(1 - framing.history, framing.horizon + 1)
        ticks = calendar.clock.after(panel.ticks[origins, None], steps)
        framed = Framed(model, outputs, series, past, ticks)
        return Query.of(framed, self._backend(), x, tol, random_state, self.verbose)

    def _pack(self) -> tuple[dict[str, Any], dict[str, Array]]:
        model, framing, columns, calendar = self._model
        header, arrays = storage.pack(model)
        own = {"framing": asdict(framing), "columns": columns, "calendar": calendar}
        return header | own, arrays

    def _unpack(self, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        model = storage.unpack(header, arrays)
        framing = parse(Framing, header, "framing")
        columns = parse(Columns, header, "columns")
        calendar = parse(Calendar, header, "calendar")
        limits.refuse_count("steps of history", framing.history, len(model.inputs.columns))
        require(framing.is_sound and calendar.clock.is_sound, "its frames or its clock are bad")
        named = sorted(columns.covariates) == sorted(framing.varying + framing.static)
        require(named and len(columns.targets) == 1 >= len(columns.time), "its columns are bad")
        straight = all(c.map.affine for c in model.outputs.columns) and model.layouts[0].plain
        fits = len(model.outputs) == framing.horizon and model.guard and not model.inputs.drifts
        scalable = all(map(_scales_with_frames, model.layouts))
        require(straight and fits and scalable, "its model does not fit its frames")
        self._adopt(_Fitted(model, framing, columns, calendar))

    def _adopt(self, fitted: _Fitted) -> None:
        framing = fitted.framing
        self.history_ = framing.history
        self.season_ = framing.season if framing.season > 1 else None
        self.frame_ = framing.level, framing.spread
        self._model = fitted
