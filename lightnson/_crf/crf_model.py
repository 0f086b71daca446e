"""A fitted CRF: its answers, and what is saved of it, which docs/file-format.md describes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._base.limits import ENERGY
from lightnson._factor_graphs.graph import FactorGraph
from lightnson._factor_graphs.kernels.flat import Flat
from lightnson._factor_graphs.ranking import rank
from lightnson._files.archive import checked_arrays
from lightnson._files.records import parse, require
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend
from lightnson.nn._layers import DenseLayers

from .crf_energies import GraphBatch, Network, States, make_batches
from .crf_examples import Example, Scheme, read_edges
from .crf_labels import find_classes
from .model import NOT_PROVED, Asked, FittedModel
from .optimizers import FitReport


@dataclass(frozen=True, eq=False)
class CrfModel(FittedModel[GraphBatch]):
    """A fitted CRF. What is known of an example is the classes (V, K) that agree with it."""

    _BATCH = 2048
    network: Network
    scheme: Scheme
    classes: Array
    states: States

    def _batches(
        self, examples: Sequence[Example], indices: Iterable[int], size: int
    ) -> Iterator[GraphBatch]:
        return make_batches(examples, indices, size, self.states, self.network.encoder.layer_widths)

    def _flat(self, backend: Backend, batch: GraphBatch) -> Flat:
        with np.errstate(all="ignore"):
            unary, tables, *_ = self.network.energies(backend, batch)
        if not all(abs(part).max(initial=0) <= ENERGY for part in (unary, tables)):
            raise ValueError(
                f"the energies overflow among X{batch.indices[:8]}: its features are too "
                "large for the model's weights"
            )
        return batch.with_energies(unary, tables)

    def _given(self, asked: Asked, batch: GraphBatch) -> Flat:
        flat = super()._given(asked, batch)
        if len(self.states.forbidden) and (asked.known or not self.states.always_feasible):
            for i in batch.impossible(flat):
                given = f" with evidence[{i}]" if asked.known else ""
                raise ValueError(f"X[{i}]{given} has no labeling that avoids the forbidden pairs")
        return flat

    def _classes(self, batch: GraphBatch) -> Array:
        """Return each state's class, placed like `Flat.unary`."""
        return np.tile(np.arange(self.states.size) // self.states.n_latent, batch.n_variables)

    def predict(self, asked: Asked) -> list[Array]:
        """Return each example's most probable labels, as codes."""
        if self.states.n_latent == 1 or not self.report.soft:
            return [states // self.states.n_latent for states in self.best_states(asked)]

        def ask(batch: GraphBatch, flat: Flat) -> tuple[list[Array], bool]:
            ((labels, _),), exact = rank(flat, batch.solver, self._classes(batch), 1)
            return batch.split(labels), exact

        return self._answer(asked, ask, np.empty(0, np.int64), NOT_PROVED, alone=True)

    def ranked(self, asked: Asked, n: int) -> list[list[tuple[Array, float]]]:
        """Return each example's n most probable labelings as codes, with log probabilities."""
        return self._ranked(asked, n, self._classes)

    def log_prob(self, asked: Asked, known: Sequence[Array]) -> Array:
        """Return each example's log probability of what is `known` of it."""
        # A label that fit never saw is summed out for now, and makes the result -inf at the end.
        unseen = [~classes.any(axis=1, keepdims=True) for classes in known]
        allowed = [classes | extra for classes, extra in zip(known, unseen, strict=True)]
        result = super().log_prob(asked, allowed)
        return np.where([extra.any() for extra in unseen], -np.inf, result)

    def readable_weights(self) -> tuple[Array | None, Array, Array, Array]:
        """Return the energies of the features, the intercept, the edges and the edge features."""
        network = self.network
        size = self.states.size
        unary = network.weights["unary"]
        width = network.encoder.width if network.encoder.layer_widths else self.scheme.n_features
        pairwise = network.weights["pairwise"]
        pairwise = pairwise.reshape(*pairwise.shape[:2], size, size)
        tables = pairwise[:, 0] + self.states.barriers()
        parts = [unary[:, :width], unary[:, width:].sum(axis=1), tables, pairwise[:, 1:]]
        parts = [part[0] if self.states.shared else part for part in parts]
        for part in parts:  # some are views of the model's own
            part.flags.writeable = False
        return None if network.encoder.layer_widths else parts[0], parts[1], parts[2], parts[3]

    def factor_graph(self, backend: Backend, example: Example) -> FactorGraph:
        """Return an example's graph: a factor for each variable, and then one for each edge."""
        if not example.size:
            return FactorGraph([])
        (batch,) = make_batches([example], [0], 1, self.states)
        flat = self._flat(backend, batch)
        size = self.states.size
        if len(example.shape) == 2:
            graph = FactorGraph.grid(flat.unary.reshape(*example.shape, size))
        else:
            graph = FactorGraph(np.full(example.size, size))
            graph.add_factors(np.arange(example.size)[:, None], flat.unary.reshape(-1, size))
        tables = flat.values.reshape(-1, size, size)
        graph.add_factors(batch.edges, tables[0] if len(tables) == 1 else tables[batch.table])
        return graph

    def pack(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the model's header and arrays."""
        scheme = self.scheme
        header = scheme._asdict() | {
            "edges": None if scheme.edges is None else scheme.edges.tolist(),
            "classes": self.classes.tolist(),
            "vocabulary": scheme.vocabulary is not None,
            "shared": self.states.shared,
            "n_latent": self.states.n_latent,
            "forbidden": self.states.forbidden.tolist(),
        }
        arrays = {**self.network.weights, "scaling": self.network.scaling}
        return header | self.report._asdict(), arrays


def _count_groups(scheme: Scheme) -> tuple[int, int]:
    """Return the numbers of groups of unary and of pairwise weights, where none are shared."""
    shape = scheme.shape or ()
    require(shape, "weights that are not shared need a shape")
    n_variables = math.prod(shape)
    n_edges = {
        "chain": n_variables - 1,
        "grid": 2 * n_variables - sum(shape),
        "fixed": 0 if scheme.edges is None else len(scheme.edges),
    }
    return n_variables, max(n_edges[scheme.graph], 1)


def _with_inputs(scheme: Scheme, header: Mapping[str, Any]) -> Scheme:
    """Return the scheme with what the header says of a vocabulary, and of a table's labels."""
    if parse(bool, header, "vocabulary"):
        vocabulary = {name: j for j, name in enumerate(parse(list[str], header, "names"))}
        require(len(vocabulary) == scheme.n_features, "the features' names are not distinct")
        scheme = scheme._replace(vocabulary=vocabulary)
    if parse(bool, header, "table"):
        require(scheme.graph in ("chain", "fixed"), "a table cannot have this graph")
        scheme = scheme._replace(table=True)
    if header["label_names"] is not None:
        names = parse(list[str], header, "label_names")
        require(scheme.table and (len(names),) == scheme.shape, "the names do not fit the labels")
        scheme = scheme._replace(label_names=names)
    return scheme


def _states(header: Mapping[str, Any], n_classes: int) -> States:
    pairs = parse(list[list[int]], header, "forbidden")
    fit = all(len(pair) == 2 and 0 <= min(pair) <= max(pair) < n_classes for pair in pairs)
    require(fit, "the forbidden pairs do not fit the classes")
    forbidden = np.array(pairs, np.int64).reshape(-1, 2)
    n_latent = checks.integer("n_latent", header["n_latent"], 1)
    return States(n_classes, n_latent, forbidden, parse(bool, header, "shared"))


def unpack(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> CrfModel:
    """Undo `CrfModel.pack`, and check all that the kernels rely on."""
    graph = checks.choice("graph", header["graph"], ("chain", "grid", "fixed", "given"))
    edges = read_edges("edges", header["edges"]) if graph == "fixed" else None
    shape = None if header["shape"] is None else parse(tuple[int, ...], header, "shape")
    n_axes = 2 if graph == "grid" else 1
    require(not shape or (min(shape) > 0 and len(shape) == n_axes), "a bad shape")
    n_features = checks.integer("n_features", header["n_features"], 0)
    n_edge_features = checks.integer("n_edge_features", header["n_edge_features"], 0)
    classes = find_classes([header["classes"]])
    scheme = Scheme(graph, edges, shape or None, n_features, n_edge_features)
    require(classes.tolist() == header["classes"], "its classes are not distinct and sorted")
    if header["names"] is not None:
        scheme = scheme._replace(names=parse(list[str], header, "names"))
        require(len(header["names"]) == n_features, "the names do not fit the features")
    if header["edge_names"] is not None:
        scheme = scheme._replace(edge_names=parse(list[str], header, "edge_names"))
        require(len(header["edge_names"]) == n_edge_features, "the names do not fit the edges")
    scheme = _with_inputs(scheme, header)
    states = _states(header, len(classes))
    require(not (scheme.table and states.shared), "a table's labels cannot share their weights")
    k = states.size
    unary_groups, pairwise_groups = (1, 1) if states.shared else _count_groups(scheme)
    encoder = DenseLayers.from_weights(n_features, arrays)
    shapes = encoder.shapes | {"scaling": (2, n_features if encoder.layer_widths else 0)}
    has_intercept = arrays["unary"].shape[1] > encoder.width
    shapes["unary"] = unary_groups, encoder.width + 1 if has_intercept else encoder.width, k
    shapes["pairwise"] = pairwise_groups, 1 + n_edge_features, k * k
    weights = checked_arrays(arrays, shapes, np.float64)
    require((weights["scaling"][1] > 0).all(), "its scales are not positive")
    scaling = weights.pop("scaling")
    sound = all(np.abs(array).max(initial=0) <= ENERGY for array in weights.values())
    require(sound, "its weights are too large to give finite answers")
    return CrfModel(FitReport.read(header), Network(weights, scaling), scheme, classes, states)
