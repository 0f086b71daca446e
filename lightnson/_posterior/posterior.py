"""`Posterior`: the questions that users ask, with their arguments checked."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightnson._base import checks
from lightnson._base.checks import Label, Seed
from lightnson._base.cloud import Cloud
from lightnson._base.limits import refuse_large
from lightnson._graphs.graph import describe, structure_of
from lightnson._graphs.mixture import KernelMixture
from lightnson._inference.components import joint_kernels, to_host
from lightnson._outputs import writing
from lightnson._outputs.outputs import Kinds
from lightnson._tables.between import Between, refuse_unordered_ranges
from lightnson._tables.frames import wrap
from lightnson._tables.reading import by_name, column_labels
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES

from . import arguments, decisions, densities, rules, sampling, scores, tables
from . import conformal as conformal_sets
from .means import means
from .pickling import pack_query, unpack_query
from .quantiles import cumulative, quantiles
from .queries import Query
from .summaries import Aim, OfCloud, each_cloud, from_clouds, points_for_box, summarise

Floats: TypeAlias = NDArray[np.float64]


class Posterior:
    """The distribution p(y | x) for n rows, from `NSON.posterior` or `Head.posterior`.

    It is immutable, and computes nothing until it is asked. Results are in the user's units and
    keep their axis of D outputs. A label that is a number stands in them as itself, and other
    labels as their index in `output_classes_`. Like a list it has a length, and can be indexed
    and iterated: ``p[0]`` and ``p[:10]`` are posteriors of those rows.
    """

    def __init__(self, query: Query, columns: Sequence[int], index: Any = None) -> None:
        self._query = query
        self._columns = list(columns)
        self._index = index  # pandas' labels of the rows of X

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_query": pack_query(self._query)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._query = unpack_query(state["_query"])
        self._columns = state["_columns"]
        self._index = state.get("_index")

    def __len__(self) -> int:
        return len(self._query.x)

    def __getitem__(self, rows: Any) -> Self:
        if isinstance(rows, tuple):
            raise IndexError("a posterior is indexed by row alone; marginal() selects outputs")
        chosen = np.arange(len(self))[rows].reshape(-1)
        query = self._query.take(chosen)
        return type(self)(
            query, self._columns, None if self._index is None else self._index[chosen]
        )

    def __iter__(self) -> Iterator["Posterior"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        outputs = zip(self.output_names, self._kinds.outputs, self._given.any(axis=1), strict=True)
        shown = [f"{name} ({o.shown_kind}{', given' * bool(known)})" for name, o, known in outputs]
        rows = "1 row" if len(self) == 1 else f"{len(self):,} rows"
        return f"<{type(self).__name__} of {rows} over {checks.listed(shown, str)}>"

    @property
    def output_names(self) -> list[str]:
        """The outputs' names; "y0", "y1", ... after a fit on an array."""
        names = self._query.model.output_names
        return [names[j] for j in self._columns]

    @property
    def method(self) -> str:
        """How `mean`, `std`, `quantile`, `marginal_cdf` and `crps` work: "exact" or "particles"."""
        return "exact" if self._query.exact_rows.all() else "particles"

    @property
    def extrapolated(self) -> NDArray[np.bool_]:
        """For each row, whether it is unlike the rows that `fit` saw, or has a new level."""
        return self._query.model.extrapolated(self._query.x)

    @property
    def effective_sample_size(self) -> Floats:
        """For each row, how many plain draws a full cloud is worth; infinity if it is exact."""
        query = self._query
        sizes = np.where(query.exact_rows, np.inf, query.engine.size)
        rows = np.flatnonzero(query.informed.any(axis=0))
        each_cloud(query, lambda row, cloud: sizes.put(row, cloud.effective_size), [], rows)
        return sizes

    def log_prob(self, y: Any) -> Floats:
        """Return the log density (..., n) of y (..., n, D). One row also takes y (m, D).

        NaN entries are integrated out; that is exact unless an output that is present depends on
        them, and else a particle estimate. After `condition`, only unknown outputs are scored.
        y may also be a frame, or a dict as for `condition`, whose absent outputs count as NaN.
        A density can exceed 1, so positive values are normal. Discrete values, classes, point
        masses and the ranges of a `Between` count by their probabilities.
        """
        values, ranges = self._read_scored(y)
        arguments.warn_of_impossible(np.atleast_2d(values), self._kinds.outputs, self.output_names)
        if ranges is not None:
            rows = self._repeated_for(values)
            ranges = np.broadcast_to(ranges, (2, len(self._columns), len(rows)))
            rows._warn_of_guesses("some of these ranges begin", ranges[0].T)
            points = arguments.by_row(values, len(rows), "y").T[..., None]
            return densities.log_prob(rows._query, self._columns, points, ranges)[:, 0]
        shape = np.broadcast_shapes(values.shape[:-1], (len(self),))
        n = len(self)
        d = len(self._columns)
        refuse_large(f"points of shape {(*shape, d)}", math.prod(shape) * d)
        points = np.broadcast_to(values, (*shape, d)).reshape(math.prod(shape) // max(n, 1), n, d)
        return densities.log_prob(self._query, self._columns, points.T).T.reshape(shape)

    def sample(
        self,
        n: int,
        *,
        where: Callable[[dict[str, Any]], ArrayLike] | None = None,
        random_state: Seed = None,
    ) -> Floats:
        """Return n draws for each row, (n, rows, D), independent across rows.

        Where evidence runs against the arrows they are resampled particles, and may repeat.

        Args:
            n: The number of draws.
            where: A rule that every draw must keep, such as ``lambda t: t["start"] <= t["end"]``.
                It gets a flat array of draws under each output's name, with labels as labels and
                dates as NumPy's, and returns a boolean for each draw. Rejected draws are replaced.
                It is an error if fewer than 1 in 10,000 of a row's draws keep it.
            random_state: A seed or a NumPy generator.
        """
        n = checks.integer("n", n, 0)
        rng = checks.generator(random_state)
        refuse_large(f"{n} samples of {len(self)} rows", n * len(self) * len(self._columns))
        if where is None:
            draws = sampling.sample(self._query, self._columns, n, rng)
        else:
            draws = rules.sample(self._query, self._columns, n, where, rng)
        self._warn_of_guesses("some draws lie", draws)
        return self._kinds.to_labels(draws)

    def mean(self) -> Floats:
        """Return the mean, (n, D).

        That is a boolean's probability, another category's likeliest label, and an angle's
        circular mean.
        """
        self._warn_of_guesses("the mean depends on what lies")
        found = means(self._query, self._empty(), self._columns)
        return self._kinds.to_labels(self._as_given(np.clip(found, *self._kinds.bounds)))

    def std(self) -> Floats:
        """Return the standard deviation, (n, D).

        After `condition`, it comes out low where the far tails carry the variance. An angle's is
        along the circle. Of the categories, only a boolean has one.
        """
        self._warn_of_guesses("the deviation depends on what lies")

        def of_cloud(rows: Array, cloud: Cloud) -> Array:
            return np.sqrt(cloud.average(self._kinds.numbers(cloud).centred() ** 2))

        return summarise(
            self._query,
            self._empty(),
            self._columns,
            lambda marginal, *_: marginal.moments()[1],
            of_cloud,
            aim="tails",
        )

    def covariance(self) -> Floats:
        """Return the covariance, (n, D, D). Its correlations always come from particles."""
        d = len(self._columns)
        exact = self._query.exact_rows
        result = self._from_clouds(
            self._empty(d), lambda _, cloud: self._kinds.numbers(cloud).covariance(), aim="tails"
        )
        # Where the deviations are known exactly, the particles' covariance is scaled to them.
        ratio = self[exact].std() / np.sqrt(np.einsum("nii->ni", result[exact]))
        result[exact] *= ratio[:, :, None] * ratio[:, None, :]
        return result

    def quantile(self, q: ArrayLike) -> Floats:
        """Return each output's quantiles: (len(q), n, D), or (n, D) for a single level.

        An angle's count from opposite its mean, and a category's are NaN.
        """
        levels = arguments.levels(q)
        result = quantiles(self._query, self._empty(levels.size), self._columns, levels.ravel())
        self._warn_of_guesses("some quantiles lie", np.moveaxis(result, 1, 0))
        by_level = np.ascontiguousarray(self._as_given(np.moveaxis(result, 1, 0)))
        return by_level.reshape(*levels.shape, *by_level.shape[1:])

    def interval(
        self, level: float = 0.9, *, joint: bool = False, conformal: bool = False
    ) -> tuple[Floats, Floats]:
        """Return (lower, upper), each (n, D), with equal mass below and above.

        With `joint`, they are a box that holds all the outputs at once with that probability.
        With `conformal`, the probability is at least `level` even if the model is wrong, on
        average over rows like those of `NSON.conformalize`. That is refused after `condition`.
        An angle has an arc, with lower > upper where it crosses the seam. A category has NaN.
        """
        level = checks.number("level", level, 0, 1)
        joint = checks.choice("joint", joint, (False, True))
        if checks.choice("conformal", conformal, (False, True)):
            box = conformal_sets.interval(self._query, self._empty(2), self._columns, level, joint)
        elif joint and len(self._columns) > 1:
            least = points_for_box(level, len(self._columns))
            box = self._from_clouds(
                self._empty(2), lambda _, cloud: self._kinds.box(cloud, level), least
            )
        else:
            lower, upper = self.quantile([(1 - level) / 2, (1 + level) / 2])
            return lower, upper
        return self._as_given(box[:, 0]), self._as_given(box[:, 1])

    def marginal_cdf(self, y: Any) -> Floats:
        """Return each output's probability of being at most y, (n, D). One row also takes y (m, D).

        y may be a dict, as for `condition`. NaN, or an output that the dict lacks, gives NaN,
        and so does a category. An angle counts from its lower bound.
        """
        values = self._read_rows(y, several=True)
        values[:, self._kinds.categories] = np.nan
        for i, output in enumerate(self._kinds.outputs):
            values[:, i] = output.spelt(values[:, i])  # 0.1 + 0.2 is the value 0.3
        self._warn_of_guesses("some of these values lie", values)
        points = values[None] if len(self) == 1 else values[:, None]
        result = cumulative(self._query, self._columns, points).reshape(values.shape)
        return np.where(np.isnan(values), np.nan, np.clip(result, 0, 1))

    def probabilities(self, output: Label) -> Floats:
        """Return the probabilities (n, K) of a category's or a discrete output's classes.

        They are in the order of `output_classes_`. Where a count has an open end, its last class
        means "this many or more", and likewise its first.
        """
        j = self._columns[checks.position("output", output, self.output_names)]
        column = self._query.model.outputs.columns[j]
        if column.classes is None:
            raise ValueError(
                f"output {output!r} is of the kind {column.kind!r}, and has no list of classes. "
                "Use marginal_cdf or log_prob; or, in fit, the kind 'category', or 'discrete' "
                "with both bounds"
            )
        refuse_large("the probabilities", len(self) * len(column.classes))
        return densities.probabilities(self._query, j)

    def summary(self, quantiles: ArrayLike = (0.05, 0.5, 0.95)) -> Any:
        """Return a labelled frame with a row for each of its rows, as `to_frame` would write it.

        A number or a date, "price" say, has the columns "price_mean", "price_std", "price_q0.05"
        and so on. A category "sky" has its likeliest label in "sky", and each label's probability
        in "sky_p_grey" and so on.
        """
        levels = arguments.levels(quantiles).ravel()
        outputs = self._query.model.outputs
        table = tables.Summary(outputs, self._library)
        numbers = [i for i in range(len(self._columns)) if i not in self._kinds.categories]
        if numbers:
            own = self.marginal([self.output_names[i] for i in numbers])
            found = np.stack([own.mean(), own.std(), *own.quantile(levels)])
        for i, (j, name) in enumerate(zip(self._columns, self.output_names, strict=True)):
            if i in numbers:
                table.add_number(j, name, levels, found[..., numbers.index(i)])
            else:
                table.add_category(j, name, self.probabilities(name))
        return writing.frame_of(table.columns, self._index)

    def to_frame(self, y: ArrayLike) -> Any:
        """Return values of y (..., D), such as samples or means, as the rows of a frame.

        It has the labels and dtypes of y in `fit`, where they can hold the values. It is of the
        same library if that was pandas, Polars or PyArrow, else of X's, and else of pandas. One
        answer for each row gets the index that X had in pandas.
        """
        values = np.asarray(y, np.float64)
        d = len(self._columns)
        if values.shape[-1:] != (d,) and (d > 1 or values.ndim != 1):
            raise ValueError(
                f"y must have the {d} outputs on its last axis, but its shape is {values.shape}"
            )
        if values.shape == (len(self), d, d) and len(self) != d > 1:
            raise ValueError(
                f"y has the shape {values.shape}, as from predict(quantiles=...), whose last axis "
                "is not the outputs'. summary() gives labelled quantiles"
            )
        codes = self._kinds.to_codes(values.reshape(-1, d))
        index = self._index if len(codes) == len(self) else None
        outputs = self._query.model.outputs
        parts = {
            name: writing.series_of(outputs, j, self._library, name, own)
            for j, name, own in zip(self._columns, self.output_names, codes.T, strict=True)
        }
        return writing.frame_of(parts, index)

    def credible_level(self, y: Any, *, conformal: bool = False) -> Floats:
        """Return the mass that is denser than y, (n,): 0 at the mode, near 1 for an outlier.

        With `conformal`, the y with a level of at most 0.9, say, are a region with the guarantee
        of a conformal `interval`. That needs all the model's outputs or one category, and no
        `condition`.
        """
        values = self._read_rows(y)
        if checks.choice("conformal", conformal, (False, True)):
            return conformal_sets.credible_level(self._query, self._columns, values)
        if self._kinds.categories == [0] and len(self._columns) == 1:
            return np.nan_to_num(densities.likelier_mass(self.probabilities(0), values[:, 0]))
        return densities.credible_level(self._query, self._columns, values.T)

    def crps(self, y: Any) -> Floats:
        """Return each output's continuous ranked probability score, (n, D). Lower is better.

        It is E|Y - y| - E|Y - Y'| / 2 for independent draws Y and Y', in the output's units.
        Angles differ by the shorter arc, and classes by 1, which gives half the Brier score.
        y is read as by `marginal_cdf`, and NaN gives NaN.
        """
        return scores.crps(self._query, self._columns, self._read_rows(y))

    def energy_score(self, y: Any, *, scale: Any = None) -> Floats:
        """Return the energy score, the CRPS of all outputs together, (n,). Lower is better.

        It is E‖Y - y‖ - E‖Y - Y'‖ / 2 for independent draws Y and Y'. For several outputs it is
        always a particle estimate.

        Args:
            y: As for `marginal_cdf`. NaN entries are left out; a row of nothing else gives NaN.
            scale: A positive number for each output, (D,) or by name, that divides it first.
                Without it, the output with the largest numbers dominates.
        """
        values = self._read_rows(y)
        scales = arguments.scales(scale, self.output_names, self._named)
        return scores.energy_score(self._query, self._columns, values, scales)

    def mode(self) -> Floats:
        """Return the joint maximum of `log_prob`, (n, D): the best of many local searches."""
        return self._kinds.to_labels(decisions.mode(self._query, self._columns))

    def expect(self, f: Callable[[Floats], ArrayLike]) -> Floats:
        """Return the mean of f(samples) for each row, (n, ...).

        `f` gets one row's points at a time, shaped as from `sample`: (M, 1, D). It must keep the
        first two axes, as ``lambda y: y[..., 0] > y[..., 1]`` does.
        """
        found: dict[int, Array] = {}

        def visit(row: int, cloud: Cloud) -> None:
            values = np.asarray(f(self._kinds.to_labels(cloud.values.T[:, None])), np.float64)
            size = cloud.values.shape[1]
            # With as many rows as outputs, y[:, 0] would pass for a value for each row.
            ambiguous = values.shape[1:] == (len(self._columns),) != (1,)
            if ambiguous or values.shape[:2] not in ((size, 1), (size, len(self))):
                raise ValueError(
                    f"f must keep the first two axes of its argument, here ({size}, 1), but gave "
                    f"shape {values.shape}; select outputs with y[..., j]"
                )
            # An f that holds a value for each row has broadcast this row against all of them.
            found[row] = cloud.average(np.moveaxis(values[:, row % values.shape[1]], 0, -1))

        each_cloud(self._query, visit, self._columns, serial=True)
        return np.array([found[row] for row in range(len(self))])

    def decide(self, loss: str | Callable[[Floats, Floats], ArrayLike] = "squared") -> Floats:
        """Return the prediction with the least expected loss, (n, D).

        Args:
            loss: "squared" (the mean), "absolute" (the median, or the likeliest class), or
                ``loss(y, candidate)``, which takes two arrays (M, D) and returns M losses.
                A function is minimised by a search.
        """
        if not callable(loss):
            checks.choice("loss, unless it is a function,", loss, ("squared", "absolute"))
            if loss == "squared":
                return self.mean()
            medians = self.quantile(0.5)
            for i in self._kinds.categories:
                medians[:, i] = self.probabilities(self.output_names[i]).argmax(axis=1)
            return self._kinds.to_labels(medians)
        result = self._empty()

        def visit(row: int, cloud: Cloud) -> None:
            result[row] = decisions.least_risk(cloud, loss, self._kinds)

        each_cloud(self._query, visit, self._columns, serial=True)
        return self._kinds.to_labels(result)

    def marginal(self, outputs: Label | Sequence[Label]) -> Self:
        """Return the posterior over these outputs, by index or name, in this order."""
        labels = [outputs] if isinstance(outputs, str | int | np.integer) else list(outputs)
        chosen = [checks.position("marginal", label, self.output_names) for label in labels]
        if not chosen or len(set(chosen)) < len(chosen):
            raise ValueError(f"marginal needs at least one output, and each once; got {outputs!r}")
        return type(self)(self._query, [self._columns[i] for i in chosen], self._index)

    def condition(self, known: Any) -> Self:
        """Return the posterior after observing some outputs. This is not an intervention.

        Args:
            known: (n, D) with NaN for unknown, a frame with some of the outputs, or
                ``{output: value}`` with one value or n of them. Patterns may differ by row.
                A range is a `Between`; a pair of numbers is one value for each of two rows.
        """
        values, ranges = self._read(known, "known", optional=True, strict=True)
        rows = self._repeated_for(values)
        values = arguments.by_row(values, len(rows), "known")
        query = arguments.with_evidence(rows._query, self._columns, values, ranges)
        return type(self)(query, self._columns, rows._index)

    def local_mixture(self, node: Label, *, member: int = 0) -> KernelMixture:
        """Return a node's joint mixture θ(x) for each row, in the model's own units.

        Its dimensions are the node's parents, in the order of their edges in `graphs_`, and then
        its outputs. A parent that is a category or an angle takes several. Evidence, bounds and
        cells do not show in it.

        Args:
            node: A node's name, or one of its outputs by index or name.
            member: Which member of the ensemble.
        """
        query = self._query
        model = query.model
        if checks.integer("member", member, 0) >= len(model.weights):
            raise ValueError(f"member must be below {len(model.weights)}, got {member}")
        chosen = model.layouts[member]
        named = describe(structure_of(chosen), model.outputs.labels, model.node_names).nodes
        output = node
        if isinstance(node, str) and node in named:
            output = named[node][0]
        elif checks.is_integer(node):  # it counts among this posterior's outputs
            output = self.output_names[checks.position("node", node, self.output_names)]
        index = chosen.node_of[checks.position("node", output, model.output_names)]
        with threads.serial_blas():
            components = query.predictor(query.x, 1, 0)
            (component,) = to_host(query.backend, [components[member]])
            parameters = joint_kernels(component, index)
        (kernel,) = (name for name, family in FAMILIES.items() if family.code == chosen.family.code)
        return KernelMixture(*parameters, kernel=kernel, backend=query.backend.name)

    @property
    def _given(self) -> Array:
        """Which of these outputs are known in each row, (D, n)."""
        return self._query.given_mask[self._columns]

    @property
    def _library(self) -> str:
        """The name of the library in which its frames are written."""
        return writing.library_for(self._query.model.outputs, self._query.library)

    @property
    def _named(self) -> bool:
        """Whether the outputs' names are the user's own."""
        return self._query.model.outputs.names is not None

    def _warn_of_guesses(self, cause: str, values: Array | float = math.inf) -> None:
        """Warn where values (..., n, D) of an unknown, censored output exceed its follow-up."""
        for i, output in enumerate(self._kinds.outputs):
            own = values[..., i] if isinstance(values, np.ndarray) else values
            if output.follow_up is not None and ((own > output.follow_up) & ~self._given[i]).any():
                checks.warn(
                    f"for the output {self.output_names[i]!r}, {cause} beyond the longest "
                    f"follow-up in fit, about {output.follow_up:g}. The data say nothing there, so "
                    "the answer is a wide guess"
                )

    def _as_given(self, summary: Array) -> Array:
        """Return a summary (..., n, D) with known outputs as given, even unforeseen ones."""
        if self._query.known is None:
            return summary
        given = self._given.T & ~np.isnan(summary)
        return np.where(given, self._query.known[self._columns].T, summary)

    def _empty(self, *middle: int) -> Array:
        """Return room for a result (n, ..., D)."""
        shape = len(self), *middle, len(self._columns)
        refuse_large(f"a result of shape {shape}", math.prod(shape))
        return np.empty(shape)

    def _from_clouds(
        self, out: Array, summary: OfCloud, least: float = 0, aim: Aim = "joint"
    ) -> Array:
        rows = np.arange(len(self))
        return from_clouds(self._query, out, self._columns, summary, rows, least, aim)

    @property
    def _kinds(self) -> Kinds:
        return self._query.kinds(self._columns)

    def _repeated_for(self, values: Array) -> "Posterior":
        """Return the posterior, with its one row repeated if these values have several."""
        several = len(self) == 1 and values.ndim == 2 and len(values) != 1
        return self[np.zeros(len(values), int)] if several else self

    def _read(
        self, y: Any, argument: str, optional: bool = False, strict: bool = False
    ) -> tuple[Array, Array | None]:
        """Return exact values and any ranges. With `strict`, a new label is an error."""
        arguments.warn_of_order(y.low if isinstance(y, Between) else y, argument, self._index)
        outputs = self._kinds.outputs
        coder = self._query.model.outputs.coder(strict=strict).select(self._columns)
        reader = arguments.Reader(self.output_names, self._named, coder, len(self))
        values, ranges = reader.read(y, argument, optional)
        ranged = () if ranges is None else np.flatnonzero(~np.isnan(ranges[0]).all(axis=1)).tolist()
        refuse_unordered_ranges(
            {f"output {self.output_names[i]!r}": outputs[i].kind for i in ranged}
        )
        return values, ranges

    def _read_scored(self, y: Any) -> tuple[Array, Array | None]:
        """Read y, of which a frame may lack the outputs that are given."""
        if isinstance(y, Between):
            return self._read(y, "y")
        y = wrap(y, "y", self.output_names)  # once, since a stream cannot be read again
        given = self._given.all(axis=1)
        needed = {name for name, known in zip(self.output_names, given, strict=True) if not known}
        labels = column_labels(by_name(y, "y", self.output_names))
        partial = labels is not None and needed <= {*labels} < {*self.output_names}
        return self._read(y, "y", optional=partial)

    def _read_rows(self, y: Any, several: bool = False) -> Array:
        """Return exact values for each row, (n, D). A lone row may have `several`."""
        values, ranges = self._read(y, "y")
        arguments.refuse_ranges(ranges)
        count = len(values) if several and len(self) == 1 and values.ndim == 2 else len(self)
        return arguments.by_row(values, count, "y")
