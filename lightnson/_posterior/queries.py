"""Runs a question over many rows: in chunks, on threads, with progress, on the right engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from lightnson._base import checks
from lightnson._base.checks import warn
from lightnson._base.limits import refuse_large
from lightnson._base.progress import progress
from lightnson._inference import exact
from lightnson._inference.components import BATCH, Component, to_host
from lightnson._inference.particles import ParticleEngine
from lightnson._inference.points import PointSet
from lightnson._outputs.outputs import Kinds, Outputs
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.layout import Layout
from lightnson.backends.protocol import Backend

from .calibration import Calibration

_MOST_POINTS = 1 << 20
# Pairs of a model's size, as the most kernel terms in one draw, and the points that it gets.
_DEFAULT_POINTS = (64, 16_384), (1_000, 4_096), (math.inf, 1_024)
_LEAST_POINTS = 64
# By default a mean and a quantile need only so many, since each point tells more than its place.
# Outputs with steps need more. A lattice is most even where their number is prime.
FEW_POINTS = 599
_MORE_POINTS = 2_399
_MOST_EXACT_KERNELS = 32  # the exact engine's cost grows with their square
_TIGHT_TOL = 0.01  # below it, particles would cost more than the exact engine with any kernels
_WEAK = 30  # fewer effective particles earn a warning


# It takes some rows, the multiple of rows that a network must see, and the rows' one case.
Predict: TypeAlias = Callable[[Array, int, int], list[Component]]


class Provider(ABC):
    """Gives the engines a weighted mixture of graphs for each row x, whatever those rows hold."""

    kind: ClassVar[str]  # its name in a pickle
    outputs: Outputs
    node_names: Mapping[str, tuple[int, ...]]
    weights: Sequence[float] = (1.0,)
    calibration: Calibration | None = None

    @property
    @abstractmethod
    def layouts(self) -> Sequence[Layout]:
        """A graph for each of the weights, and then those that answer only in other cases."""

    @abstractmethod
    def predictor(self, backend: Backend, x: Array) -> Predict:
        """Return what turns any of these rows into components on the device."""

    def cases(self, x: Array) -> Array:
        """Return a number that rows share if the same graphs answer them: 0 for the usual ones.

        Rows with a negative one have many components, and never come in a device's large batches.
        """
        return np.zeros(len(x), int)

    def extrapolated(self, x: Array) -> Array:
        """Return which rows lie far outside what the parameters were learned from."""
        return np.zeros(len(x), bool)

    @cached_property
    def cache(self) -> dict[str, Any]:
        """What one query works out that the next can use. It is never saved."""
        return {}

    @cached_property
    def default_points(self) -> int:
        """The particles of a row, where no `tol` is given."""
        layouts = self.layouts[: len(self.weights)]
        member_terms = [sum(rows.centre.size for rows in layout.rows) for layout in layouts]
        terms = np.dot(self.weights, member_terms)
        return next(points for most, points in _DEFAULT_POINTS if terms <= most)

    @cached_property
    def exactness(self) -> tuple[bool, bool]:
        """Whether the exact engine applies to all the graphs, and whether it is cheap for them."""
        layouts = self.layouts
        with_edges = [layout for layout in layouts if any(node.parents for node in layout.nodes)]
        few_kernels = all(layout.n_kernels <= _MOST_EXACT_KERNELS for layout in with_edges)
        return all(map(exact.applies, layouts)), few_kernels

    @cached_property
    def dtype(self) -> str:
        """The graphs' float type."""
        return self.layouts[0].dtype.name

    @property
    def output_names(self) -> list[str]:
        """The outputs' names, made up where the user gave none."""
        return self.outputs.output_names


class Chunk(NamedTuple):
    """Some rows of a query."""

    rows: Array
    components: list[Component]
    given: Array  # (D, rows) in the model's units, NaN where not given


def power_of_two(size: float) -> int:
    """Round a number of points up to a power of two, at which Sobol points are balanced."""
    return min(1 << math.ceil(math.log2(max(size, 1))), _MOST_POINTS)


def _seed(random_state: checks.Seed) -> int:
    return int(checks.generator(random_state).integers(2**32))


_seed_of_number = lru_cache(maxsize=1)(_seed)  # making a generator would slow a call for one row


@dataclass(frozen=True)
class Query:
    """What a posterior is about, and how precisely it is asked."""

    model: Provider
    backend: Backend
    x: Array  # (n, C) what the provider reads: compact inputs, or θ
    known: Array | None  # (D, n) in the user's units, NaN where not given
    tol: float | None
    points: PointSet
    verbose: bool | None
    ranges: Array | None = None  # (2, D, n) in which outputs are known to lie, or NaN
    library: str = ""  # of the frame that the rows came as

    @classmethod
    def of(
        cls,
        model: Provider,
        backend: Backend,
        x: Array,
        tol: float | None,
        random_state: checks.Seed,
        verbose: bool | None,
    ) -> "Query":
        """Check the user's arguments, and return a query with no evidence."""
        tol = None if tol is None else checks.number("tol", tol, 0)
        seed = (_seed_of_number if type(random_state) is int else _seed)(random_state)
        points = model.cache.get("points")
        if points is None or points.seed != seed:
            points = model.cache["points"] = PointSet(len(model.outputs), seed)
        return cls(model, backend, x, None, tol, points, verbose)

    def kinds(self, columns: Sequence[int]) -> Kinds:
        """Return what summarises some of the outputs."""
        return Kinds([self.model.outputs.columns[j] for j in columns])

    def take(self, rows: Array | slice) -> "Query":
        """Return the query about some of its rows."""
        known, ranges = (None if a is None else a[..., rows] for a in (self.known, self.ranges))
        return replace(self, x=self.x[rows], known=known, ranges=ranges)

    @cached_property
    def engine(self) -> ParticleEngine:
        """The particle engine, with as many points as `tol` calls for."""
        if self.tol is not None:
            # The error of a mean falls as 1 / √points.
            size = max(power_of_two(2 / max(self.tol, 1e-6) ** 2), _LEAST_POINTS)
            refuse_large(f"the particles for tol={self.tol:g}", 4 * size * self.points.n_outputs)
        else:
            size = self.model.default_points
        return ParticleEngine(self.backend, self.points, size)

    @property
    def marginal_engines(self) -> list[ParticleEngine]:
        """The particle engines that quantiles try in turn. A mean takes the first."""
        if self.tol is not None:
            return [self.engine]
        sizes = [_MORE_POINTS] if self.model.outputs.irregular else [FEW_POINTS, _MORE_POINTS]
        return [ParticleEngine(self.backend, self.points.lattice, size) for size in sizes]

    def engine_with(self, least: float) -> ParticleEngine:
        """Return the particle engine with at least so many points."""
        return self.engine._replace(size=max(self.engine.size, power_of_two(least)))

    @cached_property
    def predictor(self) -> Predict:
        """The model on the backend's device."""
        return self.model.predictor(self.backend, self.x)

    @cached_property
    def cases(self) -> Array:
        """The rows' cases."""
        return self.model.cases(self.x)

    @cached_property
    def exact_rows(self) -> Array:
        """Which rows the exact engine answers."""
        applies, is_cheap = self.model.exactness
        possible = applies and (is_cheap or (self.tol is not None and self.tol < _TIGHT_TOL))
        return np.full(len(self.x), possible) & ~self.informed.any(axis=0)

    @cached_property
    def given_mask(self) -> Array:
        """Which outputs are given, (D, n)."""
        shape = len(self.model.outputs), len(self.x)
        return np.broadcast_to(False, shape) if self.known is None else ~np.isnan(self.known)

    @cached_property
    def informed(self) -> Array:
        """Which outputs are given, or known to lie in a range, (D, n)."""
        given = self.given_mask
        return given if self.ranges is None else given | ~np.isnan(self.ranges[0])

    def to_model(self, y: Array) -> tuple[Array, Array]:
        """Return z in the model's float type, and log dz/dy, for y (D, ...)."""
        return self.model.outputs.scored(y, self.model.dtype)

    def to_user(self, z: Array, columns: Sequence[int], rows: Array) -> Array:
        """Return y (rows, columns, M) for points z (D, rows, M), with known outputs as given.

        z may be on the device if all the outputs have curves, and these rows no ranges.
        """
        outputs = self.model.outputs
        y = self.backend.unmap(outputs.curves, z)
        for j in {*outputs.irregular} & {*columns}:
            y[:, j] = outputs.columns[j].inverse(z[j])
        if list(columns) != list(range(len(z))):
            y = y.take(np.asarray(np.array(columns, int), like=y), axis=1)
        if self.known is not None and not np.isnan(self.known[:, rows]).all():
            given = self.known[np.ix_(columns, rows)].T
            cells = np.nonzero(~np.isnan(given))
            placed = tuple(np.asarray(index, like=y) for index in cells)
            y[placed] = np.asarray(given[cells][:, None], like=y)
        if self.ranges is not None and not np.isnan(self.ranges[..., rows]).all():
            low, high = self.ranges[:, list(columns)][..., rows].transpose(0, 2, 1)[..., None]
            for i, j in enumerate(columns):  # against rounding; a cell's value is exact
                if self.model.outputs.columns[j].kind != "discrete":
                    y[:, i] = np.fmin(np.fmax(y[:, i], low[:, i]), high[:, i])
        return y

    @property
    def weak_size(self) -> float:
        """The effective size below which a row's answer is rough."""
        return min(_WEAK, self.engine.size / 8)

    @contextmanager
    def watching_weights(self) -> Iterator[Callable[[Array | float], object]]:
        """Collect effective sizes from any thread, and warn once if some are small."""
        weak: list[float] = []
        least = self.weak_size
        yield lambda sizes: weak.extend(size for size in np.ravel(sizes) if size < least)
        if weak:
            warn(
                f"the importance weights are weak in {len(weak)} rows (effective sample size "
                f"down to {min(weak):.1f}), so those answers are rough. The model finds their "
                "evidence very unlikely or very informative. Check for given values far outside "
                "the data, which can make an answer wrong; a smaller tol uses more particles"
            )

    def each_chunk(
        self,
        work: Callable[[Chunk], object],
        rows: Array | None = None,
        size: int = BATCH,
        serial: bool = False,
        device_rows: int = 0,
    ) -> None:
        """Call `work` on chunks of these rows, or of all.

        `serial` keeps it on this thread. With `device_rows`, chunks have so many rows, and the
        components' parameters stay on the device unless there are ranges.
        """
        backend = self.backend
        rows = np.arange(len(self.x)) if rows is None else rows
        if not len(rows):
            return
        predictor = self.predictor
        cases = self.cases[rows]
        tasks = []
        for case in sorted({*cases.tolist()}):
            batch = BATCH if case < 0 else device_rows or BATCH
            group = rows[cases == case]
            step = max(size, batch)
            tasks += [(group[i : i + step], case, batch) for i in range(0, len(group), step)]
        with threads.serial_blas(), progress(self.verbose, len(rows), "rows", delay=1) as advance:

            def run(task: tuple[Array, int, int]) -> None:
                part, case, batch = task
                components = predictor(self.x[part], batch if backend.rounds_by_batch else 1, case)
                has_ranges = self.ranges is not None and not np.isnan(self.ranges[..., part]).all()
                if has_ranges or not device_rows:
                    components = to_host(backend, components)
                given = np.full((len(self.model.outputs), len(part)), np.nan, self.model.dtype)
                if self.known is not None:
                    given = self.to_model(self.known[:, part])[0]
                if has_ranges:
                    assert self.ranges is not None
                    limits = self.model.outputs.limits(self.ranges[..., part], self.model.dtype)
                    components = [component._replace(limits=limits) for component in components]
                work(Chunk(part, components, given))
                advance(len(part))

            threads.run(run, tasks, 1 if serial else backend.n_threads)
