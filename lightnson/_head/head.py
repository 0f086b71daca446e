"""`Head`: parameters in; densities, gradients and posteriors out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from lightnson._base import checks, limits
from lightnson._base.checks import Seed
from lightnson._base.devices import batch_last, is_on_device, largest, placed
from lightnson._files.records import parse
from lightnson._files.saving import as_in_a_file
from lightnson._files.upgrade import Arrays, Header, upgrade
from lightnson._graphs.graph import (
    Graph,
    GraphNode,
    Structure,
    describe,
    named_nodes,
    separated,
    structure_of,
)
from lightnson._inference.components import Component, leaves
from lightnson._outputs.base import Declared
from lightnson._outputs.measuring import fit_outputs, with_walls
from lightnson._outputs.outputs import FARTHEST_Z, Outputs
from lightnson._outputs.specification import check_values, read_specified
from lightnson._posterior import densities
from lightnson._posterior.arguments import warn_of_impossible
from lightnson._posterior.pickling import register
from lightnson._posterior.posterior import Posterior
from lightnson._posterior.queries import Predict, Provider, Query
from lightnson._tables.reading import read_outputs
from lightnson._tables.table import Table
from lightnson.backends import get_backend, threads
from lightnson.backends.arrays import Array
from lightnson.backends.layout import Layout, Theta
from lightnson.backends.protocol import Backend, OutputLayer

from .settings import (
    HeadSettings,
    count_parameters,
    make_layout,
    read_graph,
    read_head_settings,
)
from .start import Regressors, Start, completed, cover_tails, fit_start, residual_dependence

# Every parameter depends on θ. The factors even out how fast the groups learn.
_ALL_PREDICTED: dict[str, Any] = {
    "weight_gain": 1.0,
    "own_gain": 0.5,
    "parent_gain": 0.5,
    "slope_gain": 0.25,
    "tie_scales": False,
    "spread": 1.0,
}
_MOST_PARENTS = 4  # with graph="auto"
_MOST_ROWS = 20_000  # on which the graph and the start are fitted
_LARGEST_THETA = 1e4  # a larger one counts as this, so that float32 does not overflow
_FARTHEST_START = 1e6  # deviations; the start's robust fits see a wilder value here


class Head:
    """The paper's model, p(y; θ): a graph over the outputs, whose nodes are kernel mixtures.

    It is the last layer of any network that emits θ (n, n_parameters), and holds no weights. Every
    finite θ is a distribution. θ = 0 is a rough fit of y with its kernels apart, so a network whose
    last layer is small starts well. Densities are in the units of y.

    With ``backend="gpu"``, θ and y may be on the device, and densities and gradients lie where θ
    does. Only `posterior`, and a y that is not all real and known, go through the host.

    Args:
        y: Outputs (n, D) or (n,), as for `NSON.fit`. They give the head its names, units, kinds
            and graph, and are not kept.
        graph: "tree" (the maximum spanning tree of mutual information), "auto" (that tree with up
            to four parents), "chain", "complete", "independent", "joint" (one node), or a `Graph`.
        n_kernels: The kernels in each node.
        kernel: "gaussian", "student_t", "laplace" or "logistic".
        bandwidth_form: "full", "block" or "diagonal", as for `NSON`.
        learn_weights: False keeps each node's joint weights uniform, and leaves them out of θ.
        learn_bandwidths: False keeps one fixed bandwidth for each output, likewise.
        output_kinds: As for `NSON`.
        bounds: As for `NSON`.
        backend: "cpu", "gpu" or "numpy"; None reads ``LIGHTNSON_BACKEND``, and else means "cpu".
        dtype: "float32" or "float64".

    >>> import numpy as np
    >>> import lightnson as ln
    >>> y = np.random.default_rng(0).normal(size=(300, 2))
    >>> head = ln.Head(y, n_kernels=3)
    >>> theta = np.zeros((5, head.n_parameters))
    >>> log_prob, gradient = head.value_and_grad(theta, y[:5])
    >>> log_prob.shape, gradient.shape == theta.shape
    ((5,), True)
    >>> head.posterior(theta).mean().shape
    (5, 2)
    """

    def __init__(
        self,
        y: Any,
        *,
        graph: str | Graph = "tree",
        n_kernels: int = 8,
        kernel: str = "gaussian",
        bandwidth_form: str = "full",
        learn_weights: bool = True,
        learn_bandwidths: bool = True,
        output_kinds: Mapping[Any, str] | str = "auto",
        bounds: Mapping[Any, tuple[float | None, float | None]] | None = None,
        backend: str | None = None,
        dtype: str = "float32",
    ) -> None:
        chosen = read_head_settings(
            n_kernels, kernel, bandwidth_form, learn_weights, learn_bandwidths
        )
        settings = HeadSettings(**_ALL_PREDICTED | chosen)
        dtype = checks.float_type(dtype)
        name = get_backend(backend).name
        table = read_outputs(checks.on_host(y))
        names = table.names_or("y")
        structure, fixed = read_graph(graph, names)
        rng = np.random.default_rng(0)
        with threads.serial_blas():
            table, declared = read_specified(table, output_kinds, bounds, "auto")
            outputs, design, z = _measure(table, declared, rng)
            if structure is None:
                inexact = np.flatnonzero(np.isnan(table.exact_numbers()).any(axis=0)).tolist()
                dependence = residual_dependence(design, z, outputs.domains, inexact, rng)
                structure = dependence.structure(fixed.get("max_parents", _MOST_PARENTS))
            structure = separated(structure, [not domain.ordered for domain in outputs.domains])
            size = sum(count_parameters(settings, structure, outputs.domains)[:2])
            limits.refuse_count("parameters in one head", size, limits.PARAMETERS)
            head, start = self._fitted(settings, structure, outputs, design, z, dtype, rng)
        if learn_bandwidths:
            cover_tails(start)
        node_names = named_nodes(graph, names) if isinstance(graph, Graph) else {}
        whole = {node.outputs for node in structure}
        vars(self).update(vars(head), _backend_name=name)
        self._node_names = {key: node for key, node in node_names.items() if node in whole}

    @property
    def n_parameters(self) -> int:
        """The number of columns of θ."""
        return len(self._layout.predicted_rows)

    @property
    def graph(self) -> Graph:
        """The graph over the outputs."""
        return describe(structure_of(self._layout), self._outputs.labels, self._node_names)

    def __repr__(self) -> str:
        names = checks.listed(self._outputs.output_names)
        return f"<Head of {self.n_parameters} parameters over {names}>"

    def log_prob(self, theta: Any, y: Any) -> Array:
        """Return each row's log density (n,), for θ (n, n_parameters) and y as for `NSON.score`.

        NaN entries of y are integrated out, as by `Posterior.log_prob`.
        """
        backend = self._backend
        parameters, _ = self._read_theta(theta)
        z, log_slope, within, table = self._read_y(y, parameters.offset.shape[1])
        if table is not None and self._hidden_parents(table).any():
            query = self._query(parameters)
            values = table.exact_numbers().T[..., None]
            found = densities.log_prob(query, range(len(values)), values, table.ends())[:, 0]
            return self._beside(theta, [backend.to_device(found.astype(z.dtype))])[0]
        terms = backend.log_prob(self._layout, parameters, z[..., None], limits=within)
        return self._beside(theta, [terms[..., 0].sum(axis=0) + log_slope])[0]

    def value_and_grad(self, theta: Any, y: Any) -> tuple[Array, Array]:
        """Return `log_prob` (n,), and each row's gradient with respect to its θ, shaped like θ.

        The gradient is analytic (Eq. 26-33). An output may be NaN or a range only if no other
        depends on it; `NSON` also learns from rows that lack a parent. A row that is impossible,
        as beyond its bounds, has -inf and a gradient of 0.
        """
        backend = self._backend
        parameters, free = self._read_theta(theta)
        n_rows = parameters.offset.shape[1]
        z, log_slope, within, table = self._read_y(y, n_rows)
        for row, j in () if table is None else np.argwhere(self._hidden_parents(table))[:1]:
            raise ValueError(
                f"y has no exact value of {self._outputs.output_names[j]!r} in row {row}, and "
                "other outputs depend on it, so there is no exact gradient. Leave such rows out, "
                "give a graph in which it comes last, or use NSON"
            )
        counted = backend.full((n_rows,), 1, z.dtype)
        counted *= log_slope > -math.inf
        terms, gradient = backend.log_prob_grad(self._layout, parameters, z, counted, within)
        by_theta = gradient.predicted if free is None else gradient.predicted * free
        log_prob, by_theta = self._beside(theta, [terms.sum(axis=0) + log_slope, by_theta])
        return log_prob, by_theta.T

    def posterior(
        self, theta: Any, *, tol: float | None = None, random_state: Seed = 0
    ) -> Posterior:
        """Return p(y; θ) for each row of θ. `tol` and `random_state` are as in `NSON.posterior`."""
        query = self._query(self._read_theta(theta)[0], tol, random_state)
        return Posterior(query, range(len(self._outputs)))

    def __getstate__(self) -> dict[str, Any]:
        return {"head": self._pack(), "backend": self._backend_name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        head = self._unpack(*upgrade(*state["head"]))
        vars(self).update(vars(head), _backend_name=state["backend"])

    # The methods below work in the model's units. `NSON` builds its members on them.

    _settings: HeadSettings
    _layout: Layout
    _outputs: Outputs
    _bias: Array  # the parameters at θ = 0; a member trains a copy of them
    _backend_name: str | None = None
    _node_names: Mapping[str, tuple[int, ...]] = {}

    @classmethod
    def _of(cls, settings: HeadSettings, layout: Layout, outputs: Outputs, bias: Array) -> Self:
        head = cls.__new__(cls)
        head._settings = settings
        head._layout = layout
        head._outputs = outputs
        head._bias = bias
        return head

    @classmethod
    def _fitted(
        cls,
        settings: HeadSettings,
        structure: Structure,
        outputs: Outputs,
        design: Regressors,
        z: Array,
        dtype: str,
        rng: "np.random.Generator",
        n_threads: int = 1,
    ) -> tuple[Self, Start]:
        """Return a head that begins as a linear model of z (n, D), and that model."""
        start = fit_start(settings, structure, outputs.domains, design, z, dtype, rng, n_threads)
        return cls._of(settings, start.layout, outputs, start.bias), start

    def _rebuilt(self, settings: HeadSettings, outputs: Outputs) -> Self:
        """Return the same graph and frames, for other kernels or for cells that have moved."""
        old = self._layout
        frames = [node.frame for node in old.nodes]
        layout = make_layout(settings, structure_of(old), frames, old.dtype.name, outputs.domains)
        return self._of(settings, layout, outputs, self._bias)

    def _fused_gradient(
        self, backend: Backend, layer: OutputLayer, y: Array, row_weights: Array, out: OutputLayer
    ) -> Array:
        """Do the work of `value_and_grad` together with a network's last layer, in the cache.

        y is (D, n), or (3 D, n) with the limits of ranges after the outputs.
        """
        n_outputs = len(self._layout.domains)
        if len(y) > n_outputs:
            layer = layer._replace(limits=y[n_outputs:].reshape(n_outputs, 2, -1))
            y = y[:n_outputs]
        return backend.head(self._layout, layer, y, row_weights, out)

    def _pack(self) -> tuple[Header, Arrays]:
        header = {
            "dtype": self._layout.dtype.name,
            "settings": {f.name: getattr(self._settings, f.name) for f in fields(HeadSettings)},
            "outputs": asdict(self._outputs),
            "nodes": structure_of(self._layout),
            "node_names": self._node_names,
        }
        frames = {f"frame{i}": node.frame for i, node in enumerate(self._layout.nodes)}
        return as_in_a_file("Head", header), frames | {"bias": self._bias}

    @classmethod
    def _unpack(cls, header: Header, arrays: Arrays) -> Self:
        settings = parse(HeadSettings, header, "settings")
        outputs = parse(Outputs, header, "outputs")
        structure = parse(list[GraphNode], header, "nodes")
        frames = [arrays[f"frame{i}"] for i in range(len(structure))]
        layout = make_layout(settings, structure, frames, header["dtype"], outputs.domains)
        head = cls._of(settings, layout, outputs, arrays["bias"])
        head._node_names = parse(dict[str, tuple[int, ...]], header, "node_names")
        return head

    # The methods below take the user's arrays to those units.

    @cached_property
    def _backend(self) -> Backend:
        return get_backend(self._backend_name)

    @cached_property
    def _placed(self) -> list[Array]:
        """On the device: the bias, and the outputs' centres, scales and ends, each (D, 1)."""
        columns = self._outputs.columns
        numbers = np.array([[[c.map.centre, c.map.scale, *c.support]] for c in columns])
        parts = np.moveaxis(numbers, 2, 0)
        return self._backend.upload([[self._bias.astype(self._layout.dtype), *parts]])[0]

    @cached_property
    def _log_slope(self) -> float | None:
        """log dz/dy of a whole row, if all the outputs are only shifted and scaled."""
        columns = self._outputs.columns
        if not all(column.kind == "real" for column in columns):
            return None
        return -sum(math.log(column.map.scale) for column in columns)

    def _beside(self, theta: Any, results: list[Array]) -> list[Array]:
        return results if is_on_device(theta) else self._backend.to_host(results)

    def _read_theta(self, theta: Any) -> tuple[Theta, Array | None]:
        """Return the parameters, and which of them were not clipped, unless that is all."""
        backend = self._backend
        values = placed("theta", theta, backend, ("n", self.n_parameters))
        free = None
        if largest("theta", values, backend) > _LARGEST_THETA:
            free = (np.abs(values.T) <= _LARGEST_THETA).astype(self._layout.dtype, order="C")
            values = np.clip(values, -_LARGEST_THETA, _LARGEST_THETA)
        dtype = self._layout.dtype
        offset = backend.full((self._layout.n_dims, len(values)), 0, dtype)
        return Theta(self._placed[0], batch_last(values, dtype), offset), free

    def _read_y(
        self, y: Any, n_rows: int
    ) -> tuple[Array, Array | float, Array | None, Table | None]:
        """Return z (D, n), the rows' log dz/dy and any limits, on the device.

        The table comes last. An ordinary array of real outputs needs none, and stays where it is.
        """
        backend = self._backend
        outputs = self._outputs
        dtype = self._layout.dtype
        if is_on_device(y) or (type(y) is np.ndarray and y.dtype.kind == "f"):
            y = y.reshape(-1, 1) if len(y.shape) == 1 == len(outputs) else y
            values = placed("y", y, backend, (n_rows, len(outputs))).T
            if self._log_slope is not None and self._are_inside(values):
                _, centres, scales, _, _ = self._placed
                z = np.clip((values - centres) / scales, -FARTHEST_Z, FARTHEST_Z)
                return z.astype(dtype, order="C"), self._log_slope, None, None
        table = read_outputs(checks.on_host(y), "y", outputs.names)
        table = outputs.coder(strict=False)(table.select(outputs.names, len(outputs)))
        if table.n_rows != n_rows:
            raise ValueError(f"theta has {n_rows} rows, but y has {table.n_rows}")
        outputs.refuse_unordered_ranges(table)
        values = table.exact_numbers().T
        ranges = table.ends()
        within = None
        impossible = np.zeros(n_rows, bool)
        if ranges is not None or np.isnan(values).any():
            ranges = np.full((2, *values.shape), np.nan) if ranges is None else ranges
            values = np.fmax(values, outputs.stranded(ranges))
            ranges = outputs.without_stranded(ranges)
            empty = outputs.are_empty(ranges)
            impossible = empty.any(axis=0)
            within = backend.to_device(outputs.limits(np.where(empty, np.nan, ranges), dtype.name))
        warn_of_impossible(values.T, outputs.columns, outputs.output_names)
        z, log_slopes = outputs.scored(values, dtype.name)
        log_slope = np.where(impossible, -np.inf, log_slopes.sum(axis=0)).astype(dtype)
        return backend.to_device(z), backend.to_device(log_slope), within, table

    def _are_inside(self, values: Array) -> bool:
        """Return whether all of values (D, n), on the device, lie between their outputs' ends."""
        *_, low, high = self._placed
        (n_inside,) = self._backend.to_host([((low < values) & (values < high)).sum()])
        return bool(n_inside == values.size)

    def _hidden_parents(self, table: Table) -> Array:
        """Return which cells (n, D) have no exact value, though another output depends on them."""
        return np.isnan(table.exact_numbers()) & ~leaves(self._layout)

    def _query(self, theta: Theta, tol: float | None = None, random_state: Seed = 0) -> Query:
        (predicted,) = self._backend.to_host([theta.predicted])
        return Query.of(self._provider, self._backend, predicted.T.copy(), tol, random_state, None)

    @cached_property
    def _provider(self) -> "_Given":
        return _Given(self)


@dataclass(frozen=True)
class _Given(Provider):
    """The parameters of a head, as the user gave them. A query's rows x are θ."""

    head: Head
    kind: ClassVar[str] = "Head"

    @property
    def outputs(self) -> Outputs:  # type: ignore[override]
        return self.head._outputs

    @property
    def node_names(self) -> Mapping[str, tuple[int, ...]]:  # type: ignore[override]
        return self.head._node_names

    @property
    def layouts(self) -> Sequence[Layout]:
        return [self.head._layout]

    def predictor(self, backend: Backend, x: Array) -> Predict:
        layout = self.head._layout
        bias = backend.to_device(self.head._bias.astype(layout.dtype))

        def components(rows: Array, batch: int, case: int) -> list[Component]:
            offset = backend.full((layout.n_dims, len(rows)), 0, layout.dtype)
            predicted = backend.to_device(np.ascontiguousarray(rows.T))
            return [Component(layout, Theta(bias, predicted, offset), 1.0)]

        return components


register(_Given, lambda given: given.head._pack(), lambda *parts: _Given(Head._unpack(*parts)))


def _measure(
    y: Table, declared: list[Declared], rng: "np.random.Generator"
) -> tuple[Outputs, Regressors, Array]:
    """Return the outputs, and a sample of them in the model's units (n, D), with no inputs."""
    known = ~np.isnan(y.numbers())
    if known.sum(axis=0).min() < 2:
        label = y.column_label(int(known.sum(axis=0).argmin()))
        raise ValueError(f"a head needs at least 2 values of each output, but {label} has fewer")
    outputs = fit_outputs(y, declared, None, ())
    check_values(y, outputs, np.ones(y.n_rows, bool))
    rows = rng.permutation(np.flatnonzero(known.any(axis=1)))[:_MOST_ROWS]
    values = outputs.within_reach(y.numbers(rows).T)
    z, _ = outputs.forward(outputs.spread(values, rng))
    design = Regressors(np.empty((z.shape[1], 0)), np.empty(0, int), np.ones(z.shape[1]))
    z = completed(np.clip(z.T, -_FARTHEST_START, _FARTHEST_START), outputs.domains, design.x, rng)
    return with_walls(outputs, z, ()), design, z
