"""A fitted CRF: its answers, and what is saved of it, which docs/file-format.md describes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lightnson._base import checks
from lightnson._base.limits import ENERGY
from lightnson._factor_graphs.graph import FactorGraph
from lightnson._factor_graphs.kernels.flat import Flat, restricted
from lightnson._files.archive import checked_arrays
from lightnson._files.records import parse, require, scores
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend
from lightnson.nn._layers import MLP

from . import answers
from .answers import rank
from .crf_energies import GraphBatch, Network, States, make_batches
from .crf_examples import Example, Scheme, read_edges
from .crf_labels import find_classes
from .crf_training import Fit

_BATCH = 2048  # variables that a thread takes at a time

_Ask: TypeAlias = Callable[[GraphBatch, Flat], tuple[Sequence[Any], bool]]


class Asked(NamedTuple):
    """Some examples, and what is known of them."""

    backend: Backend
    examples: Sequence[Example]
    allowed: Sequence[Array] | None = None  # for each, the classes (V, K) that agree with that


class CrfModel(NamedTuple):
    """All that `fit` has learned."""

    scheme: Scheme
    classes: Array
    states: States
    fit: Fit

    def _flat(self, backend: Backend, batch: GraphBatch) -> Flat:
        with np.errstate(all="ignore"):
            unary, tables, *_ = self.fit.network.energies(backend, batch)
        if not all(abs(part).max(initial=0) <= ENERGY for part in (unary, tables)):
            raise ValueError(
                f"the energies overflow among X{batch.indices[:8]}: its features are too "
                "large for the model's weights"
            )
        return batch.with_energies(unary, tables)

    def _answer(
        self, asked: Asked, empty: Any, ask: _Ask, why: str, size: int = _BATCH
    ) -> list[Any]:
        """Return an answer for each example, given its evidence; `empty` without variables."""
        backend, examples, allowed = asked
        hidden = self.fit.network.encoder.layer_widths
        batches = make_batches(examples, range(len(examples)), size, self.states, hidden)
        has_rules = len(self.states.forbidden) > 0
        may_be_impossible = has_rules and (allowed or not self.states.always_feasible)

        def run(batch: GraphBatch) -> tuple[Sequence[Any], bool]:
            flat = self._flat(backend, batch)
            if allowed:
                flat = restricted(flat, batch.allowed(allowed))
            if may_be_impossible:
                for i in np.compress(answers.impossible(batch, flat), batch.indices):
                    given = f" with evidence[{i}]" if allowed else ""
                    raise ValueError(
                        f"X[{i}]{given} has no labeling that avoids the forbidden pairs"
                    )
            return ask(batch, flat)

        batches = answers.wide_ones_alone(batches, lambda i: GraphBatch([i], examples, self.states))
        return answers.ask_all(backend, batches, [empty] * len(examples), run, why)

    def _classes(self, batch: GraphBatch) -> Array:
        """Return each state's class, placed like `Flat.unary`."""
        return np.tile(np.arange(self.states.size) // self.states.n_latent, batch.n_variables)

    def predict(self, asked: Asked) -> list[Array]:
        """Return each example's most probable labels, as codes."""

        def of_states(batch: GraphBatch, flat: Flat) -> tuple[list[Array], bool]:
            labels, exact = answers.best_labels(batch, flat)
            return batch.split(labels // self.states.n_latent), exact

        def of_classes(batch: GraphBatch, flat: Flat) -> tuple[list[Array], bool]:
            ((labels, _),), exact = rank(flat, batch.solver, self._classes(batch), 1)
            return batch.split(labels), exact

        empty = np.empty(0, np.int64)
        if self.states.n_latent > 1 and self.fit.soft:
            return self._answer(asked, empty, of_classes, answers.NOT_PROVED, size=1)
        return self._answer(asked, empty, of_states, answers.NOT_PROVED)

    def best(self, asked: Asked, n: int) -> list[list[tuple[Array, float]]]:
        """Return each example's n most probable labelings as codes, with log probabilities."""

        def ask(batch: GraphBatch, flat: Flat) -> tuple[list[Any], bool]:
            pairs, exact = answers.ranked(batch, flat, self._classes(batch), n)
            return [[(batch.split(labels)[0], p) for labels, p in pairs]], exact

        return self._answer(asked, [(np.empty(0, np.int64), 0.0)], ask, answers.NOT_PROVED, size=1)

    def marginals(self, asked: Asked) -> list[Array]:
        """Return p(y_v = class | x, evidence) for each variable v of each example."""

        def ask(batch: GraphBatch, flat: Flat) -> tuple[list[Array], bool]:
            probabilities, exact = answers.marginals(batch, flat)
            by_class = probabilities.reshape(batch.n_variables, len(self.classes), -1).sum(axis=2)
            return batch.split(by_class), exact

        return self._answer(asked, np.empty((0, len(self.classes))), ask, answers.TOO_WIDE)

    def log_prob(self, asked: Asked) -> Array:
        """Return each example's log probability of what is known of it."""
        assert asked.allowed is not None
        # A label that fit never saw is summed out for now, and makes the result -inf at the end.
        unseen = [~classes.any(axis=1, keepdims=True) for classes in asked.allowed]
        allowed = [classes | extra for classes, extra in zip(asked.allowed, unseen, strict=True)]

        def ask(batch: GraphBatch, flat: Flat) -> tuple[Array, bool]:
            return answers.log_prob(batch, flat, batch.allowed(allowed))

        result = self._answer(asked._replace(allowed=None), 0.0, ask, answers.TOO_WIDE)
        return np.where([extra.any() for extra in unseen], -np.inf, np.array(result, np.float64))

    def readable_weights(self) -> tuple[Array | None, Array, Array, Array]:
        """Return the energies of the features, the intercept, the edges and the edge features."""
        network = self.fit.network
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


def pack(model: CrfModel) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the model's header and arrays."""
    scheme, classes, states, fit = model
    header = scheme._asdict() | {
        "edges": None if scheme.edges is None else scheme.edges.tolist(),
        "classes": classes.tolist(),
        "vocabulary": scheme.vocabulary is not None,
        "shared": states.shared,
        "n_latent": states.n_latent,
        "forbidden": states.forbidden.tolist(),
        "soft": fit.soft,
        "approximation": fit.approximation,
        "objective": fit.objective,
        "history": fit.history,
    }
    return header, {**fit.network.weights, "scaling": fit.network.scaling}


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
    """Undo `pack`, and check all that the kernels rely on."""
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
    encoder = MLP.from_weights(n_features, arrays)
    shapes = encoder.shapes | {"scaling": (2, n_features if encoder.layer_widths else 0)}
    has_intercept = arrays["unary"].shape[1] > encoder.width
    shapes["unary"] = unary_groups, encoder.width + 1 if has_intercept else encoder.width, k
    shapes["pairwise"] = pairwise_groups, 1 + n_edge_features, k * k
    weights = checked_arrays(arrays, shapes, np.float64)
    require((weights["scaling"][1] > 0).all(), "its scales are not positive")
    scaling = weights.pop("scaling")
    sound = all(np.abs(array).max(initial=0) <= ENERGY for array in weights.values())
    require(sound, "its weights are too large to give finite answers")
    history = scores(header["history"])
    approximation = header["approximation"] and str(header["approximation"])
    soft = parse(bool, header, "soft")
    fit = Fit(Network(weights, scaling), float(header["objective"]), history, approximation, soft)
    return CrfModel(scheme, classes, states, fit)
