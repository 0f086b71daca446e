"""`NSON`, the estimator."""

import copy
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from lightnson._base import checks
from lightnson._base.checks import Label, Seed
from lightnson._base.limits import refuse_large
from lightnson._files.saving import Saved
from lightnson._graphs.graph import Graph, describe
from lightnson._outputs import writing
from lightnson._posterior import densities, imputing, scores
from lightnson._posterior.arguments import (
    refuse_ranges,
    warn_of_impossible,
    warn_of_unforeseen,
    with_evidence,
)
from lightnson._posterior.conformal import calibrate
from lightnson._posterior.posterior import Floats, Posterior
from lightnson._posterior.queries import Query
from lightnson._tables.drifts import at_central_levels
from lightnson._tables.frames import row_index, warn_of_other_order
from lightnson._tables.grid import Grid
from lightnson._tables.reading import (
    mean_one,
    read_inputs,
    read_outputs,
    read_weights,
    warn_of_order,
)
from lightnson._tables.table import Table
from lightnson.backends import threads
from lightnson.backends.arrays import Array

from . import storage
from .auto.folds import fit_ensemble
from .auto.warm import continue_ensemble
from .describing import described
from .ensemble import Ensemble
from .settings import read_settings
from .training.examples import Examples, read_examples, weighted
from .training.fingerprints import warn_of_training_rows
from .training.preparing import (
    has_outgrown_kinds,
    prepare,
    prepare_again,
    read_validation,
    with_fitted_columns,
)

Auto: TypeAlias = Literal["auto"]

# The rest of a recipe is private, so that "auto" stays free to change.
_SHOWN = "start n_kernels kernel hidden batch_size learning_rate max_epochs patience"


class NSON(Saved):
    """A non-parametric structured output network: learns the whole distribution p(y | x).

    A small network reads x and emits the parameters of a graph over the outputs, whose nodes are
    kernel mixtures. "auto" decides from the data's shape and from validation rows; whatever you
    set holds for every member of the ensemble.

    Args:
        graph: "auto", "tree" (the maximum spanning tree of mutual information), "chain",
            "complete", "independent", "joint" (one node), or a `Graph`.
        n_kernels: The kernels in each node.
        kernel: "auto", "gaussian", "student_t", "laplace" or "logistic".
        bandwidth_form: "full" (centres follow the parents), "block" (the paper's: parents
            change only the weights) or "diagonal".
        learn_weights: False keeps each node's joint weights uniform.
        learn_bandwidths: False keeps one fixed bandwidth for each output.
        hidden: The widths of the MLP's layers.
        start: What each member begins as: "linear", a robust regression, or "kernel", a Gaussian
            process. "auto" trains both kinds, and lets held-out rows weigh them.
        n_members: The size of the ensemble.
        output_transform: "auto" evens out skewed outputs, and after training makes the pooled
            answers have the data's distribution. None only standardises.
        output_kinds: "auto", or "infer", which is the same, finds the steps, point masses and
            ends of numbers. A later value that it did not foresee gets a finite score and a
            warning. "real" makes all numbers real. Text, categorical and boolean outputs are
            categories. A dict gives some outputs the kind "real", "discrete", "point_mass",
            "category" or "angle", and leaves the others to "auto".
        bounds: ``{output: (low, high)}``, with None for an open end. An angle needs both.
        resolution: "auto", None, or ``{output: step}``: the step to which outputs were rounded.
            Under the kind "real", `log_prob` stays a density, and samples are not rounded.
        categorical: Input columns to read as categories, besides those whose dtype says so.
        input_grid: A `Grid`, where inputs are the cells of an image or the steps of a series.
            Convolutions then read them.
        output_grid: A `Grid` of the same shape, where outputs have places on the input grid.
        batch_size: The most rows in one step.
        learning_rate: AdamW's peak rate for the network's weights.
        max_epochs: The most passes that a member makes over the rows.
        patience: The epochs without a gain on validation rows after which the rate decays.
        validation_fraction: The share of rows held out. With 0, and no `validation_data`,
            training takes exactly `max_epochs`.
        validation_split: "random", or "last" to hold out the last rows, for data in time order.
        warm_start: Whether a later `fit` goes on from the fitted members, columns and graphs.
            Give it all the rows that the model should know, old and new.
        backend: "cpu", "gpu" or "numpy"; None reads ``LIGHTNSON_BACKEND``, and else means "cpu".
        dtype: "float32" or "float64".
        n_threads: None for all cores, or for as many as ``OMP_NUM_THREADS`` allows. The results
            do not depend on it. On a GPU it is the most members that train at once.
        random_state: A seed or a NumPy generator.
        verbose: Whether to show progress; None does on a terminal and in a notebook.

    Attributes:
        graphs_: Each member's `Graph`.
        members_: A dict for each member, the heaviest first: its "weight", and its value of
            `start`, `n_kernels`, `kernel`, `hidden`, `batch_size`, `learning_rate`, `max_epochs`
            and `patience`.
        history_: Each member's mean log density by epoch, under "train" and "validation".
        n_features_in_: The number of input columns.
        feature_names_in_: Their names, after a fit on a frame.
        input_kinds_: A dict from each input's name, or index if it has none, to "numeric",
            "categorical" or "date"; to "drifting" for the history of a series that is read
            relative to its level; or to "constant" or "identifier", which are not used.
        output_names_: The outputs' names.
        output_kinds_: Such a dict from each output to its kind.
        output_classes_: Such a dict from each category, rating and small count to an array of its
            values. In arrays of numbers, a label that is text stands as its index there.
        output_transforms_: Such a dict from each output to None, or to "power" if its skew is
            evened out. Models of earlier releases have "asinh".
        resolution_: Such a dict from each output to its rounding step, or 0.

    >>> import numpy as np
    >>> import lightnson as ln
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(300, 2))
    >>> y = X + 0.5 * rng.normal(size=(300, 2))
    >>> model = ln.NSON(n_members=1, random_state=0).fit(X, y)
    >>> model.posterior(X[:5]).sample(100).shape
    (100, 5, 2)
    """

    _KIND = "NSON"
    _model: Ensemble

    def __init__(
        self,
        *,
        graph: str | Graph = "auto",
        n_kernels: int | Auto = "auto",
        kernel: str = "auto",
        bandwidth_form: str = "full",
        learn_weights: bool = True,
        learn_bandwidths: bool = True,
        hidden: Sequence[int] | Auto = "auto",
        start: str = "auto",
        n_members: int | Auto = "auto",
        output_transform: Auto | None = "auto",
        output_kinds: Mapping[Any, str] | str = "auto",
        bounds: Mapping[Any, tuple[float | None, float | None]] | None = None,
        resolution: Mapping[Any, float | None] | Auto | None = "auto",
        categorical: Sequence[Label] | Auto = "auto",
        input_grid: Grid | None = None,
        output_grid: Grid | None = None,
        batch_size: int | Auto = "auto",
        learning_rate: float | Auto = "auto",
        max_epochs: int | Auto = "auto",
        patience: int | Auto = "auto",
        validation_fraction: float | Auto = "auto",
        validation_split: str = "random",
        warm_start: bool = False,
        backend: str | None = None,
        dtype: str = "float32",
        n_threads: int | None = None,
        random_state: Seed = None,
        verbose: bool | None = None,
    ) -> None:
        self.graph = graph
        self.n_kernels = n_kernels
        self.kernel = kernel
        self.bandwidth_form = bandwidth_form
        self.learn_weights = learn_weights
        self.learn_bandwidths = learn_bandwidths
        self.hidden = hidden
        self.start = start
        self.n_members = n_members
        self.output_transform = output_transform
        self.output_kinds = output_kinds
        self.bounds = bounds
        self.resolution = resolution
        self.categorical = categorical
        self.input_grid = input_grid
        self.output_grid = output_grid
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.max_epochs = max_epochs
        self.patience = patience
        self.validation_fraction = validation_fraction
        self.validation_split = validation_split
        self.warm_start = warm_start
        self.backend = backend
        self.dtype = dtype
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        counts: Any = None,
        groups: Any = None,
        validation_data: tuple[Any, Any] | None = None,
        executor: Executor | None = None,
    ) -> Self:
        """Learn p(y | x). If this fails or is interrupted, the model stays as it was.

        Args:
            X: Inputs (n, F), as an array, a frame or a list of dicts; None fits a plain density.
            y: Outputs (n, D) or (n,), or a `Between` for censored ones. NaN entries are
                integrated out.
            sample_weight: A weight for each row. Only their ratios matter.
            counts: How often each row occurred, as in a table of frequencies. It is as if the
                rows were repeated so often.
            groups: A label for each row. Rows of one group, such as one patient's visits, are
                held out together, so that the intervals hold for a new group.
            validation_data: (X, y) to use in place of held-out rows; at most 5,000 of its
                rows are. It is never trained on.
            executor: Trains the members, in place of this process's threads.
        """
        examples = weighted(read_examples(X, y), sample_weight, counts, groups)
        return self._fit(examples, validation_data, executor)

    def posterior(
        self, X: Any = None, *, tol: float | None = None, random_state: Seed = 0
    ) -> Posterior:
        """Return p(y | x) for each row of X. After a fit without inputs, None gives one row.

        Args:
            X: Inputs. A frame's columns are matched by name. One row may be a dict or a Series.
            tol: The error to aim for in means and central quantiles, in standard deviations.
                The time grows with 1 / tol². None chooses by the size of the model.
            random_state: Fixes the points behind the summaries.
        """
        table, x = self._encode(X)
        self._model.warn_of_unfamiliar(table, x)
        query = replace(self._query(x, tol, random_state), library=table.library)
        return Posterior(query, range(len(self._model.outputs)), table.index)

    def predict(
        self, X: Any, *, quantiles: ArrayLike | None = None, return_std: bool = False
    ) -> Any:
        """Return the mean of y, (n, D); or (n,) after a fit on one-dimensional y.

        A boolean has its probability, and another category its likeliest label. Beside other
        outputs, a label that is text stands as its index in `output_classes_`.

        Args:
            X: Inputs, as for `posterior`.
            quantiles: Levels whose quantiles to return in place of the mean, on a last axis.
            return_std: Whether to return a pair, of the mean and the standard deviation.
        """
        if checks.choice("return_std", return_std, (False, True)) and quantiles is not None:
            raise ValueError("ask for quantiles or for return_std, but not for both at once")
        with threads.serial_blas():  # once, where each step would set and restore the limit
            return self._predicted(self.posterior(X), quantiles, return_std)

    def _predicted(self, posterior: Posterior, quantiles: ArrayLike | None, with_std: bool) -> Any:
        outputs = 0 if self._model.outputs.flat else slice(None)
        if quantiles is not None:
            found = posterior.quantile(quantiles)[..., outputs]
            return np.moveaxis(found, 0, -1) if np.ndim(quantiles) else found
        mean = posterior.mean()
        if posterior._kinds.unnumbered == [0] and mean.shape[1] == 1:
            (classes,) = self.output_classes_.values()
            mean = classes[posterior._kinds.to_codes(mean).astype(int)]
        return (mean[:, outputs], posterior.std()[:, outputs]) if with_std else mean[:, outputs]

    def log_prob(self, X: Any, y: Any) -> Floats:
        """Return each row's log density, (n,). NaN entries of y are integrated out."""
        x, table, rows = self._read_rows(X, y)
        result = np.zeros(table.n_rows)
        result[rows] = self._log_prob(x if X is None else x[rows], table, rows)
        return result

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the mean log density of the rows that have outputs. Higher is better."""
        x, table, rows = self._read_rows(X, y)
        weights = mean_one(read_weights(sample_weight, table.n_rows))
        warn_of_order("sample_weight", sample_weight, row_index(X), table.index)
        rows = rows[weights[rows] > 0]
        if not len(rows):
            raise ValueError("y has no rows with values to score")
        log_prob = self._log_prob(x if X is None else x[rows], table, rows)
        return float(np.average(log_prob, weights=weights[rows]))

    def impute(
        self,
        X: Any,
        y: Any,
        *,
        draw: bool = False,
        n_draws: int | None = None,
        random_state: Seed = None,
    ) -> Any:
        """Return a copy of y, of its own type, with its gaps filled from the other cells and X.

        Args:
            X: Inputs, as for `score`.
            y: Outputs with gaps. Of a `Between`, the ranges are filled too.
            draw: False fills a gap with its median or its likeliest class. True fills each row's
                gaps with one joint draw. The rows' draws share the model's own uncertainty, so
                that Rubin's rules hold for several such tables.
            n_draws: With `draw`, return a list of so many tables.
            random_state: A seed or a NumPy generator, for the draws.
        """
        draw = checks.choice("draw", draw, (False, True))
        count = 1 if n_draws is None else checks.integer("n_draws", n_draws, 1)
        if n_draws is not None and not draw:
            raise ValueError("n_draws needs draw=True; without it, every table would be the same")
        rng = checks.generator(random_state)
        inputs, x = self._encode(X)
        raw = self._read_outputs(X, y, inputs)
        self._model.warn_of_unfamiliar(inputs, x)
        refuse_large(f"{count} imputed tables", count * raw.n_rows * len(raw.columns))
        found = self._imputed(self._query(x), raw, count * draw, rng)
        tables = [imputing.filled(y, raw, cells) for cells in found]
        return tables[0] if n_draws is None else tables

    def evaluate(self, X: Any, y: Any, *, level: float = 0.9) -> dict[str, Any]:
        """Return measures of the model on rows that `fit` never saw, as means over those rows.

        NaN entries of y are left out. Most measures are estimated from particles, as a
        posterior's summaries are.

        Args:
            X: Inputs, as for `score`.
            y: Their true outputs.
            level: The mass of the intervals and of the joint box. They are never conformal.

        Returns:
            A dict. "log_prob" (the `score`), "energy_score" and "joint_coverage" (the share of
            rows inside their box) are numbers. "rmse" (of the mean), "crps", "coverage" and
            "width" (of the intervals) are dicts from each output's name, or index if it has
            none, to a number.
        """
        level = checks.number("level", level, 0, 1)
        return scores.evaluate(*self._observed(X, y), level)

    def conformalize(self, X: Any, y: Any) -> Self:
        """Calibrate the answers for `conformal=True` on rows that `fit` never saw, in any role.

        Those answers then cover new rows that are exchangeable with these, however poor the fit.
        No other answer changes. The calibration is saved with the model; another call replaces
        it, and a refit forgets it. If this fails, the model stays as it was.

        Args:
            X: Inputs, as for `score`. A level of 0.9 needs 9 rows, and 0.99 needs 99.
            y: Their true outputs. A row with NaN counts only for sets over the outputs it has.
        """
        query, values = self._observed(X, y, strict=True)
        inputs = self._model.inputs
        as_in_training = at_central_levels(
            inputs.drifts, query.x[:, : len(inputs.n_levels)], values.T
        )
        warn_of_training_rows(*as_in_training, self._model.seen)
        self._model = replace(self._model, calibration=calibrate(query, values))
        return self

    def set_predict_request(self, **requests: bool | str | None) -> Self:
        """Do as `set_fit_request` does, for `predict`."""
        return self._request("predict", requests)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, RegressorTags, Tags, TargetTags

        return Tags(
            estimator_type="regressor",
            target_tags=TargetTags(required=True, multi_output=True),
            regressor_tags=RegressorTags(poor_score=True),  # `score` is a log density, not R²
            input_tags=InputTags(allow_nan=True),
        )

    def _fit(self, examples: Examples, validation_data: Any, executor: Executor | None) -> Self:
        backend = self._backend()
        rng = checks.generator(self.random_state)
        if executor is not None and not hasattr(executor, "submit"):
            raise ValueError(f"executor must be a concurrent.futures executor, got {executor!r}")
        earlier = None
        if checks.choice("warm_start", self.warm_start, (False, True)) and hasattr(self, "_model"):
            continued = with_fitted_columns(examples, self._model)
            if not has_outgrown_kinds(continued, self._model):
                earlier = self._model
                examples = continued
        params = self.get_params()
        names = earlier.output_names if earlier else examples.y.names_or("y")
        settings = read_settings(params, names)
        if not examples.x.columns:  # with no inputs there is no process to start from
            settings.fixed.pop("start", None)
        with threads.serial_blas():
            if earlier:
                rows = prepare_again(examples, earlier, params, settings)
            else:
                rows = prepare(examples, params, settings.dtype)
            held = None if validation_data is None else read_validation(validation_data, rows)
            train = partial(continue_ensemble, earlier) if earlier else fit_ensemble
            self._adopt(train(backend, settings, rows, held, rng, self.verbose, executor))
        return self

    def _imputed(
        self, query: Query, raw: Table, n_draws: int = 0, rng: Any = None, warns: bool = True
    ) -> list[dict[int, writing.Cells]]:
        """Return the cells that fill a table: one set of medians, or so many sets of draws.

        The query has a row for each of the table's, or one for all. `warns` tells the user of
        known values that an inferred kind did not foresee.
        """
        model = self._model
        coder = model.outputs.coder(strict=False)._replace(warns=False)  # `evidence_in` does
        table = coder(raw)
        gaps = np.isnan(table.exact_numbers())
        # Draws share errors that are measured on all the rows. A median needs only its own.
        rows = np.flatnonzero(gaps.any(axis=1) | (n_draws > 0))
        known = imputing.evidence_in(table, model.outputs, rows)
        query = query.take(rows % len(query.x))
        query = with_evidence(query, range(len(known)), known.T, table.ends(rows), warns)
        if n_draws and gaps.any():
            counts = model.inputs.n_levels, model.n_observed
            found = list(imputing.drawn(query, gaps, *counts, n_draws, rng))
        else:
            with_gaps = query.take(np.flatnonzero(gaps[rows].any(axis=1)))
            found = [imputing.likeliest(with_gaps)] * max(n_draws, 1)
        return [imputing.cells(model.outputs, own, gaps, raw, coder) for own in found]

    def _described(self) -> list[str]:
        return described(self._model, "output_kinds=, bounds= or resolution=")

    def _pack(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return storage.pack(self._model)

    def _unpack(self, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        self._adopt(storage.unpack(header, arrays))

    def _encode(self, X: Any) -> tuple[Table, Array]:
        """Return the inputs as a table, and in compact form."""
        inputs = self._fitted().inputs
        if X is None and inputs.columns:
            raise ValueError(f"X is None, but the model was fitted on {len(inputs.columns)} inputs")
        count = len(inputs.columns)
        table = read_inputs(X, 1, inputs.names, count)
        if table.columns and not count:
            raise ValueError(
                "the model was fitted with no inputs, so X must be None. To say what is known of "
                "its outputs, use posterior().condition(known), or impute(None, y)"
            )
        table = table.select(inputs.names, count)
        return table, self._model.read(table, self._backend())

    def _read_outputs(self, X: Any, y: Any, inputs: Table) -> Table:
        outputs = self._model.outputs
        table = read_outputs(y, "y", outputs.names).select(outputs.names, len(outputs))
        if X is not None and inputs.n_rows != table.n_rows:
            raise ValueError(f"X has {inputs.n_rows} rows, but y has {table.n_rows}")
        warn_of_other_order("y", table.index, "X", inputs.index)
        outputs.refuse_unordered_ranges(table)
        return table

    def _read_rows(self, X: Any, y: Any, strict: bool = False) -> tuple[Array, Table, Array]:
        """Return compact inputs, the outputs as numbers, and the rows that have any output.

        `strict` refuses a new label.
        """
        inputs, x = self._encode(X)
        coder = self._model.outputs.coder(strict=strict)
        table = coder(self._read_outputs(X, y, inputs))
        rows = np.flatnonzero(~np.isnan(table.numbers()).all(axis=1))
        if X is not None:
            self._model.warn_of_unfamiliar(inputs.take(rows), x[rows])
        return x, table, rows

    def _log_prob(self, x: Array, y: Table, rows: Array) -> Floats:
        """Return the log densities of some rows of y, for their inputs or for one row of them."""
        outputs = self._model.outputs
        values = y.exact_numbers()
        values[np.isin(np.arange(len(values)), rows, invert=True)] = np.nan
        warn_of_impossible(values, outputs.columns, self._model.output_names)
        columns = range(len(outputs))
        if len(x) == 1 and not y.ranges:
            return densities.log_prob(self._query(x), columns, values[rows].T[:, None])[0]
        query = self._query(np.broadcast_to(x, (len(rows), x.shape[1])))
        return densities.log_prob(query, columns, values[rows].T[..., None], y.ends(rows))[:, 0]

    def _observed(self, X: Any, y: Any, strict: bool = False) -> tuple[Query, Floats]:
        """Return a query about the rows that have some outputs, and those outputs."""
        x, table, rows = self._read_rows(X, y, strict)
        refuse_ranges(table.ends())
        if not len(rows):
            raise ValueError("y has no rows with values")
        values = table.numbers()
        warn_of_unforeseen(values, self._model.outputs.columns, self._model.output_names)
        return self._query(x[np.zeros_like(rows) if X is None else rows]), values[rows]

    def _query(self, x: Array, tol: float | None = None, random_state: Seed = 0) -> Query:
        return Query.of(self._model, self._backend(), x, tol, random_state, self.verbose)

    def _adopt(self, model: Ensemble) -> None:
        """Keep a fitted or loaded model, and set the public attributes that describe it."""
        labels = model.outputs.labels
        members = zip(model.members, model.weights, strict=True)
        skews = [column.map.skew for column in model.outputs.columns]
        steps = [column.step for column in model.outputs.columns]
        self.graphs_ = [describe(m.structure, labels, model.node_names) for m in model.members]
        self.members_ = [
            {"weight": weight} | {name: getattr(member.recipe, name) for name in _SHOWN.split()}
            for member, weight in members
        ]
        self.history_ = copy.deepcopy(model.histories)
        self.output_names_ = list(model.output_names)
        outputs = dict(zip(labels, model.outputs.columns, strict=True))
        self.output_kinds_ = {label: column.shown_kind for label, column in outputs.items()}
        self.output_classes_ = {
            label: np.array(column.labels.values) if column.labels else column.classes
            for label, column in outputs.items()
            if column.classes is not None
        }
        self.output_transforms_ = dict(zip(labels, skews, strict=True))
        self.resolution_ = dict(zip(labels, steps, strict=True))
        self.n_features_in_ = len(model.inputs.columns)
        vars(self).pop("feature_names_in_", None)
        if model.inputs.names:
            self.feature_names_in_ = np.array(model.inputs.names, object)
        self.input_kinds_ = model.inputs.kinds
        self._model = model
