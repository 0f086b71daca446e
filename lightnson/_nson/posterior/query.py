"""Runs a question over many rows: in chunks, on threads, with progress, on the right engine."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from lightnson._base.checks import warn
from lightnson._base.limits import refuse_large
from lightnson._base.progress import progress
from lightnson._nson.inference import exact
from lightnson._nson.inference.cloud import Cloud
from lightnson._nson.inference.components import BATCH, Component, build
from lightnson._nson.inference.particles import ParticleEngine
from lightnson._nson.inference.points import PointSet
from lightnson._nson.model.ensemble import Ensemble
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

MOST_POINTS = 1 << 20
# Pairs of a model's size, as the most kernel terms in one draw, and the points that it gets.
_DEFAULT_POINTS = (64, 16_384), (1_000, 4_096), (math.inf, 1_024)
_LEAST_POINTS = 64
_MOST_EXACT_KERNELS = 32  # the exact engine's cost grows with their square
_TIGHT_TOL = 0.01  # below it, particles would cost more than the exact engine with any kernels
_DEFAULT_EXACT_TOL = 1e-3
_FARTHEST = 1e20  # in the model's units; it keeps float32 from overflowing
_CELLS = 1 << 17  # particle coordinates that are drawn in one call
_WEAK = 30  # fewer effective particles earn a warning


class Chunk(NamedTuple):
    """Some rows of a query."""

    rows: Array
    components: list[Component]
    given: Array  # (D, rows) in the model's units, NaN where not given

    def take(self, places: Array) -> "Chunk":
        """Return some of its rows."""
        components = [component.take(places) for component in self.components]
        return Chunk(self.rows[places], components, self.given[:, places])

    def groups(self, size: int) -> list[Array]:
        """Return its rows' places: those with evidence alone, and the others `size` at a time.

        Drawn one by one, the others would leave the threads mostly waiting for the GIL.
        """
        free = np.isnan(self.given).all(axis=0)
        plain = np.flatnonzero(free)
        together = [plain[start : start + size] for start in range(0, len(plain), size)]
        return [*together, *np.flatnonzero(~free)[:, None]]


def power_of_two(size: float) -> int:
    """Round a number of points up to a power of two, at which Sobol points are balanced."""
    return min(1 << math.ceil(math.log2(max(size, 1))), MOST_POINTS)


@dataclass(frozen=True)
class Query:
    """What a posterior is about, and how precisely it is asked."""

    model: Ensemble
    backend: Backend
    x: Array  # (n, C) compact inputs
    known: Array | None  # (D, n) in the user's units, NaN where not given
    tol: float | None
    points: PointSet
    verbose: bool | None

    @cached_property
    def engine(self) -> ParticleEngine:
        """The particle engine, with as many points as `tol` calls for."""
        if self.tol is not None:
            # The error of a mean falls as 1 / √points.
            size = max(power_of_two(2 / max(self.tol, 1e-6) ** 2), _LEAST_POINTS)
            refuse_large(f"the particles for tol={self.tol:g}", 4 * size * self.points.n_outputs)
        else:
            layouts = [member.layout for member in self.model.members]
            member_terms = [layout.n_dims * layout.n_kernels for layout in layouts]
            terms = np.dot(self.model.weights, member_terms)
            size = next(points for most, points in _DEFAULT_POINTS if terms <= most)
        return ParticleEngine(self.backend, self.points, size)

    @cached_property
    def _model_on_backend(self) -> Ensemble:
        members = [member.on(self.backend) for member in self.model.members]
        return replace(self.model, members=members)

    @cached_property
    def exact_rows(self) -> Array:
        """Which rows the exact engine answers."""
        layouts = [member.layout for member in self.model.members]
        with_edges = [layout for layout in layouts if any(node.parents for node in layout.nodes)]
        few_kernels = all(layout.n_kernels <= _MOST_EXACT_KERNELS for layout in with_edges)
        affordable = few_kernels or (self.tol is not None and self.tol < _TIGHT_TOL)
        possible = affordable and all(exact.applies(layout) for layout in layouts)
        return np.full(len(self.x), possible) & ~self.given_mask.any(axis=0)

    @property
    def given_mask(self) -> Array:
        """Which outputs are given, (D, n)."""
        shape = len(self.model.outputs), len(self.x)
        return np.broadcast_to(False, shape) if self.known is None else ~np.isnan(self.known)

    def to_model(self, y: Array) -> tuple[Array, Array]:
        """Return z in the model's float type, and log dz/dy, for y (D, ...)."""
        with np.errstate(over="ignore"):
            z, log_slope = self.model.outputs.forward(y)
        return np.clip(z, -_FARTHEST, _FARTHEST).astype(self.model.dtype), log_slope

    def to_user(self, z: Array, columns: Sequence[int], rows: Array) -> Array:
        """Return y (rows, columns, M) for points z (D, rows, M), with known outputs as given."""
        y = np.empty((len(rows), len(columns), z.shape[2]))
        for i, j in enumerate(columns):
            y[:, i] = self.model.outputs.columns[j].map.inverse(z[j])
        if self.known is not None:
            given = self.known[np.ix_(columns, rows)].T[..., None]
            np.copyto(y, given, where=~np.isnan(given))
        return y

    @contextmanager
    def watching_weights(self) -> Iterator[Callable[[float], object]]:
        """Collect effective sizes from any thread, and warn once if some are small."""
        sizes: list[float] = []
        yield sizes.append
        weak = [size for size in sizes if size < min(_WEAK, self.engine.size / 8)]
        if weak:
            warn(
                f"the importance weights are weak in {len(weak)} rows (effective sample size "
                f"down to {min(weak):.1f}), so those answers are rough. The model finds their "
                "evidence very unlikely or very informative; a smaller tol uses more particles"
            )

    def each_chunk(
        self,
        work: Callable[[Chunk], object],
        rows: Array | None = None,
        size: int = BATCH,
        serial: bool = False,
    ) -> None:
        """Call `work` on chunks of these rows, or of all. `serial` keeps it on this thread."""
        rows = np.arange(len(self.x)) if rows is None else rows
        fills, _ = self.model.inputs.fills
        lacking = self.model.inputs.needs_fill(self.x[rows]).any(axis=1)
        tasks = [
            (group[start : start + size], stand_ins)
            for group, stand_ins in ((rows[~lacking], None), (rows[lacking], fills))
            for start in range(0, len(group), size)
        ]
        with threads.serial_blas(), progress(self.verbose, len(rows), "rows", delay=1) as advance:

            def run(task: tuple[Array, Array | None]) -> None:
                part, stand_ins = task
                components = build(self.backend, self._model_on_backend, self.x[part], stand_ins)
                given = np.full((len(self.model.outputs), len(part)), np.nan, self.model.dtype)
                if self.known is not None:
                    given = self.to_model(self.known[:, part])[0]
                work(Chunk(part, components, given))
                advance(len(part))

            threads.run(run, tasks, 1 if serial else self.backend.n_threads)

    def each_cloud(
        self,
        work: Callable[[int, Cloud], object],
        columns: Sequence[int],
        rows: Array | None = None,
        least: float = 0,
        serial: bool = False,
        ordered: bool = False,
    ) -> None:
        """Call `work` with each row's cloud of at least `least` points, in the user's units.

        With `ordered`, clouds of equal weights come sorted, which is cheaper before the maps.
        """
        engine = self.engine._replace(size=max(self.engine.size, power_of_two(least)))
        n_threads = 1 if serial else self.backend.n_threads
        rows_per_call = math.ceil(_CELLS / (self.points.n_outputs * engine.size))

        def visit(chunk: Chunk, group: Array) -> None:
            threads.checkpoint()
            chosen, components, given = chunk.take(group)
            if np.isnan(given).all():
                z = engine.prior(components)
                if ordered:
                    z.sort(axis=2)
                cloud = Cloud(None, None, engine.size, ordered)
            else:
                cloud = engine.cloud(components, given[:, 0])
                z = cloud.values[:, None]
                report(cloud.effective_size)
            for row, y in zip(chosen.tolist(), self.to_user(z, columns, chosen), strict=True):
                work(row, cloud._replace(values=y))

        def run(chunk: Chunk) -> None:
            threads.run(partial(visit, chunk), chunk.groups(rows_per_call), n_threads)

        with self.watching_weights() as report:
            self.each_chunk(run, rows, serial=serial)

    def summarise(
        self,
        out: Array,
        columns: Sequence[int],
        of_marginal: Callable[[exact.Marginal, Array, int], Array],
        of_cloud: Callable[[int, Cloud], Array],
        least: float = 0,
        ordered: bool = False,
    ) -> Array:
        """Fill out (..., n, columns) from the exact engine where it applies, and else from clouds.

        `of_marginal` gets one column's marginal, the rows, and the column's place.
        """
        unconverged = []

        def from_marginals(chunk: Chunk) -> None:
            maps = [column.map for column in self.model.outputs.columns]
            tol = self.tol or _DEFAULT_EXACT_TOL
            found, converged = exact.marginals(self.backend, chunk.components, maps, tol)
            unconverged.append(not converged)
            for i, j in enumerate(columns):
                out[..., chunk.rows, i] = of_marginal(found[j], chunk.rows, i)

        def from_cloud(row: int, cloud: Cloud) -> None:
            out[..., row, :] = of_cloud(row, cloud)

        self.each_chunk(from_marginals, np.flatnonzero(self.exact_rows))
        self.each_cloud(
            from_cloud, columns, np.flatnonzero(~self.exact_rows), least, ordered=ordered
        )
        if any(unconverged):
            warn("the quadrature did not reach its tolerance in every row")
        return out
